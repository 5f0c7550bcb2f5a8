"""Reading of depth maps in any unit, as `.npy` files or one-channel TIFFs."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from jaxtyping import Float

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import count_colour_channels
from imagine_jax.io import arrays, decoders, images
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.io.tiff_arrays import PIXEL_DTYPES, open_first_page

SUFFIXES = images.SUFFIXES | arrays.SUFFIXES
NPY, TIFF, PNG = ".npy", ".tif", ".png"


def choose_format(path: Path) -> str:
    """Return `NPY` or `TIFF` if `path` stores raw values, not pixels, and otherwise `PNG`.

    The format is also the suffix of an output that keeps the unit and the precision of `path`.
    """
    if path.suffix.lower() in arrays.SUFFIXES:
        return NPY
    if path.suffix.lower() in decoders.TIFF_SUFFIXES:
        # The image reader reports a bad file.
        with suppress(Exception), open_first_page(path) as page:
            if page.samplesperpixel == 1 and page.dtype.name not in PIXEL_DTYPES:
                return TIFF
    return PNG


def read_values(path: Path) -> Float[np.ndarray, "h w *c"]:
    """Return the unscaled float32 values at `path`, whose format is `NPY` or `TIFF`."""
    if path.suffix.lower() in arrays.SUFFIXES:
        values = _map_npy(path)
    else:
        values = images.read_pixels(path)
        with open_first_page(path) as page:
            if "GDAL_NODATA" in page.tags:
                values = np.where(values == page.nodata, np.nan, values)
    report_interpretation(path, "the values are read unscaled, in the file's own unit")
    # A float64 marker of unknown depth may overflow to infinity, which is unknown too.
    with np.errstate(over="ignore"):
        return np.array(values, np.float32)


def read_pixels_or_values(path: Path) -> np.ndarray:
    """Return the integer pixels of the image at `path`, or `read_values` for another format."""
    return images.read_image(path).pixels if choose_format(path) == PNG else read_values(path)


def _map_npy(path: Path) -> np.ndarray:
    array = arrays.read_npy(path)
    is_image = array.ndim in (2, 3) and array.size and np.atleast_3d(array).shape[-1] <= 4
    if not is_image or array.dtype.kind not in "fiu":
        raise InputError(
            f"{path}: the array is {array.dtype} of shape {array.shape}; save numbers of shape"
            " (height, width) or (height, width, 1 to 4 channels)"
        )
    with add_error_context(path):
        images.check_size(array.shape[1], len(array))
    return array


def read_extent(path: Path) -> tuple[int, int]:
    """Return `images.read_extent(path)`, also supporting a `.npy` file."""
    if path.suffix.lower() not in arrays.SUFFIXES:
        return images.read_extent(path)
    height, width, channel_count = np.atleast_3d(_map_npy(path)).shape
    return min(height, width), count_colour_channels(channel_count)


def is_generated_file(path: Path) -> bool:
    """Return whether this package wrote the `.npy`, TIFF or PNG file at `path`."""
    if path.suffix == TIFF:
        with suppress(Exception), open_first_page(path) as page:
            return bool(page.software == images.SOFTWARE)
        return False
    return arrays.is_generated_file(path) if path.suffix == NPY else images.is_generated_file(path)
