"""Convolutional networks. All take batches laid out as (batch, height, width, channels)."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from einops import rearrange
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FeatureMaps = Float[Array, "*b _ _ _"]


def _pad_to_multiple(x: FeatureMaps, multiple: int) -> FeatureMaps:
    *batch, height, width, _ = x.shape
    padding = (0, -height % multiple), (0, -width % multiple)
    return jnp.pad(x, (*((0, 0) for _ in batch), *padding, (0, 0)))


def space_to_depth(x: FeatureMaps, factor: int) -> FeatureMaps:
    """Move each `factor` x `factor` block of `x` into the channels, zero-padding partial blocks."""
    x = _pad_to_multiple(x, factor)
    return rearrange(x, "... (h i) (w j) c -> ... h w (i j c)", i=factor, j=factor)


def depth_to_space(x: FeatureMaps, factor: int) -> FeatureMaps:
    """Move the channels of `x` into `factor` x `factor` blocks, inverting `space_to_depth`."""
    return rearrange(x, "... h w (i j c) -> ... (h i) (w j) c", i=factor, j=factor)


def _max_pool(x: FeatureMaps) -> FeatureMaps:
    # The gradients of `nn.max_pool` and of a reduction are several times slower on CPU.
    corners = rearrange(_pad_to_multiple(x, 2), "b (h i) (w j) c -> (i j) b h w c", i=2, j=2)
    return functools.reduce(jnp.maximum, corners)


class Network(nn.Module, kw_only=True):
    """The base class of the networks, with their initialisation, normalisation and precision.

    Attributes:
        batch_norm: If true, apply batch normalisation before each activation.
        init_std: The standard deviation of the normal weight initialiser; 0 selects fan-in scaling.
        axis_name: The `pmap` axis over which batch statistics are averaged.
        dtype: The computation dtype. Weights, statistics and outputs are always float32.
    """

    batch_norm: bool = False
    init_std: float = 0.0
    axis_name: str | None = None
    dtype: DTypeLike = jnp.float32

    def _build_initializer(self, gain: float = 1.0) -> nn.initializers.Initializer:
        if self.init_std:
            return nn.initializers.normal(self.init_std)
        return nn.initializers.variance_scaling(gain, "fan_in", "uniform")

    def _apply_dense(self, x: Array, width: int, gain: float = 1.0) -> Array:
        return nn.Dense(width, dtype=self.dtype, kernel_init=self._build_initializer(gain))(x)

    def _apply_conv(self, x: FeatureMaps, width: int, gain: float = 1.0) -> FeatureMaps:
        initializer = self._build_initializer(gain)
        return nn.Conv(width, (3, 3), dtype=self.dtype, kernel_init=initializer)(x)

    def _apply_residual_block(
        self, x: FeatureMaps, activation: Callable[[FeatureMaps], FeatureMaps] = nn.relu
    ) -> FeatureMaps:
        hidden = self._apply_conv(activation(x), x.shape[-1], gain=2)
        return x + self._apply_conv(activation(hidden), x.shape[-1], gain=0.1)

    def _apply_norm(self, x: FeatureMaps, train: bool) -> FeatureMaps:
        if not self.batch_norm:
            return x
        return nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype, axis_name=self.axis_name)(x)


class UNet(Network):
    """A U-Net for inputs of any size, with one encoder and a decoder for each output.

    Attributes:
        outputs: The number of channels of each output.
        widths: The number of channels at each level. Each level halves the resolution.
        patch: The space-to-depth factor at the input. It trades resolution for channels, which
            makes the convolutions more efficient.
        blocks: The number of residual blocks at the coarsest level.
        residual: If true, resample with linear layers and add each convolution to its input, which
            converges faster. If false, use max pooling and plain convolutions, as in the paper.
        one_decoder: If true, the outputs share all decoder layers except the last.
        leak: The negative slope of the leaky ReLU.
    """

    outputs: Sequence[int]
    widths: Sequence[int]
    patch: int = 1
    blocks: int = 0
    residual: bool = True
    one_decoder: bool = False
    leak: float = 0.0

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], train: bool) -> list[Float[Array, "b h w _"]]:
        """Return one array per output for the batch `x`; `train` selects batch statistics."""
        _, height, width, _ = x.shape
        x = self._apply_conv(space_to_depth(x, self.patch), self.widths[0])
        skips = [x if self.residual else self._apply_activation(x, train)]
        for channels in self.widths[1:]:
            skips.append(self._apply_down_block(skips[-1], channels, train))
        x = skips.pop()
        for _ in range(self.blocks):
            x = self._apply_residual_block(
                x, functools.partial(self._apply_activation, train=train)
            )

        results: list[Array] = []
        for channels in self.outputs:
            if not (results and self.one_decoder):
                decoded = x
                for skip in reversed(skips):
                    decoded = self._apply_up_block(decoded, skip, train)
            patches = self._apply_dense(decoded, channels * self.patch**2, gain=1e-4)
            output = depth_to_space(patches, self.patch)
            results.append(output[:, :height, :width].astype(jnp.float32))
        return results

    def _apply_activation(self, x: FeatureMaps, train: bool) -> FeatureMaps:
        x = self._apply_norm(x, train)
        return nn.leaky_relu(x, self.leak) if self.leak else nn.relu(x)

    def _apply_residual_conv(self, x: FeatureMaps, train: bool) -> FeatureMaps:
        return x + self._apply_conv(self._apply_activation(x, train), x.shape[-1], gain=0.5)

    def _apply_down_block(self, x: FeatureMaps, channels: int, train: bool) -> FeatureMaps:
        if self.residual:
            x = self._apply_dense(space_to_depth(x, 2), channels)
            return self._apply_residual_conv(x, train)
        return self._apply_activation(self._apply_conv(_max_pool(x), channels, gain=2), train)

    def _apply_up_block(self, x: FeatureMaps, skip: FeatureMaps, train: bool) -> FeatureMaps:
        # A 2x2 transposed convolution of stride 2, written as a matrix product.
        x = depth_to_space(self._apply_dense(x, 4 * skip.shape[-1], gain=0.5), 2)
        x = x[:, : skip.shape[1], : skip.shape[2]]
        if self.residual:
            return self._apply_residual_conv(x + skip, train)
        x = self._apply_activation(x, train) + skip
        return self._apply_activation(self._apply_conv(x, skip.shape[-1]), train)


class Discriminator(Network):
    """A patch discriminator for inputs of any size, with logits at one or several depths.

    Attributes:
        widths: The number of channels of each 4x4 convolution of stride 2.
        depths: The 1-based indices of the convolutions whose outputs are scored.
        whole_image: If true, a dense layer gives one logit per image, which fixes the input size.
    """

    widths: Sequence[int]
    depths: Sequence[int]
    whole_image: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], train: bool = True) -> list[Float[Array, "b _"]]:
        """Return the logits that the patches of the batch `x` are real, one array per depth.

        `train` selects batch statistics.
        """
        logits = []
        for depth, channels in enumerate(self.widths[: max(self.depths)], start=1):
            # Strided convolutions are slow in XLA on CPU. This is an equivalent 2x2 convolution.
            x = space_to_depth(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), 2)
            x = nn.Conv(
                channels,
                (2, 2),
                padding="VALID",
                dtype=self.dtype,
                kernel_init=self._build_initializer(2),
            )(x)
            x = nn.leaky_relu(self._apply_norm(x, train), 0.2)
            if depth in self.depths:
                features = x.reshape(len(x), -1) if self.whole_image else x
                patch_logits = self._apply_dense(features, 1).reshape(len(x), -1)
                logits.append(patch_logits.astype(jnp.float32))
        return logits


class Classifier(Network):
    """A small CNN that predicts class logits for images of a fixed size.

    Attributes:
        classes: The number of classes.
        widths: The number of channels of each convolution.
    """

    classes: int
    widths: Sequence[int] = (16, 32)

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b classes"]:
        for channels in self.widths:
            x = nn.relu(_max_pool(self._apply_conv(x, channels, gain=2)))
        return self._apply_dense(x.reshape(len(x), -1), self.classes).astype(jnp.float32)
