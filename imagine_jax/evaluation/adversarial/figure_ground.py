"""The baselines, and the metrics of an object's alpha, boundary colours and background."""

import logging
import math
from collections.abc import Sequence

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree

from imagine_jax import metrics
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics, Scores
from imagine_jax.evaluation.labelling.propagation import (
    compute_contour_accuracy,
    compute_region_similarity,
)
from imagine_jax.image.conversion import convert_channels, quantise_image, split_alpha
from imagine_jax.image.resampling import Image, resample_image
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.value_inputs import Box, Point, create_box_mask
from imagine_jax.io import codecs
from imagine_jax.io.scribbles import BACKGROUND, OBJECT, Scribbles

_log = logging.getLogger(__name__)

# GrabCut's cost is superlinear in the pixel count, so a photo's longer axis is reduced to this.
_GRABCUT_MAX_PX = 256
_GRABCUT_ITERATIONS = 5
# Without a box, GrabCut takes this fraction of each axis, on both sides, as the background.
_GRABCUT_MARGIN = 0.05
# The radius of the disc that a point marks, as a fraction of the image's diagonal.
_POINT_RADIUS = 0.01
# Boundaries are compared at no more than this size, where their tolerance is at least 4 pixels.
_BOUNDARY_MAX_PX = 1024


def cut_out_ellipse(image: np.ndarray, diameter: float) -> dict[str, np.ndarray]:
    """Return a centred ellipse over the fraction `diameter` of each axis of `image` as the object.

    The background behind it is the mean colour of the other pixels.
    """
    y, x = ((np.arange(n) + 0.5) / n - 0.5 for n in image.shape[:2])
    return _separate_by_mask(image, np.hypot(y[:, None], x)[..., None] < diameter / 2)


def shrink_image(image: Image, max_size: int) -> Image:
    """Return `image`, downsampled if its longer axis exceeds `max_size`."""
    scale = min(max_size / max(image.shape[:2]), 1)
    height, width = (max(round(n * scale), 1) for n in image.shape[:2])
    return resample_image(image, height, width)


def cut_out_grabcut(
    image: Image, boxes: Sequence[Box], points: Sequence[Point], scribbles: Scribbles | None
) -> dict[str, np.ndarray]:
    """Return the object that OpenCV's GrabCut (Rother et al., 2004) finds in `image`.

    The pixels outside `boxes`, or without any in a fixed margin, are the background. `points` and
    `scribbles` are hard constraints. The background behind the object is the mean of the rest.
    """
    height, width = image.shape[:2]
    x_margin, y_margin = (int(_GRABCUT_MARGIN * n) for n in (width, height))
    boxes = boxes or [(x_margin, y_margin, width - x_margin, height - y_margin)]
    small = shrink_image(split_alpha(image)[0], _GRABCUT_MAX_PX)
    pixels = np.ascontiguousarray(quantise_image(convert_channels(small, 3), np.uint8))

    def compute_coverage(mask: np.ndarray) -> np.ndarray:
        return shrink_image(mask[..., None].astype(np.float32), _GRABCUT_MAX_PX)[..., 0]

    is_in_box = compute_coverage(create_box_mask(boxes, height, width)) > 0.5
    labels = np.where(is_in_box, cv2.GC_PR_FGD, cv2.GC_BGD).astype(np.uint8, order="C")
    if is_in_box.all():  # The colour model of the background needs samples.
        labels[[0, -1]] = labels[:, [0, -1]] = cv2.GC_BGD
    if scribbles is not None:
        labels[compute_coverage(scribbles == BACKGROUND) > 0] = cv2.GC_BGD
        labels[compute_coverage(scribbles == OBJECT) > 0] = cv2.GC_FGD
    radius = round(_POINT_RADIUS * math.hypot(*labels.shape))
    for x, y, is_inside in points:
        centre = x * labels.shape[1] // width, y * labels.shape[0] // height
        cv2.circle(labels, centre, radius, [cv2.GC_FGD if is_inside else cv2.GC_BGD], cv2.FILLED)
    # The odd labels are the object's. OpenCV raises unless both classes have pixels.
    if np.ptp(labels % 2):
        cv2.setRNGSeed(0)  # It initialises the k-means of the colour models.
        models = np.zeros((1, 65)), np.zeros((1, 65))
        cv2.grabCut(pixels, labels, (0,) * 4, *models, _GRABCUT_ITERATIONS, cv2.GC_INIT_WITH_MASK)
    alpha = resample_image((labels[..., None] % 2).astype(np.float32), height, width)
    return _separate_by_mask(image, alpha > 0.5)


