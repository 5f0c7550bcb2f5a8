"""Affinities between the patches of one photo, and label propagation along them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from imagine_jax.dinov2 import PATCH_PX, Features
from imagine_jax.image.resampling import average_pool
from imagine_jax.runtime.xla import sum_unrolled

# One value for each patch, in row-major order.
PatchValues = Float[Array, " n"]

# The weight of the cosine similarity at each level of the backbone, in each log affinity.
_SEMANTIC_WEIGHTS, _APPEARANCE_WEIGHTS = (0.0, 0.5, 1.4, 4.4), (4.0, 1.8, 0.8, 0.3)
# The weights of distances in the log appearance affinity. Colours and positions are in 0..1.
_COLOUR_WEIGHT, _POSITION_WEIGHT = 4.4, 1.2
_PROPAGATION_STEPS = 3
_EPSILON = 1e-9


class PatchGraph(NamedTuple):
    """The affinities and the attention of a photo's patches, which no prompt changes.

    Attributes:
        semantic: The log affinities, at most 0, that connect the parts of one object.
        appearance: The affinities of patches that look alike, with a diagonal of 0.
        attention: The log attention that each patch receives from the class token.
    """

    semantic: Float[Array, "n n"]
    appearance: Float[Array, "n n"]
    attention: PatchValues


def compute_distances(points: Float[Array, "n d"]) -> Float[Array, "n n"]:
    """Return the Euclidean distance between each pair of `points`, which have few channels."""
    return jnp.sqrt(sum_unrolled((x[:, None] - x) ** 2 for x in points.T))


def compute_patch_positions(grid_size: int) -> Float[Array, "n 2"]:
    """Return the centre (y, x) in 0..1 of each patch in a square grid of `grid_size`."""
    return (jnp.indices((grid_size, grid_size)).reshape(2, -1).T + 0.5) / grid_size


@jax.jit
def build_patch_graph(features: Features, image: Float[Array, "s s 3"]) -> PatchGraph:
    """Return the graph of the square `image`, whose backbone features are `features`."""
    tokens = jax.lax.collapse(features.patches, 0, 2).swapaxes(0, 1)
    # Centring removes what all patches of the photo share.
    tokens -= tokens.mean(axis=1, keepdims=True)
    tokens /= jnp.linalg.norm(tokens, axis=-1, keepdims=True) + _EPSILON
    dissimilarities = [1 - level @ level.T for level in tokens]
    semantic, appearance = (
        -sum_unrolled(weight * x for weight, x in zip(weights, dissimilarities, strict=True))
        for weights in (_SEMANTIC_WEIGHTS, _APPEARANCE_WEIGHTS)
    )
    appearance -= _COLOUR_WEIGHT * compute_distances(average_pool(image, PATCH_PX).reshape(-1, 3))
    appearance -= _POSITION_WEIGHT * compute_distances(
        compute_patch_positions(len(features.patches))
    )
    attention = jnp.log(features.attention + _EPSILON).mean(axis=-1).ravel()
    return PatchGraph(semantic, _convert_to_affinities(appearance), attention)


def _convert_to_affinities(log_affinities: Float[Array, "n n"]) -> Float[Array, "n n"]:
    indices = np.arange(len(log_affinities))
    return jnp.where(indices[:, None] == indices, 0, jnp.exp(log_affinities))


def diffuse_values(graph: PatchGraph, values: Float[Array, "n c"]) -> Float[Array, "n c"]:
    """Return the mean of `values` after two steps of a random walk on the semantic affinities."""
    affinities = _convert_to_affinities(graph.semantic)
    totals = affinities.sum(axis=1, keepdims=True)
    return affinities @ (affinities @ values / totals) / totals


def compute_normalised_cut(graph: PatchGraph, is_object: Bool[Array, " n"]) -> Float[Array, ""]:
    """Return Shi and Malik's cost of splitting `graph` by `is_object`. An empty side costs 2."""
    sides = jnp.stack([is_object, ~is_object]).astype(jnp.float32)
    totals = sides @ _convert_to_affinities(graph.semantic) @ sides.T
    return jnp.where(sides.any(axis=1).all(), 2 - jnp.trace(totals / totals.sum(axis=1)), 2)


class Propagation(NamedTuple):
    """The weights of the terms of each update in `propagate_labels`.

    Attributes:
        unary: Weights the initial logits.
        pairwise: Weights the log ratio of a patch's affinity to the object and to the background.
        area: Weights the log ratio of their areas.
        bias: A constant.
    """

    unary: float
    pairwise: float
    area: float
    bias: float


def propagate_labels(
    graph: PatchGraph, logits: PatchValues, support: PatchValues, weights: Propagation
) -> PatchValues:
    """Update the object's `logits` from those of similar patches, as in mean-field inference.

    `support` is the fraction of each patch that may belong to the object.
    """
    unary = weights.unary * logits + weights.bias
    for _ in range(_PROPAGATION_STEPS):
        probabilities = jax.nn.sigmoid(logits) * support
        labels = jnp.stack([probabilities, 1 - probabilities], axis=1)
        evidence = jnp.log(graph.appearance @ labels + _EPSILON)
        evidence += weights.area * jnp.log(labels.mean(axis=0) + _EPSILON)
        logits = unary + weights.pairwise * (evidence[:, 0] - evidence[:, 1])
    return logits
