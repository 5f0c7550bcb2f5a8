"""Images in linear light: valid pixels, log encoding, and shading at any resolution."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imagine_jax.bilateral.joint import Cells, Widths, joint_upsample
from imagine_jax.image.conversion import get_array_namespace, split_alpha
from imagine_jax.image.resampling import (
    Image,
    get_neighbour_views,
    resample_masked,
    threshold_coverage,
)
from imagine_jax.imagination import intrinsic
from imagine_jax.inference.adversarial.generator import Tiles, Visible
from imagine_jax.inference.adversarial.pyramid import ValidMask, apply_across_scales
from imagine_jax.inference.predictor import RunNetwork

# The maximum height and width at which shading is estimated, and at which memories are read.
WORKING_SIZE_PX = 768
_PEAK_PERCENTILE = 99.9
_SIGMAS = Widths(sigma_cells=0.5, sigma_guide=0.3)
# Where the log brightness has less variance than this, its detail is split evenly between layers.
_RIDGE = 0.01
_MIN_BRIGHTNESS = 1e-4


def find_valid_pixels(image: Image) -> ValidMask:
    """Return the mask of the pixels of `image` that are neither black nor transparent."""
    colours, alpha = split_alpha(image)
    is_lit = reduce(operator.or_, (colours[..., c, None] > 0 for c in range(colours.shape[-1])))
    return is_lit & (alpha > 0) if alpha.size else is_lit


def downsample_light(
    light: Image, valid: ValidMask, max_size: int = WORKING_SIZE_PX
) -> tuple[Image, ValidMask]:
    """Return `light` and `valid` within a height and width of `max_size`. Invalid light is 0."""
    if (ratio := max_size / max(light.shape[:2])) < 1:
        height, width = (max(round(n * ratio), 1) for n in light.shape[:2])
        light, coverage = resample_masked(light, valid, height, width)
        valid = threshold_coverage(coverage)
    return light * valid, valid


@jax.jit
def encode_light(light: Float[Array, "*b h w c"], valid: Array) -> Float[Array, "*b h w c"]:
    """Return `light` in the task's log encoding, with each image's `valid` maximum scaled to 1."""
    light *= valid
    peak = jnp.max(light, axis=(-3, -2, -1), keepdims=True)
    return valid * intrinsic.encode_log_light(light / jnp.where(peak > 0, peak, 1))


def _compute_log_albedo(light: np.ndarray, log_shading: np.ndarray) -> np.ndarray:
    xp = get_array_namespace(light)
    brightest = reduce(xp.maximum, xp.split(light, 3, axis=-1))
    return xp.log(xp.maximum(brightest, 1e-30)) - log_shading


def predict_log_shading(
    run_network: RunNetwork, tile_size: int, light: Image, valid: ValidMask
) -> Image:
    """Return the log shading of the `valid` pixels of `light`, over an image pyramid.

    `run_network` is a generator of the intrinsic task, for tiles of `tile_size`.
    """
    xp = get_array_namespace(light)

    def predict_tiles(tiles: Tiles, visible: Visible) -> np.ndarray:
        encoded = jax.device_get(encode_light(tiles, visible))
        shading = intrinsic.LOG_RANGE * run_network((encoded, visible))["shading"]
        # Each tile has its own exposure, so tiles are aligned by their mean log albedo.
        total = (_compute_log_albedo(tiles, shading) * visible).sum((1, 2), keepdims=True)
        return shading + total / xp.maximum(visible.sum((1, 2), np.float32, keepdims=True), 1)

    def compute_peak(values: Image) -> np.ndarray:
        return xp.nanpercentile(xp.where(valid, values, np.nan), _PEAK_PERCENTILE)

    log_shading = apply_across_scales(predict_tiles, light, valid, tile_size)
    # Every gain fits the image equally, so use the one that keeps most of both layers below 1.
    offset = compute_peak(_compute_log_albedo(light, log_shading)) - compute_peak(log_shading)
    return log_shading + offset.astype(np.float32) / 2


@jax.jit
def divide_by_shading(colours: Array, log_shading: Array, valid: Array) -> dict[str, Array]:
    """Return layers in 0..1 whose product is `colours`, using `log_shading` where `valid`."""
    colours = colours.clip(0, 1)
    brightest = colours.max(axis=-1, keepdims=True)
    shading = jnp.where(valid, jnp.clip(jnp.exp(log_shading), brightest, 1), brightest > 0)
    return {
        "albedo": jnp.minimum(colours / jnp.where(shading > 0, shading, 1), 1),
        "shading": shading,
    }


def _compute_log_brightness(light: Image) -> Image:
    planes = [light[..., c, None] for c in range(light.shape[-1])]
    xp = get_array_namespace(light)
    return xp.log(xp.maximum(sum(planes) / len(planes), 0) + _MIN_BRIGHTNESS)


def build_shading_upsampler(
    log_shading: Image, light: Image, valid: ValidMask, image: Image
) -> Callable[[slice], Image]:
    """Return a function from a range of the rows of `image` to their log shading.

    `log_shading`, the linear `light` and its `valid` mask are at the working resolution. The model
    is locally linear: where the coarse shading follows the coarse brightness, the fine shading
    follows the fine brightness. Shadow edges then stay in the shading, and others in the albedo.
    """
    xp, brightness = get_array_namespace(light), _compute_log_brightness(light)
    valid_count = sum(get_neighbour_views(valid.astype(np.float32))) + 1e-6

    def compute_local_mean(plane: Image) -> Any:
        return sum(get_neighbour_views(plane * valid)) / valid_count

    mean = compute_local_mean(brightness)
    product_mean = compute_local_mean(brightness * log_shading)
    covariance = product_mean - mean * compute_local_mean(log_shading)
    variance = compute_local_mean(brightness**2) - mean**2
    slope = ((covariance + _RIDGE / 2) / (variance + _RIDGE)).clip(0, 1)
    cells = Cells(xp.dstack([slope, log_shading - slope * brightness]), valid, brightness)

    def upsample_rows(rows: slice) -> Image:
        guide = _compute_log_brightness(image[rows])
        coefficients = joint_upsample(cells, guide, _SIGMAS, len(image), rows.start)
        return coefficients[..., :1] * guide + coefficients[..., 1:]

    return upsample_rows
