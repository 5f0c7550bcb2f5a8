"""The inputs and outputs of a model, with the codecs of their files."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.uncertainty import UncertaintySpec
from imagine_jax.inference.value_inputs import ValueInput
from imagine_jax.io import codecs

# The placeholders for numbers on the command line, by rank.
_NUMBER_SYNTAXES: Mapping[int | None, list[str]] = {0: ["NUMBER"], 1: ["X,Y,..."]}


class Field(NamedTuple):
    """An input or an output file. All attributes but `codec` apply only to inputs.

    Attributes:
        codec: Decodes and writes its files.
        get_shape: Returns its shape and dtype in an export, from the height, width and channel
            count of the primary input. A model can be exported only if all its inputs have this.
        is_optional: Whether it may be omitted.
        is_aligned: Whether its file must have the height and width of the primary input.
        is_array: Whether a Python caller's value is converted with `np.asarray`.
        rank: The rank of one example's array, or None if the input cannot be batched.
        drops_unit_axis: Whether a further last axis of length 1 is dropped, so it marks no batch.
        validate_numbers: If set, numbers may replace the file. It validates them as an array.
    """

    codec: codecs.Codec
    get_shape: Callable[[int, int, int], jax.ShapeDtypeStruct] | None = None
    is_optional: bool = False
    is_aligned: bool = True
    is_array: bool = True
    rank: int | None = None
    drops_unit_axis: bool = False
    validate_numbers: Callable[[Any], np.ndarray] | None = None


class Signature(NamedTuple):
    """The inputs of a model, and the files that `apply` writes for each example.

    Attributes:
        inputs: The first is the primary input, which is INPUT on the command line.
        outputs: Each name is part of its file's name, if there are several.
        one_of: Optional inputs of which exactly one is required.
        scale: The ratio of the outputs' height and width to those of the primary input.
        values: The inputs that are not files. They are the `value_inputs` of the recipe.
        merge_values: Converts an example's inputs, if they include any of `values`, to those of
            the predictor. By default the predictor receives the values themselves.
        sampling_error: Why the model cannot draw samples. It is empty only for a predictor with a
            stochastic network or a random `finish_example`.
        uncertainty: What predicts the errors of the outputs, if the model can have intervals.
    """

    inputs: Mapping[str, Field]
    outputs: Mapping[str, Field]
    one_of: Sequence[str] = ()
    scale: int = 1
    values: Mapping[str, ValueInput] = {}
    merge_values: Callable[[Arrays], Arrays] = lambda inputs: inputs
    sampling_error: str = "this model has one result for each input, and cannot draw samples"
    uncertainty: UncertaintySpec | None = None

    def format_inputs(self) -> str:
        """Return the input names for a message, such as "image, optional valid"."""
        names = [
            f"optional {name}" if field.is_optional else name
            for name, field in self.inputs.items()
            if name not in self.one_of
        ]
        return ", ".join(filter(None, [*names, " or ".join(self.one_of)]))

    def format_choice_advice(self) -> str:
        """Return the advice for a command that does not give exactly one input of `one_of`."""
        return f"give exactly one of {' and '.join(f'--{name}=PATH' for name in self.one_of)}"

    def format_missing_advice(self, name: str) -> str:
        """Return the advice for a command that lacks the required input `name`."""
        others = (f"--{key}={x.syntax}" for key, x in self.values.items() if x.replaces == name)
        field = self.inputs[name]
        numbers = _NUMBER_SYNTAXES.get(field.rank, []) if field.validate_numbers else []
        return f"add {' or '.join([*(f'--{name}={x}' for x in (*numbers, 'PATH')), *others])}"

    def list_missing_inputs(self, names: Collection[str]) -> list[str]:
        """Return the required inputs that are neither in `names` nor replaced by a value in it."""
        replaced = {self.values[name].replaces for name in names if name in self.values}
        required = (name for name, field in self.inputs.items() if not field.is_optional)
        return [name for name in required if name not in names and name not in replaced]

    def accepts_inputs(self, names: Collection[str]) -> bool:
        """Return whether `names` holds every required input, and no unknown one."""
        if self.list_missing_inputs(names) or {*names} - {*self.inputs, *self.values}:
            return False
        choice_count = sum(name in names for name in self.one_of)
        return choice_count == bool(self.one_of)

    def validate_values(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `keywords` that are value inputs, in canonical form."""
        return {
            name: value_input.validate(keywords[name])
            for name, value_input in self.values.items()
            if keywords.get(name) is not None
        }

    def validate_numbers(self, keywords: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the entries of `keywords` that are numbers in place of a file, as arrays."""
        return {
            name: field.validate_numbers(keywords[name])
            for name, field in self.inputs.items()
            if field.validate_numbers and not isinstance(keywords.get(name, ""), str | os.PathLike)
        }

    def prepare_inputs(self, arrays: Arrays, values: Mapping[str, Any]) -> Arrays:
        """Return the predictor's inputs, from an example's `arrays` and validated `values`."""
        return self.merge_values({**arrays, **values}) if values else arrays


def get_image_shape(height: int, width: int, channel_count: int) -> jax.ShapeDtypeStruct:
    """Return the shape of a float32 image of `height`, `width` and `channel_count`."""
    return jax.ShapeDtypeStruct((height, width, channel_count), np.float32)


def get_mask_shape(height: int, width: int, channel_count: int) -> jax.ShapeDtypeStruct:
    """Return the shape of a boolean mask of `height` and `width`, for any `channel_count`."""
    return jax.ShapeDtypeStruct((height, width), bool)


IMAGE_FIELD = Field(codecs.IMAGE, get_image_shape, rank=3)
