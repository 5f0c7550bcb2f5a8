"""Reading and writing of label probabilities and other float arrays as `.npy` files."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jaxtyping import Float

from imagine_jax.errors import InputError
from imagine_jax.io.atomic import replace_atomically
from imagine_jax.io.paths import has_file_prefix, is_local

SUFFIXES = frozenset({".npy"})
# The tolerance for probabilities outside 0..1, which resampling can produce.
_RANGE_TOLERANCE = 0.25
# The format allows any amount of header padding. This header length marks a generated file.
_HEADER_BYTES = 438
_FILE_PREFIX = np.lib.format.magic(1, 0) + _HEADER_BYTES.to_bytes(2, "little")


def read_npy(path: Path) -> np.ndarray:
    """Return the array at `path`.

    A local file is memory-mapped, so callers can validate its shape before any data is read.
    """
    try:
        if is_local(path):
            return np.lib.format.open_memmap(path, "r")
        return np.lib.format.read_array(io.BytesIO(path.read_bytes()))
    except (ValueError, EOFError) as error:
        problem = "truncated, or not a numeric .npy file"
        if path.suffix.lower() not in SUFFIXES:
            problem = f"the format {path.suffix} is unsupported for this input"
        raise InputError(f"{path}: {problem}; save it with `numpy.save`") from error


def read_float_array(path: Path, description: str = "probabilities") -> np.ndarray:
    """Return the array at `path`, which errors call `description`.

    An integer array with values above 1 is rejected, since it contains labels or unscaled pixels.
    """
    array = read_npy(path)
    if array.dtype.kind not in "bf" and (array.dtype.kind not in "iu" or array.max(initial=0) > 1):
        raise InputError(
            f"{path} has dtype {array.dtype}; save {description} as floats, and labels or"
            " integer pixels as PNG"
        )
    return array


def read_probabilities(path: Path) -> np.ndarray:
    """Return the array at `path`, after checking that its values are probabilities."""
    array = read_float_array(path)
    if not array.size:
        raise InputError(f"{path}: the array is empty, with shape {array.shape}; save it again")
    low, high = float(array.min()), float(array.max())
    if np.isnan(low):
        raise InputError(f"{path}: the probabilities contain NaN; save values from 0 to 1")
    if not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
        raise InputError(
            f"{path}: the probabilities must be from 0 to 1, but range from {low:.4g} to"
            f" {high:.4g}; if they are logits, take their softmax"
        )
    return array


def move_labels_last(array: np.ndarray, size: tuple[int, ...]) -> Float[np.ndarray, "h w labels"]:
    """Return `array` with shape `(*size, labels)`, where `size` is the image's height and width.

    Networks often put the label axis first, or add a batch axis of length 1.
    """
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim in (2, 3) and array.shape[:2] == size:
        return np.atleast_3d(array)
    if array.shape[1:] == size:
        return np.moveaxis(array, 0, -1)
    raise InputError(f"the shape is {array.shape}; save ({size[0]}, {size[1]}, labels)")


@contextmanager
def open_array_writer(path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a chunk of rows to the float32 `.npy` file at `path`."""
    shapes = []

    def write_chunk(chunk: np.ndarray) -> None:
        shapes.append(chunk.shape)
        file.write(np.ascontiguousarray(chunk, "<f4").data)

    with path.open("wb") as file:
        file.seek(len(_FILE_PREFIX) + _HEADER_BYTES)
        yield write_chunk
        shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
        header = repr({"descr": "<f4", "fortran_order": False, "shape": shape})
        file.seek(0)
        file.write(_FILE_PREFIX + f"{header:{_HEADER_BYTES - 1}}\n".encode())


def is_generated_file(path: Path) -> bool:
    """Return whether `open_array_writer` wrote the file at `path`."""
    return has_file_prefix(path, _FILE_PREFIX)


def write_unless_user_file(path: Path, array: np.ndarray) -> None:
    """Write `array` to `path`, unless a file that this package did not write is there."""
    if not path.exists() or is_generated_file(path):
        with replace_atomically(path) as partial, open_array_writer(partial) as write_chunk:
            write_chunk(array)
