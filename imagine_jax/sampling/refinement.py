"""Coarse-to-fine damped Gauss-Newton optimisation of many candidate positions at once.

Rendering and differentiation run on the device, in batches of a fixed size. The linear algebra
runs in NumPy in float64, since a Hessian can span nine orders of magnitude and the number of
active candidates keeps falling. Gradients and Hessians are in units of the prior's standard
deviations.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from imagine_jax.runtime.xla import is_cpu_backend, prevent_fusion, sum_unrolled
from imagine_jax.sampling.priors import Position, Positions, Prior, wrap_offset
from imagine_jax.sampling.scene import (
    LINEAR_STEP_SIZE,
    Observation,
    Scene,
    compute_residuals,
    downsample_observation,
)

# The approximate image sizes of the coarse pyramid levels, in pixels.
_COARSE_SIZES = (20, 50)
# The step limits: at a coarse level or the only one, and at full size after a coarse level.
_MAX_STEPS, _MAX_FINAL_STEPS = 40, 30
# Candidates within this margin of the best cost are kept. Coarse renderings are approximate, so
# at a coarse level the margin is added to twice the best cost.
_COST_MARGIN_NATS = 50.0
# Candidates within this distance along a ridge, in prior standard deviations, can be duplicates.
_RIDGE_SPACING = 0.02


class Candidates(NamedTuple):
    """Positions, with their negative log density `cost` and its Gauss-Newton derivatives."""

    position: Positions
    cost: Float[np.ndarray, " n"]
    gradient: Float[np.ndarray, "n d"]
    hessian: Float[np.ndarray, "n d d"]

    @property
    def curvature(self) -> Float[np.ndarray, "n d"]:
        """The diagonal of each Hessian."""
        return np.einsum("nii->ni", self.hessian)

    def take(self, indices: np.ndarray) -> "Candidates":
        """Return the candidates at `indices`."""
        return Candidates(*(field[indices] for field in self))

    def put(self, indices: np.ndarray, replacements: "Candidates") -> None:
        """Overwrite the candidates at `indices` with `replacements`."""
        for field, values in zip(self, replacements, strict=True):
            field[indices] = values


def map_in_batches(
    function: Callable[[Array], PyTree], positions: Positions, batch_size: int
) -> np.ndarray:
    """Apply `function` to `positions` in batches padded to `batch_size`, so it compiles once."""
    shape = math.ceil(len(positions) / batch_size), batch_size, *positions.shape[1:]
    results = [function(batch) for batch in np.resize(positions.astype(np.float32), shape)]
    return np.concatenate(results, dtype=np.float64)[: len(positions)]


def choose_batch_size(scene: Scene, element_count: int) -> int:
    """Return a batch size for `scene`, if each position needs `element_count` array elements."""
    max_elements = 2**19 if is_cpu_backend() else 2**26
    return int(np.clip(max_elements // element_count, 1, min(scene.candidates, 256)))


@partial(jax.jit, static_argnums=(0, 1))
def _compute_gram_matrices(
    scene: Scene, factor: int, observation: Observation, pairs: Float[Array, "n 2 d"]
) -> Float[Array, "n d+1 d+1"]:
    """Compute the Gram matrix of the residuals and their Jacobian, for each of `pairs`.

    The Jacobian is a finite difference from a pair's first position to each coordinate of its
    second. `jvp` is slower, and is wrong for `maximum` if XLA rounds its operand in two ways.
    """
    prior = scene.prior

    def compute_flat_residuals(position: Position) -> list[Array]:
        return [x.ravel() for x in compute_residuals(scene.image(position, factor), observation)]

    def compute_channel_gram(residuals: Float[Array, "d+1 pixels"]) -> Array:
        residuals = prevent_fusion(residuals)
        rows = prevent_fusion(residuals - (np.arange(len(residuals)) > 0)[:, None] * residuals[0])
        return jnp.matmul(rows, rows.T, precision="highest")

    def compute_gram(pair: Float[Array, "2 d"]) -> Array:
        position, shifted = pair
        stencil = jnp.where(np.eye(prior.size + 1, prior.size, -1), shifted, position)
        scales = jnp.append(1, prior.deviation / (shifted - position))
        channels = jax.vmap(compute_flat_residuals)(stencil)
        return sum_unrolled(map(compute_channel_gram, channels)) * scales * scales[:, None]

    return jax.vmap(compute_gram)(pairs)


def _compute_prior_penalty(
    prior: Prior, position: Positions
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the prior's cost, gradient and curvature in each coordinate.

    Bounds become log barriers. A posterior with its mode on a bound then gets the mean and
    variance of its exponential tail, and a flat one gets roughly those of the prior.
    """
    z_score = (position - prior.mean) / prior.deviation
    low_gap, high_gap = (np.maximum(math.sqrt(3) + sign * z_score, 1e-9) for sign in (1, -1))
    barrier = -np.log(low_gap * high_gap), 1 / high_gap - 1 / low_gap, high_gap**-2 + low_gap**-2
    normal = prior.is_normal * z_score**2 / 2, prior.is_normal * z_score, 1.0
    cost, gradient, curvature = (
        np.where(prior.is_bounded, barrier[i], normal[i]) for i in range(3)
    )
    return cost, gradient, curvature


