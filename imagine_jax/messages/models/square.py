"""An EP model of a uniform square on a uniform background. Pixel centres are at integers."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from imagine_jax.messages.families import Bernoulli, Gaussian, Moments, dot_product
from imagine_jax.messages.layered import Context, Layer, Layered, MomentsByName, Propagated
from imagine_jax.runtime.xla import sum_unrolled

Image = Float[Array, "h w 3"]

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
# A pixel's probability of being inside stays this far from 0 and 1, so that its colour can still
# correct the belief in the geometry.
_MIN_PROBABILITY = 1e-5


def _compute_inside_probability(moments: MomentsByName, row: Array, column: Array) -> Array:
    """Return the probability that the square covers (`row`, `column`), by quadrature over size."""
    (x, y), deviations = moments["centre"].mean, jnp.sqrt(moments["centre"].variance)
    nodes = jnp.reshape(_QUADRATURE_NODES, (-1, *[1] * row.ndim))
    half_size = jnp.abs(moments["side"].mean + jnp.sqrt(moments["side"].variance) * nodes) / 2
    x_term, y_term = (
        jax.lax.erf((half_size - offset) / (2**0.5 * deviation))
        + jax.lax.erf((half_size + offset) / (2**0.5 * deviation))
        for offset, deviation in zip((column - x, row - y), deviations, strict=True)
    )
    weights = _QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum() / 4
    probability = sum_unrolled(
        float(weight) * term for weight, term in zip(weights, x_term * y_term, strict=True)
    )
    return _MIN_PROBABILITY + (1 - 2 * _MIN_PROBABILITY) * probability


def _compute_colour_logdensity(
    colour: Moments, pixels: Float[Array, "*n 3"], sigma: float
) -> Float[Array, "*n"]:
    return norm.logpdf(pixels, colour.mean, jnp.sqrt(colour.variance + sigma**2)).sum(axis=-1)


def _compute_colour_message(moments: MomentsByName, image: Image, sigma: float) -> Bernoulli:
    """Return each pixel's likelihood ratio of foreground to background, which is 1 for NaN."""
    log_foreground = _compute_colour_logdensity(moments["foreground"], image, sigma)
    log_background = _compute_colour_logdensity(moments["background"], image, sigma)
    return Bernoulli(jnp.nan_to_num(log_foreground - log_background))


def _box_filter(image: Float[Array, "h w _"]) -> Float[Array, "h w _"]:
    padded, (height, width, _) = jnp.pad(image, ((1, 1), (1, 1), (0, 0))), image.shape
    return (
        sum_unrolled(padded[y : y + height, x : x + width] for y in range(3) for x in range(3)) / 9
    )


def _compute_colour_context(_moments: MomentsByName, image: Image) -> Context:
    """Compute the border's mean colour, and two k-means centres of which one starts from it."""
    is_valid = ~jnp.isnan(image.sum(axis=-1, keepdims=True))
    image = jnp.where(is_valid, image, 0)

    def average_colour(mask: Array) -> Float[Array, "3"]:
        return jnp.sum(image * mask, axis=(0, 1)) / (jnp.sum(mask * is_valid) + 1e-12)

    background = border = average_colour(jnp.ones_like(is_valid).at[1:-1, 1:-1].set(False))
    offsets = _box_filter(is_valid * (image - border))
    distances = dot_product(offsets, offsets)[..., None]
    foreground = average_colour(distances >= 0.8 * distances.max())
    for _ in range(2):
        margin = dot_product(image - (foreground + background) / 2, foreground - background)
        is_foreground = _box_filter(is_valid * margin[..., None]) > 0
        foreground, background = average_colour(is_foreground), average_colour(~is_foreground)
    contrast = jnp.linalg.norm(foreground - background)
    splits = jnp.stack([contrast, is_foreground.mean(), distances.max()])
    return Context(splits, jnp.concatenate([foreground, background, border]))


def model(size: int = 16, sigma: float = 0.1) -> Layered:
    """Build the model for RGB images of `size` x `size` pixels, with noise of deviation `sigma`.

    The variable `centre` is (x, y). The per-pixel probability `inside` is derived.
    """
    grid = np.indices((size, size), np.float32)

    def log_evidence(
        moments: MomentsByName, pixel: Float[Array, "3"], index: Float[Array, "2"]
    ) -> Array:
        inside = _compute_inside_probability(moments, *index)
        return jnp.logaddexp(
            jnp.log(inside) + _compute_colour_logdensity(moments["foreground"], pixel, sigma),
            jnp.log1p(-inside) + _compute_colour_logdensity(moments["background"], pixel, sigma),
        )

    def compute_geometry_context(moments: MomentsByName, image: Image) -> Context:
        """Compute the area and the spatial moments of a soft foreground mask."""
        log_odds = _compute_colour_message(moments, image, sigma).log_odds
        smoothed = _box_filter(log_odds[..., None].clip(-4, 4))[..., 0]
        mask = jax.nn.sigmoid(3 * smoothed + log_odds.clip(-4, 4))
        area, coordinates = mask.sum() + 1e-3, jnp.asarray(grid[::-1] - (size - 1) / 2)
        centroid = jnp.sum(mask * coordinates, axis=(1, 2)) / area
        second_moments = jnp.sum(mask * (coordinates - centroid[:, None, None]) ** 2, (1, 2))
        extent = jnp.sqrt(12 * second_moments / area)
        contrast = jnp.linalg.norm(moments["foreground"].mean - moments["background"].mean)
        linear = jnp.concatenate([centroid, extent, jnp.sqrt(area)[None]])
        return Context(jnp.append(linear, jnp.stack([contrast, extent.prod() / area])), linear)

    def simulate(key: PRNGKeyArray, values: Mapping[str, Array]) -> Image:
        distance = jnp.abs(grid[::-1] - values["centre"][:, None, None]).max(axis=0)[..., None]
        is_inside = distance < jnp.abs(values["side"]) / 2
        clean = jnp.where(is_inside, values["foreground"], values["background"])
        return clean + sigma * jax.random.normal(key, clean.shape)

    def derive_inside(moments: MomentsByName, image: Image) -> MomentsByName:
        geometry_message = Bernoulli.of(_compute_inside_probability(moments, *grid))
        belief = geometry_message * _compute_colour_message(moments, image, sigma)
        return {"inside": belief.moments}

    colour_prior = Gaussian.of(jnp.full(3, 0.5), 0.25**2)
    colour_priors = {"foreground": colour_prior, "background": colour_prior}
    geometry_priors = {
        "side": Gaussian.of(3 * size / 8, (3 * size / 32) ** 2),
        "centre": Gaussian.of(jnp.full(2, (size - 1) / 2), (5 * size / 32) ** 2),
    }
    layers = (
        Layer(colour_priors, dict.fromkeys(colour_priors, _compute_colour_context)),
        Layer(geometry_priors, dict.fromkeys(geometry_priors, compute_geometry_context)),
    )
    return Layered(layers, Propagated(log_evidence, damping=0.1), simulate, derive_inside)
