"""Codecs, which convert between users' files and a model's arrays."""

import io
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imagine_jax import renderers
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.batching import map_pixels
from imagine_jax.image.conversion import (
    dequantise_image,
    format_image_size,
    quantise_image,
    split_alpha,
)
from imagine_jax.io import arrays, depth, images, masks, meshes, points, scribbles, traces
from imagine_jax.io.labels import maps, unknowns
from imagine_jax.io.tiff_arrays import open_tiff_writer


class Decoded(NamedTuple):
    """A file's array, and the properties of the file that outputs copy, such as its bit depth."""

    array: Any
    template: Any = None


class PrimaryImage(NamedTuple):
    """The image or first frame of the primary input, against which a paired file is decoded."""

    path: Path
    array: np.ndarray


DecodedInputs = Mapping[str, Decoded]
# A context manager for a function that takes the chunks of one output in order.
Writer = AbstractContextManager[Callable[[Any], None]]


class Codec(NamedTuple):
    """A file format.

    Attributes:
        suffixes: The suffixes of the files that are taken from a directory.
        decode: Reads a path. For a paired file, it also receives the `PrimaryImage`.
        open_writer: Returns a `Writer`, from a local path and the example's `DecodedInputs`.
        is_generated_file: Returns whether this package wrote a file. No other file is replaced.
        output_suffix: The suffix of an output, or a function of the input path that returns it.
        writer_input: What the writer receives: the chunks of the output of the same name, the
            chunks of all outputs as a dict, or once the prediction's `Auxiliary.result`.
        is_video: Whether an input is a `Clip` and an output a directory; see `video_codecs`.
        is_edited_frame: For a file that is paired with a clip, returns whether it is also one of
            the clip's frames.
    """

    suffixes: Collection[str] = ()
    decode: Callable[..., Decoded] | None = None
    open_writer: Callable[..., Writer] | None = None
    is_generated_file: Callable[[Path], bool] = lambda _: False
    output_suffix: str | Callable[[Path], str] = ".png"
    writer_input: Literal["output", "all_outputs", "auxiliary"] = "output"
    is_video: bool = False
    is_edited_frame: Callable[[Path], bool] = lambda _: False

    def get_output_suffix(self, input_path: Path) -> str:
        """Return the suffix of the output for `input_path`, which need not be a valid file."""
        suffix = self.output_suffix
        return suffix(input_path) if callable(suffix) else suffix


def get_primary_input(inputs: DecodedInputs) -> Decoded:
    """Return the first of `inputs`."""
    return next(iter(inputs.values()))


def check_same_size(
    path: Path | str, array: np.ndarray, other_path: Path | str, other: np.ndarray
) -> None:
    """Raise `InputError`, naming `path` and `other_path`, if `array` and `other` differ in size."""
    if array.shape[:2] != other.shape[:2]:
        raise InputError(
            f"{path} is {format_image_size(array)} but {other_path} is {format_image_size(other)};"
            " save both at one size"
        )


@contextmanager
def _convert_chunks(convert: Callable[[Any], Any], writer: Writer) -> Iterator[Callable[..., None]]:
    """Return a `Writer` that passes each chunk through `convert` and then to `writer`."""
    with writer as write:
        yield lambda chunk: write(convert(chunk))


def create_bytes_writer(encode: Callable[[Any], bytes]) -> Callable[..., Writer]:
    """Return the `open_writer` of a file whose content is `encode` of its only chunk."""

    @contextmanager
    def open_writer(path: Path, _: DecodedInputs) -> Iterator[Callable[[Any], Any]]:
        yield lambda chunk: path.write_bytes(encode(chunk))

    return open_writer


def _decode_image(path: Path, _: PrimaryImage | None = None) -> Decoded:
    image = images.read_image(path)
    return Decoded(dequantise_image(image.pixels), image._replace(pixels=image.pixels[:0].copy()))


def _open_image_writer(path: Path, inputs: DecodedInputs, copies_profile: bool = True) -> Writer:
    pixels, icc_profile, colour_chunks = get_primary_input(inputs).template
    colour_space = (icc_profile, colour_chunks) if copies_profile else (None, ())
    writer = images.open_png_writer(path, *colour_space)
    return _convert_chunks(lambda chunk: quantise_image(np.atleast_3d(chunk), pixels.dtype), writer)


