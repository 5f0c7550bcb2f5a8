"""Records on disk: a TFDS data set of array_record shards, cached by content.

TFDS's own builder sorts all examples in memory, starts afresh if it is killed, and works on one
host. So each shard is written here, atomically, with an index file that holds its scalar columns.
"""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core.utils.shard_utils import FileInstruction
from tensorflow_datasets.proto import tf_example_pb2

from imagine_jax.data.records import Records
from imagine_jax.errors import InputError
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.io.atomic import replace_atomically, translate_write_errors, write_atomically
from imagine_jax.io.paths import (
    compute_file_digest,
    get_file_size,
    increase_open_file_limit,
    is_local,
)
from imagine_jax.lazy_arrays import LazyArray
from imagine_jax.runtime import distributed
from imagine_jax.runtime.progress import track_progress
from imagine_jax.storage.archive import FileFormat, read_archive, write_archive
from imagine_jax.storage.cache import open_entry

Example = Mapping[str, np.ndarray]
# Yields the examples of a range of items, then raises an `InputError` if any item was invalid.
ExampleGenerator = Callable[[range], Iterable[Example]]

# Part of every cached path: increment it when the same fingerprint would give other records.
_VERSION = "3.0.0"
_INDEX_FORMAT = FileFormat("index of records", 1)
# A reader keeps every shard open.
_MAX_SHARD_COUNT = 128


class _Shard(NamedTuple):
    path: Path
    items: range

    @property
    def index_path(self) -> Path:
        return self.path.with_name(f"index-{self.items.start}.npz")

    def read_index(self) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """Return the header and the scalar columns, or None if a file is missing or truncated."""
        try:
            header, scalars = read_archive(self.index_path, _INDEX_FORMAT)
            is_complete = not is_local(self.path) or self.path.stat().st_size == header["bytes"]
        except (FileNotFoundError, InputError):
            return None
        return (header, scalars) if is_complete else None

    def is_intact(self) -> bool:
        """Return whether the shard matches its index: by checksum, or in a bucket by size."""
        if not (index := self.read_index()):
            return False
        with suppress(FileNotFoundError):
            if is_local(self.path):
                return bool(compute_file_digest(self.path).hex() == index[0]["sha256"])
            return bool(get_file_size(self.path) == index[0]["bytes"])
        return False


def load_cached_records(
    data_fingerprint: str,
    item_count: int,
    generate_examples: ExampleGenerator,
    min_items_per_shard: int,
) -> Records:
    """Write any shards that the cache lacks, and return records whose images stay on disk.

    Args:
        data_fingerprint: Covers everything that the records depend on.
        item_count: The number of items, such as files, that the records are extracted from.
        generate_examples: Runs only for items that are not cached.
        min_items_per_shard: Avoids many small files.
    """
    directory = open_entry("data", data_fingerprint) / _VERSION
    items_per_shard = max(min_items_per_shard, math.ceil(item_count / _MAX_SHARD_COUNT))
    starts = range(0, item_count, items_per_shard)
    shards = [
        _Shard(
            directory / f"records-train.array_record-{shard_index:05}-of-{len(starts):05}",
            range(start, min(start + items_per_shard, item_count)),
        )
        for shard_index, start in enumerate(starts)
    ]
    # Each host writes its assigned shards first, and then any others that its cache still lacks.
    # It checksums only the assigned ones, so that a shared cache is read once.
    assigned = distributed.get_process_shard(len(shards))
    others = shards[assigned.stop :] + shards[: assigned.start]
    for subset, is_cached in ((shards[assigned], _Shard.is_intact), (others, _Shard.read_index)):
        errors = distributed.run_on_all_processes(
            partial(_write_missing_shards, subset, is_cached, generate_examples)
        )
        if lines := dict.fromkeys(itertools.chain.from_iterable(errors)):
            raise InputError(b"\n".join(lines).decode(errors="surrogateescape"))
    return Records(data_fingerprint, _open_columns(directory, shards))


def build_records_from_arrays(**columns: np.ndarray) -> Records:
    """Return cached records with the in-memory arrays `columns`."""

    def generate_examples(rows: range) -> Iterable[Example]:
        return ({name: column[row] for name, column in columns.items()} for row in rows)

    data_fingerprint = compute_fingerprint(*itertools.chain.from_iterable(columns.items()))
    row_count = len(next(iter(columns.values())))
    return load_cached_records(
        data_fingerprint, row_count, generate_examples, min_items_per_shard=4096
    )


