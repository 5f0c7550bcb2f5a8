"""Validation and conversion of the arrays that callers pass.

Arrays in host memory are handled by NumPy, which needs no compilation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from imagine_jax.bilateral.simplices import compute_periods_per_sigma
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import is_traced

# Below this magnitude, float32 resolves a feature to 1e-4 standard deviations.
_MAX_UNCENTRED_FEATURE = 1024


class PointSet(NamedTuple):
    """The features of some points, and a mask that is False for padding."""

    features: Any
    valid: Any


def is_on_host(array: Array) -> bool:
    """Return whether `array` is concrete and in host memory."""
    return not is_traced(array) and all(device.platform == "cpu" for device in array.devices())


def as_array(value: ArrayLike) -> Any:
    """Return a NumPy view of `value` if it is in host memory, and otherwise `value` itself."""
    return value if isinstance(value, jax.Array) and not is_on_host(value) else np.asarray(value)


def get_array_module(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`.

    Unlike `image.conversion.get_array_namespace`, this keeps concrete arrays on their device.
    """
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def contains_tracer(tree: PyTree) -> bool:
    """Return whether any leaf of `tree` is traced by `jit`, `vmap` or `grad`."""
    return any(map(is_traced, jax.tree.leaves(tree)))


def is_concrete_and(array: Any, predicate: Callable[[Any], Any]) -> bool:
    """Return `predicate(array)`, or False if `array` is traced and so cannot be inspected."""
    with jax.ensure_compile_time_eval():
        return not is_traced(array) and bool(predicate(array))


@jax.jit
def _compute_min_max_on_device(array: Array) -> Array:
    # XLA's reductions of large arrays may ignore a NaN, whereas NumPy's propagate it.
    return jnp.where(jnp.isnan(array).any(), np.nan, jnp.stack([array.min(), array.max()]))


def compute_min_max(array: Any) -> np.ndarray:
    """Return the minimum and maximum of a concrete `array`, with at most one device transfer."""
    if isinstance(array, jax.Array):
        return np.asarray(_compute_min_max_on_device(array))
    return np.asarray([array.min(), array.max()])


def _promote_to_float(array: Any) -> Any:
    """Convert to float32 unless `array` is float64; sums over many points need that precision."""
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def validate_scores(name: str, scores: ArrayLike) -> Any:
    """Return `scores` as floats of shape (*points, labels). Errors call the argument `name`."""
    scores = as_array(scores)
    if scores.ndim < 2 or not scores.size:
        raise InputError(
            f"`{name}` has shape {scores.shape}; pass at least one point, with labels on the last"
            " axis"
        )
    return _promote_to_float(scores)


def validate_values(
    name: str, values: ArrayLike, row_count: int, row_description: str = "input points"
) -> Any:
    """Return `values` as floats of shape (`row_count`, channels).

    Errors call the argument `name`, and its rows `row_description`.
    """
    values = as_array(values)
    if values.ndim != 2 or len(values) != row_count or not values.size:
        raise InputError(
            f"`{name}` has shape {values.shape}, for {row_count} {row_description}; pass"
            f" ({row_count}, channels)"
        )
    return _promote_to_float(values)


def validate_mask(name: str, valid: ArrayLike | None, shape: tuple[int, ...]) -> Any:
    """Return `valid` as a bool array of `shape`, all True if it is None. Errors call it `name`."""
    valid = np.ones(shape, bool) if valid is None else as_array(valid)
    if valid.shape != shape or valid.dtype != bool:
        raise InputError(
            f"`{name}` has dtype {valid.dtype} and shape {valid.shape}; pass bool of shape {shape}"
        )
    return valid


def _validate_point_set(prefix: str, features: ArrayLike, valid: ArrayLike | None) -> PointSet:
    features = as_array(features)
    if features.ndim != 2 or not features.size:
        raise InputError(
            f"`{prefix}features` has shape {features.shape}; pass (points, dimensions), with at"
            " least one of each"
        )
    return PointSet(features, validate_mask(f"{prefix}valid", valid, features.shape[:1]))


def validate_point_sets(
    features: ArrayLike,
    out_features: ArrayLike | None,
    valid: ArrayLike | None,
    out_valid: ArrayLike | None,
) -> list[PointSet]:
    """Return the input points (`features`, `valid`), then any outputs (the `out_` arguments)."""
    inputs = _validate_point_set("", features, valid)
    if out_features is None:
        if out_valid is not None:
            raise InputError("`out_valid` needs `out_features`; without them, use `valid`")
        return [inputs]
    outputs = _validate_point_set("out_", out_features, out_valid)
    if (d := inputs.features.shape[1]) != outputs.features.shape[1]:
        raise InputError(
            f"`features` has {d} dimensions but `out_features` has {outputs.features.shape[1]};"
            " pass the same number"
        )
    return [inputs, outputs]


def concatenate_point_sets(point_sets: list[PointSet]) -> PointSet:
    """Concatenate `point_sets` into one, with its features centred and transposed to (d, n)."""
    features, valid = (
        arrays[0] if len(arrays) == 1 else get_array_module(*arrays).concatenate(arrays)
        for arrays in zip(*point_sets, strict=True)
    )
    return PointSet(centre_features(features, valid).T, valid)


def centre_features(features: Any, valid: Any) -> Any:
    """Convert NumPy `features` of a wider dtype to float32, first removing any large offset.

    The offset would cost precision. It is the median of the `valid` points, rounded to whole
    periods of the lattice, so removing it changes no result. Other arrays are returned unchanged.
    """
    if not isinstance(features, np.ndarray) or np.can_cast(features.dtype, np.float32):
        return features
    points = features.reshape(-1, features.shape[-1])
    points = points[valid.ravel()] if isinstance(valid, np.ndarray) else points
    points = points[np.isfinite(points).all(axis=1)]
    if np.abs(points).max(initial=0) < _MAX_UNCENTRED_FEATURE:
        return features.astype(np.float32)
    median = np.sort(points, axis=0)[len(points) // 2]
    periods = compute_periods_per_sigma(features.shape[-1])
    phase = median * periods % 1 / periods
    # Integers are subtracted exactly. Unsigned ones wrap around, which the signed dtype undoes.
    dtype = np.float64 if features.dtype.kind == "f" else np.int64
    return (features.astype(dtype) - median.astype(dtype) + phase).astype(np.float32)
