"""The memories of a task's layers, as images or as arrays of any channel count and range."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import UInt
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.readers import LayerReader, create_image_reader
from imagine_jax.data.configured_sources import (
    get_other_paths,
    get_required_path,
    scan_configured_images,
)
from imagine_jax.data.duplicates import Preview
from imagine_jax.data.previews import attach_previews, compute_preview
from imagine_jax.data.sources import (
    SourceFile,
    compute_pixel_id,
    list_entries,
    scan_files,
    zip_paired_paths,
)
from imagine_jax.image.conversion import count_colour_channels, quantise_image
from imagine_jax.imagination import Layer, Task
from imagine_jax.io import images, numeric_files


def scan_layer_files(config: ConfigDict, task: Task, layer: Layer) -> list[SourceFile]:
    """Scan the memories of `layer` in `config`. Only a general `task` reads array files."""
    key = f"memory.{layer.name}"
    if not task.is_general:
        return scan_configured_images(config, key)
    directory, excluded_paths = get_required_path(config, key), get_other_paths(config, key)
    entries = zip_paired_paths(list_entries(directory, excluded_paths, numeric_files.SUFFIXES))
    files = scan_files(entries, partial(_read_header, layer), digest_scheme="plain")
    if not config.group_duplicates:
        return files
    return attach_previews(files, partial(_read_previews, layer), _describe_layer(layer))


def create_layer_reader(task: Task, layer: Layer, size: int) -> LayerReader:
    """Return the reader of `layer` of `task`, for records of `size` that map its range to 0..1."""
    reader = create_image_reader(size, layer.channels)
    if not task.is_general:
        return reader
    return reader._replace(
        cache_key=_describe_layer(layer), decode_file=lambda file: _read_pixels(layer, file.path)
    )


def _describe_layer(layer: Layer) -> str:
    return f"layer {layer.channels} {layer.value_range}"


def _is_image_file(layer: Layer, path: Path) -> bool:
    return numeric_files.choose_format(path, layer.is_image) == numeric_files.PNG


def _read_pixels(layer: Layer, path: Path) -> UInt[np.ndarray, "h w c"]:
    if _is_image_file(layer, path):
        return numeric_files.read_layer_pixels(path, layer.name, layer.channels)
    values = numeric_files.read_layer_array(path, layer.name, layer.channels, layer.value_range)
    low, high = layer.value_range
    return quantise_image((values - low) / (high - low), np.uint16)


def _read_header(layer: Layer, path: Path) -> tuple[int, int, str]:
    if layer.channels <= 4 and _is_image_file(layer, path):
        return images.read_header(path)
    # The values are validated even if their records are cached.
    height, width, channel_count = _read_pixels(layer, path).shape
    return min(height, width), count_colour_channels(channel_count), "uint16"


def _read_previews(layer: Layer, file: SourceFile) -> Sequence[Preview]:
    pixels = _read_pixels(layer, file.path)
    if _is_image_file(layer, file.path):
        return [compute_preview(pixels)]
    # No channel of an array is alpha.
    mean = pixels.mean(axis=-1, keepdims=True).astype(pixels.dtype)
    return [compute_preview(mean)._replace(source_id=compute_pixel_id(pixels))]
