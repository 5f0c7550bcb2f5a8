"""Scoring a CRF against label files, beside its unrefined input and its tuned Gaussian."""

import functools

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.sources import SourceFile
from imagine_jax.evaluation.evaluator import EvaluationResult, Evaluator, Purpose
from imagine_jax.evaluation.labelling.evaluator import build_label_evaluator, predict_unrefined
from imagine_jax.inference.predictor import Arrays, PredictFunction, bind_predictor
from imagine_jax.inference.stage_selection import GAUSSIAN, with_stage
from imagine_jax.io.labels.classes import Classes
from imagine_jax.models.crf import GaussianParams
from imagine_jax.recipes.crf.dataset import load_network, load_probabilities
from imagine_jax.recipes.crf.predictor import build_predictor
from imagine_jax.storage.saved_model import SavedModel, unflatten_arrays


def build_evaluator(model: SavedModel, dataset: DatasetSplits | None) -> Evaluator:
    """Return the evaluator of `model`, which may be untrained, on `dataset`."""
    get_network = functools.cache(lambda: load_network(ConfigDict(model.config), model.metadata))

    def load_inputs(file: SourceFile, image: np.ndarray, classes: Classes) -> Arrays:
        probabilities = load_probabilities(get_network(), file, image, classes)
        return {"image": image, "probabilities": probabilities}

    def add_tuned_values(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
        if purpose == "validation" or not model.arrays:
            return result
        tuned = GaussianParams.from_params(unflatten_arrays(model.arrays))
        values = {f"tuned_{name}": float(value) for name, value in tuned._asdict().items()}
        return result._replace(scores=result.scores | values)

    baselines: dict[str, PredictFunction] = {"unaries": predict_unrefined}
    if model.arrays:
        baselines[GAUSSIAN] = _bind_crf(with_stage(model, GAUSSIAN))
    evaluator = build_label_evaluator(model, dataset, _bind_crf(model), baselines, load_inputs)
    return evaluator._replace(extend_result=add_tuned_values)


def _bind_crf(model: SavedModel) -> PredictFunction:
    """Return `model` as a function that, like `apply`, ignores classes absent from its `labels`."""
    predict = bind_predictor(build_predictor(model))

    def refine(image: np.ndarray, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        if (labels := inputs.get("labels")) is None:
            return predict(image=image, **inputs)
        class_indices = np.unique(labels[labels >= 0])
        labels = np.where(labels < 0, -1, np.searchsorted(class_indices, labels))
        return {"labels": class_indices[predict(image=image, labels=labels)["labels"]]}

    return refine
