"""A dense CRF: aligning rough labels or probabilities with the edges of a photo."""

from ml_collections import ConfigDict

from imagine_jax.recipes import ConfigRules, Recipe, import_functions, import_lazily
from imagine_jax.recipes.supervised_config import get_labelling_defaults, get_tuning_defaults

__all__ = ["RECIPE", "defaults"]


def defaults() -> ConfigDict:
    """Return the default config, whose untrained values are those of pydensecrf's README.

    docs/recipes/crf.md explains its keys.
    """
    values = {
        **get_labelling_defaults("crf", steps=500, batch_size=2),
        **get_tuning_defaults(example_count=512),
        "network": "",
        "probabilities": "",
        "points": 20_000,
        "loose": False,
        "iterations": 5,
        "confidence": 0.7,
        "spatial": {"sigma_px": 3.0, "weight": 3.0},
        "bilateral": {"sigma_px": 80.0, "sigma_levels": 13.0, "weight": 10.0},
    }
    config = ConfigDict(values).lock()
    config.optimiser.update(
        muon=False, learning_rate=5e-3, weight_decay=0.5, warmup_steps=10, average_decay=0.98
    )
    return config


RECIPE = Recipe(
    summary="Align rough labels, or a network's probabilities, with a photo's edges.",
    signature_summary="takes image, probabilities or labels; gives probabilities, labels",
    defaults=defaults,
    **import_functions(__name__),
    config_rules=ConfigRules(
        validate=import_lazily(f"{__name__}.training:validate_config"),
        path_keys=("inputs", "labels", "probabilities", "network", "data_dir"),
        untrained_keys=("iterations", "confidence", "unknown", "spatial", "bilateral"),
        input_keys=("unknown",),
    ),
)
