"""The compiled mean-field iteration of a dense CRF, on flattened and padded points."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from imagine_jax.bilateral import separable
from imagine_jax.bilateral.filters import compute_lattice_scales
from imagine_jax.bilateral.grid import GridLayout
from imagine_jax.bilateral.indexing import VertexIndex
from imagine_jax.bilateral.kernels import Kernel, apply_compatibility
from imagine_jax.bilateral.lattice import Lattice, assemble_lattice
from imagine_jax.bilateral.normalisation import compute_scales
from imagine_jax.bilateral.operators import blur_axes, gather_from_vertices, scatter_to_vertices
from imagine_jax.runtime.xla import prevent_fusion, scale_rows, sum_unrolled

Scores = Float[Array, "n labels"]
Factors = Float[Array, "n 1"]
BlurPlans = tuple[separable.BlurPlan, ...]


class KernelFilter(NamedTuple):
    """The normalised filter of one kernel.

    Attributes:
        operator: A lattice, or the passes and sigmas of a separable blur.
        input_scale: The factors to apply before filtering, or None if there are none.
        output_scale: The factors to apply after filtering.
    """

    operator: Lattice | tuple[separable.Passes, Array]
    input_scale: Factors | None
    output_scale: Factors


class FilterBank(NamedTuple):
    """The part of a CRF that is independent of the labels.

    Attributes:
        filters: One filter for each kernel, with the separable ones first.
        belief_scale: The factors by which beliefs are multiplied before any filter reads them.
    """

    filters: list[KernelFilter]
    belief_scale: Factors


def _replace_zeros(scale: Factors) -> Factors:
    """Make `scale` safe to divide by. Only padding has a scale of zero."""
    return jnp.where(scale == 0, 1, scale)


def _build_separable_filter(
    kernel: Kernel, plan: separable.BlurPlan, layout: GridLayout, belief_scale: Factors | None
) -> tuple[KernelFilter, Factors]:
    """Return the filter of `kernel`, and the belief scale.

    The first filter's input scale becomes the belief scale, which saves a pass in every step.
    """
    passes = separable.build_passes(plan, layout)
    operator = passes, jnp.broadcast_to(kernel.sigma_px, len(plan))  # type: ignore[arg-type]
    compute_response = partial(separable.blur_grid, plan, *operator, layout.valid_weights)
    scales = compute_scales(kernel.normalise, lambda: prevent_fusion(compute_response()))
    input_scale, output_scale = (layout.valid_weights * scale for scale in scales)
    if belief_scale is None:
        return KernelFilter(operator, None, output_scale), input_scale
    input_scale = input_scale / _replace_zeros(belief_scale)
    return KernelFilter(operator, input_scale, output_scale), belief_scale


def _build_lattice_filter(
    kernel: Kernel, index: VertexIndex, capacity: int, belief_scale: Factors
) -> KernelFilter:
    lattice = assemble_lattice(index, capacity)
    input_scale, output_scale = compute_lattice_scales(lattice, kernel.normalise)
    # Splat and slice use the same weights, so the output scale divides their factor out again.
    weight_scale = prevent_fusion(input_scale / _replace_zeros(belief_scale))
    # pydensecrf divides by this constant, which any normalisation cancels.
    divisor = 1 + 2.0**-lattice.dimensions * (kernel.normalise == "none")
    output_scale = output_scale * lattice.validity_factor / divisor / _replace_zeros(weight_scale)
    lattice = lattice._replace(inputs=lattice.inputs.scale_weights(weight_scale))
    return KernelFilter(lattice, None, output_scale)


@partial(jax.jit, static_argnames=("plans", "capacities"))
def build_filter_bank(
    separable_kernels: Sequence[Kernel],
    plans: BlurPlans,
    lattice_kernels: Sequence[Kernel],
    indices: Sequence[VertexIndex],
    capacities: tuple[int, ...],
    layout: GridLayout,
) -> FilterBank:
    """Build the normalised filter of every kernel.

    Args:
        separable_kernels: The kernels that use a separable blur.
        plans: The blur plan of each separable kernel.
        lattice_kernels: The kernels that use a lattice.
        indices: The vertex index of each lattice kernel.
        capacities: The vertex capacity of each lattice kernel.
        layout: The layout of the points.
    """
    filters, belief_scale = [], None
    for kernel, plan in zip(separable_kernels, plans, strict=True):
        kernel_filter, belief_scale = _build_separable_filter(kernel, plan, layout, belief_scale)
        filters.append(kernel_filter)
    belief_scale = layout.valid_weights if belief_scale is None else belief_scale
    for kernel, index, capacity in zip(lattice_kernels, indices, capacities, strict=True):
        filters.append(_build_lattice_filter(kernel, index, capacity, belief_scale))
    return FilterBank(filters, belief_scale)


def _compute_message(
    kernel_filter: KernelFilter,
    plan: separable.BlurPlan | None,
    compatibility: Array,
    beliefs: Scores,
) -> Scores:
    """Return one kernel's contribution to the logits."""
    operator, input_scale, output_scale = kernel_filter
    is_potts = jnp.ndim(compatibility) == 0
    if isinstance(operator, Lattice):
        sums = scatter_to_vertices(operator.inputs, beliefs, operator.capacity + 1)
        sums = blur_axes(operator.axis_neighbours, operator.active_row_count, sums, False)
        sums = sums if is_potts else prevent_fusion(apply_compatibility(compatibility, sums))
        message = gather_from_vertices(operator.inputs, sums)
    else:
        beliefs = beliefs if input_scale is None else scale_rows(input_scale, beliefs)
        beliefs = beliefs if is_potts else apply_compatibility(compatibility, beliefs)
        message = separable.blur_grid(plan, *operator, beliefs)
    return scale_rows(output_scale * compatibility if is_potts else output_scale, message)


