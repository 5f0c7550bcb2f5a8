"""Correcting an estimate from seeds: the patches that points and scribbles mark."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from imagine_jax.saliency.affinities import (
    PatchGraph,
    PatchValues,
    Propagation,
    compute_distances,
    compute_patch_positions,
    diffuse_values,
    propagate_labels,
)
from imagine_jax.saliency.estimation import build_border_weights

# A patch's closeness to a seed weights their log semantic affinity and their distance by these.
_AFFINITY_WEIGHT, _DISTANCE_WEIGHT = 0.57, 1.75
# A region extends to about this negative closeness. Removing a part is more local than adding one.
_OBJECT_REACH, _BACKGROUND_REACH = 4.5, 1.8
# A region avoids patches whose connection to the photo's border is well above the floor.
_BORDER_WEIGHT, _BORDER_FLOOR = 1.5, 0.035
_LOGITS_PER_CLOSENESS, _PROPAGATION = 1.6, Propagation(0.1, 2.1, 0.0, 0.85)
# A seed grows a region only if the estimate has less than this logit in its favour.
_AGREEMENT_LOGIT = 1.0
_MIN_CLOSENESS = -15.0


@jax.jit
def compute_seed_correction(
    graph: PatchGraph, logits: PatchValues, is_object: Bool[Array, " n"], is_background: Array
) -> PatchValues:
    """Return what the seeds `is_object` and `is_background` add to the `logits` of each patch.

    The seeds that contradict `logits` grow into regions of similar patches, in competition with the
    seeds of the other label. All other patches keep their logits.
    """
    distances = compute_distances(compute_patch_positions(math.isqrt(len(logits))))
    closeness = _AFFINITY_WEIGHT * graph.semantic - _DISTANCE_WEIGHT * distances
    connection = diffuse_values(graph, jnp.asarray(build_border_weights(len(logits)))[:, None])
    border_penalty = _BORDER_WEIGHT * jnp.log1p(connection[:, 0] / _BORDER_FLOOR)

    def grow_region(seeds: Array, opposing_seeds: Array, reach: float) -> PatchValues:
        own, opposing = (
            closeness.max(axis=1, where=x, initial=_MIN_CLOSENESS) for x in (seeds, opposing_seeds)
        )
        scores = _LOGITS_PER_CLOSENESS * (own - jnp.logaddexp(opposing, -reach) - border_penalty)
        region = propagate_labels(graph, scores, jnp.ones_like(scores), _PROPAGATION)
        return jnp.where(seeds.any(), region, -jnp.inf)

    added = grow_region(is_object & (logits < _AGREEMENT_LOGIT), is_background, _OBJECT_REACH)
    removed = grow_region(
        is_background & (logits > -_AGREEMENT_LOGIT), is_object, _BACKGROUND_REACH
    )
    added = jnp.where(is_object, jnp.maximum(added, _AGREEMENT_LOGIT), added)
    removed = jnp.where(is_background, jnp.maximum(removed, _AGREEMENT_LOGIT), removed)
    return jnp.minimum(jnp.maximum(logits, added), jnp.where(is_object, jnp.inf, -removed)) - logits
