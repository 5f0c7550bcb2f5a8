"""The first guess of the layers, from the renderer alone: a solver with a sparsity prior.

It starts from the Wiener estimate. Each iteration shrinks the DCT coefficients of small blocks,
which removes noise and aliasing, and then restores consistency with the measurement. The threshold
falls from one iteration to the next. Nothing in it is learned.

Trained models continue from its result, so its constants are part of the model format.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from imagine_jax.imagination.consistency import (
    Estimate,
    Problem,
    Spectrum,
    build_renderer,
    compute_smoothness_precision,
    enforce_consistency,
    filter_channels,
)
from imagine_jax.imagination.shrinkage import shrink_blocks
from imagine_jax.imagination.task import Measurement, Observation, Task

_WIENER_ITERATIONS = 4
# The first and the last threshold, and the precision of a shrunk estimate times the threshold's
# square. Thresholds are in units of the error that the Wiener estimate is expected to have.
_FIRST_THRESHOLD, _LAST_THRESHOLD, _PRECISION = 3.0, 1.3, 3.5
# Momentum and a decaying sum of past corrections, as in ADMM, both save iterations.
_MOMENTUM, _CORRECTION_DECAY = 0.8, 0.5


def _solve_wiener(task: Task, problem: Problem, precision: Spectrum) -> tuple[Estimate, Array]:
    """Return the Wiener estimate of `problem` for `precision`, and its expected error.

    The frequency response implies too low an error for a pixel mask or a sum of layers, so the
    same solver also runs on a random image, whose error is known.
    """
    white_noise = jax.random.normal(jax.random.key(0), problem.start.shape)
    sample = (0.5 + filter_channels(white_noise, precision**-0.5)).clip(0.01, 0.99)
    # The padding of a margin is a better start than a constant, so here it counts as visible.
    visible = jnp.array(True)
    simulated = build_renderer(task.bind(problem.parameters), visible)(sample)

    def solve(measurement: Measurement, start: Estimate) -> Estimate:
        variant = problem._replace(observation=Observation(measurement, visible))
        return enforce_consistency(task, variant, start, precision, _WIENER_ITERATIONS)

    estimate, recovered = jax.vmap(solve)(
        jnp.stack([problem.observation.image, simulated]),
        jnp.stack([problem.start, 0.5 + (sample - 0.5) / 100]),
    )
    excess = jnp.sqrt(jnp.mean((recovered - sample) ** 2)) - problem.expected_error
    return estimate, jnp.maximum(problem.expected_error, 2 * excess)


def solve_with_sparsity(
    task: Task, problem: Problem, iteration_count: int
) -> tuple[Problem, Estimate]:
    """Return `problem` of `task` with a better `expected_error`, and its first guess.

    The guess takes `iteration_count` iterations.
    """
    precision = compute_smoothness_precision(problem.start.shape[:2])
    wiener_estimate, expected_error = _solve_wiener(task, problem, precision)
    start = problem.start if task.guess else wiener_estimate
    problem = problem._replace(expected_error=expected_error)
    # The part of the error that is due to noise remains, whatever the prior recovers.
    noise_error = jnp.sqrt(jnp.mean(problem.response / (problem.response + precision) ** 2))
    thresholds = jnp.geomspace(
        _FIRST_THRESHOLD * problem.expected_error,
        _LAST_THRESHOLD * jnp.sqrt(noise_error * problem.expected_error + 1e-12),
        iteration_count,
    )

    def iterate(index: Array, state: tuple[Estimate, ...]) -> tuple[Estimate, ...]:
        consistent, previous, correction = state
        threshold, target = thresholds[index], consistent + correction
        shrunk = shrink_blocks(target, threshold, index)
        correction = _CORRECTION_DECAY * (target - shrunk)
        target = shrunk + _MOMENTUM * (index > 0) * (shrunk - previous) - correction
        consistent = enforce_consistency(task, problem, target, _PRECISION / threshold**2, 1)
        return consistent, shrunk, correction

    if not iteration_count:
        return problem, start
    _, guess, _ = jax.lax.fori_loop(0, iteration_count, iterate, (start, start, 0 * start))
    return problem, guess
