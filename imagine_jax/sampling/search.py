"""Two independent searches for the modes of a posterior, which continue until they agree."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from imagine_jax.errors import InputError
from imagine_jax.sampling import laplace
from imagine_jax.sampling.diagnostics import MIN_AGREEMENT
from imagine_jax.sampling.mixtures import Kde
from imagine_jax.sampling.priors import Positions, Prior
from imagine_jax.sampling.refinement import refine_candidates
from imagine_jax.sampling.scene import Observation, Scene

# The maximum number of clusters that supply candidates. A single cluster would miss modes.
CLUSTER_COUNT = 64
_PRIOR_PROBABILITY = 0.125
# If no mode fits the image after this many extra rounds, the image is assumed not to be of the
# scene, and agreement alone ends the search.
_MAX_EXTRA_ROUNDS = 2


class SearchResult(NamedTuple):
    """The `modes`, their posterior `weights`, and the total weight that both searches reached."""

    modes: laplace.Modes
    weights: Float[np.ndarray, " k"]
    agreement: float


def _sample_candidates(
    prior: Prior, proposal: Kde, rng: np.random.Generator, count: int, max_examples: int
) -> Positions:
    """Sample `count` positions, mostly near the first `max_examples` centres of `proposal`."""
    shape = count, prior.size
    standardised = np.where(prior.is_normal, rng.normal(size=shape), rng.uniform(-1.7, 1.7, shape))
    positions = prior.mean + prior.deviation * standardised
    for centres, weights, bandwidth, _, block in zip(*proposal, strict=True):
        indices = np.flatnonzero(weights)[:max_examples]
        # The nearest examples are the best starting points, but they can miss some modes.
        ranks = (len(indices) * rng.random(count) ** 2).astype(int)
        samples = rng.normal(centres[indices[ranks]], bandwidth * 5 ** rng.random((count, 1)))
        is_learned = rng.random((count, 1)) >= _PRIOR_PROBABILITY
        positions = np.where(block & is_learned, samples, positions)
    return positions


def _perturb_modes(
    scene: Scene, known_modes: laplace.Modes, candidates: Positions, rng: np.random.Generator
) -> Positions:
    """Take long steps from `known_modes` along ridges, or replace one block from `candidates`.

    A mode with few neighbours has a large weight, which favours the ends of a known ridge.
    """
    prior, (count, dimension) = scene.prior, candidates.shape
    modes, weights = laplace.merge_modes(prior, known_modes)
    parents = modes.take(np.asarray(rng.choice(len(weights), count, p=weights / weights.sum())))
    noise = rng.normal(size=(count, dimension, 1)) * 30 ** rng.random((count, 1, 1))
    steps = prior.deviation * (np.linalg.cholesky(parents.covariance) @ noise)[..., 0]
    if len(scene.blocks) < 2:
        return parents.position + steps
    block_masks = rng.choice(scene.block_masks, count)
    replacements = np.where(rng.random((count, 1)) < 0.25, parents.position + steps, candidates)
    return np.where(block_masks, replacements, parents.position)


def find_modes(
    scene: Scene,
    observation: Observation,
    proposal_pair: Kde,
    seed: int,
    max_rounds: int,
    fits_observation: Callable[[Positions], bool],
) -> SearchResult:
    """Search for the posterior's modes, doubling the number of candidates in each round.

    The two searches stop when they agree and the heaviest mode fits the image. Neither uses any
    symmetry of the scene.

    Args:
        scene: The generative model.
        observation: The image to condition on.
        proposal_pair: One proposal for each search, stacked along the first axis.
        seed: The seed of the candidates.
        max_rounds: The maximum number of rounds.
        fits_observation: Returns whether the renderings of some positions match the image.
    """
    prior, rng = scene.prior, np.random.default_rng(seed)
    proposals = [Kde._make(np.asarray(x)[half] for x in proposal_pair) for half in (0, 1)]
    histories: list[list[laplace.Modes]] = [[], []]
    total_count = 0
    for round_index in range(max_rounds):
        count = total_count or scene.candidates
        total_count += count
        for proposal, history in zip(proposals, histories, strict=True):
            starts = _sample_candidates(prior, proposal, rng, count, max(2 * total_count, 64))
            if history:
                perturbed = _perturb_modes(scene, laplace.concatenate_modes(history), starts, rng)
                starts = np.vstack([starts, perturbed])
            margin = 1e-3 * prior.deviation
            starts = np.clip(prior.wrap(starts), prior.low + margin, prior.high - margin)
            optima = refine_candidates(scene, observation, starts)
            if not np.isfinite(optima.cost).any():
                raise InputError(
                    "the scene's derivatives are not finite; use the `informed` sampler"
                )
            history.append(laplace.approximate_modes(scene, observation, optima))
        searches = [laplace.concatenate_modes(history) for history in histories]
        modes, weights = laplace.merge_modes(prior, laplace.concatenate_modes(searches))
        agreement = float(weights @ laplace.find_common_modes(prior, modes, searches))
        if agreement >= MIN_AGREEMENT and (
            round_index >= _MAX_EXTRA_ROUNDS or fits_observation(modes.position[:1])
        ):
            break
    # Modes beyond the mixture's capacity count as missed.
    dropped_weight = float(weights[laplace.get_max_mode_count(prior) :].sum())
    return SearchResult(modes, weights, agreement - dropped_weight)