def _separate_by_mask(image: Image, is_inside: Bool[np.ndarray, "h w 1"]) -> dict[str, np.ndarray]:
    colour = image.sum((0, 1), np.float64, where=~is_inside) / max(np.sum(~is_inside), 1)
    background = np.where(is_inside, colour.astype(np.float32), image)
    return {"alpha": is_inside.astype(np.float32), "foreground": image, "background": background}


def compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    """Measure each layer of `prediction` that `example` has a truth for."""
    predicted, truth = (
        {n: convert_channels(arrays[n], 1 if n == "alpha" else 3) for n in example.truth}
        for arrays in (prediction, example.truth)
    )
    masks = [np.asarray(x["alpha"])[..., 0] > 0.5 for x in (predicted, truth)]
    stride = math.ceil(max(masks[0].shape) / _BOUNDARY_MAX_PX)
    scores = {
        "iou": compute_region_similarity(*masks),
        "boundary_f": compute_contour_accuracy(*(x[::stride, ::stride] for x in masks)),
    }
    # Scoring alpha alone compiles nothing, which matters for photos of many sizes.
    return scores if len(truth) == 1 else {**scores, **_compute_colour_scores(predicted, truth)}


@jax.jit
def _compute_colour_scores(predicted: Arrays, truth: Arrays) -> Metrics:
    alpha, scores = truth["alpha"], {}
    if "background" in truth:
        scores["background_psnr"] = metrics.psnr(
            predicted["background"], truth["background"], alpha > 0.5
        )
    if "foreground" in truth:
        error = jnp.abs(predicted["foreground"] - truth["foreground"])
        scores["rim_error"] = metrics.compute_masked_mean(error, _find_boundary(alpha))
    return scores


def reduce_metrics(rows: Sequence[Metrics]) -> Scores:
    """Return the mean of each metric over those of `rows` that have it."""
    names = "iou", "boundary_f", "background_psnr", "rim_error"
    columns = {name: [float(row[name]) for row in rows if name in row] for name in names}
    return {name: float(np.mean(values)) for name, values in columns.items() if values}


def convert_for_display(arrays: Arrays) -> Arrays:
    """Return `arrays` with any foreground as an RGBA cut-out."""
    has_cutout = {"alpha", "foreground"} <= arrays.keys()
    return {**arrays, "foreground": codecs.create_cutout(arrays)} if has_cutout else arrays


def _find_boundary(alpha: np.ndarray) -> PyTree:
    return (alpha > 0.1) & (alpha < 0.9)


def convert_file_example(example: EvaluationExample) -> EvaluationExample:
    """Return `example` with a true alpha, and without any layer that has no pixel to score."""
    truth = dict(example.truth)
    if "alpha" not in truth:
        truth["alpha"] = (
            split_alpha(truth["foreground"])[1] if "foreground" in truth else np.ones(0)
        )
    if not (alpha := truth["alpha"]).size:
        raise InputError(
            "its truth has no alpha; add STEM.alpha.png, or a cut-out STEM.foreground.png"
        )
    if (alpha[[0, -1]][:, [0, -1]] > 0.5).all():
        message = "warning: %s: the true object covers all four corners; a mask is white on black"
        _log.warning(message, example.path)
    is_scored = {"foreground": _find_boundary(alpha).any(), "background": (alpha > 0.5).any()}
    return example._replace(truth={n: x for n, x in truth.items() if is_scored.get(n, True)})
