"""Training a bilateral filter or a bilateral network to invert a synthetic degradation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from imagine_jax.bilateral.neighbourhoods import gaussian_taps
from imagine_jax.inference.restoration.restorer import apply_filter, build_network
from imagine_jax.inference.stage_selection import GAUSSIAN, LEARNED
from imagine_jax.metrics import mse
from imagine_jax.models.restoration import RestorationProblem
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.fixed_lattices import precompute_lattices
from imagine_jax.training.run import Run
from imagine_jax.training.supervised import Objective, train_supervised


class TrainingPair(NamedTuple):
    """The degraded `inputs`, the expected output `truth`, and the `region` in which it is known."""

    inputs: PyTree
    truth: Array
    region: Array


def train_restoration(
    run: Run,
    problem: RestorationProblem,
    initial_sigmas: Sequence[float],
    records: PyTree,
    make_pair: Callable[[PyTree, PRNGKeyArray], TrainingPair],
) -> SavedModel:
    """Tune the sigmas of a Gaussian filter, then train its taps or a network, as `config.model`.

    Args:
        run: The config, the workdir and the logs.
        problem: Supplies the filter's inputs and the network.
        initial_sigmas: The standard deviation of each feature group before the tuning.
        records: The clean training data.
        make_pair: Crops, augments and degrades one record, given a key.
    """
    config, neighbourhood = run.config, run.config.filter.neighbourhood
    network = build_network(problem, config, dtype=jnp.bfloat16 if config.bfloat16 else jnp.float32)

    def initialise_params(key: PRNGKeyArray, pair: TrainingPair) -> dict[str, PyTree]:
        if network:
            learned = network.init(key, pair.inputs)["params"]
        else:
            points, _ = jax.eval_shape(problem.build_filter_inputs, pair.inputs)
            feature_count = sum(group.shape[1] for group in points.features)
            learned = {"taps": jnp.zeros_like(gaussian_taps(feature_count, neighbourhood))}
        return {GAUSSIAN: {"log_sigmas": jnp.log(jnp.array(initial_sigmas))}, LEARNED: learned}

    def compute_gaussian_loss(params: PyTree, pair: TrainingPair) -> Array:
        sigmas = jnp.exp(params[GAUSSIAN]["log_sigmas"])
        estimate = apply_filter(problem, neighbourhood, sigmas, 0, pair.inputs)
        return mse(estimate, pair.truth, pair.region)

    def compute_network_loss(params: PyTree, pair: TrainingPair) -> Array:
        return mse(network.apply({"params": params[LEARNED]}, pair.inputs), pair.truth, pair.region)

    objective = Objective(compute_gaussian_loss, records, make_pair)
    if network:
        network_objective = objective._replace(compute_loss=compute_network_loss)
        return train_supervised(run, initialise_params, objective, lambda _: network_objective)
    build_objective = partial(_build_taps_objective, problem, config, objective)
    return train_supervised(run, initialise_params, objective, build_objective)


def _build_taps_objective(
    problem: RestorationProblem, config: ConfigDict, objective: Objective, tuned_params: PyTree
) -> Objective:
    """Return the objective of the taps, on precomputed lattices for the examples of `objective`."""
    sigmas = np.exp(tuned_params[GAUSSIAN]["log_sigmas"])
    neighbourhood = config.filter.neighbourhood

    def build_lattices(pair: TrainingPair, capacities: Sequence[int | None]) -> PyTree:
        points, correction = problem.build_filter_inputs(pair.inputs)
        lattice = points.build_lattice(sigmas, neighbourhood, *capacities)
        return [lattice], pair._replace(inputs=correction)

    def compute_loss(params: PyTree, example: PyTree) -> Array:
        (lattice,), (correction, truth, region) = example
        taps = gaussian_taps(lattice.dimensions, neighbourhood) + params[LEARNED]["taps"]
        return mse(correction.apply(lattice, taps), truth, region)

    examples = precompute_lattices(objective, build_lattices, 1, config.filter.examples, config)
    return Objective(compute_loss, examples)
