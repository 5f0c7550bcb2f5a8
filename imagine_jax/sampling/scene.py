"""A generative model of images, made of a prior and a renderer, and its posterior density."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from imagine_jax.errors import InputError
from imagine_jax.image.resampling import average_pool
from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled, with_full_precision
from imagine_jax.sampling.priors import Parameters, Position, Prior

Image = Float[Array, "h w c"]
# A renderer should be nearly linear over this fraction of the prior's standard deviation.
LINEAR_STEP_SIZE = 1e-3
_THUMBNAIL_SIZE = 16


@dataclass(frozen=True, eq=False)
class Scene:
    """A generative model: an image is `render(parameters)` plus Gaussian noise.

    Attributes:
        prior: The prior on the parameters.
        render: Maps a dict of parameters to an image with 1 to 4 channels.
        sigma: The standard deviation of the noise.
        features: Maps a noisy image to a vector, or to one for each block, such that similar
            images have nearby vectors. The default is a thumbnail.
        blocks: Groups of parameter names that are updated together, such as one for each object.
        derived: Maps parameters to further named quantities, whose intervals are also reported.
        coarse: Maps parameters and a factor to a fast approximation of the rendering after
            average pooling by that factor.
        candidates: The number of starting points of each mode search in its first round.
        is_depth: Whether images are depth maps in metres, with 0 for a missing reading.
    """

    prior: Prior
    render: Callable[[Parameters], Array]
    sigma: float
    features: Callable[[Image], Array] | None = None
    blocks: Sequence[Sequence[str]] = ()
    derived: Callable[[Parameters], Mapping[str, Array]] = lambda _: {}
    coarse: Callable[[Parameters, int], Array] | None = None
    candidates: int = 128
    is_depth: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Prior):
            raise InputError(
                f"the scene's prior is a {type(self.prior).__name__}; it must be a `Prior`, such as"
                " Prior(x=Uniform(0, 1))"
            )
        if not 0 < self.sigma < np.inf or self.candidates < 1:
            raise InputError(
                f"the scene has sigma={self.sigma} and candidates={self.candidates}; both must be"
                " finite and above zero"
            )
        self.prior.build_block_masks(self.blocks)  # Raises for invalid blocks.

    @property
    def block_masks(self) -> Bool[np.ndarray, "blocks d"]:
        """The coordinate mask of each block. Without `blocks`, one mask covers all coordinates."""
        return self.prior.build_block_masks(self.blocks)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The (height, width, channels) of a rendered image."""
        return tuple(jax.eval_shape(self.image, self.prior.mean).shape)

    # Many programs call the renderer, and `jit` caches one trace for all of them.
    @partial(jax.jit, static_argnums=(0, 2))
    def image(self, position: Position, factor: int = 1) -> Image:
        """Render `position` without noise, downsampled by `factor`."""
        parameters = self.prior.named(position)
        if factor > 1 and self.coarse:
            return jnp.atleast_3d(with_full_precision(self.coarse)(parameters, factor))
        rendered = with_full_precision(self.render)(parameters)
        return pool_image(jnp.atleast_3d(rendered).astype(jnp.float32), factor)

    @partial(jax.jit, static_argnums=0)
    def simulate(self, key: PRNGKeyArray) -> tuple[Position, Image]:
        """Sample a position from the prior with `key`, and return it with its noisy image."""
        position_key, noise_key = jax.random.split(key)
        position = self.prior.sample(position_key)
        rendered = self.image(position)
        return position, rendered + self.sigma * jax.random.normal(noise_key, self.shape)

    @partial(jax.jit, static_argnums=0)
    def compute_features(self, image: Image) -> Float[Array, "blocks features"]:
        """Compute the feature vector of `image` for each block."""
        height, width, _ = image.shape
        factor = int(np.clip((height * width) ** 0.5 / _THUMBNAIL_SIZE, 1, min(height, width)))
        extract_features = self.features or (lambda x: pool_image(x, factor).ravel())
        features = with_full_precision(extract_features)(image)
        return jnp.broadcast_to(features, (len(self.blocks) or 1, features.shape[-1]))

    @partial(jax.jit, static_argnums=0)
    def logdensity(self, position: Position, observation: "Observation") -> Float[Array, ""]:
        """Return the unnormalised log posterior density of `position`, given `observation`."""
        log_prior = self.prior.logdensity(position)
        rendered = self.image(jnp.where(log_prior > -jnp.inf, position, self.prior.mean))
        residuals = compute_residuals(rendered, observation)
        # Subtracting each square's expected value keeps the sum, and its rounding error, small.
        squares = sum_unrolled(residual**2 - (observation.weight > 0) for residual in residuals)
        # If XLA fuses this reduction with the renderer, it takes ten times as long on a CPU.
        value = log_prior - 0.5 * prevent_fusion(squares).sum()
        return jnp.where(jnp.isnan(value), -jnp.inf, value)


