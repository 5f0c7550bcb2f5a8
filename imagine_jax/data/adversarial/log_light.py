"""Reading and augmenting albedo and shading. Records hold log light, and 0 where it is unknown."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from imagine_jax.data.adversarial import procedural
from imagine_jax.data.adversarial.readers import IntegerImage, LayerReader
from imagine_jax.data.augmentation import Augmentation, augment_image
from imagine_jax.image.conversion import (
    convert_channels,
    dequantise_image,
    quantise_image,
    split_alpha,
)
from imagine_jax.imagination.intrinsic import LOG_RANGE, LOG_WHITE, encode_log_light
from imagine_jax.inference.adversarial.linear_light import (
    downsample_light,
    encode_light,
    find_valid_pixels,
)
from imagine_jax.io.codecs import decode_srgb

# Crops at different scales differ even where they cover the same pixels.
_COVERAGE = 8
# The maximum number of patterns that a procedural albedo overlays on its base colour.
_PATTERN_COUNT = 4


def create_log_light_reader(size: int, channels: int, is_linear: bool) -> LayerReader:
    """Return a reader of log light, for records of `size` and `channels`.

    Files are decoded from sRGB unless `is_linear`. Black and transparent pixels are unknown.
    """

    def preprocess_image(pixels: IntegerImage) -> np.ndarray:
        image = dequantise_image(pixels) if is_linear else decode_srgb(dequantise_image(pixels))
        colours, _ = split_alpha(image)
        intensity, is_known = downsample_light(
            convert_channels(colours, channels), find_valid_pixels(image)
        )
        return np.dstack([intensity, is_known]).astype(np.float32)

    def encode_crop(crop: np.ndarray) -> IntegerImage:
        intensity, known_fraction = crop[..., :-1], crop[..., -1:]
        encoded = encode_light(intensity / np.maximum(known_fraction, 0.5), known_fraction > 0.5)
        return quantise_image(np.array(encoded), np.uint16)

    return LayerReader(
        f"light {channels} {is_linear}",
        size,
        preprocess_image,
        encode_crop,
        find_focus=lambda array: array[..., -1] > 0,
        coverage=_COVERAGE,
    )


def _warp_record(
    key: PRNGKeyArray, record: Array, corner: Array, size: int, limits: Augmentation
) -> tuple[Array, Array]:
    """Return the natural logarithm of a warped crop of `record`, and the mask where it is known."""
    planes = jnp.concatenate([record, record[..., :1] > 0], axis=-1)
    planes = augment_image(key, planes, corner, size, limits._replace(tint=0.0), interpolate=True)
    values, coverage = planes[..., :-1], planes[..., -1:]
    # XLA may repeat the warp for each use, and round a position on the mask's boundary differently.
    # Without the bound, a value from inside divided by a coverage from outside would overflow.
    log_light = LOG_RANGE * jnp.minimum(values / jnp.maximum(coverage, 1e-3) - LOG_WHITE, 0)
    return log_light, coverage > 0.5


def _sample_colours(key: PRNGKeyArray, count: int) -> Float[Array, "count 3"]:
    """Sample `count` reflectances. Absorption adds up, so a saturated colour is seldom bright."""
    uniforms = jax.random.uniform(key, (count, 5))
    darkness, saturation, absorption = uniforms[:, :1], uniforms[:, 1:2], uniforms[:, 2:]
    absorption -= 0.5 * absorption.min(axis=1, keepdims=True)
    return jnp.exp(-0.1 - 1.8 * darkness**3 - 3 * saturation**1.5 * absorption)


def augment_albedo(
    key: PRNGKeyArray,
    record: Float[Array, "H W 3"],
    corner: Int[Array, " 2"],
    size: int,
    limits: Augmentation,
    procedural_probability: float,
) -> Float[Array, "size size 3"]:
    """Return the crop of `size` at `corner` of `record`, warped and recoloured within `limits`.

    Random colour patterns fill its unknown pixels, and with `procedural_probability` all of them.
    """
    warp_key, colour_key, pattern_key, noise_key, key = jax.random.split(key, 5)
    uniforms = jax.random.uniform(key, (9 + _PATTERN_COUNT,))
    order, tint, contrast, selector, noise, pattern_selectors = jnp.split(uniforms, [3, 6, 7, 8, 9])
    log_albedo, is_known = _warp_record(warp_key, record, corner, size, limits)
    if limits.tint:
        log_albedo = log_albedo @ jax.nn.one_hot(jnp.argsort(order), 3)
        exponent = jnp.exp(limits.tint * (2 * contrast - 1))
        log_albedo = log_albedo * exponent - 2 * limits.tint * tint**2
    base_colour, *colours = _sample_colours(colour_key, 1 + _PATTERN_COUNT)
    generated = jnp.broadcast_to(base_colour, log_albedo.shape)
    if procedural_probability:
        patterns = procedural.sample_patterns(pattern_key, size, _PATTERN_COUNT)
        for pattern, colour, uniform in zip(patterns, colours, pattern_selectors, strict=True):
            generated += (uniform < 0.6) * pattern * (colour - generated)
        generated *= jnp.exp(
            0.15 * noise**4 * jax.random.uniform(noise_key, log_albedo.shape, minval=-1)
        )
    uses_record = is_known & (selector >= procedural_probability)
    return encode_log_light(jnp.where(uses_record, jnp.exp(log_albedo), generated))


def augment_shading(
    key: PRNGKeyArray,
    record: Float[Array, "H W 1"],
    corner: Int[Array, " 2"],
    size: int,
    limits: Augmentation,
    procedural_probability: float,
) -> Float[Array, "size size 1"]:
    """Return the crop of `size` at `corner` of `record`, with a warp and contrast within `limits`.

    With `procedural_probability`, the shading of a random surface replaces its known pixels.
    """
    warp_key, surface_key, key = jax.random.split(key, 3)
    contrast, selector = jax.random.uniform(key, (2,))
    log_shading, is_known = _warp_record(warp_key, record, corner, size, limits)
    shading = jnp.exp(log_shading * jnp.exp(limits.tint * (2 * contrast - 1)))
    if procedural_probability:
        is_procedural = selector < procedural_probability
        shading = jnp.where(is_procedural, procedural.sample_shading(surface_key, size), shading)
    return is_known * encode_log_light(shading)
