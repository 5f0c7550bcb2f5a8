"""Parsing depth or colour values, and finding which of them are known."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import get_array_namespace, split_alpha
from imagine_jax.image.resampling import Image, average_pool
from imagine_jax.runtime.xla import is_traced

KnownMask = Bool[np.ndarray, "h w 1"]

# Renderers mark the sky with the largest float, whose sums would overflow.
_MAX_MAGNITUDE = 1e30


class MaskedValues(NamedTuple):
    """Depth in one channel, or colour in three. `alpha` has no channel if the input has none."""

    channels: Image
    known: KnownMask
    alpha: Image


def parse_values(values: np.ndarray, zero_is_unknown: bool) -> MaskedValues:
    """Validate `values`, and reduce three equal channels to one.

    Transparent, huge and NaN values are unknown. So is a depth of 0, if `zero_is_unknown`.
    """
    xp, shape = get_array_namespace(values), values.shape
    is_image = len(shape) in (2, 3) and values.size and (*shape, 1)[2] <= 4
    if not is_image or values.dtype.kind not in "fiu":
        raise InputError(
            f"`values` has dtype {values.dtype} and shape {shape}; pass numbers, as"
            " (height, width, 1 to 4 channels)"
        )
    channels, alpha = split_alpha(xp.atleast_3d(values).astype(np.float32))
    known = (xp.abs(channels) < _MAX_MAGNITUDE).all(axis=-1, keepdims=True)
    known &= (alpha > 0).all(axis=-1, keepdims=True)
    channels = xp.where(known, channels, 0)
    if not is_traced(channels) and not np.ptp(channels, axis=-1).any():
        channels = channels[..., :1]
    if zero_is_unknown and channels.shape[-1] == 1:
        known &= channels != 0
    return MaskedValues(channels, known, alpha)


def downsample_known(
    values: Float[Any, "h w c"], known: Bool[Any, "h w 1"], factor: int
) -> tuple[Image, KnownMask]:
    """Return the mean of the `known` `values` in each cell of `factor`, and the cells with any."""
    coverage = average_pool(known.astype(np.float32), factor)
    means = average_pool(values * known, factor)
    return means / get_array_namespace(coverage).maximum(coverage, 1e-6), coverage > 0
