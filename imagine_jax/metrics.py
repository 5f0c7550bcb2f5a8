"""Metrics for one image with values in 0..1; batch them with `vmap`."""

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, ArrayLike, Bool, Float

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import erode_mask

Image = Float[Array, "h w c"]
Region = Bool[Array, "h w 1"]

# The texture ratio ignores this much of a region's boundary, where a seam would count as texture.
_TEXTURE_MARGIN_PX = 2
# A mean absolute Laplacian below this is flat. Rounding to 8 bits adds over 20 times as much.
_FLAT_LAPLACIAN = 1e-4


def compute_masked_mean(values: Array, region: Region) -> Float[Array, ""]:
    """Return the mean of `values` over `region` and all channels, or 0 if `region` is empty."""
    value_count = jnp.sum(region) * values.shape[-1]
    return jnp.sum(jnp.where(region, values, 0)) / jnp.maximum(value_count, 1)


def mse(result: Image, truth: Image, region: Region) -> Float[Array, ""]:
    """Return the mean squared error of `result` against `truth` in `region`; 0 if that is empty."""
    # Select before squaring, so a NaN outside the region cannot reach the gradient.
    return compute_masked_mean(jnp.where(region, result - truth, 0.0) ** 2, region)


def psnr(result: Image, truth: Image, region: Region) -> Float[Array, ""]:
    """Return the peak signal-to-noise ratio of `result` against `truth` in `region`, in dB.

    The peak value is 1, and the result is capped at 60 dB.
    """
    return mse_to_psnr(mse(result, truth, region))


def mse_to_psnr(squared_error: ArrayLike) -> Float[Array, ""]:
    """Convert a mean `squared_error` to PSNR, capped at 60 dB so that averages are finite."""
    return -10 * jnp.log10(jnp.maximum(squared_error, 1e-6))


def grey_share(result: Image, region: Region) -> Float[Array, ""]:
    """Return the fraction of the values of `result` in `region` that lie between 0.2 and 0.8.

    For black-and-white images, this measures blur.
    """
    return compute_masked_mean((result > 0.2) & (result < 0.8), region)


def texture_ratio(
    result: Float[np.ndarray, "h w c"],
    truth: Float[np.ndarray, "h w c"],
    region: Bool[np.ndarray, "h w 1"],
) -> Float[Array, ""]:
    """Return the mean absolute Laplacian of `result` over that of `truth`, on the channel means.

    Below 1 is blur, and above 1 is noise. `region` is eroded by 2 pixels, unless that empties it.
    The ratio is always positive and finite: two flat images, or an empty `region`, give 1. NumPy
    inputs compile nothing, and tracers work too.
    """
    xp = get_array_namespace(result, truth, region)
    interior = erode_mask(region[..., 0], _TEXTURE_MARGIN_PX)
    interior = xp.where(interior.any(), interior, region[..., 0])

    def measure_texture(image: np.ndarray) -> Array:
        x = xp.pad(image.mean(axis=-1), 1, mode="edge")
        laplacian = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]
        mean = xp.where(interior, abs(laplacian), 0).sum() / xp.maximum(interior.sum(), 1)
        return xp.maximum(mean, _FLAT_LAPLACIAN)

    return measure_texture(result) / measure_texture(truth)


def iou(alpha: Float[Array, "h w 1"], truth: Float[Array, "h w 1"]) -> Float[Array, ""]:
    """Return the intersection over union of `alpha > 0.5` and `truth > 0.5`.

    The result is 1 if both masks are empty.
    """
    predicted, expected = alpha > 0.5, truth > 0.5
    return 1 - compute_masked_mean(predicted != expected, predicted | expected)


def _compute_rescaled_error(result: Array, truth: Array) -> Array:
    """Sum the squared error along the last axis, after the least-squares gain on `result`."""
    energy = jnp.sum(result**2, axis=-1, keepdims=True)
    # As in Grosse's code, a nearly black result is not amplified.
    gain = jnp.sum(result * truth, axis=-1, keepdims=True) / jnp.maximum(energy, 1e-5)
    return jnp.sum((jnp.where(energy > 1e-5, gain, 0) * result - truth) ** 2, axis=-1)


def scale_invariant_mse(result: Image, truth: Image, region: Region) -> Float[Array, ""]:
    """Return the `mse` against `truth` in `region`, after the least-squares gain on `result`."""
    masked = (jnp.where(region, image, 0).ravel() for image in (result, truth))
    return _compute_rescaled_error(*masked) / jnp.maximum(jnp.sum(region) * truth.shape[-1], 1)


def local_mse(result: Image, truth: Image, region: Region, side_px: int = 20) -> Float[Array, ""]:
    """Return Grosse et al.'s LMSE of `result` against `truth` in `region`, on the channel means.

    Windows of size `side_px` overlap by half, and each has a separate least-squares gain. A smaller
    image is a single window. An all-black `result` scores 1.
    """
    predicted, expected = (
        _extract_windows(jnp.where(region, image, 0).mean(axis=-1, keepdims=True), side_px)
        for image in (result, truth)
    )
    error = jnp.sum(_compute_rescaled_error(predicted, expected))
    return error / jnp.maximum(jnp.sum(expected**2), 1e-12)


def _extract_windows(image: Image, size: int) -> Float[Array, "n _"]:
    rows, columns = (
        np.lib.stride_tricks.sliding_window_view(np.arange(n), min(size, n))[:: size // 2]
        for n in image.shape[:2]
    )
    return rearrange(image[rows][:, :, columns], "h i w j c -> (h w) (i j c)")
