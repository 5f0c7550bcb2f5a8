"""Reductions over sliding square windows, for NumPy arrays and JAX tracers alike."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped

from imagine_jax.image.conversion import get_array_namespace

Mask = Bool[np.ndarray, "h w"]


def reduce_windows(
    combine: Callable[[Any, Any], Any], array: Shaped[np.ndarray, "h w"], before: int, after: int
) -> Shaped[np.ndarray, "h w"]:
    """Reduce the square window around each pixel of `array`, in a logarithmic number of passes.

    Args:
        combine: A binary operator. Unless the window's size is a power of two, it must be
            idempotent, since the passes overlap.
        array: It is padded with zeros.
        before: The number of rows above the pixel and of columns to its left.
        after: The number of rows below the pixel and of columns to its right.
    """
    array, window_size = get_array_namespace(array).pad(array, (before, after)), 1
    while shift := min(window_size, before + after + 1 - window_size):
        array = combine(array[shift:], array[:-shift])
        array = combine(array[:, shift:], array[:, :-shift])
        window_size += shift
    return array


def dilate_mask(mask: Mask, radius: int) -> Mask:
    """Dilate `mask` by a square of `radius`."""
    return reduce_windows(operator.or_, mask, radius, radius)


def erode_mask(mask: Mask, radius: int) -> Mask:
    """Erode `mask` by a square of `radius`. Pixels outside the image count as true."""
    return ~dilate_mask(~mask, radius)
