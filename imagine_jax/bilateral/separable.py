"""The separable Gaussian blur of an image or a volume, without a lattice.

A Gaussian is the composition of two narrower ones. The intermediate signal is smooth enough that
every second, third or fourth line represents it to within 0.1%. So each axis but the last is
blurred by a downsampling pass and an upsampling pass, which gather whole blocks of `BLOCK_SIZE`
points. The last axis is blurred in between, by summing shifted copies of the flat array.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from imagine_jax.bilateral.grid import BLOCK_SIZE, GridLayout
from imagine_jax.bilateral.operators import sum_weighted_rows
from imagine_jax.runtime.xla import gather_clipped, prevent_fusion, sum_unrolled, with_linear_vjp

_RADIUS_IN_SIGMAS = 3
# The radius must not exceed one block. A wider Gaussian is faster on a lattice.
MAX_SIGMA_PX = BLOCK_SIZE / _RADIUS_IN_SIGMAS
_MIN_SIGMA_PER_STRIDE = 1.25
# A downsampled axis has a margin outside the grid, of at most this fraction of its size.
_MAX_MARGIN_FRACTION = 1 / 4


class AxisPlan(NamedTuple):
    """The static parameters of the blur along one axis.

    Attributes:
        radius: The radius of each pass, in pixels.
        stride: The downsampling factor between the two passes, or 1 for a single pass.
    """

    radius: int
    stride: int


BlurPlan = tuple[AxisPlan, ...]
# Either a fixed radius for Gaussians of any sigma, or the sigmas (one, or one for each axis) from
# which to derive the radii and strides.
Support = int | tuple[float, ...]


class _Pass(NamedTuple):
    """The input blocks that each output block reads, and the tap that weights each of them."""

    block_indices: Int[Array, "blocks t"]
    tap_indices: Int[Array, "blocks t"]


# For each axis but the last: its downsampling pass, and its upsampling pass if `stride` > 1.
Passes = tuple[list[_Pass], list[_Pass | None]]


def plan_blur(shape: tuple[int, ...], support: Support) -> BlurPlan:
    """Choose the radius and stride along each axis of a grid of `shape`, for `support`."""
    if not isinstance(support, tuple):
        return (AxisPlan(support, 1),) * len(shape)

    def plan_axis(size: int, sigma: float) -> AxisPlan:
        stride = int(sigma / _MIN_SIGMA_PER_STRIDE)
        radius = math.ceil(_RADIUS_IN_SIGMAS * sigma / 2**0.5 - 0.5)
        if stride > 1 and 2 * radius + stride <= _MAX_MARGIN_FRACTION * size:
            return AxisPlan(radius, stride)
        return AxisPlan(math.ceil(_RADIUS_IN_SIGMAS * sigma), 1)

    # A size of 0 keeps the last axis from being downsampled.
    return tuple(map(plan_axis, (*shape[:-1], 0), np.broadcast_to(support, len(shape))))


def _build_pass(
    axis: AxisPlan,
    block_count: int,
    block_stride: Array,
    fine_size: Array,
    coarse_size: Array,
    upsample: bool,
) -> _Pass:
    """Index `block_count` output blocks, for an axis whose lines are `block_stride` blocks each."""
    radius, stride = axis
    margin = radius if stride > 1 else 0
    output_size, input_size = (fine_size, coarse_size) if upsample else (coarse_size, fine_size)
    input_spacing = stride if upsample else 1
    block = jnp.arange(block_count, dtype=jnp.int32)[:, None]
    line = lax.div(block, block_stride)
    outer_index, coordinate = lax.div(line, output_size), lax.rem(line, output_size)
    # The position of tap 0, in full-resolution lines from the first input line.
    origin = (coordinate + margin if upsample else coordinate * stride - margin) - radius
    first_line = (
        lax.div(origin + input_spacing - 1, np.int32(input_spacing)) if upsample else origin
    )
    input_lines = first_line + np.arange(2 * radius // input_spacing + 1, dtype=np.int32)
    # Lines outside the input use the zero tap that `_apply_pass` appends.
    is_inside = (input_lines >= 0) & (input_lines < input_size)
    tap_indices = jnp.where(is_inside, input_lines * input_spacing - origin, 2 * radius + 1)
    block_indices = (outer_index * input_size + input_lines - line) * block_stride + block
    return _Pass(prevent_fusion(block_indices), tap_indices)


def build_passes(plan: BlurPlan, layout: GridLayout) -> Passes:
    """Return the gather indices that `blur_grid` needs to apply `plan` to a grid with `layout`."""
    downsampling_passes, upsampling_passes = [], []
    block_count = len(layout.valid) // BLOCK_SIZE
    for index, axis in enumerate(plan[:-1]):
        size = layout.padded_shape[index]
        block_stride = jnp.prod(layout.padded_shape[index + 1 :], dtype=jnp.int32) // BLOCK_SIZE
        coarse_size, upsampling = size, None
        if axis.stride > 1:
            coarse_size = (size - 1 + 2 * axis.radius) // axis.stride + 1
            upsampling = _build_pass(
                axis, block_count, block_stride, size, coarse_size, upsample=True
            )
            block_count = math.ceil(block_count * (1 + _MAX_MARGIN_FRACTION) / axis.stride)
        downsampling = _build_pass(
            axis, block_count, block_stride, size, coarse_size, upsample=False
        )
        downsampling_passes.append(downsampling)
        upsampling_passes.append(upsampling)
    return downsampling_passes, upsampling_passes


def _list_pass_axes(plan: BlurPlan) -> list[int]:
    """Return the axis of each pass in order: all axes, then the upsampled ones reversed."""
    axes = range(len(plan))
    return [*axes, *(axis for axis in reversed(axes) if plan[axis].stride > 1)]


def _compute_taps(plan: BlurPlan, sigma_px: Float[Array, " axes"]) -> list[Array]:
    """Return the taps of each pass. Their scale is arbitrary, as this blur is always normalised."""
    axis_taps = []
    for (radius, stride), sigma in zip(plan, sigma_px, strict=True):
        distances = np.arange(-radius, radius + 1, dtype=np.float32) / sigma
        # Each of two passes has half of the variance.
        axis_taps.append(jnp.exp(-(distances**2) / (1 if stride > 1 else 2)))
    return [axis_taps[axis] for axis in _list_pass_axes(plan)]


def _apply_pass(blur_pass: _Pass, taps: Array, blocks: Array) -> Array:
    weights = prevent_fusion(gather_clipped(jnp.append(taps, 0), blur_pass.tap_indices))
    return sum_weighted_rows(blur_pass.block_indices, weights, blocks)


def _blur_last_axis(taps: Array, blocks: Array) -> Array:
    flat_values = prevent_fusion(jnp.pad(blocks, ((1, 1), (0, 0)))).ravel()
    channels = blocks.shape[1] // BLOCK_SIZE
    return sum_unrolled(
        tap * flat_values[shift * channels :][: blocks.size]
        for shift, tap in enumerate(prevent_fusion(taps), BLOCK_SIZE - len(taps) // 2)
    ).reshape(blocks.shape)


def _apply_passes(passes: Passes, pass_taps: list[Array], values: Array) -> Array:
    downsampling_passes, upsampling_passes = passes
    last_axis = len(downsampling_passes)
    blocks = values.reshape(-1, BLOCK_SIZE * values.shape[1])
    for blur_pass, taps in zip(downsampling_passes, pass_taps[:last_axis], strict=True):
        blocks = _apply_pass(blur_pass, taps, prevent_fusion(blocks))
    blocks = _blur_last_axis(pass_taps[last_axis], blocks)
    remaining_passes = filter(None, reversed(upsampling_passes))
    for blur_pass, taps in zip(remaining_passes, pass_taps[last_axis + 1 :], strict=True):
        blocks = _apply_pass(blur_pass, taps, prevent_fusion(blocks.ravel()).reshape(blocks.shape))
    return blocks.reshape(values.shape)


def _blur_grid(
    plan: BlurPlan, passes: Passes, sigma_px: Array, values: Float[Array, "n c"]
) -> Array:
    """Blur `values`, which must be zero for padding. The results for padding are meaningless."""
    return _apply_passes(passes, _compute_taps(plan, sigma_px), values)


def _compute_sigma_gradient(
    plan: BlurPlan, passes: Passes, sigma_px: Array, values: Array, cotangent: Array
) -> Array:
    """Apply the product rule: each term replaces the taps of one pass by their derivative."""
    taps, derivatives = jax.jvp(
        lambda sigma: _compute_taps(plan, sigma), (sigma_px,), (jnp.ones_like(sigma_px),)
    )

    def compute_term(pass_index: Array) -> Array:
        pairs = enumerate(zip(derivatives, taps, strict=True))
        term_taps = [jnp.where(i == pass_index, *pair) for i, pair in pairs]
        return jnp.sum(prevent_fusion(_apply_passes(passes, term_taps, values)) * cotangent)

    terms = lax.map(compute_term, jnp.arange(len(taps)))
    return jax.ops.segment_sum(terms, np.array(_list_pass_axes(plan)), len(plan))


# `_blur_grid` with a custom VJP. The blur is symmetric, so it is its own transpose.
blur_grid: Callable[..., Array] = with_linear_vjp(
    _blur_grid, _compute_sigma_gradient, lambda *arguments: prevent_fusion(blur_grid(*arguments))
)
