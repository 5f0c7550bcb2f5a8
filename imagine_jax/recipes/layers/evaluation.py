"""Scoring figure-ground layers on labelled photos, or on composites of held-out cut-outs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.adversarial import cutouts
from imagine_jax.data.adversarial.figure_ground import (
    CUTOUTS,
    MASK_ROLE,
    PAIRS,
    PHOTOS,
    SCENES,
    FigureGroundDataset,
    HeldOutRecords,
    LabelledPhotos,
)
from imagine_jax.data.adversarial.synthesis import render_pairs
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile
from imagine_jax.evaluation.adversarial import figure_ground, memories
from imagine_jax.evaluation.evaluator import (
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    ExampleLoader,
    LabelledFiles,
    Purpose,
)
from imagine_jax.evaluation.gallery import GALLERY_COLUMNS
from imagine_jax.evaluation.held_out import select_held_out_records
from imagine_jax.evaluation.labelled_files import list_labelled_examples
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.image.conversion import dequantise_image, quantise_image, split_alpha
from imagine_jax.imagination.figure_ground import build_figure_ground_task
from imagine_jax.inference.predictor import Arrays, Predictor, bind_predictor
from imagine_jax.inference.signature import Field
from imagine_jax.io import codecs
from imagine_jax.io.images import read_image
from imagine_jax.io.masks import read_matte
from imagine_jax.lazy_arrays import map_rows
from imagine_jax.recipes.configuration import override_texture
from imagine_jax.recipes.layers import RECIPE
from imagine_jax.recipes.layers.signature import get_signature, validate_prompts
from imagine_jax.saliency import INPUT_PX
from imagine_jax.storage.backbones import NO_BACKBONE
from imagine_jax.storage.saved_model import SavedModel

_log = logging.getLogger(__name__)

_MAX_EXAMPLES = 1000
_EXAMPLES_PER_MEMORY = 10
# A model with a backbone is far slower for each example, so it is scored on fewer.
_MAX_BACKBONE_COMPOSITES, _BACKBONE_VALIDATION_COUNT = 48, 16
# Validation downsamples a photo whose longer axis exceeds this.
_VALIDATION_MAX_PX = 640
# An example has this further input if its truth is alpha alone, which texture does not change.
_SKIPS_TEXTURE = "skips_texture"


def build_evaluator(model: SavedModel, dataset: DatasetSplits | None) -> Evaluator:
    """Return the evaluator of `model`, on the held-out examples of `dataset`."""
    config = ConfigDict(model.config)
    diameter = min((config.object.smallest + config.object.largest) / 2, 1)

    def cut_out_ellipse(image: np.ndarray, **_: Any) -> dict[str, np.ndarray]:
        return figure_ground.cut_out_ellipse(image, diameter)

    evaluator = memories.build_memory_evaluator(
        model,
        dataset,
        _build_scoring_predictor(model),
        baselines={"ellipse": cut_out_ellipse},
        render_examples=partial(render_examples, config),
        list_file_examples=partial(_list_file_examples, model),
        compute_metrics=figure_ground.compute_metrics,
        reduce_metrics=figure_ground.reduce_metrics,
        convert_for_display=figure_ground.convert_for_display,
    )
    if config.backbone == NO_BACKBONE:
        return evaluator

    def add_photo_gallery(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
        if not (dataset and purpose == "report" and config.inputs):
            return result
        records = subsample_evenly(
            dataset.load_training_data().arrays.photos["image"], GALLERY_COLUMNS
        )
        inputs = [{"image": dequantise_image(x), _SKIPS_TEXTURE: True} for x in records]
        assert evaluator.render_images
        return memories.add_input_gallery(
            result, inputs, evaluator.predict, evaluator.render_images
        )

    return evaluator._replace(
        baselines={"grabcut": run_grabcut},
        list_examples=partial(_list_backbone_examples, model, dataset),
        extend_result=add_photo_gallery,
    )


def run_grabcut(**inputs: Any) -> dict[str, np.ndarray]:
    """Return the layers that GrabCut finds for `inputs`, an `image` and any prompts."""
    return figure_ground.cut_out_grabcut(inputs["image"], *validate_prompts(inputs))


def _disable_texture(model: SavedModel) -> SavedModel:
    return model._replace(config=override_texture(model.config, False))


def _build_scoring_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, without texture for an example with `_SKIPS_TEXTURE`."""
    predictor = RECIPE.build_predictor(model)
    build_smooth_predictor = cache(lambda: RECIPE.build_predictor(_disable_texture(model)))

    def finish_example(inputs: Arrays, *arguments: Any) -> Any:
        selected = build_smooth_predictor() if _SKIPS_TEXTURE in inputs else predictor
        assert selected.finish_example
        return selected.finish_example(inputs, *arguments)

    return predictor._replace(finish_example=finish_example)


def _mark_alpha_example(example: EvaluationExample) -> EvaluationExample:
    if len(example.truth) > 1:
        return example
    return example._replace(inputs={**example.inputs, _SKIPS_TEXTURE: True})


def _convert_file_example(example: EvaluationExample) -> EvaluationExample:
    return _mark_alpha_example(figure_ground.convert_file_example(example))


