"""Scoring a sampler on images whose true parameters are known."""

import logging
import time
from functools import partial

import numpy as np
from jaxtyping import PRNGKeyArray

from imagine_jax.evaluation.evaluator import (
    MODEL,
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    ExampleLoader,
    LabelledFiles,
    Purpose,
)
from imagine_jax.evaluation.gallery import GALLERY_COLUMNS
from imagine_jax.evaluation.probabilistic import posterior
from imagine_jax.evaluation.probabilistic.posterior_plots import render_fit_images
from imagine_jax.evaluation.probabilistic.quantities import list_quantity_examples
from imagine_jax.inference.predictor import create_key
from imagine_jax.recipes.sample.dataset import (
    REPORT_STREAM,
    TEST_STREAM,
    SceneDataset,
    simulate_example,
)
from imagine_jax.recipes.sample.predictor import get_signature
from imagine_jax.recipes.sample.serialisation import build_inference
from imagine_jax.sampling.scenes import body
from imagine_jax.sampling.summary import NamedArrays, compute_quantities
from imagine_jax.storage.saved_model import SavedModel

# The prior's mean of each quantity is estimated from this many of the stored simulations.
_PRIOR_SAMPLE_COUNT = 1000

_log = logging.getLogger(__name__)


def build_evaluator(model: SavedModel, dataset: SceneDataset | None) -> Evaluator:
    """Return the evaluator of `model` on simulations, or without `dataset` on the user's files."""
    inference, test = build_inference(model), model.config["test"]
    scene, space = inference.scene, inference.space

    def predict(image: np.ndarray, key: PRNGKeyArray) -> dict[str, object]:
        start_time = time.perf_counter()
        result = inference.infer(image, key)
        outputs = {"result": result, "seconds": time.perf_counter() - start_time}
        means = _average_draws(result.named_draws)
        return {**outputs, "means": means, "rendering": result.rendering, **result.surface}

    prior_samples = model.arrays["positions"][None, :_PRIOR_SAMPLE_COUNT]
    prior_prediction = {
        "means": {} if dataset else _average_draws(compute_quantities(scene, prior_samples)),
        "rendering": model.arrays["mean_image"],
        "vertices": space and body.apply_shape(space.vertices, scene.prior.mean),
    }

    def load_example(seed: int, index: int, stream: int) -> EvaluationExample:
        position, image, key = simulate_example(scene, seed, index, stream)
        return EvaluationExample({"image": image, "key": key}, {"position": position})

    def list_examples(purpose: Purpose, seed: int) -> list[ExampleLoader]:
        count = {"validation": 1, "report": test["report_images"], "test": test["images"]}[purpose]
        _log.info("Sampling for %d images with the %s sampler", count, inference.sampler.name)
        stream = TEST_STREAM if purpose == "test" else REPORT_STREAM
        return [partial(load_example, seed, index, stream) for index in range(count)]

    def list_file_examples(files: LabelledFiles) -> list[ExampleLoader]:
        fields, key = get_signature(model).inputs, create_key(files.seed)
        return list_quantity_examples(fields, files, "parameters", key=key)

    return Evaluator(
        predict,
        {"prior": lambda **_: prior_prediction},
        list_examples,
        list_file_examples,
        partial(posterior.compute_metrics, inference, model.config["scene"] == "room"),
        render_images=lambda _, predictions: render_fit_images(predictions[MODEL]["result"]),
        reduce_metrics=posterior.reduce_metrics,
        count_name=None if dataset else "files",
        extend_result=_add_curves,
    )


def _average_draws(named_draws: NamedArrays) -> NamedArrays:
    return {name: draws.mean(axis=(0, 1), dtype=np.float64) for name, draws in named_draws.items()}


def _add_curves(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
    """Log the time and the failures in `result`, and add the first chains' log densities."""
    if purpose == "validation":
        return result
    rows = result.metrics[MODEL]
    _log.info("The median image took %.1f s", np.median([row["seconds"] for row in rows]))
    if failure_count := sum(not row["scores"]["converged_share"] for row in rows):
        _log.warning("WARNING: %d of %d images have NOT CONVERGED", failure_count, len(rows))
    curves = {
        f"log density, image {number}": [[*x] for x in enumerate(row["logdensity"].tolist())]
        for number, row in enumerate(rows[:GALLERY_COLUMNS], start=1)
    }
    return result._replace(curves=curves)
