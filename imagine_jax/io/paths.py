"""Operations on local paths, bucket paths and in-memory files."""

import errno
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

from imagine_jax.errors import InputError

TFDS_PREFIX = "tfds:"
# The only scheme of epath that Orbax and array_record also support.
_BUCKET_PREFIX = "gs://"


@dataclass(frozen=True)
class Blob:
    """A file without a path, such as a TFDS example, with the read-only interface of `Path`."""

    address: str
    read_bytes: Callable[[], bytes] = field(compare=False)

    def __str__(self) -> str:
        return self.address

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix

    stem = name

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.read_bytes())


def parse_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as a local `Path`, or as an `epath.Path` if it is in a bucket.

    `epath.Path` has every `Path` method that this package uses. Local paths use pathlib, since
    epath resolves no symlinks and reads /gs/a as gs://a. A leading ~ is expanded, which the shell
    does not do after the = of a flag.
    """
    text = os.fspath(path)
    if "://" not in text:
        local_path = Path(os.path.expanduser(text))
        _check_symlinks(local_path)
        return local_path
    if not text.startswith(_BUCKET_PREFIX):
        raise InputError(f"{text} cannot be opened; name a local path, or one in {_BUCKET_PREFIX}")
    from etils import epath

    return cast(Path, epath.Path(text))


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` in a form that is independent of the working directory.

    Bucket and TFDS paths are unchanged: epath's `resolve` would turn them into local paths.
    """
    path = parse_path(path)
    if not is_local(path) or str(path).startswith(TFDS_PREFIX):
        return path
    # Before Python 3.13, `Path.resolve` raises RuntimeError for a loop such as missing/../loop.
    return Path(os.path.realpath(path))


def _check_symlinks(path: Path) -> None:
    """Raise an `InputError` if the local `path` leads through a symlink loop."""
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(
                f"{path} leads into a symlink loop; remove or repoint the link"
            ) from error


def get_canonical_path(path: Path) -> str:
    """Return a string that is equal for all symlinks to the file or directory `path`."""
    return os.path.realpath(path) if is_local(path) else str(path)


def is_local(path: object) -> bool:
    """Return whether `path` is on the local file system, rather than a bucket path or `Blob`."""
    return isinstance(path, Path)


def increase_open_file_limit(count: int) -> None:
    """Increase the process's open file limit by `count`, as TFDS keeps every shard open."""
    import resource  # Missing on Windows, where array_record is unavailable too.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY:
        new_limit = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
        with suppress(ValueError):  # macOS has a lower hard limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard))


def walk_directory(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk `root` like `os.walk`, following symlinks and supporting buckets.

    An unreadable directory raises `OSError`.
    """

    def raise_error(error: OSError) -> None:
        raise error

    if is_local(root):
        for directory, subdirectories, names in os.walk(
            root, onerror=raise_error, followlinks=True
        ):
            yield Path(directory), subdirectories, names
    else:
        from etils.epath.backend import fsspec_backend

        try:
            for directory, subdirectories, names in cast(Any, root).walk(on_error=raise_error):
                # Through fsspec, epath returns each directory without its scheme.
                location = str(directory).removeprefix(_BUCKET_PREFIX)
                yield parse_path(_BUCKET_PREFIX + location), subdirectories, names
        finally:
            # At each `open`, gcsfs would scan the cached listing of the file's whole directory.
            fsspec_backend.fs(root).invalidate_cache()


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes. `stat` is avoided, as its fields differ for buckets."""
    with path.open("rb") as file:
        return file.seek(0, io.SEEK_END)


def compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def has_file_prefix(path: Path, prefix: bytes) -> bool:
    """Return whether the file at `path` starts with the bytes `prefix`."""
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix
