"""Applying a network of a fixed input size to an image of any size."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import Mask
from imagine_jax.image.tracing import run_if, write_masked
from imagine_jax.inference.streaming import ChunkStream, split_rows
from imagine_jax.runtime.threads import map_in_threads
from imagine_jax.runtime.xla import is_cpu_backend, is_traced

Box = tuple[slice, slice]
TileNetwork = Callable[..., Float[np.ndarray, "*n _ _ c"]]

_MAX_BATCH_SIZE = 16
_MAX_BATCH_PIXELS = 1 << 16
# On a CPU, XLA runs most of a batch on one core. Each thread holds the scratch memory of a batch.
_THREAD_COUNT = min(os.cpu_count() or 1, 4)


def compute_bounding_box(mask: Mask, margin: int, min_size: int = 0) -> Box:
    """Return the box around `mask` and a `margin`, of at least `min_size` if the image allows."""
    xp = get_array_namespace(mask)

    def compute_range(axis: int) -> slice:
        is_occupied, extent = xp.any(mask, axis=1 - axis), mask.shape[axis]
        start = xp.maximum(is_occupied.argmax() - margin, 0)
        stop = xp.minimum(extent - is_occupied[::-1].argmax() + margin, extent)
        length = xp.minimum(xp.maximum(stop - start, min_size), extent)
        start = xp.clip((start + stop - length) // 2, 0, extent - length)
        return slice(start, start + length)

    return compute_range(0), compute_range(1)


@dataclass(frozen=True)
class _Tiling:
    """The positions and blending weights of tiles, for both the streamed and the traced path."""

    network: TileNetwork
    size: int
    overlap: int
    scale: int = 1
    is_batched: bool = True
    is_padded: bool = True

    def count_tiles(self, extent: Any) -> Any:
        last_start = get_array_namespace(extent).maximum(extent - self.size, 0)
        return 1 - -last_start // max(self.size - self.overlap, 1)

    def compute_start(self, index: Any, extent: Any) -> Any:
        xp = get_array_namespace(index, extent)
        last_start = xp.maximum(extent - self.size, 0)
        return last_start * index // xp.maximum(self.count_tiles(extent) - 1, 1)

    def compute_weights(self, height: int, width: int, xp: Any = np) -> Float[np.ndarray, "_ _ 1"]:
        """Return the blending weights for the top-left `height` by `width` pixels of a tile."""
        indices = np.arange(self.size * self.scale, dtype=np.float32)
        distance = np.minimum(indices, indices[::-1]) + 0.5
        ramp = np.sin(np.pi / 2 * np.minimum(distance / max(self.overlap * self.scale, 1), 1)) ** 2
        return xp.outer(ramp[: height * self.scale], ramp[: width * self.scale])[..., None]

    def run_network(self, *batches: Any) -> Any:
        """Return the network's output. An image smaller than a tile is padded by reflection."""
        _, height, width, _ = batches[0].shape
        padding = ((0, 0), (0, self.size - height), (0, self.size - width), (0, 0))
        if self.is_padded:
            batches = tuple(get_array_namespace(x).pad(x, padding, "symmetric") for x in batches)
        if self.is_batched:
            outputs = self.network(*batches)
        else:
            outputs = jax.device_get(self.network(*(x[0] for x in batches)))[None]
        return outputs[:, : height * self.scale, : width * self.scale]


def apply_in_tiles(
    network: TileNetwork,
    arrays: tuple[np.ndarray, ...],
    tile_size: int,
    region: Mask | None = None,
    overlap: int | None = None,
    scale: int = 1,
    is_batched: bool = True,
    is_padded: bool = True,
) -> ChunkStream:
    """Return the output of `network` for a whole image. Tiles are blended, so no seam shows.

    Args:
        network: Takes a batch of tiles from each of `arrays`, and returns one batch.
        arrays: Images of one height and width, each with a channel axis.
        tile_size: The height and width of a tile.
        region: The pixels whose output is needed, at least one. Tiles outside it are skipped.
        overlap: The minimum overlap of adjacent tiles; by default, half of a tile.
        scale: The ratio of the network's output size to its input size.
        is_batched: If false, `network` takes and returns single tiles.
        is_padded: If false, an axis shorter than `tile_size` reaches `network` unpadded.
    """
    overlap = _get_default_overlap(tile_size) if overlap is None else overlap
    tiling = _Tiling(network, tile_size, overlap, scale, is_batched, is_padded)
    height, width, _ = arrays[0].shape
    if is_traced(arrays[0]):
        output = _blend_traced(tiling, arrays, region, np.s_[0:height, 0:width])
        return ChunkStream.from_arrays(output)
    return ChunkStream(height * scale, _blend_streamed(tiling, arrays, region))


