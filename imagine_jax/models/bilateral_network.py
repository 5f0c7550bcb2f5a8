"""Bilateral networks: filters with learned feature scales, alternating with small CNNs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from imagine_jax.bilateral.neighbourhoods import gaussian_taps
from imagine_jax.models.restoration import (
    FeatureGroups,
    FilterPoints,
    compute_pixel_positions,
    filter_residual,
    flatten_pixels,
    scale_features,
    splat_and_slice_residual,
)
from imagine_jax.nets import Network, depth_to_space, space_to_depth

Image = Float[Array, "h w _"]
# The CNN runs on patches of this size, because convolutions with more channels are more efficient.
_PATCH_SIZE = 2
# The number of hidden channels that are filtered together with the estimate.
FILTERED_HIDDEN_CHANNELS = 3


class ScaledBilateral(nn.Module):
    """A layer that returns each point's local mean minus its value, with learned sigmas and taps.

    Attributes:
        sigmas: The initial standard deviation of each feature group.
        neighbourhood: The filter radius on the lattice. At 0 the layer only splats and slices, as
            in video propagation networks.
    """

    sigmas: Sequence[float]
    neighbourhood: int = 0

    @nn.compact
    def __call__(
        self,
        features: FeatureGroups,
        values: Float[Array, "n c"],
        valid: Bool[Array, " n"] | None = None,
    ) -> Float[Array, "n c"]:
        gaussian = gaussian_taps(sum(group.shape[1] for group in features), self.neighbourhood)
        log_scale = self.param("log_stretch", nn.initializers.zeros, (len(features),))
        taps = gaussian + self.param("taps", nn.initializers.zeros, gaussian.shape)
        if self.is_initializing():
            return values  # Only the shape matters, so avoid compiling a lattice.
        # A gradient through the features would mostly be the lattice's discretisation noise.
        features = lax.stop_gradient(features)
        sigmas = np.array(self.sigmas) * jnp.exp(log_scale)
        if not self.neighbourhood:
            return taps * splat_and_slice_residual(scale_features(features, sigmas), values, valid)
        lattice = FilterPoints(features, valid=valid).build_lattice(sigmas, self.neighbourhood)
        return filter_residual(lattice, values, values, taps)


class RefinementInputs(NamedTuple):
    """The problem-specific inputs of a `BilateralNetwork`.

    Attributes:
        initial_estimate: The image to refine.
        update_scale: The expected magnitude of the updates to the estimate.
        features: The input channels of the CNN, of about unit magnitude.
        compute_residual: Maps an estimate to the update that would make it match the observation.
        compute_range_features: Maps an estimate to the filters' feature groups other than position.
        sigmas: The initial standard deviations of position, in pixels, and of each range feature.
    """

    initial_estimate: Image
    update_scale: Image | float
    features: Image
    compute_residual: Callable[[Image], Image]
    compute_range_features: Callable[[Image], Sequence[Image]]
    sigmas: Sequence[float]


class BilateralNetwork(Network, kw_only=True):
    """The base of networks that refine an image. A subclass supplies the `RefinementInputs`.

    Each layer filters the estimate and a few hidden channels on a separate lattice. A residual
    block then predicts, per pixel, a gate on the filter's update and an additive correction.

    Attributes:
        layers: The number of bilateral layers.
        width: The number of hidden channels between them.
        neighbourhood: The radius of their filters on the lattice.
        bilateral: If false, omit the filters, as an ablation.
    """

    layers: int = 2
    width: int = 48
    neighbourhood: int = 0
    bilateral: bool = True

    def refine_estimate(self, inputs: RefinementInputs) -> Image:
        """Apply all layers to `inputs.initial_estimate`, and return the final estimate."""
        estimate, scale = inputs.initial_estimate, inputs.update_scale
        height, width, channels = estimate.shape

        def project_to_pixels(hidden: Array, channel_count: int, gain: float) -> Array:
            patches = self._apply_dense(hidden, channel_count * _PATCH_SIZE**2, gain)
            return depth_to_space(patches, _PATCH_SIZE)[:height, :width].astype(jnp.float32)

        hidden = self._apply_conv(space_to_depth(inputs.features, _PATCH_SIZE), self.width)
        hidden = self._apply_residual_block(hidden)
        estimate += scale * project_to_pixels(hidden, channels, 1e-3)
        for layer in range(self.layers):
            residual = inputs.compute_residual(estimate)
            values = jnp.dstack(
                [estimate + residual, project_to_pixels(hidden, FILTERED_HIDDEN_CHANNELS, 1)]
            )
            if self.bilateral:
                # The spatial standard deviation decreases with depth.
                sigmas = inputs.sigmas[0] / 1.5**layer, *inputs.sigmas[1:]
                features = [
                    compute_pixel_positions((height, width)),
                    *map(flatten_pixels, inputs.compute_range_features(estimate)),
                ]
                bilateral = ScaledBilateral(sigmas, self.neighbourhood)
                values += bilateral(features, flatten_pixels(values)).reshape(values.shape)
            filter_update = values[..., :channels] - estimate
            feedback = jnp.dstack([filter_update / scale, residual / scale, values[..., channels:]])
            hidden += self._apply_dense(space_to_depth(feedback, _PATCH_SIZE), self.width, 0.5)
            hidden = self._apply_residual_block(hidden)
            outputs = project_to_pixels(hidden, channels + 1, 1e-3)
            correction, gate = jnp.split(outputs, [channels], axis=-1)
            estimate += scale * correction + gate * filter_update
        return estimate
