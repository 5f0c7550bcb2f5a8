"""Invalid arrays given to a `crf` model from Python."""

import numpy as np
import pytest

from imagine_jax.errors import InputError
from imagine_jax.recipes import crf
from imagine_jax.recipes.model import untrained

SHAPE = 4, 6


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("labels", np.full(SHAPE, -1), "every value of `labels` is -1"),
        ("labels", np.full(SHAPE, -2), "holds -2"),
        ("labels", -3 * np.eye(*SHAPE, dtype=int), "holds -3"),
        ("labels", np.full(SHAPE, 0.5), "dtype float64"),
        ("labels", np.full(SHAPE, np.nan), "dtype float64"),
        ("labels", np.full(SHAPE, "sky"), "dtype <U3"),
        ("labels", np.ones(24, int), r"shape \(24,\)"),
        ("labels", np.ones((*SHAPE, 3), int), r"shape \(4, 6, 3\)"),
        ("labels", 1, r"shape \(\)"),
        ("labels", np.ones((0, 6), int), r"shape \(0, 6\)"),
        ("labels", np.ones((6, 4), int), r"given for \(6, 4\)"),
        ("labels", np.full(SHAPE, 2**40), "over the limit"),
        ("labels", [[0, 1], [1]], "`labels` is not an array"),
        ("probabilities", np.ones((*SHAPE, 0)), r"shape \(4, 6, 0\)"),
        ("probabilities", np.ones((1, *SHAPE, 2)), r"shape \(1, 4, 6, 2\)"),
        ("probabilities", np.full(SHAPE, None), "dtype object"),
        ("probabilities", np.full((*SHAPE, 2), np.nan), "NaN"),
    ],
)
def test_an_invalid_array_raises_an_input_error(name, array, message):
    with pytest.raises(InputError, match=message):
        untrained(crf.defaults())(image=np.zeros((*SHAPE, 3)), **{name: array})
