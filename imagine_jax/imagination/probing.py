"""Running a user's `Task` on noise, to validate its functions and to detect later edits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from imagine_jax.errors import InputError, format_error
from imagine_jax.imagination.task import Parameters, Task, check_name, observe_fully
from imagine_jax.renderers import Layers
from imagine_jax.runtime.probes import probe_function

_PROBE_SIZE = 48
_MAX_PROBE_SIZE = 1024
# A sum of layers can exceed 1, so this limit only detects another range, such as 0..255.
MAX_IMAGE_MAGNITUDE = 8


def compute_task_signature(task: Task, crop_size: int = _PROBE_SIZE) -> dict[str, Any]:
    """Return the layers of `task`, and for each function a number that changes if it is edited.

    An invalid function raises `InputError`, so it is found before any data is read. A general task
    is probed on layers of `crop_size`, which may be the only size that it accepts.
    """
    size = _get_probe_size(task, crop_size)
    layers, other_layers = (_sample_layers(task, size, seed) for seed in (0, 1))
    parameters = sample_probe_parameters(task, size)
    bound = task.bind(parameters)
    image = probe_function("the task's render", bound.render, layers)
    _check_rendering(task, image, size)
    observation = observe_fully(image)
    arguments_by_name = {
        "render": (layers,),
        "guess": (observation,),
        "constrain": (other_layers, observation),
        "features": (observation,),
        "loss": (layers, other_layers),
        "refine": (other_layers, observation),
    }
    probes = (
        {"sample_parameters": _reduce_random_result(parameters)} if task.sample_parameters else {}
    )
    for name, arguments in arguments_by_name.items():
        if function := getattr(bound, name):
            result = probe_function(f"the task's {name}", function, *arguments)
            _check_result(name, result, layers)
            probes[name] = _reduce_result(result)
    if bound.noise:
        noisy = probe_function(
            "the task's noise", bound.noise, jax.random.key(0), image, parameters
        )
        _check_result("noise", noisy, layers)
        probes["noise"] = _reduce_random_result(_isolate_noise(noisy, image))
    signature = {
        "layers": {layer.name: layer.channels for layer in task.layers},
        "order": " ".join(layer.name for layer in task.layers),
        "scale": task.scale,
        "exact": task.exact,
        "probes": probes,
    }
    if task.is_general:
        signature["measurement"] = task.measurement
        signature["parameters"] = " ".join(parameters)
        signature["ranges"] = {layer.name: list(layer.value_range) for layer in task.layers}
    return signature


def sample_probe_parameters(task: Task, size: int, seed: int = 0) -> Parameters:
    """Return the valid parameters that `seed` draws for layers of `size`, or raise `InputError`."""
    if not (sample := task.sample_parameters):
        return {}
    name, key = "the task's sample_parameters", jax.random.key(seed)
    parameters = probe_function(name, lambda key: sample(key, (size, size)), key)
    is_dict = isinstance(parameters, dict) and parameters
    if not (is_dict and all(isinstance(x, jax.Array) for x in parameters.values())):
        raise InputError(f"{name} must give a dict of arrays or numbers, with at least one entry")
    for parameter_name, value in parameters.items():
        check_name("parameter", parameter_name)
        if not np.isfinite(value).all():
            raise InputError(f"{name} gives NaN or infinity for `{parameter_name}`")
    return dict(parameters)


def check_differentiable(task: Task, crop_size: int, is_unrolled: bool) -> None:
    """Raise `InputError` if JAX cannot differentiate the render of `task` at `crop_size`.

    If `is_unrolled`, forward mode must work too, and the gradient must be finite and not all 0.
    """
    size = _get_probe_size(task, crop_size)
    render = task.bind(sample_probe_parameters(task, size)).render

    def compute_gradient(layers: Layers) -> Layers:
        rendered, apply_transpose = jax.vjp(render, layers)
        if is_unrolled:
            _, rendered = jax.jvp(render, (layers,), (layers,))
        gradient: Layers = apply_transpose(rendered.conj() + 1)[0]
        return gradient

    problem = "the task's render cannot be differentiated"
    remedy = (
        "write it with differentiable JAX functions, and move any rounding to the task's noise"
        if is_unrolled
        else "write it with differentiable JAX functions, or set --config.loss.reconstruction=0"
    )
    try:
        gradient = probe_function("render", compute_gradient, _sample_layers(task, size, seed=0))
    except InputError as error:
        cause = format_error(error.__cause__ or error)[:200]
        raise InputError(f"{problem} ({cause}); {remedy}") from error
    values = np.hstack([np.ravel(x) for x in gradient.values()])
    if is_unrolled and not (values.any() and np.isfinite(values).all()):
        value = "0 everywhere" if not values.any() else "NaN or infinite"
        raise InputError(f"{problem} (its gradient is {value}); {remedy}")


def is_symmetric(task: Task) -> bool:
    """Return whether the render of `task` commutes with flips and with quarter turns."""
    layers, render = _sample_layers(task, _PROBE_SIZE * task.scale, seed=0), jax.jit(task.render)
    return all(
        jnp.allclose(render(jax.tree.map(transform, layers)), transform(render(layers)), atol=2e-3)
        for transform in (jnp.fliplr, jnp.rot90)
    )


def _get_probe_size(task: Task, crop_size: int) -> int:
    crop_size = min(crop_size, _MAX_PROBE_SIZE)
    return (max(crop_size // task.scale, 1) if task.is_general else _PROBE_SIZE) * task.scale


def _sample_layers(task: Task, size: int, seed: int) -> Layers:
    rng = np.random.default_rng(seed)
    layers: Any = {x.name: rng.random((size, size, x.channels), "f4") for x in task.layers}
    return {name: jnp.asarray(x) for name, x in task.denormalise_layers(layers).items()}


def _reduce_result(result: Any) -> float:
    values = np.hstack([np.ravel(x) for x in jax.tree.leaves(result)])
    weights = np.random.default_rng(0).exponential(size=values.shape)
    return float(np.mean(weights * np.abs(values)))


def _reduce_random_result(result: Any) -> float:
    """Return a number whose relative tolerance admits a change of 2% in an array of `result`.

    On another machine, a discrete draw or a quantiser may round a few values differently.
    """
    return 1000 + sum(math.log(_reduce_result(x) + 1e-20) for x in jax.tree.leaves(result))


def _isolate_noise(noisy: Any, clean: jax.Array) -> np.ndarray:
    if getattr(noisy, "shape", None) != clean.shape or noisy.dtype != clean.dtype:
        raise InputError(
            f"the task's noise must give a {clean.dtype} array of the render's shape {clean.shape}"
        )
    return np.subtract(noisy, clean)


def _check_rendering(task: Task, image: Any, size: int) -> None:
    """Raise `InputError` unless `image`, rendered from layers of `size`, suits `task`."""
    if not (isinstance(image, jax.Array) and image.size and image.ndim):
        raise InputError("the task's render must give one array, with at least one axis")
    if task.measurement:
        if image.dtype.kind not in "fc":
            raise InputError(f"the task's render gives {image.dtype}; it must be float or complex")
        return
    alternative = 'for a measurement that is not an image, pass Task(..., measurement="NAME")'
    input_size = size // task.scale
    if image.shape not in [(input_size, input_size, channels) for channels in range(1, 5)]:
        raise InputError(
            f"the task's render turns {size}x{size} layers into {image.shape}; it must give"
            f" ({input_size}, {input_size}, 1 to 4 channels), or set the task's scale;"
            f" {alternative}"
        )
    if (
        np.iscomplexobj(image)
        or np.abs(np.nan_to_num(image, posinf=0, neginf=0)).max() > MAX_IMAGE_MAGNITUDE
    ):
        raise InputError(f"the task's render must give values from 0 to 1; {alternative}")


def _check_result(name: str, result: Any, layers: Layers) -> None:
    """Raise `InputError` if `result` is invalid for the function `name`, probed on `layers`."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)):
        raise InputError(f"the task's {name} gives NaN or infinity for layers in their range")
    if name == "refine":
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("the task's refine must give two things: features, and a guess")
        _check_result("refine's features", result[0], layers)
        _check_result("refine's guess", result[1], layers)
    size = next(iter(layers.values())).shape[:2]
    if name.endswith("features") and getattr(result, "shape", ())[:-1] != size:
        raise InputError(f"the task's {name} must be one array of {size} and a channel axis")
    if name == "loss" and getattr(result, "shape", None) != ():
        raise InputError("the task's loss must give one number")
    if name.endswith(("guess", "constrain")):
        shapes = {key: layer.shape for key, layer in layers.items()}
        actual = jax.tree.map(np.shape, result) if isinstance(result, dict) else {"": ()}
        if not (actual.items() <= shapes.items() if name.endswith("guess") else actual == shapes):
            raise InputError(f"the task's {name} must give a dict of layers, such as {shapes}")
