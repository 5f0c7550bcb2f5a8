"""Convergence diagnostics: mixing, missed modes, and the goodness of fit to the image."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import log_ndtr, ndtri_exp

from imagine_jax.sampling.priors import Prior, wrap_offset
from imagine_jax.sampling.scene import Observation, pool_image

Samples = Float[np.ndarray, "chains draws d"]

MAX_RHAT = 1.02
MIN_ESS = 400
MIN_AGREEMENT = 0.99
MAX_MISFIT = 5.0
_CELL_COUNT = 64
# One half of the chains can miss a cell with fewer draws than this by chance.
_MIN_DRAWS_PER_CELL = 30


class Diagnostics(NamedTuple):
    """The convergence diagnostics of one sampler run.

    Attributes:
        rhat: The largest rank-normalised split R-hat of any coordinate.
        ess: The smallest bulk effective sample size.
        agreement: The fraction of the posterior mass that both searches, and both halves of the
            chains, have reached. If every other check passes, it is also at most the fraction of
            the searches' modes, or of independent restarts, that the draws have visited.
        misfit: The z-score by which the residuals exceed the noise.
    """

    rhat: float
    ess: float
    agreement: float
    misfit: float

    @property
    def has_mixed(self) -> bool:
        """Whether `rhat` and `ess` pass, so that the chains are long enough."""
        return self.rhat <= MAX_RHAT and self.ess >= MIN_ESS

    @property
    def problems(self) -> list[str]:
        """A message for each failed check. The list is empty if the run has converged."""
        rhat, ess, agreement, misfit = self
        # Each check is a passing condition, so that NaN fails it.
        checks = {
            f"the chains disagree (R-hat {rhat:.3g}, above {MAX_RHAT})": rhat <= MAX_RHAT,
            f"the effective sample size is {ess:.0f}, below {MIN_ESS}": ess >= MIN_ESS,
            f"modes may be missing (independent runs agree on {agreement:.1%} of the posterior,"
            f" below {MIN_AGREEMENT:.0%})": agreement >= MIN_AGREEMENT,
            f"the samples do not explain the image (misfit {misfit:.3g}, above"
            f" {MAX_MISFIT:g})": misfit <= MAX_MISFIT,
        }
        return [message for message, has_passed in checks.items() if not has_passed]


def embed_angles(prior: Prior, samples: Samples) -> Samples:
    """Standardise `samples` by `prior`, and replace each angle with its cosine and sine.

    Euclidean distances are then continuous where an angle wraps around.
    """
    standardised = (samples.astype(np.float64) - prior.mean) / prior.deviation
    is_angle = prior.period > 0
    angles = standardised[..., is_angle] * math.pi / math.sqrt(3)
    return np.concatenate([standardised[..., ~is_angle], np.cos(angles), np.sin(angles)], axis=-1)


def unwrap_angles(prior: Prior, samples: Samples, reference: Samples | None = None) -> Samples:
    """Shift each angle of `prior` in `samples` to within half a period of its circular mean.

    The mean is taken over `reference`, which defaults to `samples`.
    """
    frequency = 2 * math.pi / np.where(prior.period > 0, prior.period, np.inf).astype(np.float64)
    phasors = np.exp(1j * frequency * (samples if reference is None else reference))
    mean = prior.wrap(np.angle(phasors.mean(axis=(0, 1))) * prior.period / (2 * math.pi))
    return mean + wrap_offset(samples - mean, prior.period)


def compute_rhat_and_ess(samples: Samples) -> tuple[float, float]:
    """Compute the largest R-hat and the smallest effective sample size of `samples` with ArviZ."""
    from arviz_stats.base import array_stats

    # ArviZ reports a constant chain as perfectly mixed.
    if not np.ptp(samples, axis=1).all():
        return math.inf, float(len(samples))
    with np.errstate(divide="ignore", invalid="ignore"):
        rhat = array_stats.rhat(samples, chain_axis=0, draw_axis=1)
        ess = array_stats.ess(samples, chain_axis=0, draw_axis=1)
    return float(np.nan_to_num(rhat, nan=np.inf).max()), float(np.nan_to_num(ess).min())


def compute_chain_overlap(samples: Samples) -> float:
    """Compute the fraction of `samples` in cells that both halves of the chains have visited.

    The cells are the Voronoi cells of a farthest-point subsample, so separate modes get separate
    cells. Chains in different modes with similar means and variances pass R-hat but fail this.
    """
    points = samples.reshape(-1, samples.shape[-1])
    min_distances, cell_ids = np.full(len(points), np.inf), np.zeros(len(points), int)
    centre_index = 0
    for cell_id in range(_CELL_COUNT):
        distances = np.sum((points - points[centre_index]) ** 2, axis=1)
        cell_ids[distances < min_distances] = cell_id
        min_distances = np.minimum(min_distances, distances)
        centre_index = int(min_distances.argmax())
    first_half, second_half = np.split(cell_ids, [len(samples) // 2 * samples.shape[1]])
    is_shared = np.isin(cell_ids, first_half) & np.isin(cell_ids, second_half)
    return float(np.mean(is_shared | (np.bincount(cell_ids)[cell_ids] < _MIN_DRAWS_PER_CELL)))


def compute_misfit(rendered: Float[np.ndarray, "h w c"], observation: Observation) -> float:
    """Compute the chi-square statistic of `rendered` against `observation`, as a z-score.

    The result is the larger of those for single pixels and for 8x8 cells. A small misplaced object
    barely changes the first, but does change the second.
    """
    weight = np.asarray(observation.weight)[..., None]
    residuals = (rendered - np.moveaxis(np.asarray(observation.planes), 0, -1)) * weight
    is_observed = np.broadcast_to(weight > 0, residuals.shape)
    if observation.clipped is not None:
        # Impute each clipped pixel's residual from its truncated normal distribution.
        sign = np.moveaxis(np.asarray(observation.clipped), 0, -1)
        log_uniform = -np.random.default_rng(0).exponential(size=sign.shape)
        log_quantile = log_ndtr(sign * residuals) + log_uniform
        residuals = np.where(sign == 0, residuals, sign * ndtri_exp(log_quantile))
    z_scores = [0.0]
    for cell_size in {1, min(8, *residuals.shape[:2])}:
        cell_means = pool_image(residuals * is_observed, cell_size)
        observed_fractions = pool_image(np.float32(is_observed), cell_size)
        if cell_count := np.count_nonzero(observed_fractions):
            is_valid = observed_fractions > 0
            squares = (cell_size * cell_means[is_valid]) ** 2 / observed_fractions[is_valid]
            # The Wilson-Hilferty transformation makes a chi-square variable nearly normal.
            cube_root = np.cbrt(np.mean(squares, dtype=np.float64))
            z_scores.append((cube_root - 1 + 2 / (9 * cell_count)) * math.sqrt(4.5 * cell_count))
    return float(np.nan_to_num(np.max(z_scores), nan=np.inf))
