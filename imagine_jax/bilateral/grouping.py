"""Grouping of points by vertex, which replaces most of a splat's scatters by gathers.

XLA scatters on one core, five times slower than it gathers. So the points of each vertex are split
into groups of a fixed size, and only each group's sum is scattered. An "entry" is one pair of a
point and a vertex of its simplex.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from imagine_jax.runtime import xla
from imagine_jax.runtime.xla import gather_clipped

_MAX_GROUP_SIZE = 16
# The number of slots that the groups occupy, and the entry in each slot.
_SlotAssignment = tuple[Array, Array]


class PointGroups(NamedTuple):
    """Fixed-size groups of points that share a vertex.

    Attributes:
        points: The point indices. An incomplete group repeats its first point, with weight 0.
        weights: Each point's barycentric weight for the group's vertex.
        vertices: The vertex of each group.
        active_count: The number of non-empty groups, which come first.
    """

    points: Int[Array, "groups size"]
    weights: Float[Array, "groups size"]
    vertices: Int[Array, " groups"]
    active_count: Int[Array, ""]


def _assign_slots_serially(
    vertices: Int[Array, " entries"], row_count: int, group_size: int, slots: Array
) -> _SlotAssignment:
    """Assign one entry per iteration. On a CPU this loop is one kernel, far faster than a sort."""
    read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    write = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    offset_mask = group_size - 1

    def assign_entry(entry: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        next_slots, slot_count, slots = state
        vertex = read(vertices, entry)
        slot = read(next_slots, vertex)
        # A vertex with no incomplete group starts a new one after all the others.
        next_slots = write(next_slots, jnp.where(slot & offset_mask, slot, slot_count) + 1, vertex)
        # Read again: using a value from before the update would make XLA copy the array.
        slot = read(next_slots, vertex) - 1
        slot_count = jnp.maximum(slot_count, (slot | offset_mask) + 1)
        return next_slots, slot_count, write(slots, entry, slot)

    initial_state = jnp.zeros(row_count, jnp.int32), jnp.int32(0), slots
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(vertices)), assign_entry, initial_state)[1:]


def _assign_slots_by_sorting(
    vertices: Int[Array, " entries"], row_count: int, group_size: int, slots: Array
) -> _SlotAssignment:
    """Assign all entries in parallel, for accelerators."""
    entries = jnp.arange(len(vertices), dtype=jnp.int32)
    vertices, order = lax.sort_key_val(jnp.minimum(vertices, row_count - 1), entries)
    run_starts = lax.cummax(jnp.where(vertices != jnp.roll(vertices, 1), entries, 0))
    offset = (entries - run_starts) % group_size
    # With `group_size` 1, XLA would constant-fold this sum, which takes it many seconds.
    group_ends = jnp.cumsum(lax.optimization_barrier(offset == 0), dtype=jnp.int32) * group_size
    return group_ends[-1], slots.at[group_ends - group_size + offset].set(
        order, unique_indices=True
    )


def group_points(
    vertices: Int[Array, "n d+1"], weights: Float[Array, "n d+1"], row_count: int
) -> PointGroups:
    """Group points by their `vertices`, for a lattice of `row_count` rows.

    The groups hold a copy of `weights` that has no gradient.
    """
    entry_count, corner_count = vertices.size, vertices.shape[1]
    # At worst, every vertex has one nearly empty group. This size limits that overhead to 50%.
    group_size = min(1 << max(entry_count // row_count // 2, 1).bit_length() - 1, _MAX_GROUP_SIZE)
    group_count = (entry_count + (group_size - 1) * row_count) // group_size
    assign_slots = _assign_slots_serially if xla.is_cpu_backend() else _assign_slots_by_sorting

    @sequential_vmap
    def fill_slots(vertices: Array) -> _SlotAssignment:
        empty_slots = jnp.full(group_count * group_size, entry_count, jnp.int32)
        return assign_slots(vertices, row_count, group_size, empty_slots)

    slot_count, slots = fill_slots(vertices.ravel())
    slots = slots.reshape(group_count, group_size)
    is_filled, first_entry = slots < entry_count, slots[:, :1]
    return PointGroups(
        lax.div(jnp.where(is_filled, slots, first_entry), jnp.int32(corner_count)),
        jnp.where(is_filled, gather_clipped(lax.stop_gradient(weights).ravel(), slots), 0),
        jnp.where(is_filled[:, 0], gather_clipped(vertices.ravel(), first_entry[:, 0]), row_count),
        lax.div(slot_count, jnp.int32(group_size)),
    )
