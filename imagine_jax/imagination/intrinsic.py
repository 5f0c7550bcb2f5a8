"""Intrinsic image decomposition as a `Task`. Images and layers hold logarithms of linear light."""

import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from imagine_jax import metrics
from imagine_jax.imagination.task import Layer, Observation, Task
from imagine_jax.renderers import Layers
from imagine_jax.retrieval import colour_distance, luminance_distance

# Linear light is encoded as LOG_WHITE + log(light) / LOG_RANGE. The range 0..1 then has headroom
# above white, and extends below the darkest 8-bit sRGB value. The code 0 means "unknown".
LOG_WHITE = 0.85
LOG_RANGE = 10.0
LOG_BLACK = 0.01


def encode_log_light(light: Float[Array, "..."]) -> Float[Array, "..."]:
    """Encode linear `light` logarithmically. Black becomes `LOG_BLACK`, with a finite gradient."""
    min_light = jnp.exp(LOG_RANGE * (LOG_BLACK - LOG_WHITE))
    return LOG_WHITE + jnp.log(jnp.maximum(light, min_light)) / LOG_RANGE


def decode_log_light(encoded: Float[Array, "..."]) -> Float[Array, "..."]:
    """Convert `encoded` values back to linear light. Unknown values become black."""
    return jnp.where(encoded > 0, jnp.exp(LOG_RANGE * (encoded - LOG_WHITE)), 0)


def render(layers: Layers) -> Float[Array, "h w 3"]:
    """Multiply `albedo` by `shading` in `layers`, as a sum of logarithms."""
    return jnp.maximum(layers["albedo"] + layers["shading"] - LOG_WHITE, LOG_BLACK)


def _average_channels(image: Float[Array, "h w c"]) -> Float[Array, "h w 1"]:
    return image.mean(axis=-1, keepdims=True)


def _compute_features(observation: Observation) -> Float[Array, "h w 5"]:
    """Return mean-centred log brightness and log chromaticity, both invariant to exposure."""
    image, visible = observation
    brightness = _average_channels(image)
    chromaticity = LOG_RANGE * (image - brightness)
    brightness = LOG_RANGE * (brightness - metrics.compute_masked_mean(brightness, visible))
    features = [brightness, jnp.tanh(brightness), 2 * chromaticity]
    return visible * jnp.concatenate(features, axis=-1)


def _guess_layers(observation: Observation) -> Layers:
    """Split the log brightness equally between albedo and shading."""
    shading = (_average_channels(observation.image) + LOG_WHITE) / 2
    return {"albedo": observation.image - shading + LOG_WHITE, "shading": shading}


def _constrain_to_input(layers: Layers, observation: Observation) -> Layers:
    """Average the shadings that the two layers imply, and solve for the albedo."""
    image, visible = observation
    shading = (layers["shading"] + _average_channels(image - layers["albedo"]) + LOG_WHITE) / 2
    albedo = image - shading + LOG_WHITE
    return {"albedo": albedo * visible, "shading": shading * visible}


def _mask_layers(layers: Layers, observation: Observation) -> Layers:
    return {name: layer * observation.visible for name, layer in layers.items()}


def _split_into_blocks(plane: Float[Array, "h w 1"], size: int) -> Float[Array, "n _"]:
    plane = jnp.pad(plane[..., 0], [(0, -extent % size) for extent in plane.shape[:2]])
    return rearrange(plane, "(h i) (w j) -> (h w) (i j)", i=size, j=size)


def _compute_scale_invariant_loss(predicted: Layers, truth: Layers) -> Float[Array, ""]:
    """Return the layers' relative errors after the optimal gain, globally and in 8x8 blocks.

    Each error is approximated to first order in the log domain, which keeps it bounded. The loss
    averages the logarithms of the errors, so that ambiguous examples do not dominate a batch.
    """
    known = truth["shading"] > 0
    terms = []
    for name, layer in truth.items():
        error = LOG_RANGE * _average_channels(predicted[name] - layer)
        weight = known * _average_channels(decode_log_light(layer)) ** 2
        weight /= weight.sum() + 1e-12
        for size in (max(error.shape), 8):
            errors, weights = _split_into_blocks(error, size), _split_into_blocks(weight, size)
            mean = (weights * errors).sum(-1, keepdims=True)
            mean /= weights.sum(-1, keepdims=True) + 1e-9
            terms.append(jnp.log1p(jnp.sum(weights * (errors - mean) ** 2) / 0.01))
    # Only this term keeps the absolute scale of the two layers within the encoded range.
    scale_error = metrics.mse(LOG_RANGE * predicted["shading"], LOG_RANGE * truth["shading"], known)
    return jnp.mean(jnp.stack(terms)) + 0.05 * scale_error


def build_intrinsic_task(plain: bool = False) -> Task:
    """Return the task of decomposing an image into colour albedo and grey shading.

    Args:
        plain: If true, the network predicts both layers directly, as in the paper. If false, it
            corrects an equal split, the product of the layers always equals the input, the features
            are invariant to exposure, and the main loss terms are invariant to gain.
    """
    layers = (Layer("albedo", 3, colour_distance), Layer("shading", 1, luminance_distance))
    if plain:
        return Task(layers, render, constrain=_mask_layers, exact=False)
    return Task(
        layers,
        render,
        guess=_guess_layers,
        constrain=_constrain_to_input,
        features=_compute_features,
        loss=_compute_scale_invariant_loss,
    )
