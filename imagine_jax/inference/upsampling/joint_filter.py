"""Joint bilateral upsampling without learned parameters."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Float

from imagine_jax.bilateral.joint import Cells, Widths, joint_upsample
from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.resampling import Image, average_pool, get_neighbour_views, resample_image
from imagine_jax.inference.streaming import ChunkStream, stream_rows
from imagine_jax.inference.upsampling.masked_values import KnownMask

# The mean of a cell is estimated from at most this many samples along each axis.
_MAX_SAMPLES_PER_CELL = 4
# Squared differences of the guide below this value are treated as noise.
_RIDGE = 4e-5


def _fit_slope(values: Image, known: KnownMask, guide: Image) -> Float[np.ndarray, " c"]:
    """Regress the differences of `values` between adjacent `known` cells on those of `guide`."""
    xp = get_array_namespace(values, guide)

    def combine_adjacent(operation: Callable[[Any, Any], Any], cells: Any) -> Any:
        pairs = operation(cells[1:], cells[:-1]), operation(cells[:, 1:], cells[:, :-1])
        return xp.vstack([x.reshape(-1, cells.shape[-1]) for x in pairs])

    is_pair_known = combine_adjacent(xp.logical_and, known)
    value_deltas = combine_adjacent(xp.subtract, values)
    guide_deltas = is_pair_known * combine_adjacent(xp.subtract, guide)
    ridge = _RIDGE * (is_pair_known.sum(dtype="f4") + 1)
    return (value_deltas * guide_deltas).sum(axis=0) / ((guide_deltas**2).sum() + ridge)


def upsample_with_filter(
    values: Image, known: KnownMask, guide: Image, sigmas: Widths
) -> ChunkStream:
    """Upsample the `known` `values` to the size of `guide` with a joint filter of `sigmas`.

    One step of back-projection brings the mean of each cell closer to its value.
    """
    xp, (height, width, channel_count) = get_array_namespace(values, guide), values.shape
    sample_count = min(round(len(guide) / height), _MAX_SAMPLES_PER_CELL)
    small_guide = resample_image(guide, sample_count * height, sample_count * width)
    guide_means = average_pool(small_guide, sample_count)
    # Colours correlate with their luma, so only the residual of a linear fit to it is filtered.
    slope = _fit_slope(values, known, guide_means) if channel_count > 1 else None
    values = values if slope is None else values - slope * guide_means
    cells = Cells(values, known, guide_means)
    residual = values - average_pool(joint_upsample(cells, small_guide, sigmas), sample_count)
    # A cell outside the range of its neighbours would cause ringing at edges.
    bounds = (reduce(select, get_neighbour_views(values)) for select in (xp.minimum, xp.maximum))
    cells = cells._replace(values=(values + known * residual).clip(*bounds))

    def upsample_rows(rows: slice) -> Image:
        upsampled = joint_upsample(cells, guide[rows], sigmas, len(guide), rows.start)
        return upsampled if slope is None else upsampled + slope * guide[rows]

    return stream_rows(upsample_rows, guide)