def _list_file_examples(model: SavedModel, files: LabelledFiles) -> list[ExampleLoader]:
    signature = get_signature(model)
    matte = Field(codecs.IMAGE._replace(decode=lambda path, _: codecs.Decoded(read_matte(path))))
    signature = signature._replace(outputs={**signature.outputs, "alpha": matte})
    return list_labelled_examples(signature, files, _convert_file_example, default_output="alpha")


def _list_backbone_examples(
    model: SavedModel, dataset: FigureGroundDataset | None, purpose: Purpose, seed: int
) -> list[ExampleLoader]:
    """Return the labelled photos that `dataset` holds out from `model`, or else composites."""
    assert dataset
    held_out = dataset.evaluation
    if isinstance(held_out, HeldOutRecords):
        if PAIRS not in held_out.records:
            return _render_backbone_examples(model, held_out.records, purpose, seed)
        indices = select_held_out_records(held_out.records[PAIRS], model)["photo"]
        files = [held_out.pair_files[index] for index in indices]
        held_out = LabelledPhotos(files, files)
    is_validation = purpose == "validation"
    validation_files = subsample_evenly(held_out.validation, _BACKBONE_VALIDATION_COUNT)
    load_example = partial(_load_labelled_photo, held_out.read_alpha, is_validation)
    return [
        partial(load_example, x) for x in (validation_files if is_validation else held_out.test)
    ]


def _load_labelled_photo(
    read_alpha: Callable[[Path], np.ndarray], is_validation: bool, file: SourceFile
) -> EvaluationExample:
    image = dequantise_image(read_image(file.path).pixels)
    alpha_path, background_path = file.paired_paths[MASK_ROLE], file.paired_paths.get("background")
    truth = {"alpha": read_alpha(alpha_path)}
    codecs.check_same_size(file.path, image, alpha_path, truth["alpha"])
    if is_validation:
        image = figure_ground.shrink_image(image, _VALIDATION_MAX_PX)
        truth["alpha"] = figure_ground.shrink_image(truth["alpha"], _VALIDATION_MAX_PX)
    elif background_path:
        truth["background"] = dequantise_image(read_image(background_path).pixels)
        codecs.check_same_size(file.path, image, background_path, truth["background"])
    return _convert_file_example(EvaluationExample({"image": image}, truth, path=file.path))


def _render_backbone_examples(
    model: SavedModel, records: Mapping[str, Records], purpose: Purpose, seed: int
) -> list[ExampleLoader]:
    """Return composites of the held-out cut-outs in `records`, on its scenes or its photos."""
    is_validation, has_scenes = purpose == "validation", SCENES in records
    if not is_validation:
        _log.info("Scoring composites, which overstate the accuracy on real photos")
    objects = select_held_out_records(records[CUTOUTS], model)
    objects = objects.with_columns(image=map_rows(cutouts.pad_tight_cutouts, objects["image"]))
    scenes = select_held_out_records(records[SCENES if has_scenes else PHOTOS], model)
    memory = {CUTOUTS: objects, SCENES: scenes if has_scenes else _remove_objects(model, scenes)}
    max_count = _BACKBONE_VALIDATION_COUNT if is_validation else _MAX_BACKBONE_COMPOSITES
    config = ConfigDict(model.config)
    examples = _render_composites(config, memory, seed, INPUT_PX, max_count)
    if has_scenes and not is_validation:
        return examples

    def keep_alpha(load_example: ExampleLoader) -> EvaluationExample:
        example = load_example()
        return _mark_alpha_example(example._replace(truth={"alpha": example.truth["alpha"]}))

    return [partial(keep_alpha, load_example) for load_example in examples]


def _remove_objects(model: SavedModel, photos: Records) -> Records:
    """Return a few `photos` without their own objects, which a composite's truth would lack.

    The untrained counterpart of `model` removes them, so every step is scored on equal examples.
    """
    photos = photos.subsample(_BACKBONE_VALIDATION_COUNT * INPUT_PX**2)
    predict = bind_predictor(RECIPE.build_predictor(_disable_texture(model)._replace(arrays={})))
    backgrounds = [predict(image=dequantise_image(x))["background"] for x in photos["image"]]
    return photos.with_columns(image=quantise_image(np.stack(backgrounds), np.uint8))


def render_examples(
    config: ConfigDict, memory: Mapping[str, Records], seed: int
) -> Sequence[ExampleLoader]:
    """Return composites of the layers in `memory`, arranged by `seed` within `config.object`."""
    return _render_composites(config, memory, seed, config.crop, _MAX_EXAMPLES)


def _render_composites(
    config: ConfigDict, memory: Mapping[str, Records], seed: int, size: int, max_count: int
) -> list[ExampleLoader]:
    def create_example(image: np.ndarray, layers: Arrays) -> EvaluationExample:
        colours, alpha = split_alpha(layers["foreground"])
        truth = {**layers, "alpha": alpha, "foreground": colours / np.maximum(alpha, 1e-3)}
        return EvaluationExample({"image": image}, truth)

    count = min(_EXAMPLES_PER_MEMORY * max(map(len, memory.values())), max_count)
    placement = cutouts.ObjectPlacement(**config.object)
    arrange_layers = partial(cutouts.arrange_layers, size=size, placement=placement)
    pairs = render_pairs(build_figure_ground_task(), memory, count, seed, arrange_layers)
    return memories.list_pair_examples(pairs, create_example)
