"""The metrics of video propagation, and its baselines that need no model.

The region and contour measures are those of DAVIS, by Perazzi et al.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import cv2
import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics, Scores
from imagine_jax.evaluation.labelling.confusions import count_confusions, summarise_confusions
from imagine_jax.image.chroma import Frame, colourise_frame, compute_chroma, extract_colours
from imagine_jax.image.conversion import compute_luma, quantise_image
from imagine_jax.image.label_maps import fill_unknown_labels
from imagine_jax.image.windows import compute_optical_flow
from imagine_jax.metrics import mse_to_psnr

Mask = Bool[np.ndarray, "h w"]
Values = Float[np.ndarray, "h w c"]
# The prediction and the truth of each frame that is scored.
FramePairs = Iterable[tuple[np.ndarray, np.ndarray]]
# From the frames and the values of the first one, to the values of each frame.
PropagateValues = Callable[[Sequence[Frame], np.ndarray], Iterable[np.ndarray]]

# The distance within which two contours match, as a fraction of the frame's diagonal.
_CONTOUR_TOLERANCE = 0.008
# OpenCV's optical flow fails on a frame with a shorter edge.
_MIN_FLOW_SIZE_PX = 16


def compute_region_similarity(prediction: Mask, truth: Mask) -> float:
    """Return J, the intersection over union of `prediction` and `truth`, or 1 if both are empty."""
    union = np.count_nonzero(prediction | truth)
    return np.count_nonzero(prediction & truth) / union if union else 1.0


def _find_contour(mask: Mask) -> Mask:
    """Return where `mask` differs from its right, lower or lower-right neighbour."""
    padded = np.pad(mask, (0, 1), "edge")
    return (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])


def compute_contour_accuracy(prediction: Mask, truth: Mask) -> float:
    """Return F, the F-measure of the contour of `prediction` against that of `truth`."""
    predicted, expected = _find_contour(prediction), _find_contour(truth)
    if not (predicted.any() and expected.any()):
        return float(predicted.any() == expected.any())
    radius = math.ceil(_CONTOUR_TOLERANCE * math.hypot(*truth.shape))
    disc = (np.hypot(*np.indices([2 * radius + 1] * 2) - radius) <= radius).astype(np.uint8)
    precision = cv2.dilate(expected.astype(np.uint8), disc)[predicted].mean()
    recall = cv2.dilate(predicted.astype(np.uint8), disc)[expected].mean()
    return float(2 * precision * recall / max(precision + recall, 1e-12))


def measure_objects(pairs: FramePairs, example: EvaluationExample) -> Metrics:
    """Return the mean J and F over `pairs`, for each object in the first frame of `example`."""
    first, regions, contours = example.inputs["first"], defaultdict(list), defaultdict(list)
    object_labels = np.unique(first[first > 0])
    for prediction, truth in pairs:
        for label in object_labels:
            masks = (prediction == label) & (truth >= 0), truth == label
            regions[label].append(compute_region_similarity(*masks))
            contours[label].append(compute_contour_accuracy(*masks))
    return {
        "region_j": list(map(np.mean, regions.values())),
        "contour_f": list(map(np.mean, contours.values())),
    }


def measure_labels(pairs: FramePairs, example: EvaluationExample) -> Metrics:
    """Return the segmentation scores of `pairs`, which have the labels of the clip `example`."""
    # Without a segmenter each clip has its own label indices, so clips share no confusion matrix.
    confusions = [count_confusions(*pair, len(example.truth["colours"])) for pair in pairs]
    return {name: [score] for name, score in summarise_confusions(confusions).items()}


def measure_colours(pairs: FramePairs, example: EvaluationExample) -> Metrics:
    """Return the mean PSNR of `pairs` in RGB. `example` is unused."""
    errors = [np.mean((prediction - extract_colours(truth)) ** 2) for prediction, truth in pairs]
    return {"psnr": [np.mean(mse_to_psnr(np.array(errors)))]}


def average_measurements(rows: Sequence[Metrics]) -> Scores:
    """Return the mean of each metric in `rows`, which list a value for each object or clip."""
    return {name: float(np.mean([x for row in rows for x in row[name]])) for name in rows[0]}


def repeat_values(frames: Sequence[Frame], values: Values) -> Iterable[Values]:
    """Return the first frame's `values` for each of `frames`."""
    return [values] * len(frames)


def warp_values(frames: Sequence[Frame], values: Values) -> Iterator[Values]:
    """Yield the first frame's `values`, warped to each of `frames` by full-size optical flow."""
    height, width = values.shape[:2]
    padding = [(0, max(_MIN_FLOW_SIZE_PX - n, 0)) for n in (height, width)]
    lumas = (quantise_image(compute_luma(extract_colours(x))[..., 0], np.uint8) for x in frames)
    grid = np.dstack([*np.indices((height, width), np.float32)[::-1]])
    yield values
    for previous, current in itertools.pairwise(np.pad(x, padding, "edge") for x in lumas):
        positions = grid + compute_optical_flow(current, previous)[:height, :width]
        channels = [
            cv2.remap(channel, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            for channel in np.moveaxis(values, -1, 0)
        ]
        yield (values := np.dstack(channels))


def run_baseline(
    propagate: PropagateValues, frames: Sequence[Frame], first: np.ndarray
) -> Iterator[np.ndarray]:
    """Apply `propagate` on `frames` to the chroma of an RGB `first`, or to its one-hot labels."""
    if first.ndim == 3:
        return map(colourise_frame, frames, propagate(frames, compute_chroma(first)))
    ids = np.unique(first := fill_unknown_labels(first))
    one_hot = (first[..., None] == ids).astype(np.float32)
    return (ids[values.argmax(-1)] for values in propagate(frames, one_hot))
