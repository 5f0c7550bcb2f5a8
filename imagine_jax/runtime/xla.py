"""Control over XLA's code generation: fusion, cache-sized loops, precision and custom gradients."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

# A chunk must fit in a CPU's cache. On an accelerator, the limit only bounds memory use.
_CPU_CHUNK_ELEMENTS = 1 << 17
_ACCELERATOR_CHUNK_ELEMENTS = 1 << 27


def is_traced(value: object) -> bool:
    """Return whether `value` is a JAX tracer, as when a model is exported."""
    return isinstance(value, jax.core.Tracer)


def is_cpu_backend() -> bool:
    """Return whether to use code tuned for CPUs. Both variants are correct on every device."""
    return jax.default_backend() == "cpu"


def with_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's `function` so that its matrix products and convolutions keep all of float32.

    By default a TPU rounds their operands to 8 bits, and a GPU to 11. Finite differences and
    likelihoods of many pixels need more.
    """

    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return call


def sum_unrolled(terms: Iterable[Array]) -> Array:
    """Add `terms` one by one, which is many times faster than XLA's reduction of a short axis."""
    return reduce(operator.add, terms)


@jax.custom_vjp
def prevent_fusion(array: Array) -> Array:
    """Return `array` unchanged, forcing XLA to materialise it and its gradient.

    Fusion may recompute an array for each use, with different rounding each time. On a CPU, XLA
    removes optimisation barriers before fusion, but keeps a loop whose condition is behind one.
    """
    if not is_cpu_backend():
        return lax.optimization_barrier(array)
    opaque_false = lax.optimization_barrier(jnp.bool_(False))
    state = opaque_false, array
    return lax.while_loop(lambda state: state[0], lax.optimization_barrier, state)[1]


prevent_fusion.defvjp(
    lambda array: (prevent_fusion(array), None), lambda _, cotangent: (prevent_fusion(cotangent),)
)


def with_linear_vjp(
    function: Callable[..., Array],
    coefficients_vjp: Callable[..., Array],
    transpose: Callable[..., Array],
) -> Callable[..., Array]:
    """Attach a custom VJP to a linear operator. XLA removes whichever gradient is unused.

    Args:
        function: Maps `(static, indices, coefficients, values)` to an array that is linear in
            `values`. `static` is hashable, and `indices` is a pytree without a gradient.
        coefficients_vjp: Maps those arguments and the cotangent to the gradient of `coefficients`.
        transpose: Maps `(static, indices, coefficients, cotangent)` to the gradient of `values`.
    """

    # Not `symbolic_zeros`: JAX 0.10 confuses residuals that differ between two uses of one trace.
    def forward(static: Any, *operands: PyTree) -> tuple[Array, PyTree]:
        return wrapped(static, *operands), operands

    def backward(static: Any, residuals: PyTree, cotangent: Array) -> PyTree:
        indices, coefficients, values = residuals
        arguments = static, indices, coefficients
        gradient = coefficients_vjp(*arguments, values, cotangent).astype(coefficients.dtype)
        return None, gradient, transpose(*arguments, cotangent)

    wrapped = jax.custom_vjp(function, nondiff_argnums=(0,))
    wrapped.defvjp(forward, backward)
    return wrapped


def _multiply_rows(_static: None, _indices: None, factors: Array, values: Array) -> Array:
    return factors * values


def _compute_factors_gradient(
    _static: None, _indices: None, _factors: Array, values: Array, cotangent: Array
) -> Array:
    # Otherwise XLA fuses every term of `values` into the reduction, and materialises each one.
    return prevent_fusion(values * cotangent).sum(axis=1, keepdims=True)


# `scale_rows(factors, values)` multiplies `values` (n, c) by `factors` (n, 1), with a faster VJP.
scale_rows = partial(
    with_linear_vjp(_multiply_rows, _compute_factors_gradient, _multiply_rows), None, None
)


@custom_vmap
def compute_vmap_max(value: Array) -> Array:
    """Return the maximum of `value` over all `vmap` axes, so that control flow stays unbatched."""
    return value


@compute_vmap_max.def_vmap
def _reduce_vmap_axis(_size: int, _batched: list[bool], values: Array) -> tuple[Array, bool]:
    return compute_vmap_max(values.max(axis=0)), False


def get_concrete_max(value: Array) -> int | None:
    """Return the maximum of the scalar `value` over all `vmap` axes, or None under `jit`."""
    value = compute_vmap_max(value) if is_traced(value) else value
    return None if is_traced(value) else int(value)


class Chunk:
    """A fixed-size range of rows. The last chunk is shifted back to stay in bounds.

    Attributes:
        indices: The row indices.
        is_unvisited: False for the rows that the previous chunk also covers.
    """

    def __init__(self, index: Array, size: int, row_count: int) -> None:
        self._start, self._size = jnp.minimum(index * size, row_count - size), size
        self.indices = self._start + jnp.arange(size, dtype=jnp.int32)
        may_overlap = row_count % size != 0
        self.is_unvisited = self.indices >= index * size if may_overlap else jnp.ones(size, bool)

    def read(self, array: Array, axis: int = 0) -> Array:
        """Return this chunk of `array` along `axis`."""
        return lax.dynamic_slice_in_dim(
            array, self._start, self._size, axis, allow_negative_indices=False
        )

    def write(self, array: Array, update: Array, axis: int = 0) -> Array:
        """Return `array` with this chunk along `axis` replaced by `update`."""
        return lax.dynamic_update_slice_in_dim(
            array, update, self._start, axis, allow_negative_indices=False
        )


def fold_chunks(
    step: Callable[[PyTree, Chunk], PyTree],
    state: PyTree,
    row_count: int,
    elements_per_row: int,
    active_row_count: Array | None = None,
) -> PyTree:
    """Apply `state = step(state, chunk)` for each chunk of `row_count` rows, and return `state`.

    `elements_per_row` determines the chunk size. Chunks beyond `active_row_count` are skipped.
    """
    max_elements = _CPU_CHUNK_ELEMENTS if is_cpu_backend() else _ACCELERATOR_CHUNK_ELEMENTS
    max_size = max(max_elements // elements_per_row, 1)
    if max_size >= row_count:
        return step(state, Chunk(jnp.int32(0), row_count, row_count))
    size = 1 << max_size.bit_length() - 1
    end = row_count if active_row_count is None else compute_vmap_max(active_row_count)
    chunk_count = (end + size - 1) // size
    return lax.fori_loop(
        0, chunk_count, lambda index, state: step(state, Chunk(index, size, row_count)), state
    )


def gather_clipped(array: Array, index: Array | tuple[Any, ...]) -> Array:
    """Return `array[index]`, clipping `index` to the bounds.

    Negative indices do not wrap around, because wrapping would cost as much as the gather.
    """
    return array.at[index].get(mode="clip", wrap_negative_indices=False)