class Observation(NamedTuple):
    """An observed image, preprocessed for the likelihood.

    Attributes:
        planes: The image, with channels first.
        weight: The reciprocal of the noise's standard deviation, or 0 for an unobserved pixel.
        clipped: 1 where a value is saturated at white and -1 at black, or None if no value is.
    """

    planes: Float[Array, "c h w"]
    weight: Float[Array, "h w"]
    clipped: Float[Array, "c h w"] | None = None


def pool_image(image: Float[Any, "h w c"], factor: int) -> Float[Any, "h/factor w/factor c"]:
    """Average `image` over `factor` x `factor` cells, dropping incomplete cells."""
    if factor == 1:
        return image
    height, width = (size - size % factor for size in image.shape[:2])
    return average_pool(image[:height, :width], factor)


def observe(
    scene: Scene, image: Float[np.ndarray, "h w c"], hidden: Bool[np.ndarray, "h w"] | bool = False
) -> Observation:
    """Convert `image` to an `Observation` under the noise model of `scene`.

    Pixels that are `hidden` or not finite are unobserved, as is a depth of 0. An image that lies
    within [0, 1] and reaches either bound is treated as clipped there. If it holds only 8-bit
    values, the quantisation error is added to the noise.
    """
    planes = np.moveaxis(np.atleast_3d(np.asarray(image, np.float32)), -1, 0)
    is_observed = np.isfinite(planes).all(axis=0) & ~np.asarray(hidden)
    is_observed &= (planes != 0).any(axis=0) | (not scene.is_depth)
    if not (values := planes[:, is_observed]).size:
        raise InputError("no pixel of the image is valid: all are NaN, transparent or hidden")
    is_quantised = np.allclose(255 * values, np.round(255 * values), rtol=0, atol=1e-3)
    is_quantised = is_quantised and bool(np.abs(values).max() > 0.5 / 255)
    sigma = np.sqrt(scene.sigma**2 + is_quantised / (12 * 255**2))
    clipped = np.float32(is_observed) * (np.float32(planes == 1) - np.float32(planes == 0))
    is_clipped = clipped.any() and not scene.is_depth and 0 <= values.min() <= values.max() <= 1
    # A quantised value saturates half a quantisation step inside the bound.
    planes = planes - np.float32(is_clipped * is_quantised / 510) * clipped
    arrays = (
        np.where(is_observed, planes, 0),
        np.float32(is_observed / sigma),
        clipped if is_clipped else None,
    )
    return Observation(*jax.device_put(arrays))


def _compute_censored_residual(excess: Array) -> Array:
    """Return sqrt(-2 log Phi(`excess`)), for a rendering `excess` sigmas beyond a clipped value."""
    # Float32 resolves neither tail. The result is nearly linear in the lower one.
    bounded = jnp.clip(excess, -8, 5)
    return jnp.sqrt(-2 * jnp.log(jax.scipy.special.ndtr(bounded))) + jnp.maximum(-8 - excess, 0)


def compute_residuals(rendered: Image, observation: Observation) -> list[Float[Array, "h w"]]:
    """Compute the standardised residuals of `rendered` against `observation`, for each channel.

    Their squares sum to -2 times the log likelihood.
    """
    planes, weight, clipped = observation
    residuals = [(rendered[..., channel] - plane) * weight for channel, plane in enumerate(planes)]
    if clipped is None:
        return residuals
    return [
        jnp.where(sign == 0, residual, _compute_censored_residual(sign * residual))
        for residual, sign in zip(residuals, clipped, strict=True)
    ]


def downsample_observation(observation: Observation, factor: int) -> Observation:
    """Average-pool `observation` by `factor`. A cell is observed only if all its pixels are."""
    if factor == 1:
        return observation
    planes, weight = np.asarray(observation.planes), np.asarray(observation.weight)[..., None]
    is_observed = pool_image(np.float32(weight == 0), factor)[..., 0] == 0
    means = np.moveaxis(pool_image(np.moveaxis(planes, 0, -1), factor), -1, 0)
    return Observation(jnp.asarray(means), jnp.asarray(is_observed * weight.max() * factor))


def is_differentiable(scene: Scene) -> bool:
    """Return whether `scene` renders smoothly along short paths. Hard edges cause jumps."""
    prior = scene.prior

    def compute_roughness(key: PRNGKeyArray) -> Float[Array, ""]:
        """Return the energy ratio of second to first differences: 2 for jumps, NaN if constant."""
        start_key, direction_key = jax.random.split(key)
        start = prior.mean + 0.8 * (prior.sample(start_key) - prior.mean)
        step_size = 2 * LINEAR_STEP_SIZE * prior.deviation
        step = step_size * jax.random.normal(direction_key, start.shape)
        images = jax.lax.map(scene.image, start + jnp.outer(jnp.arange(24), step))
        differences = jnp.diff(images, axis=0)
        return jnp.sum(jnp.diff(differences, axis=0) ** 2) / jnp.sum(differences**2)

    @jax.jit
    def probe_paths() -> Float[Array, " paths"]:
        return jax.lax.map(compute_roughness, jax.random.split(jax.random.key(0), 16))

    return bool(np.mean(np.asarray(probe_paths()) < 1) > 0.6)
