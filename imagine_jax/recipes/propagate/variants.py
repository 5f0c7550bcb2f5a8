"""The functions that differ between objects, labels and colour, in training and in evaluation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from imagine_jax.data.labelling.clip_files import LabelledClip
from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics
from imagine_jax.evaluation.labelling import propagation
from imagine_jax.evaluation.labelling.clip_examples import load_colour_example, load_label_example
from imagine_jax.evaluation.labelling.confusions import colourise_labels
from imagine_jax.image.chroma import extract_colours
from imagine_jax.inference.labelling.tracking import COLOUR, LABELS, OBJECTS
from imagine_jax.training import tracker_records

# These keep the logarithms and the quotient of the losses finite.
_PROBABILITY_EPSILON, _MSE_EPSILON, _IOU_EPSILON = 1e-3, 1e-5, 1e-3


class Variant(NamedTuple):
    """The functions of one value of `config.use`.

    Attributes:
        track_sequence: Yields the training targets of a random sequence.
        compute_loss: A function of the network's output and the `truth` of a record.
        load_example: Returns the evaluation example for a clip and a frame count.
        measure_frames: Returns the metrics of an example's predicted and true frames.
        render_values: Returns the values of one frame of an example as an image.
    """

    track_sequence: Callable[
        [tracker_records.RecordSource, np.random.Generator], tracker_records.Targets
    ]
    compute_loss: Callable[[Array, Array], Array]
    load_example: Callable[[LabelledClip, int], EvaluationExample]
    measure_frames: Callable[[propagation.FramePairs, EvaluationExample], Metrics]
    render_values: Callable[[np.ndarray, EvaluationExample], np.ndarray]


def _compute_mask_loss(logits: Array, truth: Array) -> Array:
    probabilities = jax.nn.sigmoid(logits)
    overlap = jnp.mean(probabilities * truth)
    iou = (overlap + _IOU_EPSILON) / (jnp.mean(probabilities + truth) - overlap + _IOU_EPSILON)
    return optax.sigmoid_binary_cross_entropy(logits, truth).mean() + (1 - iou) / 2


def _compute_label_loss(likelihoods: Array, weights: Array) -> Array:
    return -jnp.sum(weights * jnp.log(likelihoods + _PROBABILITY_EPSILON)) / (jnp.sum(weights) + 1)


def _compute_colour_loss(chroma: Array, truth: Array) -> Array:
    # As in the mean PSNR, an easy frame counts as much as a hard one.
    return jnp.log(jnp.mean((chroma - truth) ** 2) + _MSE_EPSILON)


def _render_labels(labels: np.ndarray, example: EvaluationExample) -> np.ndarray:
    return colourise_labels(labels, example.truth["colours"])


VARIANTS = {
    OBJECTS: Variant(
        tracker_records.track_object,
        _compute_mask_loss,
        load_label_example,
        propagation.measure_objects,
        _render_labels,
    ),
    LABELS: Variant(
        tracker_records.track_labels,
        _compute_label_loss,
        load_label_example,
        propagation.measure_labels,
        _render_labels,
    ),
    COLOUR: Variant(
        tracker_records.track_colours,
        _compute_colour_loss,
        load_colour_example,
        propagation.measure_colours,
        lambda frame, _: extract_colours(frame),
    ),
}