def _linearise_cost(
    scene: Scene, factor: int, observation: Observation, position: Positions, curvature: Positions
) -> Candidates:
    """Evaluate the cost and its derivatives at `position`, on images downsampled by `factor`.

    The finite-difference step is about the posterior's width, estimated from the last `curvature`.
    A longer step would smooth over a narrow valley, and rounding errors would dominate a shorter
    one. Each step points towards the prior's mean, so it stays within the bounds.
    """
    prior = scene.prior
    step = prior.deviation * np.clip(2 * curvature**-0.5, 1e-5, 1e-2)
    step = np.maximum(step, 4 * np.spacing(np.abs(position).astype(np.float32)))
    pairs = np.stack([position, position + np.where(position > prior.mean, -step, step)], axis=1)
    element_count = math.prod(scene.shape) // (factor**2 if scene.coarse else 1)
    batch_size = choose_batch_size(scene, element_count * (prior.size + 1))
    compute_grams = partial(_compute_gram_matrices, scene, factor, observation)
    grams = map_in_batches(compute_grams, pairs, batch_size)
    is_finite = np.isfinite(grams).all(axis=(1, 2))
    grams[~is_finite] = 0
    prior_cost, prior_gradient, prior_curvature = _compute_prior_penalty(prior, position)
    return Candidates(
        position,
        np.where(is_finite, grams[:, 0, 0] / 2 + prior_cost.sum(axis=1), np.inf),
        grams[:, 0, 1:] + prior_gradient,
        grams[:, 1:, 1:] + prior_curvature[..., None] * np.eye(prior.size),
    )


def _compute_newton_step(candidates: Candidates, damping: np.ndarray | float) -> Positions:
    damped = candidates.hessian + np.multiply.outer(damping, np.eye(candidates.position.shape[1]))
    return -np.linalg.solve(damped, candidates.gradient[..., None])[..., 0]


