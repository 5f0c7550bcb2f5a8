"""Priors that shrink the DCT coefficients of overlapping blocks, by a fixed or learned rule."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from flax import linen as nn
from jaxtyping import Array, Float

from imagine_jax.nets import UNet, depth_to_space, space_to_depth

Images = Float[Array, "*b h w c"]
# For each block, `BLOCK_AREA` coefficients of each channel. The means come first.
Coefficients = Float[Array, "*b rows columns _"]

BLOCK_AREA = 16


class StepInputs(NamedTuple):
    """The batched inputs of the network in one step of an unrolled generator.

    Attributes:
        estimate: The layers so far, in 0..1.
        update: The change that a data-consistency step would make, in units of `error`.
        error: The scale of each example's error, of shape (b, 1, 1, 1).
        context: Further channels: the log of `error`, the progress and the task's `features`.
        step: The index of the step.
    """

    estimate: Images
    update: Images
    error: Float[Array, "b 1 1 1"]
    context: Images
    step: int

    def concatenate(self) -> Images:
        """Return the input of a network that takes one array."""
        return jnp.concatenate([2 * self.estimate - 1, self.update, self.context], axis=-1)


def _split_cells(images: Images, step: Array | int) -> tuple[Array, Callable[[Array], Images]]:
    """Return the 2x2 cells of `images`, on a grid that shifts with `step`, and the inverse."""
    *batch, height, width, channel_count = images.shape
    offset, zeros = (step % 2, (step + step // 2) % 2), (0,) * len(batch)
    padded = jnp.pad(images, [*[(0, 0)] * len(batch), (3, 4), (3, 4), (0, 0)], "reflect")
    window_shape = (*batch, (height + 6) // 2 * 2, (width + 6) // 2 * 2, channel_count)
    window = jax.lax.dynamic_slice(padded, (*zeros, *offset, 0), window_shape)

    def join_cells(cells: Array) -> Images:
        start = (*zeros, 3 - offset[0], 3 - offset[1], 0)
        return jax.lax.dynamic_slice(depth_to_space(cells, 2), start, images.shape)

    return space_to_depth(window, 2), join_cells


def _gather_blocks(cells: Array) -> Array:
    corners = slice(None, -1), slice(1, None)
    return jnp.concatenate([cells[..., y, x, :] for y in corners for x in corners], axis=-1)


def transform_blocks(
    images: Images, step: Array | int
) -> tuple[Coefficients, Callable[[Coefficients], Images]]:
    """Return the DCT of `images` over channels and 4x4 blocks, and the inverse transform.

    The blocks overlap by half. Their grid shifts with `step`, with a period of 4.
    """
    channel_count = images.shape[-1]
    spatial, spectral = (scipy.fft.dct(np.eye(n), norm="ortho", axis=0) for n in (4, channel_count))
    halves = spatial.reshape(4, 2, 2)
    basis = np.einsum("aui,bvj,dc->uvijcabd", halves, halves, spectral)
    basis = basis.reshape(BLOCK_AREA * channel_count, -1)
    cells, join_cells = _split_cells(images, step)

    def invert(coefficients: Coefficients) -> Images:
        # The basis is orthonormal, and four blocks cover each pixel.
        (sums,) = jax.linear_transpose(_gather_blocks, cells)(coefficients @ (basis.T / 4))
        return join_cells(sums)

    return _gather_blocks(cells) @ basis, invert


def _mask_means(coefficients: Coefficients) -> np.ndarray:
    """Return 0 for each of `coefficients` that is the mean of a block, and otherwise 1."""
    count = coefficients.shape[-1]
    return (np.arange(count) >= count // BLOCK_AREA).astype(np.float32)


def shrink_blocks(images: Images, threshold: Float[Array, ""], step: Array | int) -> Images:
    """Suppress the detail of `images` whose coefficients, at `step`, are below `threshold`."""
    coefficients, invert = transform_blocks(images, step)
    attenuation = _mask_means(coefficients) / (1 + (coefficients / threshold) ** 4)
    return invert((1 - attenuation) * coefficients)


class ShrinkageNet(nn.Module):
    """The default network of an unrolled generator.

    For each coefficient, it predicts a gain on the estimate, a gain on the update, and an offset.

    Attributes:
        unet: Predicts those on the grid of blocks: three outputs of `BLOCK_AREA` times the
            estimate's channel count.
    """

    unet: UNet

    @nn.compact
    def __call__(self, inputs: StepInputs, train: bool) -> Images:
        """Return the correction for `inputs`, in units of their `error`; `train` sets the mode."""
        estimate, invert = transform_blocks(inputs.estimate, inputs.step)
        update, _ = transform_blocks(inputs.update, inputs.step)
        detail = _mask_means(estimate) * estimate / inputs.error
        context, _ = _split_cells(
            jnp.concatenate([2 * inputs.estimate - 1, inputs.context], -1), inputs.step
        )
        magnitudes = [2 * jnp.sqrt(jnp.abs(x) + 0.01) - 1 for x in (detail, detail + update)]
        signed = detail / (1 + jnp.abs(detail))
        # The last pixel of a block's first cell lies at its centre.
        centres = jnp.split(context[:, :-1, :-1], 4, axis=-1)[-1]
        features = jnp.concatenate([*magnitudes, signed, centres], axis=-1)
        features = nn.Dense(self.unet.widths[0], dtype=self.unet.dtype)(features)
        estimate_gain, update_gain, offset = self.unet(nn.relu(features), train)
        return invert(estimate_gain * signed + 2 * update_gain * update + 0.3 * offset)
