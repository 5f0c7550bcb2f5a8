"""A small segmentation network, with bilateral inception modules between its last layers."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from imagine_jax.bilateral.inception import BilateralInception, inception_features, segment_means
from imagine_jax.image.resampling import average_pool
from imagine_jax.models.restoration import compute_pixel_positions
from imagine_jax.nets import Network, depth_to_space, space_to_depth

# The stride of the CNN's last feature map, in input pixels.
FEATURE_STRIDE = 8
# The stride of the superpixel map and of the logits, in input pixels.
OUTPUT_STRIDE = 2
# A backbone's patch covers this many of the CNN's cells along each axis.
_CELLS_PER_PATCH = 2
# The stride of a backbone's patches, in input pixels.
PATCH_STRIDE = _CELLS_PER_PATCH * FEATURE_STRIDE
# This scales a backbone's features to about unit variance.
_FEATURE_SCALE = 0.5


class SegmenterInput(NamedTuple):
    """An image or a crop of one, whose height and width are multiples of `FEATURE_STRIDE`.

    Attributes:
        image: RGB values in 0..1.
        segments: The superpixel index of each output position.
        vertical_range: The top and bottom of the crop, as fractions of the full image's height.
        patches: A pretrained backbone's features of the same region, if the model has a backbone.
    """

    image: Float[Array, "h w 3"]
    segments: Int[Array, "h/2 w/2"]
    vertical_range: Float[Array, " 2"]
    patches: Float[Array, "h/16 w/16 channels"] | None = None


class Segmenter(Network, kw_only=True):
    """A network that predicts class logits at half the input resolution.

    The last layers correspond to DeepLab's FC6, FC7 and FC8. Superpixels lose thin structures, so
    FC6 also contributes to the logits directly. A backbone's features enter the CNN, and also have
    a linear classifier, which needs the fewest examples.

    Attributes:
        labels: The number of classes.
        width: The number of channels of the CNN.
        blocks: The number of its residual blocks.
        kernels: The kernel counts of the inception modules after FC6 and FC7.
        inception: If false, omit the inception modules, as an ablation.
    """

    labels: int
    width: int = 64
    blocks: int = 3
    kernels: tuple[int, int] = (2, 6)
    inception: bool = True

    @nn.compact
    def __call__(self, inputs: SegmenterInput, max_segments: int) -> Float[Array, "h/2 w/2 labels"]:
        """Return the logits for `inputs`, whose superpixel indices are below `max_segments`."""
        segments = inputs.segments

        def upsample_logits(logits: Array) -> Array:
            shape = *segments.shape, self.labels
            return jax.image.resize(logits.astype(jnp.float32), shape, "linear")

        def apply_hidden_layer(x: Array) -> Array:
            return self._apply_dense(nn.relu(x), 2 * self.width, gain=2)

        def predict_logits(x: Array) -> Array:
            return self._apply_dense(nn.relu(x), self.labels, gain=0.01)

        patches = None if inputs.patches is None else _FEATURE_SCALE * inputs.patches
        fc6 = apply_hidden_layer(self._apply_cnn(inputs._replace(patches=patches)))
        fc6_logits = predict_logits(fc6)
        if patches is not None:
            patch_logits = self._apply_dense(patches, self.labels, gain=0.01)
            fc6_logits += jax.image.resize(patch_logits, fc6_logits.shape, "linear")
            fc6_logits += self._project_to_cells(patches, self.labels, gain=0.001)
        if not self.inception:
            return upsample_logits(fc6_logits + predict_logits(apply_hidden_layer(fc6)))

        positions = compute_pixel_positions(segments.shape, OUTPUT_STRIDE)
        colours = average_pool(inputs.image, OUTPUT_STRIDE)
        pixel_features = jnp.dstack([positions.reshape(*segments.shape, 2), colours])
        means, valid = segment_means(pixel_features, segments, max_segments)
        features = inception_features(means[:, :2], means[:, 2:])
        # Each cell of the CNN's feature map takes the features of the superpixel at its centre.
        step = FEATURE_STRIDE // OUTPUT_STRIDE
        cell_features = features[segments[step // 2 :: step, step // 2 :: step].ravel()]
        values = fc6.reshape(len(cell_features), -1).astype(jnp.float32)
        values = BilateralInception(self.kernels[0])(values, cell_features, features)
        fc7 = apply_hidden_layer(values).astype(jnp.float32)
        values = BilateralInception(self.kernels[1])(fc7, features, valid=valid)
        return upsample_logits(fc6_logits) + predict_logits(values)[segments]

    def _project_to_cells(self, patches: Array, width: int, gain: float = 1.0) -> Array:
        """Return `width` channels for each of the CNN's cells, from the patch that contains it."""
        cells = self._apply_dense(patches, _CELLS_PER_PATCH**2 * width, gain)
        return depth_to_space(cells, _CELLS_PER_PATCH)

    def _apply_cnn(self, inputs: SegmenterInput) -> Array:
        pixels = space_to_depth(4 * inputs.image - 2, FEATURE_STRIDE // 2)
        hidden = space_to_depth(nn.relu(self._apply_conv(pixels, self.width // 2, gain=2)), 2)
        top, bottom = inputs.vertical_range
        row_positions = top + (bottom - top) * (np.arange(len(hidden)) + 0.5) / len(hidden)
        embedding = self._apply_dense(4 * row_positions[:, None, None] - 2, self.width, gain=0.1)
        hidden = self._apply_dense(hidden, self.width) + embedding
        if inputs.patches is not None:
            hidden += self._project_to_cells(inputs.patches, self.width)
        for _ in range(self.blocks):
            hidden = self._apply_residual_block(hidden)
        return hidden
