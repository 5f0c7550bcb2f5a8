"""Validating, welding, orienting and padding triangle meshes for the mesh denoiser."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse import csgraph

from imagine_jax.errors import InputError
from imagine_jax.io.meshes import Mesh
from imagine_jax.models.mesh_denoiser import Surface

Faces = Int[np.ndarray, "f 3"]
Indices = Int[np.ndarray, " n"]

MAX_VERTICES = 1_000_000


def parse_mesh(mesh_like: Any) -> Mesh:
    """Validate `mesh_like`, a pair of arrays or any object with `vertices` and `faces`."""
    pair = (mesh_like.vertices, mesh_like.faces) if hasattr(mesh_like, "faces") else mesh_like
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"`mesh` is a {type(pair).__name__}; pass a mesh as (vertices, faces)")
    vertices, faces = map(np.asarray, pair)
    has_triples = vertices.shape[1:] == faces.shape[1:] == (3,)
    if not (has_triples and faces.size and faces.dtype.kind in "iu"):
        raise InputError(
            f"the vertices have shape {vertices.shape}, and the faces dtype {faces.dtype} and shape"
            f" {faces.shape}; pass (n, 3) coordinates and (f, 3) integers"
        )
    if not 0 <= faces.min() <= faces.max() < len(vertices):
        raise InputError(
            f"the faces have vertex indices from {faces.min()} to {faces.max()}, but there are"
            f" {len(vertices)} vertices; repair the mesh"
        )
    if not np.isfinite(vertices).all():
        raise InputError("a vertex is not finite; repair the mesh")
    if max(len(vertices), len(faces) / 3) > MAX_VERTICES:
        raise InputError(
            f"{len(vertices):,} vertices and {len(faces):,} faces are over the limit of"
            f" {MAX_VERTICES:,} and {3 * MAX_VERTICES:,}; simplify or split the mesh"
        )
    return Mesh(vertices, faces)


def weld_mesh(mesh: Mesh) -> tuple[Mesh, Indices]:
    """Merge the coincident vertices of `mesh` and orient its faces; also return the new indices.

    Files repeat vertices along seams, which would otherwise tear.
    """
    vertices, vertex_indices = _find_unique_rows(mesh.vertices.astype(np.float64))
    faces, _ = _find_unique_rows(np.sort(vertex_indices[mesh.faces], axis=1))
    if not len(faces := faces[np.diff(faces).all(axis=1)]):
        raise InputError("none of its faces has three different corners; repair the mesh")
    return Mesh(vertices, _orient_faces(vertices, faces)), vertex_indices


def _find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, Indices]:
    """Return `np.unique(rows, axis=0, return_inverse=True)`, in a fifth of its time."""
    order = np.lexsort(rows.T[::-1])
    rows = rows[order]
    is_first, inverse = np.r_[True, (rows[1:] != rows[:-1]).any(axis=1)], np.empty_like(order)
    inverse[order] = is_first.cumsum() - 1
    return rows[is_first], inverse


def _list_half_edges(faces: Faces) -> tuple[Indices, Indices]:
    """Return the start and the end vertices of the three directed edges of each of `faces`."""
    return faces.ravel(), np.roll(faces, -1, axis=1).ravel()


def _build_graph(starts: Indices, ends: Indices, node_count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(starts), bool), (starts, ends)), (node_count, node_count))


def _orient_faces(vertices: Float[np.ndarray, "n 3"], faces: Faces) -> Faces:
    """Return `faces` with a consistent winding, whose normals point outwards.

    Face `i` is node `i` of a graph, and its reversal is node `face_count + i`. Adjacent nodes with
    consistent windings are linked. Of a face's two components, that of larger signed volume wins.
    """
    face_count, (starts, ends) = len(faces), _list_half_edges(faces)
    edge_keys = np.minimum(starts, ends) * len(vertices) + np.maximum(starts, ends)
    order = np.argsort(edge_keys, kind="stable")
    is_shared = np.diff(edge_keys[order]) == 0
    half_edges, twins = order[:-1][is_shared], order[1:][is_shared]
    nodes = half_edges // 3
    consistent_nodes = twins // 3 + face_count * (starts[half_edges] == starts[twins])
    graph = _build_graph(
        np.r_[nodes, nodes + face_count],
        np.r_[consistent_nodes, (consistent_nodes + face_count) % (2 * face_count)],
        2 * face_count,
    )
    _, components = csgraph.connected_components(graph, directed=False)
    first_corners, *other_corners = (vertices - vertices.mean(axis=0))[faces.T]
    face_volumes = np.vecdot(first_corners, np.cross(*other_corners))
    volumes = np.bincount(components, np.r_[face_volumes, -face_volumes])
    original, flipped = components.reshape(2, -1)
    is_tie = volumes[original] == volumes[flipped]
    is_outward = np.where(is_tie, original <= flipped, volumes[original] > volumes[flipped])
    return np.where(is_outward[:, None], faces, faces[:, ::-1])


def compute_mean_edge_length(mesh: Mesh) -> float:
    """Return the mean length of the edges of `mesh`, which is the denoiser's unit of length."""
    starts, ends = _list_half_edges(mesh.faces)
    return float(np.linalg.norm(mesh.vertices[starts] - mesh.vertices[ends], axis=1).mean())


def sample_patches(
    mesh: Mesh, max_vertices: int, patch_count: int, rng: np.random.Generator
) -> list[Mesh]:
    """Return `patch_count` connected submeshes of `mesh`, around faces that `rng` selects.

    Each has fewer than `max_vertices` vertices, and at most twice that number of faces.
    """
    graph = _build_graph(*_list_half_edges(mesh.faces), len(mesh.vertices))

    def extract_patch(seed_face: Indices) -> Mesh:
        nearest = csgraph.breadth_first_order(graph, seed_face[0], False, False)[: max_vertices - 3]
        is_inside = np.zeros(len(mesh.vertices), bool)
        is_inside[nearest] = is_inside[seed_face] = True
        faces = mesh.faces[is_inside[mesh.faces].all(axis=1)][: 2 * max_vertices]
        vertex_indices, faces = np.unique(faces, return_inverse=True)
        return Mesh(mesh.vertices[vertex_indices], faces.reshape(-1, 3))

    return list(map(extract_patch, rng.choice(mesh.faces, patch_count)))


def build_surface(mesh: Mesh, unit: float, vertex_capacity: int, face_capacity: int) -> Surface:
    """Centre `mesh`, divide it by `unit`, and pad it to `vertex_capacity` and `face_capacity`.

    The padding faces use the last vertex, so `vertex_capacity` must exceed the vertex count.
    """
    vertices = ((mesh.vertices - mesh.vertices.mean(axis=0)) / unit).astype(np.float32)
    vertices = np.pad(vertices, ((0, vertex_capacity - len(vertices)), (0, 0)))
    faces = np.full((face_capacity, 3), vertex_capacity - 1, np.int32)
    faces[: len(mesh.faces)] = mesh.faces
    valid = np.bincount(mesh.faces.ravel(), minlength=vertex_capacity) > 0
    return Surface(vertices, faces, valid)  # type: ignore[arg-type]
