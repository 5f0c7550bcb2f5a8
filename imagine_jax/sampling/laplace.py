"""A mixture of Laplace approximations, which represents isolated modes and curved ridges."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import logsumexp, softmax

from imagine_jax.sampling.mixtures import GaussianMixture, stack_pytrees
from imagine_jax.sampling.priors import Positions, Prior
from imagine_jax.sampling.refinement import (
    Candidates,
    choose_batch_size,
    compute_mahalanobis_squared,
    map_in_batches,
    select_distinct,
)
from imagine_jax.sampling.scene import Observation, Scene

# A slightly wide proposal loses less efficiency than a slightly narrow one.
_COVARIANCE_INFLATION = 1.2
# A Gaussian's log density drops by 2 nats at two standard deviations. Each principal axis is
# shortened until the posterior drops by at most this much there.
_MAX_LOGDENSITY_DROP = 4.5
# A mode covers the points within this Mahalanobis distance.
_COVERAGE_RADIUS = 5.0
_MIN_MODE_WEIGHT = 1e-7
# Each component count is compiled separately, so a mixture is padded to one of these.
_COMPONENT_COUNTS = (64, 512, 4096)
# The limit on component_count * d * d.
_MAX_MATRIX_ELEMENTS = 1 << 20
# Components that are reserved for the prior and for past draws.
_RESERVED_COMPONENTS = 16
# The weights of all past draws together and of the prior, relative to all modes.
_PAST_DRAWS_WEIGHT, _PRIOR_WEIGHT = 0.7, 1e-3


class Modes(NamedTuple):
    """Gaussians at local optima. Covariances are in units of the prior's standard deviations."""

    position: Positions
    logdensity: Float[np.ndarray, " n"]
    covariance: Float[np.ndarray, "n d d"]

    def take(self, indices: np.ndarray) -> "Modes":
        """Return the modes at `indices`."""
        return Modes(*(field[indices] for field in self))


def concatenate_modes(mode_sets: Sequence[Modes]) -> Modes:
    """Concatenate `mode_sets` along the first axis."""
    return Modes(*map(np.concatenate, zip(*mode_sets, strict=True)))


@partial(jax.jit, static_argnums=0)
def _compute_logdensities(
    scene: Scene, observation: Observation, positions: Array
) -> Float[Array, " n"]:
    return jax.vmap(scene.logdensity, (0, None))(positions, observation)


def approximate_modes(scene: Scene, observation: Observation, optima: Candidates) -> Modes:
    """Compute the Laplace approximation of `scene`, given `observation`, at each of `optima`.

    Each principal axis is shortened to the range in which the posterior follows it. Along a curved
    ridge the Hessian is nearly singular, but the tangent soon leaves the ridge.
    """
    prior, batch_size = scene.prior, choose_batch_size(scene, 2 * math.prod(scene.shape))
    evaluate_batch = partial(_compute_logdensities, scene, observation)

    def evaluate(positions: Positions) -> np.ndarray:
        return map_in_batches(evaluate_batch, prior.wrap(positions), batch_size)

    peaks = evaluate(optima.position)
    curvatures, axes = np.linalg.eigh(optima.hessian)
    lengths = np.maximum(curvatures, 0.5) ** -0.5
    mode, axis = np.indices(lengths.shape).reshape(2, -1)
    for _ in range(8):
        offset = 2 * lengths[mode, axis, None] * axes[mode, :, axis] * prior.deviation
        endpoints = np.concatenate([optima.position[mode] + offset, optima.position[mode] - offset])
        # Use the higher endpoint, since the other may be past a discontinuity, such as a bound.
        drop = peaks[mode] - evaluate(endpoints).reshape(2, -1).max(axis=0)
        mode, axis, drop = (x[drop > _MAX_LOGDENSITY_DROP] for x in (mode, axis, drop))
        if not len(mode):
            break
        # Along the tangent of a curved ridge, the drop grows as the distance to the fourth power.
        lengths[mode, axis] *= np.where(np.isinf(drop), 0.5, np.clip((3 / drop) ** 0.25, 0.1, 0.8))
    return Modes(optima.position, peaks, (axes * lengths[:, None] ** 2) @ axes.swapaxes(1, 2))


def _compute_squared_distances(
    prior: Prior, modes: Modes, points: Positions
) -> Float[np.ndarray, "modes points"]:
    gaussians = zip(modes.position, np.linalg.inv(modes.covariance), strict=True)
    distances = [compute_mahalanobis_squared(prior, *gaussian, points) for gaussian in gaussians]
    return np.array(distances, np.float32)