# The values in the file, scaled to 0..1. An output has the input's bit depth and colour space.
IMAGE = Codec(images.SUFFIXES, _decode_image, _open_image_writer, images.is_generated_file)
# An image whose values are not colours, such as an alpha matte, and so has no colour space.
DATA_IMAGE = IMAGE._replace(open_writer=partial(_open_image_writer, copies_profile=False))


@jax.jit(static_argnums=0)
def _apply_transfer_function(function: jax.stages.Wrapped, pixels: Float[Array, "n c"]) -> Array:
    colours, alpha = split_alpha(pixels)  # type: ignore[arg-type]
    return jnp.concatenate([function(colours), alpha], axis=-1)


def decode_srgb(image: Float[np.ndarray, "h w c"]) -> Float[np.ndarray, "h w c"]:
    """Convert the colours of the sRGB `image` to linear light, leaving any alpha unchanged."""
    return map_pixels(partial(_apply_transfer_function, renderers.srgb_to_linear), image)


def encode_srgb(image: Float[np.ndarray, "h w c"]) -> Float[np.ndarray, "h w c"]:
    """Convert the colours of the linear `image` to sRGB, leaving any alpha unchanged."""
    return map_pixels(partial(_apply_transfer_function, renderers.linear_to_srgb), image)


def _decode_srgb_image(path: Path, _: PrimaryImage | None = None) -> Decoded:
    image, template = _decode_image(path)
    return Decoded(decode_srgb(image), template)


# An sRGB file whose array is in linear light.
SRGB_IMAGE = IMAGE._replace(
    decode=_decode_srgb_image,
    open_writer=lambda *arguments: _convert_chunks(encode_srgb, _open_image_writer(*arguments)),
)


def create_cutout(layers: Mapping[str, np.ndarray]) -> Float[np.ndarray, "h w c"]:
    """Return the `foreground` of `layers` with its `alpha` as the last channel.

    Transparent pixels are black, so that the file does not reveal what was removed.
    """
    colours, input_alpha = split_alpha(layers["foreground"])
    alpha = layers["alpha"] * input_alpha if input_alpha.size else layers["alpha"]
    return np.dstack([colours * (alpha > 0), alpha])


# The outputs `foreground` and `alpha` in one file. It decodes to an image with an alpha channel.
CUTOUT = IMAGE._replace(
    open_writer=lambda *arguments: _convert_chunks(create_cutout, _open_image_writer(*arguments)),
    writer_input="all_outputs",
)


def _decode_image_or_depth(path: Path, _: PrimaryImage | None = None) -> Decoded:
    if (file_format := depth.choose_format(path)) == depth.PNG:
        return _decode_image(path)
    return Decoded(depth.read_values(path), file_format)


def open_writer_like_input(path: Path, inputs: DecodedInputs) -> Writer:
    """Return a writer of `path` in the format of the first of `inputs`: PNG, TIFF or `.npy`."""
    template = get_primary_input(inputs).template
    if isinstance(template, images.DecodedImage):
        return _open_image_writer(path, inputs)
    if template == depth.TIFF:
        return open_tiff_writer(path)
    return arrays.open_array_writer(path)


# An image, or values in any unit. An output has that unit, and stores floats if the input does.
IMAGE_OR_DEPTH = Codec(
    depth.SUFFIXES,
    _decode_image_or_depth,
    open_writer_like_input,
    depth.is_generated_file,
    depth.choose_format,
)


def _decode_image_or_array(path: Path, _: PrimaryImage | None = None) -> Decoded:
    if path.suffix.lower() not in arrays.SUFFIXES:
        return _decode_image(path)
    template = images.DecodedImage(np.empty(0, np.uint16))
    return Decoded(arrays.read_float_array(path, "the image"), template)


# An image, or an .npy file of unscaled floats, for which image outputs have 16 bits.
IMAGE_OR_ARRAY = Codec(images.SUFFIXES | arrays.SUFFIXES, _decode_image_or_array)
VALID_REGION = Codec(images.SUFFIXES, lambda path, _=None: Decoded(masks.read_valid_region(path)))


