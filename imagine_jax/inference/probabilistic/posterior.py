"""Sampling the posterior of a scene's parameters, given a user's image."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import check_simulated_size, count_colour_channels, split_alpha
from imagine_jax.sampling import Sampler, Scene, observe
from imagine_jax.sampling.posterior import render_samples
from imagine_jax.sampling.scenes import body
from imagine_jax.sampling.scenes.shapes import ShapeSpace
from imagine_jax.sampling.summary import SamplingResult, compute_quantities


class SceneInference(NamedTuple):
    """A sampler, with what it needs to process images.

    Attributes:
        sampler: Maps a key and an observation to a posterior.
        hidden: The pixels that are never observed.
        space: The shape space of the body scene, or None.
    """

    sampler: Sampler
    hidden: Bool[np.ndarray, "h w"]
    space: ShapeSpace | None

    @property
    def scene(self) -> Scene:
        """The renderer and its prior."""
        return self.sampler.scene

    def infer(self, image: np.ndarray, key: PRNGKeyArray) -> SamplingResult:
        """Sample with `key`, given `image` in the renderer's units.

        NaN and transparent pixels are unobserved.
        """
        image = np.where(self.hidden[..., None], np.nan, _validate_image(image, self.scene.shape))
        observation = observe(self.scene, image)
        posterior = self.sampler(key, observation)
        samples, surface = posterior.draws.position, {}
        if self.space:
            vertices, deviation = body.compute_surface_statistics(
                self.space, np.concatenate(samples)
            )
            surface = {"vertices": vertices, "vertex_deviation": deviation.astype(np.float32)}
        observed = np.where(np.asarray(observation.weight)[..., None] > 0, image, np.nan)
        rendering = render_samples(self.scene, samples).mean(axis=0)
        named_draws = compute_quantities(self.scene, samples)
        return SamplingResult(observed, posterior, named_draws, rendering, surface)


def _validate_image(image: np.ndarray, shape: tuple[int, ...]) -> Float[np.ndarray, "h w c"]:
    """Return `image` with the scene's `shape`, and with NaN where it is not opaque."""
    if image.ndim not in (1, 2, 3) or image.dtype.kind != "f":
        raise InputError(
            f"the image is {image.dtype} {image.shape}; pass floats in the renderer's units, as"
            " (height, width, channels)"
        )
    image, channel_count = np.atleast_3d(image), shape[2]
    check_simulated_size(image, shape)
    if channel_count == count_colour_channels(channel_count) and image.shape[2] <= 4:
        colours, alpha = split_alpha(image)
        if channel_count == 1 and not np.any(np.ptp(colours, axis=-1) > 0):
            colours = colours[..., :1]
        image = np.where((alpha < 1).any(axis=-1, keepdims=True), np.nan, colours)
    if image.shape[2] != channel_count:
        raise InputError(
            f"the image has {image.shape[2]} distinct channels, but the scene renders"
            f" {channel_count}; save it with as many"
        )
    return image.astype(np.float32)
