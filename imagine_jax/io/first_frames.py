"""Recognising what an edited copy of a clip's first frame holds: colours, or an opacity."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from imagine_jax.errors import InputError
from imagine_jax.image.chroma import extract_colours, has_colour
from imagine_jax.image.conversion import (
    compute_luma,
    convert_channels,
    convert_to_rgb8,
    dequantise_image,
    split_alpha,
)
from imagine_jax.image.windows import resize_array
from imagine_jax.io import clips, images, masks

_THUMBNAIL_PX = 64
# A coloured frame has at least this luma correlation with the frame, and this many colours.
_MIN_CORRELATION, _MIN_COLOUR_COUNT = 0.8, 32
# The error that lossy compression may introduce.
_COMPRESSION_TOLERANCE = 0.02
# A predicted label map may be as speckled as a matte, but has no more distinct values than this.
_MAX_SOFT_LABEL_COUNT = 64


def is_coloured_first_frame(path: Path) -> bool:
    """Return whether `path` is the first of some numbered frames, and has been coloured."""
    if not clips.is_still_image(path) or not path.exists():
        return False
    get_pattern = partial(re.sub, "[0-9]+", "0")
    siblings = [x for x in path.parent.iterdir() if get_pattern(x.name) == get_pattern(path.name)]
    frames = clips.sort_frames(siblings)
    return (
        len(frames) > 1
        and frames[0] == path
        and is_coloured_copy(*(images.read_image(frame).pixels for frame in frames[:2]))
    )


def is_coloured_copy(pixels: np.ndarray, frame: np.ndarray) -> bool:
    """Return whether `pixels` shows `frame` in colour. A label map has few distinct colours."""
    thumbnail, frame_thumbnail = (
        dequantise_image(resize_array(split_alpha(x)[0], _THUMBNAIL_PX, _THUMBNAIL_PX))
        for x in (pixels, frame)
    )
    lumas = compute_luma(thumbnail), compute_luma(frame_thumbnail)
    first, second = (luma.ravel() - luma.mean() for luma in lumas)
    min_covariance = _MIN_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second)
    is_correlated = first @ second > min_covariance
    step = max(len(pixels) // _THUMBNAIL_PX, 1)
    colour_count = len(np.unique(pixels[::step, ::step].reshape(-1, pixels.shape[-1]), axis=0))
    has_same_luma = np.abs(lumas[0] - lumas[1]).max() < _COMPRESSION_TOLERANCE
    is_copy = has_same_luma or (is_correlated and colour_count >= _MIN_COLOUR_COUNT)
    return has_colour(thumbnail) and bool(is_copy)


def find_opacity(path: Path, pixels: np.ndarray, frame: np.ndarray) -> np.ndarray | None:
    """Return an array whose last channel is an object's opacity in `frame`, if `pixels` has one.

    A faint alpha matte resembles labels, so an output of `layers` is recognised by its `path`, or,
    if it was renamed, by its PNG tag and its soft values.
    """
    if _is_cutout(pixels, frame):
        return pixels
    (colours, alpha), name = split_alpha(pixels), path.name.lower()
    is_opaque = not alpha.size or bool(threshold_opacity(alpha).all())
    if name.endswith(".alpha.png"):
        return colours[..., :1] if is_opaque else alpha
    if name.endswith(".foreground.png") and alpha.size:
        return alpha
    if pixels.shape[-1] == 3 or not images.is_generated_file(path):
        return None
    has_many_values = len(np.unique(pixels[..., -1])) > _MAX_SOFT_LABEL_COUNT
    is_matte = has_many_values and masks.is_soft(convert_to_rgb8(pixels[..., -1:])[..., 0])
    return pixels if is_matte else None


def _is_cutout(pixels: np.ndarray, frame: np.ndarray) -> bool:
    """Return whether `pixels` is `frame` with a region made transparent."""
    colours, alpha = split_alpha(pixels)
    if not alpha.size or alpha.shape[:2] != frame.shape[:2]:
        return False
    is_opaque = threshold_opacity(alpha)
    if is_opaque.all() or not is_opaque.any():
        return False
    actual, expected = (dequantise_image(convert_to_rgb8(x)[is_opaque]) for x in (colours, frame))
    return bool(np.abs(actual - expected).mean() < _COMPRESSION_TOLERANCE)


def threshold_opacity(pixels: np.ndarray) -> Bool[np.ndarray, "h w"]:
    """Threshold the last channel of `pixels` at 0.5. A soft alpha propagates no better."""
    return dequantise_image(pixels[..., -1]) > 0.5


def composite_colours(path: Path, pixels: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Return the RGB of `pixels`, which were read from `path`, over the luma of `frame`."""
    colours, alpha = split_alpha(convert_channels(dequantise_image(pixels), 4))
    if not has_colour(colours):
        raise InputError(f"{path} has no colour to propagate; colour the clip's first frame")
    if colours.shape[:2] != frame.shape[:2]:
        return colours
    # The file may be a layer of paint that was saved without the frame beneath it.
    return alpha * colours + (1 - alpha) * compute_luma(extract_colours(frame))
