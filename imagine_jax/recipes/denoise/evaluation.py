"""Scoring denoised images by their PSNR."""

from collections.abc import Mapping

import numpy as np

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.sources import SourceFile
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationExample, Evaluator, Metrics
from imagine_jax.evaluation.restoration.crops import crop_for_evaluation, crop_for_gallery
from imagine_jax.evaluation.restoration.evaluator import build_restoration_evaluator
from imagine_jax.image.conversion import count_colour_channels, split_alpha
from imagine_jax.inference.predictor import Arrays
from imagine_jax.metrics import mse_to_psnr
from imagine_jax.recipes.denoise.dataset import convert_colours, read_colours
from imagine_jax.recipes.denoise.predictor import build_predictor, get_signature
from imagine_jax.storage.saved_model import SavedModel


def build_evaluator(model: SavedModel, dataset: DatasetSplits | None) -> Evaluator:
    """Return the evaluator of `model`, on `dataset` with added noise or on a user's files."""
    noise_config = model.config["noise"]

    def load_example(file: SourceFile, rng: np.random.Generator) -> EvaluationExample:
        clean = crop_for_evaluation(
            read_colours(file, 1 if model.config["grey"] else file.channels)
        )
        std = rng.uniform(noise_config["least_levels"] / 255, noise_config["most_levels"] / 255)
        noisy = (clean + std * rng.standard_normal(clean.shape, np.float32)).clip(0, 1)
        return _convert_example(EvaluationExample({"image": noisy}, {"image": clean}))

    return build_restoration_evaluator(
        model,
        dataset,
        build_predictor,
        baselines={"noisy": lambda **inputs: inputs},
        load_example=load_example,
        file_signature=get_signature(model),
        convert_file_example=_convert_example,
        compute_metrics=_compute_metrics,
        render_images=_render_images,
        sigma_units={"sigma_px": 1.0, "sigma_levels": 1 / 255},
    )


def _convert_example(example: EvaluationExample) -> EvaluationExample:
    """Give the truth of `example` its input's colour channels, and a mask of the scored pixels."""
    noisy, clean = example.inputs["image"], example.truth["image"]
    visible = np.dstack([split_alpha(noisy)[1], split_alpha(clean)[1]]).all(axis=-1)
    if not visible.any():
        raise InputError("every pixel is transparent in it or in its truth; remove it")
    clean = convert_colours(clean, count_colour_channels(noisy.shape[-1]))
    return example._replace(truth={"image": clean, "visible": visible})


def _compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    errors = split_alpha(prediction["image"])[0] - example.truth["image"]
    return {"psnr": mse_to_psnr(np.mean(errors[example.truth["visible"]] ** 2))}


def _render_images(example: EvaluationExample, predictions: Mapping[str, Arrays]) -> Arrays:
    outputs = {"noisy": example.inputs, **predictions, "truth": example.truth}
    return {name: crop_for_gallery(x["image"]) for name, x in outputs.items()}