def _decode_scribbles(path: Path, primary: PrimaryImage) -> Decoded:
    pixels = images.read_image(path).pixels
    check_same_size(primary.path, primary.array, path, pixels)
    return Decoded(scribbles.interpret_file(path, pixels, primary.array))


# Strokes on the object and on the background of the primary image.
SCRIBBLES = Codec(images.SUFFIXES, _decode_scribbles)


def create_hole_codec(invert: bool | None) -> Codec:
    """Return the codec of hole masks; see `masks.read_hole` for `invert`."""
    return Codec(images.SUFFIXES, lambda path, _=None: Decoded(masks.read_hole(path, invert)))


def create_label_codec(
    unknown: str = "auto",
    legend: maps.Legend | None = None,
    read_labels: Callable[[Path, str], tuple[np.ndarray, maps.Legend]] = maps.read_labels,
) -> Codec:
    """Return the codec of label maps.

    Args:
        unknown: The value that marks unlabelled pixels in a file.
        legend: The values and palette of an output, unless the example has the input `labels`.
        read_labels: Returns the labels and the legend of a path, given `unknown`.
    """
    unknowns.check_unknown_option(unknown)

    def decode(path: Path, _: PrimaryImage | None = None) -> Decoded:
        return Decoded(*read_labels(path, unknown))

    def open_writer(path: Path, inputs: DecodedInputs) -> Writer:
        output_legend = inputs["labels"].template if "labels" in inputs else legend
        return maps.open_label_writer(path, output_legend or maps.DEFAULT_LEGEND)

    return Codec(images.SUFFIXES, decode, open_writer, images.is_generated_file)


def _decode_probabilities(path: Path, primary: PrimaryImage | None = None) -> Decoded:
    probabilities = arrays.read_probabilities(path)
    if primary is None:
        return Decoded(probabilities)
    with add_error_context(f"{path} does not fit {primary.path}"):
        return Decoded(arrays.move_labels_last(probabilities, primary.array.shape[:2]))


PROBABILITIES = Codec(
    arrays.SUFFIXES,
    _decode_probabilities,
    lambda path, _: arrays.open_array_writer(path),
    arrays.is_generated_file,
    output_suffix=".npy",
)


def _open_mesh_writer(path: Path, inputs: DecodedInputs) -> Writer:
    writer = meshes.open_mesh_writer(path, get_primary_input(inputs).template)
    return _convert_chunks(lambda mesh: mesh.vertices, writer)


# An output is the input file with its vertices replaced.
MESH = Codec(
    meshes.SUFFIXES,
    lambda path, _=None: Decoded(*meshes.read_mesh(path)),
    _open_mesh_writer,
    meshes.is_generated_file,
    output_suffix=lambda input_path: input_path.suffix,
)


def create_point_codec(coordinate_count: int) -> Codec:
    """Return the codec of tables of points with `coordinate_count` coordinates each."""
    return Codec(
        points.SUFFIXES, lambda path, _=None: Decoded(points.read_points(path, coordinate_count))
    )


def _encode_archive(named_arrays: Mapping[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = images.SOFTWARE.encode()
        for name, array in named_arrays.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, array)
    return buffer.getvalue()


def _decode_archive(path: Path, _: PrimaryImage | None = None) -> Decoded:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return Decoded(dict(archive))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is truncated, or not an .npz file of numbers; save it with `numpy.savez`"
        ) from error


def _is_generated_archive(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        return archive.comment == images.SOFTWARE.encode()
    return False


# An .npz file of a dict of arrays.
ARCHIVE = Codec(
    {".npz"},
    _decode_archive,
    create_bytes_writer(_encode_archive),
    _is_generated_archive,
    output_suffix=".npz",
    writer_input="auxiliary",
)


def create_trace_codec(build_trace: Callable[[Any], tuple[Any, Any]]) -> Codec:
    """Return the codec of ArviZ files, with the groups and attributes from `build_trace`."""

    @contextmanager
    def open_writer(path: Path, _: DecodedInputs) -> Iterator[Callable[[Any], None]]:
        yield lambda result: traces.write_trace(path, *build_trace(result))

    return Codec(
        open_writer=open_writer,
        is_generated_file=traces.is_generated_file,
        output_suffix=".nc",
        writer_input="auxiliary",
    )
