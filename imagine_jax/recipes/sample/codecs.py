"""The files of `sample`: an observed image, and its trace, plots and table of intervals."""

import csv
import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.inference.probabilistic.posterior import SceneInference
from imagine_jax.io import arrays, images
from imagine_jax.io.atomic import write_atomically
from imagine_jax.io.codecs import (
    IMAGE_OR_ARRAY,
    Codec,
    Decoded,
    DecodedInputs,
    Writer,
    create_bytes_writer,
    create_trace_codec,
)
from imagine_jax.io.paths import has_file_prefix
from imagine_jax.sampling import Scene
from imagine_jax.sampling.summary import (
    SamplingResult,
    compute_interval,
    flatten_quantities,
    format_diagnostics,
)

# The `Auxiliary.result` of a prediction.
_Prediction = tuple[SceneInference, SamplingResult]

_INTERVALS_HEADER = b"quantity,mean,deviation,percentile_5,percentile_95,converged\n"
# The largest depth that 16-bit millimetres can hold.
_MAX_DEPTH_METRES = 65.535


def _decode_observation(scene: Scene, path: Path) -> Decoded:
    if path.suffix.lower() in arrays.SUFFIXES:
        return Decoded(arrays.read_float_array(path, "the image"))
    pixels = images.read_pixels(path)
    if pixels.dtype.kind == "f":  # A float TIFF is in the scene's unit, such as metres.
        return Decoded(pixels.astype(np.float32))
    pixels = images.read_image(path).pixels
    if not scene.is_depth:
        return Decoded(dequantise_image(pixels))
    if pixels.dtype != np.uint16:
        raise InputError(f"{path} has 8 bits; save depth as 16-bit millimetres, or .npy in metres")
    return Decoded(dequantise_image(pixels) * _MAX_DEPTH_METRES)


def create_observation_codec(scene: Scene) -> Codec:
    """Return the codec that reads an image in the units that `scene` renders."""
    return IMAGE_OR_ARRAY._replace(decode=partial(_decode_observation, scene))


def write_example(directory: Path, scene: Scene, image: np.ndarray, rendering: np.ndarray) -> None:
    """Write `image`, a noisy `rendering`, to `directory` as an example input for `scene`.

    It is a 16-bit PNG if that can represent it, and otherwise .npy. No user's file is replaced.
    """
    max_value = _MAX_DEPTH_METRES if scene.is_depth else 1
    is_in_range = 0 <= rendering.min() <= rendering.max() <= 1.001 * max_value
    if not (is_in_range and scene.sigma > 10 * max_value / 65535):
        arrays.write_unless_user_file(directory / "example.npy", image)
    elif not (path := directory / "example.png").exists() or images.is_generated_file(path):
        pixels = quantise_image(np.nan_to_num(image) / max_value, np.uint16)
        write_atomically(path, images.encode_png(images.DecodedImage(pixels)))


def _build_trace(prediction: _Prediction) -> tuple[dict[str, Any], dict[str, Any]]:
    inference, result = prediction
    draws, diagnostics, thin = result.posterior
    groups = {
        "posterior": result.named_draws,
        "sample_stats": {"lp": draws.logdensity, "acceptance_rate": draws.acceptance},
        "observed_data": {"image": result.image},
        "constant_data": {"rendering": result.rendering, **result.surface},
    }
    if inference.space:
        groups["constant_data"]["triangles"] = inference.space.triangles
    attributes = {
        "converged": int(not diagnostics.problems),
        "verdict": format_diagnostics(diagnostics),
        "thin": thin,
        "sampler": inference.sampler.name,
    }
    return groups, attributes | diagnostics._asdict()


def _open_plot_writer(path: Path, inputs: DecodedInputs) -> Writer:
    # Matplotlib is slow to import.
    from imagine_jax.evaluation.probabilistic.posterior_plots import plot_posterior

    return create_bytes_writer(lambda prediction: plot_posterior(prediction[1]))(path, inputs)


def _encode_intervals(prediction: _Prediction) -> bytes:
    _, result = prediction
    text, is_converged = io.StringIO(), not result.posterior.diagnostics.problems
    writer = csv.writer(text, lineterminator="\n")
    for name, draws in flatten_quantities(result.named_draws).items():
        values = draws.mean(dtype=np.float64), draws.std(dtype=np.float64), *compute_interval(draws)
        writer.writerow([name, *(f"{value:.8g}" for value in values), is_converged])
    return _INTERVALS_HEADER + text.getvalue().encode()


TRACE = create_trace_codec(_build_trace)
PLOTS = Codec(
    open_writer=_open_plot_writer,
    is_generated_file=images.is_generated_file,
    writer_input="auxiliary",
)
INTERVALS = Codec(
    open_writer=create_bytes_writer(_encode_intervals),
    is_generated_file=lambda path: has_file_prefix(path, _INTERVALS_HEADER),
    output_suffix=".csv",
    writer_input="auxiliary",
)
