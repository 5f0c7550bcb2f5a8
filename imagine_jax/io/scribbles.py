"""Scribbles: strokes on an object and on its background, over a plain layer or over the photo.

docs/recipes/layers.md states the rules.
"""

import logging
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int8, UInt, UInt8
from numpy.typing import ArrayLike

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import (
    convert_to_rgb8,
    format_image_size,
    quantise_image,
    split_alpha,
    validate_image,
    validate_image_shape,
)
from imagine_jax.image.morphology import erode_mask
from imagine_jax.io.interpretations import report_interpretation

_log = logging.getLogger(__name__)

OBJECT, UNMARKED, BACKGROUND = 1, 0, -1
Scribbles = Int8[np.ndarray, "h w"]
_Colours = UInt8[np.ndarray, "h w 3"]

_BLACK, _GREY, _WHITE = (0, 0, 0), (128, 128, 128), (255, 255, 255)
# The label of each brush colour. Common palettes have these shades of green and red.
_BRUSHES = {
    _BLACK: BACKGROUND,
    **dict.fromkeys([(255, 0, 0), (230, 50, 50), (140, 0, 0)], BACKGROUND),
    **dict.fromkeys([_WHITE, (0, 255, 0), (0, 128, 0), (50, 190, 80)], OBJECT),
}
# The largest difference in any channel, of 255, that compression or another shade may cause.
_TOLERANCE = 56
_MIN_OPACITY = 0.4
# In a copy of the photo, a changed region with a smaller area is compression noise.
_MIN_STROKE_PX = 24
# The number of rows and of columns that are sampled to identify the canvas.
_SAMPLE_SIZE = 256
_COLOUR_ADVICE = "paint the object green or white, and the background red or black"


def find_strokes(pixels: UInt[np.ndarray, "h w c"], image: Float[np.ndarray, "h w _"]) -> Scribbles:
    """Return the label of each of `pixels`, which have strokes that refer to the photo `image`."""
    colours = _flatten_layer(pixels)
    canvas = _infer_canvas(pixels, colours, image)
    is_painted = _find_differences(colours, canvas)
    if canvas.ndim == 3:
        _, regions, statistics, _ = cv2.connectedComponentsWithStats(is_painted.view(np.uint8))
        is_painted &= (statistics[:, cv2.CC_STAT_AREA] >= _MIN_STROKE_PX)[np.asarray(regions, "i4")]
    covered = np.broadcast_to(canvas, colours.shape)[is_painted]
    brush_indices, opacities, errors = _fit_brushes(colours[is_painted], covered)

    is_unknown = np.zeros_like(is_painted)
    is_unknown[is_painted] = errors > _TOLERANCE
    # Compression and antialiasing leave other colours too, but only along a stroke's boundary.
    if 2 * is_unknown.sum() > is_painted.sum() or erode_mask(is_unknown, 2).any():
        colour = np.median(colours[is_unknown], axis=0).astype(int).tolist()
        raise InputError(f"a stroke has the RGB colour {tuple(colour)}; {_COLOUR_ADVICE}")

    is_stroke = (errors <= _TOLERANCE) & (opacities >= _MIN_OPACITY)
    # Black is the default brush of most programs, so by itself it may well mark the object.
    if is_stroke.any() and np.mean(brush_indices[is_stroke] == 0) > 0.99:
        raise InputError(
            "all strokes are black, so they could mark the object or the background; paint the"
            " object green, and the background red"
        )
    labels = np.zeros(is_painted.shape, np.int8)
    labels[is_painted] = np.array([*_BRUSHES.values()])[brush_indices] * is_stroke
    votes = cv2.boxFilter(labels.astype(np.int16), -1, (5, 5), normalize=False)
    labels[votes * labels <= 0] = UNMARKED
    return labels


