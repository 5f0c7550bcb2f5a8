"""The untrained estimate of which patches show the object, in the whole photo or in boxes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from imagine_jax.saliency.affinities import (
    PatchGraph,
    PatchValues,
    Propagation,
    compute_normalised_cut,
    diffuse_values,
    propagate_labels,
)

# The weights of the top, bottom, left and right edge as background. Objects cross the sides least.
_BORDER_WEIGHTS = (0.14, 0.14, 1.0, 1.0)
_ONE_SIDED_WEIGHTS = (0.3, 0.0, 2.0, 0.0), (0.3, 0.0, 0.0, 2.0)
# A one-sided estimate is used if its normalised cut is at most this fraction of the other's.
_MAX_CUT_RATIO = 0.55
# Relative to the patches outside the boxes.
_BORDER_WEIGHT_IN_BOXES = 0.3


class _Settings(NamedTuple):
    """The constants of the estimate.

    Attributes:
        floor: Added to a patch's connection to the background, before the logarithm.
        contrast: The weight of that logarithm, relative to the attention.
        threshold: The standardised score at which a patch is undecided.
        propagation: The weights of the updates that follow.
    """

    floor: float
    contrast: float
    threshold: float
    propagation: Propagation


_PHOTO_SETTINGS = _Settings(0.04, 0.85, 0.5, Propagation(0.3, 1.8, 0.5, 0.3))
_BOX_SETTINGS = _Settings(0.15, 1.25, -0.15, Propagation(0.1, 2.5, -0.25, -0.5))
_LOGITS_PER_DEVIATION = 3.3


def build_border_weights(
    patch_count: int, weights: tuple[float, ...] = _BORDER_WEIGHTS
) -> Float[np.ndarray, " n"]:
    """Return the prior weight of each of `patch_count` patches as an example of the background.

    `weights` are those of the top, the bottom, the left and the right edge.
    """
    grid = np.zeros((math.isqrt(patch_count),) * 2, np.float32)
    for edge, weight in zip((grid[0], grid[-1], grid[:, 0], grid[:, -1]), weights, strict=True):
        edge += weight
    return grid.ravel()


@jax.jit
def estimate_saliency(graph: PatchGraph) -> PatchValues:
    """Return the logit of each patch of `graph` showing the salient object.

    That is what the class token attends to, and what is unlike the photo's border. An object may
    cross one side of the photo, if that separates it from the background far more cleanly.
    """
    support = jnp.ones_like(graph.attention)
    hypotheses = _BORDER_WEIGHTS, *_ONE_SIDED_WEIGHTS
    borders = jnp.stack([build_border_weights(len(support), x) for x in hypotheses])
    candidates = jax.vmap(lambda x: _separate_object(graph, x, support, _PHOTO_SETTINGS))(borders)
    cuts = jax.vmap(compute_normalised_cut, (None, 0))(graph, candidates > 0)
    return candidates[cuts.at[0].multiply(_MAX_CUT_RATIO).argmin()]


@jax.jit
def estimate_in_boxes(graph: PatchGraph, coverage: PatchValues) -> PatchValues:
    """Return the logits of the objects in some boxes, which cover `coverage` of each patch."""
    border = _BORDER_WEIGHT_IN_BOXES * build_border_weights(len(coverage))
    return _separate_object(graph, jnp.where(coverage > 0, border, 1), coverage, _BOX_SETTINGS)


def _separate_object(
    graph: PatchGraph, background: PatchValues, support: PatchValues, settings: _Settings
) -> PatchValues:
    """Return the logits of an object in `support`, given weighted examples of the `background`."""
    signals = jnp.stack([_standardise_values(graph.attention), background], axis=1)
    attention, connection = diffuse_values(graph, signals).T
    contrast = -_standardise_values(jnp.log(connection + settings.floor), support)
    scores = _standardise_values(attention + settings.contrast * contrast, support)
    logits = _LOGITS_PER_DEVIATION * (scores - settings.threshold)
    return propagate_labels(graph, logits, support, settings.propagation)


def _standardise_values(values: PatchValues, weights: PatchValues | None = None) -> PatchValues:
    centred = values - jnp.average(values, weights=weights)
    return centred * jax.lax.rsqrt(jnp.average(centred**2, weights=weights) + 1e-6)
