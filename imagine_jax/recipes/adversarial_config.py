"""The config keys of the imagination priors. docs/how-to/training.md explains each."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ml_collections import ConfigDict, config_dict

from imagine_jax.config_validation import Ranges, check_ranges
from imagine_jax.errors import InputError
from imagine_jax.recipes import Option, configuration, import_lazily, user_modules
from imagine_jax.runtime.sharding import select_shardings

# The fields of `Recipe` that all priors share.
ADVERSARIAL_FUNCTIONS: dict[str, Any] = {
    "train_model": import_lazily("imagine_jax.training.adversarial:train_adversarial"),
    "retrieve_neighbours": import_lazily("imagine_jax.training.adversarial:retrieve_neighbours"),
}
SEED_OPTION = Option(0, "The seed of any random part of a result, and of --samples=N.")

_RANGES: Ranges = {
    "size": (1, 1024),
    "min_crops": (1, math.inf),
    "pretrain_steps": (0, math.inf),
    "noise.deviation": (0, 1),
    "noise.steps": (1, math.inf),
    "adapt.steps": (0, math.inf),
    "adapt.learning_rate": (0, 1),
    "retrieval.again_every": (0, math.inf),
    "generator.leak": (0, 1),
    "crop": (1, math.inf),
    "retrieval.k": (1, math.inf),
    "rehearsal.per_input": (1, math.inf),
    "rehearsal.retrieved_share": (0, 1),
    "rehearsal.power": (1, 2),
    "rehearsal.log_floor": (0, 1),
    "augment.shift": (0, 1),
    "augment.zoom": (0, 3),
    "augment.turn_degrees": (0, 180),
    "augment.shear": (0, 3),
    "augment.tint": (0, 3),
    "generator.widths": (1, math.inf),
    "generator.patch": (1, math.inf),
    "generator.blocks": (0, math.inf),
    "discriminator.widths": (1, math.inf),
    "loss.reconstruction": (0, math.inf),
    "loss.adversarial": (0, math.inf),
    "loss.rehearsal": (0, math.inf),
    "loss.imitation": (0, math.inf),
}


def validate_adversarial_config(config: ConfigDict) -> None:
    """Raise `InputError` if `config` has a value with which no prior can train."""
    depths = {"discriminator.depths": (1, len(config.discriminator.widths))}
    refiner = {f"refiner.{key}": _RANGES[f"generator.{key}"] for key in config.get("refiner", ())}
    check_ranges(config, {**_RANGES, **depths, **refiner})
    select_shardings(config.batch_size)  # It rejects a batch that the processes cannot split.
    if not any(config.loss.values()):
        raise InputError("every --config.loss weight is 0; raise at least one")
    if config.discriminator_module is not None and not config.loss.adversarial:
        raise InputError(
            "config.discriminator_module is unused, since --config.loss.adversarial is 0; raise"
            " that weight, for example to 0.001, or remove the module"
        )
    _check_adaptation(config)


def _check_adaptation(config: Mapping[str, Any] | ConfigDict) -> None:
    if config["adapt"]["steps"] and config.get("unroll", {}).get("steps"):
        raise InputError(
            "an unrolled generator cannot adapt: its data-consistency steps already fit each input;"
            " leave out --adapt and --config.adapt.steps"
        )


def create_code_rules(list_tasks: user_modules.ListTasks) -> dict[str, Any]:
    """Return the fields of `ConfigRules` for a user's modules, in a prior with `list_tasks`."""

    def restore_code(stored_config: Mapping[str, Any], config: ConfigDict | None) -> dict[str, Any]:
        _check_adaptation(stored_config)
        return user_modules.restore_modules(stored_config, config)

    describe_code = partial(user_modules.describe_modules, list_tasks)
    return {"describe_code": describe_code, "restore_code": restore_code}


def list_path_keys(layers: Sequence[str]) -> tuple[str, ...]:
    """Return the config keys that name directories, for a task with `layers`."""
    layer_keys = [f"{group}.{layer}" for group in ("memory", "pairs") for layer in layers]
    return "inputs", "pairs.inputs", "data_dir", *layer_keys


def get_adversarial_defaults(recipe: str, layers: Sequence[str]) -> dict[str, Any]:
    """Return the keys of a `recipe` with `layers`, with values for images of about 128 pixels."""
    return {
        **configuration.get_training_defaults(recipe, steps=5000, batch_size=2),
        "memory": dict.fromkeys(layers, ""),
        "inputs": "",
        "pairs": dict.fromkeys(("inputs", *layers), ""),
        "pretrain_steps": 300,
        "benchmark": "",
        "data_dir": "",
        "validate": False,
        "group_duplicates": True,
        "size": 128,
        "min_crops": 2000,
        "crop": 64,
        "retrieval": {"k": 10, "random": False, "exclude_own": True, "again_every": 0},
        "noise": {"deviation": 0.0, "steps": 1000},
        "adapt": {"steps": 0, "learning_rate": 1e-5},
        "rehearsal": {"per_input": 15, "retrieved_share": 0.0, "power": 2.0, "log_floor": 3e-4},
        "augment": {
            "flip": True,
            "shift": 0.25,
            "zoom": 0.3,
            "turn_degrees": 20.0,
            "shear": 0.0,
            "tint": 0.15,
            "quarter_turns": False,
        },
        "generator": {
            "widths": (48, 96, 128),
            "patch": 4,
            "blocks": 1,
            "residual": True,
            "one_decoder": True,
            "leak": 0.0,
            "batch_norm": False,
            "init_std": 0.0,
        },
        **{key: config_dict.placeholder(object) for key in user_modules.MODULE_KEYS},
        "sigmoid": False,
        "discriminator": {
            "widths": (16, 32, 64),
            "depths": (2, 3),
            "whole_image": False,
            "batch_norm": False,
            "init_std": 0.0,
        },
        "loss": {"reconstruction": 0.1, "adversarial": 0.001, "rehearsal": 0.02, "imitation": 0.0},
        "optimiser": {
            "muon": True,
            "learning_rate": 2e-3,
            "b1": 0.8,
            "b2": 0.99,
            "weight_decay": 0.2,
            "warmup_steps": 50,
            "average_decay": 0.999,
        },
    }


def get_refiner_defaults() -> dict[str, Any]:
    """Return the group `refiner`, which describes the second network of a task with `refine`."""
    return {"widths": (24, 48, 64), "patch": 2, "blocks": 1}


def use_paper_recipe(config: ConfigDict, widths: tuple[int, ...], learning_rate: float) -> None:
    """Give `config` the paper's networks and losses, with `widths` and `learning_rate`."""
    config.generator.update(widths=widths, patch=1, blocks=0, residual=False)
    config.generator.update(one_decoder=False, leak=0.2)
    config.sigmoid = True
    config.discriminator.update(widths=(16, 32, 64, 64), depths=(4,))
    for network in (config.generator, config.discriminator):
        network.update(batch_norm=True, init_std=0.02)
    config.loss.rehearsal = 0.0
    config.optimiser.update(muon=False, learning_rate=learning_rate, b1=0.5, b2=0.999)
    config.optimiser.update(weight_decay=0.0, warmup_steps=0, average_decay=0.0)
