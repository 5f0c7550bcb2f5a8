"""Multi-scale prediction of a map that a network determines only up to an offset per tile."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.image.resampling import Image, resample_masked, threshold_coverage
from imagine_jax.inference.tiling import apply_in_tiles

ValidMask = Bool[np.ndarray, "h w 1"]

# A level contributes the variation within about this fraction of a tile; coarser ones add the rest.
_DETAIL_FRACTION = 0.25


def apply_across_scales(
    network: Callable[[np.ndarray, np.ndarray], np.ndarray],
    image: Image,
    valid: ValidMask,
    tile_size: int,
) -> Float[np.ndarray, "h w _"]:
    """Add the detail that `network` predicts at this scale to its prediction at coarser scales.

    Args:
        network: Takes a batch of tiles of `image`, and one of `valid`.
        image: An image of any size.
        valid: True at the pixels that hold data, of which there must be one. The result is 0
            elsewhere.
        tile_size: The height and width of a tile.
    """
    height, width, _ = image.shape
    fine = apply_in_tiles(network, (image, valid), tile_size, valid[..., 0]).concatenate()
    if max(height, width) <= tile_size:
        return fine * valid
    # The coarsest level exactly fills a tile.
    ratio = max(tile_size / max(height, width), 0.5)
    rows, columns = (max(round(n * ratio), 1) for n in (height, width))
    small, coverage = resample_masked(image, valid, rows, columns)
    small_valid = threshold_coverage(coverage)
    coarse = apply_across_scales(network, small * small_valid, small_valid, tile_size)
    coarse, coverage = resample_masked(coarse, small_valid, height, width)
    rows, columns = (max(round(n / (_DETAIL_FRACTION * tile_size)), 1) for n in (height, width))
    offset, coverage = resample_masked(coarse - fine, valid & (coverage > 0), rows, columns)
    return (fine + resample_masked(offset, coverage > 0, height, width)[0]) * valid
