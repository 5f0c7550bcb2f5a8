"""Summaries of a posterior: its named quantities, their intervals and a convergence message."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from imagine_jax.runtime.xla import with_full_precision
from imagine_jax.sampling.diagnostics import Diagnostics, Samples, unwrap_angles
from imagine_jax.sampling.posterior import Posterior
from imagine_jax.sampling.scene import Scene

# The probability of the central intervals that are reported.
INTERVAL_PROBABILITY = 0.9
NamedArrays = dict[str, np.ndarray]


class SamplingResult(NamedTuple):
    """The posterior of one image.

    Attributes:
        image: The image in the renderer's channels, with NaN at unobserved pixels.
        posterior: The draws, and their diagnostics.
        named_draws: The draws of each parameter and derived quantity, as (chains, draws, ...).
        rendering: The posterior mean of the image.
        surface: For a body, the mean `vertices` and each one's `vertex_deviation`.
    """

    image: Float[np.ndarray, "h w c"]
    posterior: Posterior
    named_draws: NamedArrays
    rendering: Float[np.ndarray, "h w c"]
    surface: NamedArrays


@jax.jit(static_argnums=0)
def _compute_derived(scene: Scene, samples: jax.Array) -> dict[str, jax.Array]:
    derive = with_full_precision(scene.derived)
    return jax.vmap(jax.vmap(lambda x: dict(derive(scene.prior.named(x)))))(samples)


def compute_quantities(
    scene: Scene, samples: Samples, reference: Samples | None = None
) -> NamedArrays:
    """Return the derived quantities of `scene` at `samples`, and then its parameters.

    Angles are unwrapped around those of `reference`, or else of `samples`, so that their means are
    meaningful.
    """
    derived = jax.device_get(_compute_derived(scene, samples))
    derived = {name: values.astype(np.float32) for name, values in derived.items()}
    parameters = unwrap_angles(scene.prior, samples, reference).astype(np.float32)
    return {**derived, **scene.prior.named(parameters)}


def flatten_quantities(quantities: NamedArrays) -> dict[str, Float[np.ndarray, "chains draws"]]:
    """Return the draws of each element of `quantities`, under a name such as `position[0]`."""
    return {
        name + (str(list(index)) if index else ""): draws[:, :, *index]
        for name, draws in quantities.items()
        for index in np.ndindex(draws.shape[2:])
    }


def compute_interval(draws: Float[np.ndarray, "chains draws"]) -> Float[np.ndarray, "2"]:
    """Return the central interval of `draws` that has `INTERVAL_PROBABILITY`."""
    quantiles = (1 - INTERVAL_PROBABILITY) / 2, (1 + INTERVAL_PROBABILITY) / 2
    return np.quantile(draws.astype(np.float64), quantiles)


def format_diagnostics(diagnostics: Diagnostics) -> str:
    """Return one line that says whether the chains converged, according to `diagnostics`."""
    if diagnostics.problems:
        return f"NOT CONVERGED: {'; '.join(diagnostics.problems)}. Do not trust these samples."
    return (
        f"Converged: R-hat {diagnostics.rhat:.3f}, {diagnostics.ess:.0f} effective samples, and"
        f" independent runs agree on {diagnostics.agreement:.1%} of the posterior."
    )
