"""Retrieving the memories whose colours are most like those around a hole."""

from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from imagine_jax.image.conversion import convert_channels, get_array_namespace
from imagine_jax.image.morphology import Mask, dilate_mask
from imagine_jax.image.resampling import Image
from imagine_jax.runtime.xla import is_traced

_BINS_PER_CHANNEL = 6
# Images are subsampled to about this size along their shorter axis.
_MEMORY_SAMPLES, _QUERY_SAMPLES = 16, 64


def retrieve_memories(
    memories: UInt8[np.ndarray, "n size size _"], image: Image, hole: Mask, count: int
) -> Float[np.ndarray, "count size size c"]:
    """Return the `count` of `memories` that best match `image` in and next to `hole`.

    The similarity is the Bhattacharyya coefficient of two colour histograms. The result has the
    channels of `image`, which must hold an estimate in `hole`.
    """
    xp, channel_count = get_array_namespace(image), image.shape[-1]

    def convert_memories(pixels: Any) -> Any:
        rows = pixels.reshape(-1, *pixels.shape[2:]) / np.float32(255)
        return convert_channels(rows, channel_count).reshape(*pixels.shape[:3], channel_count)

    stride = max(memories.shape[1] // _MEMORY_SAMPLES, 1)
    samples = convert_memories(memories[:, ::stride, ::stride])
    histograms = _count_colours(samples, np.ones(samples.shape[:3]))
    stride = max(min(hole.shape) // _QUERY_SAMPLES, 1)
    region = dilate_mask(dilate_mask(hole, stride)[::stride, ::stride], _QUERY_SAMPLES // 16)
    (query,) = _count_colours(image[None, ::stride, ::stride], region[None])
    similarities = xp.sqrt(histograms * query).sum(axis=1)
    return convert_memories(xp.asarray(memories)[xp.argsort(-similarities, stable=True)[:count]])


def _count_colours(images: Float[Any, "n h w c"], weights: Any) -> Float[Any, "n bins"]:
    """Return the colour histogram of each of `images`, in which the pixels have `weights`."""
    xp, channel_count = get_array_namespace(images), images.shape[-1]
    bin_count = _BINS_PER_CHANNEL**channel_count
    digits = (images * _BINS_PER_CHANNEL).astype(np.int32).clip(0, _BINS_PER_CHANNEL - 1)
    bins = (digits * _BINS_PER_CHANNEL ** np.arange(channel_count)).sum(axis=-1)
    bins += bin_count * np.arange(len(images))[:, None, None]
    length = {"length" if is_traced(images) else "minlength": bin_count * len(images)}
    return xp.bincount(bins.ravel(), weights.ravel() * 1.0, **length).reshape(-1, bin_count)
