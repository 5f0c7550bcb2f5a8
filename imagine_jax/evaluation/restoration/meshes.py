"""Errors between meshes with corresponding vertices, and images of meshes for the report."""

import jax
import numpy as np
from jaxtyping import Float, Int
from PIL import Image, ImageDraw

from imagine_jax.errors import InputError
from imagine_jax.inference.restoration.mesh_topology import (
    build_surface,
    compute_mean_edge_length,
    weld_mesh,
)
from imagine_jax.io.meshes import Mesh
from imagine_jax.models.mesh_denoiser import Edges, Surface, Vectors

# In mean edge lengths. The strongest noise that can be configured has a median length of 3.1.
_MAX_MEDIAN_DISTANCE = 5.0
_IMAGE_SIZE = 512
_LIGHT_DIRECTION = 0.3, -0.5, 0.81


def compute_vertex_errors(vertices: Float[np.ndarray, "n 3"], truth: Mesh) -> dict[str, float]:
    """Return the RMS distance of `vertices` from those of `truth`, in all and along its normals.

    `truth` must be welded. The unit is its mean edge length.
    """
    edge_length, vertex_count = compute_mean_edge_length(truth), len(truth.vertices)
    surface = build_surface(truth, edge_length, vertex_count + 1, len(truth.faces))
    errors = (vertices - truth.vertices) / edge_length
    normal_errors = np.sum(errors * np.asarray(_compute_normals(surface))[:vertex_count], axis=1)
    return {
        "vertex_error": np.sqrt(np.sum(errors**2) / vertex_count),
        "normal_error": np.sqrt(np.mean(normal_errors**2)),
    }


@jax.jit
def _compute_normals(surface: Surface) -> Vectors:
    return Edges(surface).compute_normals(surface.vertices)


def match_vertices(mesh: Mesh, truth: Mesh) -> tuple[Mesh, Int[np.ndarray, " n"]]:
    """Return `truth` welded and without unused vertices, and the index of each vertex in `mesh`.

    The two must list either their vertices or, as STL files do, their faces in the same order.
    """
    corners = truth.vertices[truth.faces].reshape(-1, 3)
    welded, welded_indices = weld_mesh(Mesh(corners, np.arange(len(corners)).reshape(-1, 3)))
    indices = np.empty(len(welded.vertices), int)
    face_set, true_face_set = (np.unique(np.sort(x.faces), axis=0) for x in (mesh, truth))
    if np.array_equal(face_set, true_face_set):
        indices[welded_indices], is_match = truth.faces.ravel(), True
    elif is_match := mesh.faces.shape == truth.faces.shape:
        indices[welded_indices] = mesh.faces.ravel()
        is_match = np.array_equal(
            mesh.vertices[indices[welded_indices]], mesh.vertices[mesh.faces.ravel()]
        )
    if not is_match:
        raise InputError(
            f"its {len(mesh.vertices)} vertices and {len(mesh.faces)} faces do not correspond to"
            f" the {len(truth.vertices)} and {len(truth.faces)} of its truth; save both meshes with"
            " the same vertices and faces, in the same order"
        )
    distances = np.linalg.norm(mesh.vertices[indices] - welded.vertices, axis=1)
    if (distance := np.median(distances) / compute_mean_edge_length(welded)) > _MAX_MEDIAN_DISTANCE:
        raise InputError(
            f"its vertices are about {distance:.3g} edge lengths from those of its truth; save both"
            " meshes in the same unit and coordinate system"
        )
    return welded, indices


def render_mesh(mesh: Mesh, reference: Mesh) -> Float[np.ndarray, "h w 1"]:
    """Return a flat-shaded image of `mesh`, viewed along the axis where `reference` is thinnest."""
    centre = reference.vertices.mean(axis=0)
    _, axes = np.linalg.eigh(np.cov(reference.vertices.T))
    points, reference_points = ((x.vertices - centre) @ axes[:, ::-1] for x in (mesh, reference))
    origin, extent = reference_points.min(axis=0), np.ptp(reference_points, axis=0).max()
    corners = (_IMAGE_SIZE * (0.02 + 0.96 * (points - origin) / extent))[mesh.faces]
    normals = np.cross(*(corners[:, 1:] - corners[:, :1]).swapaxes(0, 1))
    normal_lengths = np.linalg.norm(normals, axis=1) + 1e-9
    intensities = 40 + 215 * np.abs(normals @ _LIGHT_DIRECTION) / normal_lengths
    image = Image.new("L", (_IMAGE_SIZE, _IMAGE_SIZE))
    canvas = ImageDraw.Draw(image)
    for face in np.argsort(corners[..., 2].sum(axis=1)):  # From back to front.
        canvas.polygon(corners[face, :, :2].ravel().tolist(), int(intensities[face]))
    return np.asarray(image)[..., None] / np.float32(255)
