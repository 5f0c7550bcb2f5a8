"""Padding to a few bucket sizes, so that inputs of many sizes share a compiled program.

Arrays in host memory are padded and cropped by NumPy, which needs no compilation.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from imagine_jax.bilateral import validation

_MIN_ROW_COUNT = 4096
_ALIGNMENT_BYTES = 64


def round_up_row_count(row_count: int) -> int:
    """Round `row_count` up to one of four sizes per octave (up to 25% more), at least 4096."""
    step = 1 << max(row_count.bit_length() - 3, 0)
    return max(row_count + -row_count % step, _MIN_ROW_COUNT)


def choose_row_count(row_count: int, arrays: PyTree) -> int:
    """Round `row_count` up, unless `arrays` are traced and so compiled for each shape anyway."""
    return row_count if validation.contains_tracer(arrays) else round_up_row_count(row_count)


def pad_rows(array: Any, row_count: int, grid_shape: tuple[int, ...] | None = None) -> Any:
    """Pad `array` with zeros to `row_count` rows.

    With `grid_shape`, the leading axes of `array` are first padded to that shape and flattened.
    """
    grid_shape = grid_shape or array.shape[:1]
    if not isinstance(array, np.ndarray):
        return _pad_on_device(array, row_count, grid_shape)
    point_shape, row_shape = array.shape[: len(grid_shape)], array.shape[len(grid_shape) :]
    result = _allocate_aligned_zeros((row_count, *row_shape), array.dtype)
    grid = result[: math.prod(grid_shape)].reshape(*grid_shape, *row_shape)
    grid[tuple(map(slice, point_shape))] = array
    return result


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _pad_on_device(array: Array, row_count: int, grid_shape: tuple[int, ...]) -> Array:
    row_shape = array.shape[len(grid_shape) :]
    grid_padding = [(0, new - old) for new, old in zip(grid_shape, array.shape, strict=False)]
    no_padding = [(0, 0)] * len(row_shape)
    rows = jnp.pad(array, grid_padding + no_padding).reshape(-1, *row_shape)
    return jnp.pad(rows, [(0, row_count - len(rows)), *no_padding])


def _allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return zeros in an aligned buffer, which XLA on a CPU uses without a copy."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def _crop_rows(array: Any, point_shape: tuple[int, ...]) -> Any:
    return array[: math.prod(point_shape)].reshape(*point_shape, -1)


_crop_on_device = jax.jit(_crop_rows, static_argnums=1, inline=True)


def unpad_rows(array: Array, point_shape: tuple[int, ...]) -> Array:
    """Return the leading rows of `array`, reshaped to (*`point_shape`, channels)."""
    if validation.is_on_host(array):
        return jax.device_put(_crop_rows(np.asarray(array), point_shape), may_alias=True)
    return _crop_on_device(array, point_shape)
