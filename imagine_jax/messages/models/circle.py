"""A VMP model of noisy points on a circle. Rows of NaN are ignored, so point sets can be padded."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from imagine_jax.messages.families import Gaussian, VectorGaussian, VonMises, dot_product
from imagine_jax.messages.layered import Context, Layer, Layered, MomentsByName, Variational

Points = Float[Array, "n 2"]


def _get_valid_mask(points: Points) -> Bool[Array, "n 1"]:
    return ~jnp.isnan(points[:, :1] + points[:, 1:])


def compute_centroid_consensus(model: Layered, points: Points) -> dict[str, Gaussian]:
    """Return a baseline consensus for `model` that puts the centre at the mean of `points`."""
    variance = model.priors["radius"].moments.mean ** 2 / (2 * len(points))
    return {"centre": Gaussian.of(points.mean(axis=0, where=_get_valid_mask(points)), variance)}


def _compute_centre_context(_: MomentsByName, points: Points) -> Context:
    """Compute moments and extrema of `points`, which are invariant to their order."""
    is_valid = _get_valid_mask(points)
    mean = points.mean(axis=0, where=is_valid)
    offsets = points - mean
    squared_norms = dot_product(offsets, offsets)[:, None]
    (xx, yy), xy = jnp.mean(offsets**2, 0, where=is_valid), jnp.nanmean(offsets.prod(axis=1))
    skew = jnp.mean(offsets * squared_norms, axis=0, where=is_valid)
    # The inverse covariance times the third moments gives the centre of an algebraic circle fit.
    trace = xx + yy + 1e-20
    xx, yy, xy = xx / trace + 1e-3, yy / trace + 1e-3, xy / trace
    determinant = xx * yy - xy**2
    fit_offset = (jnp.stack([yy, xx]) * skew - xy * skew[::-1]) / (2 * determinant * trace)
    midrange = (jnp.nanmin(offsets, axis=0) + jnp.nanmax(offsets, axis=0)) / 2
    splits = jnp.stack([trace, determinant, xx, xy, jnp.linalg.norm(fit_offset)])
    return Context(splits, jnp.concatenate([mean, midrange, fit_offset]))


def model(
    points: int = 10,
    sigma: float = 0.05,
    centre: tuple[float, float] = (0.0, 0.0),
    centre_deviation: float = 1.0,
    radius: float = 1.0,
    radius_deviation: float = 0.3,
) -> Layered:
    """Build the model point = centre + radius * direction + noise, with uniform directions.

    Args:
        points: The number of points in an observation.
        sigma: The standard deviation of the noise.
        centre: The prior mean of the centre.
        centre_deviation: The prior standard deviation of each coordinate of the centre.
        radius: The prior mean of the radius.
        radius_deviation: The prior standard deviation of the radius.
    """

    def log_likelihood(moments: MomentsByName, observed: Points) -> Float[Array, ""]:
        direction, centre, radius = moments["direction"], moments["centre"], moments["radius"]
        is_valid = _get_valid_mask(observed)
        residual = jnp.where(is_valid, observed, 0) - centre.mean - radius.mean * direction.mean
        variance = centre.variance.sum() + radius.variance + radius.mean**2 * direction.variance
        squares = dot_product(residual, residual)[:, None] + variance
        return -jnp.sum(squares / (2 * sigma**2) + math.log(2 * math.pi * sigma**2), where=is_valid)

    def simulate(key: PRNGKeyArray, values: Mapping[str, Array]) -> Points:
        noise = sigma * jax.random.normal(key, (points, 2))
        return values["centre"] + values["radius"] * values["direction"] + noise

    def correct_variances(moments: MomentsByName, observed: Points) -> MomentsByName:
        """Account for the correlation between centre and radius, which VMP ignores."""
        is_valid, directions = _get_valid_mask(observed), moments["direction"].mean
        jacobian = is_valid * jnp.pad(directions, ((0, 0), (0, 1)), constant_values=1)
        prior_precision = jnp.array([centre_deviation, centre_deviation, radius_deviation]) ** -2.0
        data_precision = dot_product(jacobian.T[:, None], jacobian.T) / sigma**2
        precision = data_precision + jnp.diag(prior_precision)
        _, variances = VectorGaussian(precision, jnp.zeros(3)).marginals
        return {
            "centre": moments["centre"]._replace(variance=variances[:2]),
            "radius": moments["radius"]._replace(variance=variances[2]),
        }

    geometry_priors = {
        "radius": Gaussian.of(radius, radius_deviation**2),
        "centre": Gaussian.of(jnp.array(centre, float), centre_deviation**2),
    }
    layers = (
        Layer({"direction": VonMises(jnp.zeros((points, 2)))}),
        Layer(geometry_priors, {"centre": _compute_centre_context}),
    )
    return Layered(layers, Variational(log_likelihood), simulate, correct_variances)
