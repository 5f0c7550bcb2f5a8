"""Synthesising texture in the background behind an object."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import Mask, dilate_mask
from imagine_jax.image.resampling import Image, resample_image
from imagine_jax.imagination.figure_ground import OCCLUDING_ALPHA
from imagine_jax.inference.adversarial.texture import MIN_WINDOW_PX, synthesise_texture
from imagine_jax.inference.streaming import stream_rows
from imagine_jax.inference.tiling import Box, compute_bounding_box
from imagine_jax.runtime.xla import is_traced

# The hole extends past the object by this fraction of the shorter axis, to cover its soft edge and
# a fringe that alpha misses. The minimum is the radius of upsampling, in pixels of alpha.
_FRINGE_FRACTION, _MIN_FRINGE_PX = 0.015, 2
# Texture is copied from within this fraction of the shorter axis around the hole's bounding box.
_SOURCE_MARGIN_FRACTION = 0.25
# A larger hole receives its texture at a lower resolution, which bounds the time.
_MAX_HOLE_PIXELS = 500_000


class BackgroundTexture(NamedTuple):
    """The synthesised background in a window of the image.

    Attributes:
        window: The rows and columns of the image that the arrays cover.
        colours: The background, which is valid in `hole`. It may have a lower resolution.
        hole: The object and its fringe.
        has_sources: Whether enough of the background was visible to copy from.
    """

    window: Box
    colours: Image
    hole: Mask
    has_sources: bool

    def select_rows(self, rows: slice, width: int) -> tuple[Image, Bool[np.ndarray, "h w 1"]]:
        """Return the colours and the textured pixels in `rows` of an image that is `width` wide."""
        xp, (window_rows, columns) = get_array_namespace(self.colours), self.window
        start, stop = np.clip([window_rows.start, window_rows.stop], rows.start, rows.stop)
        overlap = slice(*(max(row - window_rows.start, 0) for row in (start, stop)))
        row_padding = start - rows.start, rows.stop - stop
        padding = row_padding, (columns.start, width - columns.stop), (0, 0)
        is_textured = self.hole[overlap, :, None] & self.has_sources
        hole_height, hole_width = self.hole.shape
        colours = (
            resample_image(self.colours, hole_height, hole_width, overlap)
            if len(is_textured)
            else np.zeros((0, hole_width, self.colours.shape[-1]), np.float32)
        )
        return xp.pad(colours, padding), xp.pad(is_textured, padding)


def synthesise_background(
    colours: Image,
    input_alpha: Image,
    alpha: Image,
    guide: Image,
    key: PRNGKeyArray,
    is_guided: bool,
) -> BackgroundTexture | None:
    """Return texture for the background behind the object, or None if there is no object.

    Args:
        colours: The image, which is not modified.
        input_alpha: Its alpha, with one channel or none. Transparent pixels are never copied.
        alpha: The object's opacity, at the same or a lower resolution.
        guide: A smooth estimate of the background, at any resolution.
        key: Seeds the texture.
        is_guided: Whether `guide` is a trained network's, whose structure is then followed.
    """
    height, width, _ = colours.shape
    hole, window = _compute_hole(alpha, colours), np.s_[0:height, 0:width]
    if not is_traced(hole):
        if not hole.any():
            return None
        margin = round(_SOURCE_MARGIN_FRACTION * min(height, width))
        window = compute_bounding_box(hole, margin, MIN_WINDOW_PX)
    hole, colours, input_alpha = hole[window], colours[window], input_alpha[window]
    transparent = input_alpha[..., 0] == 0 if input_alpha.size else None
    estimate = _insert_guide(
        colours, hole if transparent is None else hole | transparent, guide, window, (height, width)
    )
    hole = small_hole = hole if transparent is None else hole & ~transparent
    if not is_traced(hole) and (scale := math.sqrt(_MAX_HOLE_PIXELS / max(hole.sum(), 1))) < 1:
        size = [math.ceil(scale * n) for n in hole.shape]
        estimate, small_hole = resample_image(estimate, *size), _resample_mask(hole, *size)
        transparent = (
            None if transparent is None else _resample_mask(transparent, *size) & ~small_hole
        )
    texture, has_sources = synthesise_texture(
        estimate, small_hole, key, is_guided, ignored=transparent
    )
    return BackgroundTexture(window, texture, hole, has_sources)


def _insert_guide(
    colours: Image, is_unknown: Mask, guide: Image, window: Box, size: tuple[int, int]
) -> Image:
    """Return `colours`, the `window` of an image of `size`, with `guide` where `is_unknown`."""

    def insert_rows(rows: slice) -> Image:
        image_rows = slice(window[0].start + rows.start, window[0].start + rows.stop)
        estimate = resample_image(guide, *size, image_rows, window[1])
        return get_array_namespace(colours).where(
            is_unknown[rows, :, None], estimate, colours[rows]
        )

    return stream_rows(insert_rows, colours).concatenate()


def _resample_mask(mask: Mask, height: int, width: int, rows: slice = np.s_[:]) -> Mask:
    """Return the pixels in `rows` that any part of `mask` covers, at `height` by `width`."""
    return resample_image(mask[..., None].astype(np.float32), height, width, rows)[..., 0] > 0


def _compute_hole(alpha: Image, colours: Image) -> Mask:
    """Return the pixels of `colours` where `alpha` occludes the background, and a margin."""
    height, width, _ = colours.shape
    radius = max(round(_FRINGE_FRACTION * min(alpha.shape[:2])), _MIN_FRINGE_PX)
    is_occluded = alpha[..., 0] > OCCLUDING_ALPHA
    upsample_hole = partial(_resample_mask, dilate_mask(is_occluded, radius), height, width)
    return stream_rows(upsample_hole, colours).concatenate()
