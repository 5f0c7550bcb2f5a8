"""Denoising triangle meshes with a learned bilateral filter or network."""

from ml_collections import ConfigDict

from imagine_jax.config_validation import check_ranges
from imagine_jax.recipes import ConfigRules, Recipe, import_functions
from imagine_jax.recipes.supervised_config import (
    get_restoration_defaults,
    validate_restoration_config,
)

__all__ = ["RECIPE", "defaults"]


def defaults() -> ConfigDict:
    """Return the default config, for clean meshes; see docs/recipes/denoise_mesh.md."""
    values = {
        **get_restoration_defaults("denoise_mesh", steps=4000, batch_size=4, example_count=256),
        "memory": {"mesh": ""},
        "crop": 512,
        "noise": {"least_edges": 0.02, "most_edges": 0.4},
    }
    config = ConfigDict(values).lock()
    config.min_crops, config.network.layers = 400, 4
    return config


def _validate_config(config: ConfigDict) -> None:
    neighbourhoods = {"network.neighbourhood": (0, 1), "filter.neighbourhood": (1, 1)}
    validate_restoration_config(
        config, {"crop": (16, 65536), "noise.least_edges": (0, 2), **neighbourhoods}
    )
    check_ranges(config, {"noise.most_edges": (max(config.noise.least_edges, 1e-3), 2)})


RECIPE = Recipe(
    summary="Remove noise from meshes, having learned from clean ones.",
    signature_summary="takes mesh; gives mesh",
    defaults=defaults,
    **import_functions(__name__),
    config_rules=ConfigRules(validate=_validate_config, path_keys=("memory.mesh", "data_dir")),
)
