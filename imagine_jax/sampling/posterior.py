"""The `Sampler`, which turns an observed image into posterior samples and their diagnostics."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from imagine_jax.errors import InputError
from imagine_jax.sampling import coverage, laplace, search
from imagine_jax.sampling.chains import Chains, Draws
from imagine_jax.sampling.diagnostics import (
    MAX_MISFIT,
    MIN_AGREEMENT,
    Diagnostics,
    Samples,
    compute_chain_overlap,
    compute_misfit,
    compute_rhat_and_ess,
    embed_angles,
)
from imagine_jax.sampling.learning import Learned, build_proposal
from imagine_jax.sampling.mixtures import GaussianMixture, Kde, stack_pytrees
from imagine_jax.sampling.registry import (
    BASELINES,
    SAMPLERS,
    KernelData,
    build_kernel,
    build_refined_block_masks,
)
from imagine_jax.sampling.scene import Observation, Scene, is_differentiable
from imagine_jax.sampling.search import SearchResult


class Posterior(NamedTuple):
    """The result of a `Sampler`.

    Attributes:
        draws: The samples, with the axes (chains, draws, ...).
        diagnostics: Their convergence diagnostics.
        thin: The number of steps between consecutive draws.
    """

    draws: Draws
    diagnostics: Diagnostics
    thin: int


def choose_default_sampler(scene: Scene) -> str:
    """Return `refined` if `scene` is differentiable, and otherwise an informed sampler's name."""
    if is_differentiable(scene):
        return "refined"
    return "informed_blocks" if scene.blocks else "informed"


def render_samples(
    scene: Scene, samples: Samples, max_count: int = 32
) -> Float[np.ndarray, "n h w c"]:
    """Render `scene` at up to `max_count` evenly spaced `samples`."""
    positions = samples.reshape(-1, samples.shape[-1]).astype(np.float32)
    indices = np.linspace(0, len(positions) - 1, min(max_count, len(positions))).astype(int)
    return np.stack([scene.image(position) for position in positions[indices]])


@partial(jax.jit, static_argnums=(0, 3, 4))
def _build_proposal_pair(
    scene: Scene, learned: Learned, observation: Observation, bandwidth: float, cluster_count: int
) -> Kde:
    """Build two stacked proposals from disjoint halves of the training examples."""
    build_half = partial(build_proposal, scene, learned, observation, bandwidth, cluster_count)
    return jax.vmap(build_half)(jnp.arange(2))


