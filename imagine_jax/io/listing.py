"""Directory listing, and matching of paired files by stem."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from imagine_jax.errors import InputError
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.io.paths import TFDS_PREFIX, get_canonical_path, is_local, walk_directory

# The hidden directory in which `apply` records its results.
MANIFEST_DIRECTORY = ".imagine"

_log = logging.getLogger(__name__)

_MAX_LISTED_NAMES = 10


class ListedFile(NamedTuple):
    """A file that `list_files` returns.

    Attributes:
        path: The file's path.
        stem: The path without its suffix, relative to the directory that was listed.
        is_in_directory: False if the file was named directly rather than through a directory.
        has_unique_name: False if another subdirectory has a file with the same name.
    """

    path: Path
    stem: str
    is_in_directory: bool = True
    has_unique_name: bool = True


def normalise_name(name: str) -> str:
    """Return `name` case-folded and in NFKC form, as file systems differ in both respects."""
    return unicodedata.normalize("NFKC", name).casefold()


def list_files(
    root: Path, suffixes: Collection[str], excluded_paths: Collection[Path] = ()
) -> list[ListedFile]:
    """Return `root` if it is a file, or else the files below it with `suffixes`, in a fixed order.

    Hidden entries, and the files and directories in `excluded_paths`, are skipped.
    """
    if str(root).startswith(TFDS_PREFIX):
        from imagine_jax.io.tfds_datasets import list_image_files

        return [ListedFile(cast(Path, file), file.stem) for file in list_image_files(str(root))]
    if not root.exists():
        raise InputError(f"{root} does not exist; check the path")
    if not root.is_dir():
        return [ListedFile(root, root.stem, is_in_directory=False)]

    paths: list[Path] = []
    unsupported: dict[str, list[Path]] = defaultdict(list)
    hidden_count, visited = 0, set(map(get_canonical_path, excluded_paths))
    for directory, subdirectories, names in walk_directory(root):
        visited.add(get_canonical_path(directory))  # Prevents symlink cycles.
        hidden_count += sum(
            name.startswith(".") and name != MANIFEST_DIRECTORY
            for name in [*subdirectories, *names]
        )
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not name.startswith(".") and get_canonical_path(directory / name) not in visited
        ]
        for path in (directory / name for name in sorted(names) if not name.startswith(".")):
            if get_canonical_path(path) not in visited:
                suffix = path.suffix.lower()
                (paths if suffix in suffixes else unsupported[suffix]).append(path)
    if skipped_count := hidden_count + sum(len(x) for x in unsupported.values()):
        _log.info("Skipped %d hidden or unsupported files in %s", skipped_count, root)
    for suffix, skipped in sorted(unsupported.items()):
        description = f"{suffix} files" if suffix else "files without a suffix"
        _log.warning("warning: %s are unsupported here: %s", description, _format_paths(skipped))
    if not paths:
        expected = "images" if ".png" in suffixes else f"{', '.join(sorted(suffixes))} files"
        raise InputError(
            f"{root} contains no {expected} ({skipped_count} hidden or unsupported files); name"
            " a directory that does"
        )
    stems = {path: path.relative_to(root).with_suffix("").as_posix() for path in paths}
    name_counts = Counter(stem.rpartition("/")[2] for stem in set(stems.values()))
    return [
        ListedFile(x, stem, has_unique_name=name_counts[x.stem] == 1) for x, stem in stems.items()
    ]


def _format_paths(paths: Sequence[Path]) -> str:
    """Return the first few of `paths` for a message, with the count of the rest."""
    listed, omitted = paths[:_MAX_LISTED_NAMES], paths[_MAX_LISTED_NAMES:]
    return ", ".join(map(str, listed)) + f" and {len(omitted)} more" * bool(omitted)


class PairedFiles(NamedTuple):
    """The files that are paired with inputs, such as their hole masks.

    Attributes:
        paths: All candidate files.
        find_match: Returns the paired file of a `ListedFile` or a clip, or raises `InputError`
            unless there is exactly one.
    """

    paths: list[Path]
    find_match: Callable[[Any], Path]


def _list_candidate_stems(file: ListedFile) -> list[str]:
    """Return the stems that the paired file of `file` may have, in order of preference."""
    path = os.path.abspath(file.path) if is_local(file.path) else str(file.path)
    parts = path.removesuffix(file.path.suffix).split("/")
    tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
    if not file.is_in_directory:
        return tails
    # A shorter tail could also match another input with the same name.
    return [file.stem, *(x for x in tails if file.has_unique_name or len(x) > len(file.stem))]


def find_paired_files(
    root: Path, suffixes: Collection[str], excluded_paths: Collection[Path], name: str = ""
) -> PairedFiles:
    """Index the files below `root` for matching with inputs. A file `root` matches all inputs.

    A paired file matches if its path relative to `root`, without the suffix, is the end of the
    input's path. Its stem may have an extra ending: `.<name>`, as outputs have, or a word such as
    `_mask` that all the files have. `suffixes` and `excluded_paths` are as in `list_files`.
    """
    files = list_files(root, suffixes, excluded_paths)
    endings = {"".join(re.findall(r"[._-][A-Za-z]+$", file.stem)) for file in files}
    # With a single file, the last word may be part of the name rather than an ending.
    is_shared = len(endings) == 1 and (len(files) > 1 or min(endings)[1:] in ("mask", name))
    shared_ending = endings.pop() if is_shared else ""
    paths_by_stem = defaultdict(list)
    for file in files:
        # macOS stores names in decomposed form (NFD), and other systems do not.
        stem = unicodedata.normalize("NFC", file.stem)
        for key in {stem, stem.removesuffix(f".{name}"), stem.removesuffix(shared_ending)}:
            paths_by_stem[key].append(file.path)

    def find_match(file: ListedFile) -> Path:
        stems = (unicodedata.normalize("NFC", x) for x in _list_candidate_stems(file))
        matches = next(filter(None, map(paths_by_stem.get, stems)), [])
        matches = matches if files[0].is_in_directory else [root]
        if not matches:
            raise InputError(f"{file.path}: {root} has no file named {file.stem}.*; add one")
        if (file_id := get_inode_id(file.path)) and file_id in map(get_inode_id, matches):
            raise InputError(
                f"{file.path} matches itself in {root}; name separate files or directories"
            )
        if len(matches) > 1:
            raise InputError(f"{file.path}: both {matches[0]} and {matches[1]} match; keep one")
        if shared_ending and normalise_name(matches[0].stem) != normalise_name(file.path.stem):
            report_interpretation(root, f"names are matched without their ending {shared_ending}")
        return matches[0]

    return PairedFiles([file.path for file in files], find_match)


def report_unused_files(paths: Sequence[Path], used_paths: Collection[Path], reason: str) -> None:
    """Log a warning with `reason` that names those of `paths` that are not in `used_paths`."""
    if unused_paths := [path for path in paths if path not in used_paths]:
        _log.warning("warning: not used, since %s: %s", reason, _format_paths(unused_paths))


def get_inode_id(path: Path) -> tuple[int, int] | str | None:
    """Return an ID that is equal for all links to the file `path`, or None if it is missing."""
    if not is_local(path):
        return str(path)
    if not path.exists():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
