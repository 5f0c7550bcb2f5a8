"""Replacing the smooth estimate in a hole with texture from the same image and from memories."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray, UInt8

from imagine_jax.image.interpolation import interpolate_inverse_distance
from imagine_jax.image.morphology import Mask, dilate_mask, erode_mask
from imagine_jax.image.resampling import Image, resample_image
from imagine_jax.image.tracing import run_if, write_masked
from imagine_jax.inference.tiling import Box, compute_bounding_box
from imagine_jax.patches import fill_from_patches, retrieve_memories
from imagine_jax.runtime.xla import is_traced

NO_SOURCES_WARNING = "the hole leaves too little to copy texture from, so its fill is smooth"
# An image up to this size is one window, as a traced image is, so that the two results agree.
MIN_WINDOW_PX = 512

# A part of the hole keeps its estimate unless a square of this radius fits in it or next to it.
_THIN_RADIUS_PX = 3
# Holes share a window if the blocks of this size that they touch are adjacent.
_GROUP_BLOCK_PX = 128
# The margin of a window around its holes: at least this, or their thickness times the factor.
_MIN_MARGIN_PX, _MARGIN_FACTOR = 128, 1.25
_RETRIEVED_COUNT = 4


def synthesise_texture(
    image: Image,
    hole: Mask,
    key: PRNGKeyArray,
    is_guided: bool = False,
    memories: UInt8[np.ndarray, "n size size _"] | None = None,
    ignored: Mask | None = None,
) -> tuple[Image, Any]:
    """Return `image` with texture in `hole`, and whether there was enough to copy from.

    Scratches keep their estimate, which is more accurate there than copied patches. So does a hole
    with too little to copy from. A NumPy `image` is changed in place.

    Args:
        image: Grey or RGB, with a smooth estimate in `hole`.
        hole: The pixels to fill.
        key: Seeds the search for patches.
        is_guided: Whether the estimate is a trained network's, whose structure is then followed.
        memories: Images from which a few are retrieved as further sources.
        ignored: Pixels outside `hole` that are neither compared nor copied.
    """
    hole = hole & dilate_mask(erode_mask(hole, _THIN_RADIUS_PX), 2 * _THIN_RADIUS_PX)
    visible = ~hole if ignored is None else ~(hole | ignored)
    all_have_sources: Any = True
    for window, window_hole in _list_windows(hole):
        colours = image[window]
        retrieved = None
        if memories is not None:
            retrieved = retrieve_memories(memories, colours, window_hole, _RETRIEVED_COUNT)
        votes, has_sources = fill_from_patches(
            colours, window_hole, key, visible[window], retrieved, is_guided
        )
        colours = _blend_into_hole(colours, votes, window_hole & has_sources, visible[window])
        image = colours if is_traced(image) else image
        all_have_sources &= has_sources
    return image, all_have_sources


def _is_one_window(hole: Mask) -> bool:
    """Return whether the image of `hole` is processed whole. A traced window has no static size."""
    return is_traced(hole) or max(hole.shape) <= MIN_WINDOW_PX


def _list_windows(hole: Mask) -> Iterator[tuple[Box, Mask]]:
    """Yield a window around each group of nearby pixels of `hole`, and that group within it."""
    if not is_traced(hole) and not hole.any():
        return
    if _is_one_window(hole):
        yield np.s_[:, :], hole
        return
    import cv2

    blocks = hole
    for axis, extent in enumerate(hole.shape):
        blocks = np.logical_or.reduceat(blocks, range(0, extent, _GROUP_BLOCK_PX), axis)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(blocks.astype(np.uint8))
    for label, (left, top, width, height, _) in enumerate(statistics.tolist()[1:], 1):
        is_member = labels[top : top + height, left : left + width] == label
        yield _crop_group(hole, is_member, (top * _GROUP_BLOCK_PX, left * _GROUP_BLOCK_PX))


def _crop_group(hole: Mask, is_member: Mask, corner: tuple[int, int]) -> tuple[Box, Mask]:
    """Return the window of a group of `hole`, and the group within it.

    `is_member` marks the group's blocks, of which the first starts at the pixel `corner`.
    """
    is_member = is_member.repeat(_GROUP_BLOCK_PX, axis=1).repeat(_GROUP_BLOCK_PX, axis=0)
    group = hole[corner[0] :, corner[1] :][: len(is_member), : is_member.shape[1]]
    group = group & is_member[: len(group), : group.shape[1]]
    box = compute_bounding_box(group, margin=0)
    thickness = np.count_nonzero(group) / max(group[box].shape)
    margin = max(round(_MARGIN_FACTOR * thickness), _MIN_MARGIN_PX)
    spans, padding = [], []
    for span, offset, extent in zip(box, corner, hole.shape, strict=True):
        start, stop = offset + span.start, offset + span.stop
        before, after = min(margin, start), min(margin, extent - stop)
        spans.append(slice(start - before, stop + after))
        padding.append((before, after))
    return (spans[0], spans[1]), np.pad(group[box], padding)


def _blend_into_hole(image: Image, votes: Image, hole: Mask, visible: Mask) -> Image:
    """Write `votes` to `hole` in `image`, plus an interpolation of their error at its boundary.

    This removes the seam as Poisson blending does, since the correction is smooth.
    """
    box = np.s_[:, :] if _is_one_window(hole) else compute_bounding_box(hole, margin=1)
    boundary = (dilate_mask(hole[box], 1) & visible[box])[..., None]

    def blend() -> Image:
        values = interpolate_inverse_distance(
            image[box] - votes[box], boundary, resize=resample_image
        )
        values += votes[box]
        return write_masked(image, values.clip(0, 1), hole, box)

    return run_if(hole.any(), blend, image)