@jax.custom_vjp
def _compute_beliefs(logits: Scores, scale: Factors) -> Scores:
    """Return the softmax of `logits`, multiplied by each point's `scale`."""
    weights = jnp.exp(logits - logits.max(axis=1, keepdims=True))
    return prevent_fusion(weights * (scale / weights.sum(axis=1, keepdims=True)))


def _compute_beliefs_forward(
    logits: Scores, scale: Factors
) -> tuple[Scores, tuple[Scores, Factors]]:
    # The beliefs are the only array that the backward pass stores for each step.
    beliefs = _compute_beliefs(logits, scale)
    return beliefs, (beliefs, scale)


def _compute_beliefs_backward(
    residuals: tuple[Scores, Factors], cotangent: Scores
) -> tuple[Scores, Factors]:
    (beliefs, scale), cotangent = residuals, prevent_fusion(cotangent)
    scale_gradient = (beliefs * cotangent).sum(axis=1, keepdims=True) / _replace_zeros(scale)
    logits_gradient = prevent_fusion(beliefs * (cotangent - scale_gradient))
    return logits_gradient, scale_gradient.astype(scale.dtype)


_compute_beliefs.defvjp(_compute_beliefs_forward, _compute_beliefs_backward)


@partial(jax.jit, static_argnames=("plans", "step_count", "row_count"))
def infer_marginals(
    unary_logits: Scores,
    filter_bank: FilterBank,
    plans: BlurPlans,
    compatibilities: Sequence[Array],
    layout: GridLayout,
    step_count: int,
    row_count: int,
) -> Float[Array, "rows labels"]:
    """Run mean-field updates and return the beliefs, without the padding of each line.

    Args:
        unary_logits: The negated unaries, which must be finite for padding.
        filter_bank: The result of `build_filter_bank`.
        plans: The blur plan of each separable filter.
        compatibilities: The label compatibility of each filter.
        layout: The layout of the points.
        step_count: The number of updates.
        row_count: The number of rows of the result.
    """
    filters, belief_scale = filter_bank

    # Only the kernels' gradients need the intermediates, and recomputing is faster than storing.
    @partial(jax.checkpoint, prevent_cse=False)
    def add_messages(logits: Scores, beliefs: Scores) -> Scores:
        terms = zip_longest(filters, plans, compatibilities)
        messages = [_compute_message(*term, beliefs) for term in terms]
        return prevent_fusion(sum_unrolled([logits, *messages]))

    if unary_logits.shape[1] == 2 and not any(map(jnp.ndim, compatibilities)):
        # With two labels and Potts terms, only the difference of the beliefs needs filtering.
        unary_log_odds = prevent_fusion(unary_logits[:, 1:] - unary_logits[:, :1])

        def update_log_odds(_: Array, log_odds: Array) -> Array:
            difference = prevent_fusion(belief_scale * jnp.tanh(log_odds / 2))
            return add_messages(unary_log_odds, difference)

        log_odds = lax.fori_loop(0, step_count, update_log_odds, unary_log_odds)
        beliefs = prevent_fusion(jax.nn.sigmoid(log_odds * np.array([-1, 1], np.float32)))
    else:

        def update_logits(_: Array, logits: Scores) -> Scores:
            return add_messages(unary_logits, _compute_beliefs(logits, belief_scale))

        logits = lax.fori_loop(0, step_count, update_logits, unary_logits)
        beliefs = _compute_beliefs(logits, layout.valid_weights)
    return layout.remove_line_padding(beliefs, row_count)
