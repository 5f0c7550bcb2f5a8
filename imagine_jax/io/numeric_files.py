"""Measurements, parameters and layers in any unit, as `.npy`, TIFF or image files."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from jaxtyping import Float
from numpy.typing import DTypeLike

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import convert_channels, dequantise_image
from imagine_jax.io import arrays, codecs, decoders, depth, images, tiff_arrays
from imagine_jax.io.depth import NPY, PNG, TIFF

ARRAY_SUFFIXES = arrays.SUFFIXES | decoders.TIFF_SUFFIXES
SUFFIXES = arrays.SUFFIXES | images.SUFFIXES
# The tolerance for a layer's values outside its range, as a fraction of that range.
_RANGE_TOLERANCE = 0.05


def choose_format(path: Path, expects_pixels: bool) -> str:
    """Return `NPY` or `TIFF` if `path` is read as an array, or `PNG` if it is read as an image.

    An 8-bit or 16-bit TIFF is an image only if `expects_pixels` is true.
    """
    suffix = path.suffix.lower()
    if suffix not in decoders.TIFF_SUFFIXES:
        return NPY if suffix in arrays.SUFFIXES else PNG
    # The reader reports a bad file.
    with suppress(Exception), tiff_arrays.open_first_page(path) as page:
        if expects_pixels and page.dtype.name in tiff_arrays.PIXEL_DTYPES:
            return PNG
    return TIFF


def read_array(path: Path) -> np.ndarray:
    """Return the unscaled array in the `.npy` or TIFF file at `path`."""
    is_tiff = path.suffix.lower() in decoders.TIFF_SUFFIXES
    return tiff_arrays.read_tiff_array(path) if is_tiff else arrays.read_npy(path)


def convert_numbers(array: np.ndarray, name: str, dtype: DTypeLike) -> np.ndarray:
    """Return the finite numbers of the input `name` as a C-contiguous array of `dtype`."""
    dtype = np.dtype(dtype)
    if array.dtype.kind not in "biufc":
        raise InputError(f"`{name}` has dtype {array.dtype}; pass numbers")
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise InputError(f"`{name}` is complex, but the task's is real; pass real numbers")
    if not array.size:
        raise InputError(f"`{name}` has shape {array.shape}; pass at least one value")
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.asarray(array, dtype, order="C")
    if not (is_finite := np.isfinite(values if dtype.kind in "fc" else array)).all():
        raise InputError(
            f"`{name}` has NaN or infinity (as {dtype}) in {(~is_finite).sum()} of its {array.size}"
            " values; pass finite numbers"
        )
    if dtype.kind not in "fc" and (values != array).any():
        raise InputError(f"`{name}` has values that are not {dtype}; pass integers in its range")
    return values


def match_rank(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Give `array` the rank of `shape` by adding or removing axes of length 1, if possible."""
    if array.ndim == len(shape):
        return array
    lengths = [n for n in array.shape if n != 1] or [1] * sum(n != 1 for n in shape)
    if len(lengths) == sum(n != 1 for n in shape):
        return array.reshape([1 if n == 1 else lengths.pop(0) for n in shape])
    trailing_lengths = array.shape[len(shape) :] or shape[array.ndim :]
    if set(trailing_lengths) == {1}:
        return array.reshape((*array.shape, *trailing_lengths)[: len(shape)])
    return array


def move_channels_last(array: np.ndarray, channel_count: int) -> np.ndarray:
    """Return an image `array` as (height, width, channels), if it has another usual layout.

    It may lack the channel axis, start with its `channel_count` channels, or have a further axis of
    length 1.
    """
    array = array[..., None] if array.ndim == 2 else match_rank(array, (-1, -1, channel_count))
    if array.ndim == 3 and len(array) == channel_count and array.shape[2] > max(channel_count, 4):
        return np.moveaxis(array, 0, -1)
    return array


def read_layer_array(
    path: Path, name: str, channel_count: int, value_range: tuple[float, float]
) -> Float[np.ndarray, "h w c"]:
    """Return the array at `path`, validated as the layer `name`, in the unit of `value_range`."""
    saved = read_array(path)
    array, (low, high) = move_channels_last(saved, channel_count), value_range
    with add_error_context(path):
        if array.shape[2:] != (channel_count,):
            raise InputError(
                f"`{name}` has shape {saved.shape}; save (height, width, {channel_count})"
            )
        images.check_size(array.shape[1], len(array))
        values = convert_numbers(array, name, np.float32)
        tolerance = _RANGE_TOLERANCE * (high - low)
        if not low - tolerance <= values.min() <= values.max() <= high + tolerance:
            raise InputError(
                f"`{name}` has values from {values.min():.4g} to {values.max():.4g}, but its"
                f" value_range is {low:g} to {high:g}; convert the file, or change the value_range"
            )
    return values


def read_layer_pixels(path: Path, name: str, channel_count: int) -> np.ndarray:
    """Return the integer pixels of the image at `path`, for a layer `name` of `channel_count`."""
    if channel_count > 4:
        raise InputError(
            f"{path}: an image file cannot hold the {channel_count} channels of `{name}`; save it"
            " as .npy or TIFF"
        )
    return images.read_image(path).pixels


def create_measurement_codec(is_image: bool) -> codecs.Codec:
    """Return the codec of a task's first input. The template of an array file is its format."""

    def decode(path: Path) -> codecs.Decoded:
        if is_image and choose_format(path, is_image) == PNG:
            assert codecs.IMAGE.decode
            return codecs.IMAGE.decode(path)
        return codecs.Decoded(read_array(path), choose_format(path, is_image))

    return codecs.Codec(SUFFIXES if is_image else ARRAY_SUFFIXES, decode)


def create_layer_codec(
    name: str,
    channel_count: int,
    value_range: tuple[float, float],
    is_image: bool,
    has_image_input: bool,
) -> codecs.Codec:
    """Return the codec of a layer, whose outputs have the input's format if it can hold them.

    Args:
        name: The layer's name, for error messages.
        channel_count: The layer's channel count.
        value_range: The layer's range, onto which black to white of an image file is mapped.
        is_image: Whether a PNG file can hold the layer.
        has_image_input: The `is_image` of the input's `create_measurement_codec`.
    """
    low, high = value_range

    def decode(path: Path, _: codecs.PrimaryImage | None = None) -> codecs.Decoded:
        if choose_format(path, is_image) != PNG:
            return codecs.Decoded(read_layer_array(path, name, channel_count, value_range))
        image = dequantise_image(read_layer_pixels(path, name, channel_count))
        if is_image:
            return codecs.Decoded(image)
        return codecs.Decoded(low + (high - low) * convert_channels(image, channel_count))

    def choose_output_format(input_path: Path) -> str:
        input_format = choose_format(input_path, has_image_input)
        return NPY if input_format == PNG and not is_image else input_format

    def open_writer(path: Path, inputs: codecs.DecodedInputs) -> codecs.Writer:
        template = codecs.get_primary_input(inputs).template
        if isinstance(template, images.DecodedImage) and not is_image:
            return arrays.open_array_writer(path)
        return codecs.open_writer_like_input(path, inputs)

    return codecs.Codec(
        SUFFIXES, decode, open_writer, depth.is_generated_file, choose_output_format
    )
