"""Unary costs of a CRF, from probabilities, logits or hard labels.

NumPy arrays are processed by NumPy, which needs no compilation.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from imagine_jax.bilateral.validation import (
    as_array,
    compute_min_max,
    get_array_module,
    is_concrete_and,
    validate_scores,
)
from imagine_jax.errors import InputError

UNKNOWN_LABEL = -1
_MIN_PROBABILITY = 1e-5


def _is_out_of_range(probabilities: Any) -> bool:
    minimum, maximum = compute_min_max(probabilities)
    # The tolerance allows for the overshoot of resampling.
    return not -0.25 <= minimum <= maximum <= 1.25


def convert_probabilities_to_logits(probabilities: Any) -> Any:
    """Return the finite logarithm of `probabilities`, expanding one channel to two labels."""
    if is_concrete_and(probabilities, _is_out_of_range):
        raise InputError(
            "`probabilities` must be from 0 to 1, with no NaN; if they are logits, apply a softmax"
        )
    xp = get_array_module(probabilities)
    if probabilities.shape[-1] == 1:
        probabilities = xp.concatenate([1 - probabilities, probabilities], axis=-1)
    clipped = xp.maximum(probabilities, _MIN_PROBABILITY)
    return np.log(clipped, out=clipped) if xp is np else xp.log(clipped)


def _has_invalid_costs(unaries: Any) -> bool:
    is_finite = get_array_module(unaries).isfinite(unaries)
    return not (is_finite.all() or ((unaries > -np.inf).all() and is_finite.any(axis=-1).all()))


def convert_unaries_to_logits(unaries: Any) -> Any:
    """Negate `unaries`. An infinite cost excludes a label, but each point needs a finite cost."""
    if is_concrete_and(unaries, _has_invalid_costs):
        raise InputError(
            "`unaries` contains NaN, minus infinity, or a point whose costs are all infinite; give"
            " each point at least one finite cost"
        )
    return -unaries


def unaries_from_probabilities(
    probabilities: Float[ArrayLike, "*points labels"],
) -> Float[Array, "*points _"]:
    """Return the negative logarithm of `probabilities`, after clipping them to at least 1e-5.

    A single channel is the probability of the second of two labels.
    """
    return -convert_probabilities_to_logits(validate_scores("probabilities", probabilities))


def unaries_from_logits(logits: Float[ArrayLike, "*points labels"]) -> Float[Array, "*points _"]:
    """Return the negated `logits`. A single channel is the log-odds of the second of two labels."""
    scores = validate_scores("logits", logits)
    if scores.shape[-1] == 1:
        xp = get_array_module(scores)
        scores = xp.concatenate([xp.zeros_like(scores), scores], axis=-1)
    return -scores


def probabilities_from_labels(
    labels: Int[ArrayLike, "*points"],
    count: int,
    confidence: ArrayLike = 0.7,
    unknown: int = UNKNOWN_LABEL,
) -> Float[Array, "*points count"]:
    """Convert hard `labels` to probabilities. An unlabelled point gets a uniform distribution.

    Args:
        labels: Integers from 0 to `count - 1`, or `unknown`. Under `jit`, any other gives NaN.
        count: The number of labels.
        confidence: The probability of a point's label, as a scalar or for each point. The other
            labels divide the remainder equally.
        unknown: The value in `labels` of an unlabelled point.
    """
    labels, confidence = as_array(labels), as_array(confidence).astype(np.float32)
    if labels.dtype.kind not in "biu" or count < 2:
        raise InputError(
            f"`labels` has dtype {labels.dtype} and `count` is {count}; pass integer labels, and a"
            " count of at least 2"
        )
    if confidence.shape not in ((), labels.shape):
        raise InputError(
            f"`confidence` has shape {confidence.shape}; pass a scalar, or shape {labels.shape}"
        )
    xp, labels = get_array_module(labels, confidence), labels.astype(np.int32)[..., None]
    is_unknown = labels == unknown
    is_invalid = ~is_unknown & ((labels < 0) | (labels >= count))
    # The confidence of an unlabelled point is unused, so it may have any value.
    used_confidence = (
        xp.where(is_unknown, 1, confidence[..., None]) if confidence.ndim else confidence
    )
    if is_concrete_and(used_confidence, lambda x: not 1 / count < x.min() <= x.max() <= 1):
        raise InputError(f"`confidence` must be above 1/{count}, the chance level, and at most 1")
    if is_concrete_and(is_invalid, xp.any):
        raise InputError(
            f"label {labels[is_invalid][0]} is neither from 0 to {count - 1} nor `unknown`,"
            f" which is {unknown}"
        )
    probability = xp.where(is_unknown, 1 / count, confidence[..., None])
    probability = xp.where(is_invalid, np.nan, probability)
    return xp.where(labels == np.arange(count), probability, (1 - probability) / (count - 1))


def unaries_from_labels(
    labels: Int[ArrayLike, "*points"],
    count: int,
    confidence: ArrayLike = 0.7,
    unknown: int = UNKNOWN_LABEL,
) -> Float[Array, "*points count"]:
    """Return the unaries of `probabilities_from_labels(labels, count, confidence, unknown)`."""
    return unaries_from_probabilities(probabilities_from_labels(labels, count, confidence, unknown))
