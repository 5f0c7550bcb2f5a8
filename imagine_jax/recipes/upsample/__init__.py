"""Joint bilateral upsampling of depth or colour."""

from ml_collections import ConfigDict

from imagine_jax.config_validation import Ranges
from imagine_jax.recipes import ConfigRules, Recipe, import_functions
from imagine_jax.recipes.supervised_config import (
    get_restoration_defaults,
    validate_restoration_config,
)

__all__ = ["RECIPE", "defaults"]

SIGMA_RANGES: Ranges = {
    f"{group}.sigma_{unit}": (0.01, 1e6)
    for group in ("depth", "colour")
    for unit in ("cells", "levels")
}


def defaults() -> ConfigDict:
    """Return the default config; see docs/recipes/upsample.md."""
    values = {
        **get_restoration_defaults("upsample", steps=4000, batch_size=4, example_count=256),
        "memory": {"sharp": "", "guide": ""},
        "factor": 8,
        "crop": 10,
        "zero_is_unknown": True,
        "depth": {"sigma_cells": 0.5, "sigma_levels": 16.0},
        "colour": {"sigma_cells": 0.5, "sigma_levels": 32.0},
    }
    return ConfigDict(values).lock()


def _validate_config(config: ConfigDict) -> None:
    validate_restoration_config(config, SIGMA_RANGES | {"factor": (2, 16), "crop": (2, 64)})


RECIPE = Recipe(
    summary="Enlarge depth or colour along the edges of a sharp guide.",
    signature_summary="takes values, guide; gives values",
    defaults=defaults,
    **import_functions(__name__),
    config_rules=ConfigRules(
        validate=_validate_config,
        path_keys=("memory.sharp", "memory.guide", "data_dir"),
        untrained_keys=("zero_is_unknown", "depth", "colour"),
        input_keys=("zero_is_unknown",),
    ),
)
