"""Scoring a segmenter against label files."""

import numpy as np

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.evaluation.evaluator import Evaluator
from imagine_jax.evaluation.labelling.evaluator import build_label_evaluator
from imagine_jax.inference.labelling.segmentation import build_segmenter_predictor
from imagine_jax.inference.predictor import bind_predictor
from imagine_jax.storage.saved_model import SavedModel


def build_evaluator(model: SavedModel, dataset: DatasetSplits | None) -> Evaluator:
    """Return the evaluator of `model` on `dataset`. The baseline is the most frequent label."""
    label = np.argmax(model.metadata["classes"]["shares"])
    baselines = {"commonest": lambda image: {"labels": np.full(image.shape[:2], label)}}
    predict = bind_predictor(build_segmenter_predictor(model))
    return build_label_evaluator(model, dataset, predict, baselines)
