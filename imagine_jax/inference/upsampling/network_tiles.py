"""Upsampling by a trained model's factor, in tiles."""

from einops import rearrange

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.resampling import Image
from imagine_jax.inference.predictor import RunNetwork
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.tiling import apply_in_tiles
from imagine_jax.inference.upsampling.masked_values import KnownMask
from imagine_jax.models.upsampler import UpsamplerInput

_TILE_PX, _MIN_TILE_CELLS, _OVERLAP_CELLS = 200, 12, 3


def upsample_in_tiles(
    run_network: RunNetwork, values: Image, known: KnownMask, guide: Image
) -> ChunkStream:
    """Upsample the `known` `values` with `run_network`. `guide` is larger by the model's factor."""
    xp, factor = get_array_namespace(values, guide), len(guide) // len(values)
    tile_size, (height, width, _) = max(_TILE_PX // factor, _MIN_TILE_CELLS), values.shape

    # `apply_in_tiles` pads by whole cells, and would not reflect the pixels inside them.
    def pad_to_tile(array: Image, scale: int) -> Image:
        padding = [*((0, max(tile_size - n, 0) * scale) for n in (height, width)), (0, 0)]
        return xp.pad(array, padding, "symmetric") if min(height, width) < tile_size else array

    def upsample_tile(cells: Image, known_cells: KnownMask, blocks: Image) -> Image:
        pixels = rearrange(blocks, "h w (i j c) -> (h i) (w j) c", i=factor, j=factor)
        # Sums of values far from zero would lose precision.
        return run_network(UpsamplerInput(cells - cells.mean(), known_cells, pixels)) + cells.mean()

    guide = pad_to_tile(guide, factor)
    blocks = rearrange(guide, "(h i) (w j) c -> h w (i j c)", i=factor, j=factor)
    arrays = pad_to_tile(values, 1), pad_to_tile(known, 1), blocks
    stream = apply_in_tiles(
        upsample_tile, arrays, tile_size, overlap=_OVERLAP_CELLS, scale=factor, is_batched=False
    )
    return stream.crop(height * factor, width * factor)
