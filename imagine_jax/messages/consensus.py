"""Training data, fitting and evaluation for the predictors of consensus messages."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.errors import InputError
from imagine_jax.messages.families import Message, Moments
from imagine_jax.messages.forests import Forest, Growth, fit_forest, forest_moments
from imagine_jax.messages.layered import Context, Layer, Layered, compute_moments
from imagine_jax.messages.schedule import infer
from imagine_jax.runtime.xla import is_cpu_backend, with_full_precision

Forests = Mapping[str, Forest]
Batch = Array | np.ndarray

# The maximum number of elements in the observations of one chunk.
_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 1 << 16, 1 << 21


def _map_in_chunks(
    function: Callable[..., PyTree], batch: Batch, *args: PyTree, max_chunk_size: int
) -> PyTree:
    """Map `function` like `lax.map`, but in equal chunks, since a remainder compiles separately."""
    count, inputs = len(batch), jax.tree.map(jnp.asarray, (batch, *args))
    # Each `vmap` and loop traces `function` again, which takes longer than running a small batch.
    if count == 1:
        result = function(*jax.tree.map(lambda x: x[0], inputs))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result)
    if count <= max_chunk_size:
        return jax.vmap(function)(*inputs)

    def map_chunk(chunk_indices: Array) -> PyTree:
        return jax.vmap(function)(*jax.tree.map(lambda x: x[chunk_indices], inputs))

    chunk_count = math.ceil(count / max_chunk_size)
    padded_count = chunk_count * math.ceil(count / chunk_count)
    indices = np.minimum(np.arange(padded_count), count - 1).reshape(chunk_count, -1)
    results = lax.map(map_chunk, indices)
    return jax.tree.map(lambda x: x.reshape(padded_count, *x.shape[2:])[:count], results)


def over_problems(function: Callable[..., PyTree], observed: Batch, *args: PyTree) -> PyTree:
    """Map `function` over the first axis of `observed` and `args`, in chunks of bounded memory."""
    max_elements = _CPU_CHUNK_ELEMENTS if is_cpu_backend() else _ACCELERATOR_CHUNK_ELEMENTS
    max_chunk_size = max(max_elements // observed[0].size, 1)
    return _map_in_chunks(function, observed, *args, max_chunk_size=max_chunk_size)


def compute_contexts(
    model: Layered, layer: Layer, consensus: Mapping[str, Message], observed: Array
) -> dict[str, Context]:
    """Compute the context of each target in `layer` for `observed`, flattened to (rows, features).

    `consensus` holds the predicted beliefs of the lower layers of `model`.
    """
    moments, contexts = compute_moments({**model.priors, **consensus}), {}
    for name, compute_context in layer.contexts.items():
        splits, linear = with_full_precision(compute_context)(moments, observed)
        shape, batch_shape = moments[name].mean.shape, splits.shape[:-1]
        if not batch_shape == linear.shape[:-1] == shape[: len(batch_shape)] or not splits.size:
            raise InputError(
                f"the context of {name!r} has splits of shape {splits.shape} and linear of shape"
                f" {linear.shape}; both need a last feature axis, after the same prefix of {shape}"
            )
        row_count = splits[..., 0].size
        contexts[name] = Context(
            splits.reshape(row_count, -1), linear.reshape(row_count, linear.shape[-1])
        )
    return contexts


def predict(model: Layered, forests: Forests, observed: Array) -> dict[str, Message]:
    """Predict the consensus belief, given `observed`, of each target of `model` in `forests`.

    Each layer's contexts use the predictions for the layers below it.
    """
    consensus: dict[str, Message] = {}
    for layer in model.layers:
        contexts = compute_contexts(model, layer, consensus, jnp.asarray(observed))
        for name, context in contexts.items():
            if name in forests:
                prior, flat_moments = layer.priors[name], forest_moments(forests[name], context)
                shape = prior.moments.mean.shape
                marginals = Moments(*(x.reshape(shape) for x in flat_moments))
                consensus[name] = prior.from_marginals(marginals)
    return consensus


@partial(jax.jit, static_argnames=("model", "count"))
def simulate(model: Layered, key: PRNGKeyArray, count: int) -> tuple[Array, dict[str, Array]]:
    """Sample `count` observations from `model`, and return them with their latent variables."""

    def simulate_example(index: Array) -> tuple[Array, dict[str, Array]]:
        noise_key, *keys = jax.random.split(jax.random.fold_in(key, index), len(model.priors) + 1)
        values = {
            name: prior.sample(prior_key)
            for (name, prior), prior_key in zip(model.priors.items(), keys, strict=True)
        }
        return with_full_precision(model.simulate)(noise_key, values), values

    return _map_in_chunks(simulate_example, jnp.arange(count), max_chunk_size=100)


def get_observation_shape(model: Layered) -> tuple[int, ...]:
    """Return the shape of one observation that `model` simulates."""
    return jax.eval_shape(lambda: simulate(model, jax.random.key(0), 1))[0].shape[1:]


@partial(jax.jit, static_argnames=("model", "iterations"))
def converged(model: Layered, observed: Array, iterations: int = 200) -> dict[str, Moments]:
    """Return the marginals of the targets of `model` for the batch `observed`.

    They result from `iterations` sweeps of message passing without consensus messages.
    """

    def infer_marginals(observation: Array) -> dict[str, Moments]:
        beliefs = infer(model, observation, iterations=iterations)
        return {name: beliefs[name].marginals for name in model.targets}

    return over_problems(infer_marginals, observed)


@partial(jax.jit, static_argnames=("model", "layer_index", "max_rows"))
def _build_training_pairs(
    model: Layered,
    layer_index: int,
    forests: Forests,
    observed: Array,
    targets: Mapping[str, Moments],
    key: PRNGKeyArray,
    max_rows: int,
) -> dict[str, tuple[Context, Moments]]:
    """Return one layer's contexts and targets, at up to `max_rows` random rows per observation."""

    def extract_pairs(observation: Array, labels: Mapping[str, Moments], index: Array) -> PyTree:
        consensus, pairs = predict(model, forests, observation), {}
        contexts = compute_contexts(model, model.layers[layer_index], consensus, observation)
        for name, context in contexts.items():
            row_count = len(context.splits)
            pairs[name] = context, Moments(*(x.reshape(row_count, -1) for x in labels[name]))
            if row_count > max_rows:
                rows = jax.random.randint(jax.random.fold_in(key, index), (max_rows,), 0, row_count)
                pairs[name] = jax.tree.map(lambda x, rows=rows: x[rows], pairs[name])
        return pairs

    pairs = over_problems(extract_pairs, observed, targets, jnp.arange(len(observed)))
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], x.shape[2]), pairs)


