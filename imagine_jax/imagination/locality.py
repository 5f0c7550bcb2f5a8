"""Whether a crop of a task's input is itself a valid input, which cropping and tiling assume."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.ndimage import gaussian_filter

from imagine_jax.errors import InputError, format_error
from imagine_jax.imagination.probing import sample_probe_parameters
from imagine_jax.imagination.task import Parameters, Task
from imagine_jax.runtime.probes import probe_function

_MIN_CROP_SIZE = 64
_MARGIN = 16
# The largest distance in pixels over which a local renderer spreads a change.
MAX_REACH = 64
# A response below this fraction of the peak counts as 0. The rounding of an FFT is far lower.
_MIN_RESPONSE = 1e-4
_PARAMETER_DRAW_COUNT = 16
# The crop's top left corner, and the RMS error allowed there as a fraction of the standard
# deviation of the rendering. The odd corners find a colour mosaic, but tolerate the aliasing of a
# blur that is computed on a coarse grid.
_TOLERANCES = {(32, 0): 0.02, (0, 32): 0.02, (13, 26): 0.15, (26, 13): 0.15}


@functools.cache
def is_local(task: Task, crop_size: int) -> bool:
    """Return whether the render of `task` commutes with cropping, away from the crop's border.

    It does not if the renderer mixes distant pixels, or depends on position or on the image size.
    `crop_size` is in the pixels of an input. A parameter whose shape depends on the size, such as
    a mask, makes a render non-local.
    """
    if task.is_general:
        try:
            parameters = sample_probe_parameters(task, _MIN_CROP_SIZE * task.scale)
            larger = sample_probe_parameters(task, 2 * _MIN_CROP_SIZE * task.scale)
            reach = measure_reach(task, parameters)
        except InputError:
            return False
        if reach > MAX_REACH or any(
            x.shape != larger[name].shape for name, x in parameters.items()
        ):
            return False
        task, crop_size = task.bind(parameters), max(crop_size, 4 * reach)
    size, scale = max(-(-crop_size // 16) * 16, _MIN_CROP_SIZE), task.scale
    rng = np.random.default_rng(0)
    noise: Any = {x.name: _sample_noise(rng, (size + 32) * scale, x.channels) for x in task.layers}
    layers = task.denormalise_layers(noise)
    margin = max(_MARGIN, size // 4)
    inner = np.s_[margin:-margin, margin:-margin]
    try:
        full_image = np.asarray(probe_function("the task's render", task.render, layers))
        for (top, left), tolerance in _TOLERANCES.items():
            window = np.s_[top * scale : (top + size) * scale, left * scale : (left + size) * scale]
            crops = {name: layer[window] for name, layer in layers.items()}
            rendered = np.asarray(probe_function("the task's render", task.render, crops))
            expected = full_image[top : top + size, left : left + size]
            if rendered.shape != expected.shape:
                return False
            if (
                not np.sqrt(np.mean(np.abs(rendered - expected)[inner] ** 2))
                <= tolerance * full_image.std()
            ):
                return False
    except InputError:  # A renderer that fails at some sizes cannot be tiled either.
        return False
    return True


def measure_reach(task: Task, parameters: Parameters) -> int:
    """Return how many pixels of a measurement away a change in the layers of `task` has an effect.

    The result exceeds `MAX_REACH` if the render is not local for these `parameters`.
    """
    size = 2 * MAX_REACH + 16
    try:
        response = np.asarray(_compute_impulse_response(task, size, dict(parameters)))
    except Exception as error:
        raise InputError(f"the task's render fails ({format_error(error)[:300]})") from error
    if response.ndim != 3 or response.shape[:2] != (size, size):
        return size
    is_affected = (response > _MIN_RESPONSE * response.max()).any(axis=-1)
    return int(np.abs(np.argwhere(is_affected) - size // 2).max(initial=0))


def compute_margin(reach: int) -> int:
    """Return the generator's margin for `reach`, rounded up so that few shapes are compiled."""
    return -(-reach // 8) * 8


def measure_training_margin(task: Task) -> int:
    """Return a margin that suffices for the parameters that a local `task` draws."""
    size = _MIN_CROP_SIZE * task.scale
    draw = jax.jit(lambda key: task.draw_parameters(key, (size, size)))
    seeds = range(_PARAMETER_DRAW_COUNT if task.sample_parameters else 1)
    reach = max(measure_reach(task, draw(jax.random.key(seed))) for seed in seeds)
    return compute_margin(min(reach, MAX_REACH))


@jax.jit(static_argnums=(0, 1))
def _compute_impulse_response(task: Task, size: int, parameters: Parameters) -> jax.Array:
    """Return the magnitude of the response to the central pixel, in a measurement of `size`."""
    shapes = {x.name: (size * task.scale, size * task.scale, x.channels) for x in task.layers}
    key = jax.random.key(0)
    layers = {n: jax.random.uniform(key, x, minval=0.25, maxval=0.75) for n, x in shapes.items()}
    centre = slice(size // 2 * task.scale, (size // 2 + 1) * task.scale)
    impulses = {
        n: jnp.zeros_like(x).at[centre, centre].set(x[centre, centre]) for n, x in layers.items()
    }
    render = task.bind(parameters).render
    _, response = jax.jvp(lambda x: render(task.denormalise_layers(x)), (layers,), (impulses,))
    return jnp.abs(response)


def _sample_noise(rng: np.random.Generator, size: int, channels: int) -> np.ndarray:
    """Return noise with structure at all scales, which a sum over distant pixels retains."""
    noise = rng.normal(size=(3, size, size, channels))
    octaves = [
        gaussian_filter(plane, (sigma, sigma, 0))
        for plane, sigma in zip(noise, (0, size / 32, size / 8), strict=True)
    ]
    return np.clip(0.5 + sum(0.12 * x / x.std() for x in octaves), 0.01, 0.99).astype(np.float32)
