"""Predicting a coarse alpha matte with its layers, and refining them against the image."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imagine_jax.bilateral import bilateral_kernel, dense_crf
from imagine_jax.image.batching import map_selected_pixels
from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.interpolation import interpolate_inverse_distance, resize_small_image
from imagine_jax.image.resampling import Image
from imagine_jax.imagination.figure_ground import refine_matte
from imagine_jax.inference.predictor import RunNetwork

# Predictions are averaged over these shifts of the image relative to the network's patch grid.
_SHIFTS = ((0, 0), (3, 5), (6, 3), (5, 2))
_MARGIN_PX = 8
# A pixel this far from the boundary has the colour of one layer.
_INTERIOR_PX = 6
# The error allowed in the composite, so that colours at low alpha need not explain rounding.
_COMPOSITE_TOLERANCE = 2e-5
# Within this of 0 or 1, `solve_matte` makes alpha exactly that, whatever the colours.
_ALPHA_TOLERANCE = 1e-4
# The most that a foreground colour may change so that the background can have texture.
_MAX_FOREGROUND_CHANGE = 0.05
# The spatial sigma is a fraction of the image's shorter axis.
_CRF_SIGMA_FRACTION, _CRF_SIGMA_COLOUR, _CRF_WEIGHT, _CRF_STEPS = 0.2, 5 / 255, 3.0, 2


def predict_coarse_layers(
    run_network: RunNetwork, image: np.ndarray, uses_flip: bool
) -> dict[str, np.ndarray]:
    """Average the layers of `image` from `run_network` over shifts, and flips if `uses_flip`."""
    xp, (height, width, _) = get_array_namespace(image), image.shape
    transforms = list(itertools.product(_SHIFTS, (1, -1) if uses_flip else (1,)))
    views = xp.stack(
        [
            xp.pad(image[:, ::step], [*((n, _MARGIN_PX - n) for n in shift), (0, 0)], "symmetric")
            for shift, step in transforms
        ]
    )
    layers = run_network((views, xp.ones((*views.shape[:-1], 1), bool)))
    outputs = xp.concatenate([layers["foreground"][..., 3:], layers["background"]], axis=-1)
    aligned = [
        output[top : top + height, left : left + width][:, ::step]
        for output, ((top, left), step) in zip(outputs, transforms, strict=True)
    ]
    alpha, background = xp.split(xp.stack(aligned).mean(axis=0), [1], axis=-1)
    foreground = jax.device_get(_extrapolate_layer(image, alpha))
    return {"alpha": alpha, "foreground": foreground, "background": background.clip(0, 1)}


def align_alpha(alpha: Image, image: Image) -> Image:
    """Return the foreground probability of a dense CRF on `image`, with `alpha` as its unary."""
    sigma_px = _CRF_SIGMA_FRACTION * min(image.shape[:2])
    kernel = bilateral_kernel(sigma_px, _CRF_SIGMA_COLOUR, _CRF_WEIGHT)
    return jax.device_get(dense_crf(alpha.clip(0, 1), image, _CRF_STEPS, kernels=[kernel]))[..., 1:]


@jax.jit
def _extrapolate_layer(image: Float[Array, "h w 3"], alpha: Float[Array, "h w 1"]) -> Array:
    """Extend the colours where `alpha` is opaque over the boundary, where `image` mixes layers."""
    weight = alpha**8
    return weight * image + (1 - weight) * interpolate_inverse_distance(image, weight)


@jax.jit
def build_matting_prior(
    image: Float[Array, "s s 3"], alpha: Float[Array, "s s 1"]
) -> dict[str, Array]:
    """Return `alpha` and a smooth `foreground` and `background` of `image`, at half its size.

    That softens the boundary into a band, in which `solve_matte` decides from the colours. Each
    layer is interpolated from the pixels that lie well inside it.
    """
    size, half_size = len(image), len(image) // 2
    image, alpha = (resize_small_image(x, half_size, half_size) for x in (image, alpha))
    blurred = resize_small_image(alpha, size // _INTERIOR_PX, size // _INTERIOR_PX)
    blurred = resize_small_image(blurred, half_size, half_size)
    interiors = jnp.stack([alpha * blurred, (1 - alpha) * (1 - blurred)])
    foreground, background = jax.vmap(_extrapolate_layer, (None, 0))(image, interiors)
    return {"alpha": alpha, "foreground": foreground, "background": background}


def solve_layers(
    image: Image, estimate: dict[str, Image], trusts_background: bool
) -> dict[str, Image]:
    """Apply `solve_matte` to `image` and `estimate`, computing it only at the object's boundary."""
    xp, alpha = get_array_namespace(image, estimate["alpha"]), estimate["alpha"]
    is_opaque = alpha > 1 - _ALPHA_TOLERANCE
    defaults = {
        "alpha": is_opaque.astype(np.float32),
        "foreground": xp.where(is_opaque, image, estimate["foreground"]).clip(0, 1),
        "background": xp.where(is_opaque, estimate["background"], image).clip(0, 1),
    }
    is_boundary = (alpha > _ALPHA_TOLERANCE) & ~is_opaque
    solve = partial(solve_matte, trusts_background=trusts_background)
    return map_selected_pixels(solve, is_boundary, defaults, image, estimate)


def insert_texture(layers: dict[str, Image], target: Image, where: np.ndarray) -> dict[str, Image]:
    """Apply `replace_background` to its arguments, computing it only at the object's boundary."""
    xp, alpha = get_array_namespace(layers["alpha"]), layers["alpha"]
    background = xp.where(where & (alpha == 1), target.clip(0, 1), layers["background"])
    is_boundary, defaults = where & (alpha > 0) & (alpha < 1), {**layers, "background": background}
    return map_selected_pixels(replace_background, is_boundary, defaults, layers, target, where)


@jax.jit(static_argnames="trusts_background")
def solve_matte(
    image: Array, estimate: dict[str, Array], trusts_background: bool
) -> dict[str, Array]:
    """Return the layers closest to `estimate` whose composite is `image`, pixel by pixel."""
    layers = refine_matte(jnp.clip(image, 0, 1), estimate, trusts_background)
    alpha, solved = layers["alpha"], layers["foreground"]
    # `refine_matte` divides by alpha. Where that is tiny, the estimate fits too and is more stable.
    margin = _COMPOSITE_TOLERANCE * (1 - alpha) / jnp.maximum(alpha, _COMPOSITE_TOLERANCE)
    foreground = jnp.clip(estimate["foreground"].clip(0, 1), solved - margin, solved + margin)
    return {**layers, "foreground": foreground}


@jax.jit
def replace_background(layers: dict[str, Array], target: Array, where: Array) -> dict[str, Array]:
    """Move the background of `layers` towards `target` at the pixels in `where`.

    Alpha and the composite do not change. The background is therefore `target` only where alpha is
    high: at a soft edge the foreground must compensate, by at most `_MAX_FOREGROUND_CHANGE`.
    """
    alpha, foreground, background = (layers[n] for n in ("alpha", "foreground", "background"))
    odds = alpha / jnp.maximum(1 - alpha, _COMPOSITE_TOLERANCE)
    max_decrease, max_increase = (
        jnp.where(alpha < 1, odds * jnp.minimum(headroom, _MAX_FOREGROUND_CHANGE), 1)
        for headroom in (1 - foreground, foreground)
    )
    change = jnp.where(where, jnp.clip(target - background, -max_decrease, max_increase), 0)
    foreground -= (1 - alpha) * change / jnp.where(alpha > 0, alpha, 1)
    background += change
    return {**layers, "foreground": foreground.clip(0, 1), "background": background.clip(0, 1)}
