"""Deterministic batches, identical whether the data is in device memory or streamed from disk."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt

from imagine_jax.lazy_arrays import LazyArray, select_rows
from imagine_jax.runtime.sharding import Shardings, put_on_devices

# A pure function that samples and augments a batch. A leaf of the data that may be streamed
# supports only `len`, `shape` and indexing by a vector. That vector is sharded like the batch, and
# must not depend on the values of a streamed leaf.
BatchSampler = Callable[[PyTree, PRNGKeyArray], PyTree]
# Maps a step, counted from 0, to the batches of that step and all later ones.
BatchStream = Callable[[int], Generator[PyTree, None, None]]
# One array for each time that a sampler indexes a streamed leaf, keyed by (call, leaf) indices.
_Gathers = dict[tuple[int, int], Any]

_STEPS_PER_INDEX_BLOCK = 256
_READ_THREAD_COUNT = min(os.cpu_count() or 1, 16)
_PREFETCH_STEPS = 16
_GATHER_CHUNK_BYTES = 1 << 26


def dequantise_batch(pixels: UInt[Array, "..."]) -> Float[Array, "..."]:
    """Convert integer `pixels` on a device to float32 in 0..1."""
    return pixels.astype(jnp.float32) / jnp.iinfo(pixels.dtype).max


def replicate_data(data: PyTree, shardings: Shardings, max_bytes: float) -> PyTree:
    """Replicate `data` on the devices of `shardings`.

    If its lazy arrays exceed `max_bytes` in total, they all stay on disk.
    """
    lazy_bytes = sum(x.nbytes for x in jax.tree.leaves(data) if isinstance(x, LazyArray))

    def replicate_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, LazyArray):
            return put_on_devices(leaf, shardings.replicated)
        if lazy_bytes > max_bytes:
            return leaf
        if shardings.split.is_fully_addressable:
            return put_on_devices(leaf, shardings.replicated)
        return gather_column(leaf, shardings)

    return jax.tree.map(replicate_leaf, data)


def gather_column(column: LazyArray, shardings: Shardings) -> Array:
    """Replicate `column` on the devices of `shardings`, each host reading its shard of each chunk.

    Chunks are written in place, so a device never holds a second copy of the column.
    """
    row_count, device_count = len(column), shardings.split.num_devices
    chunk_size = math.ceil(_GATHER_CHUNK_BYTES * row_count / max(column.nbytes, 1) / device_count)
    chunk_size = max(chunk_size, 1) * device_count
    allocate = functools.partial(jnp.zeros, column.shape, column.dtype)
    rows = jax.jit(allocate, out_shardings=shardings.replicated)()

    @jax.jit(static_argnums=3, donate_argnums=0, out_shardings=shardings.replicated)
    def write_chunk(rows: Array, chunk: Array, start: int, size: int) -> Array:
        chunk = jax.lax.with_sharding_constraint(chunk, shardings.replicated)
        return jax.lax.dynamic_update_slice_in_dim(rows, chunk[:size], start, axis=0)

    for start in range(0, row_count, chunk_size):
        size = min(chunk_size, row_count - start)
        indices = np.arange(start, start + size + -size % device_count) % row_count
        chunk = put_on_devices(select_rows(column, indices), shardings.split)
        rows = write_chunk(rows, chunk, start, size).block_until_ready()
    return rows


class _ColumnProxy:
    """A substitute for a streamed leaf while a sampler is traced."""

    def __init__(self, column: LazyArray, gather_rows: Callable[[Int[Array, " n"]], Array]) -> None:
        self.shape, self._gather_rows = column.shape, gather_rows

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Int[Array, " n"]) -> Array:
        return self._gather_rows(indices)


class _StreamedSampler(NamedTuple):
    """A sampler with the tree structure of its data, and the streamed leaves by leaf index."""

    sampler: BatchSampler
    treedef: Any
    columns: dict[int, LazyArray]

    def sample_batch(
        self, arrays: dict[int, Array], gather_rows: Callable[..., Array], seed: Array, step: Array
    ) -> PyTree:
        """Sample the batch of `step`, calling `gather_rows` when a streamed leaf is indexed."""
        call_indices = itertools.count()

        def gather_from_leaf(leaf: int, indices: Array) -> Array:
            return gather_rows((next(call_indices), leaf), indices)

        leaves: dict[int, Any] = {
            leaf: _ColumnProxy(column, functools.partial(gather_from_leaf, leaf))
            for leaf, column in self.columns.items()
        }
        data = self.treedef.unflatten(value for _, value in sorted((leaves | arrays).items()))
        return self.sampler(data, jax.random.fold_in(jax.random.key(seed), step))

    def sample_indices(self, arrays: dict[int, Array], seed: Array, step: Array) -> _Gathers:
        """Return the row indices of the batch of `step`. XLA eliminates the rest as dead code."""
        gathers: _Gathers = {}

        def record_indices(gather_id: tuple[int, int], indices: Array) -> Array:
            gathers[gather_id], column = indices, self.columns[gather_id[1]]
            return jnp.zeros((len(indices), *column.shape[1:]), column.dtype)

        self.sample_batch(arrays, record_indices, seed, step)
        return gathers


def create_batch_stream(
    data: PyTree, sampler: BatchSampler, seed: int, shardings: Shardings
) -> BatchStream:
    """Return a stream in which each batch depends only on `seed` and its step.

    Args:
        data: The result of `replicate_data`. Its lazy arrays are streamed: each host prefetches
            only the rows that its devices need.
        sampler: Samples one batch from `data`.
        seed: The seed of the run.
        shardings: Every array of a batch is sharded along its first axis.
    """
    leaves, treedef = jax.tree.flatten(data)
    columns = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, LazyArray)}
    arrays = {index: leaf for index, leaf in enumerate(leaves) if index not in columns}
    arrays = put_on_devices(arrays, shardings.replicated)
    streamed = _StreamedSampler(sampler, treedef, columns)

    # The data is an argument, since a captured array would be compiled in as a constant.
    @jax.jit(out_shardings=shardings.split)
    def sample_batch(arrays: dict[int, Array], rows: _Gathers, seed: Array, step: Array) -> PyTree:
        return streamed.sample_batch(arrays, lambda gather_id, _: rows[gather_id], seed, step)

    read_rows = _create_row_reader(streamed, arrays, seed, shardings)

    def generate_batches(start: int) -> Generator[PyTree, None, None]:
        no_rows: Any = ({} for _ in itertools.count())
        with closing(_prefetch_rows(read_rows, start) if columns else no_rows) as row_stream:
            for step, rows in enumerate(row_stream, start):
                yield sample_batch(arrays, rows, seed, step)

    return generate_batches


def _create_row_reader(
    streamed: _StreamedSampler, arrays: dict[int, Array], seed: int, shardings: Shardings
) -> Callable[[int], _Gathers]:
    """Return a function from a step to its sharded rows.

    It runs no collective operation, so any thread may call it.
    """
    local_arrays = {leaf: array.addressable_data(0) for leaf, array in arrays.items()}
    sample_indices = jax.jit(jax.vmap(streamed.sample_indices, (None, None, 0)))

    @functools.lru_cache(2)
    def sample_index_block(block: int) -> _Gathers:
        steps = block * _STEPS_PER_INDEX_BLOCK + np.arange(_STEPS_PER_INDEX_BLOCK, dtype=np.int32)
        return jax.device_get(sample_indices(local_arrays, seed, steps))

    def read_rows(step: int) -> _Gathers:
        block, offset = divmod(step, _STEPS_PER_INDEX_BLOCK)
        rows = {
            gather_id: select_rows(streamed.columns[gather_id[1]], indices[offset])
            for gather_id, indices in sample_index_block(block).items()
        }
        return put_on_devices(rows, shardings.split)

    return read_rows


def _prefetch_rows(read_rows: Callable[[int], _Gathers], start: int) -> Any:
    import grain  # The import takes a second, and only streaming needs it.

    options = grain.ReadOptions(
        num_threads=_READ_THREAD_COUNT, prefetch_buffer_size=_PREFETCH_STEPS
    )
    return iter(grain.MapDataset.range(start, 2**31).map(read_rows).to_iter_dataset(options))