def merge_modes(prior: Prior, modes: Modes) -> tuple[Modes, Float[np.ndarray, " k"]]:
    """Deduplicate `modes`, and return them with their posterior weights, in descending order.

    A weight is the posterior density at the mode divided by the sum of all Gaussians there. For an
    isolated mode that is the Laplace estimate, and overlapping modes divide their mass.
    """
    precision = np.linalg.inv(modes.covariance)
    modes = modes.take(
        select_distinct(prior, modes.position, -modes.logdensity, precision, radius=1.0)
    )
    log_determinants = np.linalg.slogdet(modes.covariance)[1].astype(np.float32)[:, None]
    distances = _compute_squared_distances(prior, modes, modes.position)
    log_gaussian_sum = logsumexp(-0.5 * (distances + log_determinants), axis=0)
    weights = softmax(modes.logdensity - log_gaussian_sum)
    order = np.argsort(-weights)[: np.count_nonzero(weights > _MIN_MODE_WEIGHT)]
    return modes.take(order), weights[order]


def find_common_modes(
    prior: Prior, modes: Modes, searches: Sequence[Modes]
) -> Bool[np.ndarray, " k"]:
    """Return a mask of the `modes` that all `searches` cover.

    Modes that cover each other, as along a ridge, count as one connected component.
    """

    def compute_adjacency(sources: Modes) -> Bool[np.ndarray, "n k"]:
        return _compute_squared_distances(prior, sources, modes.position) < _COVERAGE_RADIUS**2

    _, labels = connected_components(csr_array(compute_adjacency(modes)), directed=False)
    covered_labels = [labels[compute_adjacency(search).any(axis=0)] for search in searches]
    return np.all([np.isin(labels, covered) for covered in covered_labels], axis=0)


def get_max_mode_count(prior: Prior) -> int:
    """Return the maximum number of modes in a mixture with the dimensions of `prior`."""
    return min(_MAX_MATRIX_ELEMENTS // prior.size**2, _COMPONENT_COUNTS[-1]) - _RESERVED_COMPONENTS


def build_mixture(
    prior: Prior,
    modes: Modes,
    weights: np.ndarray,
    block_masks: Bool[np.ndarray, "blocks d"],
    past_draws: Positions | None = None,
) -> GaussianMixture:
    """Build the mixture of `modes` and `weights`, and stack its marginals for `block_masks`.

    One low-weight component is as wide as `prior`, so that a chain can jump from any position.
    Unused components are centred on `past_draws`, with the covariance of the nearest mode. Chains
    stay longest where the mixture's density is too low, so their draws add density there.
    """
    max_mode_count = get_max_mode_count(prior)
    mode_count = min(len(weights), max_mode_count)
    padded_count = next(n for n in _COMPONENT_COUNTS if mode_count + _RESERVED_COMPONENTS <= n)
    component_count = min(padded_count, max_mode_count + _RESERVED_COMPONENTS)
    modes = modes.take(np.arange(mode_count))
    mode_sets = [modes, Modes(prior.mean[None], np.zeros(1), np.eye(prior.size)[None])]
    weights = np.append(weights[:mode_count], _PRIOR_WEIGHT)
    if past_draws is not None:
        draw_count = min(component_count - len(weights), 512)
        centres = past_draws[np.linspace(0, len(past_draws) - 1, draw_count).astype(int)]
        nearest = modes.take(_compute_squared_distances(prior, modes, centres).argmin(axis=0))
        mode_sets.append(nearest._replace(position=centres))
        weights = np.append(weights, np.full(draw_count, _PAST_DRAWS_WEIGHT / draw_count))
    # Pad with repeated components of weight 0.
    components = concatenate_modes(mode_sets).take(np.arange(component_count) % len(weights))
    weights = np.pad(weights, (0, component_count - len(weights)))

    def marginalise_block(block: np.ndarray) -> GaussianMixture:
        matrix_mask = np.outer(block, block)
        inflated = _COVARIANCE_INFLATION * components.covariance
        unscaled_factors = np.linalg.cholesky(np.where(matrix_mask, inflated, np.eye(prior.size)))
        factors = np.where(block, prior.deviation, 1)[:, None] * unscaled_factors
        fields = (
            components.position,
            weights / weights.sum(),
            matrix_mask * factors,
            matrix_mask * np.linalg.inv(factors),
            np.log(np.einsum("nii->ni", factors)).sum(axis=1),
        )
        transposed = [np.moveaxis(field.astype(np.float32), 0, -1) for field in fields]
        return GaussianMixture._make([*transposed, prior.period, block])

    return stack_pytrees(map(marginalise_block, block_masks))
