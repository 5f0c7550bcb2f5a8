"""Reading and writing of TIFF files that hold numbers in any unit, rather than pixels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from imagine_jax.errors import InputError, format_error
from imagine_jax.io import images
from imagine_jax.io.atomic import translate_write_errors

MAX_VALUE_COUNT = 4 * images.MAX_MEGAPIXELS * 10**6
# The sample types of an ordinary image.
PIXEL_DTYPES = "bool", "uint8", "uint16"


@contextmanager
def open_first_page(path: Path) -> Iterator[Any]:
    """Yield the first `tifffile.TiffPage` of `path`, whose `parent` is the open file."""
    import tifffile

    with path.open("rb") as file, tifffile.TiffFile(file, name="array.tif") as tiff:
        yield tiff.pages.first


def read_tiff_array(path: Path) -> np.ndarray:
    """Return the unscaled array at `path`, with the axes and the dtype that it was saved with."""
    from tifffile import TIFF

    try:
        with open_first_page(path) as page:
            series, *other_series = page.parent.series
            if other_series:
                raise ValueError(f"it holds {1 + len(other_series)} arrays")
            if series.size > MAX_VALUE_COUNT:
                raise ValueError(f"the shape {series.shape} has over {MAX_VALUE_COUNT:,} values")
            # tifffile would pad a truncated tile with zeros.
            if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
                raise EOFError("the data ends early")
            if page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS:
                return np.asarray(series.asarray())
    except (OSError, MemoryError):
        raise
    except Exception as error:  # tifffile and zlib have several exception types for a bad file.
        raise InputError(
            f"{path}: the TIFF cannot be read as one array ({format_error(error)[:200]}); save it"
            " with `tifffile.imwrite` or `numpy.save`"
        ) from error
    # libvips decodes LZW and the floating-point predictor, which tifffile alone does not.
    return images.read_pixels(path)


@contextmanager
def open_tiff_writer(path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends rows of any channels, then save a float32 TIFF at `path`."""
    import tifffile

    chunks: list[np.ndarray] = []
    yield chunks.append
    values = np.concatenate(chunks, dtype=np.float32)
    channel_count = values.shape[-1]
    with translate_write_errors(path):
        tifffile.imwrite(
            path,
            values if channel_count > 1 else values[..., 0],
            photometric="rgb" if channel_count == 3 else "minisblack",
            planarconfig="contig" if channel_count > 1 else None,
            software=images.SOFTWARE,
            metadata=None,
        )
