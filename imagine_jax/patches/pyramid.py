"""A pyramid of patch features in flat arrays, so that one program serves many image sizes.

Each level is an image with a margin of `PATCH_PX` and an even height and width, above any memories.
A patch is identified by the index of its top-left pixel. Target patches start at every second row
and column, so each is also identified by a cell: the 2x2 pixels at its top left.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32, UInt8, UInt16

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import Mask, dilate_mask, erode_mask, reduce_windows
from imagine_jax.patches import features
from imagine_jax.patches.features import Plane, Planes
from imagine_jax.patches.tolerance import compute_tolerances
from imagine_jax.runtime.xla import is_traced

PATCH_PX = 8
# Random candidates are drawn from this many evenly spaced source patches of each level.
SAMPLED_SOURCE_COUNT = 4096
MAX_LEVEL_COUNT = 12
# A level needs this many source patches. The finest also needs one for each 50 pixels of the hole,
# since fewer would be repeated visibly.
_MIN_SOURCE_COUNT, _MAX_PIXELS_PER_SOURCE = 30, 50
# A pixel of a source patch must be this visible, out of 255. It admits the edge of a hole at coarse
# levels, where sources are scarce.
_MIN_SOURCE_VISIBILITY = 170
# Each capacity compiles a program. The factor leaves room for the margins of a power of two.
_CAPACITIES = tuple(9 << exponent - 3 for exponent in (17, 20, *range(22, 29)))


class Level(NamedTuple):
    """The extent of one level in the arrays of a `Pyramid`.

    Attributes:
        start: The index of its first pixel. That of its first cell is a quarter of it.
        stop: The index after its last pixel.
        width: The length of a row, with the margins.
        memory_row: The row at which the top margin of the memories starts.
        first_target: The index of its first entry in `Pyramid.targets`.
        target_count: The number of its entries there.
    """

    start: Any
    stop: Any
    width: Any
    memory_row: Any
    first_target: Any
    target_count: Any


class Pyramid(NamedTuple):
    """All levels of an image and its memories, finest first, padded with zeros.

    Attributes:
        pixels: The 16-bit RGB colours of the finest level.
        colours: The packed colour features, with each pixel's weight in a comparison.
        textures: The packed texture features, with their weight and each pixel's hole fraction.
        contrasts: The mean gradient of each source patch, at least 1, and 0 for other patches.
        tolerances: The largest change of a colour feature that a vote may make at each pixel.
        targets: The cells of the patches that overlap the hole or touch it, in row-major order.
        sampled_sources: Source patches of each level.
        level_table: The fields of each `Level`.
        level_count: The number of usable levels, which is 0 if there is too little to copy from.
    """

    pixels: UInt16[Any, "n 3"]
    colours: Int32[Any, " n"]
    textures: Int32[Any, " n"]
    contrasts: UInt8[Any, " n"]
    tolerances: UInt8[Any, " n"]
    targets: Int32[Any, " cells"]
    sampled_sources: Int32[Any, "levels sources"]
    level_table: Int32[Any, "levels 6"]
    level_count: Int32[Any, ""]

    def get_level(self, index: Any) -> Level:
        """Return the extent of level `index`, of which 0 is the finest."""
        return Level(*self.level_table[index])


class _LevelImages(NamedTuple):
    """The two-dimensional arrays of one level, with margins.

    Attributes:
        colours: As in `Pyramid`.
        textures: As in `Pyramid`.
        contrasts: As in `Pyramid`.
        tolerances: As in `Pyramid`.
        is_target: One entry for each cell above the memories.
    """

    colours: Int32[np.ndarray, "h w"]
    textures: Int32[np.ndarray, "h w"]
    contrasts: UInt8[np.ndarray, "h w"]
    tolerances: UInt8[np.ndarray, "h w"]
    is_target: Mask


def build_pyramid(
    pixels: UInt16[np.ndarray, "h w 3"],
    visible: Mask,
    hole: Mask,
    coarsest_depth_px: int,
    memories: UInt16[np.ndarray, "k size size 3"] | None = None,
) -> tuple[Pyramid, int]:
    """Return the pyramid of `pixels`, and the width of its finest level as a static number.

    Args:
        pixels: RGB colours, with an initial estimate in `hole`.
        visible: The pixels that may be compared and copied.
        hole: The pixels to fill.
        coarsest_depth_px: The last usable level is the first in which `hole` is at most this deep,
            or the last with enough sources. Under `jit`, the coarser levels are built too.
        memories: Further sources.
    """
    xp, blocks = get_array_namespace(pixels), [(pixels, visible, hole)]
    if memories is not None:
        blocks.append(_tile_memories(memories, pixels.shape[1]))
    planes = [features.compute_planes(*block) for block in blocks]
    tolerances = compute_tolerances(planes[0].colours, visible, hole)
    levels: list[Level] = []
    images, targets, sources = [], [], []
    start = first_target = level_count = 0
    is_usable: Any = True
    while len(levels) < MAX_LEVEL_COUNT and (is_traced(is_usable) or is_usable):
        images.append(image := _build_level_images(planes, tolerances))
        target_cells, target_count = _find_indices(image.is_target)
        source_indices, source_count = _find_indices(image.contrasts > 0)
        targets.append(start // 4 + target_cells)
        sources.append(start + _subsample_indices(source_indices, source_count))
        stop, memory_row = start + image.colours.size, 2 * len(image.is_target)
        width = image.colours.shape[1]
        levels.append(Level(start, stop, width, memory_row, first_target, target_count))
        start, first_target = stop, first_target + len(target_cells)

        is_usable &= source_count >= _MIN_SOURCE_COUNT
        if len(levels) == 1:
            is_usable &= source_count >= xp.count_nonzero(hole) // _MAX_PIXELS_PER_SOURCE
        level_count += is_usable
        is_usable &= erode_mask(planes[0].hole > 127, coarsest_depth_px).any()
        if min(planes[0].hole.shape) < 2 * PATCH_PX - 1:
            break
        planes, tolerances = jax.tree.map(features.downsample_plane, (planes, tolerances))

    capacity = start if is_traced(pixels) else next(x for x in _CAPACITIES if x >= start)
    level_table = _concatenate_and_pad([xp.array(levels, np.int32)], MAX_LEVEL_COUNT)
    pyramid = Pyramid(
        pixels=_concatenate_and_pad(
            [_stack_blocks([x for x, _, _ in blocks]).reshape(-1, 3)], capacity
        ),
        colours=_concatenate_and_pad([x.colours.ravel() for x in images], capacity),
        textures=_concatenate_and_pad([x.textures.ravel() for x in images], capacity),
        contrasts=_concatenate_and_pad([x.contrasts.ravel() for x in images], capacity),
        tolerances=_concatenate_and_pad([x.tolerances.ravel() for x in images], capacity),
        targets=_concatenate_and_pad(targets, capacity // 4),
        sampled_sources=_concatenate_and_pad([xp.stack(sources)], MAX_LEVEL_COUNT),
        level_table=level_table,
        level_count=xp.asarray(level_count, np.int32),
    )
    return pyramid, levels[0].width


def _build_level_images(planes: Sequence[Planes], tolerances: Plane) -> _LevelImages:
    """Return one level from the `planes` of the image and of any memories, and its `tolerances`."""
    packed = [features.pack_planes(x) for x in planes]
    colours, textures = (_stack_blocks(blocks) for blocks in zip(*packed, strict=True))
    contrasts = _stack_blocks([_measure_source_contrast(x) for x in planes])
    region = dilate_mask(_stack_blocks([planes[0].hole > 0], colours.shape[1]), 1)
    is_target = reduce_windows(operator.or_, region, 0, PATCH_PX - 1)[::2, ::2]
    tolerances = _stack_blocks([tolerances, *(x.hole for x in planes[1:])])  # Those are zeros.
    return _LevelImages(colours, textures, contrasts, tolerances, is_target)


def _tile_memories(
    memories: UInt16[np.ndarray, "k size size 3"], max_width: int
) -> tuple[UInt16[np.ndarray, "h w 3"], Mask, Mask]:
    """Return `memories` in a grid, its visible pixels and its empty hole."""
    xp, (count, size, _, _) = get_array_namespace(memories), memories.shape
    divisors = (n for n in range(2, count + 1) if count % n == 0)
    column_count = max((n for n in divisors if n * size <= max_width), default=1)
    grid = memories.reshape(-1, column_count, size, size, 3).swapaxes(1, 2)
    grid = grid.reshape(-1, column_count * size, 3)
    # No source patch of the finest level spans two memories.
    rows, columns = (xp.arange(1, extent + 1) % size > 0 for extent in grid.shape[:2])
    visible = rows[:, None] & columns
    return grid, visible, xp.zeros_like(visible)


def _stack_blocks(blocks: Sequence[np.ndarray], width: int | None = None) -> np.ndarray:
    """Add the margins to each of `blocks`, pad them to one even `width`, and stack them."""
    xp, max_width = get_array_namespace(*blocks), max(x.shape[1] for x in blocks)
    width = width or max_width + max_width % 2 + 2 * PATCH_PX

    def pad_block(block: np.ndarray) -> np.ndarray:
        rows = PATCH_PX, PATCH_PX + len(block) % 2
        columns = PATCH_PX, width - PATCH_PX - block.shape[1]
        return xp.pad(block, (rows, columns, (0, 0))[: block.ndim])

    return xp.concatenate([pad_block(block) for block in blocks])


def _measure_source_contrast(planes: Planes) -> UInt8[np.ndarray, "h w"]:
    """Return the mean gradient of each patch of `planes`, or 0 if it is not a source."""
    is_source = reduce_windows(
        operator.and_, planes.visible >= _MIN_SOURCE_VISIBILITY, 0, PATCH_PX - 1
    )
    right, down = features.compute_gradients(planes.colours[0])
    sums = reduce_windows(operator.add, right.astype(np.uint16) + down, 0, PATCH_PX - 1)
    return (sums // PATCH_PX**2).clip(1, 255).astype(np.uint8) * is_source


def _find_indices(mask: Mask) -> tuple[Int32[Any, " n"], Any]:
    """Return the flat indices of `mask` and their count. Under `jit`, zeros follow them."""
    if is_traced(mask):
        return jax.numpy.flatnonzero(mask, size=mask.size), mask.sum()
    indices = np.flatnonzero(mask).astype(np.int32)
    return indices, len(indices)


def _subsample_indices(indices: Int32[np.ndarray, " n"], count: Any) -> Int32[np.ndarray, " m"]:
    """Return `SAMPLED_SOURCE_COUNT` evenly spaced entries of the first `count` of `indices`."""
    xp = get_array_namespace(indices)
    if not len(indices):
        return xp.zeros(SAMPLED_SOURCE_COUNT, np.int32)
    steps = xp.arange(SAMPLED_SOURCE_COUNT)
    quotient, remainder = divmod(count, SAMPLED_SOURCE_COUNT)  # `steps * count` could overflow.
    return indices[steps * quotient + steps * remainder // SAMPLED_SOURCE_COUNT]


def _concatenate_and_pad(parts: Sequence[np.ndarray], length: int) -> jax.Array:
    """Concatenate `parts` and pad them with zeros to `length`, on the device."""
    padding = np.zeros((length - sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    return jax.device_put(get_array_namespace(*parts).concatenate([*parts, padding]))
