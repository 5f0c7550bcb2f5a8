"""Square crops with labels and superpixels: their extraction into records, and augmentation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from imagine_jax.data.augmentation import tint_image
from imagine_jax.data.extraction import build_records, get_record_dtype
from imagine_jax.data.labelling.examples import read_labelled_image
from imagine_jax.data.record_cache import Example
from imagine_jax.data.sources import SourceFile, get_file_id
from imagine_jax.image.conversion import quantise_image
from imagine_jax.inference.labelling.segmentation import compute_superpixels, compute_working_size
from imagine_jax.io.images import resize_image
from imagine_jax.io.labels.classes import Classes
from imagine_jax.models.segmenter import OUTPUT_STRIDE, SegmenterInput

# A record is this much larger than an example, so that the CNN's grid can have any offset on it.
_MARGIN_PX = 8
_MIN_SCALE, _MAX_SCALE = 0.75, 1.5
# `labels` count from 1, with 0 for unknown. `span` is a `SegmenterInput.vertical_range`.
COLUMNS = "image", "segments", "labels", "span"


def build_crop_records(
    files: Sequence[SourceFile], metadata: dict[str, Any], crop_size: int, min_crops: int
) -> PyTree:
    """Return at least `min_crops` records of `files`, for examples of `crop_size` pixels.

    `metadata` has the model's `classes` and working `size`. SLIC runs only here, once per record.
    """
    classes, record_size = Classes(**metadata["classes"]), crop_size + _MARGIN_PX
    dtype = get_record_dtype(files)

    def extract_examples(file: SourceFile, crop_count: int) -> list[Example]:
        image, labels = read_labelled_image(file, classes)
        rng = np.random.default_rng(get_file_id(file))
        return [
            _extract_crop(image, labels, metadata["size"], record_size, dtype, rng)
            for _ in range(crop_count)
        ]

    records = build_records(files, min_crops, ("segment", metadata, record_size), extract_examples)
    return {name: records[name] for name in COLUMNS}


def _extract_crop(
    image: np.ndarray,
    labels: np.ndarray,
    working_size: int,
    size: int,
    dtype: np.dtype,
    rng: np.random.Generator,
) -> Example:
    """Return a record of `size` pixels, at a random scale and position."""
    scale = _MIN_SCALE * (_MAX_SCALE / _MIN_SCALE) ** rng.random()
    shape = compute_working_size(image, round(working_size * scale))
    # A crop that would cross an edge is moved inside, so edges are sampled as often as the centre.
    corner = [int(np.clip(rng.uniform(0, n) - size / 2, 0, max(n - size, 0))) for n in shape]
    rows, columns = (
        np.pad(np.arange(n), (0, size), "symmetric")[start : start + size]
        for n, start in zip(shape, corner, strict=True)
    )
    crop = resize_image(image, *shape)[rows][:, columns]
    label_rows, label_columns = (
        ((indices.reshape(-1, OUTPUT_STRIDE).mean(axis=1) + 0.5) * old / new).astype(int)
        for indices, old, new in zip((rows, columns), labels.shape, shape, strict=True)
    )
    vertical_range = np.array([corner[0], corner[0] + size], np.float32) / shape[0]
    return encode_crop(crop, labels[label_rows][:, label_columns], vertical_range, dtype)


def encode_crop(
    crop: Float[np.ndarray, "h w 3"],
    labels: Int[np.ndarray, "h/2 w/2"],
    vertical_range: Float[np.ndarray, " 2"],
    dtype: np.dtype,
) -> Example:
    """Return the `COLUMNS` of `crop`, with its superpixels, and with pixels of `dtype`."""
    return {
        "image": quantise_image(crop, dtype),
        "segments": compute_superpixels(crop)[..., None].astype(np.uint16),
        "labels": (labels[..., None] + 1).astype(np.uint8),
        "span": vertical_range,
    }


def recolour_crop(
    pixels: Array, tint_key: PRNGKeyArray, gain_key: PRNGKeyArray
) -> Float[Array, "h w 3"]:
    """Return the integer `pixels` in 0..1, with a random brightness and tint."""
    gain = jax.random.uniform(gain_key, minval=0.7, maxval=1.3)
    return tint_image(pixels / np.iinfo(pixels.dtype).max * gain, tint_key, 0.08)


def augment_crop(record: PyTree, key: PRNGKeyArray) -> tuple[SegmenterInput, Int[Array, "h w"]]:
    """Return the input and the labels of `record`, shifted, flipped and recoloured by `key`."""
    offset_key, flip_key, tint_key, gain_key = jax.random.split(key, 4)
    top, left = jax.random.randint(offset_key, (2,), 0, _MARGIN_PX // OUTPUT_STRIDE + 1)
    record_size = len(record["image"])
    crop_size = record_size - _MARGIN_PX

    def crop_and_flip(array: Array, scale: int) -> Array:
        size = crop_size // OUTPUT_STRIDE * scale
        start = top * scale, left * scale, 0
        array = lax.dynamic_slice(array, start, (size, size, array.shape[-1]))
        return jnp.where(jax.random.bernoulli(flip_key), array[:, ::-1], array)

    image = recolour_crop(crop_and_flip(record["image"], OUTPUT_STRIDE), tint_key, gain_key)
    segments, labels = (
        crop_and_flip(record[name], 1)[..., 0].astype(int) for name in ("segments", "labels")
    )
    start, stop = record["span"]
    row_range = OUTPUT_STRIDE * top + np.array([0, crop_size])
    vertical_range = start + (stop - start) * row_range / record_size
    return SegmenterInput(image, segments, vertical_range), labels - 1
