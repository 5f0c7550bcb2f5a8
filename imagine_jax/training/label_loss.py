"""The class-weighted cross-entropy of the recipes that label pixels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from imagine_jax.io.labels.classes import Classes


def compute_label_weights(classes: Classes) -> Float[np.ndarray, " labels"]:
    """Weight each of `classes` by its inverse square-root frequency, which raises the mean IoU."""
    frequencies = np.array(classes.shares, np.float32)
    weights = np.maximum(frequencies, 1e-3 / len(frequencies)) ** -0.5
    return weights / (weights @ frequencies)


def compute_cross_entropy(
    logits: Float[Array, "*pixels labels"], truth: Int[Array, "*pixels"], classes: Classes
) -> Float[Array, ""]:
    """Return the mean cross-entropy of `logits` where `truth` is not -1, weighted by `classes`.

    The divisor is at least half of all pixels, so that a few known ones cannot dominate a batch.
    """
    targets = jax.nn.one_hot(truth, logits.shape[-1]) * compute_label_weights(classes)
    total = -jnp.sum(targets * jax.nn.log_softmax(logits))
    return total / jnp.maximum(jnp.sum(truth >= 0), truth.size / 2)
