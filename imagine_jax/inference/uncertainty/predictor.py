"""A model's predictor and signature, extended by the half-widths of its calibrated outputs."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from imagine_jax.errors import InputError
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork, run_predictor
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.uncertainty import NAME_SUFFIX, UncertaintySpec
from imagine_jax.inference.uncertainty.calibration import Calibration
from imagine_jax.inference.uncertainty.features import (
    Block,
    compute_parameter_features,
    generate_blocks,
    generate_features,
)
from imagine_jax.io import codecs, images
from imagine_jax.runtime.xla import is_traced

# A parameter gets a warning if it is beyond its calibrated range by more than this factor.
_PARAMETER_TOLERANCE = 1.25


@contextmanager
def _open_png_writer(path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    with images.open_png_writer(path, None) as write:
        # Rounding up keeps every interval at least as wide as it was computed.
        yield lambda chunk: write(np.ceil(chunk * np.iinfo(np.uint16).max).astype(np.uint16))


def _create_codec(output_codec: codecs.Codec) -> codecs.Codec:
    """Return the codec of an output's half-widths, which have the format of its `output_codec`.

    A PNG file always has 16 bits, and no colour space.
    """

    def open_writer(path: Path, inputs: codecs.DecodedInputs) -> codecs.Writer:
        assert output_codec.open_writer
        is_image = isinstance(codecs.get_primary_input(inputs).template, images.DecodedImage)
        if is_image and output_codec.get_output_suffix(Path("input.png")) == ".png":
            return _open_png_writer(path)
        return output_codec.open_writer(path, inputs)

    return output_codec._replace(decode=None, open_writer=open_writer, writer_input="output")


def extend_signature(signature: Signature, calibrations: Mapping[str, Calibration]) -> Signature:
    """Return `signature` with a further output for each of `calibrations`."""
    outputs = dict(signature.outputs)
    for name in calibrations:
        if name + NAME_SUFFIX in outputs:
            raise InputError(f"--uncertainty needs the name {name}{NAME_SUFFIX}; rename that layer")
        outputs[name + NAME_SUFFIX] = Field(_create_codec(outputs[name].codec))
    error = "a model with --uncertainty gives one result and its intervals; leave that out"
    return signature._replace(outputs=outputs, sampling_error=error)


def extend_predictor(
    predictor: Predictor, spec: UncertaintySpec, calibrations: Mapping[str, Calibration]
) -> Predictor:
    """Return `predictor` with the further output `<name>_uncertainty` for each of `calibrations`.

    That has one channel, and the unit of its output. The other outputs are unchanged.
    """

    def predict_example(run_network: RunNetwork, inputs: Arrays, key: PRNGKeyArray) -> ChunkStream:
        if any(map(is_traced, inputs.values())):
            raise InputError("intervals are computed outside JAX; export without --uncertainty")
        stream = run_predictor(predictor, run_network, inputs, key)
        return _append_half_widths(spec, calibrations, inputs, stream)

    return predictor._replace(predict_example=predict_example, finish_example=None)


def _append_half_widths(
    spec: UncertaintySpec,
    calibrations: Mapping[str, Calibration],
    inputs: Arrays,
    stream: ChunkStream,
) -> ChunkStream:
    parameters = compute_parameter_features(spec, inputs)

    def compute_half_widths(block: Block, name: str) -> Float[np.ndarray, "rows w 1"]:
        if not (region := block.get_region(name)).any():
            return np.zeros((*region.shape, 1), np.float32)
        features = itertools.chain(parameters.items(), generate_features(spec, block, name))
        fractions = calibrations[name].compute_half_widths(features)
        y, x = np.ogrid[: len(region), : region.shape[1]]
        fractions = fractions[block.locate_cells(y, x)]
        low, high = spec.get_value_range(name)
        return (fractions * np.float32(high - low) * region)[..., None]

    def extend_outputs(block: Block) -> tuple[slice, Arrays]:
        half_widths = {n + NAME_SUFFIX: compute_half_widths(block, n) for n in calibrations}
        return block.rows, {**block.outputs, **half_widths}

    warnings = [stream.auxiliary.warning, _describe_extrapolation(parameters, calibrations)]
    return stream._replace(
        parts=map(extend_outputs, generate_blocks(spec, inputs, stream)),
        auxiliary=stream.auxiliary._replace(warning="; ".join(filter(None, warnings))),
    )


def _describe_extrapolation(
    parameters: Mapping[str, float], calibrations: Mapping[str, Calibration]
) -> str:
    """Return a warning about the `parameters` beyond the range of `calibrations`, if any is."""
    knots = next(iter(calibrations.values())).knots

    def is_calibrated(name: str) -> bool:
        value, low, high = map(math.exp, (parameters[name], knots[name][0], knots[name][-1]))
        # A range whose lowest sample is near 0 includes 0.
        return low / _PARAMETER_TOLERANCE - high / 50 <= value <= high * _PARAMETER_TOLERANCE

    names = [f"`{name}`" for name in parameters if not is_calibrated(name)]
    if not names:
        return ""
    return (
        f"the intervals were not calibrated for this {' or '.join(names)}, so their coverage may"
        " differ; train with a `sample_parameters` that includes it"
    )
