"""Filling holes of any size with a network that was trained on small ones."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import Mask, dilate_mask, erode_mask
from imagine_jax.image.resampling import Image, resample_image
from imagine_jax.image.tracing import run_if, write_masked
from imagine_jax.inference.tiling import compute_bounding_box, inpaint_in_tiles
from imagine_jax.runtime.xla import is_traced

Tiles = Float[np.ndarray, "n size size c"]
InpaintTiles = Callable[[Tiles, Bool[np.ndarray, "n size size 1"]], Tiles]


def fill_holes(inpaint_tiles: InpaintTiles, image: Image, hole: Mask, tile_size: int) -> Image:
    """Return `image` with only the pixels in `hole` replaced. A NumPy array is changed in place.

    The network was trained on holes that extend about a quarter of a tile from visible pixels.
    The interior of a deeper hole is filled recursively at half resolution. The network then joins
    that to the surroundings, so the boundary is always computed at full resolution.

    Args:
        inpaint_tiles: Completes a batch of tiles, given where they are visible.
        image: Its values in `hole` are never read.
        hole: True at the pixels to fill.
        tile_size: The height and width of a tile.
    """
    max_depth = max(tile_size // 4, 1)

    def fill_interior() -> tuple[Image, Mask]:
        interior = dilate_mask(is_deep, max_depth - max(max_depth // 4, 1))
        coarse = fill_holes(inpaint_tiles, *_downsample_visible(image, hole), tile_size)
        return _upsample_into(image, coarse, interior), hole & ~interior

    if max(hole.shape) > tile_size:
        is_deep = erode_mask(hole, max_depth)
        image, hole = run_if(is_deep.any(), fill_interior, (image, hole))
    return run_if(
        hole.any(), lambda: inpaint_in_tiles(inpaint_tiles, image, hole, tile_size), image
    )


def _downsample_visible(image: Image, hole: Mask) -> tuple[Image, Mask]:
    """Return the mean of the visible pixels in each 2x2 block, and the blocks that have none."""
    xp = get_array_namespace(image)
    height, width = (len(hole) + 1) // 2, (hole.shape[1] + 1) // 2

    def pad_to_size(array: np.ndarray) -> np.ndarray:
        padding = (0, height - len(array)), (0, width - array.shape[1]), (0, 0)
        return array if array.shape[:2] == (height, width) else xp.pad(array, padding)

    total = xp.zeros((height, width, image.shape[-1]), np.float32)
    count = xp.zeros((height, width, 1), np.uint8)
    for row, column in np.ndindex(2, 2):
        visible = ~hole[row::2, column::2, None]
        total += pad_to_size(xp.where(visible, image[row::2, column::2], 0))
        count += pad_to_size(visible)
    total /= xp.maximum(count, 1)
    return total, count[..., 0] == 0


def _upsample_into(image: Image, coarse: Image, mask: Mask) -> Image:
    """Write `coarse`, bilinearly upsampled by two, to the pixels of `image` in `mask`."""
    # The box only saves computation.
    full_box = np.s_[: len(mask), : mask.shape[1]]
    box = full_box if is_traced(mask) else compute_bounding_box(mask, margin=0)
    upsampled = resample_image(coarse, 2 * len(coarse), 2 * coarse.shape[1], *box)
    return write_masked(image, upsampled, mask, box)
