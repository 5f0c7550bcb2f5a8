"""Construction of lattices, and the choice of their vertex capacity."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from imagine_jax.bilateral import neighbourhoods
from imagine_jax.bilateral.grouping import group_points
from imagine_jax.bilateral.indexing import VertexIndex, find_neighbours, start_indexing
from imagine_jax.bilateral.operators import LatticePoints
from imagine_jax.bilateral.padding import round_up_row_count
from imagine_jax.bilateral.validation import concatenate_point_sets, validate_point_sets
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import compute_vmap_max, get_concrete_max

# The size limit of a learned filter's neighbour table, in entries of four bytes.
MAX_NEIGHBOUR_ENTRIES = 1 << 29
# A photograph's vertex count rarely exceeds this fraction of `max_capacity` or, if the photograph
# is small, this multiple of the square root of `max_capacity`.
_TYPICAL_FRACTION, _TYPICAL_SQRT_MULTIPLE = 1 / 64, 28
_CAPACITY_GROWTH_FACTOR = 4


class Lattice(NamedTuple):
    """A permutohedral lattice with its points. It is a pytree, created by `build_lattice`.

    Attributes:
        inputs: The points that values are splatted from.
        outputs: The points that values are sliced at, or None if they are the input points.
        axis_neighbours: Each vertex's two neighbours along each axis.
        tap_neighbours: Each vertex's neighbour for each tap of a learned filter, or None if the
            lattice's neighbourhood is 0.
        vertex_count: The number of distinct vertices of the points' simplices.
        validity_factor: A factor of every result: 1, or NaN if construction failed under `jit`.
    """

    inputs: LatticePoints
    outputs: LatticePoints | None
    axis_neighbours: Int[Array, "2 d+1 capacity+1"]
    tap_neighbours: Int[Array, "taps capacity+1"] | None
    vertex_count: Int[Array, ""]
    validity_factor: Float[Array, ""]

    @property
    def slice_points(self) -> LatticePoints:
        """The points that values are sliced at: `outputs`, or otherwise `inputs`."""
        return self.outputs or self.inputs

    @property
    def dimensions(self) -> int:
        """The number of features of a point."""
        return self.axis_neighbours.shape[-2] - 1

    @property
    def active_row_count(self) -> Int[Array, ""]:
        """The number of rows in use, including row 0, which represents absent vertices."""
        return jnp.minimum(self.vertex_count, self.capacity) + 1

    @property
    def capacity(self) -> int:
        """The maximum number of vertices."""
        return self.axis_neighbours.shape[-1] - 1


@partial(jax.jit, static_argnames=("capacity", "neighbourhood", "input_count"))
def assemble_lattice(
    index: VertexIndex, capacity: int, neighbourhood: int = 0, input_count: int | None = None
) -> Lattice:
    """Build a lattice from `index`, with `capacity` and `neighbourhood` as in `build_lattice`.

    The first `input_count` points, by default all, are the inputs. Any others are the outputs.
    """
    d = index.dimensions
    axis_offsets, tap_neighbours = neighbourhoods.build_axis_offsets(d), None
    if neighbourhood:
        tap_offsets = neighbourhoods.offsets(d, neighbourhood)
        if len(tap_offsets) * capacity > MAX_NEIGHBOUR_ENTRIES:
            raise InputError(
                f"{len(tap_offsets):,} taps for {capacity:,} vertices exceed the limit of"
                f" {MAX_NEIGHBOUR_ENTRIES:,} neighbour entries; use a smaller `neighbourhood` or"
                " coarser features, or under `jit` pass a `capacity`"
            )
        tap_neighbours = find_neighbours(index, tap_offsets, capacity)
        axis_neighbours = tap_neighbours[neighbourhoods.find_tap_indices(axis_offsets, tap_offsets)]
    else:
        axis_neighbours = find_neighbours(index, axis_offsets, capacity)

    def select_points(rows: slice) -> LatticePoints:
        vertices, weights, valid = index.vertices[rows], index.weights[rows], index.valid[rows]
        return LatticePoints(
            vertices, weights, valid, group_points(vertices, weights, capacity + 1)
        )

    has_outputs = input_count is not None and input_count < len(index.valid)
    inputs = select_points(np.s_[:input_count])
    outputs = select_points(np.s_[input_count:]) if has_outputs else None
    # Compiled code cannot raise an error, so a failure makes every result NaN.
    has_failed = (index.vertex_count > capacity) | index.has_non_finite_features
    validity_factor = jnp.where(has_failed, jnp.float32(np.nan), 1)
    axis_neighbours = axis_neighbours.reshape(2, d + 1, -1)
    return Lattice(
        inputs, outputs, axis_neighbours, tap_neighbours, index.vertex_count, validity_factor
    )


def _validate_capacity(capacity: int, index: VertexIndex) -> int:
    vertex_count = get_concrete_max(index.vertex_count)
    if capacity < max(vertex_count or 0, 1):
        raise InputError(
            f"a `capacity` of {capacity} is too low for {vertex_count or 'these'} vertices;"
            " increase it, or omit it"
        )
    return min(int(capacity), index.max_capacity)


def _choose_capacity(index: VertexIndex, vertex_count: int | None) -> int:
    """Return one of a few capacities, so that most images of one size share a compiled program."""
    limit = index.max_capacity
    capacity = int(max(_TYPICAL_FRACTION * limit, _TYPICAL_SQRT_MULTIPLE * limit**0.5))
    while capacity < (vertex_count or 0):
        capacity *= _CAPACITY_GROWTH_FACTOR
    return min(capacity, limit)


def call_with_capacities(
    function: Callable[[tuple[int, ...]], PyTree],
    indices: Sequence[VertexIndex],
    capacity: int | None,
) -> PyTree:
    """Call `function` with a capacity for each of `indices`: `capacity`, or a sufficient one.

    Under `jit` the vertex counts are unknown, so `function` is compiled for both typical and
    worst-case capacities, and the branch is selected at run time.
    """
    if capacity is not None:
        return function(tuple(_validate_capacity(capacity, index) for index in indices))
    vertex_counts = [get_concrete_max(index.vertex_count) for index in indices]
    typical = tuple(map(_choose_capacity, indices, vertex_counts))
    worst_case = tuple(index.max_capacity for index in indices)
    if None not in vertex_counts or typical == worst_case:
        return function(typical)
    overflows = jnp.array(
        [index.vertex_count > limit for index, limit in zip(indices, typical, strict=True)]
    )
    # Without the checkpoint, the typical branch would also allocate the other's VJP residuals.
    return lax.cond(
        compute_vmap_max(overflows.any()),
        jax.checkpoint(lambda: function(worst_case)),
        lambda: function(typical),
    )


def build_lattice(
    features: Float[ArrayLike, "n d"],
    out_features: Float[ArrayLike, "m d"] | None = None,
    *,
    valid: Bool[ArrayLike, " n"] | None = None,
    out_valid: Bool[ArrayLike, " m"] | None = None,
    neighbourhood: int = 0,
    capacity: int | None = None,
) -> Lattice:
    """Build a lattice that any number of filter calls can reuse.

    Args:
        features: The input points' features, in standard deviations, with 1 to 8 dimensions.
        out_features: The output points' features. By default, the outputs are the input points.
        valid: False for padding, which may have any value, affects nothing and gets zero results.
        out_valid: The same mask for `out_features`.
        neighbourhood: The largest neighbourhood (0, 1 or 2) of a learned filter on this lattice.
        capacity: The maximum vertex count. The default fits the data or, under `jit`, any data. If
            it is too low, `InputError` is raised or, under `jit`, every result is NaN.
    """
    point_sets = validate_point_sets(features, out_features, valid, out_valid)
    wait_for_index = start_indexing(*concatenate_point_sets(point_sets))
    index = wait_for_index()
    if capacity is None:
        vertex_count = get_concrete_max(index.vertex_count)
        capacity = index.max_capacity if vertex_count is None else round_up_row_count(vertex_count)
    capacity = _validate_capacity(capacity, index)
    return assemble_lattice(index, capacity, neighbourhood, len(point_sets[0].valid))
