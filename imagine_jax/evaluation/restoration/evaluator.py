"""The evaluator that the denoising and upsampling recipes share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.sources import SourceFile
from imagine_jax.evaluation.evaluator import (
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    Metrics,
    Purpose,
    Scores,
)
from imagine_jax.evaluation.held_out import list_held_out_examples
from imagine_jax.evaluation.labelled_files import list_labelled_examples
from imagine_jax.inference.predictor import Arrays, PredictFunction, Predictor, bind_predictor
from imagine_jax.inference.signature import Signature
from imagine_jax.inference.stage_selection import GAUSSIAN, with_stage
from imagine_jax.storage.saved_model import SavedModel


def build_restoration_evaluator(
    model: SavedModel,
    dataset: DatasetSplits | None,
    build_predictor: Callable[[SavedModel], Predictor],
    *,
    baselines: Mapping[str, PredictFunction],
    load_example: Callable[[SourceFile, np.random.Generator], EvaluationExample],
    file_signature: Signature,
    convert_file_example: Callable[[EvaluationExample], EvaluationExample],
    compute_metrics: Callable[[Arrays, EvaluationExample], Metrics],
    render_images: Callable[[EvaluationExample, Mapping[str, Arrays]], Arrays],
    sigma_units: Mapping[str, float],
) -> Evaluator:
    """Return the evaluator of `model`. If it is trained, its tuned Gaussian is a further baseline.

    `load_example` degrades a held-out file of `dataset`. A user's files are decoded as
    `file_signature` specifies, then passed to `convert_file_example`. `sigma_units` has the name of
    each feature group's tuned sigma, and the unit in which it is added to the scores. The other
    keyword arguments are fields of `Evaluator`.
    """

    def add_tuned_sigmas(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
        if purpose == "validation" or not model.arrays:
            return result
        log_sigmas = zip(sigma_units.items(), model.arrays[f"{GAUSSIAN}/log_sigmas"], strict=True)
        tuned = {f"tuned_{name}": float(np.exp(x) / unit) for (name, unit), x in log_sigmas}
        return result._replace(scores=result.scores | tuned)

    if model.arrays:
        gaussian_predictor = build_predictor(with_stage(model, GAUSSIAN))
        baselines = {**baselines, GAUSSIAN: bind_predictor(gaussian_predictor)}
    return Evaluator(
        bind_predictor(build_predictor(model)),
        baselines,
        partial(list_held_out_examples, model, dataset.evaluation if dataset else (), load_example),
        partial(list_labelled_examples, file_signature, convert_example=convert_file_example),
        compute_metrics,
        render_images,
        _average_available_metrics,
        extend_result=add_tuned_sigmas,
    )


def _average_available_metrics(rows: Sequence[Metrics]) -> Scores:
    """Return the mean of each metric over those of `rows` that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}
