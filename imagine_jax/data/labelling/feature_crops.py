"""Square crops with a frozen backbone's features: their extraction into records, and augmentation.

The backbone sees a whole view of a photo, as it does at inference, and its features are then cut
into crops. Features cannot be flipped or scaled afterwards, so the views are augmented instead.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from imagine_jax.data.extraction import build_records, get_record_dtype
from imagine_jax.data.labelling.crops import COLUMNS, encode_crop, recolour_crop
from imagine_jax.data.labelling.examples import read_labelled_image
from imagine_jax.data.record_cache import Example
from imagine_jax.data.sources import SourceFile, get_file_id
from imagine_jax.dinov2 import Backbone
from imagine_jax.inference.labelling.segmentation import (
    compute_backbone_inputs,
    compute_patch_grid,
    count_patches,
)
from imagine_jax.io.labels.classes import Classes
from imagine_jax.models.segmenter import OUTPUT_STRIDE, PATCH_STRIDE, SegmenterInput

_MAX_ZOOM = 1.5
# The probability that a feature channel is dropped from an example.
_DROPOUT_RATE = 0.1
_LABELS_PER_PATCH = PATCH_STRIDE // OUTPUT_STRIDE


def build_feature_records(
    files: Sequence[SourceFile],
    backbone: Backbone,
    metadata: dict[str, Any],
    crop_size: int,
    min_views: int,
) -> PyTree:
    """Return the crops of `crop_size` pixels that cover at least `min_views` views of `files`.

    `metadata` has the model's `classes` and working `size`. `backbone` runs once for each view.
    """
    classes, dtype = Classes(**metadata["classes"]), get_record_dtype(files)
    patch_count = count_patches(crop_size)

    def extract_examples(file: SourceFile, view_count: int) -> list[Example]:
        image, labels = read_labelled_image(file, classes)
        grid = compute_patch_grid(image, metadata["size"])
        rng = np.random.default_rng(get_file_id(file))
        views = (_select_view(labels.shape, index, rng) for index in range(view_count))
        examples = [
            example
            for view in views
            for example in _cut_view(backbone, image, labels, view, grid, patch_count, dtype)
        ]
        # Crops without labels have no gradient, but a shard needs at least one record.
        return [example for example in examples if example["labels"].any()] or examples[:1]

    cache_key = "segment", backbone.sha256, classes, metadata["size"], patch_count
    records = build_records(files, min_views, cache_key, extract_examples)
    return {name: records[name] for name in (*COLUMNS, "patches")}


def _select_view(
    shape: tuple[int, ...], index: int, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " h"], Int[np.ndarray, " w"]]:
    """Return the rows and columns of view `index` of an image of `shape`.

    The first two views are the whole image, and the rest random parts. Odd views are flipped.
    """
    zoom = 1 if index < 2 else _MAX_ZOOM ** rng.random()
    sizes = [math.ceil(n / zoom) for n in shape]
    rows, columns = (
        rng.integers(n - size + 1) + np.arange(size) for n, size in zip(shape, sizes, strict=True)
    )
    return rows, columns[::-1] if index % 2 else columns


def _cut_view(
    backbone: Backbone,
    image: Float[np.ndarray, "h w 3"],
    labels: Int[np.ndarray, "h w"],
    view: tuple[np.ndarray, np.ndarray],
    grid: tuple[int, int],
    patch_count: int,
    dtype: np.dtype,
) -> Iterator[Example]:
    """Yield the crops of `patch_count` patches squared that cover `view`, stretched to `grid`."""
    pixels, patches = compute_backbone_inputs(backbone, image[np.ix_(*view)], grid)
    label_indices = (
        indices[((np.arange(n) + 0.5) * len(indices) / n).astype(int)]
        for indices, n in zip(view, np.multiply(grid, _LABELS_PER_PATCH), strict=True)
    )
    view_labels = labels[np.ix_(*label_indices)]
    row_edges = np.linspace(view[0][0], view[0][-1] + 1, grid[0] + 1, dtype=np.float32)
    starts = (
        np.linspace(0, n - patch_count, math.ceil(n / patch_count)).round().astype(int)
        for n in grid
    )
    for corner in itertools.product(*starts):
        crop, crop_labels, crop_patches = (
            array[tuple(slice(scale * n, scale * (n + patch_count)) for n in corner)]
            for array, scale in (
                (pixels, PATCH_STRIDE),
                (view_labels, _LABELS_PER_PATCH),
                (patches, 1),
            )
        )
        vertical_range = row_edges[[corner[0], corner[0] + patch_count]] / len(image)
        columns = encode_crop(crop, crop_labels, vertical_range, dtype)
        yield {**columns, "patches": crop_patches.astype(np.float16)}


def augment_feature_crop(
    record: PyTree, key: PRNGKeyArray
) -> tuple[SegmenterInput, Int[Array, "h w"]]:
    """Return the input and the labels of `record`, recoloured and with dropout by `key`."""
    tint_key, gain_key, dropout_key = jax.random.split(key, 3)
    patches = record["patches"].astype(jnp.float32)
    is_kept = jax.random.bernoulli(dropout_key, 1 - _DROPOUT_RATE, patches.shape[-1:])
    segments, labels = (record[name][..., 0].astype(int) for name in ("segments", "labels"))
    image = recolour_crop(record["image"], tint_key, gain_key)
    patches *= is_kept / (1 - _DROPOUT_RATE)
    return SegmenterInput(image, segments, record["span"], patches), labels - 1
