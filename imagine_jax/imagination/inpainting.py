"""In-painting as a `Task`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from imagine_jax import renderers
from imagine_jax.image.interpolation import interpolate_holes
from imagine_jax.imagination.task import Layer, Observation, Task
from imagine_jax.renderers import Layers


def _compute_features(observation: Observation) -> Float[Array, "h w c"]:
    return 2 * interpolate_holes(*observation) - 1


def _guess_layers(observation: Observation) -> Layers:
    return {"image": interpolate_holes(*observation)}


def _keep_visible_pixels(layers: Layers, observation: Observation) -> Layers:
    return {"image": jnp.where(observation.visible, observation.image, layers["image"])}


def build_inpainting_task(channels: int, guess: bool = True, constrain: bool = True) -> Task:
    """Return the in-painting task, whose only layer is the complete image.

    The paper's method has neither `guess` nor `constrain`.

    Args:
        channels: The number of image channels.
        guess: If true, start from a smooth interpolation, so the network has no seam to remove.
        constrain: If true, copy the visible pixels from the input.
    """
    return Task(
        layers=(Layer("image", channels),),
        render=renderers.identity,
        guess=_guess_layers if guess else None,
        constrain=_keep_visible_pixels if constrain else None,
        features=_compute_features if guess else None,
    )
