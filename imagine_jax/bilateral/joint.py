"""Kopf's joint bilateral upsampling by any ratio, computed as a direct sum on the grid.

Each output pixel depends only on the 4x4 low-resolution cells around it, so the direct sum is far
faster than a lattice. NumPy arrays of any size are processed in tiles, which compile for only a few
shapes. A traced image is processed whole.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imagine_jax.runtime.xla import gather_clipped, is_traced, prevent_fusion, sum_unrolled

_RADIUS_CELLS = 2
_TILE_SIZE_PX = 256
# With this confidence, an unknown cell matters only where the whole window is unknown.
_MIN_CONFIDENCE = 1e-6


class Cells(NamedTuple):
    """The low-resolution input of `joint_upsample`.

    Attributes:
        values: The values to upsample, which must be finite.
        trust: The confidence in each cell's value, from 0 (unknown) to 1.
        guide: The mean of the guide image over each cell.
    """

    values: Float[Any, "h w c"]
    trust: Float[Any, "h w 1"]
    guide: Float[Any, "h w g"]


class Widths(NamedTuple):
    """The standard deviations of the weights of `joint_upsample`.

    Attributes:
        sigma_cells: The deviation of the spatial weight, in cells.
        sigma_guide: The deviation of the range weight, in the guide's units.
    """

    sigma_cells: float
    sigma_guide: float


def _compute_spatial_taps(
    coordinates: Float[Array, " n"], sigma: float
) -> tuple[Array, Float[Array, "taps n"]]:
    """Return the cell indices around `coordinates`, and Gaussian weights offset to end at zero."""
    origins = jnp.floor(coordinates)
    indices = origins + np.arange(1 - _RADIUS_CELLS, 1 + _RADIUS_CELLS, dtype=np.float32)[:, None]
    squared_distances = (indices - coordinates) ** 2
    # Relative to the nearest cell, the weights cannot all underflow, however small `sigma` is.
    exponents, cutoff_exponent = (
        -(x - squared_distances.min(axis=0)) / (2 * sigma**2)
        for x in (squared_distances, _RADIUS_CELLS**2)
    )
    weights = jnp.expm1(exponents) - jnp.expm1(cutoff_exponent)
    return indices.astype(jnp.int32), prevent_fusion(weights / weights.max(axis=0))


@jax.jit
def _upsample_tile(
    cells: Cells, guide: Float[Array, "H W g"], ys: Array, xs: Array, sigmas: Widths
) -> Float[Array, "H W c"]:
    """Upsample `cells` to the pixels of `guide`, whose coordinates in cells are `ys` and `xs`."""
    y_indices, y_weights = _compute_spatial_taps(ys, sigmas.sigma_cells)
    x_indices, x_weights = _compute_spatial_taps(xs, sigmas.sigma_cells)
    guide_scale, guide_channels = 0.5**0.5 / sigmas.sigma_guide, guide.shape[-1]
    planes = jnp.dstack([cells.trust + _MIN_CONFIDENCE, cells.values, guide_scale * cells.guide])
    # With channels first and the columns already gathered, the main loop reads contiguous rows.
    planes = prevent_fusion(gather_clipped(jnp.moveaxis(planes, -1, 0), (..., x_indices)))
    pixel_guide = prevent_fusion(guide_scale * jnp.moveaxis(guide, -1, 0))
    weights, values = [], []
    for y, x in np.ndindex(2 * _RADIUS_CELLS, 2 * _RADIUS_CELLS):
        confidence, value, cell_guide = (
            gather_clipped(field[:, :, x], (slice(None), y_indices[y]))
            for field in (planes[:1], planes[1:-guide_channels], planes[-guide_channels:])
        )
        # Unlike a Gaussian, this heavy-tailed weight still ranks cells when none matches the pixel.
        falloff = 1 + sum_unrolled(difference**2 for difference in pixel_guide - cell_guide)
        weights.append(confidence * y_weights[y, :, None] * x_weights[x] / falloff**2)
        values.append(value)
    weighted_sum = sum_unrolled(w * value for w, value in zip(weights, values, strict=True))
    return jnp.moveaxis(prevent_fusion(weighted_sum / sum_unrolled(weights)), 0, -1)


def _compute_cell_coordinates(
    cell_count: int, pixel_count: int, pixels: range
) -> Float[np.ndarray, " n"]:
    """Return the centres of `pixels` along one axis, in units of cells."""
    return (np.asarray(pixels) + 0.5) * cell_count / pixel_count - 0.5


def joint_upsample(
    cells: Cells,
    guide: Float[Any, "rows W g"],
    widths: Widths,
    height: int | None = None,
    top: int = 0,
) -> Float[Any, "rows W c"]:
    """Average the cells around each pixel, weighted by distance and by similarity in the guide.

    Args:
        cells: The input. It covers the whole guide, at the same or a lower resolution.
        guide: The high-resolution guide image, or a range of its rows.
        widths: The standard deviations of the weights. Both must be positive.
        height: The height of the whole guide, if `guide` is a range of rows.
        top: The index of the first row of `guide` in the whole guide.
    """
    row_count, width, _ = guide.shape
    cell_shape, pixel_shape = cells.values.shape[:2], (height or row_count, width)
    sigmas = Widths(*map(float, widths))

    def compute_coordinates(rows: range, columns: range) -> list[np.ndarray]:
        return list(map(_compute_cell_coordinates, cell_shape, pixel_shape, (rows, columns)))

    if any(map(is_traced, (guide, *cells))):
        coordinates = compute_coordinates(range(top, top + row_count), range(width))
        return _upsample_tile(cells, guide, *map(np.float32, coordinates), sigmas)

    cells_per_tile = max(
        _TILE_SIZE_PX * cell_count // pixel_count
        for cell_count, pixel_count in zip(cell_shape, pixel_shape, strict=True)
    )
    window = np.arange(1 << (cells_per_tile + 2 * _RADIUS_CELLS).bit_length())

    def dispatch_tile(row: int, column: int) -> Array:
        coordinates = compute_coordinates(
            *(range(start, start + _TILE_SIZE_PX) for start in (top + row, column))
        )
        origins = [int(np.floor(x[0])) + 1 - _RADIUS_CELLS for x in coordinates]
        ys, xs = (
            (window + origin).clip(0, size - 1)
            for origin, size in zip(origins, cell_shape, strict=True)
        )
        tile = guide[row : row + _TILE_SIZE_PX, column : column + _TILE_SIZE_PX]
        padding = [(0, _TILE_SIZE_PX - size) for size in tile.shape[:2]]
        return _upsample_tile(
            Cells(*(x[ys[:, None], xs].astype(np.float32, copy=False) for x in cells)),
            np.pad(tile, [*padding, (0, 0)]),
            *(np.float32(x - origin) for x, origin in zip(coordinates, origins, strict=True)),
            sigmas,
        )

    corners = itertools.product(range(0, row_count, _TILE_SIZE_PX), range(0, width, _TILE_SIZE_PX))
    result = np.empty((row_count, width, cells.values.shape[-1]), np.float32)
    # Dispatch is asynchronous, so every tile starts before the first result is read.
    tiles = {corner: dispatch_tile(*corner) for corner in corners}
    for (row, column), tile in tiles.items():
        target = result[row : row + _TILE_SIZE_PX, column : column + _TILE_SIZE_PX]
        target[:] = np.asarray(tile)[: len(target), : target.shape[1]]
    return result
