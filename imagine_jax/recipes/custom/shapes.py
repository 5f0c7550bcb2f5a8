"""The shapes that a task gives, and the size of the layers that a measurement's shape implies."""

import bisect
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from imagine_jax.errors import InputError, format_error
from imagine_jax.imagination import Task
from imagine_jax.imagination.task import Size
from imagine_jax.inference.predictor import Arrays

Shape = tuple[int, ...]

# Without tiles, the renderer's and the network's activations are in memory for all pixels at once.
MAX_UNTILED_SIZE = 2048
# The search for a square size bisects the multiples of this, at which most renderers work.
_SEARCH_STEP = 8


@jax.jit(static_argnums=(0, 1))
def _measure_zeros(task: Task, size: Size, parameters: Arrays | None) -> PyTree:
    key = jax.random.key(0)
    layers = {layer.name: jnp.zeros((*size, layer.channels)) for layer in task.layers}
    parameters = task.draw_parameters(key, size) if parameters is None else parameters
    return {task.input_name: task.measure(key, layers, parameters), **parameters}


def compute_input_shapes(
    task: Task, size: Size, parameters: Arrays | None = None
) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shape of the measurement of `task` for layers of `size`, then of each parameter.

    Without `parameters`, they are those of the sampler. Nothing is allocated or compiled.
    """
    try:
        shapes = _measure_zeros.eval_shape(task, size, parameters)
    except InputError:
        raise
    except Exception as error:  # The user's functions may raise any exception.
        raise InputError(
            f"the task fails for {format_size(size)} layers{_format_parameters(parameters or {})}"
            f" ({format_error(error)[:200]}); check these shapes"
        ) from error
    names = dict.fromkeys([task.input_name, *shapes])
    return {name: jax.ShapeDtypeStruct(shapes[name].shape, shapes[name].dtype) for name in names}


def infer_layer_size(task: Task, training_size: int, shape: Shape, parameters: Arrays) -> Size:
    """Return a size of the layers for which `task` and `parameters` give a measurement of `shape`.

    It is `training_size` if that fits. Otherwise it follows from two axes of the measurement that
    grow with the height and the width, or it is a square.
    """

    def compute_shape(size: Size, parameters: Arrays | None) -> Shape | None:
        try:
            return compute_input_shapes(task, size, parameters)[task.input_name].shape
        except InputError:
            return None

    def probe_shape(size: Size) -> Shape | None:
        # A parameter such as a mask fits only one size.
        return compute_shape(size, parameters) or compute_shape(size, None)

    def generate_candidates() -> Iterator[Size]:
        yield training_size, training_size
        yield from _extrapolate_size(probe_shape, training_size, shape)
        yield from _search_square_sizes(probe_shape, training_size, math.prod(shape))

    for size in generate_candidates():
        if compute_shape(size, parameters) == shape:
            return size
    size = training_size, training_size
    is_valid = compute_shape(size, parameters) is not None
    expected = compute_input_shapes(task, size, parameters if is_valid else None)
    raise InputError(
        f"`{task.input_name}` has shape {shape}, which the task's render does not give"
        f"{_format_parameters(parameters)} at any size up to {MAX_UNTILED_SIZE} pixels; for"
        f" {format_size(size)} layers, pass {format_shapes(expected)}"
    )


def format_size(size: Size) -> str:
    """Return `size` as `WIDTHxHEIGHT`."""
    return f"{size[1]}x{size[0]}"


def format_shapes(arrays: Arrays) -> str:
    return " and ".join(f"`{name}` of shape {x.shape}" for name, x in arrays.items() if x.shape)


def _format_parameters(parameters: Arrays) -> str:
    text = format_shapes(parameters)
    return text and f" with {text}"


def _extrapolate_size(
    probe_shape: Callable[[Size], Shape | None], start: int, shape: Shape
) -> Iterator[Size]:
    """Yield the size for `shape`, if one axis is linear in the height and another in the width."""
    probes = [probe_shape(x) for x in ((start, start), (2 * start, start), (start, 2 * start))]
    if any(probe is None or len(probe) != len(shape) for probe in probes):
        return
    base, *doubled = np.array(probes)
    growth = doubled - base
    lengths = [
        start + round((shape[axis] - base[axis]) * start / own[axis])
        for own, other in (growth, growth[::-1])
        for axis in np.flatnonzero((own > 0) & (other == 0))[:1]
    ]
    if len(lengths) == 2 and min(lengths) > 0:
        yield lengths[0], lengths[1]


def _search_square_sizes(
    probe_shape: Callable[[Size], Shape | None], start: int, value_count: float
) -> Iterator[Size]:
    """Yield the few square sizes whose measurement may have `value_count` values."""

    def count_values(length: int) -> float:
        if (shape := probe_shape((length, length))) is None:
            return 0 if length < start else math.inf
        return math.prod(shape)

    upper = start
    while upper < MAX_UNTILED_SIZE and count_values(upper) < value_count:
        upper *= 2
    lengths = range(0, min(upper, MAX_UNTILED_SIZE), _SEARCH_STEP)
    stop = _SEARCH_STEP * bisect.bisect_left(lengths, value_count, lo=1, key=count_values)
    for length in range(stop, stop - _SEARCH_STEP, -1):
        yield length, length
