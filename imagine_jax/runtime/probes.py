"""Running a user's functions on fixed inputs, and reducing their outputs to a few numbers."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from imagine_jax.errors import InputError, format_error


def probe_function(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return `function(*arguments)` under `jax.jit`, or raise an `InputError` that cites `name`."""
    try:
        with jax.default_matmul_precision("highest"):
            return jax.block_until_ready(jax.jit(function)(*arguments))
    except Exception as error:
        cause = f"{type(error).__name__}: {format_error(error)[:300]}"
        raise InputError(f"{name} fails under jax.jit ({cause})") from error


def compute_projections(array: np.ndarray, min_offset: float = 0) -> dict[str, float]:
    """Return four fixed random projections of `array`, each plus an offset of over `min_offset`.

    Signatures are compared with a relative tolerance, so the offset sets the absolute tolerance.
    """
    values = np.ravel(array).astype(np.float64)
    projections = np.random.default_rng(0).uniform(-1, 1, (4, len(values))) @ values
    offset = 3 * np.linalg.norm(values) + min_offset
    return {str(index): float(offset + x) for index, x in enumerate(projections)}
