"""Intrinsic images: split a photo into albedo and shading."""

from ml_collections import ConfigDict

from imagine_jax.config_validation import check_ranges
from imagine_jax.recipes import ConfigRules, Option, Recipe, import_functions, import_lazily
from imagine_jax.recipes.adversarial_config import (
    ADVERSARIAL_FUNCTIONS,
    SEED_OPTION,
    create_code_rules,
    get_adversarial_defaults,
    list_path_keys,
    validate_adversarial_config,
)

__all__ = ["RECIPE", "defaults"]

_LAYERS = ("albedo", "shading")
_build_task = import_lazily("imagine_jax.imagination.intrinsic:build_intrinsic_task")


def defaults() -> ConfigDict:
    """Return the default config, for a few memories; docs/recipes/intrinsic.md explains it."""
    values = {
        "linear": False,
        "plain": False,
        "procedural": {"albedo": 0.5, "shading": 0.0},
        "edges": {"upsample": True},
    }
    config = ConfigDict({**get_adversarial_defaults("intrinsic", _LAYERS), **values})
    config.update(steps=5000, save_every=2500, batch_size=1, size=96, min_crops=1000)
    config.augment.update(turn_degrees=180.0, zoom=0.3, shift=0.1, shear=0.2, tint=0.3)
    config.generator.update(widths=(24, 48, 64, 96), patch=2)
    config.loss.update(reconstruction=10.0, adversarial=0.005, rehearsal=1.0)
    config.optimiser.weight_decay = 0.1
    return config.lock()


def _validate_config(config: ConfigDict) -> None:
    validate_adversarial_config(config)
    check_ranges(config, {f"procedural.{name}": (0, 1) for name in _LAYERS})


RECIPE = Recipe(
    summary="Split images into albedo and shading, having learned from unpaired examples of each.",
    signature_summary="takes image, optional valid; gives albedo, shading",
    defaults=defaults,
    **import_functions(__name__) | ADVERSARIAL_FUNCTIONS,
    config_rules=ConfigRules(
        _validate_config,
        list_path_keys(_LAYERS),
        mutable_keys=("edges",),
        **create_code_rules(lambda config: [_build_task(config.plain)]),
    ),
    options={
        "linear": Option(False, "The files hold linear light, not sRGB, and so will the results."),
        "seed": SEED_OPTION,
    },
)