def _minimise_cost(
    prior: Prior,
    linearise: Callable[[Positions, Positions], Candidates],
    best: Candidates,
    max_steps: int,
    relative_tolerance: float,
) -> Candidates:
    """Run Levenberg's method from `best`, which is updated in place and returned.

    A candidate stops when its predicted decrease falls below `relative_tolerance` of its cost.
    A step that raises the cost is followed by one more before it is reverted. The second returns
    to the floor of a curved valley, along which only very short steps would be accepted otherwise.
    """
    latest, max_curvature = best.take(np.arange(len(best.cost))), best.curvature.max(axis=1)
    damping, active = 1e-4 * max_curvature, np.flatnonzero(np.isfinite(best.cost))
    for _ in range(max_steps):
        if not len(active):
            break
        current, incumbent = latest.take(active), best.take(active)
        # This minimum damping stops a slight slope from moving all candidates to a ridge's end.
        full_step = _compute_newton_step(incumbent, 10 + 1e-6 * max_curvature[active])
        predicted_decrease = -0.5 * np.sum(incumbent.gradient * full_step, axis=1)
        step = prior.deviation * _compute_newton_step(current, damping[active])
        step_limits = [0.9 * (bound - current.position) for bound in (prior.low, prior.high)]
        step = np.where(prior.is_bounded, np.clip(step, *step_limits), step)
        position = prior.wrap(current.position + step).astype(np.float32).astype(np.float64)
        trial = linearise(position, incumbent.curvature)
        is_better = trial.cost < incumbent.cost
        is_reverted = ~is_better & ((current.cost > incumbent.cost) | np.isinf(trial.cost))
        best.put(active[is_better], trial.take(is_better))
        latest.put(active, trial)
        latest.put(active[is_reverted], incumbent.take(is_reverted))
        damping[active] *= np.select([is_better, is_reverted], [0.25, 16], 1)
        # At a non-differentiable point, the predicted decrease may never become small.
        can_move = damping[active] < max_curvature[active]
        tolerance = 0.25 + relative_tolerance * np.abs(incumbent.cost)
        active = active[can_move & (predicted_decrease > tolerance)]
    return best


def compute_mahalanobis_squared(
    prior: Prior, centre: Float[np.ndarray, " d"], precision: np.ndarray, points: Positions
) -> Float[np.ndarray, " n"]:
    """Compute the squared distances of `points` from `centre`, with `precision` in prior units."""
    offsets = wrap_offset(points - centre, prior.period) / prior.deviation
    return np.einsum("nd,nd->n", offsets @ precision, offsets)


def select_distinct(
    prior: Prior, positions: Positions, costs: np.ndarray, precisions: np.ndarray, radius: float
) -> Int[np.ndarray, " kept"]:
    """Return the indices of `positions` that survive non-maximum suppression, by ascending `costs`.

    A selected position suppresses those within `radius` in the metric of its entry of `precisions`.
    """
    selected, remaining = [], np.argsort(costs)
    while len(remaining):
        index, remaining = remaining[0], remaining[1:]
        selected.append(index)
        squared_distances = compute_mahalanobis_squared(
            prior, positions[index], precisions[index], positions[remaining]
        )
        remaining = remaining[squared_distances > radius**2]
    return np.array(selected, int)


def refine_candidates(scene: Scene, observation: Observation, starts: Positions) -> Candidates:
    """Optimise the posterior of `scene`, given `observation`, from each of `starts`.

    The result holds the distinct local optima, except those that are far worse than the best.
    """
    prior, (height, width, _) = scene.prior, scene.shape
    factors = (min(round((height * width) ** 0.5 / size), height, width) for size in _COARSE_SIZES)
    schedule = [(factor, _MAX_STEPS) for factor in factors if factor > 1]
    schedule.append((1, _MAX_FINAL_STEPS if schedule else _MAX_STEPS))
    position, curvature = starts.astype(np.float64), np.full(starts.shape, LINEAR_STEP_SIZE**-2)
    for factor, max_steps in schedule:
        is_coarse = factor > 1
        downsampled = downsample_observation(observation, factor)
        linearise = partial(_linearise_cost, scene, factor, downsampled)
        initial = linearise(position, curvature)
        optima = _minimise_cost(
            prior, linearise, initial, max_steps, relative_tolerance=1e-3 * is_coarse
        )
        min_cost = optima.cost.min()
        max_cost = min_cost + abs(min_cost) * is_coarse + _COST_MARGIN_NATS
        optima = optima.take(optima.cost <= max_cost)
        precisions = optima.hessian + np.eye(prior.size) / _RIDGE_SPACING**2
        optima = optima.take(
            select_distinct(prior, optima.position, optima.cost, precisions, radius=1.5)
        )
        position, curvature = optima.position, optima.curvature
    return optima
