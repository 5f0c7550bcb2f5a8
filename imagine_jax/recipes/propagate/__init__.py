"""Video propagation: the first frame's mask, labels or colours, propagated through a clip."""

from ml_collections import ConfigDict

from imagine_jax.recipes import ConfigRules, Option, Recipe, import_functions, import_lazily
from imagine_jax.recipes.supervised_config import get_labelling_defaults

__all__ = ["RECIPE", "defaults", "follow"]

follow = import_lazily(f"{__name__}.predictor:follow")


def defaults() -> ConfigDict:
    """Return the default config; see docs/recipes/propagate.md."""
    values = {
        **get_labelling_defaults("propagate", steps=2400, batch_size=4),
        "use": "auto",
        "flow": True,
        "history": 3,
        "size": {"object": 160, "frame": 256},
        "segmenter": "",
        "crop": 128,
        "frames": 30,
        "stage": {"steps": 300, "examples": 450, "kept": 4},
        "network": {"width": 32, "bilateral": True},
        "fold": -1,
        "folds": 3,
    }
    return ConfigDict(values).lock()


RECIPE = Recipe(
    summary="Propagate the first frame's object masks, labels or colours through a clip.",
    signature_summary="takes frames, first; gives values",
    defaults=defaults,
    **import_functions(__name__),
    config_rules=ConfigRules(
        validate=import_lazily(f"{__name__}.config:validate_config"),
        path_keys=("inputs", "labels", "segmenter", "data_dir"),
        untrained_keys=("use", "flow", "history", "size", "unknown"),
        input_keys=("unknown",),
    ),
    options={"fps": Option(24.0, "The overlay's frame rate, for a directory of frames.")},
    keeps_freed_memory=True,
)
