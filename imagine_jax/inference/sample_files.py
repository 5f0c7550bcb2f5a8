"""The files of `apply --samples`: each sample of each output, and the outputs' deviations."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from imagine_jax.image.conversion import split_alpha
from imagine_jax.inference.deviation import DeviationAccumulator
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.signature import Field
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.io.codecs import DATA_IMAGE, Codec


def list_sample_codecs(
    outputs: Mapping[str, Field], sample_count: int, input_path: Path
) -> dict[str, Codec]:
    """Return each file's codec by name, for `sample_count` samples of `outputs` of `input_path`."""
    codecs = {}
    for name, field in outputs.items():
        for index in range(sample_count):
            codecs[_format_name(outputs, name, f"sample_{index}")] = field.codec
        deviation_codec = DATA_IMAGE if _is_image(field, input_path) else field.codec
        codecs[_format_name(outputs, name, "deviation")] = deviation_codec
    return codecs


def write_samples(
    outputs: Mapping[str, Field],
    streams: Iterator[ChunkStream],
    input_path: Path,
    inputs: Arrays,
    write_files: Callable[[ChunkStream, Collection[str]], None],
) -> None:
    """Write each of `streams` before the next is computed, then the deviation of each output.

    The deviation of an image has one channel, the root mean square over its colours. That of any
    other array has the array's shape.

    Args:
        outputs: The outputs of the model.
        streams: The samples.
        input_path: The file of the primary input, which may determine the outputs' format.
        inputs: The example's inputs. One that has the name and the shape of an output saves memory
            wherever the samples equal it.
        write_files: Writes the files of `list_sample_codecs` with the given names, from a stream.
    """
    accumulators: dict[str, DeviationAccumulator] = {}

    def write_arrays(arrays: Arrays, label: str) -> None:
        renamed = {_format_name(outputs, name, label): x for name, x in arrays.items()}
        # The codec of a cut-out reads several outputs, by their own names.
        write_files(ChunkStream.from_arrays({**arrays, **renamed}), renamed)

    def accumulate_array(name: str, array: np.ndarray) -> None:
        is_image = _is_image(outputs[name], input_path)
        select_channels = (lambda x: split_alpha(x)[0]) if is_image else (lambda x: x)
        if name not in accumulators:
            has_reference = is_image and np.shape(inputs.get(name, ())) == array.shape
            reference = inputs[name] if has_reference else np.zeros(array.shape, np.float32)
            accumulators[name] = DeviationAccumulator(select_channels(reference), is_image)
        accumulators[name].add_image(select_channels(array))

    for index, stream in enumerate(streams):
        sample = stream.concatenate()
        for name in sample:
            accumulate_array(name, sample[name])
        write_arrays(sample, f"sample_{index}")
        del sample
        # Until it is exhausted, the iterator keeps the sample in memory.
        deque(stream.parts, maxlen=0)
    write_arrays({name: x.compute_deviation() for name, x in accumulators.items()}, "deviation")


def _is_image(field: Field, input_path: Path) -> bool:
    return field.codec.get_output_suffix(input_path) == DATA_IMAGE.output_suffix


def _format_name(outputs: Collection[str], name: str, label: str) -> str:
    return f"{name}.{label}" if len(outputs) > 1 else label
