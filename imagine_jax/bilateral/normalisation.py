"""Normalisation of a filter by its response to an input of ones."""

from collections.abc import Callable
from typing import Literal, get_args

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from imagine_jax.errors import InputError

Normalisation = Literal["after", "before", "symmetric", "none"]
# A factor for each point. A Python float is always 1.0, and means no scaling.
Scale = Float[Array, "n 1"] | float

# A smaller response is rounding error. With a larger one, a division has a finite gradient.
_MIN_RESPONSE = 1e-12


def validate_normalisation(normalise: str) -> None:
    """Raise `InputError` unless `normalise` is a `Normalisation`."""
    if normalise not in get_args(Normalisation):
        raise InputError(f"`normalise` is {normalise!r}; choose from {get_args(Normalisation)}")


def _invert_response(response: Array, invert: Callable[[Array], Array]) -> Array:
    is_negligible = response < _MIN_RESPONSE
    return jnp.where(is_negligible, 0, invert(jnp.where(is_negligible, 1, response)))


def compute_scales(
    normalise: Normalisation,
    input_response: Callable[[], Array],
    cross_response: Callable[[], Array] | None = None,
    output_response: Callable[[], Array] | None = None,
) -> tuple[Scale, Scale]:
    """Return the factors for a filter's input and output. Only the required responses are computed.

    Args:
        normalise: The normalisation, as in `gaussian_filter`.
        input_response: Computes the response to ones, from the input points to themselves.
        cross_response: The same from the input points to separate output points, if there are any.
        output_response: The same from those output points to themselves.
    """
    if normalise == "after":
        return 1.0, _invert_response((cross_response or input_response)(), jnp.reciprocal)
    if normalise == "before":
        return _invert_response(input_response(), jnp.reciprocal), 1.0
    if normalise == "symmetric":
        input_scale = _invert_response(input_response(), lax.rsqrt)
        if output_response is None:
            return input_scale, input_scale
        return input_scale, _invert_response(output_response(), lax.rsqrt)
    return 1.0, 1.0
