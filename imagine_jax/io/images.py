"""Image reading in any supported format, PNG writing, and resizing."""

import io
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyvips
from jaxtyping import Shaped, UInt

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import count_colour_channels, quantise_image
from imagine_jax.io import decoders, png_chunks
from imagine_jax.io.atomic import create_scratch_file, translate_write_errors
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.io.png_chunks import Chunk

MAX_MEGAPIXELS = 150
# Outputs are written in chunks, so this bounds time and disk space rather than memory.
MAX_RESULT_MEGAPIXELS = 1000
SUFFIXES = decoders.SUFFIXES
# The tolerance for floats outside 0..1, which rounding can produce.
_RANGE_TOLERANCE = 0.005
# This name marks generated files, so that a later run never overwrites a user's file.
SOFTWARE = "imagine_jax"
_SOFTWARE_CHUNK = Chunk(b"tEXt", f"Software\0{SOFTWARE}".encode())


class DecodedImage(NamedTuple):
    """A decoded image and its colour space, which outputs inherit.

    Attributes:
        pixels: Upright grey or RGB samples, uint8 or uint16, with alpha if the file has it.
        icc_profile: The ICC profile, if any.
        colour_chunks: The PNG chunks that define the colour space, such as cICP and gAMA.
    """

    pixels: UInt[np.ndarray, "h w c"]
    icc_profile: bytes | None = None
    colour_chunks: tuple[Chunk, ...] = ()


def check_size(width: int, height: int, max_megapixels: float = MAX_MEGAPIXELS) -> None:
    """Raise `InputError` if an image of `width` by `height` pixels exceeds `max_megapixels`."""
    if width * height > max_megapixels * 10**6:
        raise InputError(
            f"{width}x{height} is over the limit of {max_megapixels} megapixels; crop or shrink it"
        )


@contextmanager
def _open_with_size_check(path: Path) -> Iterator[decoders.ImageFile]:
    with decoders.open_image(path) as image:
        check_size(image.width, image.height)
        yield image


def _decode_image(path: Path) -> decoders.DecodedPixels:
    """Return the result of `read_pixels(path)`, and its colour space."""
    with _open_with_size_check(path) as image:
        pixels, colour_space = image.decode()
        if (channel_count := pixels.shape[-1]) > 4:
            raise InputError(
                f"it has {channel_count} channels; save grey or RGB, with or without alpha"
            )
        return pixels, colour_space


def read_pixels(path: Path) -> Shaped[np.ndarray, "h w c"]:
    """Decode `path` to upright grey or RGB, with any alpha, in the file's own dtype."""
    return _decode_image(path)[0]


def read_image(path: Path) -> DecodedImage:
    """Decode `path`, applying its EXIF orientation. Floats in 0..1 are quantised to uint16."""
    values, colour_space = _decode_image(path)
    if values.dtype in (np.uint8, np.uint16):
        return DecodedImage(values, *colour_space)
    low, high = values.min(), values.max()
    if values.dtype.kind != "f" or not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
        raise InputError(
            f"{path}: the pixels are {values.dtype} from {low:.4g} to {high:.4g}, so the white"
            " point is unknown; save uint8 or uint16 (depth as millimetres), or floats from 0 to 1"
        )
    report_interpretation(path, "float samples are read as 0 (black) to 1 (white), at 16 bits")
    return DecodedImage(quantise_image(values, np.uint16), *colour_space)


def read_header(path: Path) -> tuple[int, int, str]:
    """Return `min(height, width)`, the colour channel count and the dtype name of an image.

    They describe `read_image(path).pixels`, but only the header of `path` is read.
    """
    with _open_with_size_check(path) as image:
        dtype = "uint8" if image.is_8_bit else "uint16"
        return min(image.width, image.height), count_colour_channels(image.channel_count), dtype


def read_extent(path: Path) -> tuple[int, int]:
    """Return `min(height, width)` and the colour channel count from the header of `path`."""
    return read_header(path)[:2]


