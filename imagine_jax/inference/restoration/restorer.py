"""The bilateral filter or network of a restoration model as a `Predictor`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from imagine_jax.bilateral.neighbourhoods import gaussian_taps
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork
from imagine_jax.inference.stage_selection import GAUSSIAN, select_stage
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.models.restoration import RestorationProblem
from imagine_jax.storage.saved_model import SavedModel, unflatten_arrays


def build_network(problem: RestorationProblem, config: ConfigDict, **overrides: Any) -> Any:
    """Return the network of `problem` for `config` and `overrides`, or None for a single filter."""
    return problem.network(**config.network, **overrides) if config.model == "network" else None


def apply_filter(
    problem: RestorationProblem,
    neighbourhood: int,
    sigmas: Array,
    tap_offsets: Array | float,
    inputs: PyTree,
) -> Array:
    """Restore one example with a single bilateral filter.

    Args:
        problem: Converts `inputs` to the points and values to filter.
        neighbourhood: The radius of the filter on the lattice.
        sigmas: The standard deviation of each feature group.
        tap_offsets: Added to the Gaussian taps.
        inputs: The degraded example.
    """
    points, correction = problem.build_filter_inputs(inputs)
    lattice = points.build_lattice(sigmas, neighbourhood)
    return correction.apply(lattice, gaussian_taps(lattice.dimensions, neighbourhood) + tap_offsets)


_apply_filter = jax.jit(apply_filter, static_argnums=(0, 1))


@jax.jit(static_argnums=0)
def _apply_network(network: Any, params: PyTree, inputs: PyTree) -> Array:
    return network.apply({"params": params}, inputs)


def build_restoration_predictor(
    model: SavedModel,
    problem: RestorationProblem,
    predict_example: Callable[[RunNetwork, Arrays], Arrays | ChunkStream],
) -> Predictor:
    """Return the predictor of the stage of `model` that `select_stage` returns.

    Args:
        model: Holds the tuned Gaussian, and the learned taps or network.
        problem: The problem that `model` was trained on.
        predict_example: Computes the outputs from a `RunNetwork` and the inputs. The network takes
            one unbatched input of `problem`, since each has its own lattice.
    """
    config, is_gaussian = ConfigDict(model.config), select_stage(model) == GAUSSIAN
    network = None if is_gaussian else build_network(problem, config)

    def apply_network(params: PyTree, inputs: PyTree, key: PRNGKeyArray) -> Array:
        if network:
            return _apply_network(network, params["learned"], inputs)
        sigmas = jnp.exp(params["gaussian"]["log_sigmas"])
        tap_offsets = 0.0 if is_gaussian else params["learned"]["taps"]
        return _apply_filter(problem, config.filter.neighbourhood, sigmas, tap_offsets, inputs)

    return Predictor(
        unflatten_arrays(model.arrays),
        apply_network,
        lambda run_network, inputs, key: predict_example(run_network, inputs),
    )
