"""OpenCV's filters, as baselines. Those in `cv2.ximgproc` need the contrib build.

Each function takes its parameters, and then a recipe's inputs, and returns that recipe's outputs.
Parameters of intensity are on a scale of 0 to 255.
"""

import cv2
import numpy as np

from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.image.resampling import fill_from_pyramid
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.upsampling.masked_values import parse_values


def _upsample_bicubic(values: np.ndarray, guide: np.ndarray) -> np.ndarray:
    dense_values = fill_from_pyramid(*parse_values(values, False)[:2])
    return cv2.resize(dense_values, guide.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def upsample_guided(radius: int, epsilon: float, values: np.ndarray, guide: np.ndarray) -> Arrays:
    """Upsample `values` to `guide` bicubically, then filter with `radius` and `epsilon`."""
    # The guide is scaled by 255, since OpenCV treats a small determinant as zero.
    result = cv2.ximgproc.guidedFilter(
        255 * guide, _upsample_bicubic(values, guide), radius, epsilon
    )
    return {"values": np.atleast_3d(result)}


def upsample_joint_bilateral(
    sigma_px: float, sigma_colour: float, values: np.ndarray, guide: np.ndarray
) -> Arrays:
    """Upsample `values` to `guide` bicubically, then filter with `sigma_px` and `sigma_colour`."""
    result = cv2.ximgproc.jointBilateralFilter(
        255 * guide, _upsample_bicubic(values, guide), -1, sigma_colour, sigma_px
    )
    return {"values": np.atleast_3d(result)}


def denoise_bilateral(sigma_px: float, sigma_colour: float, image: np.ndarray) -> Arrays:
    """Denoise `image` with a bilateral filter of `sigma_px` and `sigma_colour`."""
    return {"image": np.atleast_3d(cv2.bilateralFilter(image, -1, sigma_colour / 255, sigma_px))}


def denoise_non_local_means(
    strength: float, patch_size: int, window_size: int, image: np.ndarray
) -> Arrays:
    """Denoise `image` by non-local means, with `strength`, `patch_size` and `window_size`."""
    pixels = quantise_image(image, np.uint8)
    result = cv2.fastNlMeansDenoising(pixels, None, strength, patch_size, window_size)
    return {"image": np.atleast_3d(dequantise_image(result))}
