"""Upsampling `values` by any ratio, along the edges of a `guide` of the same view."""

import numpy as np

from imagine_jax.bilateral.joint import Widths
from imagine_jax.errors import InputError
from imagine_jax.image.conversion import (
    append_alpha,
    compute_luma,
    convert_channels,
    format_image_size,
    get_array_namespace,
    split_alpha,
    validate_image,
)
from imagine_jax.image.resampling import Image, fill_from_pyramid, resample_image
from imagine_jax.inference.predictor import Arrays, RunNetwork
from imagine_jax.inference.streaming import ChunkStream, stream_rows
from imagine_jax.inference.upsampling.joint_filter import upsample_with_filter
from imagine_jax.inference.upsampling.masked_values import KnownMask, parse_values
from imagine_jax.storage.saved_model import SavedModel

# Below this fraction of the model's factor, downsampling would discard most of its output.
_MIN_FACTOR_FRACTION = 0.4
# The relative difference allowed between the aspect ratios of values and guide, beyond rounding.
_ASPECT_RATIO_TOLERANCE = 0.02


def upsample_example(
    model: SavedModel, run_network: RunNetwork | None, inputs: Arrays
) -> ChunkStream:
    """Upsample `inputs["values"]` to the size of `inputs["guide"]`, keeping their channels.

    `run_network` is the network of `model`, or None if it is untrained.
    """
    values, model_channels = inputs["values"], model.metadata.get("channels")
    xp = get_array_namespace(values)
    coarse, known, alpha = parse_values(values, model.config["zero_is_unknown"])
    guide, guide_alpha = split_alpha(validate_image(inputs["guide"]))
    guide = guide * (guide_alpha > 0) if guide_alpha.size else guide
    _check_sizes(coarse, guide)
    if model_channels == 3 and coarse.shape[-1] == 1:
        known, coarse = parse_values(values, False).known, convert_channels(coarse, 3)
    if model_channels == 1 and coarse.shape[-1] == 3:
        raise InputError("these values are colours, but this model learned depth; give one channel")
    if xp is np and not known.any():
        raise InputError("no value is known; 0, NaN and transparency all mean unknown")
    lower, upper = _compute_output_bounds(coarse, known)
    guide = convert_channels(guide, 3) if coarse.shape[-1] == 1 else compute_luma(guide)
    channel_count = split_alpha(xp.atleast_3d(values))[0].shape[-1]

    def restore_channels(rows: slice, chunk: Image) -> Arrays:
        chunk = convert_channels(chunk.clip(lower, upper), channel_count)
        if alpha.size:
            chunk = append_alpha(chunk, resample_image(alpha, len(guide), guide.shape[1], rows))
        return {"values": chunk if values.ndim == 3 else chunk[..., 0]}

    coarse = fill_from_pyramid(coarse, known)
    return _upsample_values(model, run_network, coarse, known, guide).map(restore_channels)


def _upsample_values(
    model: SavedModel, run_network: RunNetwork | None, values: Image, known: KnownMask, guide: Image
) -> ChunkStream:
    """Upsample by the network's factor, and then downsample, or filter up, to the guide's size."""
    size, ratio, factor = guide.shape[:2], _compute_ratio(values, guide), model.config["factor"]
    if run_network and ratio >= _MIN_FACTOR_FRACTION * factor:
        # This imports Flax, which is slow and which the untrained filter does not need.
        from imagine_jax.inference.upsampling.network_tiles import upsample_in_tiles

        network_size = len(values) * factor, values.shape[1] * factor
        if network_size == size:
            return upsample_in_tiles(run_network, values, known, guide)
        network_guide = resample_image(guide, *network_size)
        values = upsample_in_tiles(run_network, values, known, network_guide).concatenate()
        if ratio <= factor:
            return stream_rows(lambda rows: resample_image(values, size[0], size[1], rows), guide)
        known = np.ones((*network_size, 1), bool)
    config = model.config["depth" if values.shape[-1] == 1 else "colour"]
    sigmas = Widths(config["sigma_cells"], config["sigma_levels"] / 255)
    return upsample_with_filter(values, known, guide, sigmas)


def _compute_output_bounds(values: Image, known: KnownMask) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds that stop overshoot from making depth unknown or colours leave 0..1."""
    xp = get_array_namespace(values)
    lowest, highest = xp.where(known, values, np.inf).min(), xp.where(known, values, -np.inf).max()
    if values.shape[-1] == 1:
        bounds = xp.where(lowest > 0, lowest, -np.inf), np.inf
    else:
        is_unit_range = (lowest >= 0) & (highest <= 1)
        bounds = xp.where(is_unit_range, np.array([0, 1]), np.array([-np.inf, np.inf]))
    return xp.asarray(bounds[0], np.float32), xp.asarray(bounds[1], np.float32)


def _compute_ratio(values: Image, guide: Image) -> float:
    """Return the ratio of the sizes, allowing for the size of `values` having been rounded down."""
    sizes = zip(guide.shape[:2], values.shape[:2], strict=True)
    return max(fine / (coarse + 0.999) for fine, coarse in sizes)


def _check_sizes(values: Image, guide: Image) -> None:
    coarse, fine = np.array(values.shape[:2]), np.array(guide.shape[:2])
    values_size, guide_size = format_image_size(values), format_image_size(guide)
    if (coarse > fine).any():
        raise InputError(
            f"the values are {values_size} but the guide is only {guide_size}; give the larger"
            " image as the guide"
        )
    if max((coarse - 1) / fine) > min((coarse + 1) / fine) * (1 + _ASPECT_RATIO_TOLERANCE):
        raise InputError(
            f"the values are {values_size} and the guide is {guide_size}, which is another shape,"
            " after any EXIF rotation; rotate or crop them to the same view"
        )