@dataclass(frozen=True, eq=False)
class Sampler:
    """An MCMC sampler for a scene. Call it with a key and an `Observation` to get a `Posterior`.

    Attributes:
        scene: The generative model.
        learned: The result of `fit_proposal`. The baseline samplers do not need it.
        name: One of `SAMPLERS`, or `auto` for the result of `choose_default_sampler`.
        chains: The number of chains, which start from the prior.
        draws: The number of draws per chain. A warm-up of a quarter of that tunes the step sizes.
        doublings: The maximum number of times that unmixed chains are doubled in length.
        rounds: The maximum number of rounds of the mode search.
        local_share: The probability of a local move in the informed and regenerative samplers.
        bandwidth: The bandwidth of every KDE, in standard deviations of the prior.
        clusters: The number of nearest clusters that form the proposal of the informed samplers.
        first_step: The random walk's step size before tuning, in standard deviations of the prior.
            `refined` does not use it.
    """

    scene: Scene
    learned: Learned | None = None
    name: str = "auto"
    chains: int = 4
    draws: int = 1000
    doublings: int = 3
    rounds: int = 5
    local_share: float = 0.7
    bandwidth: float = 0.05
    clusters: int = 8
    first_step: float = 0.3

    def __post_init__(self) -> None:
        if self.name not in (names := ("auto", *SAMPLERS)):
            raise InputError(f"there is no sampler {self.name!r}; choose from: {', '.join(names)}")
        if self.learned is None and self.name not in BASELINES:
            raise InputError(
                f"the {self.name} sampler needs a proposal; pass learned=fit_proposal(...)"
            )
        for field, minimum in {"chains": 2, "draws": 8, "rounds": 1, "doublings": 0}.items():
            if (value := getattr(self, field)) < minimum:
                raise InputError(f"the sampler has {field}={value}; it must be at least {minimum}")
        object.__setattr__(self, "learned", jax.device_put(self.learned))
        if self.name == "auto":
            object.__setattr__(self, "name", choose_default_sampler(self.scene))

    def __call__(self, key: PRNGKeyArray, observation: Observation) -> Posterior:
        """Sample the posterior given `observation` with `key`, doubling the chains until mixed."""
        prior = self.scene.prior
        search_key, chains_key = jax.random.split(key)
        data, search_result = self.prepare(search_key, observation)
        chains = self.start(chains_key[None], [data])
        past_draws = np.zeros((0, prior.size))
        for thin in (2**n for n in range(self.doublings + 1)):
            if search_result and len(past_draws):
                mixture = self._build_mixture(search_result, past_draws)
                chains.set_data(stack_pytrees([data._replace(mixture=mixture)]))
            chains.run(thin * self.draws // 4, tune=True, thin=thin)
            draws = Draws(*(x[0] for x in chains.run(thin * self.draws, thin=thin)))
            points = embed_angles(prior, draws.position)
            past_draws = np.vstack([past_draws, *draws.position])
            overlap = compute_chain_overlap(points)
            agreement = min(overlap, search_result.agreement if search_result else 1)
            misfits = self._compute_misfits(observation, draws.position[:, -1])
            diagnostics = Diagnostics(*compute_rhat_and_ess(points), agreement, max(misfits))
            # If no chain fits the image even after a search, longer chains will not either.
            is_model_mismatch = search_result and min(misfits) > MAX_MISFIT
            if is_model_mismatch or (diagnostics.has_mixed and overlap >= MIN_AGREEMENT):
                break
        if not diagnostics.problems:
            covered_fraction = self._compute_coverage(search_key, data, search_result, draws, thin)
            diagnostics = diagnostics._replace(agreement=min(agreement, covered_fraction))
        return Posterior(draws, diagnostics, thin)

    def prepare(
        self, key: PRNGKeyArray, observation: Observation
    ) -> tuple[KernelData, SearchResult | None]:
        """Return the kernel's data for `observation`, and the result of the mode search.

        Only `refined` runs that search, seeded by `key`. For other samplers, the result is None.
        """
        scene, (height, width, channels) = self.scene, self.scene.shape
        if observation.planes.shape != (channels, height, width):
            shape = (*observation.planes.shape[1:], len(observation.planes))
            raise InputError(f"the image has shape {shape}, but the scene renders {scene.shape}")
        if self.name in BASELINES:
            return KernelData(observation), None
        build_pair = partial(_build_proposal_pair, scene, self.learned, observation, self.bandwidth)
        if self.name != "refined":
            return KernelData(observation, build_pair(self.clusters)), None

        def fits_observation(positions: np.ndarray) -> bool:
            return max(self._compute_misfits(observation, positions)) <= MAX_MISFIT

        seed, proposals = int(jax.random.bits(key)), build_pair(search.CLUSTER_COUNT)
        result = search.find_modes(
            scene, observation, proposals, seed, self.rounds, fits_observation
        )
        # The joint move uses the first block's examples for all coordinates.
        block_masks = build_refined_block_masks(scene)
        block_indices = (np.arange(-len(block_masks), 0) + (len(scene.blocks) or 1)).clip(0)
        learned = jax.tree.map(lambda x: np.asarray(x)[0, block_indices], build_pair(1))
        learned = learned._replace(block=block_masks)
        return KernelData(observation, learned, self._build_mixture(result)), result

    def start(
        self, keys: PRNGKeyArray, given: list[KernelData], starts: np.ndarray | None = None
    ) -> Chains:
        """Initialise chains for a batch of images.

        Args:
            keys: One key for each image.
            given: The data from `prepare` for each image, all with the same array shapes.
            starts: An initial position for each image and chain. The default samples the prior.
        """
        keys = jax.vmap(partial(jax.random.split, num=self.chains))(keys)
        options = self.chains, self.local_share, self.bandwidth, self.first_step
        kernel = build_kernel(self.scene, self.name, *options)
        return Chains(kernel, self.scene.prior, stack_pytrees(given), keys, starts)

    def _compute_coverage(
        self,
        key: PRNGKeyArray,
        data: KernelData,
        search_result: SearchResult | None,
        draws: Draws,
        thin: int,
    ) -> float:
        """Check `draws` against the search's modes or, without a search, against restarts."""
        if search_result:
            return coverage.compute_mode_coverage(
                self.scene, data.observation, draws, search_result
            )
        return coverage.compute_restart_coverage(
            self.scene,
            data.observation,
            draws,
            lambda index: self.start(jax.random.fold_in(key, index)[None], [data]),
            max_step_count=thin * self.draws // 2,
        )

    def _build_mixture(
        self, result: SearchResult, past_draws: np.ndarray | None = None
    ) -> GaussianMixture:
        prior, block_masks = self.scene.prior, build_refined_block_masks(self.scene)
        return laplace.build_mixture(prior, result.modes, result.weights, block_masks, past_draws)

    def _compute_misfits(self, observation: Observation, positions: np.ndarray) -> list[float]:
        return [compute_misfit(x, observation) for x in render_samples(self.scene, positions)]
