"""Calibrated per-pixel intervals around a model's outputs; see docs/how-to/uncertainty.md.

A recipe describes its outputs with an `UncertaintySpec`. `features` computes local statistics from
that description, `calibration` maps them to half-widths, and `predictor` adds those to a model.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.inference.predictor import Arrays

# The probability with which an interval contains the truth.
COVERAGE = 0.9
# An output's half-widths have its name with this suffix.
NAME_SUFFIX = "_uncertainty"


class Evidence(NamedTuple):
    """The predictors of the error of one output, in a range of its rows.

    Attributes:
        values: The output's estimated channels, without any alpha that was copied from the input.
        guides: Further images in 0..1, by name, whose local statistics are features.
        region: The estimated pixels, or None for all. Others have a half-width of 0, and no score.
        features: The recipe's own features, by name. They are read only in `region`.
    """

    values: Float[np.ndarray, "h w c"]
    guides: Mapping[str, Float[np.ndarray, "h w _"]] = {}
    region: Bool[np.ndarray, "h w"] | None = None
    features: Mapping[str, Float[np.ndarray, "h w"]] = {}


# From a range of rows and those rows of all outputs, to the evidence of each output.
CollectEvidence = Callable[[slice, Arrays], Mapping[str, Evidence]]


class UncertaintySpec(NamedTuple):
    """The part of uncertainty estimation that depends on the recipe.

    Attributes:
        bind_inputs: Returns the `CollectEvidence` for the inputs of one example.
        align_truth: From an example's outputs and truth, to the values that the intervals are to
            contain. NaN marks an unknown value.
        value_ranges: The range of each output that is not in 0..1.
        read_parameters: Returns those of an example's inputs whose overall magnitude is a feature,
            such as a noise level.
        working_size_px: If a model runs at one resolution whatever the input's size, the
            approximate longer axis at which the features are computed.
    """

    bind_inputs: Callable[[Arrays], CollectEvidence]
    align_truth: Callable[[Arrays, Arrays], Arrays] = lambda outputs, truth: truth
    value_ranges: Mapping[str, tuple[float, float]] = {}
    read_parameters: Callable[[Arrays], Arrays] = lambda inputs: {}
    working_size_px: int | None = None

    def get_value_range(self, name: str) -> tuple[float, float]:
        """Return the minimum and the maximum of the output `name`."""
        return self.value_ranges.get(name, (0.0, 1.0))
