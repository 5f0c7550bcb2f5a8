"""Readers, which turn one image file or several aligned ones into square records."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, UInt

from imagine_jax.data.crops import generate_crop_boxes, pad_to_size
from imagine_jax.data.extraction import RecordLayout, build_records, get_record_dtype
from imagine_jax.data.previews import map_duplicate_files
from imagine_jax.data.record_cache import Example
from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile, compute_pixel_id
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import (
    convert_channels,
    convert_to_rgb8,
    count_colour_channels,
    dequantise_image,
    format_image_size,
    quantise_image,
    split_alpha,
)
from imagine_jax.inference.adversarial.transparency import fill_transparent_pixels
from imagine_jax.io import codecs, images, masks

IntegerImage = UInt[np.ndarray, "h w c"]

# The largest mean absolute difference, in 0..1, between an image and a recompressed copy.
_MAX_RECOMPRESSION_ERROR = 0.02


class LayerReader(NamedTuple):
    """The conversion of an image file to one column of records.

    Attributes:
        cache_key: Identifies the functions below, so it must change when their results do. It is
            part of stored fingerprints.
        size: The height and width of a record.
        preprocess: Converts the decoded pixels to the array that is cropped.
        postprocess: Converts a resized crop to the stored array. A float result, in 0..1, is
            quantised to the bit depth of the files.
        find_focus: Returns the pixels of a preprocessed array on which crops are centred.
        keep_scale: Crop without resampling, for inputs whose scale matters.
        coverage: How many times the crops may cover an image. At 0, each file has one record.
        decode_file: Returns the pixels of a source file, in place of `images.read_image`.
        measure_pixels: Returns further columns of a file's records, from its decoded pixels.
    """

    cache_key: str
    size: int
    preprocess: Callable[[IntegerImage], np.ndarray]
    postprocess: Callable[[np.ndarray], np.ndarray]
    find_focus: Callable[[np.ndarray], Bool[np.ndarray, "h w"]] | None = None
    keep_scale: bool = False
    coverage: int = 1
    decode_file: Callable[[SourceFile], IntegerImage] | None = None
    measure_pixels: Callable[[IntegerImage], Example] = lambda _: {}


def create_image_reader(
    size: int, channels: int, keep_scale: bool = False, upsample: bool = False
) -> LayerReader:
    """Return a reader that keeps pixel values, for records of `size` and `channels`.

    An image smaller than `size` is upsampled if `upsample` is true, and otherwise extended by
    reflection. `keep_scale` is passed to the `LayerReader`.
    """

    def preprocess_image(pixels: IntegerImage) -> IntegerImage:
        if channels == count_colour_channels(channels):  # The records have no alpha.
            pixels = _fill_transparent(pixels)
        return pixels if upsample else pad_to_size(pixels, size)

    def convert_crop(crop: IntegerImage) -> np.ndarray:
        return convert_channels(dequantise_image(crop), channels)

    cache_key = f"plain {channels} {upsample}"
    return LayerReader(cache_key, size, preprocess_image, convert_crop, keep_scale=keep_scale)


def create_stretching_reader(
    name: str, size: int, convert_pixels: Callable[[IntegerImage], np.ndarray]
) -> LayerReader:
    """Return a reader of one 8-bit record per file, with the cache key `name`.

    The whole result of `convert_pixels`, integers or floats in 0..1, is resampled to a square of
    `size`.
    """

    def stretch_image(pixels: IntegerImage) -> IntegerImage:
        image = images.resize_image(convert_pixels(pixels), size, size)
        return quantise_image(image if image.dtype.kind == "f" else dequantise_image(image), "u1")

    return LayerReader(f"stretched {name}", size, stretch_image, np.asarray, coverage=0)


def create_photo_reader(size: int) -> LayerReader:
    """Return a reader that resamples a whole photo to an 8-bit RGB square of `size`."""
    return create_stretching_reader("photo", size, lambda x: convert_to_rgb8(_fill_transparent(x)))


def build_layer_records(
    files: Sequence[SourceFile], readers: Mapping[str, LayerReader], min_crops: int
) -> Records:
    """Return about `min_crops` records of `files`, with an aligned column for each of `readers`.

    The first reader, `image`, reads the primary file and selects the crops. Any other, `<role>` or
    `truth_<role>`, reads that paired file and adds its pixel ID as the column `source_<reader>`.
    """
    cache_key = [(n, r.cache_key, r.size, r.keep_scale, r.coverage) for n, r in readers.items()]
    min_crops = min_crops if readers["image"].coverage else 1
    extract_examples = partial(_extract_layer_examples, readers, get_record_dtype(files))
    return build_records(files, min_crops, cache_key, extract_examples)


def build_image_records(
    files: Sequence[SourceFile],
    layout: RecordLayout,
    min_crops: int,
    memory_files: Sequence[SourceFile] = (),
    invert_hole: bool | None = None,
) -> Records:
    """Return records of intact or damaged images, in which near-duplicates share a group ID.

    Args:
        files: If they have a paired `hole`, each crop contains part of it, its pixels are erased,
            and the records have the column `visible`.
        layout: The shape of a record.
        min_crops: The requested number of records.
        memory_files: The files whose groups `files` join. By default, `files` form their own.
        invert_hole: Passed to `masks.read_hole`.
    """
    extract_examples = partial(
        _extract_image_examples, layout, get_record_dtype(files), invert_hole
    )
    cache_key = (layout, "inverted holes") if invert_hole else layout
    records = build_records(files, min_crops, cache_key, extract_examples)
    representatives = (
        map_duplicate_files(memory_files, files) if memory_files else map_duplicate_files(files)
    )
    if not representatives:
        return records
    group_ids = [representatives.get(x, x) for x in records["source"].tolist()]
    return records.with_columns(source=np.array(group_ids), file_source=records["source"])


def _fill_transparent(pixels: IntegerImage) -> IntegerImage:
    """Interpolate the colours of fully transparent pixels, if any, from their surroundings."""
    colours, alpha = split_alpha(pixels)
    if alpha.all():
        return pixels
    return quantise_image(
        fill_transparent_pixels(dequantise_image(colours), alpha[..., 0] == 0), pixels.dtype
    )


def _crop_aligned(
    readers: Mapping[str, LayerReader],
    arrays: Mapping[str, np.ndarray],
    focus: np.ndarray | None,
    seed: int,
    dtype: np.dtype,
    max_count: int,
) -> list[dict[str, np.ndarray]]:
    """Crop each of the preprocessed `arrays` at the same boxes, scaled to its reader's size."""
    primary = readers["image"]
    boxes = generate_crop_boxes(
        arrays["image"].shape[:2], primary.size, seed, focus, primary.keep_scale, primary.coverage
    )

    def crop_array(array: np.ndarray, reader: LayerReader, box: Sequence[int]) -> np.ndarray:
        top, left, size = (x * reader.size // primary.size for x in box)
        crop = images.resize_image(
            array[top : top + size, left : left + size], reader.size, reader.size
        )
        crop = reader.postprocess(crop)
        return quantise_image(crop, dtype) if crop.dtype.kind == "f" else crop

    return [
        {name: crop_array(array, readers[name], box) for name, array in arrays.items()}
        for box in itertools.islice(boxes, max_count)
    ]


def _extract_layer_examples(
    readers: Mapping[str, LayerReader], dtype: np.dtype, file: SourceFile, max_count: int
) -> list[Example]:
    primary, arrays, file_columns = readers["image"], {}, {}
    for name, reader in readers.items():
        is_primary = name == "image"
        path = file.path if is_primary else file.paired_paths[name.removeprefix("truth_")]
        if reader.decode_file:
            pixels = reader.decode_file(file._replace(entry=file.entry._replace(path=path)))
        else:
            pixels = images.read_image(path).pixels
        if is_primary:
            primary_shape, primary_size = pixels.shape[:2], format_image_size(pixels)
        if pixels.shape[:2] != tuple(n * reader.size // primary.size for n in primary_shape):
            ratio = reader.size // primary.size
            fix = "both at one size" if ratio == 1 else f"the second at {ratio} times the first's"
            raise InputError(
                f"{file.path} is {primary_size} but {path} is {format_image_size(pixels)};"
                f" save {fix}"
            )
        column = "source" if is_primary else f"source_{name}"
        file_columns[column] = np.asarray(compute_pixel_id(pixels), np.int64)
        with add_error_context(path):
            arrays[name] = reader.preprocess(pixels)
        file_columns.update(reader.measure_pixels(pixels))
    focus = primary.find_focus(arrays["image"]) if primary.find_focus else None
    crops = _crop_aligned(readers, arrays, focus, int(file_columns["source"]), dtype, max_count)
    return [file_columns | crop for crop in crops]


def _extract_image_examples(
    layout: RecordLayout,
    dtype: np.dtype,
    invert_hole: bool | None,
    file: SourceFile,
    max_count: int,
) -> list[Example]:
    pixels = images.read_image(file.path).pixels
    readers = {
        "image": create_image_reader(*layout, upsample=True),
        # A pixel is unknown if resampling mixes any hole pixel into it.
        "visible": LayerReader("visible", layout.size, np.asarray, lambda hole: hole == 0),
    }
    arrays, hole = {"image": split_alpha(_fill_transparent(pixels))[0]}, None
    if hole_path := file.paired_paths.get("hole"):
        hole = masks.read_hole(hole_path, invert_hole)
        codecs.check_same_size(file.path, pixels, hole_path, hole)
        arrays["visible"] = hole[..., None].astype(np.float32)
    pixel_id = _identify_original(file, split_alpha(pixels)[0], hole)
    examples: list[Example] = []
    for crop in _crop_aligned(readers, arrays, hole, pixel_id, dtype, max_count):
        image = crop.pop("image")
        image = image * crop["visible"] if crop else image
        examples.append({"image": image, "source": np.asarray(pixel_id, np.int64), **crop})
    return examples


def _identify_original(file: SourceFile, colours: IntegerImage, hole: np.ndarray | None) -> int:
    """Return the pixel ID of the `original` if it matches outside `hole`, else of `colours`."""
    if (path := file.paired_paths.get("original")) and hole is not None:
        original, _ = split_alpha(images.read_image(path).pixels)
        if original.shape == colours.shape:
            difference = np.abs(
                dequantise_image(original[~hole]) - dequantise_image(colours[~hole])
            )
            if difference.sum() < _MAX_RECOMPRESSION_ERROR * difference.size:
                return compute_pixel_id(original)
    return compute_pixel_id(colours)
