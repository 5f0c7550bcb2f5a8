"""The optimisers that configs describe, and the moving average of parameters."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree
from ml_collections import ConfigDict


def build_optimiser(config: ConfigDict) -> optax.GradientTransformation:
    """Return AdamW, or Muon for the kernels and Adam for the rest, from `config.optimiser`."""

    # The schedule does not depend on `steps`, so an extended run equals one that was long from the
    # start. `optax.warmup_constant_schedule` rounds differently, which would alter seeded runs.
    def compute_learning_rate(step: Any) -> Array:
        return config.learning_rate * jnp.minimum((step + 1) / max(config.warmup_steps, 1), 1)

    def get_matrix_axes(leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        if leaf.ndim < 2:
            return None
        *input_axes, output_axis = range(leaf.ndim)
        return optax.contrib.MuonDimensionNumbers(tuple(input_axes), output_axis)

    if not config.muon:
        return optax.adamw(
            compute_learning_rate, config.b1, config.b2, weight_decay=config.weight_decay
        )
    return optax.contrib.muon(
        compute_learning_rate,
        ns_steps=4,
        beta=0.9,
        weight_decay=config.weight_decay,
        adam_b1=config.b1,
        adam_b2=config.b2,
        consistent_rms=0.2,  # Updates as large as Adam's, so that one learning rate serves both.
        muon_weight_dimension_numbers=partial(jax.tree.map, get_matrix_axes),
    )


def build_tuning_optimiser(config: ConfigDict) -> optax.GradientTransformation:
    """Return Adam with a cosine decay, for a few scalars, from the group `config.tuning`."""
    return optax.adam(
        optax.cosine_decay_schedule(config.learning_rate, max(config.steps, 1)), b1=0.8
    )


def update_moving_average(
    average: PyTree, params: PyTree, step: Int[Array, ""], decay: float
) -> PyTree:
    """Return the exponential moving `average` after `step` earlier steps, updated with `params`.

    The decay rises towards `decay`. Early on the average covers about the last tenth of the
    steps, so the initial parameters do not dominate a short run.
    """
    return optax.incremental_update(params, average, 1 - jnp.minimum(decay, step / (step + 10)))
