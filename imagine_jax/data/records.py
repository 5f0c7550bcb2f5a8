"""A columnar table of fixed-size records."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.image.batching import build_subsample_mask
from imagine_jax.lazy_arrays import LazyArray, MaybeLazyArray, map_rows, select_rows
from imagine_jax.runtime import distributed


@dataclass(frozen=True)
class Records:
    """Columns of equal length, with a fingerprint of their content.

    Scalar columns are NumPy arrays, and the others may be lazy arrays that stay on disk. Column
    names are cached and fingerprinted, so they cannot change:

    - `id`: the index at extraction, in ascending order.
    - `image`: unsigned integer pixels.
    - `source`: the group ID, which the records of an image and its near-duplicates share.
    - `file_source`: the pixel ID of the record's file, if any near-duplicates were grouped.
    - `photo`: the index of the record's `SourceFile`, if it has one.
    - `visible`: for inputs, true at the observed pixels.
    - `truth_<layer>` and `source_<layer>`: for pairs, a true layer and its group ID.
    """

    fingerprint: str
    columns: Mapping[str, Any]

    def __len__(self) -> int:
        return len(self["id"])

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def where(self, mask: Bool[np.ndarray, " n"]) -> "Records":
        """Return the records where `mask` is true, with their `id` unchanged."""
        columns = {name: select_rows(column, mask) for name, column in self.columns.items()}
        return Records(compute_fingerprint(self.fingerprint, mask), columns)

    def filter_images(self, predicate: Callable[[np.ndarray], np.ndarray]) -> "Records":
        """Return the records whose image passes the batched `predicate`, one shard per host."""
        mask, shard = map_rows(predicate, self["image"]), distributed.get_process_shard(len(self))
        return self.where(np.concatenate(distributed.run_on_all_processes(lambda: mask[shard])))

    def subsample(self, max_pixels: int) -> "Records":
        """Return evenly spaced records with at most `max_pixels` in total, but at least one."""
        count = self.count_within(max_pixels)
        return self if count == len(self) else self.where(build_subsample_mask(len(self), count))

    def count_within(self, max_pixels: int) -> int:
        """Return the number of records that `subsample(max_pixels)` keeps."""
        _, height, width, _ = self["image"].shape
        return min(len(self), max(max_pixels // int(height * width), 1))

    def with_columns(self, **columns: MaybeLazyArray) -> "Records":
        """Return these records with `columns` added or replaced.

        The fingerprint does not read a lazy column, so that must be a function of these records.
        """
        digest = compute_fingerprint(
            self.fingerprint, *itertools.chain.from_iterable(columns.items())
        )
        return Records(digest, {**self.columns, **columns})

    def apply_visibility(self, visible: MaybeLazyArray | bool) -> "Records":
        """Return inputs with the column `visible`, and with `image` zero where it is false."""
        digest, image = compute_fingerprint(self.fingerprint, visible), self["image"]
        column = self._broadcast_mask(visible)
        if visible is not True:
            image = map_rows(np.multiply, image, column)
        return Records(digest, {**self.columns, "image": image, "visible": column})

    def _broadcast_mask(self, visible: MaybeLazyArray | bool) -> LazyArray:
        if isinstance(visible, LazyArray):
            return visible
        masks = np.broadcast_to(visible, (*self["image"].shape[:-1], 1))
        return LazyArray(len(self), masks.__getitem__, masks)
