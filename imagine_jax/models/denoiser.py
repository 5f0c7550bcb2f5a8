"""Image denoising with a single bilateral filter or a bilateral network."""

import flax.linen as nn
from jaxtyping import Array, Float

from imagine_jax.models.bilateral_network import BilateralNetwork, RefinementInputs
from imagine_jax.models.restoration import (
    Correction,
    FilterPoints,
    RestorationProblem,
    compute_pixel_positions,
    flatten_pixels,
)

Image = Float[Array, "h w c"]

# Typical magnitudes of the noise and of the contrast of a photo.
_NOISE_SCALE, _CONTRAST_SCALE = 0.1, 0.25


def build_filter_inputs(noisy: Image) -> tuple[FilterPoints, Correction]:
    """Return the points and the correction of the classic bilateral filter on `noisy`.

    The two feature groups are position, in pixels, and the pixel values.
    """
    values = flatten_pixels(noisy)
    points = FilterPoints([compute_pixel_positions(noisy.shape[:2]), values])
    return points, Correction(noisy, values, values)


class Denoiser(BilateralNetwork):
    """A network that averages the noisy pixels whose current estimates are similar."""

    @nn.compact
    def __call__(self, noisy: Image) -> Image:
        inputs = RefinementInputs(
            initial_estimate=noisy,
            update_scale=_NOISE_SCALE,
            features=(noisy - 0.5) / _CONTRAST_SCALE,
            compute_residual=lambda estimate: noisy - estimate,
            compute_range_features=lambda estimate: [estimate],
            sigmas=(6, 0.04),
        )
        return self.refine_estimate(inputs)


DENOISING = RestorationProblem(build_filter_inputs, Denoiser)
