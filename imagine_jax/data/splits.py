"""Rules that divide files or records into training, evaluation and calibration splits."""

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from ml_collections import ConfigDict

from imagine_jax.data.duplicates import find_representatives
from imagine_jax.data.previews import PreviewReader, attach_previews, read_preview
from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile, get_file_id
from imagine_jax.errors import InputError

_HELD_OUT_FRACTION = 0.1


class FileSplits(NamedTuple):
    """Source files by split. No network trains on `calibration`, so a CRF can be fitted to it."""

    train: Sequence[SourceFile]
    evaluation: Sequence[SourceFile]
    calibration: Sequence[SourceFile] = ()


def get_group_id(file: SourceFile) -> int:
    """Return the ID that decides the split of `file`: its group's, or else its file ID."""
    return get_file_id(file) if file.group_id is None else file.group_id


def group_duplicates(
    files: Sequence[SourceFile], config: ConfigDict, read_previews: PreviewReader = read_preview
) -> list[SourceFile]:
    """Return `files` with a common `group_id` for near-duplicates, compared by `read_previews`.

    Nothing is grouped for a `config.benchmark`, or if `config.group_duplicates` is false.
    """
    if config.benchmark or not config.group_duplicates:
        return list(files)
    previews = [
        file.previews[0]._replace(source_id=get_file_id(file))
        for file in attach_previews(files, read_previews)
    ]
    return [
        file._replace(group_id=previews[index].source_id)
        for file, index in zip(files, find_representatives(previews), strict=True)
    ]


def exclude_duplicates(
    files: Sequence[SourceFile], excluded_files: Sequence[SourceFile]
) -> list[SourceFile]:
    """Return the `files` that share a group with none of `excluded_files`."""
    excluded_ids = set(map(get_group_id, excluded_files))
    return [file for file in files if get_group_id(file) not in excluded_ids]


def split_records(records: Records, validate: bool) -> tuple[Records, Records]:
    """Return the training and the evaluation `records`; see `_split_groups` for `validate`."""
    is_train, is_evaluation = _split_groups(records["source"], validate, "images")
    return records.where(is_train), records.where(is_evaluation)


def split_files(files: Sequence[SourceFile], validate: bool, noun: str = "images") -> FileSplits:
    """Hold out about a tenth of the groups of `files`, or with `validate` the next tenth.

    `noun` names the files in the error that is raised if there are too few.
    """
    files = sorted(files, key=get_file_id)
    masks = _split_groups(np.array(list(map(get_group_id, files))), validate, noun)
    return FileSplits(*(list(itertools.compress(files, mask)) for mask in masks))


def _split_groups(
    group_ids: Int[np.ndarray, " n"], validate: bool, noun: str
) -> tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Return the masks of the training and the evaluation split.

    The IDs in the lowest tenth of their range are evaluated. They are content digests, so adding
    files moves none from training to evaluation. With `validate`, that tenth is in neither split
    and the next one is evaluated.
    """
    unique_ids = np.unique(group_ids)
    min_count = 4 if validate else 3
    if len(unique_ids) < min_count:
        raise InputError(
            f"training needs at least {min_count} different {noun}, found {len(unique_ids)}; add"
            " more (near-duplicates count as one unless --config.group_duplicates=False)"
        )
    start = stop = 0
    for decile in range(1, 2 + validate):
        count_below = int(np.sum(unique_ids < decile * _HELD_OUT_FRACTION * 2.0**63))
        max_stop = len(unique_ids) // 2 - validate + decile - 1
        start, stop = stop, max(stop + 1, min(count_below, max_stop))
    return group_ids >= unique_ids[stop], np.isin(group_ids, unique_ids[start:stop])


def reserve_calibration_files(splits: FileSplits, fraction: float) -> FileSplits:
    """Move about `fraction` of `splits.train` to `calibration`, without dividing a group."""
    files = sorted(splits.train, key=get_group_id)
    count = max(len(files) - math.ceil(fraction * len(files)), 1)
    count = bisect.bisect_right(files, get_group_id(files[count - 1]), key=get_group_id)
    return FileSplits(files[:count], splits.evaluation, files[count:])


def split_by_prefix(
    files: Sequence[SourceFile],
    test_prefixes: tuple[str, ...],
    validation_prefixes: tuple[str, ...],
    validate: bool,
) -> FileSplits:
    """Evaluate the `files` whose stems have `test_prefixes`, or if `validate` the other prefixes.

    Files with none of `test_prefixes` and `validation_prefixes` are the training split.
    """
    train = [x for x in files if not x.stem.startswith(test_prefixes + validation_prefixes)]
    prefixes = validation_prefixes if validate else test_prefixes
    return FileSplits(train, [x for x in files if x.stem.startswith(prefixes)])


def split_sequences(
    files: Sequence[SourceFile], fractions: Sequence[float]
) -> list[list[SourceFile]]:
    """Divide `files`, named `<sequence>_<number>`, into splits of `fractions` and a remainder.

    Each split takes a contiguous range of each sequence, since adjacent files may show one scene.
    """

    def parse_stem(file: SourceFile) -> tuple[str, int]:
        sequence, suffix = file.stem.split("_", 1)
        return sequence, int(re.findall(r"\d+", suffix)[0])

    splits: list[list[SourceFile]] = [[] for _ in range(len(fractions) + 1)]
    for _, sequence in itertools.groupby(sorted(files, key=parse_stem), lambda x: parse_stem(x)[0]):
        members = list(sequence)
        boundaries = [0, *np.round(len(members) * np.cumsum(fractions)).astype(int), len(members)]
        for split, (start, stop) in zip(splits, itertools.pairwise(boundaries), strict=True):
            split += members[start:stop]
    return splits
