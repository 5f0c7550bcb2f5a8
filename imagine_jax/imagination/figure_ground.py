"""Figure-ground separation as a `Task`. The foreground is RGBA with premultiplied colours."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from imagine_jax.image.interpolation import interpolate_holes
from imagine_jax.imagination.task import Layer, Observation, Task
from imagine_jax.renderers import Layers
from imagine_jax.retrieval import Distance, colour_distance

# The network's alpha output in 0..1 maps to logits from -8 to 8.
_LOGIT_RANGE = 16.0
# A sigmoid never reaches 0, so an alpha below this is treated as fully transparent.
_TRANSPARENT_ALPHA = 0.02
# Above this alpha, the background is treated as fully occluded and is in-painted.
OCCLUDING_ALPHA = 0.1
# In `refine_matte`, the variances of alpha and of the foreground, relative to the background's.
_ALPHA_VARIANCE = 300.0
_FOREGROUND_VARIANCE = 20.0


def render(layers: Layers) -> Float[Array, "h w 3"]:
    """Composite the premultiplied `foreground` over the `background` of `layers`."""
    foreground = layers["foreground"]
    return foreground[..., :3] + (1 - foreground[..., 3:]) * layers["background"]


def _mask_input(layers: Layers, observation: Observation) -> Layers:
    """Replace the foreground colours with the input multiplied by alpha."""
    alpha = layers["foreground"][..., 3:]
    return {**layers, "foreground": jnp.concatenate([alpha * observation.image, alpha], axis=-1)}


def _decode_alpha(layers: Layers) -> Float[Array, "h w 1"]:
    return jax.nn.sigmoid(_LOGIT_RANGE * (layers["foreground"][..., 3:] - 0.5))


def compute_occlusion(alpha: Float[Array, "... 1"]) -> Float[Array, "... 1"]:
    """Map `alpha` to 0 where the input equals the background, and 1 where that is occluded."""
    return jnp.clip((alpha - _TRANSPARENT_ALPHA) / (OCCLUDING_ALPHA - _TRANSPARENT_ALPHA), 0, 1)


def _build_refiner_inputs(
    layers: Layers, observation: Observation
) -> tuple[Float[Array, "h w 8"], Layers]:
    """Return the features and the initial background for in-painting behind the object.

    The features include the background that is visible through the object's translucent boundary.
    """
    alpha, image = _decode_alpha(layers), observation.image
    filled = interpolate_holes(image, alpha < OCCLUDING_ALPHA)
    features = [2 * filled - 1, compute_occlusion(alpha), alpha, 4 * (1 - alpha) * (image - filled)]
    return jnp.concatenate(features, axis=-1), {"background": filled}


def _constrain_to_input(layers: Layers, observation: Observation) -> Layers:
    """Copy the unoccluded background from the input, and solve for the foreground colours."""
    alpha, image = _decode_alpha(layers), observation.image
    occlusion = compute_occlusion(jax.lax.stop_gradient(alpha))
    background = image + occlusion * (layers["background"] - image)
    colours = jnp.clip(image - (1 - alpha) * background, 0, alpha)
    return {"foreground": jnp.concatenate([colours, alpha], axis=-1), "background": background}


def _compute_loss(predicted: Layers, truth: Layers) -> Float[Array, ""]:
    """Sum alpha's cross-entropy and soft IoU loss, and the occluded background's log error."""
    alpha, target = predicted["foreground"][..., 3:], truth["foreground"][..., 3:]
    cross_entropy = -jnp.mean(target * jnp.log(alpha) + (1 - target) * jnp.log1p(-alpha))
    iou_loss = jnp.sum(jnp.abs(alpha - target)) / (jnp.sum(jnp.maximum(alpha, target)) + 1)
    squared_errors = (predicted["background"] - truth["background"]) ** 2
    background_error = jnp.mean(squared_errors * (target + 0.1)) / (jnp.mean(target) + 0.01)
    return 3 * cross_entropy + 0.5 * iou_loss + 0.25 * jnp.log1p(background_error / 3e-4)


def build_figure_ground_task(
    plain: bool = False, background_distance: Distance = colour_distance
) -> Task:
    """Return the task of separating an object, retrieved by category, from a complete background.

    Args:
        plain: If true, follow the paper: the foreground is the masked input, and the background is
            unconstrained. If false, a second network in-paints behind the first network's mask.
        background_distance: The distance for retrieving backgrounds.
    """
    layers = (Layer("foreground", 4, distance=None), Layer("background", 3, background_distance))
    if plain:
        return Task(layers, render, constrain=_mask_input, exact=False)
    return Task(
        layers,
        render,
        constrain=_constrain_to_input,
        exact=False,
        loss=_compute_loss,
        refine=_build_refiner_inputs,
    )


def _compute_composite_variance(alpha: Array) -> Array:
    return _FOREGROUND_VARIANCE * alpha**2 + (1 - alpha) ** 2


def refine_matte(
    image: Float[Array, "... 3"], initial_estimate: Layers, trusts_background: bool = True
) -> Layers:
    """Adjust the layers per pixel so that `renderers.composite` reproduces `image`.

    Alpha is updated first, in proportion to its uncertainty, so that a pixel with the background's
    colour becomes transparent instead of tinting the foreground. The colours absorb the remaining
    residual.

    Args:
        image: The observed composite.
        initial_estimate: `alpha`, `foreground` and `background`, without premultiplication.
        trusts_background: Where no foreground colour in 0..1 reproduces a pixel, whether to raise
            alpha rather than change the background. That amplifies noise in a saturated channel.
    """
    alpha, foreground = initial_estimate["alpha"], initial_estimate["foreground"]
    background = image + compute_occlusion(alpha) * (initial_estimate["background"] - image)
    contrast = foreground - background
    uncertainty = _ALPHA_VARIANCE * alpha * (1 - alpha) / _compute_composite_variance(alpha)
    projection = jnp.sum((image - background - alpha * contrast) * contrast, axis=-1, keepdims=True)
    contrast_energy = jnp.sum(contrast**2, axis=-1, keepdims=True)
    alpha += uncertainty * projection / (1 + uncertainty * contrast_energy)
    alpha = jnp.clip((alpha - _TRANSPARENT_ALPHA) / (1 - 2 * _TRANSPARENT_ALPHA), 0, 1)
    residual = image - background - alpha * contrast
    background += (1 - alpha) * residual / _compute_composite_variance(alpha)
    background = jnp.clip(background, 0, 1)
    if trusts_background:
        headroom = jnp.maximum(jnp.where(image < background, background, 1 - background), 1e-6)
        min_alpha = jnp.max(jnp.abs(image - background) / headroom, axis=-1, keepdims=True)
        alpha = jnp.where(alpha > 0, jnp.clip(min_alpha, alpha, 1), 0)
    else:
        transmission = jnp.maximum(1 - alpha, 1e-6)
        feasible = jnp.clip(background, (image - alpha) / transmission, image / transmission)
        background = jnp.where(alpha < 1, feasible, background)
    background = jnp.where(alpha > 0, background, image)
    foreground = jnp.where(
        alpha > 0, (image - (1 - alpha) * background) / jnp.maximum(alpha, 1e-6), foreground
    )
    return {"alpha": alpha, "foreground": jnp.clip(foreground, 0, 1), "background": background}
