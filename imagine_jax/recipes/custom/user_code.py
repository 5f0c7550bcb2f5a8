"""A user's `Task` in a workdir, which stores only the signature of its code."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ml_collections import ConfigDict

from imagine_jax.errors import InputError
from imagine_jax.imagination import Layer, Task
from imagine_jax.imagination.probing import compute_task_signature
from imagine_jax.storage.code_signature import restore_user_code


def restore_code(stored_config: Mapping[str, Any], config: ConfigDict | None) -> dict[str, Any]:
    """Return the `task` of `config` if it matches `stored_config`, or without `config` a stub."""
    if config is not None:
        describe = functools.partial(compute_task_signature, crop_size=stored_config["crop"])
        code = restore_user_code("task", Task, describe, stored_config, config)
        return {**code, "any_size": config.any_size or stored_config["any_size"]}
    signature = stored_config["task"]
    needs_renderer = stored_config["adapt"]["steps"] or stored_config["unroll"]["steps"]
    unused_names = ["loss", "sample_parameters"] if needs_renderer else ["loss", "render"]
    for name in signature["probes"]:
        if name not in unused_names:
            _get_stub_function(name)()  # It raises, since prediction needs this function.
    return {"task": create_stub_task(signature)}


def create_stub_task(signature: Mapping[str, Any]) -> Task:
    """Return a task with the layers of `signature`, whose functions raise `InputError`."""
    ranges = signature.get("ranges", {})
    layers = tuple(
        Layer(name, signature["layers"][name], value_range=ranges.get(name, (0, 1)))
        for name in signature["order"].split()
    )
    functions: dict[str, Any] = {name: _get_stub_function(name) for name in signature["probes"]}
    return Task(
        layers,
        exact=signature["exact"],
        scale=signature["scale"],
        measurement=signature.get("measurement", ""),
        **functions,
    )


def has_renderer(task: Task) -> bool:
    """Return whether `task.render` is the user's code, and not a stub."""
    return task.render is not _get_stub_function("render")


@functools.cache  # Equal stub tasks share their compiled networks.
def _get_stub_function(name: str) -> Callable[..., NoReturn]:
    def request_config(*_: Any) -> NoReturn:
        raise InputError(
            f"this needs your task's {name}, and no code is stored with a model;"
            " add --config=FILE.py, the file that it was trained with"
        )

    return request_config
