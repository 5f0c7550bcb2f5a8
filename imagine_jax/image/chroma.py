"""The luma and the chroma of video frames."""

import numpy as np
from jaxtyping import Float, Shaped

from imagine_jax.image.conversion import (
    LUMA_WEIGHTS,
    compute_luma,
    convert_channels,
    dequantise_image,
    split_alpha,
)
from imagine_jax.image.windows import resize_array

# Unsigned integers, or floats in 0..1, with 1 to 4 channels.
Frame = Shaped[np.ndarray, "h w channels"]

# The chroma that lossy compression may add to a greyscale frame.
_MAX_CHROMA_NOISE = 0.02


def convert_to_float(frame: Frame) -> Float[np.ndarray, "h w _"]:
    """Return `frame` as floats in 0..1."""
    return frame if frame.dtype.kind == "f" else dequantise_image(frame)


def extract_colours(frame: Frame) -> Float[np.ndarray, "h w _"]:
    """Return the grey or RGB channels of `frame` as floats in 0..1."""
    return convert_to_float(split_alpha(frame)[0])


def compute_chroma(colours: Float[np.ndarray, "h w _"]) -> Float[np.ndarray, "h w 2"]:
    """Return the blue and the red channel of `colours`, each minus the luma."""
    return convert_channels(colours, 3)[..., [2, 0]] - compute_luma(colours)


def has_colour(colours: Float[np.ndarray, "h w _"]) -> bool:
    """Return whether `colours` has more chroma than compression noise would cause."""
    return bool(np.abs(compute_chroma(colours)).max() > _MAX_CHROMA_NOISE)


def colourise_frame(frame: Frame, chroma: Float[np.ndarray, "_ _ 2"]) -> Float[np.ndarray, "h w 3"]:
    """Return the luma of `frame` combined with `chroma`, which is resized to match."""
    blue, red = chroma[..., 0], chroma[..., 1]
    green = -(LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[2] * blue) / LUMA_WEIGHTS[1]
    colours = resize_array(np.dstack([red, green, blue]), *frame.shape[:2])
    colours += compute_luma(extract_colours(frame))
    return colours.clip(0, 1, out=colours)
