"""Validating a user's parameters against those that the task's sampler draws."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import convert_channels, dequantise_image
from imagine_jax.imagination import Task
from imagine_jax.io import codecs, images, numeric_files
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.recipes.custom.shapes import compute_input_shapes

_DRAW_COUNT = 256
# A scalar may lie outside the sampled range by this fraction of the range's width.
_RANGE_TOLERANCE = 0.5
# The tolerance for the sum of a parameter whose every draw sums to 1.
_SUM_TOLERANCE = 0.05


class _Statistics(NamedTuple):
    """The properties that all draws of one parameter share."""

    low: float
    high: float
    is_mask: bool
    is_normalised: bool


@functools.lru_cache(maxsize=16)
def _compute_statistics(task: Task, size: int) -> dict[str, _Statistics]:
    def summarise_draw(key: PRNGKeyArray) -> PyTree:
        draws = task.draw_parameters(key, (size, size)).items()
        return {
            name: (x.real.min(), x.real.max(), ((x == 0) | (x == 1)).all(), abs(x.sum() - 1) < 1e-3)
            for name, x in ((name, x + jnp.zeros(())) for name, x in draws)
        }

    @jax.jit
    def summarise_draws() -> PyTree:
        return jax.lax.map(summarise_draw, jax.random.split(jax.random.key(0), _DRAW_COUNT))

    return {
        name: _Statistics(float(low.min()), float(high.max()), is_mask.all(), is_normalised.all())
        for name, (low, high, is_mask, is_normalised) in jax.device_get(summarise_draws()).items()
    }


@dataclass(frozen=True)
class Parameter:
    """One parameter of `task`, as its sampler draws it for the training size `size`."""

    task: Task
    size: int
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def _statistics(self) -> _Statistics:
        return _compute_statistics(self.task, self.size)[self.name]

    def compute_limits(self) -> tuple[float, float]:
        """Return the lowest and the highest value that is accepted for a scalar."""
        low, high, *_ = self._statistics
        tolerance = _RANGE_TOLERANCE * (high - low or abs(high))
        return max(low - tolerance, 0 if low >= 0 else -np.inf), high + tolerance

    def validate(self, value: object) -> np.ndarray:
        """Return `value` with the sampled rank and dtype, or raise `InputError`."""
        array = numeric_files.match_rank(np.asarray(value), self.shape)
        if array.ndim != len(self.shape):
            expected = f"a shape with {len(self.shape)} axes, such as {self.shape}"
            raise InputError(
                f"`{self.name}` has shape {array.shape}; pass"
                f" {expected if self.shape else 'one number'}"
            )
        if self.shape and self._statistics.is_mask:
            array = self._convert_mask(array)
        array = numeric_files.convert_numbers(array, self.name, self.dtype)
        if not self.shape:
            self._check_range(float(array.real))
        elif self._statistics.is_normalised and not self._statistics.is_mask:
            self._check_sum(float(array.sum().real))
        return array

    def decode_file(self, path: Path, _: codecs.PrimaryImage | None = None) -> codecs.Decoded:
        """Return the validated parameter in the array or image file at `path`."""
        expects_pixels = len(self.shape) > 1 and self.dtype.kind not in "iu"
        is_image = numeric_files.choose_format(path, expects_pixels) == numeric_files.PNG
        array = self._read_image(path) if is_image else numeric_files.read_array(path)
        with add_error_context(path):
            return codecs.Decoded(self.validate(array))

    def _read_image(self, path: Path) -> np.ndarray:
        pixels = images.read_image(path).pixels
        channel_count = self.shape[2] if len(self.shape) == 3 and self.shape[2] <= 4 else 1
        image = convert_channels(dequantise_image(pixels), channel_count)
        if self._statistics.is_mask:
            return np.asarray(image > image.max() / 2)
        if self._statistics.is_normalised and image.any():
            report_interpretation(path, f"`{self.name}` is scaled to a sum of 1, as in training")
            return np.asarray(image / image.sum())
        return np.rint(image * np.iinfo(pixels.dtype).max) if self.dtype.kind in "iu" else image

    def _convert_mask(self, array: np.ndarray) -> np.ndarray:
        array = numeric_files.convert_numbers(array, self.name, np.float32)
        if not np.isin(array, (0, max(array.max(), 1))).all():
            raise InputError(
                f"`{self.name}` has values other than 0 and 1, but in training it is a mask;"
                " threshold it"
            )
        return array != 0

    def _check_sum(self, total: float) -> None:
        if abs(total - 1) > _SUM_TOLERANCE and (total <= 0 or _depends_on_scale(self)):
            raise InputError(
                f"`{self.name}` sums to {total:.4g}, but in training it always sums to 1; scale it"
                " to that sum"
            )

    def _check_range(self, value: float) -> None:
        lower_limit, upper_limit = self.compute_limits()
        if not np.float32(lower_limit) <= np.float32(value) <= np.float32(upper_limit):
            low, high, *_ = self._statistics
            raise InputError(
                f"`{self.name}` is {value:g}, but the model was trained on {low:.3g} to {high:.3g};"
                f" pass a value from {lower_limit:.3g} to {upper_limit:.3g}, or train with a wider"
                " sample_parameters"
            )


@functools.lru_cache(maxsize=16)
def _depends_on_scale(parameter: Parameter) -> bool:
    """Return whether doubling `parameter` changes a rendering, unless the render normalises it."""
    task, size, name = parameter.task, (parameter.size, parameter.size), parameter.name

    @jax.jit
    def render_both(key: PRNGKeyArray) -> PyTree:
        noise = {x.name: jax.random.uniform(key, (*size, x.channels)) for x in task.layers}
        layers, drawn = task.denormalise_layers(noise), task.draw_parameters(key, size)
        return [task.bind({**drawn, name: n * drawn[name]}).render(layers) for n in (1, 2)]

    first, second = jax.device_get(render_both(jax.random.key(0)))
    return bool(np.abs(first - second).max() > 1e-3 * np.abs(first).max())


def list_parameters(task: Task, size: int) -> list[Parameter]:
    """Return the parameters of `task`, whose layers have the training size `size`."""
    _, *shapes = compute_input_shapes(task, (size, size)).items()
    return [Parameter(task, size, name, x.shape, np.dtype(x.dtype)) for name, x in shapes]
