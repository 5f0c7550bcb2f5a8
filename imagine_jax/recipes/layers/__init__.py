"""Figure-ground layers: cut an object out, and complete the background behind it."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from imagine_jax.config_validation import check_ranges
from imagine_jax.errors import InputError
from imagine_jax.inference import value_inputs
from imagine_jax.recipes import ConfigRules, Recipe, import_functions, import_lazily
from imagine_jax.recipes.adversarial_config import (
    ADVERSARIAL_FUNCTIONS,
    SEED_OPTION,
    create_code_rules,
    get_adversarial_defaults,
    get_refiner_defaults,
    list_path_keys,
    validate_adversarial_config,
)
from imagine_jax.recipes.configuration import check_unused_with_backbone, set_backbone_defaults
from imagine_jax.recipes.user_modules import MODULE_KEYS
from imagine_jax.storage.backbones import DEFAULT_BACKBONE, NO_BACKBONE
from imagine_jax.storage.saved_model import SavedModel

if TYPE_CHECKING:
    from imagine_jax.data.dataset import DatasetSplits
    from imagine_jax.inference.predictor import Predictor
    from imagine_jax.training.run import Run

__all__ = ["RECIPE", "chairs", "defaults"]

_log = logging.getLogger(__name__)

VALUE_INPUTS = {
    "box": value_inputs.ValueInput(
        value_inputs.BOX_SYNTAX,
        "A rectangle around the object, with exclusive ends. Repeat it for several.",
        value_inputs.parse_boxes,
        value_inputs.validate_boxes,
    ),
    "points": value_inputs.ValueInput(
        value_inputs.POINT_SYNTAX,
        "A pixel inside the object, or with `out` outside it. Repeat it for several.",
        value_inputs.parse_points,
        value_inputs.validate_points,
    ),
}
# The benchmarks of real photos, which need a backbone.
PHOTO_BENCHMARKS = "pets", "duts"

_LAYERS = ("foreground", "background")
_BACKBONE_DEFAULTS = {
    "steps": 700,
    "batch_size": 8,
    "save_every": 350,
    "evaluate_every": 350,
    "optimiser.average_decay": 0.99,
    "object.smallest": 0.45,
    "object.largest": 1.0,
}
_DECODER_DEFAULTS = {"composites": 1000, "decoder.width": 64, "decoder.saliency": True}
# The keys and groups that only the adversarial networks use.
UNUSED_WITH_BACKBONE = (
    *("crop", "size", "min_crops", "plain", "rendered_pairs", "pretrain_steps", "sigmoid"),
    *("generator", "refiner", "discriminator", "loss", "noise", "adapt", "rehearsal"),
    *("retrieval.exclude_own", "retrieval.again_every", "edges.upsample"),
    *("augment.shift", "augment.zoom", "augment.shear", "augment.quarter_turns"),
    *MODULE_KEYS,
)
_FUNCTIONS = import_functions(__name__)


def defaults() -> ConfigDict:
    """Return the default config, which uses a pretrained backbone; see docs/recipes/layers.md."""
    values = {
        "backbone": DEFAULT_BACKBONE,
        "composites": _DECODER_DEFAULTS["composites"],
        "decoder": {key: _DECODER_DEFAULTS[f"decoder.{key}"] for key in ("width", "saliency")},
        "detections": "",
        "plain": False,
        "rendered_pairs": 0,
        "edges": {"crf": True, "upsample": True},
        "texture": {"enabled": True},
        "refiner": get_refiner_defaults(),
        "object": {"smallest": 0.35, "largest": 0.95, "overhang": 0.1},
    }
    config = ConfigDict({**get_adversarial_defaults("layers", _LAYERS), **values})
    config.update(steps=10000, save_every=2500, batch_size=1)
    config.augment.update(turn_degrees=5.0, zoom=0.15, shift=0.0, shear=0.1, tint=0.3)
    config.generator.update(widths=(16, 32, 64, 96), patch=1)
    config.loss.update(reconstruction=1.0, adversarial=0.001, rehearsal=1.0)
    config.optimiser.weight_decay = 0.1
    set_backbone_defaults(config, _BACKBONE_DEFAULTS)
    return config.lock()


def chairs() -> ConfigDict:
    """Return the benchmark's config: a chair spans 15/16 of an image 40 to 60 pixels wide."""
    config = defaults()
    config.update(benchmark="chairs", backbone=NO_BACKBONE)
    config.texture.enabled = False  # The benchmark scores PSNR, which a smooth estimate maximises.
    config.object.update(smallest=15 / 16 * 40 / 64, largest=15 / 16 * 60 / 64, overhang=0.0)
    return config