def _flatten_layer(pixels: UInt[np.ndarray, "h w c"]) -> _Colours:
    """Return the RGB colours of `pixels`, with grey where they are nearly transparent."""
    colours, alpha = convert_to_rgb8(pixels), split_alpha(pixels)[1]
    if alpha.size:
        colours[alpha[..., 0] <= alpha.max() // 4] = _GREY
    return colours


def _find_differences(colours: _Colours, other: ArrayLike) -> Bool[np.ndarray, "h w"]:
    difference = cv2.absdiff(colours, np.full(colours.shape, other, np.uint8))
    return np.asarray(np.maximum.reduce([*np.moveaxis(difference, -1, 0)]) > _TOLERANCE)


def _sample_pixels(colours: _Colours) -> _Colours:
    row_step, column_step = (max(n // _SAMPLE_SIZE, 1) for n in colours.shape[:2])
    return np.ascontiguousarray(colours[::row_step, ::column_step])


def _infer_canvas(
    pixels: UInt[np.ndarray, "h w c"], colours: _Colours, image: Float[np.ndarray, "h w _"]
) -> UInt8[np.ndarray, "... 3"]:
    """Return what the strokes in `pixels`, flattened to `colours`, cover: `image` or one colour."""
    sample, alpha = _sample_pixels(colours), split_alpha(pixels)[1]
    photo, grey = _flatten_layer(quantise_image(image, np.uint8)), np.array(_GREY, np.uint8)

    def measure_mismatch(canvas: np.ndarray) -> float:
        difference = sample.astype(int) - (_sample_pixels(canvas) if canvas is photo else canvas)
        return float(np.abs(difference).clip(0, _TOLERANCE).mean())

    if alpha.size and alpha.min() <= alpha.max() // 4:
        return min(grey, photo, key=measure_mismatch)
    canvas = min(np.median(sample, axis=(0, 1)).astype(np.uint8), photo, key=measure_mismatch)
    if canvas is not photo and _is_trimap(sample):
        return grey
    if measure_mismatch(canvas) > _TOLERANCE / 2:
        raise InputError(
            "it is neither a plain layer nor a copy of the photo with strokes on it; paint on a"
            " transparent layer, and save that as PNG"
        )
    return canvas


def _is_trimap(colours: _Colours) -> bool:
    """Return whether `colours` has solid regions of black, grey and white, and no hue."""
    regions = (~_find_differences(colours, colour) for colour in (_BLACK, _GREY, _WHITE))
    has_regions = all(erode_mask(region, 1).any() for region in regions)
    return has_regions and bool(np.ptp(colours, axis=-1).max() <= _TOLERANCE)


def _fit_brushes(
    colours: UInt8[np.ndarray, "n 3"], canvas: UInt8[np.ndarray, "n 3"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Explain each of `colours` as a blend of `canvas` with one of `_BRUSHES`.

    Returns:
        The index of the best brush, its opacity, and the largest error of a channel.
    """
    change = colours.astype(np.float32) - canvas
    indices, opacities = np.zeros(len(colours), int), np.zeros(len(colours), np.float32)
    errors = np.full(len(colours), np.inf, np.float32)
    for index, brush in enumerate(_BRUSHES):
        direction = np.array(brush, np.float32) - canvas
        squared_norm = np.maximum(np.sum(direction**2, axis=1), 1)
        opacity = (np.sum(change * direction, axis=1) / squared_norm).clip(0, 1)
        error = np.abs(change - opacity[:, None] * direction).max(axis=1, initial=0)
        is_better = error < errors
        indices[is_better], opacities[is_better] = index, opacity[is_better]
        errors = np.minimum(errors, error)
    return indices, opacities, errors


def interpret_file(
    path: Path, pixels: UInt[np.ndarray, "h w c"], image: Float[np.ndarray, "h w _"]
) -> Scribbles:
    """Return `find_strokes` of `pixels` and `image`, and log how the file `path` was read."""
    with add_error_context(path):
        labels = find_strokes(pixels, image)
    if not labels.any():
        _log.warning("warning: %s: it has no strokes; %s", path, _COLOUR_ADVICE)
    elif labels.max() < OBJECT:
        report_interpretation(path, "all strokes mark the background; green marks the object")
    return labels


def convert_scribbles(array: np.ndarray, image: np.ndarray) -> Scribbles:
    """Return a caller's `array` as scribbles for `image`.

    An array without channels holds the labels themselves. Any other follows `find_strokes`.
    """
    if array.ndim in (2, 3) and array.shape[:2] != image.shape[:2]:
        raise InputError(
            f"the image is {format_image_size(image)} but `scribbles` is {format_image_size(array)}"
        )
    if array.ndim == 3:
        with add_error_context("`scribbles`"):
            validate_image_shape(array)
            is_integer = array.dtype in (np.uint8, np.uint16)
            pixels = array if is_integer else quantise_image(validate_image(array), np.uint8)
            return find_strokes(pixels, validate_image(image))
    is_numeric = array.ndim == 2 and array.dtype.kind in "biuf"
    if not (is_numeric and ((array == UNMARKED) | (np.abs(array) == OBJECT)).all()):
        raise InputError(
            "`scribbles` holds no labels; pass (height, width) with 1 on the object, -1 on the"
            " background and 0 elsewhere, or (height, width, channels) with painted strokes"
        )
    return array.astype(np.int8, copy=False)
