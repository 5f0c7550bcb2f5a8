"""An unrolled solver, which alternates one network with data-consistency steps.

It follows MoDL (Aggarwal, Mani and Jacob) and USRNet (Zhang, Van Gool and Timofte). The network
never sees the parameters, only what the renderer makes of them, so it generalises to new ones.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from imagine_jax.imagination.consistency import (
    Problem,
    compute_smoothness_precision,
    enforce_consistency,
)
from imagine_jax.imagination.shrinkage import StepInputs
from imagine_jax.imagination.task import Task

Estimates = Float[Array, "b h w c"]

# The weights of the steps are scaled by this, so that they converge as fast as the network.
_WEIGHT_GAIN = 5.0
_TYPICAL_ERROR = 0.05


class Unrolling(NamedTuple):
    """The structure of an unrolled generator. The field names are config keys.

    Attributes:
        steps: The number of data-consistency steps, each followed by the network.
        iterations: The number of conjugate-gradient iterations in each of them.
        guess_iterations: The number of iterations of the first guess, which has no network.
        training_guess_iterations: A limit on that number in training. The network also improves a
            guess that has converged further, so this saves time at little cost.
    """

    steps: int = 4
    iterations: int = 1
    guess_iterations: int = 32
    training_guess_iterations: int = 16


def run_unrolled(
    task: Task,
    network: Callable[[StepInputs], Estimates],
    weights: Float[Array, "steps 3"],
    problems: Problem,
    estimate: Estimates,
    features: Float[Array, "b h w _"] | None,
    iteration_count: int,
) -> Estimates:
    """Return the improved `estimate` for each of a batch of `problems` of `task`.

    Args:
        task: Supplies the renderer.
        network: Returns a correction of the estimate, in units of the expected error.
        weights: Learned from 0, for each step: two terms of the estimate's precision, one constant
            and one that grows with the frequency, and the weight of the update.
        problems: The observations.
        estimate: Their first guesses.
        features: Further input channels of the network.
        iteration_count: The number of conjugate-gradient iterations in each step.
    """
    error = problems.expected_error[:, None, None, None]
    smoothness = compute_smoothness_precision(estimate.shape[1:3])
    enforce = jax.vmap(partial(enforce_consistency, task, iteration_count=iteration_count))
    plane = jnp.ones_like(estimate[..., :1])
    for step, (constant, slope, update_weight) in enumerate(_WEIGHT_GAIN * weights):
        precision = (jnp.exp(constant) + jnp.exp(slope) * smoothness / smoothness.mean()) / error**2
        update = (enforce(problems, estimate, precision) - estimate) / error
        context = [jnp.log(error / _TYPICAL_ERROR) * plane, (4 * step / len(weights) - 2) * plane]
        context += [] if features is None else [features]
        correction = network(
            StepInputs(estimate, update, error, jnp.concatenate(context, -1), step)
        )
        estimate += error * ((0.5 + update_weight) * update + correction)
    return estimate
