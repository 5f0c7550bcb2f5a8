"""Arrays whose rows are read on demand, so that they can be larger than memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

_CHUNK_BYTES = 1 << 24


class LazyArray:
    """An array whose rows are read or computed when indexed. `np.asarray` loads all of them.

    Args:
        row_count: The length of the leading axis.
        read_rows: Returns the rows at an array of indices. It must be thread-safe.
        like: An array of any length whose rows have the same shape and dtype.
    """

    def __init__(
        self,
        row_count: int,
        read_rows: Callable[[Int[np.ndarray, " n"]], np.ndarray],
        like: "MaybeLazyArray",
    ) -> None:
        self._read_rows = read_rows
        self.shape: tuple[int, ...] = (row_count, *like.shape[1:])
        self.dtype: np.dtype = like.dtype
        self.ndim = len(self.shape)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        # Stored fingerprints hash this string, so it must never change.
        return f"Column({self.shape}, {self.dtype})"

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Read `rows`: an index, an array of indices, a slice or a boolean mask."""
        indices = _resolve_indices(rows, len(self))
        chunks = list(self._generate_chunk_slices(indices.size))
        if len(chunks) == 1:  # Lazy arrays nest, and a copy in each would cost more than the read.
            result = self._read_rows(indices.ravel())
        else:
            result = np.empty((indices.size, *self.shape[1:]), self.dtype)
            for chunk in chunks:
                result[chunk] = self._read_rows(indices.ravel()[chunk])
        return result.reshape(indices.shape + self.shape[1:])

    def __iter__(self) -> Iterator[np.ndarray]:
        for chunk in self._generate_chunk_slices(len(self)):
            yield from self[chunk]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _generate_chunk_slices(self, row_count: int) -> Iterator[slice]:
        chunk_size = max(_CHUNK_BYTES * len(self) // max(self.nbytes, 1), 1)
        return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))


MaybeLazyArray = np.ndarray | LazyArray


def _resolve_indices(rows: Any, row_count: int) -> np.ndarray:
    if isinstance(rows, slice):
        return np.arange(*rows.indices(row_count))
    rows = np.asarray(rows)
    return np.flatnonzero(rows) if rows.dtype == bool else rows


def select_rows(array: MaybeLazyArray, rows: Any) -> MaybeLazyArray:
    """Return `array[rows]`. If `array` is lazy, so is the result, and nothing is read."""
    if not isinstance(array, LazyArray):
        return array[rows]
    source_indices = _resolve_indices(rows, len(array))
    return LazyArray(len(source_indices), lambda indices: array[source_indices[indices]], array)


def map_rows(function: Callable[..., np.ndarray], *arrays: MaybeLazyArray) -> LazyArray:
    """Return a lazy array of `function`, which must be batched, applied to the rows of `arrays`."""

    def compute_rows(indices: Int[np.ndarray, " n"]) -> np.ndarray:
        return np.asarray(function(*(array[indices] for array in arrays)))

    # The chunks are sized by the inputs, which may be far larger than the output.
    def compute_in_chunks(indices: Int[np.ndarray, " n"]) -> np.ndarray:
        input_bytes = len(indices) * max(array.nbytes for array in arrays) / len(arrays[0])
        chunks = np.array_split(indices, min(math.ceil(input_bytes / _CHUNK_BYTES), len(indices)))
        if len(chunks) == 1:
            return compute_rows(indices)
        return np.concatenate(list(map(compute_rows, chunks)))

    first_row = compute_rows(np.arange(min(len(arrays[0]), 1)))
    return LazyArray(len(arrays[0]), compute_in_chunks, first_row)
