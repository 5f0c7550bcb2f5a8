"""Consensus message passing: beliefs in the variables of a layered model."""

from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from imagine_jax.recipes import ConfigRules, Recipe, import_functions, import_lazily
from imagine_jax.recipes.configuration import get_run_defaults

if TYPE_CHECKING:
    from imagine_jax.messages import Layered

__all__ = ["RECIPE", "defaults", "inference_of"]

inference_of = import_lazily(f"{__name__}.predictor:inference_of")


def defaults(model: "str | Layered" = "face") -> ConfigDict:
    """Return the default config for `model`, a built-in name or a `Layered`.

    docs/recipes/consensus.md explains its keys.
    """
    from imagine_jax.messages import Growth  # Imported here to keep `imagine list` fast.

    values = {
        **get_run_defaults("consensus", steps=60, batch_size=100),
        "model": model,
        "inputs": "",
        "data_dir": "",
        "validate": False,
        "group_duplicates": True,
        "size": 0,
        "sigma": 0.0,
        "circle": {
            "points": 10,
            "x": 0.0,
            "y": 0.0,
            "centre_deviation": 1.0,
            "radius": 1.0,
            "radius_deviation": 0.3,
        },
        "source": "auto",
        "forest": Growth(leaf=0, ridge=0.0)._asdict(),
        "message": "auto",
        "iterations": 0,
        "test": {"problems": 500, "iterations": 50},
    }
    return ConfigDict(values).lock()


RECIPE = Recipe(
    summary="Infer a layered model's variables, such as a face's reflectance, normals and light.",
    signature_summary="takes image or points; gives beliefs",
    defaults=defaults,
    **import_functions(__name__),
    config_rules=ConfigRules(
        validate=import_lazily(f"{__name__}.training:validate_config"),
        path_keys=("inputs", "data_dir"),
        mutable_keys=("message", "iterations", "test"),
        describe_code=import_lazily(f"{__name__}.serialisation:describe_code"),
        restore_code=import_lazily(f"{__name__}.serialisation:restore_code"),
    ),
    keeps_freed_memory=True,
    has_checkpoints=False,
)
