"""The config keys of the recipes that learn from pairs. docs/how-to/paired.md explains each."""

import math
from typing import Any

from ml_collections import ConfigDict

from imagine_jax.config_validation import Ranges, check_choices, check_ranges
from imagine_jax.recipes import configuration

MODELS = "network", "filter"

TUNING_RANGES: Ranges = {
    "tuning.steps": (0, math.inf),
    "tuning.learning_rate": (0, 1),
    "filter.neighbourhood": (1, 2),
    "filter.examples": (1, math.inf),
    "filter.most_mib": (1, math.inf),
}
_RESTORATION_RANGES: Ranges = {
    **TUNING_RANGES,
    "min_crops": (1, math.inf),
    "network.layers": (1, 16),
    "network.width": (3, math.inf),
    "network.neighbourhood": (0, 2),
}


def get_supervised_defaults(recipe: str, steps: int, batch_size: int) -> dict[str, Any]:
    """Return the keys of any supervised `recipe`, with the values `steps` and `batch_size`."""
    return {
        **configuration.get_training_defaults(recipe, steps, batch_size),
        "benchmark": "",
        "data_dir": "",
        "validate": False,
        "group_duplicates": True,
        "optimiser": {
            "muon": True,
            "learning_rate": 2e-3,
            "b1": 0.9,
            "b2": 0.99,
            "weight_decay": 0.05,
            "warmup_steps": 50,
            "average_decay": 0.995,
        },
    }


def get_tuning_defaults(example_count: int) -> dict[str, Any]:
    """Return the keys for tuning a Gaussian, then learning taps on `example_count` lattices."""
    return {
        "tuning": {"steps": 150, "learning_rate": 0.05},
        "filter": {"neighbourhood": 1, "examples": example_count, "most_mib": 2048},
    }


def get_restoration_defaults(
    recipe: str, steps: int, batch_size: int, example_count: int = 512
) -> dict[str, Any]:
    """Return the keys of a `recipe` that learns one filter or a bilateral network.

    `steps` and `batch_size` set the keys of those names; `example_count` sets `filter.examples`.
    """
    return {
        **get_supervised_defaults(recipe, steps, batch_size),
        **get_tuning_defaults(example_count),
        "min_crops": 1000,
        "model": MODELS[0],
        "network": {"layers": 2, "width": 48, "neighbourhood": 0, "bilateral": True},
    }


def validate_restoration_config(config: ConfigDict, ranges: Ranges) -> None:
    """Check the keys of `get_restoration_defaults` in `config`, and the recipe's `ranges`."""
    check_ranges(config, _RESTORATION_RANGES | ranges)
    check_choices(config, {"model": MODELS})


def get_labelling_defaults(recipe: str, steps: int, batch_size: int) -> dict[str, Any]:
    """Return the keys of a `recipe` that learns from label files, with `steps` and `batch_size`."""
    defaults = get_supervised_defaults(recipe, steps, batch_size)
    return {**defaults, "inputs": "", "labels": "", "unknown": "auto"}