def inpaint_in_tiles(
    network: TileNetwork, image: Float[np.ndarray, "h w c"], hole: Mask, tile_size: int
) -> Float[np.ndarray, "h w c"]:
    """Overwrite `hole` in `image` with the output of `network` on tiles of `tile_size` around it.

    `network` takes a batch of tiles and their visibility masks.
    """
    box = compute_bounding_box(hole, margin=tile_size // 4, min_size=tile_size)
    if is_traced(image):
        # A traced box cannot be sliced out, since its size is not static.
        tiling = _Tiling(network, tile_size, _get_default_overlap(tile_size))
        output = _blend_traced(tiling, (image, ~hole[..., None]), hole, box)
        return write_masked(image, output, hole)
    stream = apply_in_tiles(network, (image[box], ~hole[box][..., None]), tile_size, hole[box])
    return write_masked(image, stream.concatenate(), hole, box)


def _get_default_overlap(tile_size: int) -> int:
    return tile_size - tile_size // 2


def _divide_by_weights(sums: Any, weights: Any) -> Any:
    return sums / get_array_namespace(weights).where(weights > 0, weights, 1)


def _compute_tile_outputs(
    tiling: _Tiling, arrays: tuple[np.ndarray, ...], region: Mask | None
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the top, left and output of each tile that intersects `region`, in row-major order."""
    size = tiling.size
    starts = (
        tiling.compute_start(np.arange(tiling.count_tiles(extent)), extent).tolist()
        for extent in arrays[0].shape[:2]
    )
    corners = [
        (top, left)
        for top, left in itertools.product(*starts)
        if region is None or region[top : top + size, left : left + size].any()
    ]
    # Full batches and then single tiles: two shapes to compile, and no computation on padding.
    max_batch_size = _MAX_BATCH_SIZE if tiling.is_batched else 1
    batch_size = min(max_batch_size, max(_MAX_BATCH_PIXELS // size**2, 1))
    batched_count = len(corners) - len(corners) % batch_size
    batches = [corners[i : i + batch_size] for i in range(0, batched_count, batch_size)]
    batches += [[corner] for corner in corners[batched_count:]]

    def run_batch(batch: list[tuple[int, int]]) -> np.ndarray:
        boxes = [np.s_[top : top + size, left : left + size] for top, left in batch]
        return tiling.run_network(*(np.stack([array[box] for box in boxes]) for array in arrays))

    outputs: Iterator[np.ndarray]
    if len(batches) > 1 and is_cpu_backend():
        outputs = map_in_threads(run_batch, batches, _THREAD_COUNT)
    else:
        outputs = map(run_batch, batches)
    for (top, left), output in zip(corners, itertools.chain.from_iterable(outputs), strict=True):
        yield top * tiling.scale, left * tiling.scale, output


def _blend_streamed(
    tiling: _Tiling, arrays: tuple[np.ndarray, ...], region: Mask | None
) -> Iterator[tuple[slice, np.ndarray]]:
    """Accumulate in a buffer of one tile's height, and yield the rows that no later tile covers."""
    height, width = (n * tiling.scale for n in arrays[0].shape[:2])
    tile_weights = tiling.compute_weights(*arrays[0].shape[:2])
    tile_height, tile_width, _ = tile_weights.shape
    tiles = _compute_tile_outputs(tiling, arrays, region)
    first = next(tiles)
    sums, weights = (np.zeros((tile_height, width, c), np.float32) for c in (first[2].shape[-1], 1))
    buffer_top = 0
    for top, left, output in itertools.chain([first], tiles, [(height, 0, None)]):
        while row_count := min(top - buffer_top, tile_height):
            for rows in split_rows(row_count, width):
                output_rows = slice(buffer_top + rows.start, buffer_top + rows.stop)
                yield output_rows, _divide_by_weights(sums[rows], weights[rows])
            for buffer in (sums, weights):
                buffer[:-row_count], buffer[-row_count:] = buffer[row_count:], 0
            buffer_top += row_count
        if output is not None:
            sums[:, left : left + tile_width] += tile_weights * output
            weights[:, left : left + tile_width] += tile_weights


def _blend_traced(tiling: _Tiling, arrays: tuple[Any, ...], region: Mask | None, box: Box) -> Any:
    """Blend the tiles of `box` in one traced loop, whose code is independent of their number."""
    height, width, _ = arrays[0].shape
    shape, scale = (min(height, tiling.size), min(width, tiling.size)), tiling.scale
    # As a NumPy constant, this could be larger than the network's parameters.
    tile_weights = tiling.compute_weights(*shape, jnp)
    row_count, column_count = (tiling.count_tiles(span.stop - span.start) for span in box)

    def slice_tile(array: Any, corner: list[Array]) -> Array:
        return jax.lax.dynamic_slice(array, (*corner, 0), (*shape, array.shape[-1]))

    def compute_weighted_tile(corner: list[Any]) -> Array:
        (output,) = tiling.run_network(*(slice_tile(x, corner)[None] for x in arrays))
        return tile_weights * jnp.dstack([output, jnp.ones_like(output[..., :1])])

    tile = jax.eval_shape(compute_weighted_tile, [0, 0])

    def accumulate_tile(index: Array, totals: Array) -> Array:
        axes = zip(jnp.divmod(index, column_count), box, strict=True)
        corner = [span.start + tiling.compute_start(n, span.stop - span.start) for n, span in axes]
        is_needed = region is None or slice_tile(region[..., None], corner).any()
        update = run_if(is_needed, lambda: compute_weighted_tile(corner), jnp.zeros_like(tile))
        start = (corner[0] * scale, corner[1] * scale, 0)
        update += jax.lax.dynamic_slice(totals, start, tile.shape)
        return jax.lax.dynamic_update_slice(totals, update, start)

    totals = jnp.zeros((height * scale, width * scale, tile.shape[-1]), tile.dtype)
    totals = jax.lax.fori_loop(0, row_count * column_count, accumulate_tile, totals)
    return _divide_by_weights(totals[..., :-1], totals[..., -1:])
