"""The per-pixel features that predict the error of an output, computed in blocks of rows.

Stored calibrations refer to features by name, so the definition of a name must never change.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.streaming import ChunkStream, split_rows
from imagine_jax.inference.uncertainty import Evidence, UncertaintySpec

Plane = Float[np.ndarray, "h w"]

# The radii of the square windows over which gradients and differences are averaged.
_RADII_PX = (1, 4, 12)
# Added to a magnitude in 0..1 before its logarithm is taken.
_LOG_OFFSET = 1e-3


class Block(NamedTuple):
    """A range of the rows of a prediction, with the surrounding rows that its features depend on.

    Attributes:
        rows: The range.
        outputs: Those rows of each output.
        window: The rows that `evidence` covers. Its start is a multiple of `stride`.
        evidence: That of each output.
        stride: The spacing of the pixels at which features are computed.
    """

    rows: slice
    outputs: Arrays
    window: slice
    evidence: Mapping[str, Evidence]
    stride: int

    def get_values(self, name: str) -> Float[np.ndarray, "rows w c"]:
        """Return the estimated channels of the output `name` in `rows`."""
        return self.evidence[name].values[_shift_rows(self.rows, self.window.start)]

    def get_region(self, name: str) -> Bool[np.ndarray, "rows w"]:
        """Return the pixels in `rows` at which the output `name` is estimated."""
        region = self.evidence[name].region
        if region is None:
            return np.ones(self.outputs[name].shape[:2], bool)
        return region[_shift_rows(self.rows, self.window.start)]

    def locate_cells(
        self, y: Int[np.ndarray, "..."], x: Int[np.ndarray, "..."]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices into a feature of the pixels at `y`, relative to `rows`, and `x`."""
        return (y + self.rows.start - self.window.start) // self.stride, x // self.stride


def _shift_rows(rows: slice, origin: int) -> slice:
    return slice(rows.start - origin, rows.stop - origin)


def _select_rows(outputs: Arrays, rows: slice, origin: int) -> Arrays:
    return {name: x[_shift_rows(rows, origin)] for name, x in outputs.items()}


def generate_blocks(spec: UncertaintySpec, inputs: Arrays, stream: ChunkStream) -> Iterator[Block]:
    """Yield the output `stream` for `inputs` in blocks of at most about a megapixel.

    Only the rows that later blocks depend on are buffered. The features do not depend on the chunks
    of `stream`.
    """
    assert stream.length
    collect_evidence, height = spec.bind_inputs(inputs), stream.length
    buffer: Arrays = {}
    buffer_start = next_row = 0
    for chunk_rows, chunk in stream.parts:
        buffer = {n: np.concatenate([x, chunk[n]]) for n, x in buffer.items()} or chunk
        width = next(iter(chunk.values())).shape[1]
        stride = max(round(max(height, width) / (spec.working_size_px or math.inf)), 1)
        margin = (max(_RADII_PX) + 2) * stride
        end_row = height if chunk_rows.stop == height else chunk_rows.stop - margin
        for relative_rows in split_rows(max(end_row - next_row, 0), width):
            rows = _shift_rows(relative_rows, -next_row)
            window_start = max(rows.start - margin, 0) // stride * stride
            window = slice(window_start, min(rows.stop + margin, height))
            evidence = collect_evidence(window, _select_rows(buffer, window, buffer_start))
            yield Block(rows, _select_rows(buffer, rows, buffer_start), window, evidence, stride)
        next_row = max(end_row, next_row)
        kept_rows = slice(max(next_row - margin, 0) // stride * stride, chunk_rows.stop)
        buffer, buffer_start = _select_rows(buffer, kept_rows, buffer_start), kept_rows.start


def compute_log_magnitude(magnitude: np.ndarray) -> np.ndarray:
    """Return the logarithm of a `magnitude` in about 0..1, which is finite at 0."""
    return np.log(np.maximum(magnitude, 0) + np.float32(_LOG_OFFSET))


def compute_parameter_features(spec: UncertaintySpec, inputs: Arrays) -> dict[str, float]:
    """Return the logarithm of the self-weighted mean magnitude of each parameter in `inputs`.

    That mean is a number's absolute value and a normalised kernel's energy, and ignores padding.
    """
    magnitudes = {name: np.abs(x * 1.0) for name, x in spec.read_parameters(inputs).items()}
    return {
        name: math.log(max(np.sum(x**2) / max(np.sum(x), 1e-30), 1e-30))
        for name, x in magnitudes.items()
    }


def generate_features(
    spec: UncertaintySpec, block: Block, name: str
) -> Iterator[tuple[str, Plane]]:
    """Yield the name and the plane of each feature of the output `name` in the `block`'s window."""
    evidence, cells = block.evidence[name], np.s_[:: block.stride, :: block.stride]
    low, high = spec.get_value_range(name)
    values = (evidence.values[cells] - np.float32(low)) / np.float32(high - low)
    intensity = _average_channels(values)
    yield "output/intensity", compute_log_magnitude(intensity)
    yield "output/complement", compute_log_magnitude(1 - intensity)
    yield from _generate_local_means("output/gradient", _compute_gradient_magnitude(values))
    for label, guide in evidence.guides.items():
        guide_intensity = _average_channels(guide[cells])
        gradient = _compute_gradient_magnitude(guide_intensity[..., None])
        yield f"{label}/intensity", guide_intensity
        yield from _generate_local_means(f"{label}/gradient", gradient)
        yield from _generate_local_means(f"{label}/difference", np.abs(intensity - guide_intensity))
    yield from ((label, plane[cells]) for label, plane in evidence.features.items())


def _average_channels(image: Float[np.ndarray, "h w c"]) -> Plane:
    # A reduction over the last axis is several times slower.
    channel_count = image.shape[-1]
    return np.asarray(sum(image[..., c] for c in range(channel_count)) / channel_count, np.float32)


def _compute_gradient_magnitude(image: Float[np.ndarray, "h w c"]) -> Plane:
    """Return the mean absolute difference between each pixel of `image` and its four neighbours."""
    magnitude = np.zeros(image.shape[:2], np.float32)
    for axis in (0, 1):
        differences = _average_channels(np.abs(np.diff(image, axis=axis))).swapaxes(0, axis)
        magnitude.swapaxes(0, axis)[1:] += differences
        magnitude.swapaxes(0, axis)[:-1] += differences
    return magnitude / 4


def _generate_local_means(label: str, magnitude: Plane) -> Iterator[tuple[str, Plane]]:
    for radius in _RADII_PX:
        mean = cv2.blur(magnitude, (2 * radius + 1, 2 * radius + 1))
        yield f"{label}/{radius}", compute_log_magnitude(mean)