def _write_missing_shards(
    shards: Sequence[_Shard],
    is_cached: Callable[[_Shard], object],
    generate_examples: ExampleGenerator,
) -> list[bytes]:
    """Write the `shards` that are not cached, and return an error message for each invalid item."""
    errors = []
    for shard in track_progress(shards, "Decoding", "shard"):
        try:
            if not is_cached(shard):
                _write_shard(shard, generate_examples(shard.items))
        except InputError as error:
            errors += str(error).encode(errors="surrogateescape").splitlines()
    return errors


def _create_features(schema: Mapping[str, Any]) -> Any:
    return tfds.features.FeaturesDict(
        {
            name: tfds.features.Tensor(shape=tuple(shape), dtype=np.dtype(dtype), encoding="bytes")
            for name, (shape, dtype) in schema.items()
        }
    )


def _write_shard(shard: _Shard, examples: Iterable[Example]) -> None:
    examples = iter(examples)
    first = next(examples)
    schema = {name: (value.shape, value.dtype.name) for name, value in first.items()}
    features = _create_features(schema)
    scalars: dict[str, list[np.ndarray]] = {n: [] for n, value in first.items() if not value.ndim}
    count = 0
    with replace_atomically(shard.path) as partial_file:
        # Photographs hardly compress, and decompression would take longer than reading.
        writer = ArrayRecordWriter(str(partial_file), "group_size:1,uncompressed")
        for example in itertools.chain([first], examples):
            with translate_write_errors(shard.path):
                writer.write(features.serialize_example(example))
            count += 1
            for name, values in scalars.items():
                values.append(example[name])
        with translate_write_errors(shard.path):
            writer.close()
        header = {"layout": schema, "count": count, "bytes": partial_file.stat().st_size}
        header["sha256"] = compute_file_digest(partial_file).hex()
    write_archive(
        shard.index_path, _INDEX_FORMAT, header, {n: np.array(x) for n, x in scalars.items()}
    )


def _open_columns(directory: Path, shards: Sequence[_Shard]) -> dict[str, Any]:
    indices = [index for shard in shards if (index := shard.read_index())]
    if len(indices) < len(shards):
        raise InputError(
            f"{directory} was deleted from the cache while in use; run the command again"
        )
    schema, counts = indices[0][0]["layout"], [header["count"] for header, _ in indices]
    # A bucket allows one write per second to an object. Only other tools read this metadata, so a
    # host with a separate cache needs none.
    distributed.run_on_primary_process(partial(_write_tfds_metadata, directory, schema, counts))
    increase_open_file_limit(len(shards))
    # Parsing here is 15 times as fast as TFDS's decoding.
    data_source = ArrayRecordDataSource(
        [FileInstruction(str(s.path), 0, n, n) for s, n in zip(shards, counts, strict=True)]
    )

    def read_rows(name: str, template: np.ndarray, rows: np.ndarray) -> np.ndarray:
        try:
            # A batched read starts threads, which is faster only with the latency of a bucket.
            keys = rows.tolist()
            records = (
                map(data_source.__getitem__, keys)
                if is_local(directory)
                else data_source.__getitems__(keys)
            )
            features = (
                tf_example_pb2.Example.FromString(record).features.feature for record in records
            )
            content = bytearray().join(feature[name].bytes_list.value[0] for feature in features)
        except RuntimeError as error:
            raise InputError(
                f"{directory} cannot be read ({error}); run the command again, or remove it"
            ) from error
        return np.frombuffer(content, template.dtype).reshape(len(rows), *template.shape[1:])

    columns: dict[str, Any] = {"id": np.arange(sum(counts))}
    for name, (shape, dtype) in schema.items():
        if shape:
            template = np.empty((0, *shape), dtype)
            columns[name] = LazyArray(sum(counts), partial(read_rows, name, template), template)
        else:
            columns[name] = np.concatenate([scalars[name] for _, scalars in indices])
    return columns


def _write_tfds_metadata(directory: Path, schema: Mapping[str, Any], counts: list[int]) -> None:
    """Write the metadata that makes the shards a TFDS data set, if it is missing or corrupt."""
    identity = tfds.core.DatasetIdentity("records", tfds.core.Version(_VERSION), str(directory), "")
    info = tfds.core.DatasetInfo(builder=identity, features=_create_features(schema))
    info.set_file_format("array_record")
    info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("train", counts, num_bytes=0)]))
    with tempfile.TemporaryDirectory() as temporary_directory:
        info.write_to_directory(temporary_directory)
        for path in Path(temporary_directory).iterdir():
            target, content = directory / path.name, path.read_bytes()
            if not target.exists() or target.read_bytes() != content:
                write_atomically(target, content)
