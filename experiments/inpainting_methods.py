"""The classical in-painting methods, and the conditions under which every method is compared."""

from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Bool, Float
from patchmatch import patch_match

from imagine_jax.image.conversion import convert_channels, dequantise_image, quantise_image
from imagine_jax.inference.predictor import Arrays, PredictFunction
from imagine_jax.io.images import read_image

Photo = Float[np.ndarray, "h w 3"]
Hole = Bool[np.ndarray, "h w"]


def read_photo(path: Path) -> Photo:
    """Return the image at `path` as RGB in 0..1."""
    return convert_channels(dequantise_image(read_image(path).pixels), 3)


def erase_hole(image: Photo, hole: Hole) -> Photo:
    """Return a copy of `image` that is mid-grey in `hole`."""
    return np.where(hole[..., None], np.float32(0.5), image)


def run_method(predict: PredictFunction, image: Photo, hole: Hole) -> Photo:
    """Return the fill of `predict`, which sees `image` only outside `hole`, rounded to 8 bits."""
    result = predict(image=erase_hole(image, hole), hole=hole.copy())["image"]
    return dequantise_image(quantise_image(result, np.uint8))


def fill_with_telea(image: Photo, hole: Hole) -> Arrays:
    """Return the result of OpenCV's implementation of Telea's method, with a radius of 3."""
    pixels = cv2.inpaint(quantise_image(image, np.uint8), np.uint8(hole), 3, cv2.INPAINT_TELEA)
    return {"image": dequantise_image(pixels)}


def fill_with_patchmatch(image: Photo, hole: Hole) -> Arrays:
    """Return the result of PyPatchMatch with 7x7 patches. Its `patch_size` is a radius."""
    pixels = patch_match.inpaint(quantise_image(image, np.uint8), hole, patch_size=3)
    return {"image": dequantise_image(pixels)}
