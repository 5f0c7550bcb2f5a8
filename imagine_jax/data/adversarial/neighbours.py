"""The neighbour table, which maps the ID of each input to the IDs of its nearest memories."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from einops import reduce
from jaxtyping import Float, Int

from imagine_jax.data.records import Records
from imagine_jax.errors import InputError
from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.lazy_arrays import MaybeLazyArray, map_rows, select_rows
from imagine_jax.retrieval import Distance, luminance_distance, nearest
from imagine_jax.runtime import distributed
from imagine_jax.storage.archive import FileFormat, read_archive, write_archive

TABLE_FORMAT = FileFormat("neighbour table", 1)
ANY_CATEGORY = -1

_log = logging.getLogger(__name__)


class NeighbourTable(NamedTuple):
    """The neighbours of each input, nearest first. The field names are stored.

    `distances` are sums of squares over the visible pixels, for values in 0..1.
    """

    input_ids: Int[np.ndarray, " n"]
    memory_ids: Int[np.ndarray, "n k"]
    distances: Float[np.ndarray, "n k"]

    def get_memory_indices(self, memory: Records) -> Int[np.ndarray, "n k"]:
        """Return the index of each neighbour among the records of `memory`."""
        return np.searchsorted(memory["id"], self.memory_ids).astype(np.int32)


def build_neighbour_table(
    inputs: Records,
    memory: Records,
    distance: Distance | None,
    k: int,
    exclude_same_group: bool = True,
) -> NeighbourTable:
    """Find the nearest memories of each input.

    Args:
        inputs: The queries. If they and `memory` have the column `category`, an input with a
            category is matched within it.
        memory: The records to search.
        distance: None selects random memories.
        k: The number of neighbours. If there are fewer candidates, they are repeated.
        exclude_same_group: Never match an input to its own group. If its category has no other
            group, all categories are searched.
    """
    dtype = np.result_type(inputs["image"].dtype, memory["image"].dtype)
    queries, keys, visible = _extract_features(inputs, memory, distance, dtype)
    excluded_ids = inputs["source"] if exclude_same_group else np.full(len(inputs), -1)
    categories = np.full(len(inputs), ANY_CATEGORY)
    if "category" in inputs.columns and "category" in memory.columns:
        for category in np.unique(memory["category"]):
            group_ids = np.unique(memory["source"][memory["category"] == category])
            has_other_group = (excluded_ids != group_ids[0]) | (len(group_ids) > 1)
            categories[(inputs["category"] == category) & has_other_group] = category

    k = min(k, len(memory))
    ids, distances = np.empty((len(inputs), k), np.int64), np.empty((len(inputs), k), np.float32)
    for category in np.unique(categories):
        query_rows = slice(None) if (categories == category).all() else categories == category
        key_rows = slice(None) if category == ANY_CATEGORY else memory["category"] == category
        group_ids, group_sizes = np.unique(memory["source"][key_rows], return_counts=True)
        max_excluded = group_sizes[np.isin(group_ids, excluded_ids[query_rows])].max(initial=0)
        indices, nearest_distances = nearest(
            select_rows(queries, query_rows),
            select_rows(keys, key_rows),
            min(k, int(group_sizes.sum() - max_excluded)),
            None if visible is None else select_rows(visible, query_rows),
            query_sources=excluded_ids[query_rows],
            memory_sources=memory["source"][key_rows],
        )
        ranks = np.sort(np.arange(k) % indices.shape[1])
        ids[query_rows] = memory["id"][key_rows][indices[:, ranks]]
        distances[query_rows] = nearest_distances[:, ranks]
    return NeighbourTable(inputs["id"], ids, distances / float(np.iinfo(dtype).max) ** 2)


def _extract_features(
    inputs: Records, memory: Records, distance: Distance | None, dtype: np.dtype
) -> tuple[MaybeLazyArray, MaybeLazyArray, MaybeLazyArray | None]:
    """Return the features of `inputs` and `memory` in one shape, and the mask of the former."""
    if distance is None:
        # The neighbours of uniformly random points on a sphere are a uniform sample.
        points = np.random.default_rng(0).normal(size=(len(inputs) + len(memory), 16))
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        return points[: len(inputs)], points[len(inputs) :], None

    def compute_features(pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype != dtype:  # These records have 8 bits, and the others 16.
            pixels = quantise_image(dequantise_image(pixels), dtype)
        return distance.features(pixels)

    queries, keys = (map_rows(compute_features, records["image"]) for records in (inputs, memory))
    if queries.ndim != 4:
        return queries, keys, None
    if queries.shape[-1] != keys.shape[-1]:
        queries, keys = (map_rows(luminance_distance.features, x) for x in (queries, keys))
    if (factor := keys.shape[1] // queries.shape[1]) > 1:
        keys = map_rows(partial(_average_blocks, factor=factor), keys)
    return queries, keys, inputs["visible"]


def _average_blocks(images: np.ndarray, factor: int) -> np.ndarray:
    pattern = "n (h i) (w j) c -> n h w c"
    return reduce(images, pattern, lambda x, axes: x.mean(axes, np.float32), i=factor, j=factor)


def load_or_build_table(
    path: Path, data_fingerprint: str, build_table: Callable[[], NeighbourTable]
) -> NeighbourTable:
    """Return the table at `path` if it has `data_fingerprint`, or else save `build_table()`."""
    if arrays := distributed.run_on_primary_process(partial(_read_table, path, data_fingerprint)):
        return NeighbourTable(**arrays)
    table = build_table()
    header = {"fingerprint": data_fingerprint}
    distributed.run_on_primary_process(
        partial(write_archive, path, TABLE_FORMAT, header, table._asdict())
    )
    return table


def _read_table(path: Path, data_fingerprint: str) -> dict[str, np.ndarray] | None:
    if not path.exists():
        return None
    with suppress(InputError):
        header, arrays = read_archive(path, TABLE_FORMAT)
        if header.get("fingerprint") == data_fingerprint:
            return arrays
    _log.info("%s no longer matches its data, and is rebuilt", path)
    return None
