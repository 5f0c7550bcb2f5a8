"""The trained network that turns a photo's features and pixels into the logits of its object."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from einops import rearrange
from flax import linen as nn
from jaxtyping import Array, Float

from imagine_jax.image.resampling import build_resampling_matrix
from imagine_jax.runtime.xla import sum_unrolled

# The number of logits along each side of a patch.
LOGITS_PER_PATCH = 7
# The local colours of the object and the background are averaged over each of these patch counts.
_COLOUR_WINDOWS = (1, 3)
# The root mean square of the backbone's tokens.
_TOKEN_SCALE = 1.5


class DecoderInput(NamedTuple):
    """One square photo.

    Attributes:
        image: Its colours in 0..1, at any resolution.
        patches: Its `Features.patches`.
        saliency: The logits of `estimate_saliency`.
    """

    image: Float[Array, "s s 3"]
    patches: Float[Array, "g g levels width"]
    saliency: Float[Array, "g g"]


def resize_planes(planes: Float[Any, "*c n n"], size: int) -> Float[Any, "*c size size"]:
    """Resample the last two axes of the small, square `planes` to `size`."""
    matrix = build_resampling_matrix(planes.shape[-1], size)
    return matrix @ planes @ matrix.T


def _compute_colour_features(
    colours: Float[Array, "3 s s"], probabilities: Float[Array, "s s"], grid_size: int
) -> Float[Array, "features s s"]:
    """Return how each pixel's colour compares with the object's and the background's nearby."""
    size = len(probabilities)

    def compute_distance(weights: Array, cell_count: int) -> Array:
        sums = resize_planes(jnp.vstack([colours * weights, weights[None]]), cell_count)
        means = resize_planes(sums[:3] / (sums[3] + 1e-3), size)
        return sum_unrolled((colours - means) ** 2)

    features = [*(8 * (colours - resize_planes(resize_planes(colours, grid_size), size)))]
    for window in _COLOUR_WINDOWS:
        to_object, to_background = (
            compute_distance(x**2, grid_size // window) for x in (probabilities, 1 - probabilities)
        )
        features.append(2 * (to_background - to_object) / (to_background + to_object + 0.01))
    return jnp.stack(features)


class Decoder(nn.Module):
    """Predicts logits within each patch from its tokens, and corrects them from the pixels.

    Each patch predicts the weights of a few colour features, which costs far less than
    convolutions at the resolution of the pixels.

    Attributes:
        width: The number of hidden channels for each patch.
        saliency: Whether the untrained estimate is an input.
    """

    width: int
    saliency: bool = True

    @nn.compact
    def __call__(self, inputs: DecoderInput) -> Float[Array, "s s"]:
        """Return the logits of the object in `inputs`, with `LOGITS_PER_PATCH` for each patch."""
        grid_size, size = len(inputs.patches), len(inputs.patches) * LOGITS_PER_PATCH
        tokens = jax.lax.collapse(inputs.patches, 2).astype(jnp.float32) / _TOKEN_SCALE
        hidden = nn.Dense(self.width, name="tokens")(tokens)
        if self.saliency:
            estimate = jnp.tanh(inputs.saliency / 4)[..., None]
            hidden += nn.Dense(self.width, name="estimate")(estimate)
        hidden += nn.Dense(self.width, name="context")(hidden.mean(axis=(0, 1)))
        padded = jnp.pad(nn.gelu(hidden), ((1, 1), (1, 1), (0, 0)), "edge")
        hidden = nn.gelu(hidden + nn.Conv(self.width, (3, 3), padding=0, name="neighbours")(padded))

        def predict_planes(name: str, count: int) -> Float[Array, "count g g"]:
            layer = nn.Dense(count, kernel_init=nn.initializers.zeros, name=name)
            return jnp.moveaxis(layer(hidden), -1, 0)

        details = predict_planes("details", LOGITS_PER_PATCH**2)
        logits = rearrange(details, "(y x) h w -> (h y) (w x)", y=LOGITS_PER_PATCH)
        logits += resize_planes(3 * predict_planes("logits", 1)[0], size)
        colours = resize_planes(jnp.moveaxis(inputs.image, -1, 0), size)
        features = _compute_colour_features(
            colours, nn.sigmoid(jax.lax.stop_gradient(logits)), grid_size
        )
        return logits + (
            features * resize_planes(predict_planes("colours", len(features)), size)
        ).sum(axis=0)


def compute_mask_loss(logits: Float[Array, "s s"], alpha: Float[Array, "s s"]) -> Float[Array, ""]:
    """Return the cross-entropy of `logits` against `alpha`, plus 1 minus their soft IoU."""
    probabilities = nn.sigmoid(logits)
    intersection = jnp.sum(probabilities * alpha)
    iou = (intersection + 1) / (jnp.sum(probabilities + alpha) - intersection + 1)
    return optax.sigmoid_binary_cross_entropy(logits, alpha).mean() + 1 - iou
