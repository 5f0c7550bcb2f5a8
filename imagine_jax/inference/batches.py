"""Running a model on a batch: splitting its inputs into examples, and stacking their outputs."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.signature import Field
from imagine_jax.inference.streaming import Auxiliary, ChunkStream
from imagine_jax.runtime.threads import map_in_threads
from imagine_jax.runtime.xla import is_cpu_backend

# The complete outputs of one example.
Result = tuple[Arrays, Auxiliary]

# A larger example keeps the cores busy by itself, and each thread would hold its scratch memory.
_MAX_THREADED_VALUE_COUNT = 1 << 20
_THREAD_COUNT = min(os.cpu_count() or 1, 8)


def is_batch(fields: Mapping[str, Field], arrays: Arrays) -> bool:
    """Return whether the primary input in `arrays` has one axis more than its `Field.rank`."""
    name, field = next(iter(fields.items()))
    if field.rank is None or (field.drops_unit_axis and arrays[name].shape[-1:] == (1,)):
        return False
    return bool(arrays[name].ndim == field.rank + 1)


def split_batch(fields: Mapping[str, Field], arrays: Arrays) -> list[Arrays]:
    """Return the examples of the batch `arrays`.

    An array with more axes than the rank in its entry of `fields` is split along axis 0. Every
    other array is shared by all examples.
    """
    primary_name = next(iter(fields))
    if not (batch_size := len(arrays[primary_name])):
        raise InputError(f"`{primary_name}` is an empty batch; pass at least one example")
    batched = {}
    for name, array in arrays.items():
        if (rank := fields[name].rank) is None or array.ndim <= rank:
            continue
        if len(array) != batch_size:
            raise InputError(
                f"`{primary_name}` is a batch of {batch_size}, but `{name}` has shape"
                f" {array.shape}; give it a first axis of {batch_size}, or {rank} axes to share it"
            )
        batched[name] = array
    return [{**arrays, **{n: x[index] for n, x in batched.items()}} for index in range(batch_size)]


def predict_examples(
    predict: Callable[[Arrays], ChunkStream], examples: Sequence[Arrays]
) -> Iterator[Result]:
    """Yield the result of `predict` for each of `examples`. Small ones run in parallel on a CPU."""

    def predict_example(index: int) -> Result:
        with add_error_context(f"example {index} of the batch"):
            stream = predict(examples[index])
            return stream.concatenate(), stream.auxiliary

    yield predict_example(0)  # Concurrent first calls would each compile the same programs.
    indices = range(1, len(examples))
    if is_cpu_backend() and max(map(np.size, examples[0].values())) <= _MAX_THREADED_VALUE_COUNT:
        yield from map_in_threads(predict_example, indices, _THREAD_COUNT)
    else:
        yield from map(predict_example, indices)


def stack_results(
    results: Iterable[Result], count: int
) -> tuple[dict[str, np.ndarray], list[Auxiliary]]:
    """Return the outputs of the `count` `results` along a new first axis, and their auxiliaries."""
    stacked: dict[str, np.ndarray] = {}
    auxiliaries = []
    for index, (outputs, auxiliary) in enumerate(results):
        auxiliaries.append(auxiliary._replace(result=None))
        for name, array in outputs.items():
            if not index:
                stacked[name] = np.empty((count, *array.shape), array.dtype)
            if array.shape != stacked[name].shape[1:]:
                raise InputError(
                    f"the output `{name}` has shape {stacked[name].shape[1:]} for example 0 but"
                    f" {array.shape} for example {index}; call the model on each separately"
                )
            stacked[name][index] = array
    return stacked, auxiliaries
