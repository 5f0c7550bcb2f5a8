"""In-painting: fill the holes in an image with its own texture, guided by any learned prior."""

import math
from typing import Any

from ml_collections import ConfigDict

from imagine_jax.config_validation import check_choices, check_ranges
from imagine_jax.inference import value_inputs
from imagine_jax.recipes import ConfigRules, Option, Recipe, import_functions, import_lazily
from imagine_jax.recipes.adversarial_config import (
    ADVERSARIAL_FUNCTIONS,
    SEED_OPTION,
    create_code_rules,
    get_adversarial_defaults,
    list_path_keys,
    validate_adversarial_config,
)

__all__ = ["RECIPE", "defaults", "get_mnist_config"]

VALUE_INPUTS = {
    "box": value_inputs.ValueInput(
        value_inputs.BOX_SYNTAX,
        "A rectangle to fill, with exclusive ends. Repeat it for several.",
        value_inputs.parse_boxes,
        value_inputs.validate_boxes,
        replaces="hole",
    ),
    "dilate": value_inputs.ValueInput(
        "PIXELS",
        "Grow the hole by this radius.",
        value_inputs.parse_radius,
        value_inputs.validate_radius,
    ),
}


def defaults() -> ConfigDict:
    """Return the default config, for a directory of photos; see docs/recipes/inpaint.md."""
    values = {
        "holes": "",
        "hole_background": "auto",
        "drawn_hole_share": 0.75,
        "task": {"guess": True, "constrain": True},
        "texture": {"enabled": True, "memory_count": 256},
    }
    config = ConfigDict({**get_adversarial_defaults("inpaint", ["image"]), **values})
    config.pairs.holes = ""
    return config.lock()


def get_mnist_config(benchmark: str) -> ConfigDict:
    """Return the config for digits with a central hole; `benchmark` is `mnist` or `mnist_5k`."""
    config = defaults()
    config.update_from_flattened_dict(
        {
            "benchmark": benchmark,
            "steps": 9000,
            "batch_size": 8,
            "drawn_hole_share": 0.0,
            "texture.enabled": False,
            "rehearsal.per_input": 5,
            "rehearsal.retrieved_share": 1.0,
            "rehearsal.power": 1.15,
            "rehearsal.log_floor": 0.0,
            "augment.flip": False,
            "augment.shift": 0.04,
            "augment.zoom": 0.1,
            "augment.turn_degrees": 10.0,
            "augment.shear": 0.15,
            "augment.tint": 0.0,
            "generator.widths": (16, 48),
            "generator.blocks": 2,
            "generator.patch": 2,
            "discriminator.widths": (16, 32),
            "discriminator.depths": (2,),
            "loss.adversarial": 0.00175,
            "loss.rehearsal": 1.0,
            "optimiser.weight_decay": 0.0,
            "optimiser.average_decay": 0.9995,
        }
    )
    return config


def _validate_config(config: ConfigDict) -> None:
    validate_adversarial_config(config)
    check_ranges(config, {"drawn_hole_share": (0, 1), "texture.memory_count": (0, math.inf)})
    check_choices(config, {"hole_background": ("auto", "black", "white")})


def _list_tasks(config: ConfigDict) -> list[Any]:
    """Return the tasks for colour and for grey memories."""
    build_task = import_lazily("imagine_jax.imagination.inpainting:build_inpainting_task")
    return [build_task(channel_count, **config.task) for channel_count in (3, 1)]


RECIPE = Recipe(
    summary="Fill holes in images with texture. Training on clean images improves the result.",
    signature_summary="takes image, hole; gives image",
    defaults=defaults,
    **ADVERSARIAL_FUNCTIONS | import_functions(__name__),
    config_rules=ConfigRules(
        validate=_validate_config,
        path_keys=(*list_path_keys(["image"]), "holes", "pairs.holes"),
        untrained_keys=("texture.enabled",),
        **create_code_rules(_list_tasks),
    ),
    options={
        "invert_hole": Option(
            None, "The mask's background is white. --noinvert_hole confirms a large hole."
        ),
        "seed": SEED_OPTION,
    },
    value_inputs=VALUE_INPUTS,
)
