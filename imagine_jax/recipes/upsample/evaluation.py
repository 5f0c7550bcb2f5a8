"""Scoring upsampled depth by its RMSE, and upsampled colour by its PSNR."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.sources import SourceFile
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationExample, Evaluator
from imagine_jax.evaluation.restoration import upsampling
from imagine_jax.evaluation.restoration.crops import crop_for_evaluation, crop_for_gallery
from imagine_jax.evaluation.restoration.evaluator import build_restoration_evaluator
from imagine_jax.image.conversion import format_image_size
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.inference.upsampling.masked_values import downsample_known
from imagine_jax.io import codecs, depth
from imagine_jax.recipes.upsample.dataset import read_values_and_guide
from imagine_jax.recipes.upsample.predictor import build_predictor
from imagine_jax.storage.saved_model import SavedModel

# Depth is scored in the unit of its files, so pixel values are not scaled to 0..1.
_CODEC = codecs.Codec(depth.SUFFIXES, lambda x, *_: codecs.Decoded(depth.read_pixels_or_values(x)))
_VALUES, _GUIDE = Field(_CODEC, is_aligned=False), Field(codecs.IMAGE, is_aligned=False)
_FILE_SIGNATURE = Signature({"values": _VALUES, "guide": _GUIDE}, {"values": _VALUES})


def build_evaluator(model: SavedModel, dataset: DatasetSplits | None) -> Evaluator:
    """Return the evaluator of `model`, which may be untrained, on `dataset` or a user's files."""
    load_example = partial(_load_example, ConfigDict(model.config))
    convert_example = partial(
        upsampling.convert_to_common_unit,
        is_grey_depth=model.metadata.get("channels") != 3,
        zero_is_unknown=model.config["zero_is_unknown"],
    )
    return build_restoration_evaluator(
        model,
        dataset,
        build_predictor,
        baselines={"bicubic": upsampling.upsample_bicubic},
        load_example=load_example,
        file_signature=_FILE_SIGNATURE,
        convert_file_example=convert_example,
        compute_metrics=upsampling.compute_metrics,
        render_images=_render_images,
        sigma_units={"sigma_cells": 1.0, "sigma_levels": 1 / 255},
    )


def _load_example(
    config: ConfigDict, file: SourceFile, rng: np.random.Generator
) -> EvaluationExample:
    (values, known, _), guide = read_values_and_guide(config, file)
    if min(values.shape[:2]) < config.factor:
        raise InputError(f"{file.path} is {format_image_size(values)}, less than a cell; remove it")
    values, known, guide = map(crop_for_evaluation, (values, known, guide))
    region = tuple(slice(n - n % config.factor) for n in values.shape[:2])
    cells, known_cells = downsample_known(values[region], known[region], config.factor)
    inputs = {"values": np.where(known_cells, cells, np.float32(np.nan)), "guide": guide[region]}
    return EvaluationExample(inputs, {"values": values[region], "known": known[region][..., 0]})


def _render_images(example: EvaluationExample, predictions: Mapping[str, Arrays]) -> Arrays:
    outputs = {**predictions, "truth": example.truth}
    images = {name: crop_for_gallery(x["values"]) for name, x in outputs.items()}
    if images["truth"].shape[-1] == 1:
        reference = next(iter(images.values()))  # Unlike the truth, it has no unknown pixels.
        low, span = reference.min(), np.ptp(reference) or 1
        images = {name: (0.1 + 0.8 * (x - low) / span).clip(0, 1) for name, x in images.items()}
    return {"guide": crop_for_gallery(example.inputs["guide"]), **images}
