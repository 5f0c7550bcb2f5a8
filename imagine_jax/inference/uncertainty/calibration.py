"""The map from features to the half-width of an interval, and its fit to held-out errors.

The logarithm of the half-width is a sum of piecewise linear functions, one of each feature. It is
fitted by quantile regression (Koenker and Bassett, 1978), and then offset by the errors on images
that each fit did not see, as in conformalised quantile regression (Romano and others, 2019).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from imagine_jax.inference.uncertainty import COVERAGE

# The images are split into this many folds. Cross-validation needs an image in each.
FOLD_COUNT = 4

# A smaller error, as a fraction of the output's range, is fitted as this one.
_MIN_ERROR = 1e-4
# The quantiles of a feature at which its function has knots. It is constant beyond the outer two.
_KNOT_QUANTILES = (0, 0.33, 0.67, 1)
# The features are strongly correlated, and weaker penalties transfer worse to other image sizes.
_RIDGE_WEIGHT = 0.1
# The smoothing of the pinball loss in each iteration, in units of the log error.
_BANDWIDTHS = np.geomspace(1.0, 0.1, 40).tolist()
_MOMENTUM = 0.7
_GAINS = (0.25, 0.5, 0.75, 1.0, 1.2)


class ErrorSamples(NamedTuple):
    """Values of one output that have a truth.

    Attributes:
        features: The features of each value's pixel, by name.
        errors: The absolute errors, as fractions of the output's range.
        source_ids: The image that each value's truth came from.
    """

    features: Mapping[str, Float[np.ndarray, " n"]]
    errors: Float[np.ndarray, " n"]
    source_ids: Int[np.ndarray, " n"]

    @property
    def source_count(self) -> int:
        """The number of distinct images."""
        return len(np.unique(self.source_ids))

    def select(self, mask: Bool[np.ndarray, " n"]) -> "ErrorSamples":
        """Return the samples where `mask` is true."""
        features = {name: x[mask] for name, x in self.features.items()}
        return ErrorSamples(features, self.errors[mask], self.source_ids[mask])

    def generate_fold_masks(self) -> Iterator[Bool[np.ndarray, " n"]]:
        """Yield the mask of each fold that has samples. No image is in two folds."""
        folds = np.unique(self.source_ids, return_inverse=True)[1] % FOLD_COUNT
        return (folds == fold for fold in np.unique(folds))


class Calibration(NamedTuple):
    """The half-widths of one output. The fields are JSON values, which a model stores.

    Attributes:
        offset: The constant term of the log half-width.
        knots: For each feature, the increasing arguments of its function.
        values: For each feature, the function's values at the `knots`.
        source_count: The number of images that it was fitted to.
    """

    offset: float
    knots: Mapping[str, Sequence[float]]
    values: Mapping[str, Sequence[float]]
    source_count: int

    def compute_half_widths(self, features: Iterable[tuple[str, Any]]) -> np.ndarray:
        """Return the half-widths, as fractions of the output's range, for named `features`.

        The features are numbers or arrays of one shape, and are consumed one at a time.
        """
        terms = (np.interp(x, self.knots[name], self.values[name]) for name, x in features)
        return np.exp(np.minimum(sum(terms, self.offset), 0), dtype=np.float32)


def fit_calibration(samples: ErrorSamples) -> Calibration:
    """Return the calibration for `samples`, which must come from at least two images.

    It is the mean of one regression for each fold's complement, corrected with the errors of those
    regressions on the folds that they left out.
    """
    knots = {n: np.unique(np.quantile(x, _KNOT_QUANTILES)) for n, x in samples.features.items()}
    basis = _expand_features(samples.features, knots)
    mean, deviation = basis.mean(axis=0), basis.std(axis=0) + 1e-6
    design = np.column_stack([(basis - mean) / deviation, np.ones(len(basis), np.float32)])
    log_errors = np.log(np.maximum(samples.errors, _MIN_ERROR))

    fold_weights, predictions = [], np.empty_like(log_errors)
    for is_held_out in samples.generate_fold_masks():
        fold_weights.append(_regress_quantile(design[~is_held_out], log_errors[~is_held_out]))
        predictions[is_held_out] = design[is_held_out] @ fold_weights[-1]
    gain, offset = _fit_correction(predictions, log_errors)
    weights = gain * np.mean(fold_weights, axis=0)
    slopes = weights[:-1] / deviation
    offset += weights[-1] - slopes @ mean

    boundaries = np.cumsum([len(x) - 1 for x in knots.values()])[:-1]
    values = {
        name: [0.0, *np.cumsum(feature_slopes * np.diff(knots[name])).tolist()]
        for name, feature_slopes in zip(knots, np.split(slopes, boundaries), strict=True)
    }
    stored_knots = {name: x.tolist() for name, x in knots.items()}
    return Calibration(float(offset), stored_knots, values, samples.source_count)


def _fit_correction(
    predictions: Float[np.ndarray, " n"], log_errors: Float[np.ndarray, " n"]
) -> tuple[float, float]:
    """Return the gain and the offset with which log half-widths `predictions` cover `log_errors`.

    The offset gives the coverage `COVERAGE`. The gain has the lowest pinball loss: it is below 1 if
    the features generalise poorly, and above 1 if the ridge penalty was too strong.
    """
    offsets = {x: float(np.quantile(log_errors - x * predictions, COVERAGE)) for x in _GAINS}

    def compute_loss(gain: float) -> float:
        excess = np.exp(log_errors) - np.exp(np.minimum(gain * predictions + offsets[gain], 0))
        return float(np.mean(excess * (COVERAGE - (excess < 0))))

    gain = min(_GAINS, key=compute_loss)
    return gain, offsets[gain]


def _expand_features(
    features: Mapping[str, np.ndarray], knots: Mapping[str, np.ndarray]
) -> Float[np.ndarray, "n segments"]:
    """Return how far each of `features` extends into each segment between its `knots`."""
    segments = [
        np.clip(features[name][:, None] - x[:-1], 0, np.diff(x)) for name, x in knots.items()
    ]
    return np.concatenate(segments, axis=1, dtype=np.float32)


def _regress_quantile(
    design: Float[np.ndarray, "n d"], targets: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " d"]:
    """Return the weights for which `design` predicts the `COVERAGE` quantile of `targets`.

    The last column of `design` is constant, and is not penalised. The pinball loss is smoothed with
    a logistic kernel, whose curvature has a bound, so no step needs a line search.
    """
    gram = design.T @ design / len(design)
    # Ties, such as the exact pixels of a mask, say nothing about the weights.
    ridge_weight = _RIDGE_WEIGHT * max(np.mean(targets > targets.min()), 0.01)
    penalties = np.append(np.full(len(gram) - 1, ridge_weight), 0)
    weights = np.append(np.zeros(len(gram) - 1), np.quantile(targets, COVERAGE))
    step = np.zeros_like(weights)
    for bandwidth in _BANDWIDTHS:
        lookahead = weights + _MOMENTUM * step
        residuals = design @ lookahead.astype(np.float32) - targets
        loss_slopes = np.tanh(residuals / (2 * bandwidth)) / 2 + (0.5 - COVERAGE)
        gradient = loss_slopes @ design / len(design) + penalties * lookahead
        curvature = gram / (4 * bandwidth) + np.diag(penalties)
        step = _MOMENTUM * step - np.linalg.solve(curvature, gradient)
        weights = weights + step
    return weights
