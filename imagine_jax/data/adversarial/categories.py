"""Category indices of cut-outs and inputs, from subdirectories or from a detector."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from imagine_jax.data.adversarial.detections import read_detections
from imagine_jax.data.adversarial.neighbours import ANY_CATEGORY
from imagine_jax.data.sources import SourceFile
from imagine_jax.errors import InputError
from imagine_jax.io.images import SUFFIXES
from imagine_jax.io.listing import normalise_name
from imagine_jax.io.paths import parse_path

_log = logging.getLogger(__name__)


def _get_subdirectory(file: SourceFile) -> str:
    name, separator, _ = normalise_name(file.stem).partition("/")
    return name if separator else ""


def index_categories(cutouts: Sequence[SourceFile]) -> dict[str, int]:
    """Return the category index of each top-level subdirectory of `cutouts`."""
    return {name: i for i, name in enumerate(sorted(set(map(_get_subdirectory, cutouts)) - {""}))}


def categorise_by_directory(
    files: Sequence[SourceFile], category_indices: Mapping[str, int]
) -> np.ndarray:
    """Return the index in `category_indices` of each file's subdirectory, or `ANY_CATEGORY`."""
    return np.array([category_indices.get(_get_subdirectory(file), ANY_CATEGORY) for file in files])


def categorise_inputs(
    files: Sequence[SourceFile], category_indices: Mapping[str, int], detections: str
) -> np.ndarray:
    """Categorise `files` by the CSV file `detections`, or by directory if that path is empty."""
    if detections:
        return categorise_by_detections(files, category_indices, parse_path(detections))
    return categorise_by_directory(files, category_indices)


def categorise_by_detections(
    files: Sequence[SourceFile], category_indices: Mapping[str, int], path: Path
) -> np.ndarray:
    """Return the category of the highest-scoring detection in the CSV `path` for each of `files`.

    Only `category_indices` count. A file without a detection is categorised by its subdirectory.
    """
    detections = read_detections(path)
    usable_rows = [row for row in detections if normalise_name(row.category) in category_indices]
    if not usable_rows:
        names = ", ".join(category_indices) or "none"
        raise InputError(
            f"{path} names none of the cut-outs' subdirectories ({names}); name each subdirectory"
            " after a category of the detector"
        )
    if unknown := {row.category for row in detections} - {row.category for row in usable_rows}:
        _log.info("%s: ignoring %s, for which there are no cut-outs", path, sorted(unknown)[:10])
    index_by_stem = {normalise_name(file.stem): index for index, file in enumerate(files)}
    indices_by_name = defaultdict(list)
    for stem, index in index_by_stem.items():
        indices_by_name[stem.rpartition("/")[2]].append(index)

    categories = categorise_by_directory(files, category_indices)
    best_scores: dict[int, float] = {}
    for row in usable_rows:
        row_path = PurePosixPath(normalise_name(row.file))
        parts = (row_path.with_suffix("") if row_path.suffix in SUFFIXES else row_path).parts
        # The detector may have run in another directory, so the longest matching suffix counts.
        suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        matches = [index_by_stem[suffix] for suffix in suffixes if suffix in index_by_stem][:1]
        if not matches and len(parts) == 1:
            matches = indices_by_name[parts[0]]
        if len(matches) > 1:
            first, second = (files[index].path for index in matches[:2])
            raise InputError(
                f"{path}: {row.file} could be {first} or {second}; add its subdirectory"
            )
        for index in matches:
            if row.score > best_scores.get(index, -np.inf):
                best_scores[index] = row.score
                categories[index] = category_indices[normalise_name(row.category)]
    if not best_scores:
        raise InputError(f"{path} names no input, such as {files[0].path.name}; check `file`")
    if len(best_scores) < len(files):
        _log.info(
            "%s gives a known category for %d of %d inputs", path, len(best_scores), len(files)
        )
    return categories
