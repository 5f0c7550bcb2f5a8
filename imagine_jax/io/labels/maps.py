"""Reading and writing of label maps with Pillow, which preserves palette indices."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt
from PIL import Image, ImageOps, PngImagePlugin

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.io import images
from imagine_jax.io.atomic import translate_write_errors
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.io.labels import blends
from imagine_jax.io.labels.unknowns import LabelValues, report_unknown, select_unknown

MAX_LABELS = 255
_GREY_TYPES = {"L": np.uint8, "I;16": np.uint16, "I;16B": np.uint16, "I": np.uint16}


class Legend(NamedTuple):
    """The encoding of labels in a file.

    Attributes:
        values: Each label's palette index, grey value or colour.
        palette: The flat RGB palette, if `values` are indices.
        transparency: The palette's transparency, in Pillow's format.
    """

    values: UInt[np.ndarray, "labels ..."]
    palette: list[int] | None = None
    transparency: bytes | int | None = None

    @property
    def colours(self) -> Int[np.ndarray, "labels 4"]:
        """The RGBA colour of each label."""
        values = self.values
        if self.palette:
            row = Image.fromarray(values[None])
            row.putpalette(self.palette)
            row.info = {} if self.transparency is None else {"transparency": self.transparency}
            return np.asarray(row.convert("RGBA"))[0].astype(int)
        values = np.c_[values, values, values] if values.ndim == 1 else values
        return np.c_[values, np.full(len(values), 255)][:, :4]


def _build_pascal_palette() -> list[int]:
    """Return the Pascal VOC palette, which spreads an index's bits over the channels' high bits."""
    bits = np.arange(256)[:, None, None] >> np.arange(9).reshape(3, 3) & 1
    return (bits << np.array([[7], [6], [5]])).sum(axis=1).ravel().tolist()


DEFAULT_LEGEND = Legend(np.arange(MAX_LABELS, dtype=np.uint8), _build_pascal_palette())


def choose_display_colours(colours: Int[np.ndarray, "labels 4"]) -> Int[np.ndarray, "labels 3"]:
    """Return the RGB of `colours`, or the default palette if all are grey, for visibility."""
    is_coloured = np.ptp(colours[:, :3], axis=1).any()
    return (colours if is_coloured else DEFAULT_LEGEND.colours[: len(colours)])[:, :3]


def _decode_image(path: Path) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(path.read_bytes()))
        # Pillow would silently keep only the high bytes of 16-bit colours.
        is_16_bit_colour = image.mode not in _GREY_TYPES and ";16" in str(image.tile)
        ImageOps.exif_transpose(image, in_place=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError("truncated, or not 8, 16 or 32-bit labels; save labels as PNG") from error
    if is_16_bit_colour or image.mode == "F":
        raise InputError("it has floats or 16-bit colours; save 8-bit colours, or 16-bit grey")
    # -1 becomes 65535.
    if image.mode == "I" and not all(-1 <= end <= 65535 for end in np.ravel(image.getextrema())):
        raise InputError("it has values beyond 16 bits; use labels from 0 to 65535")
    return image


def _index_values(image: Image.Image) -> tuple[Int[np.ndarray, "h w"], Legend]:
    """Return each pixel's index among the sorted distinct values, and those values."""
    is_grey = image.mode in _GREY_TYPES and not (image.mode == "L" and image.has_transparency_data)
    if is_grey or image.mode == "P":
        codes = np.asarray(image).astype(_GREY_TYPES.get(image.mode, np.uint8), copy=False)
    else:
        rgba = np.asarray(image.convert("RGBA"))
        codes = np.where(rgba[..., 3] > rgba[..., 3].max() // 2, rgba.view(">u4")[..., 0] | 255, 0)
    # Sorting only the first pixel of each run is much faster than sorting all.
    values = np.unique(np.r_[codes[:, 0], codes[:, 1:][codes[:, 1:] != codes[:, :-1]]])
    indices = np.searchsorted(values, codes).astype(np.int32)
    if image.mode == "P":
        return indices, Legend(values, image.getpalette(), image.info.get("transparency"))
    if not is_grey:
        channels = 0 if image.mode == "1" else slice(3 + image.has_transparency_data)
        values = values.astype(">u4")[:, None].view(np.uint8)[:, channels]
    return indices, Legend(values)


def decode_labels(path: Path) -> tuple[Int[np.ndarray, "h w"], Legend, LabelValues]:
    """Return the label map at `path`, its legend and its distinct values.

    Labels count from 0 in value order, and none is treated as unknown.
    """
    images.read_extent(path)  # Validates the format, the size and the page count.
    with add_error_context(path):
        image = _decode_image(path)
        indices, legend = _index_values(image)
        counts, colours = np.bincount(indices.ravel()), legend.colours
        scaled_colours = colours * (255 / max(colours.max(), 255))
        merged_indices = blends.merge_blends(
            indices, scaled_colours, is_lossy=image.format == "JPEG"
        )
        kept_indices, labels = np.unique(merged_indices, return_inverse=True)
        if len(kept_indices) > MAX_LABELS + 1:
            raise InputError(
                f"it has {len(kept_indices)} different values; the limit is {MAX_LABELS}"
            )
    if len(kept_indices) < len(counts):
        report_interpretation(path, "a soft or noisy mask: each pixel gets the nearer of 2 labels")
    legend = legend._replace(values=legend.values[kept_indices])
    fractions = np.bincount(labels, counts) / indices.size
    values = LabelValues(
        colours[kept_indices], fractions, legend.values if legend.palette else None
    )
    return labels.astype(np.int16)[indices], legend, values


def read_labels(
    path: Path,
    unknown: str = "auto",
    select: Callable[[LabelValues, str], Bool[np.ndarray, " n"]] = select_unknown,
) -> tuple[Int[np.ndarray, "h w"], Legend]:
    """Return the label map at `path` and its legend.

    Labels count from 0 in value order. The values that `select` chooses for the option `unknown`
    become -1.
    """
    labels, legend, values = decode_labels(path)
    with add_error_context(path):
        is_unknown = select(values, unknown)
    report_unknown(path, values, is_unknown)
    new_labels = np.where(is_unknown, -1, np.cumsum(~is_unknown) - 1).astype(np.int16)
    return new_labels[labels], legend._replace(values=legend.values[~is_unknown])


@contextmanager
def open_label_writer(path: Path, legend: Legend) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends rows of labels, then save a PNG at `path` using `legend`."""
    values, palette, transparency = legend
    chunks: list[np.ndarray] = []
    yield lambda labels: chunks.append(values[labels])
    image = Image.fromarray(np.concatenate(chunks))
    if palette:
        image.putpalette(palette)
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Software", images.SOFTWARE)
    with translate_write_errors(path):
        image.save(path, "PNG", pnginfo=png_info, transparency=transparency, compress_level=3)
