"""Denoising of triangle meshes. The unit of length is the mean edge length."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from imagine_jax.models.bilateral_network import FILTERED_HIDDEN_CHANNELS, ScaledBilateral
from imagine_jax.models.restoration import Correction, FilterPoints, RestorationProblem
from imagine_jax.nets import Network
from imagine_jax.runtime.xla import Chunk, fold_chunks, gather_clipped, prevent_fusion, sum_unrolled

Vectors = Float[Array, "n 3"]

_BASE_SMOOTHING_ITERATIONS = 10
# The number of learned weightings with which each vertex averages its edge vectors.
_EDGE_WEIGHT_COUNT = 4


class Surface(NamedTuple):
    """A consistently wound triangle mesh, padded with invalid vertices and faces between those."""

    vertices: Vectors
    faces: Int[Array, "f 3"]
    valid: Bool[Array, " n"]


class Edges:
    """Per-vertex reductions over the directed edges of a surface.

    Two edges start at each corner of a face, so an interior edge counts twice in each direction.

    Attributes:
        degree: The number of edges that start at each vertex.
    """

    def __init__(self, surface: Surface) -> None:
        self._faces, self._vertex_count = surface.faces, len(surface.vertices)
        self.degree = self._sum_over_corners(lambda vertex, *_: jnp.full((len(vertex), 1), 2.0), 1)

    def _sum_over_corners(
        self, corner_function: Callable[..., Array], channels: int, dtype: Any = "f4"
    ) -> Array:
        """Sum `corner_function(vertex, next_vertex, previous_vertex)` over each vertex's corners.

        A large mesh is processed in chunks, so that the intermediate arrays stay in the CPU cache.
        """

        def add_chunk(sums: Array, chunk: Chunk) -> Array:
            faces = chunk.read(self._faces).T
            vertex, *others = (
                prevent_fusion(jnp.roll(faces, -k, axis=0).ravel()) for k in range(3)
            )
            indices = jnp.where(jnp.tile(chunk.is_unvisited, 3), vertex, self._vertex_count)
            terms = prevent_fusion(corner_function(vertex, *others).astype(dtype))
            return sums.at[indices].add(terms, mode="drop", wrap_negative_indices=False)

        sums = jnp.zeros((self._vertex_count, channels), dtype)
        return fold_chunks(add_chunk, sums, len(self._faces), 3 * channels)

    def average_over_edges(
        self, edge_function: Callable[[Array, Array], Array], channels: int
    ) -> Float[Array, "n c"]:
        """Average `edge_function(starts, ends)`, of width `channels`, over each vertex's edges."""
        sums = self._sum_over_corners(
            lambda start, *ends: sum_unrolled(edge_function(start, end) for end in ends), channels
        )
        return sums / jnp.maximum(self.degree, 1)

    def compute_laplacian(self, values: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Return the mean of `values` over each vertex's neighbours, minus the vertex's value."""
        return self.average_over_edges(
            partial(_subtract_rows, prevent_fusion(values)), values.shape[1]
        )

    def compute_interior_mask(self) -> Bool[Array, "n 1"]:
        """Return true for the vertices that are not on a boundary."""

        # Around an interior vertex, the next and the previous corners are the same set of vertices.
        def subtract_indices(_: Array, next_vertex: Array, previous_vertex: Array) -> Array:
            return (next_vertex - previous_vertex)[:, None]

        return self._sum_over_corners(subtract_indices, 1, jnp.int32) == 0

    def compute_normals(self, vertices: Vectors) -> Vectors:
        """Return the unit normal at each of `vertices`, weighting the adjacent faces by area."""

        def compute_face_normal(start: Array, *ends: Array) -> Array:
            first_edge, second_edge = (_subtract_rows(vertices, start, end) for end in ends)
            return jnp.cross(first_edge, second_edge)

        sums = self._sum_over_corners(compute_face_normal, 3)
        return sums / _compute_norm(sums)


def _subtract_rows(values: Array, starts: Array, ends: Array) -> Array:
    return gather_clipped(values, ends) - gather_clipped(values, starts)


def _compute_norm(vectors: Array) -> Array:
    return jnp.sqrt(_compute_dot(vectors, vectors) + 1e-6)


def _compute_dot(left: Array, right: Array) -> Array:
    return sum(left[..., axis, None] * right[..., axis, None] for axis in range(3))  # type: ignore[return-value]


def apply_taubin_smoothing(
    surface: Surface, iterations: int, shrink_rate: float = 0.5, inflate_rate: float = 0.53
) -> Vectors:
    """Return the vertices of `surface` after `iterations` rounds of Taubin smoothing.

    Each round is a Laplacian step of size `shrink_rate` and an opposite one of size `inflate_rate`.
    Boundary vertices are fixed: their neighbours lie on one side, so the boundary would shrink.
    """
    edges = Edges(surface)
    interior = edges.compute_interior_mask()

    def step(index: Array, vertices: Vectors) -> Vectors:
        rate = jnp.where(index % 2, -inflate_rate, shrink_rate)
        return vertices + rate * interior * edges.compute_laplacian(vertices)

    return lax.fori_loop(0, 2 * iterations, step, surface.vertices)


def build_filter_inputs(surface: Surface) -> tuple[FilterPoints, Correction]:
    """Return the inputs of a filter on the displacements of `surface` from a smoothed base mesh.

    The two feature groups are the positions and the normals of the base mesh.
    """
    base = apply_taubin_smoothing(surface, _BASE_SMOOTHING_ITERATIONS, 0.6, 0.55)
    points = FilterPoints([base, Edges(surface).compute_normals(base)], valid=surface.valid)
    return points, Correction(base, surface.vertices - base, jnp.zeros_like(base))


class MeshDenoiser(Network, kw_only=True):
    """A network that moves each vertex along its normal and towards its neighbours.

    The learned coefficients depend only on lengths and angles. The attributes have the same
    meaning as in `BilateralNetwork`.
    """

    layers: int = 2
    width: int = 48
    neighbourhood: int = 0
    bilateral: bool = True

    @nn.compact
    def __call__(self, surface: Surface) -> Vectors:
        edges, estimate = Edges(surface), apply_taubin_smoothing(surface, 1)
        hidden = self._apply_dense(edges.degree / 6 - 2, self.width)
        for layer in range(self.layers):
            normals = edges.compute_normals(lax.stop_gradient(estimate))
            residual = surface.vertices - estimate
            hidden_values = self._apply_dense(hidden, FILTERED_HIDDEN_CHANNELS)
            values = jnp.hstack([surface.vertices, normals, hidden_values])
            filtered = jnp.zeros_like(values)
            if self.bilateral:
                bilateral = ScaledBilateral((2.5 / 1.25**layer, 0.4), self.neighbourhood)
                filtered = bilateral([estimate, normals], values, surface.valid)
            laplacian = edges.compute_laplacian(estimate)
            directions = [
                residual,
                laplacian,
                edges.compute_laplacian(laplacian),
                residual + filtered[:, :3],
                filtered[:, 3:6],
            ]
            invariants = [
                invariant
                for direction in directions
                for invariant in (_compute_dot(direction, normals), _compute_norm(direction))
            ]
            # Bound the features, because some meshes have edges many times the mean length.
            features = nn.soft_sign(jnp.hstack([*invariants, filtered[:, 6:]]))
            hidden += self._apply_dense(features, self.width, gain=10)
            messages, edge_means = self._pass_messages(edges, hidden, estimate, normals, residual)
            activations = nn.relu(self._apply_dense(hidden, self.width) + messages)
            hidden += self._apply_dense(activations, self.width)
            hidden *= lax.rsqrt(1 + jnp.mean(hidden**2, axis=1, keepdims=True))

            # Each direction gets separate coefficients for its normal and tangential components.
            basis = jnp.stack([*directions, *edge_means], axis=1)
            along_normal = _compute_dot(basis, normals[:, None]) * normals[:, None]
            basis = jnp.concatenate([normals[:, None], along_normal, basis - along_normal], axis=1)
            coefficients = jnp.tanh(self._apply_dense(nn.relu(hidden), basis.shape[1], gain=1e-3))
            estimate += jnp.sum(coefficients[..., None] * basis, axis=1)
        return estimate

    def _build_pure_dense(
        self, input_width: int, width: int, gain: float = 1.0
    ) -> Callable[[Array], Array]:
        """Create a dense layer and return it as a pure function, which a `lax` loop can call."""
        layer = nn.Dense(width, dtype=self.dtype, kernel_init=self._build_initializer(gain))
        layer(jnp.zeros(input_width))
        unbound, variables = layer.unbind()
        return partial(unbound.apply, variables)  # type: ignore[return-value]

    def _pass_messages(
        self, edges: Edges, hidden: Array, estimate: Vectors, normals: Vectors, residual: Vectors
    ) -> tuple[Array, list[Vectors]]:
        """Return each vertex's aggregated messages, and weighted means of its edge vectors."""
        width = self.width // 3
        embeddings = [prevent_fusion(self._apply_dense(hidden, width)) for _ in range(2)]
        embed_geometry = self._build_pure_dense(6, width, gain=10)
        predict_weights = self._build_pure_dense(width, _EDGE_WEIGHT_COUNT)
        estimate, normals, residual = map(prevent_fusion, (estimate, normals, residual))

        def compute_edge_outputs(*endpoints: Array) -> Array:
            edge = _subtract_rows(estimate, *endpoints)
            start_normal, end_normal = (gather_clipped(normals, vertex) for vertex in endpoints)
            length = _compute_norm(edge)
            projected_residuals = [
                _compute_dot(gather_clipped(residual, vertex), edge) / length
                for vertex in endpoints
            ]
            geometry = jnp.hstack(
                [
                    length - 1,
                    _compute_dot(edge, start_normal),
                    _compute_dot(edge, end_normal),
                    1 - _compute_dot(start_normal, end_normal),
                    *projected_residuals,
                ]
            )
            embedding = sum_unrolled(map(gather_clipped, embeddings, endpoints))
            message = nn.relu(embedding + embed_geometry(nn.soft_sign(geometry)))
            weighted = nn.soft_sign(predict_weights(message))[..., None] * edge[:, None]
            return jnp.hstack([message, weighted.reshape(len(edge), -1)])

        means = edges.average_over_edges(compute_edge_outputs, width + 3 * _EDGE_WEIGHT_COUNT)
        messages = self._apply_dense(means[:, :width], self.width)
        return messages, jnp.split(means[:, width:], _EDGE_WEIGHT_COUNT, 1)


MESH_DENOISING = RestorationProblem(build_filter_inputs, MeshDenoiser)