def _as_moments(target: Batch | Moments) -> Moments:
    """Return `target`, with a variance of 0 if it is an array of exact values."""
    if isinstance(target, Moments):
        return target
    return Moments(jnp.asarray(target), jnp.zeros(target.shape))


def fit_predictors(
    model: Layered,
    observed: Batch,
    targets: Mapping[str, Batch | Moments],
    growth: Growth = Growth(),
    seed: int = 0,
) -> dict[str, Forest]:
    """Fit a forest for each target, layer by layer, using the predictions of the lower forests.

    Args:
        model: The model, whose layers define the targets and their contexts.
        observed: A batch of observations.
        targets: The regression targets for each observation: values from `simulate`, moments from
            `converged`, or labels.
        growth: The hyperparameters of every forest.
        seed: The seed of the trees and of the pixel subsampling.
    """
    forests: dict[str, Forest] = {}
    max_rows = math.ceil(growth.trees * growth.rows / len(observed))
    for layer_index, layer in enumerate(model.layers):
        layer_targets = {name: _as_moments(targets[name]) for name in layer.contexts}
        pairs = _build_training_pairs(
            model, layer_index, forests, observed, layer_targets, jax.random.key(seed), max_rows
        )
        for name, (context, moments) in jax.device_get(pairs).items():
            if not all(np.isfinite(x).all() for x in (*context, *moments)):
                raise InputError(f"the context or the targets of {name!r} contain NaN or infinity")
            forests[name] = fit_forest(context, moments, growth, seed)
    return forests
