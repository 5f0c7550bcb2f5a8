"""Ground truth as named arrays, such as a scene's parameters or a layered model's variables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import ExampleLoader, LabelledFiles
from imagine_jax.evaluation.labelled_files import list_labelled_examples
from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.io.codecs import ARCHIVE, Decoded, PrimaryImage


def compute_error_norm(residual: Float[Any, "..."]) -> Float[Any, ""]:
    """Return the length of a scalar or vector `residual`, or the RMS of a larger array."""
    squares = residual**2
    mean_or_sum = squares.sum() if residual.ndim < 2 else squares.mean()
    return get_array_namespace(residual).sqrt(mean_or_sum)


def list_quantity_examples(
    inputs: Mapping[str, Field], files: LabelledFiles, output_name: str, **further_inputs: Any
) -> list[ExampleLoader]:
    """Return an example for each of `files`, whose input is decoded as `inputs` specifies.

    The truth of an input is `<stem>.npz` or `<stem>.<output_name>.npz`. In the example it is
    `truth[output_name]`, a pair of the path and the arrays, which `validate_quantities` takes.
    Every example also has `further_inputs`.
    """
    first_file: tuple[Path, list[str]] | None = None

    def decode_truth(path: Path, _: PrimaryImage) -> Decoded:
        nonlocal first_file
        assert ARCHIVE.decode
        quantities = ARCHIVE.decode(path).array
        first_path, names = first_file = first_file or (path, sorted(quantities))
        if sorted(quantities) != names:
            raise InputError(
                f"{path} has the arrays {sorted(quantities)}, but {first_path} has {names}; save"
                " the same names in every file"
            )
        return Decoded((path, quantities))

    outputs = {output_name: Field(ARCHIVE._replace(decode=decode_truth), is_aligned=False)}
    return list_labelled_examples(
        Signature(inputs, outputs),
        files,
        lambda x: x._replace(inputs={**x.inputs, **further_inputs}),
    )


def validate_quantities(
    path: Path, quantities: Mapping[str, Any], means: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the true `quantities` from `path` as float32, in the order and shapes of `means`."""
    if not quantities or not quantities.keys() <= means.keys():
        raise InputError(
            f"{path} has the arrays {list(quantities)}; save one or more of {', '.join(means)} by"
            " name, as in `numpy.savez(path, NAME=value)`"
        )
    truth = {}
    for name in filter(quantities.__contains__, means):
        values, shape = np.asarray(quantities[name]), means[name].shape
        if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise InputError(f"`{name}` in {path} is not all finite numbers; correct it")
        if values.squeeze().shape != means[name].squeeze().shape:
            raise InputError(f"`{name}` in {path} has shape {values.shape}; save it as {shape}")
        truth[name] = values.astype(np.float32).reshape(shape)
    return truth
