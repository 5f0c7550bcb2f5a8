"""The memories, inputs and pairs of adversarial training, with group IDs shared among them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from imagine_jax.data.adversarial.readers import LayerReader, build_layer_records
from imagine_jax.data.previews import map_duplicate_files
from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile
from imagine_jax.data.splits import split_records
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.io.listing import normalise_name

# From the normalised name or the pixel ID of a memory file to its group ID.
GroupIndex = Mapping[str | int, int]


class MemorySplits(NamedTuple):
    """The memories of each layer, by split.

    Attributes:
        memory: The training records by layer.
        evaluation: The evaluation records by layer.
        held_out_ids: The group IDs excluded from training. With `validate`, not all are evaluated.
        group_index: The group ID of each memory file.
        files: The files of all layers, among which near-duplicates of inputs are searched.
    """

    memory: Mapping[str, Records]
    evaluation: Mapping[str, Records]
    held_out_ids: np.ndarray
    group_index: GroupIndex
    files: Sequence[SourceFile] = ()


def build_memories(
    files_by_layer: Mapping[str, Sequence[SourceFile]],
    readers: Mapping[str, LayerReader],
    min_crops: int,
    truth_readers: Mapping[str, Mapping[str, LayerReader]] | None = None,
) -> tuple[dict[str, Records], dict[str | int, int]]:
    """Return about `min_crops` records of each layer, read by `readers`, and their `GroupIndex`.

    The files of one object in `files_by_layer` share a group ID. They are linked by equal or
    near-duplicate pixels first, then by equal names. The only file in a subdirectory also has the
    name of that subdirectory. A layer in `truth_readers` consists of pairs, and has those readers
    for its paired files. A pair also joins the group of an earlier layer's copy of such a file.
    """
    group_index: dict[str | int, int] = {}
    memories = {}
    representatives = map_duplicate_files([x for files in files_by_layer.values() for x in files])
    for layer, files in files_by_layer.items():
        layer_readers = _name_columns(readers[layer], (truth_readers or {}).get(layer, {}))
        records = build_layer_records(files, layer_readers, min_crops)
        truth_ids = [records[f"source_{x}"].tolist() for x in layer_readers if x != "image"]
        stems = [
            normalise_name(file.stem).removesuffix(f".{normalise_name(layer)}") for file in files
        ]
        file_counts = Counter(stem.rpartition("/")[0] for stem in stems)
        group_ids = []
        rows = zip(records["photo"].tolist(), records["source"].tolist(), *truth_ids, strict=True)
        for index, pixel_id, *paired_ids in rows:
            representative = representatives.get(pixel_id, pixel_id)
            keys = [representative, pixel_id, stems[index]]
            if (parent := stems[index].rpartition("/")[0]) and file_counts[parent] == 1:
                keys.append(parent)
            links = [*keys, *(representatives.get(x, x) for x in paired_ids)]
            group_id = next((group_index[x] for x in links if x in group_index), representative)
            group_ids.append(group_id)
            for key in keys:
                group_index.setdefault(key, group_id)
        pixel_ids = {"file_source": records["source"]} if representatives else {}
        memories[layer] = records.with_columns(source=np.array(group_ids), **pixel_ids)
    return memories, group_index


def _name_columns(
    input_reader: LayerReader, truth_readers: Mapping[str, LayerReader]
) -> dict[str, LayerReader]:
    return {"image": input_reader, **{f"truth_{n}": x for n, x in truth_readers.items()}}


def split_memories(
    files_by_layer: Mapping[str, Sequence[SourceFile]],
    memories: Mapping[str, Records],
    group_index: GroupIndex,
    validate: bool,
    format_key: Callable[[str], str] = "memory.{}".format,
) -> MemorySplits:
    """Hold out about a tenth of each layer of `memories`, or with `validate` two tenths.

    A group that one layer holds out is excluded from the training records of all layers.
    `files_by_layer` and `group_index` are the argument and the result of `build_memories`.
    `format_key` returns the config key of a layer, for error messages.
    """
    evaluation, held_out_ids = {}, np.zeros(0, np.int64)
    for layer, records in memories.items():
        with add_error_context(f"--config.{format_key(layer)}"):
            train, evaluation[layer] = split_records(records, validate)
        held_out_ids = np.union1d(held_out_ids, np.setdiff1d(records["source"], train["source"]))
    memory = {layer: x.where(~np.isin(x["source"], held_out_ids)) for layer, x in memories.items()}
    for layer, records in memory.items():
        if (count := len(np.unique(records["source"]))) < 2:
            raise InputError(
                f"--config.{format_key(layer)}: training needs at least 2 images that no layer"
                f" holds out, found {count}; add more"
            )
    files = [file for files in files_by_layer.values() for file in files]
    return MemorySplits(memory, evaluation, held_out_ids, group_index, files)


def build_input_records(
    files: Sequence[SourceFile],
    readers: Mapping[str, LayerReader],
    min_crops: int,
    held_out_ids: np.ndarray,
    group_index: GroupIndex,
    memory_files: Sequence[SourceFile] = (),
) -> Records:
    """Return fully visible records of inputs or pairs, except those of a held-out memory.

    Args:
        files: Each joins the group of the memory with the same or near-duplicate pixels, or else
            of the memory with its name or the name of one of its parent directories.
        readers: Passed to `build_layer_records`.
        min_crops: The requested number of records.
        held_out_ids: The groups to exclude.
        group_index: The group IDs of the memories.
        memory_files: The files among which near-duplicates are searched.
    """
    duplicates = map_duplicate_files(memory_files, files)
    group_index = {**{x: group_index.get(y, y) for x, y in duplicates.items()}, **group_index}

    def look_up_name(file: SourceFile) -> int:
        path = PurePosixPath(normalise_name(file.stem))
        names = map(str, (path, *path.parents))
        return next((group_index[name] for name in names if name in group_index), -1)

    def look_up_pixels(pixel_ids: np.ndarray) -> np.ndarray:
        return np.array([group_index.get(x, x) for x in pixel_ids.tolist()])

    records = build_layer_records(files, readers, min_crops)
    by_name = np.array(list(map(look_up_name, files)))[records["photo"]]
    by_pixels = [look_up_pixels(x) for n, x in records.columns.items() if n.startswith("source")]
    is_copy = np.array([x in group_index for x in records["source"].tolist()])
    group_ids = np.where(is_copy | (by_name < 0), look_up_pixels(records["source"]), by_name)
    records = records.with_columns(source=group_ids)
    records = records.where(np.isin([by_name, *by_pixels], held_out_ids).sum(axis=0) == 0)
    if not records:
        raise InputError(
            f"every image in the directory of {files[0].path} is held out for evaluation; add more"
        )
    return records.apply_visibility(True)


def build_unpaired_records(
    files: Sequence[SourceFile], reader: LayerReader, min_crops: int, splits: MemorySplits
) -> Records | None:
    """Return `build_input_records` of `files`, read by `reader`, or None if there are none."""
    return build_pair_records(files, reader, {}, min_crops, splits)


def build_pair_records(
    files: Sequence[SourceFile],
    input_reader: LayerReader,
    truth_readers: Mapping[str, LayerReader],
    min_crops: int,
    splits: MemorySplits,
) -> Records | None:
    """Return `build_input_records` of the paired `files`, or None if there are none.

    `input_reader` reads the column `image`, and `truth_readers` the columns `truth_<layer>`.
    """
    if not files:
        return None
    readers = _name_columns(input_reader, truth_readers)
    return build_input_records(
        files, readers, min_crops, splits.held_out_ids, splits.group_index, splits.files
    )
