"""Chunked maps, which bound memory and the number of compiled shapes, and even subsampling."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from imagine_jax.runtime.xla import is_traced

_CHUNK_PIXELS = 1 << 18
_SMALL_CHUNK_PIXELS = 1 << 12


def _map_chunks(function: Callable[..., Any], arrays: PyTree, chunk_size: int) -> PyTree:
    """Map over the leading axis, `chunk_size` rows at a time. The last chunk wraps around."""
    row_count = len(jax.tree.leaves(arrays)[0])
    results = None
    for start in range(0, row_count, chunk_size):
        stop = start + chunk_size
        rows = slice(start, stop) if stop <= row_count else np.arange(start, stop) % row_count
        outputs = jax.device_get(function(*jax.tree.map(lambda x, rows=rows: x[rows], arrays)))
        if results is None:
            results = jax.tree.map(lambda x: np.empty((row_count, *x.shape[1:]), x.dtype), outputs)
        for result, output in zip(*map(jax.tree.leaves, (results, outputs)), strict=True):
            result[start:stop] = output[: row_count - start]
    return results


def map_image_chunks(function: Callable[..., Any], *batches: PyTree) -> PyTree:
    """Apply the batched `function` to `batches` of images, in chunks of a bounded pixel count."""
    image_count, height, width, _ = jax.tree.leaves(batches)[0].shape
    chunk_size = min(image_count, max(_CHUNK_PIXELS // (height * width), 1))
    return _map_chunks(function, batches, chunk_size)


def map_pixels(function: Callable[..., Any], *images: PyTree) -> PyTree:
    """Apply `function`, which maps `(pixels, channels)` arrays, to `images` of equal size."""
    height, width, _ = jax.tree.leaves(images)[0].shape
    is_small = height * width <= 16 * _SMALL_CHUNK_PIXELS
    chunk_size = _SMALL_CHUNK_PIXELS if is_small else _CHUNK_PIXELS // 4
    pixels = jax.tree.map(lambda image: image.reshape(height * width, -1), images)
    has_tracers = any(map(is_traced, jax.tree.leaves(pixels)))
    results = function(*pixels) if has_tracers else _map_chunks(function, pixels, chunk_size)
    return jax.tree.map(lambda x: x.reshape(height, width, -1), results)


def map_selected_pixels(
    function: Callable[..., Any], is_selected: np.ndarray, defaults: PyTree, *images: PyTree
) -> PyTree:
    """Return `map_pixels(function, *images)`, which is `defaults` where `is_selected` is false.

    `is_selected` has a channel axis. NumPy `defaults` are changed in place.
    """
    if is_traced(is_selected):
        return map_pixels(function, *images)
    if len(indices := np.flatnonzero(is_selected)):
        pixels = jax.tree.map(lambda x: x.reshape(1, is_selected.size, -1).take(indices, 1), images)
        results, coordinates = map_pixels(function, *pixels), divmod(indices, is_selected.shape[1])
        for default, result in zip(*map(jax.tree.leaves, (defaults, results)), strict=True):
            default[coordinates] = result[0]
    return defaults


def build_subsample_mask(count: int, max_count: int) -> np.ndarray:
    """Return a boolean mask that selects at most `max_count` of `count` rows, evenly spaced."""
    return np.isin(np.arange(count), np.linspace(0, count - 1, max_count).round())


def subsample_evenly(items: Any, max_count: int) -> list[Any]:
    """Return at most `max_count` evenly spaced elements of `items`, a sequence or an array."""
    return [items[index] for index in np.flatnonzero(build_subsample_mask(len(items), max_count))]
