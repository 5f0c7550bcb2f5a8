"""Denoising images with a learned bilateral filter or network."""

from ml_collections import ConfigDict

from imagine_jax.config_validation import check_ranges
from imagine_jax.recipes import ConfigRules, Recipe, import_functions
from imagine_jax.recipes.supervised_config import (
    get_restoration_defaults,
    validate_restoration_config,
)

__all__ = ["RECIPE", "defaults"]


def defaults() -> ConfigDict:
    """Return the default config, for a directory of clean photos; see docs/recipes/denoise.md."""
    values = {
        **get_restoration_defaults("denoise", steps=5000, batch_size=4),
        "memory": {"image": ""},
        "grey": False,
        "crop": 64,
        "noise": {"least_levels": 3.0, "most_levels": 35.0},
    }
    return ConfigDict(values).lock()


def _validate_config(config: ConfigDict) -> None:
    validate_restoration_config(config, {"crop": (4, 512), "noise.least_levels": (0, 255)})
    check_ranges(config, {"noise.most_levels": (config.noise.least_levels, 255)})


RECIPE = Recipe(
    summary="Remove noise from images, having learned from clean ones.",
    signature_summary="takes image; gives image",
    defaults=defaults,
    **import_functions(__name__),
    config_rules=ConfigRules(validate=_validate_config, path_keys=("memory.image", "data_dir")),
)
