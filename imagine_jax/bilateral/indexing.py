"""Assignment of indices to the vertices of the points' simplices, and lookup of their neighbours.

Vertices are indexed from 1, in the order of the points. Index 0 denotes an absent vertex. The owner
of a vertex is the first point whose simplex has it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from imagine_jax.bilateral import neighbourhoods, simplices
from imagine_jax.bilateral.hash_table import HashTable
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import (
    Chunk,
    fold_chunks,
    gather_clipped,
    get_concrete_max,
    prevent_fusion,
    sum_unrolled,
)

# The hash table's slot indices must fit in 32 bits.
MAX_POINTS = 100_000_000
_ELEMENTS_PER_LOOKUP = 16


class VertexIndex(NamedTuple):
    """The part of a lattice whose array shapes do not depend on the vertex count.

    Attributes:
        vertices: The vertex indices of each point's simplex, in order of remainder.
        weights: The corresponding barycentric weights.
        valid: False for padding.
        table: The map from each vertex's key to its owner.
        cumulative_counts: The number of vertices that each point and those before it own.
        vertex_count: The number of distinct vertices.
        has_large_features: Whether any magnitude is at least `LARGE_FEATURE`.
        has_non_finite_features: Whether any feature is NaN or infinite.
    """

    vertices: Int[Array, "n d+1"]
    weights: Float[Array, "n d+1"]
    valid: Bool[Array, " n"]
    table: HashTable
    cumulative_counts: Int[Array, " n"]
    vertex_count: Int[Array, ""]
    has_large_features: Bool[Array, ""]
    has_non_finite_features: Bool[Array, ""]

    @property
    def dimensions(self) -> int:
        """The number of features of a point."""
        return self.vertices.shape[1] - 1

    @property
    def max_capacity(self) -> int:
        """The capacity that always suffices: the vertex count if no points share a vertex."""
        return self.vertices.size


class _InsertionState(NamedTuple):
    """The result of inserting points. A NaN feature makes `max_magnitude` infinite."""

    weights: Float[Array, "n d+1"]
    table: HashTable
    owners: Int[Array, "d+1 n"]
    max_magnitude: Float[Array, ""]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _insert_points(
    features: Float[Array, "d n"], valid: Array, allow_large: bool
) -> _InsertionState:
    d, n = features.shape

    def insert_chunk(state: _InsertionState, chunk: Chunk) -> _InsertionState:
        chunk_valid = chunk.read(valid)
        chunk_features = jnp.where(chunk_valid, chunk.read(features, 1), 0)
        codes, weights = simplices.find_simplices(chunk_features, allow_large)
        table, owners = state.table.insert_points(chunk, codes, chunk_valid)
        weights = chunk.write(state.weights, prevent_fusion(weights * chunk_valid).T)
        owners = chunk.write(state.owners, owners, 1)
        magnitudes = jnp.where(jnp.isnan(chunk_features), np.inf, abs(chunk_features))
        max_magnitude = jnp.maximum(state.max_magnitude, prevent_fusion(magnitudes).max())
        return _InsertionState(weights, table, owners, max_magnitude)

    weights, owners = jnp.zeros((n, d + 1), jnp.float32), jnp.zeros((d + 1, n), jnp.int32)
    table = HashTable.create_empty(n, d, allow_large)
    initial_state = _InsertionState(weights, table, owners, jnp.float32(0))
    return fold_chunks(insert_chunk, initial_state, n, d + 1)


def _insert_points_forward(
    features: Array, valid: Array, allow_large: bool
) -> tuple[_InsertionState, tuple[Array, ...]]:
    state = _insert_points(features, valid, allow_large)
    return state, (state.table.codes, features, valid)


def _insert_points_backward(
    _allow_large: bool, residuals: tuple[Array, ...], cotangent: _InsertionState
) -> tuple[Array, None]:
    codes, features, valid = residuals
    gradient = simplices.compute_features_gradient(codes, features, cotangent.weights)
    return jnp.where(valid, gradient, 0), None


_insert_points.defvjp(_insert_points_forward, _insert_points_backward)


@partial(jax.jit, static_argnames="allow_large")
def _index_vertices(
    features: Float[Array, "d n"], valid: Bool[Array, " n"], allow_large: bool
) -> VertexIndex:
    d, n = features.shape
    weights, table, owners, max_magnitude = _insert_points(
        features.astype(jnp.float32), valid, allow_large
    )

    # Bit k is set if the point owns its vertex of remainder k.
    ownership_bits = sum_unrolled(
        (owner == jnp.arange(n)).astype(jnp.int32) << k for k, owner in enumerate(owners)
    )
    ownership_bits = prevent_fusion(ownership_bits)
    counts = prevent_fusion(jnp.cumsum(lax.population_count(ownership_bits), dtype=jnp.int32))
    # A vertex's index is its owner's cumulative count, minus the number of that owner's vertices
    # with a higher remainder.
    owners = jnp.minimum(owners.T, n - 1)
    higher_bits = gather_clipped(ownership_bits, owners) >> np.arange(1, d + 2, dtype=np.int32)
    higher_count = lax.population_count(higher_bits)
    vertices = jnp.where(valid[:, None], gather_clipped(counts, owners) - higher_count, 0)
    flags = max_magnitude >= simplices.LARGE_FEATURE, max_magnitude == np.inf
    return VertexIndex(vertices, weights, valid, table, counts, counts[-1], *flags)


def validate_point_count(point_count: int) -> None:
    """Raise `InputError` if `point_count` exceeds `MAX_POINTS`."""
    if point_count > MAX_POINTS:
        raise InputError(
            f"{point_count:,} points, including padding, exceed the limit of {MAX_POINTS:,}; split"
            " the input"
        )


def start_indexing(
    features: Float[Any, "d n"], valid: Bool[Any, " n"]
) -> Callable[[], VertexIndex]:
    """Start indexing the vertices of the `valid` points of `features` asynchronously.

    Returns:
        A function that waits for the index. Outside `jit`, it raises `InputError` if a feature is
        NaN or infinite.
    """
    d, n = features.shape
    if not 1 <= d <= simplices.MAX_DIMENSIONS:
        raise InputError(
            f"there are {d} features per point; pass 1 to {simplices.MAX_DIMENSIONS}, on the last"
            " axis"
        )
    validate_point_count(n)
    # Large features are rare and slow. Under `jit`, this first attempt is dead code and never runs.
    index = _index_vertices(features, valid, allow_large=False)

    def wait_for_index() -> VertexIndex:
        if get_concrete_max(index.has_non_finite_features):
            raise InputError(
                "the features contain NaN or infinity; replace those values, or set `valid` to"
                " False for their points"
            )
        if get_concrete_max(index.has_large_features) == 0:
            return index
        return _index_vertices(features, valid, allow_large=True)

    return wait_for_index


def index_bounded_features(
    features: Float[Array, "d n"], valid: Bool[Array, " n"] | None = None
) -> VertexIndex:
    """Index the `valid` points of `features`, which must be finite and below `LARGE_FEATURE`.

    Under `jit`, this is twice as fast as `start_indexing`.
    """
    valid = jnp.ones(features.shape[1], bool) if valid is None else valid
    return _index_vertices(prevent_fusion(features), valid, allow_large=False)


def find_neighbours(
    index: VertexIndex, offsets: Int[np.ndarray, "t d+1"], capacity: int
) -> Int[Array, "t capacity+1"]:
    """Return the vertex at each of `offsets` from each of the first `capacity` vertices of `index`.

    `offsets` must include the negation of each offset.
    """
    n, corner_count = index.vertices.shape
    row_count = capacity + 1
    # Only one offset of each opposite pair is looked up. Each result fills in both directions.
    opposites = neighbourhoods.find_opposite_taps(offsets)
    queried_taps = np.flatnonzero(opposites >= np.arange(len(offsets)))
    starts = np.append(queried_taps, opposites[queried_taps]).astype(np.int32)[:, None] * row_count

    def link_chunk(neighbours: Array, chunk: Chunk) -> Array:
        vertex = chunk.indices
        owner = jnp.searchsorted(index.cumulative_counts, vertex).clip(max=n - 1)
        is_vertex = gather_clipped(index.vertices, owner) == vertex[:, None]
        remainder = sum_unrolled(
            k * is_vertex[:, k] for k in np.arange(corner_count, dtype=np.int32)
        )
        keys = index.table.compute_keys(owner, remainder)
        *keys, remainder = prevent_fusion(jnp.stack([*keys, remainder]))

        keys, remainder = simplices.translate_vertices(keys, remainder, offsets[queried_taps])
        is_active = jnp.tile((vertex > 0) & (vertex <= index.vertex_count), (len(queried_taps), 1))
        neighbour_owner = index.table.find_owners(keys, remainder, is_active)
        neighbour = jnp.where(
            neighbour_owner < n,
            gather_clipped(index.vertices.ravel(), neighbour_owner * corner_count + remainder),
            0,
        )
        vertex = jnp.where(neighbour > 0, vertex, 0)
        targets = starts + jnp.vstack([vertex, neighbour.clip(max=capacity)])
        return neighbours.at[targets.ravel()].set(
            jnp.vstack([neighbour, vertex]).ravel(), mode="drop", wrap_negative_indices=False
        )

    neighbours = jnp.zeros(len(offsets) * row_count, jnp.int32)
    active_row_count = jnp.minimum(index.vertex_count, capacity) + 1
    elements_per_row = _ELEMENTS_PER_LOOKUP * len(queried_taps)
    neighbours = fold_chunks(link_chunk, neighbours, row_count, elements_per_row, active_row_count)
    return neighbours.reshape(len(offsets), -1)
