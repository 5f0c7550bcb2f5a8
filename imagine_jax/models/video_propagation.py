"""The learned part of a video propagation network: a per-frame bilateral filter, then a U-Net."""

from functools import reduce
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from imagine_jax.bilateral.filters import append_ones, splat_and_slice
from imagine_jax.models.restoration import compute_pixel_positions, flatten_pixels
from imagine_jax.models.temporal_filter import (
    Flow,
    Image,
    PropagatedValues,
    Values,
    compute_norm,
    stack_scaled_channels,
)
from imagine_jax.nets import Network, UNet
from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled

# The first features are the frame's luma and chroma.
IMAGE_FEATURE_COUNT = 3
# The warp error, and the speed as a fraction of the frame size, at which their features equal 0.5.
_WARP_ERROR_MIDPOINT, _SPEED_MIDPOINT = 0.08, 0.02
# The standard deviations of the per-frame filter: x and y in pixels, luma and two chroma channels.
_FRAME_FILTER_SIGMAS = 16, 16, 0.12, 0.05, 0.05
_FILTERED_CHANNELS = 3
# Smoothing bounds the logit of the mixed probability, so that the network can always override it.
_PROBABILITY_SMOOTHING = 0.02


class Candidates(NamedTuple):
    """Several estimates of a frame's values, and features in 0..1 for choosing between them.

    The features are independent of the number and order of the value channels, and of directions
    in the frame.
    """

    values: Float[Array, "h w candidates c"]
    features: Float[Array, "h w features"]


def _saturate_magnitude(magnitude: Array, midpoint: float) -> Array:
    """Map a non-negative `magnitude` to 0..1, with `midpoint` mapped to 0.5."""
    return magnitude / (magnitude + midpoint)


def build_candidates(
    propagated: PropagatedValues,
    image: Image,
    flow: Flow,
    value_scale: float,
    frame_prediction: Values | None = None,
) -> Candidates:
    """Collect the candidate values for the current frame, and compute their features.

    Args:
        propagated: The estimates from the earlier frames.
        image: The current frame.
        flow: The flow from the current frame to the previous one.
        value_scale: The typical distance between two different values.
        frame_prediction: An additional candidate, from a network that sees only this frame.
    """
    values = [*propagated.warped, *propagated.filtered]
    if frame_prediction is not None:
        values.append(frame_prediction)
    mean = prevent_fusion(sum_unrolled(values) / len(values))
    foreground = jnp.minimum(compute_norm(propagated.warped[0]) / value_scale, 1)[..., None]
    # The mean flows of the object, where the values are large, and of the background.
    mean_flows = [
        weights.ravel() @ flatten_pixels(flow) / (weights.sum() + 1)
        for weights in (foreground, 1 - foreground)
    ]
    features = [
        image,
        jnp.full((*image.shape[:2], IMAGE_FEATURE_COUNT - image.shape[-1]), 0.5, jnp.float32),
        *(jnp.minimum(compute_norm(value) / value_scale, 1) for value in values),
        *(_saturate_magnitude(compute_norm(value - mean), value_scale / 4) for value in values),
        *_saturate_magnitude(propagated.warp_errors, _WARP_ERROR_MIDPOINT),
        *_saturate_magnitude(jnp.sqrt(jnp.maximum(propagated.responses, 0)), 1),
        *(
            _saturate_magnitude(compute_norm(flow - mean_flow), _SPEED_MIDPOINT * len(flow))
            for mean_flow in mean_flows
        ),
    ]
    return Candidates(jnp.stack(values, axis=2), jnp.dstack(features))


def _filter_within_frame(values: Values, image: Image) -> Values:
    """Average `values` over the nearby pixels that have a similar colour in `image`."""
    positions = jnp.asarray(compute_pixel_positions(image.shape[:2]))
    features = stack_scaled_channels([positions, image], _FRAME_FILTER_SIGMAS)
    sums = splat_and_slice(features, append_ones(flatten_pixels(values)))
    return (sums[:, :-1] / sums[:, -1:]).reshape(values.shape)


class VideoNetwork(Network, kw_only=True):
    """A network that predicts a convex combination of the candidates at each pixel.

    It therefore cannot produce a colour or a label that is absent from all candidates.

    Attributes:
        width: The number of channels at the U-Net's finest level.
        is_mask: If true, the single channel is an object's probability. The output is then its
            logit plus a learned offset.
        bilateral: If false, omit the per-frame bilateral filter.
    """

    width: int = 32
    is_mask: bool = False
    bilateral: bool = True

    @nn.compact
    def __call__(self, candidates: Candidates) -> Values:
        values, features = candidates
        candidate_count = values.shape[2]
        hidden = self._apply_dense(4 * features - 2, max(self.width // 4, 1)).astype(jnp.float32)
        if self.bilateral:
            embedding = self._apply_dense(4 * features - 2, _FILTERED_CHANNELS)
            embedding = nn.tanh(embedding).astype(jnp.float32)
            if not self.is_initializing():  # Avoid compiling a lattice during initialisation.
                filtered = _filter_within_frame(embedding, features[..., :IMAGE_FEATURE_COUNT])
                embedding = 2 * (filtered - embedding)
            hidden = jnp.dstack([hidden, embedding])
        widths = [self.width * n // 2 for n in (2, 3, 4, 4)]
        unet = UNet((candidate_count + 1,), widths, patch=2, blocks=1, dtype=self.dtype)
        outputs = unet(prevent_fusion(hidden)[None], train=False)[0][0]
        # An unrolled softmax over the candidates.
        logits = [outputs[..., n, None] for n in range(candidate_count)]
        max_logit = lax.stop_gradient(reduce(jnp.maximum, logits))
        weights = prevent_fusion(jnp.stack([jnp.exp(logit - max_logit) for logit in logits]))
        weighted_sum = sum_unrolled(weights[n] * values[..., n, :] for n in range(candidate_count))
        mixed = weighted_sum / sum_unrolled(weights)
        if not self.is_mask:
            return mixed
        odds = (mixed + _PROBABILITY_SMOOTHING) / (1 - mixed + _PROBABILITY_SMOOTHING)
        return jnp.log(odds) + outputs[..., candidate_count:]