def _validate_config(config: ConfigDict) -> None:
    check_unused_with_backbone(config, UNUSED_WITH_BACKBONE)
    validate_adversarial_config(config)
    check_ranges(config, {"crop": (4, 400), "rendered_pairs": (0, 10**4)})
    check_ranges(config, {"composites": (1, 10**5), "decoder.width": (1, 1024)})
    sizes = {"object.smallest": (0.01, config.object.largest), "object.largest": (0.01, 2)}
    check_ranges(config, {**sizes, "object.overhang": (0, 0.5)})
    if config.detections and not config.inputs:
        raise InputError("--config.detections describes inputs; add --config.inputs=DIR")
    if config.backbone == NO_BACKBONE:
        _check_config_without_backbone(config)
    elif not config.benchmark:
        _check_data_combination(config)


def _check_config_without_backbone(config: ConfigDict) -> None:
    fix = f"leave out --config.backbone={NO_BACKBONE}"
    for key, default in _DECODER_DEFAULTS.items():
        if config[key] != default:
            raise InputError(f"--config.{key} has no effect without a backbone; omit it, or {fix}")
    if config.benchmark in PHOTO_BENCHMARKS:
        raise InputError(f"the benchmark {config.benchmark} needs a backbone; {fix}")
    fix = f"or {fix}, since a backbone does not need it"
    if config.pairs.inputs and config.pairs.foreground and not config.pairs.background:
        raise InputError(f"the pairs are incomplete; add --config.pairs.background=DIR, {fix}")
    if config.memory.foreground and not (config.memory.background or config.benchmark):
        raise InputError(f"there are no scenes; set --config.memory.background=DIR, {fix}")


def _check_data_combination(config: ConfigDict) -> None:
    has_backgrounds = config.memory.background or config.inputs
    if config.memory.foreground and not has_backgrounds:
        raise InputError(
            "the cut-outs need backgrounds; add photos as --config.inputs=DIR, or scenes as"
            " --config.memory.background=DIR"
        )
    if not config.memory.foreground and not any(config.pairs.values()):
        raise InputError(
            "there is no training data; set --config.memory.foreground=DIR, or"
            " --config.pairs.inputs=DIR and --config.pairs.foreground=DIR"
        )
    if not config.memory.foreground and has_backgrounds:
        key = "inputs" if config.inputs else "memory.background"
        raise InputError(
            f"--config.{key} is used only with cut-outs; add --config.memory.foreground=DIR, or"
            " train on the pairs alone"
        )


def _list_tasks(config: ConfigDict) -> list[Any]:
    check_unused_with_backbone(config, MODULE_KEYS)
    build_task = import_lazily("imagine_jax.imagination.figure_ground:build_figure_ground_task")
    return [build_task(config.plain)]


def _build_predictor(model: SavedModel) -> "Predictor":
    if model.config["backbone"] == NO_BACKBONE and not model.arrays:
        raise InputError(
            f"layers needs training with --config.backbone={NO_BACKBONE}; leave that out, or run"
            " `imagine train` and name its workdir"
        )
    if model.config["backbone"] != NO_BACKBONE and model.config["adapt"]["steps"]:
        raise InputError("a model with a backbone cannot adapt; leave out --adapt")
    predictor: Predictor = _FUNCTIONS["build_predictor"](model)
    return predictor


def _retrieve_neighbours(run: "Run", dataset: "DatasetSplits") -> list[Path]:
    if run.config.backbone == NO_BACKBONE:
        return list(ADVERSARIAL_FUNCTIONS["retrieve_neighbours"](run, dataset))
    _log.info("The files are decoded. With a backbone, `imagine train` does the retrieval itself")
    return []


_FUNCTION_OVERRIDES: dict[str, Any] = {
    "get_signature": import_lazily(f"{__name__}.signature:get_signature"),
    "build_predictor": _build_predictor,
    "retrieve_neighbours": _retrieve_neighbours,
}
RECIPE = Recipe(
    summary="Cut an object out and complete what is behind it. Training improves the result.",
    signature_summary="takes image, optional scribbles; gives alpha, foreground, background",
    defaults=defaults,
    **_FUNCTIONS | _FUNCTION_OVERRIDES,
    config_rules=ConfigRules(
        _validate_config,
        (*list_path_keys(_LAYERS), "detections"),
        mutable_keys=("edges",),
        untrained_keys=("backbone", "edges.crf", "texture"),
        **create_code_rules(_list_tasks),
    ),
    options={"seed": SEED_OPTION},
    value_inputs=VALUE_INPUTS,
)
