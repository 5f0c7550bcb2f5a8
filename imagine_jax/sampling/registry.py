"""The sampler names, and the `Kernel` that each builds for a scene's posterior."""

from functools import lru_cache, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from blackjax.base import SamplingAlgorithm
from jaxtyping import Array, Bool, Float

from imagine_jax.sampling import kernels
from imagine_jax.sampling.chains import Kernel
from imagine_jax.sampling.mixtures import GaussianMixture, Kde, Product
from imagine_jax.sampling.regeneration import regenerative
from imagine_jax.sampling.scene import Observation, Scene

BASELINES = ("metropolis", "gibbs", "blocks", "tempering", "regenerative")
SAMPLERS = (*BASELINES, "independent", "informed", "informed_blocks", "refined")
"""The values of `Sampler.name` other than `auto`."""


class KernelData(NamedTuple):
    """The inputs of a kernel that depend on the image.

    Attributes:
        observation: The image.
        learned: The learned proposals: one for each move with a `mixture`, and otherwise one for
            each half of the chains and each block. The baselines have none.
        mixture: The Laplace mixture of the `refined` sampler.
    """

    observation: Observation
    learned: Kde | None = None
    mixture: GaussianMixture | None = None


def build_refined_block_masks(scene: Scene) -> Bool[np.ndarray, "moves d"]:
    """Return the masks of `refined`: all coordinates, then each block if `scene` has several."""
    masks = scene.block_masks
    return np.vstack([masks.any(axis=0), masks]) if len(masks) > 1 else masks


# `jit` caches on the identity of `Kernel.build`, so equal samplers must share one kernel.
@lru_cache
def build_kernel(
    scene: Scene,
    name: str,
    chain_count: int,
    local_share: float,
    bandwidth: float,
    first_step: float,
) -> Kernel:
    """Build the kernel `name` for `scene` and `chain_count` chains. Its data is a `KernelData`.

    `local_share`, `bandwidth` and `first_step` are as in `Sampler`.
    """
    prior, block_masks = scene.prior, scene.block_masks

    def build_algorithm(
        data: KernelData, step_sizes: Float[Array, " moves"], chain_index: Array
    ) -> SamplingAlgorithm:
        target = partial(scene.logdensity, observation=data.observation), prior
        deviation, learned = jnp.outer(step_sizes, prior.deviation), data.learned
        match name:
            case "metropolis":
                return kernels.metropolis(*target, deviation)
            case "gibbs":
                return kernels.gibbs(*target, deviation)
            case "blocks":
                return kernels.gibbs(*target, deviation, block_masks)
            case "tempering":
                return kernels.parallel_tempering(*target, deviation)
            case "regenerative":
                return regenerative(*target, deviation[0], bandwidth * prior.deviation, local_share)
        assert learned is not None
        if data.mixture is not None:
            return kernels.refined(*target, step_sizes, data.mixture, learned)
        # The proposals of the two halves of the chains differ only in their weights.
        weights = jnp.asarray(learned.weights)[jnp.int32(chain_index >= chain_count // 2)]
        learned = Kde._make(x[0] for x in learned)._replace(weights=weights)
        if name == "informed_blocks":
            return kernels.informed_blocks(*target, deviation, learned, block_masks, local_share)
        local_probability = local_share * (name == "informed")
        return kernels.informed(*target, deviation, Product(learned), local_probability)

    if name == "refined":
        return Kernel(build_algorithm, len(build_refined_block_masks(scene)), first_step=0.8)
    if name == "gibbs":
        return Kernel(build_algorithm, prior.size, acceptance=0.44, first_step=first_step)
    move_counts = {"blocks": len(block_masks), "informed_blocks": len(block_masks), "tempering": 3}
    return Kernel(build_algorithm, move_counts.get(name, 1), first_step=first_step)
