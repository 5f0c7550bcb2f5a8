"""Any `Task` as a recipe: it trains on directories of memories, for `imagine apply`."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from imagine_jax.config_validation import Ranges, check_ranges
from imagine_jax.errors import InputError
from imagine_jax.imagination import Layer, Observation, Task, Unrolling
from imagine_jax.imagination.probing import (
    check_differentiable,
    compute_task_signature,
    sample_probe_parameters,
)
from imagine_jax.recipes import CUSTOM, ConfigRules, Recipe, import_functions
from imagine_jax.recipes.adversarial_config import (
    ADVERSARIAL_FUNCTIONS,
    SEED_OPTION,
    create_code_rules,
    get_adversarial_defaults,
    get_refiner_defaults,
    list_path_keys,
    validate_adversarial_config,
)
from imagine_jax.recipes.custom.input_names import check_input_names
from imagine_jax.recipes.custom.user_code import create_stub_task, restore_code
from imagine_jax.renderers import Layers

__all__ = ["create_recipe", "defaults"]

_RANGES: Ranges = {
    "tile": (0, 4096),
    "unroll.steps": (0, 32),
    "unroll.iterations": (1, 32),
    "unroll.guess_iterations": (0, 1000),
    "unroll.training_guess_iterations": (0, 1000),
}


def defaults(task: Task) -> ConfigDict:
    """Return the default config for `task`, which holds `task` itself."""
    names = [layer.name for layer in task.layers]
    reserved_names = {"inputs", *dir(ConfigDict)}.intersection(names)
    if reserved_names or not 0 < len(names) == len({name.casefold() for name in names}):
        fix = (
            f"rename {', '.join(reserved_names)}" if reserved_names else "give each a distinct name"
        )
        raise InputError(f"the layers are {names}; {fix}")
    config = ConfigDict({**get_adversarial_defaults(CUSTOM, names), "tile": 0, "task": task})
    config.update(any_size=False, unroll={**Unrolling()._asdict(), "steps": 0})
    # Whether a rotated or tinted memory is still plausible depends on the task.
    config.augment.update(zoom=0.0, turn_degrees=0.0, tint=0.0)
    config.generator.update(widths=(32, 64, 96), patch=2)
    config.rehearsal.per_input = 7
    config.optimiser.weight_decay = 0.05
    if task.is_general:
        _use_unrolling(config)
    if task.refine:
        config.refiner = get_refiner_defaults()
    return config.lock()


def _use_unrolling(config: ConfigDict) -> None:
    """Give `config` the defaults of a general task."""
    config.update(steps=3000, tile=288, unroll=Unrolling()._asdict())
    config.generator.update(widths=(32,), patch=1, blocks=1)
    config.optimiser.learning_rate = 4e-3
    config.rehearsal.per_input = 2
    # The data-consistency steps replace the reconstruction loss, which would fit the noise.
    config.loss.update(reconstruction=0.0, adversarial=0.0, rehearsal=1.0)


def create_recipe(name: str, summary: str, get_config: Callable[[], ConfigDict]) -> Recipe:
    """Return a recipe for `recipes.MODULES`, whose models need no config file.

    Args:
        name: Its key in `recipes.MODULES`.
        summary: Its line in `imagine list`.
        get_config: Returns the result of `defaults`, with any changes.
    """

    def get_defaults() -> ConfigDict:
        values = get_config().to_dict()
        del values["task"]
        return ConfigDict({**values, "recipe": name}).lock()

    return _create_task_recipe(get_config().task, summary, get_defaults)


@dataclasses.dataclass(frozen=True)
class _InputAsGuess:
    """Initialises each layer with compatible channels to the input, so copying is not learned.

    Unlike a closure, it compares equal between loads, so its networks compile once.
    """

    layers: tuple[Layer, ...]
    scale: int

    def __call__(self, observation: Observation) -> Layers:
        height, width, channels = observation.image.shape
        size = height * self.scale, width * self.scale
        image = jax.image.resize(observation.image, (*size, channels), "cubic")
        return {
            layer.name: jnp.broadcast_to(image, (*size, layer.channels))
            for layer in self.layers
            if channels == layer.channels or (channels, layer.channels) == (1, 3)
        }


def _create_task_recipe(task: Task, summary: str, defaults: Callable[[], ConfigDict]) -> Recipe:
    names = [layer.name for layer in task.layers]
    if not (task.guess or task.is_general):
        task = dataclasses.replace(task, guess=_InputAsGuess(task.layers, task.scale))
    functions: dict[str, Any] = {
        name: partial(x, task=task) for name, x in import_functions(__name__).items()
    }

    def validate_config(config: ConfigDict) -> None:
        validate_adversarial_config(config)
        check_ranges(config, {**_RANGES, "size": (task.scale, 1024)})
        has_own_start = task.guess and (task.features or not task.measurement)
        if task.is_general and not (config.unroll.steps or has_own_start):
            raise InputError(
                "--config.unroll.steps is 0, so the task needs its own `guess`, and `features` for"
                " a named measurement; add them, or raise unroll.steps"
            )
        if config.unroll.steps and config.sigmoid:
            raise InputError("an unrolled generator clips its layers; leave out --config.sigmoid")
        size = min(config.crop, config.size)
        check_input_names(task.input_name, sample_probe_parameters(task, size))
        if "task" in config and (config.unroll.steps or config.loss.reconstruction):
            check_differentiable(task, config.crop, bool(config.unroll.steps))

    return Recipe(
        summary=summary,
        signature_summary=f"takes {task.input_name}; gives {', '.join(names)}",
        defaults=defaults,
        **functions | ADVERSARIAL_FUNCTIONS,
        config_rules=ConfigRules(
            validate_config,
            list_path_keys(names),
            mutable_keys=("any_size",),
            input_keys=("any_size",),
            **create_code_rules(lambda _: [task]),
        ),
        options={"seed": SEED_OPTION},
    )


def create_config_recipe(config: Mapping[str, Any]) -> Recipe:
    """Return the recipe of the task that `config` holds, or that a stored `config` describes."""
    task = config["task"] if isinstance(config["task"], Task) else create_stub_task(config["task"])
    recipe = _create_task_recipe(task, "A Task of your own.", partial(defaults, task))
    module_rules = recipe.config_rules
    rules = module_rules._replace(
        describe_code=lambda config: {
            "task": compute_task_signature(config.task, config.crop),
            **module_rules.describe_code(config),
        },
        restore_code=lambda *configs: {
            **module_rules.restore_code(*configs),
            **restore_code(*configs),
        },
    )
    return recipe._replace(config_rules=rules)