def _save_png(image: pyvips.Image, icc_profile: bytes | None, target: pyvips.Target) -> None:
    """Encode `image` to `target`, keeping its bit depth and channel count."""
    is_grey = count_colour_channels(image.bands) == 1
    interpretations = ("grey16", "rgb16") if image.format == "ushort" else ("b-w", "srgb")
    image = image.copy(interpretation=interpretations[not is_grey])
    # A colour profile is invalid for a grey image, and vice versa.
    if icc_profile and icc_profile[16:20] == (b"GRAY" if is_grey else b"RGB "):
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", icc_profile)
    image.pngsave_target(target, compression=2, filter="sub", keep=pyvips.ForeignKeep.ICC)


def encode_png(image: DecodedImage) -> bytes:
    """Return `image` encoded as a PNG that is marked as a generated file."""
    target, output = pyvips.Target.new_to_memory(), io.BytesIO()
    _save_png(pyvips.Image.new_from_array(image.pixels), image.icc_profile, target)
    chunks = _SOFTWARE_CHUNK, *image.colour_chunks
    png_chunks.copy_with_chunks(io.BytesIO(target.get("blob")), output, chunks)
    return output.getvalue()


@contextmanager
def open_png_writer(
    path: Path, icc_profile: bytes | None, colour_chunks: tuple[Chunk, ...] = ()
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a chunk of integer pixel rows, then save a PNG at `path`.

    `path` must be local. `icc_profile` and `colour_chunks` define the colour space. libvips accepts
    no incremental input, so rows are buffered in a raw file, which is then memory-mapped.
    """
    shapes = []

    def write_chunk(chunk: UInt[np.ndarray, "rows w c"]) -> None:
        shapes.append((*chunk.shape, chunk.itemsize))
        file.write(np.ascontiguousarray(chunk).data)

    with (
        create_scratch_file(path) as raw_path,
        create_scratch_file(path) as encoded_path,
        raw_path.open("r+b") as file,
    ):
        yield write_chunk
        file.flush()
        (_, width, channel_count, item_size), height = shapes[0], sum(shape[0] for shape in shapes)
        pixels = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        band_format = "ushort" if item_size == 2 else "uchar"
        image = pyvips.Image.new_from_memory(pixels, width, height, channel_count, band_format)
        # Release mapped pages, which would otherwise stay in the resident set until the end.
        image.set_progress(True)
        image.signal_connect("eval", lambda *_: pixels.madvise(mmap.MADV_DONTNEED))
        with translate_write_errors(path):
            _save_png(image, icc_profile, pyvips.Target.new_to_file(bytes(encoded_path)))
            with encoded_path.open("rb") as source, path.open("wb") as target:
                png_chunks.copy_with_chunks(source, target, (_SOFTWARE_CHUNK, *colour_chunks))


def is_generated_file(path: Path) -> bool:
    """Return whether this package wrote the PNG at `path`, from its header alone."""
    with suppress(OSError), path.open("rb") as file:
        return _SOFTWARE_CHUNK in png_chunks.read_header_chunks(file)
    return False


def resize_image(image: Shaped[np.ndarray, "h w c"], height: int, width: int) -> np.ndarray:
    """Resample `image` to `height` by `width` with a triangle kernel, which cannot overshoot."""
    if image.shape[:2] == (height, width):
        return image
    scales = np.array([width / image.shape[1], height / len(image)])
    shrink_x, shrink_y = np.minimum(scales, 1).tolist()
    zoom_x, zoom_y = np.maximum(scales, 1).tolist()
    result = pyvips.Image.new_from_array(image).resize(shrink_x, vscale=shrink_y, kernel="linear")
    if max(zoom_x, zoom_y) > 1:
        # `resize` would upsample with a half-pixel offset, and treat the last channel as alpha.
        offsets = {"idx": 0.5, "idy": 0.5, "odx": -0.5, "ody": -0.5}
        matrix, area = [zoom_x, 0, 0, zoom_y], [0, 0, width, height]
        result = result.affine(matrix, oarea=area, extend="copy", premultiplied=True, **offsets)
    return decoders.convert_to_array(result)
