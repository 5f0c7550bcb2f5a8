"""One decoder for each image format, selected by the file's suffix."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyvips
from jaxtyping import Shaped

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.io import png_chunks
from imagine_jax.io.colour_spaces import ColourSpace, build_adobe_rgb, convert_cicp
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.io.paths import is_local

TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
# The colour space type of a BITMAPV5HEADER, and the offset and size of its profile.
_BMP_PROFILE_FIELDS, _BMP_FILE_HEADER_BYTES = struct.Struct("<14xI52x4s52xII"), 14

DecodedPixels = tuple[Shaped[np.ndarray, "h w c"], ColourSpace]

# No operation is ever repeated here, and the cache would keep whole decoded images in memory.
pyvips.cache_set_max(0)


class ImageFile(NamedTuple):
    """The header of an image. `decode` returns upright grey or RGB samples, with any alpha."""

    width: int
    height: int
    channel_count: int
    is_8_bit: bool
    decode: Callable[[], DecodedPixels]
    page_count: int = 1


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    """Read the header of `path`. Any failure in the block is an `InputError` that names `path`."""
    with add_error_context(path):
        if not (opener := _OPENERS.get(path.suffix.lower() or ".png")):
            raise InputError(
                f"the format {path.suffix} is unsupported; convert it to PNG, JPEG or TIFF"
            )
    with add_error_context(path), _open_file(path) as file:
        try:
            image = opener(path, file)
            _check_page_count(image.page_count)
            yield image
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each library has its own exception types for a bad file.
            raise InputError(_describe_failure(error)) from error


def _check_page_count(page_count: int) -> None:
    if page_count > 1:
        raise InputError(f"it has {page_count} pages or frames; save each as a separate file")


def _open_file(path: Path) -> BinaryIO:
    try:
        # libvips shares the descriptor's offset, which a buffer would leave undefined.
        return path.open("rb", buffering=0) if is_local(path) else io.BytesIO(path.read_bytes())
    except OSError as error:
        raise InputError(error.strerror or error) from error


def _describe_failure(error: Exception) -> str:
    # libvips keeps one error buffer for all threads, so `detail` may be empty.
    detail = error.detail if isinstance(error, pyvips.Error) else str(error)
    cause = detail.strip().partition("\n")[0]
    is_unsupported = re.search("not configured|not supported|imagecodecs", cause)
    problem = "truncated, damaged or not in the format of its suffix"
    return (
        f"{'its encoding is unsupported' if is_unsupported else problem}"
        f"{f' ({cause})' * bool(cause)}; save it again as PNG, JPEG or Deflate TIFF, or remove it"
    )


def convert_to_array(image: pyvips.Image) -> Shaped[np.ndarray, "h w c"]:
    """Return the pixels of `image` with all three axes, of which `numpy()` may squeeze some."""
    return image.numpy().reshape(image.height, image.width, image.bands)


def _get_field(image: pyvips.Image, name: str, default: Any = None) -> Any:
    return image.get(name) if image.get_typeof(name) else default


def _decode_vips(path: Path, image: pyvips.Image) -> DecodedPixels:
    image = image.autorot()
    profile = _get_field(image, "icc-profile-data")
    # PNG stores neither Lab nor CMYK.
    if image.interpretation in ("lab", "labq", "labs"):
        report_interpretation(path, "Lab (D50) is converted to sRGB")
        # `colourspace` would assume a D65 white, whereas TIFF's default is D50.
        depth = 8 if image.format == "uchar" else 16
        return convert_to_array(image.icc_export(output_profile="srgb", depth=depth)), ColourSpace()
    # libvips calls any RGB of floats scRGB, whether or not it is linear.
    if image.interpretation not in ("b-w", "grey16", "srgb", "rgb16", "scrgb"):
        if image.interpretation == "cmyk":
            source = "its ICC profile" if profile else "a generic press profile"
            report_interpretation(path, f"CMYK is converted to sRGB with {source}")
        image = image.colourspace("srgb" if image.format == "uchar" else "rgb16")
        return convert_to_array(image), ColourSpace()
    # DCF marks Adobe RGB with the index R03. Some cameras set ColorSpace to 2 instead.
    if not profile and (
        _get_field(image, "exif-ifd4-InteroperabilityIndex", "").startswith("R03")
        or _get_field(image, "exif-ifd2-ColorSpace", "").startswith("2 ")
    ):
        report_interpretation(path, "the colour space is Adobe RGB, as its EXIF data states")
        return convert_to_array(image), build_adobe_rgb()
    return convert_to_array(image), ColourSpace(profile)


def _open_vips(path: Path, file: BinaryIO, fail_on: str = "error") -> ImageFile:
    file.seek(0)
    # Not by name, in which libvips reads brackets as options.
    if isinstance(file, io.BytesIO):
        source = pyvips.Source.new_from_memory(file.getvalue())
    else:
        source = pyvips.Source.new_from_descriptor(file.fileno())
    image = pyvips.Image.new_from_source(source, "", fail_on=fail_on)
    size, is_8_bit = (image.width, image.height, image.bands), image.format == "uchar"
    return ImageFile(*size, is_8_bit, lambda: _decode_vips(path, image), image.get_n_pages())


def _open_gif(path: Path, file: BinaryIO) -> ImageFile:
    """libvips reports corrupt frame data only as a warning."""
    return _open_vips(path, file, fail_on="warning")


def _open_web_image(path: Path, file: BinaryIO) -> ImageFile:
    """Open PNG, JPEG or WebP, which libvips detects by content. Only a PNG has chunks."""
    chunks = png_chunks.read_header_chunks(file)
    colour_chunks = tuple(chunk for chunk in chunks if chunk.type in png_chunks.COLOUR_TYPES)
    image = _open_vips(path, file)

    def decode() -> DecodedPixels:
        pixels, colour_space = image.decode()
        return pixels, colour_space._replace(chunks=colour_chunks)

    # The acTL chunk of an animated PNG starts with its frame count.
    frame_count = int.from_bytes(dict(chunks).get(b"acTL", b"\1")[:4], "big")
    return image._replace(decode=decode, page_count=max(frame_count, image.page_count))


def _open_tiff(path: Path, file: BinaryIO) -> ImageFile:
    import tifffile

    tiff = tifffile.TiffFile(file, name="image.tif")
    first_page = tiff.pages.first
    # Thumbnails, pyramid levels and masks are flagged in NewSubfileType.
    other_pages: list[Any] = list(tiff.pages)[1:]
    page_count = first_page.imagedepth + sum(
        not (page.is_reduced or page.is_mask) for page in other_pages
    )
    # ImageJ writes a stack of over 4 GiB with one directory.
    page_count = max(page_count, (tiff.imagej_metadata or {}).get("images", 1))
    # libvips converts YCbCr only with JPEG compression (6 or 7), and otherwise returns it as RGB.
    is_ycbcr = first_page.photometric == tifffile.PHOTOMETRIC.YCBCR
    if is_ycbcr and first_page.compression not in (6, 7):
        raise InputError("YCbCr is unsupported in a TIFF without JPEG compression; save it as RGB")
    if first_page.bitspersample == 64:
        size = first_page.imagewidth, first_page.imagelength, first_page.samplesperpixel
        return ImageFile(*size, False, lambda: _decode_64_bit_tiff(first_page), page_count)
    # libvips fills an undecodable tile with zeros unless it fails on warnings. For strips that
    # level is unnecessary, and would also reject harmless irregularities in the tags.
    image = _open_vips(path, file, fail_on="warning" if first_page.is_tiled else "error")
    return image._replace(page_count=page_count)


def _decode_64_bit_tiff(page: Any) -> DecodedPixels:
    """libvips has no decoder for 64-bit samples. The result is float64."""
    # tifffile would pad a truncated tile with zeros.
    if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
        raise EOFError("the pixel data ends early")
    planes = page.asarray(squeeze=False)[:, 0].astype(np.float64)
    image = pyvips.Image.new_from_array(np.concatenate(planes, axis=-1)).copy()
    image.set_type(pyvips.GValue.gint_type, "orientation", page.tags.valueof("Orientation", 1))
    return convert_to_array(image.autorot()), ColourSpace(page.iccprofile)


def _open_heif(path: Path, file: BinaryIO) -> ImageFile:
    """Open HEIC or AVIF. pi-heif parses both containers, but only libvips decodes AV1."""
    import av
    import pi_heif

    if pi_heif.get_file_mimetype(file).endswith("-sequence"):
        with av.open(file, "r", format="mp4") as container:
            _check_page_count(max(stream.frames for stream in container.streams.video))
    heif = pi_heif.open_heif(file, convert_hdr_to_8bit=False)
    if path.suffix.lower() == ".avif":
        image = _open_vips(path, file)
    else:
        (width, height), is_8_bit = heif.size, heif.info["bit_depth"] == 8
        channel_count = (3 if heif.mode.startswith("RGB") else 1) + heif.has_alpha
        image = ImageFile(
            width, height, channel_count, is_8_bit, lambda: (np.array(heif), ColourSpace())
        )

    def decode() -> DecodedPixels:
        pixels = np.atleast_3d(image.decode()[0])
        if len(heif) > 1:
            report_interpretation(path, "only the primary image of the HEIF file is read")
        if nclx := heif.info.get("nclx_profile"):
            return pixels, convert_cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
        return pixels, ColourSpace(heif.info.get("icc_profile"))

    # Images of another size, such as the stereo pair of a spatial photo, accompany the primary one.
    return image._replace(decode=decode, page_count=sum(x.size == heif.size for x in heif))


def _open_bmp(_: Path, file: BinaryIO) -> ImageFile:
    # `Image.open` would apply Pillow's own size limit, which is below `images.MAX_MEGAPIXELS`.
    from PIL.BmpImagePlugin import BmpImageFile

    header = file.read(_BMP_PROFILE_FIELDS.size).ljust(_BMP_PROFILE_FIELDS.size, b"\0")
    header_size, colour_space_type, offset, size = _BMP_PROFILE_FIELDS.unpack(header)
    file.seek(0)
    image = BmpImageFile(file)
    mode = {"1": "L", "P": "RGB"}.get(image.mode, image.mode)

    def decode() -> DecodedPixels:
        pixels = np.atleast_3d(np.array(image.convert(mode)))
        if (header_size, colour_space_type) != (124, b"DEBM"):
            return pixels, ColourSpace()
        file.seek(_BMP_FILE_HEADER_BYTES + offset)
        return pixels, ColourSpace(file.read(size))

    return ImageFile(image.width, image.height, len(mode), True, decode)


def _open_netpbm(path: Path, file: BinaryIO) -> ImageFile:
    """FFmpeg decodes the samples, since Pillow reduces 16-bit colour to 8 bits."""
    import av
    from PIL.PpmImagePlugin import PpmImageFile

    header = PpmImageFile(file)
    # Pillow records a maxval other than 255 only in the arguments of its decoder.
    maxval = header.tile[0].args[-1] if isinstance(header.tile[0].args, tuple) else 255
    channel_count, is_8_bit = len(header.getbands()), header.mode != "I" and maxval <= 255

    def decode() -> DecodedPixels:
        file.seek(0)
        if maxval not in (255, 65535):
            report_interpretation(path, "samples are scaled so that the file's maxval is white")
        codec: Any = av.CodecContext.create("ppm", "r")
        (frame,) = codec.decode(av.Packet(file.read()))
        is_bitmap = frame.format.name == "monow"
        return np.atleast_3d(frame.to_ndarray(format="gray" if is_bitmap else None)), ColourSpace()

    return ImageFile(header.width, header.height, channel_count, is_8_bit, decode)


_OPENERS: dict[str, Callable[[Path, BinaryIO], ImageFile]] = {
    **dict.fromkeys([".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".webp"], _open_web_image),
    **dict.fromkeys(TIFF_SUFFIXES, _open_tiff),
    **dict.fromkeys([".avif", ".heic", ".heif", ".hif"], _open_heif),
    **dict.fromkeys([".pbm", ".pgm", ".pnm", ".ppm"], _open_netpbm),
    ".bmp": _open_bmp,
    ".gif": _open_gif,
}
SUFFIXES = frozenset(_OPENERS)
