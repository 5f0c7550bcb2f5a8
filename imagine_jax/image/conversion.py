"""Conversions between the dtypes and channel layouts of images, and validation of images."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Shaped, UInt
from numpy.typing import DTypeLike

from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import is_traced

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def get_array_namespace(*values: object) -> Any:
    """Return `jax.numpy` if any of `values` is traced, and else NumPy, which compiles nothing."""
    return jax.numpy if any(map(is_traced, values)) else np


def dequantise_image(pixels: UInt[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """Return 8- or 16-bit `pixels` as float32 in [0, 1]. `quantise_image` inverts this exactly."""
    return np.divide(pixels, np.iinfo(pixels.dtype).max, dtype=np.float32)


def quantise_image(image: Float[np.ndarray, "..."], dtype: DTypeLike) -> UInt[np.ndarray, "..."]:
    """Clip `image` to [0, 1], scale it to the range of the unsigned `dtype`, and round it."""
    scaled = np.clip(image, 0, 1)
    scaled *= np.iinfo(np.dtype(dtype).name).max
    return np.rint(scaled, out=scaled).astype(dtype)


def count_colour_channels(channel_count: int) -> int:
    """Return how many of `channel_count` channels are not alpha: 1 for grey and 3 for RGB."""
    return 1 if channel_count < 3 else 3


def split_alpha(image: Shaped[np.ndarray, "h w c"]) -> tuple[np.ndarray, np.ndarray]:
    """Return views of the colours and the alpha of `image`. A missing alpha has zero channels."""
    colour_count = count_colour_channels(image.shape[-1])
    return image[..., :colour_count], image[..., colour_count:]


def append_alpha(colours: Float[np.ndarray, "h w _"], alpha: np.ndarray) -> np.ndarray:
    """Concatenate `colours` and `alpha`, which inverts `split_alpha`."""
    return get_array_namespace(colours).dstack([colours, alpha]) if alpha.size else colours


def convert_channels(
    image: Float[np.ndarray, "h w _"], channel_count: int
) -> Float[np.ndarray, "h w c"]:
    """Convert `image` to grey, grey and alpha, RGB or RGBA, for a `channel_count` of 1 to 4."""
    if image.shape[-1] == channel_count:
        return image
    xp, (colours, alpha) = get_array_namespace(image), split_alpha(image)
    colour_count = count_colour_channels(channel_count)
    if colour_count == 1:
        colours = colours.mean(axis=-1, keepdims=True)
    colours = xp.broadcast_to(colours, (*image.shape[:2], colour_count))
    if channel_count == colour_count:
        return colours
    return xp.dstack([colours, alpha if alpha.size else xp.ones_like(image[..., :1])])


def convert_to_rgb8(pixels: UInt[np.ndarray, "h w c"]) -> UInt[np.ndarray, "h w 3"]:
    """Return an 8-bit RGB copy of `pixels`, which may have any bit depth and channel layout."""
    colours = split_alpha(pixels)[0] >> 8 * (pixels.itemsize - 1)
    return np.array(np.broadcast_to(colours, (*pixels.shape[:2], 3)), np.uint8)


def compute_luma(colours: Float[Any, "h w c"]) -> Float[Any, "h w 1"]:
    """Return the BT.601 luma of `colours`, which is the greyscale conversion of most programs."""
    if colours.shape[-1] == 1:
        return colours
    return (colours * LUMA_WEIGHTS).sum(axis=-1, keepdims=True)


def validate_image_shape(image: np.ndarray) -> None:
    """Raise `InputError` unless `image` has pixels, and either 2 axes or 1 to 4 channels."""
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[-1] > 4:
        raise InputError(
            f"the image has shape {image.shape}; pass (height, width, 1 to 4 channels)"
        )


def validate_image(
    image: np.ndarray, ignored_mask: np.ndarray | None = None
) -> Float[np.ndarray, "h w c"]:
    """Check the shape, dtype and range of `image`, and return it as float32 with a channel axis.

    Colours are set to 0 where `ignored_mask` is true, so any value is valid there.
    """
    if is_traced(image):
        return image
    validate_image_shape(image)
    if image.dtype.kind != "f":
        raise InputError(f"the image has dtype {image.dtype}; pass float32 values from 0 to 1")
    image = np.atleast_3d(image.astype(np.float32, copy=ignored_mask is not None))
    if ignored_mask is not None:
        split_alpha(image)[0][ignored_mask] = 0
    # The margin allows for overshoot from resampling, and rejects the ranges [0, 255] and [-1, 1].
    if not -0.25 <= image.min() <= image.max() <= 1.25:
        raise InputError(
            f"the image has the range [{image.min():g}, {image.max():g}]; pass values from 0 to 1"
        )
    return image


def format_image_size(image: np.ndarray) -> str:
    """Return the size of `image` as `WIDTHxHEIGHT`, the order that image viewers use."""
    return f"{image.shape[1]}x{image.shape[0]}"


def check_simulated_size(image: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `image` has the height and width of `shape`, a simulation's."""
    if image.shape[:2] != shape[:2]:
        raise InputError(
            f"the image is {format_image_size(image)}, but the model simulates"
            f" {shape[1]}x{shape[0]}; resizing would change its noise, so train at this size"
        )
