"""Scores and gallery images for label maps, in which -1 means unknown."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from imagine_jax.evaluation.evaluator import Metrics, Scores
from imagine_jax.io.labels.maps import choose_display_colours

LabelMap = Int[np.ndarray, "h w"]

BOUNDARY_RADIUS_PX = 4


def count_confusions(prediction: LabelMap, truth: LabelMap, label_count: int) -> Metrics:
    """Return two confusion matrices of `label_count` labels, indexed by `truth` and `prediction`.

    `all` counts the known pixels, and `boundary` those within `BOUNDARY_RADIUS_PX` of a true edge.
    """
    size = 2 * BOUNDARY_RADIUS_PX + 1
    is_boundary = ndimage.maximum_filter(truth, size) != ndimage.minimum_filter(truth, size)
    indices, is_known = truth.astype(np.int32) * label_count + prediction, truth >= 0
    return {
        name: np.bincount(indices[mask], minlength=label_count**2).reshape(label_count, label_count)
        for name, mask in (("all", is_known), ("boundary", is_known & is_boundary))
    }


def summarise_confusions(rows: Sequence[Metrics]) -> Scores:
    """Return the scores of the summed `rows`. The mean IoU is over the labels in the truth."""
    confusion, boundary = (np.sum([row[x] for row in rows], axis=0) for x in ("all", "boundary"))
    correct_counts, true_counts = confusion.diagonal(), confusion.sum(axis=1)
    union_counts = true_counts + confusion.sum(axis=0) - correct_counts
    ious = (correct_counts / np.maximum(union_counts, 1))[true_counts > 0]
    return {
        "mean_iou": float(ious.sum() / max(len(ious), 1)),
        "accuracy": float(correct_counts.sum() / max(true_counts.sum(), 1)),
        "boundary_accuracy": float(boundary.trace() / max(boundary.sum(), 1)),
    }


def colourise_labels(labels: LabelMap, colours: np.ndarray) -> Float[np.ndarray, "h w 3"]:
    """Return an RGB image of `labels`, given their RGBA `colours`. Unknown pixels are white."""
    return np.vstack([choose_display_colours(colours) / 255, np.ones(3)])[labels]
