"""Posterior sampling for any renderer: the informed and refined samplers, and the baselines."""

from imagine_jax.sampling.chains import Chains, Draws, Kernel
from imagine_jax.sampling.diagnostics import Diagnostics
from imagine_jax.sampling.kernels import (
    gibbs,
    informed,
    informed_blocks,
    metropolis,
    parallel_tempering,
    refined,
)
from imagine_jax.sampling.learning import Learned, build_proposal, fit_proposal, simulate
from imagine_jax.sampling.mixtures import Density, Kde, Product
from imagine_jax.sampling.posterior import Posterior, Sampler
from imagine_jax.sampling.priors import Normal, Prior, Uniform, Wrapped
from imagine_jax.sampling.regeneration import regenerative
from imagine_jax.sampling.registry import SAMPLERS
from imagine_jax.sampling.scene import Observation, Scene, observe

__all__ = [
    "SAMPLERS",
    "Chains",
    "Density",
    "Diagnostics",
    "Draws",
    "Kde",
    "Kernel",
    "Learned",
    "Normal",
    "Observation",
    "Posterior",
    "Prior",
    "Product",
    "Sampler",
    "Scene",
    "Uniform",
    "Wrapped",
    "build_proposal",
    "fit_proposal",
    "gibbs",
    "informed",
    "informed_blocks",
    "metropolis",
    "observe",
    "parallel_tempering",
    "refined",
    "regenerative",
    "simulate",
]
