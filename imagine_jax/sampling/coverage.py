"""Checks for missed modes, which agreement between the chains cannot detect.

Four chains all start in the same one of two equal modes once in eight runs, and then pass R-hat.
"""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.sampling.chains import Chains, Draws
from imagine_jax.sampling.priors import Positions, Prior, wrap_offset
from imagine_jax.sampling.scene import Observation, Scene
from imagine_jax.sampling.search import SearchResult

# 64 restarts miss a mode that attracts a tenth of them once in 850 runs.
RESTART_COUNT, MAX_RESTART_COUNT = 64, 192
_STEPS_PER_SEGMENT = 50
# In nats: how far below the draws' median a restart may end, and the depth of a barrier.
_LOGDENSITY_MARGIN, _BARRIER_DEPTH = 5.0, 3.0
_PATH_FRACTIONS = np.linspace(0, 1, 9)


def _compute_nearest_offset(
    prior: Prior, position: Float[np.ndarray, " d"], samples: Positions
) -> Float[np.ndarray, " d"]:
    offsets = wrap_offset(samples - position, prior.period)
    return offsets[np.argmin(np.sum((offsets / prior.deviation) ** 2, axis=1))]


def find_visited(
    scene: Scene, observation: Observation, draws: Draws, positions: Positions
) -> Bool[np.ndarray, " n"]:
    """Return whether each of `positions` lies in a mode that `draws` has visited.

    It does if the log density has no barrier on the straight path to the nearest draw.
    """
    prior, samples = scene.prior, np.concatenate(draws.position)

    def is_visited(position: Float[np.ndarray, " d"]) -> bool:
        offset = _compute_nearest_offset(prior, position, samples)
        path = prior.wrap(position + np.outer(_PATH_FRACTIONS, offset)).astype(np.float32)
        values = np.array([scene.logdensity(point, observation) for point in path])
        return bool(values.min() >= min(values[0], values[-1]) - _BARRIER_DEPTH)

    return np.array([is_visited(position) for position in positions], bool)


def compute_mode_coverage(
    scene: Scene, observation: Observation, draws: Draws, search_result: SearchResult
) -> float:
    """Return 1 minus the weight of the 64 heaviest modes of `search_result` that `draws` misses."""
    indices = np.argsort(-search_result.weights)[:RESTART_COUNT]
    visited = find_visited(scene, observation, draws, search_result.modes.position[indices])
    return 1 - float(search_result.weights[indices][~visited].sum())


def _run_restarts(chains: Chains, min_logdensity: float, max_step_count: int) -> Positions:
    """Return the best point in the last segment of each chain that reaches `min_logdensity`."""
    for _ in range(max(max_step_count // _STEPS_PER_SEGMENT, 1)):
        position, logdensity, *_ = (x[0] for x in chains.run(_STEPS_PER_SEGMENT, tune=True))
        if (logdensity[:, 0] >= min_logdensity).all():
            break
    best = position[np.arange(len(position)), logdensity.argmax(axis=1)]
    return best[logdensity.max(axis=1) >= min_logdensity]


def compute_restart_coverage(
    scene: Scene,
    observation: Observation,
    draws: Draws,
    start_chains: Callable[[int], Chains],
    max_step_count: int,
) -> float:
    """Return the fraction of restarts from the prior that end in a mode that `draws` has visited.

    A restart that never reaches the draws' log density is no evidence, and is replaced. If fewer
    than `RESTART_COUNT` of `MAX_RESTART_COUNT` reach it, the missing ones count as unvisited.

    Args:
        scene: The generative model.
        observation: The image that `draws` are conditioned on.
        draws: The samples, with the axes (chains, draws, ...).
        start_chains: Given an index, returns new chains for that image, as many as `draws` has.
        max_step_count: The step limit of each restart.
    """
    min_logdensity = min(draws.logdensity.min(), np.median(draws.logdensity) - _LOGDENSITY_MARGIN)
    positions = np.zeros((0, scene.prior.size), np.float32)
    for index in range(math.ceil(MAX_RESTART_COUNT / len(draws.position))):
        reached = _run_restarts(start_chains(index), min_logdensity, max_step_count)
        if len(positions := np.vstack([positions, reached])) >= RESTART_COUNT:
            break
    visited = find_visited(scene, observation, draws, positions[:RESTART_COUNT])
    return float(visited.sum() / RESTART_COUNT)
