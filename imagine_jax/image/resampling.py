"""Resampling of NumPy arrays and tracers with one kernel, so that an export matches `load`."""

import math
from typing import Any

import numpy as np
from einops import reduce
from jaxtyping import Bool, Float, Int

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.runtime.xla import is_traced

Image = Float[np.ndarray, "h w c"]
# The fraction of each pixel that is known.
Coverage = Float[np.ndarray, "h w 1"]

# The number of values gathered at a time, chosen to fit in a core's cache.
_BLOCK_VALUE_COUNT = 1 << 17


def _compute_taps(
    input_size: int, output_size: int, output_indices: Int[Any, " n"]
) -> tuple[Int[Any, "n taps"], Float[Any, "n taps"]]:
    """Return the input indices and weights of an antialiased triangle filter along one axis."""
    xp = get_array_namespace(output_indices)
    # Distances are integers, so that NumPy and XLA agree on which weights are 0.
    divisor = math.gcd(input_size, output_size)
    input_spacing, output_spacing = 2 * output_size // divisor, 2 * input_size // divisor
    radius = max(input_spacing, output_spacing)
    centres = output_indices[:, None] * output_spacing + (output_spacing - input_spacing) // 2
    indices = (centres - radius) // input_spacing + 1 + xp.arange(-(-2 * radius // input_spacing))
    clipped_indices = xp.clip(indices, 0, input_size - 1)
    weights = xp.maximum(radius - xp.abs(indices * input_spacing - centres), 0)
    weights = (weights * (indices == clipped_indices)).astype(np.float32)
    return clipped_indices, weights / weights.sum(axis=1, keepdims=True)


def build_resampling_matrix(input_size: int, output_size: int) -> Float[np.ndarray, "output input"]:
    """Return the dense matrix that resamples an axis from `input_size` to `output_size`.

    It has the kernel of `resample_image`, and suits small images.
    """
    indices, weights = _compute_taps(input_size, output_size, np.arange(output_size))
    matrix = np.zeros((output_size, input_size), np.float32)
    np.add.at(matrix, (np.arange(output_size)[:, None], indices), weights)
    return matrix


def _resample_rows(
    image: Image, input_size: int, output_size: int, output_rows: range, first_input_row: int = 0
) -> Image:
    """Resample axis 0 and return `output_rows`. `image` starts at `first_input_row`."""
    if input_size == output_size:
        return image[output_rows.start - first_input_row : output_rows.stop - first_input_row]
    output_indices = get_array_namespace(image).arange(output_rows.start, output_rows.stop)
    indices, weights = _compute_taps(input_size, output_size, output_indices)
    indices -= first_input_row
    if is_traced(image):
        return (image[indices] * weights[..., None, None]).sum(axis=1)
    flat_image = image.reshape(len(image), -1)
    result = np.empty((len(output_rows), flat_image.shape[1]), np.float32)
    block_size = max(_BLOCK_VALUE_COUNT // (indices.shape[1] * flat_image.shape[1]), 1)
    for start in range(0, len(output_rows), block_size):
        block = slice(start, start + block_size)
        # After a matrix product, BLAS's threads would busy-wait and delay XLA's.
        np.einsum("nt,ntw->nw", weights[block], flat_image[indices[block]], out=result[block])
    return result.reshape(len(output_rows), *image.shape[1:])


def resample_image(
    image: Image, height: int, width: int, rows: slice = np.s_[:], columns: slice = np.s_[:]
) -> Float[np.ndarray, "rows columns c"]:
    """Resize `image` to `height` by `width`, computing only `rows` and `columns` of the result.

    The kernel is an antialiased triangle, so no weight is negative.
    """
    input_height, output_rows = len(image), range(height)[rows]

    def resample_columns(chunk: Image) -> Image:
        result = _resample_rows(chunk.swapaxes(0, 1), chunk.shape[1], width, range(width)[columns])
        return result.swapaxes(0, 1)

    # The horizontal pass needs a transposed copy, so it runs where there are fewer rows.
    if height <= input_height:
        return resample_columns(_resample_rows(image, input_height, height, output_rows))
    input_rows, _ = _compute_taps(input_height, height, np.array([output_rows[0], output_rows[-1]]))
    first_row, last_row = int(input_rows.min()), int(input_rows.max())
    chunk = resample_columns(image[first_row : last_row + 1])
    return _resample_rows(chunk, input_height, height, output_rows, first_row)


def resample_masked(
    image: Image,
    known: Bool[np.ndarray, "h w 1"] | Coverage,
    height: int,
    width: int,
    rows: slice = np.s_[:],
) -> tuple[Image, Coverage]:
    """Resize `image` to `height` by `width`, using only its `known` pixels.

    Returns:
        The requested `rows` of the result, and the known fraction of each of their pixels.
    """
    coverage = resample_image(known.astype(np.float32), height, width, rows)
    weighted_sum = resample_image(image * known, height, width, rows)
    return weighted_sum / get_array_namespace(image).maximum(coverage, 1e-6), coverage


def average_pool(image: Float[Any, "H W c"], factor: int) -> Float[Any, "h w c"]:
    """Return the mean of each `factor` by `factor` block of `image`."""
    row_means = reduce(image, "(h i) w c -> h w c", "mean", i=factor)
    return reduce(row_means, "h (w j) c -> h w c", "mean", j=factor)


def get_neighbour_views(image: Float[Any, "h w c"], radius: int = 1) -> list[Any]:
    """Return `image` shifted by each offset up to `radius` on both axes, with edge padding."""
    (height, width, _), window_size = image.shape, 2 * radius + 1
    padding = (radius, radius), (radius, radius), (0, 0)
    padded = get_array_namespace(image).pad(image, padding, "edge")
    return [padded[y : y + height, x : x + width] for y, x in np.ndindex(window_size, window_size)]


def threshold_coverage(coverage: Coverage) -> Bool[np.ndarray, "h w 1"]:
    """Return where `coverage` is at least 0.5, or where it is largest if it is always lower."""
    # A straight edge has a coverage of exactly 0.5, where rounding must not decide the result.
    return coverage >= 0.9999 * get_array_namespace(coverage).minimum(0.5, coverage.max())


def fill_from_pyramid(values: Image, known: Bool[np.ndarray, "h w 1"]) -> Image:
    """Fill each pixel of `values` that is not `known` from the finest pyramid level covering it."""
    xp, (height, width, _) = get_array_namespace(values, known), values.shape
    if height == width == 1 or (xp is np and known.all()):
        return values
    coarse, coverage = resample_masked(values, known, -(-height // 2), -(-width // 2))
    coarse = fill_from_pyramid(coarse, coverage > 1e-4)
    return xp.where(known, values, resample_image(coarse, height, width))
