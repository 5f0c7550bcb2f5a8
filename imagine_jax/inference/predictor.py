"""The interface between a saved model and everything that runs it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from imagine_jax.errors import InputError
from imagine_jax.inference.streaming import ChunkStream

# The named inputs or outputs of one example. The arrays are all NumPy arrays, or all traced.
Arrays = Mapping[str, Any]
# A network with its parameters and key bound: from a batch of inputs to a batch of outputs.
RunNetwork = Callable[[PyTree], PyTree]
# From an example's inputs, as keyword arguments, to its complete outputs.
PredictFunction = Callable[..., dict[str, Any]]

MAX_SAMPLE_COUNT = 1000


class Predictor(NamedTuple):
    """A model as plain functions.

    Attributes:
        params: The parameters of the network, or None if there is no network.
        apply_network: A pure function of `params`, a batch and a key, or None. The lattice
            networks and the segmenter take a single tile or image in place of a batch.
        predict_example: Computes the outputs of one example of any size, from a `RunNetwork`, the
            inputs and a key. It validates, resamples and tiles; the caller runs the network.
        finish_example: An optional last step, which computes the outputs from the inputs, the
            arrays that `predict_example` returned, and a key. It may modify those arrays.
            Test-time adaptation skips it.
        is_stochastic: Whether the network's output depends on its key. If not, only
            `finish_example` is repeated for each sample.
    """

    params: PyTree
    apply_network: Callable[[PyTree, PyTree, PRNGKeyArray], PyTree] | None
    predict_example: Callable[[RunNetwork, Arrays, PRNGKeyArray], Arrays | ChunkStream]
    finish_example: Callable[[Arrays, Any, PRNGKeyArray], Arrays | ChunkStream] | None = None
    is_stochastic: bool = False

    @classmethod
    def without_network(
        cls, predict: Callable[[Arrays, PRNGKeyArray], Arrays | ChunkStream]
    ) -> "Predictor":
        """Return the predictor of a method that `predict` computes from the inputs and a key."""
        return cls(None, None, lambda _, inputs, key: predict(inputs, key))


@lru_cache(maxsize=8)
def create_key(seed: int = 0, sample_index: int = 0) -> PRNGKeyArray:
    """Return the Threefry key of `seed` and `sample_index`, without compiling anything.

    For a `sample_index` of 0 it equals `jax.random.key(seed)`.
    """
    with jax.ensure_compile_time_eval():  # A tracer must not be cached.
        key_data = jax.device_put(np.array([sample_index, seed], np.uint32))
        return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def check_seed(seed: int, name: str) -> None:
    """Raise `InputError` unless `seed`, the flag or parameter `name`, is valid for `create_key`."""
    _check_integer(seed, name, 0, 2**31 - 1)


def check_sample_count(sample_count: int, name: str) -> None:
    """Raise `InputError` unless `sample_count`, the flag or parameter `name`, is in range."""
    _check_integer(sample_count, name, 1, MAX_SAMPLE_COUNT)


def _check_integer(value: int, name: str, minimum: int, maximum: int) -> None:
    if not isinstance(value, int | np.integer):
        raise InputError(f"{name} is {value!r}; it must be an integer")
    if not minimum <= value <= maximum:
        raise InputError(f"{name} is {value}; it must be from {minimum} to {maximum}")


def bind_network(predictor: Predictor, key: PRNGKeyArray) -> RunNetwork:
    """Return the `RunNetwork` that calls the network of `predictor` directly, with `key`."""

    def run_network(batch: PyTree) -> PyTree:
        assert predictor.apply_network, "the predictor has no network"
        return predictor.apply_network(predictor.params, batch, key)

    return run_network


def stream_prediction(predictor: Predictor, inputs: Arrays, key: PRNGKeyArray) -> ChunkStream:
    """Run `predictor` on the `inputs` of one example with `key`, and return its output stream."""
    return run_predictor(predictor, bind_network(predictor, key), inputs, key)


def run_predictor(
    predictor: Predictor, run_network: RunNetwork, inputs: Arrays, key: PRNGKeyArray
) -> ChunkStream:
    """Return `stream_prediction` of `predictor`, `inputs` and `key`, with `run_network`."""
    outputs = predictor.predict_example(run_network, inputs, key)
    if predictor.finish_example:
        outputs = predictor.finish_example(inputs, outputs, key)
    return _convert_to_stream(outputs)


def stream_samples(
    predictor: Predictor, inputs: Arrays, sample_count: int, seed: int
) -> Iterator[ChunkStream]:
    """Yield `sample_count` output streams of `predictor` for `inputs`, each computed on demand.

    A sample depends only on `seed` and its index, and the first equals `stream_prediction` with
    `create_key(seed)`. A deterministic network runs once for all.
    """
    if predictor.is_stochastic:
        for index in range(sample_count):
            yield stream_prediction(predictor, inputs, create_key(seed, index))
        return
    assert predictor.finish_example, "the predictor cannot draw samples"
    key = create_key(seed)
    estimate = predictor.predict_example(bind_network(predictor, key), inputs, key)
    for index in range(sample_count):
        key = create_key(seed, index)
        yield _convert_to_stream(
            predictor.finish_example(inputs, jax.tree.map(np.copy, estimate), key)
        )


def _convert_to_stream(outputs: Arrays | ChunkStream) -> ChunkStream:
    return outputs if isinstance(outputs, ChunkStream) else ChunkStream.from_arrays(outputs)


@dataclass(frozen=True, eq=False)
class _BoundPredictor:
    """The `PredictFunction` of `predictor` with `key`."""

    predictor: Predictor
    key: PRNGKeyArray

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        return predict_with_warning(self, inputs)[0]


def bind_predictor(predictor: Predictor, seed: int = 0) -> PredictFunction:
    """Return `predictor` as a function from keyword inputs to complete outputs, keyed by `seed`."""
    return _BoundPredictor(predictor, create_key(seed))


def predict_with_warning(predict: PredictFunction, inputs: Arrays) -> tuple[dict[str, Any], str]:
    """Return the outputs of `predict` for `inputs`, and its `Auxiliary.warning`.

    The warning is empty unless `predict` is a result of `bind_predictor`.
    """
    if not isinstance(predict, _BoundPredictor):
        return predict(**inputs), ""
    stream = stream_prediction(predict.predictor, inputs, predict.key)
    return stream.concatenate(), stream.auxiliary.warning
