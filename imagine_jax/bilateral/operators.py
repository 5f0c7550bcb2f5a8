"""The linear operators behind splat, blur and slice. Their VJPs consist of the same operators."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from imagine_jax.bilateral.grouping import PointGroups
from imagine_jax.bilateral.normalisation import Scale
from imagine_jax.runtime.xla import (
    Chunk,
    fold_chunks,
    gather_clipped,
    prevent_fusion,
    sum_unrolled,
    with_linear_vjp,
)

Weights = Float[Array, "n d+1"]
PointValues = Float[Array, "n c"]
VertexValues = Float[Array, "rows c"]
# The sparsity pattern of the splat, by point and by vertex. It excludes the differentiable weights.
_Sparsity = tuple[Int[Array, "n d+1"], PointGroups]

# A larger lattice does not fit in a CPU's cache.
_MAX_CACHED_VERTICES = 100_000


class LatticePoints(NamedTuple):
    """Points that are embedded in a lattice.

    Attributes:
        vertices: The vertex indices of each point's simplex.
        weights: The corresponding barycentric weights, which are 0 for padding.
        valid: False for padding.
        groups: The same data, grouped by vertex.
    """

    vertices: Int[Array, "n d+1"]
    weights: Weights
    valid: Bool[Array, " n"]
    groups: PointGroups

    def scale_weights(self, scale: Scale) -> "LatticePoints":
        """Return these points with each point's weights multiplied by its `scale`."""
        if isinstance(scale, float):
            return self
        factors = gather_clipped(prevent_fusion(lax.stop_gradient(scale[:, 0])), self.groups.points)
        groups = self.groups._replace(weights=self.groups.weights * factors)
        return self._replace(weights=self.weights * scale, groups=groups)


def sum_weighted_rows(
    indices: Int[Array, "n k"], weights: Float[Array, "n k"], rows: Float[Array, "rows c"]
) -> Float[Array, "n c"]:
    """Compute the sum over k of `weights[:, k] * rows[indices[:, k]]`."""
    return sum_unrolled(
        weights[:, k, None] * gather_clipped(rows, indices[:, k]) for k in range(indices.shape[1])
    )


def _scatter_groups(
    row_count: int, sparsity: _Sparsity, _weights: Weights, values: PointValues
) -> VertexValues:
    _, groups = sparsity

    def add_chunk(sums: Array, chunk: Chunk) -> Array:
        group_sums = sum_weighted_rows(
            chunk.read(groups.points), chunk.read(groups.weights), values
        )
        targets = jnp.where(chunk.is_unvisited, chunk.read(groups.vertices), row_count)
        return sums.at[targets].add(group_sums, mode="drop", wrap_negative_indices=False)

    sums = jnp.zeros((row_count, values.shape[1]), values.dtype)
    elements_per_group = max(values.shape[1] // 2, 8)
    return fold_chunks(
        add_chunk, sums, len(groups.vertices), elements_per_group, groups.active_count
    )


def _compute_weights_gradient(
    sparsity: _Sparsity, values: PointValues, sums: VertexValues
) -> Weights:
    """Return the dot product of each point's `values` with the `sums` at each of its vertices."""
    vertices, _ = sparsity

    def write_chunk(gradient: Array, chunk: Chunk) -> Array:
        products = gather_clipped(sums, chunk.read(vertices)) * chunk.read(values)[:, None]
        return chunk.write(gradient, prevent_fusion(products).sum(axis=-1))

    gradient = jnp.zeros(vertices.shape, sums.dtype)
    return fold_chunks(write_chunk, gradient, len(values), vertices.shape[1] * values.shape[1])


# Each of these operators is the transpose of the other.
_scatter: Callable[..., Array] = with_linear_vjp(
    _scatter_groups,
    lambda _, sparsity, weights, values, sums: _compute_weights_gradient(sparsity, values, sums),
    lambda *arguments: _gather(*arguments),
)
_gather: Callable[..., Array] = with_linear_vjp(
    lambda _, sparsity, weights, sums: sum_weighted_rows(sparsity[0], weights, sums),
    lambda _, sparsity, weights, sums, values: _compute_weights_gradient(sparsity, values, sums),
    _scatter,
)


def scatter_to_vertices(points: LatticePoints, values: PointValues, row_count: int) -> VertexValues:
    """Add the weighted `values` of `points` to their vertices, in an array of `row_count` rows."""
    return _scatter(row_count, (points.vertices, points.groups), points.weights, values)


def gather_from_vertices(points: LatticePoints, sums: VertexValues) -> PointValues:
    """Interpolate the vertex values `sums` at `points`."""
    return _gather(len(sums), (points.vertices, points.groups), points.weights, sums)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def blur_axes(
    axis_neighbours: Int[Array, "2 d+1 rows"],
    active_row_count: Array,
    sums: VertexValues,
    reverse: bool,
) -> VertexValues:
    """Convolve vertex values with (1/2, 1, 1/2) along each lattice axis in sequence.

    Args:
        axis_neighbours: Each vertex's two neighbours along each axis.
        active_row_count: The number of rows to compute. The others are either unchanged or zero.
        sums: The values at the vertices.
        reverse: Whether to reverse the order of the axes, which gives the transpose.
    """
    row_count, channels = sums.shape
    is_large = row_count > _MAX_CACHED_VERTICES
    elements_per_row = max(channels // 4, 4) if is_large else max(4 * channels, 64)

    def blur_axis(
        buffers: tuple[Array, Array], neighbours: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        source, target = buffers

        def write_chunk(target: Array, chunk: Chunk) -> Array:
            neighbour_sum = sum_unrolled(gather_clipped(source, chunk.read(x)) for x in neighbours)
            result = chunk.read(source) + neighbour_sum / 2
            # XLA updates an array on one core. Unfused, the gathers run on all cores.
            return chunk.write(target, prevent_fusion(result) if is_large else result)

        target = fold_chunks(write_chunk, target, row_count, elements_per_row, active_row_count)
        return (target, source), None

    # Two iterations swap the buffers back, so with `unroll=2` neither needs a copy.
    buffers = sums, jnp.zeros_like(sums)
    neighbours = axis_neighbours[0], axis_neighbours[1]
    (result, _), _ = lax.scan(blur_axis, buffers, neighbours, reverse=reverse, unroll=2)
    return result


blur_axes.defvjp(
    lambda neighbours, count, sums, reverse: (
        blur_axes(neighbours, count, sums, reverse),
        (neighbours, count),
    ),
    lambda reverse, residuals, cotangent: (
        None,
        None,
        blur_axes(*residuals, cotangent, not reverse),
    ),
)
