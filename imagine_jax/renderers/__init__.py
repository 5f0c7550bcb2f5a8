"""Differentiable renderers, and samplers of their parameters.

Every function takes one example, and works under `jit`, `grad` and `vmap`. One that takes `layers`
is a `Task.render` for values in 0..1. The others take arrays, and are parts of one.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from imagine_jax.renderers.blur import convolve, sample_motion_kernel
from imagine_jax.renderers.tomography import radon, sample_cartesian_mask, sample_kspace

__all__ = [
    "composite",
    "convolve",
    "downsample",
    "identity",
    "lambertian",
    "linear_to_srgb",
    "occlude",
    "radon",
    "sample_cartesian_mask",
    "sample_kspace",
    "sample_motion_kernel",
    "srgb_to_linear",
]

Layers = Mapping[str, Float[Array, "h w _"]]


def identity(layers: Layers) -> Float[Array, "h w c"]:
    """Return the `image` entry of `layers` unchanged. In-painting applies `occlude` to it."""
    return layers["image"]


def lambertian(layers: Layers) -> Float[Array, "h w c"]:
    """Render a matte surface: multiply `albedo` by `shading` in `layers`, in linear light."""
    return layers["albedo"] * layers["shading"]


def composite(layers: Layers) -> Float[Array, "h w c"]:
    """Composite `foreground` over `background` with opacity `alpha`, all entries of `layers`."""
    alpha = layers["alpha"]
    return alpha * layers["foreground"] + (1 - alpha) * layers["background"]


def downsample(layers: Layers, factor: int = 4) -> Float[Array, "h/factor w/factor c"]:
    """Downsample the `image` entry of `layers` by `factor`.

    The kernel is the antialiased bicubic one that super-resolution benchmarks use.
    """
    height, width, channels = layers["image"].shape
    return jax.image.resize(layers["image"], (height // factor, width // factor, channels), "cubic")


def srgb_to_linear(encoded: Float[Array, "..."]) -> Float[Array, "..."]:
    """Convert sRGB-`encoded` values, as stored in most image files, to linear light."""
    power_segment = ((jnp.maximum(encoded, 0.04045) + 0.055) / 1.055) ** 2.4
    return jnp.where(encoded <= 0.04045, encoded / 12.92, power_segment)


def linear_to_srgb(light: Float[Array, "..."]) -> Float[Array, "..."]:
    """Convert linear `light` to sRGB-encoded values, inverting `srgb_to_linear`."""
    # The lower bound keeps the gradient of the unselected branch finite at 0.
    power_segment = 1.055 * jnp.maximum(light, 0.0031308) ** (1 / 2.4) - 0.055
    return jnp.where(light <= 0.0031308, 12.92 * light, power_segment)


def occlude(image: Float[Array, "h w c"], visible: Bool[Array, "h w 1"]) -> Float[Array, "h w c"]:
    """Set `image` to 0 where `visible` is false, even where it is NaN."""
    return jnp.where(visible, image, 0.0)
