"""Semantic segmentation by a small CNN with bilateral inception, on a pretrained backbone."""

from ml_collections import ConfigDict

from imagine_jax.recipes import ConfigRules, Recipe, import_lazily
from imagine_jax.recipes.configuration import set_backbone_defaults
from imagine_jax.recipes.supervised_config import get_labelling_defaults
from imagine_jax.storage.backbones import BACKBONE_KEY, DEFAULT_BACKBONE

__all__ = ["RECIPE", "defaults"]

_BACKBONE_DEFAULTS = {
    "steps": 1000,
    "batch_size": 8,
    "size": 224,
    "crop": 112,
    "min_crops": 200,
    "network.width": 32,
    "network.blocks": 0,
    "optimiser.learning_rate": 4e-3,
}


def defaults() -> ConfigDict:
    """Return the default config; see docs/recipes/segment.md."""
    values = {
        **get_labelling_defaults("segment", steps=3000, batch_size=4),
        BACKBONE_KEY: DEFAULT_BACKBONE,
        "spare": 0.1,
        "size": 240,
        "crop": 192,
        "min_crops": 2000,
        "network": {"width": 64, "blocks": 3, "kernels": (2, 6), "inception": True},
    }
    config = ConfigDict(values).lock()
    set_backbone_defaults(config, _BACKBONE_DEFAULTS)
    return config


RECIPE = Recipe(
    summary="Label each pixel of a photo, having learned from labelled ones.",
    signature_summary="takes image; gives probabilities, labels",
    defaults=defaults,
    load_dataset=import_lazily(f"{__name__}.dataset:load_dataset"),
    train_model=import_lazily(f"{__name__}.training:train_model"),
    get_signature=import_lazily("imagine_jax.inference.labelling.fields:get_segmenter_signature"),
    build_predictor=import_lazily(
        "imagine_jax.inference.labelling.segmentation:build_segmenter_predictor"
    ),
    build_evaluator=import_lazily(f"{__name__}.evaluation:build_evaluator"),
    config_rules=ConfigRules(
        validate=import_lazily(f"{__name__}.training:validate_config"),
        path_keys=("inputs", "labels", "data_dir"),
        input_keys=("unknown",),
    ),
)
