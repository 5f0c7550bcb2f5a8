"""Calibration of standard deviations, which message passing underestimates."""

from collections.abc import Mapping
from functools import partial
from statistics import NormalDist

import jax
import numpy as np
from jaxtyping import Array

from imagine_jax.errors import InputError
from imagine_jax.messages.consensus import over_problems, simulate
from imagine_jax.messages.families import Bernoulli, VectorGaussian, VonMises
from imagine_jax.messages.layered import Layered, MomentsByName, Variational
from imagine_jax.messages.schedule import elbo, trace

# Each quantity's mean under its name, and its standard deviation under that name and the suffix.
Marginals = dict[str, np.ndarray]
DEVIATION_SUFFIX = "_deviation"
# The factor on each quantity's standard deviation, or on each component's.
CalibrationScales = Mapping[str, list[float] | float]

# The probability of the calibrated central intervals, and their half-width in deviations.
_INTERVAL_PROBABILITY = 0.9
_HALF_WIDTH = NormalDist().inv_cdf((1 + _INTERVAL_PROBABILITY) / 2)


def calibrate_marginals(moments: MomentsByName, scales: CalibrationScales) -> Marginals:
    """Return the means in `moments`, and the standard deviations multiplied by any `scales`."""
    marginals: Marginals = {}
    for name, (mean, variance) in moments.items():
        deviation = np.array(scales.get(name, 1), np.float32) * np.sqrt(variance)
        marginals |= {name: np.asarray(mean), name + DEVIATION_SUFFIX: deviation}
    return marginals


def _standardise_errors(
    model: Layered, marginals: Marginals, truth: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return each Gaussian quantity's absolute errors in deviations, as (values, components)."""
    errors = {}
    for name, values in truth.items():
        if not isinstance(prior := model.priors.get(name), Bernoulli | VonMises):
            ratios = np.abs(marginals[name] - values) / marginals[name + DEVIATION_SUFFIX]
            if not np.isfinite(ratios).all():
                raise InputError(f"the belief in {name} is not finite and proper; check the model")
            component_count = values.shape[-1] if isinstance(prior, VectorGaussian) else 1
            errors[name] = ratios.reshape(-1, component_count)
    return errors


def fit_calibration_scales(
    model: Layered, marginals: Marginals, truth: Mapping[str, np.ndarray]
) -> CalibrationScales:
    """Return the scales with which the 90% intervals of `model` contain 90% of `truth`.

    `marginals` are the uncalibrated results for problems that the forests were not fitted to.
    """
    return {
        name: np.squeeze(np.quantile(errors, _INTERVAL_PROBABILITY, axis=0) / _HALF_WIDTH).tolist()
        for name, errors in _standardise_errors(model, marginals, truth).items()
    }


def compute_coverages(
    model: Layered, marginals: Marginals, truth: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Compute how often the 90% intervals of the `marginals` of `model` contain `truth`."""
    errors = _standardise_errors(model, marginals, truth)
    return {f"{name}_coverage": float(np.mean(x <= _HALF_WIDTH)) for name, x in errors.items()}


def check_elbo_increases(model: Layered) -> None:
    """Raise `InputError` if the VMP sweeps of `model` diverge, which calibration would hide."""
    if not isinstance(model.method, Variational):
        return

    def trace_elbo(observed: Array) -> Array:
        return trace(model, observed, {}, 20, False, partial(elbo, model, observed))[1]

    observed, _ = simulate(model, jax.random.fold_in(jax.random.key(0), 0), 16)
    curves = np.array(jax.jit(partial(over_problems, trace_elbo))(observed))
    best = curves.max(axis=1)
    if np.mean(curves[:, -1] >= best - 1 - 1e-3 * np.abs(best)) < 0.8:
        raise InputError(
            "the model's ELBO decreases, or is NaN; values that the likelihood adds or multiplies"
            " together must be separate variables, or one VectorGaussian"
        )
