"""Branches and masked writes that work both on NumPy arrays and on JAX's tracers.

They let one predictor serve both. On NumPy arrays it skips the work that an image does not need,
and compiles only a few small shapes. When traced, it is one exportable program for one image size.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.runtime.xla import is_traced

Result = TypeVar("Result")


def run_if(condition: Any, function: Callable[[], Result], default: Result) -> Result:
    """Return `function()` if `condition` is true, and else `default`, which has the same shapes."""
    if is_traced(condition):
        return jax.lax.cond(condition, function, lambda: default)
    return function() if condition else default


def write_masked(
    image: Float[np.ndarray, "h w c"],
    values: Float[np.ndarray, "_ _ c"],
    where: Bool[np.ndarray, "h w"],
    window: tuple[slice, slice] = np.s_[:, :],
) -> Float[np.ndarray, "h w c"]:
    """Return `image` with `values`, which cover `window`, written at the pixels in `where`.

    A NumPy `image` is modified in place.
    """
    if is_traced(image):
        merged = jnp.where(where[window][..., None], values, image[window])
        return image.at[window].set(merged)  # type: ignore[attr-defined]
    np.copyto(image[window], values, where=where[window][..., None])
    return image
