"""A user's Flax modules in a prior's config and in its workdir, which stores only signatures.

Flax is slow to import, so it is imported only for a config that has a module.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from imagine_jax.config_validation import check_ranges
from imagine_jax.errors import InputError
from imagine_jax.recipes import import_lazily
from imagine_jax.storage.code_signature import restore_user_code
from imagine_jax.storage.saved_model import SavedModel

if TYPE_CHECKING:
    from imagine_jax.imagination import Task

GENERATOR_KEY, DISCRIMINATOR_KEY = MODULE_KEYS = "generator_module", "discriminator_module"
# Returns the tasks that a config may train, in order of preference. The data selects one.
ListTasks = Callable[[ConfigDict], Sequence["Task"]]

_compute_signature = import_lazily("imagine_jax.imagination.user_modules:compute_module_signature")


def describe_modules(list_tasks: ListTasks, config: ConfigDict) -> dict[str, Any]:
    """Return the signature of each module in `config`, for the first of `list_tasks` that fits.

    An invalid module raises `InputError`, so it is found before any data is read.
    """
    keys = [key for key in MODULE_KEYS if config[key] is not None]
    if not keys:
        return {}
    from flax import linen as nn

    for key in keys:
        if isinstance(module := config[key], type) and issubclass(module, nn.Module):
            raise InputError(
                f"config.{key} is the class {module.__name__}; assign an instance, such as"
                f" {module.__name__}()"
            )
        if not isinstance(module, nn.Module):
            raise InputError(
                f"config.{key} has type {type(module).__name__}; assign a flax.linen.Module"
            )
    check_ranges(config, {"size": (1, 1024), "crop": (1, float("inf"))})
    errors = []
    for task in list_tasks(config):
        try:
            return {key: _describe_module(config, key, task) for key in keys}
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _describe_module(config: ConfigDict, key: str, task: "Task") -> Any:
    from imagine_jax.imagination.user_modules import count_feature_channels
    from imagine_jax.inference.adversarial.generator import build_generator

    size = max(min(config.crop, config.size) // task.scale, 1) * task.scale
    if key == DISCRIMINATOR_KEY:
        return _compute_signature(config[key], size, sorted({x.channels for x in task.layers}), ())
    generator = build_generator(config, task)
    input_channels = [count_feature_channels(generator, size)]
    return _compute_signature(config[key], size, input_channels, generator.unet.output_channels)


def restore_modules(stored_config: Mapping[str, Any], config: ConfigDict | None) -> dict[str, Any]:
    """Return the modules of `config`, after checking them against `stored_config`.

    Without `config`, this raises `InputError` if inference needs a module. The result's
    `is_stochastic` is that of the generator's signature.
    """
    restored: dict[str, Any] = {}
    for key in MODULE_KEYS:
        if not (signature := stored_config[key]):
            if config is not None and config.get(key) is not None:
                raise InputError(
                    f"this model was trained without config.{key}; remove it, or train again in a"
                    " new --workdir"
                )
        elif config is not None or key == GENERATOR_KEY or stored_config["adapt"]["steps"]:
            from flax import linen as nn

            probe = {x: signature[x] for x in ("size", "input_channels", "output_channels")}
            compute_signature = partial(_compute_signature, **probe)
            restored |= restore_user_code(key, nn.Module, compute_signature, stored_config, config)
    if GENERATOR_KEY in restored:
        restored["is_stochastic"] = stored_config[GENERATOR_KEY]["is_stochastic"]
    return restored


def get_sampling_error(model: SavedModel, other_fix: str = "") -> str:
    """Return the `Signature.sampling_error` of the prior `model`, advising any `other_fix`."""
    if model.config.get("is_stochastic"):
        return ""
    return (
        f"this model has one result for each input, and cannot draw samples; {other_fix}train with"
        f' a config.{GENERATOR_KEY} that draws from the stream "noise" or "dropout" if train=False'
    )
