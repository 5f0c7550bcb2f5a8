"""Binary masks from files or arrays: holes and valid regions. Also alpha mattes.

docs/reference/labels.md states the rules.
"""

import logging
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import (
    dequantise_image,
    format_image_size,
    quantise_image,
    split_alpha,
)
from imagine_jax.io.images import read_image, read_pixels
from imagine_jax.io.interpretations import report_interpretation

_log = logging.getLogger(__name__)

Mask = Bool[np.ndarray, "h w"]
Pixels = Shaped[np.ndarray, "h w ..."]

HOLE, VALID_REGION = "hole", "valid region"
_LOSSY_SUFFIXES = {".avif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".webp"}
# In a soft mask, pixels up to this value (of 255) and regions under this area are noise.
_NOISE_FLOOR, _MIN_REGION_PX = 16, 24
_WINDOW = np.ones((5, 5), np.uint8)


def _compute_contrast(pixels: Pixels, invert: bool) -> UInt8[np.ndarray, "h w"]:
    """Return each pixel's difference from the background, scaled so that the largest is 255."""
    colours, alpha = split_alpha(np.atleast_3d(pixels))
    if alpha.size and not (is_opaque := alpha > alpha.max() / 2).all():
        black_count = np.sum(is_opaque & ~colours.any(axis=-1, keepdims=True))
        is_on_black = np.sum(~is_opaque) < black_count < np.sum(is_opaque)
        colours = colours * is_opaque if is_on_black else alpha
    planes = [colours[..., channel] for channel in range(colours.shape[-1])]
    contrast = (np.minimum if invert else np.maximum).reduce(planes).astype(np.float32)
    if not np.isfinite(contrast).all():
        raise InputError("the mask contains NaN or infinity; use 0 for the background")
    contrast = (float(colours.max()) or 1) - contrast if invert else contrast.clip(0)
    if (darkest := contrast.min()) <= contrast.max() / 4:
        contrast -= darkest
    contrast *= 255 / (contrast.max() or 1)
    # Rounding up keeps the lowest of 16-bit class IDs.
    return (np.rint if pixels.dtype.kind == "f" else np.ceil)(contrast).clip(0, 255).astype("u1")


def _threshold_soft_mask(contrast: UInt8[np.ndarray, "h w"]) -> Mask:
    """Return the pixels above half of their region's darkest colour, or raise for a non-mask."""
    low, high = cv2.erode(contrast, _WINDOW), cv2.dilate(contrast, _WINDOW)
    is_foreground, is_inside = contrast > _NOISE_FLOOR, low > _NOISE_FLOOR
    counts = np.bincount(contrast[is_foreground], minlength=256)
    # The pixels of a mask concentrate in a few values, or near white if its edge is feathered.
    is_spread = max(np.sort(counts)[-8:].sum(), counts[192:].sum()) < 0.3 * counts.sum()
    if is_spread and is_inside.mean() > 0.03:
        raise InputError("this looks like a natural image, not a mask; paint flat colours on black")
    components = cv2.connectedComponentsWithStats(is_foreground.view(np.uint8))
    regions, areas = np.asarray(components[1], np.int32), components[2][:, cv2.CC_STAT_AREA]
    # A thin stroke has no flat part, so its colour is its peak. Small regions are JPEG's ringing.
    colours = np.where(areas < _MIN_REGION_PX, 255, 0).astype(np.uint8)
    np.maximum.at(colours, regions[is_foreground], contrast[is_foreground])
    is_flat = is_inside & (high - low <= high // 8)
    is_colour_sample = (is_flat | ((contrast == high) & (high > 64))) & (high < 192)
    np.minimum.at(colours, regions[is_colour_sample], high[is_colour_sample])
    return is_foreground & (contrast > colours[regions] // 2)


def is_soft(pixels: UInt8[np.ndarray, "h w"]) -> bool:
    """Return whether most grey values, or most faint `pixels`, lie outside constant patches."""
    is_flat = cv2.erode(pixels, _WINDOW) == cv2.dilate(pixels, _WINDOW)
    is_in_patch = cv2.dilate(is_flat.view(np.uint8), _WINDOW) > 0
    counts, patch_counts = (
        np.bincount(x, minlength=256) for x in (pixels.ravel(), pixels[is_in_patch])
    )
    is_noisy = 2 * patch_counts[1 : _NOISE_FLOOR + 1].sum() < counts[1 : _NOISE_FLOOR + 1].sum()
    return bool(
        is_noisy or 2 * np.count_nonzero(patch_counts[1:-1]) < np.count_nonzero(counts[1:-1])
    )


def find_region(pixels: Pixels, name: str, invert: bool | None, is_lossy: bool = False) -> Mask:
    """Return the mask of `pixels` that differ from the background.

    Args:
        pixels: A mask image of any dtype, with or without colour and alpha.
        name: `HOLE` or `VALID_REGION`.
        invert: Whether the background is white rather than black. If None it is black, and a hole
            may cover at most half of the image.
        is_lossy: Whether `pixels` may have compression noise.
    """
    contrast = _compute_contrast(pixels, bool(invert))
    if is_lossy or is_soft(contrast):
        region = _threshold_soft_mask(contrast)
    elif pixels.max() == 255 and ((contrast > 0) & (contrast <= _NOISE_FLOOR)).any():
        raise InputError("a flat area barely differs from the background; paint it black or white")
    else:
        region = contrast > 0
    if name == VALID_REGION:
        if region.all() and np.ptp(pixels, axis=(0, 1)).max() > 0.1 * pixels.max():
            raise InputError("the mask has no black background; paint the valid region on black")
    elif region.size > 1 and region.all():
        raise InputError(
            "the hole covers the whole image; paint it on black, or on white with --invert_hole"
            " (in training, --config.hole_background=white)"
        )
    elif invert and region.mean() > 0.5:
        raise InputError(
            f"inverted, the hole would cover {region.mean():.0%} of the image; process masks on"
            " black without --invert_hole, and save a hole this large as white on black"
        )
    elif region.size > 1 and invert is None and region.mean() > 0.5:
        raise InputError(
            f"the hole would cover {region.mean():.0%} of the image; add --invert_hole if the"
            " background is white, or --noinvert_hole if it is black (in training,"
            " --config.hole_background=white or black; in Python, pass a bool array)"
        )
    return region


def convert_mask(mask: Pixels, name: str, image: np.ndarray) -> Mask:
    """Return `mask` as a bool mask for `image`. `name` is `HOLE` or `VALID_REGION`.

    A bool array is only reduced over its channels. Any other follows `find_region`.
    """
    if mask.ndim not in (2, 3):
        raise InputError(f"the {name} is {mask.shape}; pass (height, width)")
    if image.ndim in (2, 3) and mask.shape[:2] != image.shape[:2]:
        raise InputError(
            f"the image is {format_image_size(image)} but the {name} is {format_image_size(mask)}"
        )
    if mask.dtype == bool:
        return mask if mask.ndim == 2 else mask.max(axis=-1)
    return find_region(mask, name, None)


def _read_region(path: Path, name: str, invert: bool | None) -> Mask:
    pixels = read_pixels(path)
    with add_error_context(path):
        region = find_region(pixels, name, invert, path.suffix.lower() in _LOSSY_SUFFIXES)
    if invert is not None or not (pixels == region[..., None] * pixels.max()).all():
        background = "white or opaque" if invert else "black or transparent"
        report_interpretation(path, f"the {name} is all that differs from {background} pixels")
    if not region.any():
        _log.warning("warning: %s: the %s is empty, so no pixel is processed", path, name)
    return region


def read_hole(path: Path, invert: bool | None = None) -> Mask:
    """Return the hole in the file at `path`. `invert` is None if the user did not choose."""
    return _read_region(path, HOLE, invert)


def read_valid_region(path: Path) -> Mask:
    """Return the valid region in the file at `path`."""
    return _read_region(path, VALID_REGION, None)


def extract_matte(pixels: Pixels, is_lossy: bool = False) -> Float[np.ndarray, "h w 1"]:
    """Return the opacity of the object in the integer `pixels`; see `find_region` for `is_lossy`.

    That is the alpha channel of a cut-out, the values of a grey matte, or else a binary mask.
    """
    colours, alpha = split_alpha(dequantise_image(pixels))
    if (alpha < 1).any():
        return alpha
    grey = colours[..., :1]
    if (colours == grey).all() and is_soft(quantise_image(grey[..., 0], np.uint8)):
        return grey
    return find_region(pixels, VALID_REGION, None, is_lossy)[..., None].astype(np.float32)


def read_matte(path: Path) -> Float[np.ndarray, "h w 1"]:
    """Return `extract_matte` of the file at `path`."""
    pixels = read_image(path).pixels
    with add_error_context(path):
        return extract_matte(pixels, path.suffix.lower() in _LOSSY_SUFFIXES)
