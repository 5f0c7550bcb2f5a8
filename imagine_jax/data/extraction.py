"""Extraction of cached records from source files."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from imagine_jax.data.record_cache import Example, load_cached_records
from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile, map_collecting_errors
from imagine_jax.fingerprints import compute_fingerprint

_MIN_RECORDS_PER_SHARD = 128


class RecordLayout(NamedTuple):
    """The size in pixels and the channel count of square image records."""

    size: int
    channels: int

    def __repr__(self) -> str:
        # Stored fingerprints hash this exact text.
        return f"Layout(size={self.size!r}, channels={self.channels!r})"


def compute_median_size(files: Sequence[SourceFile]) -> int:
    """Return the median `min_size` of `files`."""
    return int(np.median([file.min_size for file in files]))


def infer_layout(files: Sequence[SourceFile], max_size: int) -> RecordLayout:
    """Return the median size of `files`, at most `max_size`, and their maximum channel count."""
    size = min(max_size, compute_median_size(files))
    return RecordLayout(size, max(file.channels for file in files))


def get_record_dtype(files: Sequence[SourceFile]) -> np.dtype:
    """Return the dtype that keeps the bit depth of all `files`: uint16 if any has 16 bits."""
    return np.result_type(*{file.dtype for file in files})


def build_records(
    files: Sequence[SourceFile],
    min_crops: int,
    cache_key: object,
    extract_examples: Callable[[SourceFile, int], list[Example]],
    keep_duplicates: bool = False,
) -> Records:
    """Extract records from `files`, or load them from the cache.

    Args:
        files: The column `photo` of the result indexes them.
        min_crops: The requested number of records, divided evenly among the files.
        cache_key: Identifies `extract_examples` and its options. Its `repr` is part of stored
            fingerprints.
        extract_examples: Returns the examples of one file, given the requested number.
        keep_duplicates: Keep identical records, as from an image saved in two formats.
    """
    crops_per_file = math.ceil(min_crops / len(files))

    def extract_file(index: int) -> list[Example]:
        examples: list[Example] = []
        for example in extract_examples(files[index], crops_per_file):
            digest = np.asarray(int(compute_fingerprint(*example.values())[:16], 16), np.uint64)
            examples.append({**example, "photo": np.asarray(index, np.int64), "digest": digest})
        return examples

    def generate_examples(indices: range) -> Iterator[Example]:
        for examples in map_collecting_errors(extract_file, indices, files[0].path):
            yield from examples

    records = load_cached_records(
        compute_fingerprint([file.digest for file in files], cache_key, crops_per_file),
        len(files),
        generate_examples,
        min_items_per_shard=math.ceil(_MIN_RECORDS_PER_SHARD / crops_per_file),
    )
    if keep_duplicates:
        return records
    _, first_indices = np.unique(records["digest"], return_index=True)
    return records.where(np.isin(records["id"], first_indices))
