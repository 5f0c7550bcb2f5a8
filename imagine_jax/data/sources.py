"""Source files: their headers, content digests and paired files."""

import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np

from imagine_jax.data.duplicates import Preview
from imagine_jax.errors import InputError
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.image.conversion import split_alpha
from imagine_jax.io import images, listing
from imagine_jax.io.paths import Blob, compute_file_digest, is_local
from imagine_jax.runtime import distributed
from imagine_jax.runtime.progress import track_progress
from imagine_jax.runtime.threads import map_in_threads

_LOCAL_THREAD_COUNT = min(os.cpu_count() or 1, 16)
# Reading from a bucket is bound by latency, not by the CPU.
_REMOTE_THREAD_COUNT = 32
_FILE_ID_HEX_DIGITS = 15

# A primary file, and its paired files by role.
PairedEntry = tuple[listing.ListedFile, Mapping[str, Path]]
Item = TypeVar("Item")
Result = TypeVar("Result")


class SourceFile(NamedTuple):
    """A scanned file from which records are extracted.

    Attributes:
        entry: The path of the primary file, and its stem relative to the scanned directory.
        digest: A digest of every file that the records depend on.
        min_size: The smaller of the height and the width, in pixels.
        channels: The number of colour channels, 1 or 3.
        dtype: The name of the dtype of the decoded pixels.
        paired_paths: The paired files by role, such as `labels`, `guide` or `hole`.
        previews: Set by `previews.attach_previews`, for near-duplicate detection.
        group_id: Set by `splits.group_duplicates` to the file ID of the group's representative.
    """

    entry: listing.ListedFile
    digest: str
    min_size: int
    channels: int
    dtype: str = "uint8"
    paired_paths: Mapping[str, Path] = {}
    previews: Sequence[Preview] = ()
    group_id: int | None = None

    @property
    def path(self) -> Path:
        return self.entry.path

    @property
    def stem(self) -> str:
        return self.entry.stem


def compute_pixel_id(pixels: np.ndarray) -> int:
    """Return a 63-bit digest of the colour channels of `pixels`."""
    colours, _ = split_alpha(pixels)
    return int(compute_fingerprint(colours)[:16], 16) >> 1


def get_file_id(file: SourceFile) -> int:
    """Return a 63-bit digest of the primary file of `file`, which has a "prefixed" digest.

    Paired files do not affect it, so correcting a label file does not change the split.
    """
    return int(file.digest[:_FILE_ID_HEX_DIGITS], 16) << 3


def scan_files(
    entries: Sequence[PairedEntry],
    read_header: Callable[[Path], Sequence[Any]] = images.read_header,
    digest_scheme: Literal["prefixed", "plain"] = "prefixed",
) -> list[SourceFile]:
    """Read the header and the digest of each entry, and drop byte-identical copies.

    Args:
        entries: The primary files with their paired files; see `zip_paired_paths`.
        read_header: Returns the `min_size`, the `channels` and optionally the `dtype` of a file.
        digest_scheme: Stored fingerprints depend on both schemes. With "plain", the digest covers
            the primary and the paired files, and the result is sorted by it. With "prefixed", the
            file ID precedes that digest and alone identifies copies, and the order is kept.
    """
    paired_paths = dict(entries)
    is_prefixed = digest_scheme == "prefixed"

    def scan_entry(entry: listing.ListedFile) -> list[Any]:
        path = _cache_remote_image(entry.path)
        header = read_header(path)
        digests = list(map(compute_file_digest, (path, *paired_paths[entry].values())))
        prefix = digests[0].hex()[:_FILE_ID_HEX_DIGITS] if is_prefixed else ""
        return [prefix + compute_fingerprint(*digests), *header]

    rows = map_across_hosts(scan_entry, list(paired_paths), "Reading headers")
    files = [
        SourceFile(entry, *row)._replace(paired_paths=paths)
        for (entry, paths), row in zip(paired_paths.items(), rows, strict=True)
    ]
    if is_prefixed:
        return list({get_file_id(file): file for file in files}.values())
    return sorted({file.digest: file for file in files}.values(), key=lambda file: file.digest)


def scan_image_directory(
    directory: Path,
    holes: Path | None = None,
    excluded_paths: Sequence[Path] = (),
    originals: Sequence[SourceFile] = (),
) -> list[SourceFile]:
    """Scan the images in a directory tree, with "plain" digests.

    Args:
        directory: The root of the tree, or a single image.
        holes: One hole mask, or a directory of them. Each image gets the paired file `hole`.
        excluded_paths: Files and subdirectories to skip.
        originals: Intact images. With `holes`, one that has the name of a damaged image becomes
            its paired file `original`.
    """
    hole_files = distributed.run_with_shared_errors(
        lambda: listing.find_paired_files(holes, images.SUFFIXES, [directory]) if holes else None
    )
    entries = list_entries(directory, [*excluded_paths, holes] if holes else excluded_paths)
    if not hole_files:
        return scan_files(zip_paired_paths(entries), digest_scheme="plain")

    by_name = {file.path.stem: file.path for file in originals}
    # Without `group_duplicates` there are no previews, and stored fingerprints depend on `by_name`.
    by_stem = {file.stem: file.path for file in originals if file.previews}

    def pair_entry(entry: listing.ListedFile) -> PairedEntry:
        paths = {"hole": hole_files.find_match(entry)}
        if original := by_stem.get(entry.stem) or by_name.get(entry.path.stem):
            paths["original"] = original
        return entry, paths

    pairs = distributed.run_with_shared_errors(
        lambda: list(map_collecting_errors(pair_entry, entries, directory))
    )
    return scan_files(pairs, digest_scheme="plain")


