"""Smooth interpolation of missing pixels."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.resampling import build_resampling_matrix


def resize_small_image(image: Float[Array, "h w c"], height: int, width: int) -> Array:
    """Resize like `jax.image.resize`, with constant weights, which compile several times faster."""
    row_weights = build_resampling_matrix(len(image), height)
    column_weights = build_resampling_matrix(image.shape[1], width)
    return jnp.einsum("hwc,Hh,Ww->HWc", image, row_weights, column_weights, precision="highest")


def interpolate_inverse_distance(
    values: Float[Any, "h w c"],
    weights: Float[Any, "h w 1"],
    fill_value: float = 0.0,
    resize: Callable[[Any, int, int], Any] = resize_small_image,
) -> Float[Any, "h w c"]:
    """Return at each pixel the mean of `values`, weighted by `weights` over the distance cubed.

    The result is `fill_value` if all weights are 0. One pyramid approximates the sums for all
    pixels, following Farbman, Fattal and Lischinski's convolution pyramids (2011). The default
    `resize` suits a small traced image; `resample_image` suits any size, and NumPy arrays.
    """
    xp = get_array_namespace(values, weights)

    def sum_pyramid(level: Array) -> Array:
        height, width, _ = level.shape
        if height == width == 1:
            return level
        coarse = resize(level, -(-height // 2), -(-width // 2))
        return level + 0.5 * resize(sum_pyramid(coarse), height, width)

    sums = sum_pyramid(xp.concatenate([values * weights, weights], axis=-1))
    value_sum, weight_sum = sums[..., :-1], sums[..., -1:]
    return xp.where(weight_sum > 0, value_sum / xp.where(weight_sum > 0, weight_sum, 1), fill_value)


def interpolate_holes(
    image: Float[Array, "h w c"], visible: Bool[Array, "h w 1"]
) -> Float[Array, "h w c"]:
    """Fill `image` where `visible` is false by interpolating the colours on the hole boundaries.

    If no pixel is visible, the result is 0.5.
    """
    hole = jnp.pad(~visible, ((1, 1), (1, 1), (0, 0)))
    boundary = visible & (hole[:-2, 1:-1] | hole[2:, 1:-1] | hole[1:-1, :-2] | hole[1:-1, 2:])
    colours = jnp.where(boundary, image, 0.0)
    interpolated = interpolate_inverse_distance(colours, boundary.astype(image.dtype), 0.5)
    return jnp.where(visible, image, interpolated)
