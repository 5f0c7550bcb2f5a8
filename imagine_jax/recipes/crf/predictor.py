"""Mean-field inference on one image."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from imagine_jax import bilateral
from imagine_jax.config_validation import Ranges, check_ranges
from imagine_jax.errors import InputError
from imagine_jax.image.conversion import format_image_size, validate_image
from imagine_jax.inference.labelling.fields import check_label_count, get_label_fields
from imagine_jax.inference.predictor import Arrays, Predictor
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.inference.stage_selection import GAUSSIAN, select_stage
from imagine_jax.io import codecs
from imagine_jax.io.labels.maps import MAX_LABELS
from imagine_jax.models.crf import (
    GaussianParams,
    build_learned_terms,
    compute_label_unaries,
    infer_marginals,
)
from imagine_jax.storage.saved_model import SavedModel, unflatten_arrays

# The lattice needs as much memory per pixel as this many labels.
_LATTICE_COST_IN_LABELS = 20
_MAX_VALUE_COUNT = 600_000_000
PREDICTION_RANGES: Ranges = {
    "iterations": (0, 1000),
    "confidence": (0.51, 1),
    "spatial.sigma_px": (0.01, 1e6),
    "spatial.weight": (0, 1e6),
    "bilateral.sigma_px": (0.01, 1e6),
    "bilateral.sigma_levels": (0.01, 1e6),
    "bilateral.weight": (0, 1e6),
}


def get_signature(model: SavedModel) -> Signature:
    """Return the signature of `model`. `labels` are integers from 0, with -1 for unknown."""
    outputs = get_label_fields(model)
    unaries = {name: field._replace(is_optional=True) for name, field in outputs.items()}
    image = Field(codecs.IMAGE, rank=3)
    return Signature({"image": image, **unaries}, outputs, one_of=tuple(unaries))


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, which may be untrained.

    Learned filters are specific to one network's probabilities, so `labels` are refined with the
    tuned Gaussian. A trained model's spatial sigmas scale with the image's shorter axis.
    """
    config = ConfigDict(model.config)
    check_ranges(config, PREDICTION_RANGES)
    gaussian, learned_terms, model_label_count = GaussianParams.from_config(config), None, None
    if model.arrays:
        params = jax.device_get(unflatten_arrays(model.arrays))
        gaussian, terms = GaussianParams.from_params(params), build_learned_terms(config, params)
        model_label_count = len(terms[0][0].rewards)
        learned_terms = None if select_stage(model) == GAUSSIAN else terms
    training_size = model.metadata.get("size")

    def predict_example(inputs: Arrays, key: PRNGKeyArray) -> Arrays:
        image, labels = validate_image(inputs["image"]), inputs.get("labels")
        if labels is None:
            probabilities = _validate_probabilities(np.asarray(inputs["probabilities"]))
            label_count = max(probabilities.shape[-1], 2)
            _check_size(image, label_count)
            if model_label_count:
                check_label_count(label_count, model_label_count)
            unaries = np.asarray(bilateral.unaries_from_probabilities(probabilities), np.float32)
        else:
            label_count = _count_labels(labels)
            _check_size(image, label_count)
            unaries = compute_label_unaries(labels, label_count, config.confidence)
        scaled = gaussian.rescale(min(image.shape[:2]) / training_size if training_size else 1)
        terms = learned_terms if labels is None else None
        marginals = infer_marginals(image, unaries, scaled, terms, config.iterations)
        marginals = marginals[..., :label_count]
        return {"probabilities": marginals, "labels": marginals.argmax(axis=-1)}

    return Predictor.without_network(predict_example)


def _validate_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return `probabilities` with a label axis."""
    shape, dtype = probabilities.shape, probabilities.dtype
    if len(shape) not in (2, 3) or not probabilities.size or dtype.kind not in "biuf":
        raise InputError(
            f"`probabilities` has shape {shape} and dtype {dtype}; pass floats of shape"
            " (height, width, labels)"
        )
    return np.atleast_3d(probabilities)


def _count_labels(labels: np.ndarray) -> int:
    """Validate `labels`, and return the largest label plus one."""
    if labels.ndim != 2 or not labels.size or labels.dtype.kind not in "biu":
        raise InputError(
            f"`labels` has shape {labels.shape} and dtype {labels.dtype}; pass integers of shape"
            " (height, width), or else pass `probabilities`"
        )
    if labels.min() < -1:
        raise InputError(f"`labels` holds {labels.min()}; pass labels from 0, and -1 for unknown")
    if labels.max() < 0:
        raise InputError("every value of `labels` is -1, which means unknown; label some pixels")
    return int(labels.max()) + 1


def _check_size(image: np.ndarray, label_count: int) -> None:
    if label_count > MAX_LABELS:
        raise InputError(
            f"{label_count} labels are over the limit of {MAX_LABELS}; keep the most probable"
        )
    max_pixel_count = _MAX_VALUE_COUNT // (label_count + _LATTICE_COST_IN_LABELS)
    if image[..., 0].size > max_pixel_count:
        raise InputError(
            f"{format_image_size(image)} is over the limit of {max_pixel_count / 1e6:.1f}"
            f" megapixels for {label_count} labels; crop or shrink it"
        )
