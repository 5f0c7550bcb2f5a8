"""Batches of inference problems for a layered model, with their ground truth."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from imagine_jax import messages

# Independent streams of simulated problems.
TRAINING_STREAM, CALIBRATION_STREAM, VALIDATION_STREAM, TEST_STREAM = range(4)


class Problems(NamedTuple):
    """A batch of problems.

    Attributes:
        observed: The images or point sets.
        truth: The true values of named quantities.
        references: For face recognition, the reflectance of each person.
        person_index: For face recognition, each problem's index in `references`.
    """

    observed: Float[np.ndarray, "n ..."]
    truth: dict[str, np.ndarray]
    references: Float[np.ndarray, "people h w"] | None = None
    person_index: Int[np.ndarray, " n"] | None = None


def simulate_problems(model: messages.Layered, seed: int, stream: int, count: int) -> Problems:
    """Sample the first `count` problems of `stream` and `seed` from `model`."""
    key = jax.random.fold_in(jax.random.key(seed), stream)
    return Problems(*jax.device_get(messages.simulate(model, key, count)))
