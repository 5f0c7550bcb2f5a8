"""Consensus message passing: VMP and EP on layered models, initialised by learned messages."""

from imagine_jax.messages.consensus import (
    converged,
    fit_predictors,
    over_problems,
    predict,
    simulate,
)
from imagine_jax.messages.families import (
    Bernoulli,
    Gaussian,
    Message,
    Moments,
    VectorGaussian,
    VonMises,
)
from imagine_jax.messages.forests import Forest, Growth, fit_forest, forest_moments
from imagine_jax.messages.layered import Context, Layer, Layered, Propagated, Variational
from imagine_jax.messages.schedule import elbo, infer, trace

__all__ = [
    "Bernoulli",
    "Context",
    "Forest",
    "Gaussian",
    "Growth",
    "Layer",
    "Layered",
    "Message",
    "Moments",
    "Propagated",
    "Variational",
    "VectorGaussian",
    "VonMises",
    "converged",
    "elbo",
    "fit_forest",
    "fit_predictors",
    "forest_moments",
    "infer",
    "over_problems",
    "predict",
    "simulate",
    "trace",
]
