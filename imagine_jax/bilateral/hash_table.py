"""An open-addressing hash table of vertices, with vectorised insertion and lookup.

The table has one partition for each remainder. A slot holds the index of a point whose simplex has
the vertex. Whole keys are compared, and collisions are resolved by double hashing, with one probe
for every pending key in each iteration.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, UInt

from imagine_jax.bilateral.simplices import MAX_DIMENSIONS, SimplexCodes, compute_vertex_keys
from imagine_jax.runtime.xla import (
    Chunk,
    compute_vmap_max,
    gather_clipped,
    prevent_fusion,
    sum_unrolled,
)

# This keeps the load factor at or below 1/2.
_SLOTS_PER_POINT = 2
_PENDING = -1
# An odd multiplier for each word of a key, from the fractional part of the square root of a prime.
_PRIMES = np.array([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53])
_MULTIPLIERS = (np.sqrt(_PRIMES) % 1 * 2**32).astype(np.uint32) | 1


def _hash_keys(keys: Sequence[Array]) -> UInt[Array, "2 ..."]:
    """Return the initial hash and the probe stride of each key.

    The initial hash is linear, so the compact set of an image's vertices usually has no collisions.
    """
    words = [key.astype(jnp.uint32) for key in keys]

    def mix_word(state: Array, word: ArrayLike) -> Array:
        state = (state ^ word) * _MULTIPLIERS[0]
        return state ^ (state >> 15)

    initial = sum_unrolled(word * factor for word, factor in zip(words, _MULTIPLIERS, strict=False))
    stride = mix_word(reduce(mix_word, words), _MULTIPLIERS[1]) | 1
    return prevent_fusion(jnp.stack([initial, stride]))


def _has_pending_keys(state: tuple[Array, ...]) -> Array:
    owners = state[-1]
    # XLA reduces integers slowly, so a few rows are first combined elementwise.
    minima = reduce(jnp.minimum, owners) if len(owners) <= MAX_DIMENSIONS + 1 else owners
    return compute_vmap_max(minima.min() == _PENDING)


class HashTable(NamedTuple):
    """A map from each vertex to its owner: the first point whose simplex has that vertex.

    Attributes:
        codes: The simplex of each of the n points, from which keys are recomputed.
        slots: The owner in each slot, or n if the slot is empty.
    """

    codes: SimplexCodes
    slots: Int[Array, " size"]

    @classmethod
    def create_empty(cls, n: int, d: int, allow_large: bool) -> "HashTable":
        """Return a table for `n` points in `d` dimensions, as `find_simplices` encodes them."""
        slots = jnp.full((d + 1) * _SLOTS_PER_POINT * n, n, jnp.int32)
        return cls(jnp.zeros((2 * d if allow_large else d, n), jnp.int32), slots)

    @property
    def _point_count(self) -> int:
        return self.codes.shape[1]

    @property
    def _dimensions(self) -> int:
        return len(self.slots) // (_SLOTS_PER_POINT * self._point_count) - 1

    def compute_keys(self, points: Array, remainder: Array | np.ndarray) -> list[Array]:
        """Return the key of the vertex with `remainder` in the simplex of each of `points`."""
        flat_codes, n = self.codes.ravel(), self._point_count
        words = [gather_clipped(flat_codes, points + i * n) for i in range(len(self.codes))]
        return compute_vertex_keys(words, remainder, self._dimensions)

    def _compute_slot(self, hashes: Array, remainder: Array | np.ndarray, probe: Array) -> Array:
        partition_size = _SLOTS_PER_POINT * self._point_count
        hashes_per_slot = np.uint32(-(-(1 << 32) // partition_size))
        probe_hash = hashes[0] + probe.astype(jnp.uint32) * hashes[1]
        return prevent_fusion(
            remainder * partition_size + lax.div(probe_hash, hashes_per_slot).astype(jnp.int32)
        )

    def _resolve_pending(
        self, owners: Array, keys: Sequence[Array], remainder: Array | np.ndarray, slot: Array
    ) -> Array:
        """Fill in each pending entry of `owners` whose `slot` is empty or holds its key."""
        point, n = gather_clipped(self.slots, slot), self._point_count
        stored_keys = self.compute_keys(jnp.minimum(point, n - 1), remainder)
        is_match = reduce(jnp.logical_and, map(jnp.equal, keys, stored_keys))
        return jnp.where((owners == _PENDING) & (is_match | (point == n)), point, owners)

    def insert_points(
        self, chunk: Chunk, codes: SimplexCodes, valid: Bool[Array, " n"]
    ) -> tuple["HashTable", Int[Array, "d+1 n"]]:
        """Insert the points of `chunk`, whose simplices are `codes`.

        Returns:
            The new table, and the owner of each point's vertices, which is n where not `valid`.
        """
        n, d = self._point_count, self._dimensions
        table = self._replace(codes=chunk.write(self.codes, codes, 1))
        remainder = np.arange(d + 1, dtype=np.int32)[:, None]
        keys = compute_vertex_keys(codes, remainder, d)
        hashes, points = _hash_keys(keys), jnp.tile(chunk.indices, d + 1)

        def claim_slots(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            probe, slots, owners = state
            slot = self._compute_slot(hashes, remainder, probe)
            can_claim = (owners == _PENDING) & (gather_clipped(slots, slot) == n)
            targets = jnp.where(can_claim, slot, len(slots)).ravel()
            slots = slots.at[targets].min(points, mode="drop", wrap_negative_indices=False)
            updated = table._replace(slots=slots)
            return probe + 1, slots, updated._resolve_pending(owners, keys, remainder, slot)

        owners = jnp.tile(jnp.where(valid, _PENDING, jnp.int32(n)), (d + 1, 1))
        initial_state = jnp.int32(0), self.slots, owners
        _, slots, owners = lax.while_loop(_has_pending_keys, claim_slots, initial_state)
        return table._replace(slots=slots), owners

    def find_owners(self, keys: Sequence[Array], remainder: Array, is_active: Array) -> Array:
        """Look up the vertices with `keys` and `remainder`; n where absent or not `is_active`."""
        hashes = _hash_keys(keys)

        def probe_slots(state: tuple[Array, Array]) -> tuple[Array, Array]:
            probe, owners = state
            return probe + 1, self._resolve_pending(
                owners, keys, remainder, self._compute_slot(hashes, remainder, probe)
            )

        initial_state = jnp.int32(0), jnp.where(is_active, _PENDING, jnp.int32(self._point_count))
        return lax.while_loop(_has_pending_keys, probe_slots, initial_state)[1]