def attach_paired_images(
    files: Sequence[SourceFile], paired_directories: Mapping[str, Path], directory: Path
) -> list[SourceFile]:
    """Pair `files`, scanned in `directory`, with their matches in each of `paired_directories`.

    The `digest` and the `dtype` of each result cover its paired images too.
    """
    excluded_paths = [directory, *paired_directories.values()]
    matchers = {
        role: distributed.run_with_shared_errors(
            partial(listing.find_paired_files, root, images.SUFFIXES, excluded_paths)
        )
        for role, root in paired_directories.items()
    }

    def match_entry(entry: listing.ListedFile) -> dict[str, Path]:
        return {role: matcher.find_match(entry) for role, matcher in matchers.items()}

    def scan_matches(entry: listing.ListedFile) -> list[Any]:
        paths = list(map(_cache_remote_image, match_entry(entry).values()))
        return [[images.read_header(x)[2] for x in paths], list(map(compute_file_digest, paths))]

    rows = map_across_hosts(scan_matches, [file.entry for file in files], "Pairing")
    return [
        file._replace(
            digest=compute_fingerprint(file.digest, *digests),
            dtype=np.result_type(file.dtype, *dtypes).name,
            paired_paths=match_entry(file.entry),
        )
        for file, (dtypes, digests) in zip(files, rows, strict=True)
    ]


def list_entries(
    directory: Path,
    excluded_paths: Collection[Path] = (),
    suffixes: Collection[str] = images.SUFFIXES,
) -> list[listing.ListedFile]:
    """List the files with `suffixes` in `directory`, outside `excluded_paths`, on every host."""
    return distributed.run_with_shared_errors(
        lambda: listing.list_files(directory, suffixes, excluded_paths)
    )


def match_paired_paths(
    entries: Sequence[listing.ListedFile],
    directory: Path,
    role: str,
    excluded_paths: Sequence[Path],
    suffixes: Collection[str] = images.SUFFIXES,
) -> list[Path]:
    """Return, for each of `entries`, the file in `directory` that has its stem.

    That stem may end in `.<role>`. Only files with `suffixes` outside `excluded_paths` count.
    """

    def match_entries() -> list[Path]:
        matcher = listing.find_paired_files(directory, suffixes, excluded_paths, role)
        return list(map(matcher.find_match, entries))

    return distributed.run_with_shared_errors(match_entries)


def zip_paired_paths(
    entries: Sequence[listing.ListedFile], **paths_by_role: Sequence[Path]
) -> list[PairedEntry]:
    """Pair each of `entries` with the path at its index in each of `paths_by_role`, if any."""
    return [
        (entry, {role: paths[index] for role, paths in paths_by_role.items()})
        for index, entry in enumerate(entries)
    ]


def map_across_hosts(
    function: Callable[[listing.ListedFile], Result],
    entries: Sequence[listing.ListedFile],
    label: str,
) -> list[Result]:
    """Map `function` over `entries`, one shard per host, with a progress bar titled `label`."""
    if distributed.get_process_count() > 1:
        digest = compute_fingerprint([entry.stem for entry in entries])
        if len(set(distributed.run_on_all_processes(lambda: digest))) > 1:
            raise InputError(
                f"the hosts list different files in the directory of {entries[0].path}; give every"
                " host the same files"
            )
    shard = entries[distributed.get_process_shard(len(entries))]
    results = map_collecting_errors(function, shard, entries[0].path)
    tracked = track_progress(results, label, "file", len(shard))
    shards = distributed.run_on_all_processes(lambda: list(tracked))
    return list(itertools.chain.from_iterable(shards))


def map_collecting_errors(
    function: Callable[[Item], Result], items: Sequence[Item], location: Path
) -> Iterator[Result]:
    """Map `function` over `items` in order, with more threads if `location` is remote.

    An `InputError` does not stop the map. One error at the end lists all their messages.
    """
    thread_count = _REMOTE_THREAD_COUNT if "://" in str(location) else _LOCAL_THREAD_COUNT

    def capture_error(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return error

    messages = []
    for result in map_in_threads(capture_error, items, thread_count, 8 * thread_count):
        if isinstance(result, InputError):
            messages.append(str(result))
        else:
            yield result
    if messages:
        raise InputError("\n".join(dict.fromkeys(messages)))


def _cache_remote_image(path: Path) -> Path:
    """Return `path`, or for a remote image a `Blob` that downloads it at most once."""
    # Other files, such as videos, may be too large for memory. TFDS images have no suffix.
    if is_local(path) or (path.suffix and path.suffix.lower() not in images.SUFFIXES):
        return path
    return cast(Path, Blob(str(path), cache(path.read_bytes)))
