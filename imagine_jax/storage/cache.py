"""The on-disk cache of recomputable data, with a size limit and LRU eviction."""

import functools
import logging
import math
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from imagine_jax.errors import InputError
from imagine_jax.io.paths import is_local, resolve_path
from imagine_jax.storage.lock import acquire_flock

LIMIT_VARIABLE = "IMAGINE_CACHE_LIMIT_GIB"
_DEFAULT_LIMIT_GIB = 20
# The entry names of each category. `$IMAGINE_CACHE` may also hold a user's files, such as a
# directory `data`, so nothing with another name is counted or removed.
CATEGORIES = {
    "compiled": r".+-[0-9a-f]{64}-cache",
    "data": r"[0-9a-f]{32}",
    "classifiers": r"[0-9a-f]{32}(-\d+\.npz)?",
}

_log = logging.getLogger(__name__)
# The descriptors through which this process holds a shared lock on each entry that it uses.
_locked_entries: dict[Path, int] = {}


class Entry(NamedTuple):
    """The unit of eviction: a file or a directory. Entries sort by the time of their last use."""

    last_used: float
    path: Path
    size_bytes: int


def get_root() -> Path:
    """Return `$IMAGINE_CACHE`, or else the user's cache directory. It may not exist."""
    root = os.environ.get("IMAGINE_CACHE") or platformdirs.user_cache_dir("imagine_jax")
    # A symlink loop must not raise: it only means that nothing can be cached.
    return resolve_path(root) if "://" in root else Path(os.path.realpath(os.path.expanduser(root)))


def get_limit_bytes() -> float:
    """Return the size limit that `$IMAGINE_CACHE_LIMIT_GIB` sets, or else the default."""
    text, limit_gib = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GIB, math.nan
    with suppress(ValueError):
        limit_gib = float(text)
    if not limit_gib >= 0:
        raise InputError(f"${LIMIT_VARIABLE} is {text!r}; set it to a number of GiB, 0 or more")
    return limit_gib * 2**30


@functools.cache
def _create_temporary_root(root: Path) -> tempfile.TemporaryDirectory[str]:
    _log.warning(
        "warning: the cache %s is not writable, so nothing is cached; set $IMAGINE_CACHE", root
    )
    return tempfile.TemporaryDirectory(prefix="imagine_jax-", ignore_cleanup_errors=True)


def open_category(category: str) -> Path:
    """Return a writable directory for `category`. It is private, as it may hold images.

    If the cache is not writable, this is a temporary directory that lasts until the process exits.
    """
    root = get_root()
    directory = root / category
    if not is_local(directory):
        return directory
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        directory = Path(_create_temporary_root(root).name) / category
        directory.mkdir(exist_ok=True)
    return directory


def open_entry(category: str, name: str) -> Path:
    """Return the directory `name` in `category`, safe from eviction until `release_entries`."""
    path = get_root() / category / name
    if not is_local(path):
        return path
    if not os.path.isdir(path):  # An entry of a read-only cache can still be read.
        evict_entries(get_limit_bytes())
        path = open_category(category) / name
        path.mkdir(exist_ok=True)
    with suppress(OSError):  # The cache may be read-only.
        if path not in _locked_entries:
            _locked_entries[path] = os.open(path, os.O_RDONLY)
            acquire_flock(_locked_entries[path], shared=True)
        now = time.time()
        os.utime(path, (now, now))
    return path


def release_entries() -> None:
    """Allow the eviction of the entries that this process has opened."""
    while _locked_entries:
        os.close(_locked_entries.popitem()[1])


def _read_entry(path: Path) -> Entry:
    status = path.stat()
    if path.is_dir():
        sizes = (file.stat().st_size for file in path.rglob("*") if file.is_file())
        return Entry(status.st_mtime, path, sum(sizes))
    # JAX reads compiled programs itself, which only their access time shows. Under `relatime` a
    # read updates that time only if it is not past the modification time, so the two are aligned.
    if status.st_atime > status.st_mtime:
        with suppress(OSError):
            os.utime(path, ns=(status.st_atime_ns, status.st_atime_ns))
    return Entry(max(status.st_atime, status.st_mtime), path, status.st_size)


def list_entries() -> list[Entry]:
    """Return the entries of a local cache, from the least to the most recently used."""
    root, entries = get_root(), []
    for category, pattern in CATEGORIES.items():
        directory = root / category
        is_readable = is_local(root) and os.path.isdir(directory) and os.access(directory, os.R_OK)
        for path in directory.iterdir() if is_readable else ():
            if re.fullmatch(pattern, path.name):
                with suppress(OSError):  # Another process may be evicting it.
                    entries.append(_read_entry(path))
    return sorted(entries)


def _remove_entry(path: Path) -> None:
    """Remove the entry at `path`, or raise `BlockingIOError` if a process has it open."""
    if not path.is_dir():
        path.unlink()
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        acquire_flock(descriptor)
        shutil.rmtree(path)
    finally:
        os.close(descriptor)


def evict_entries(limit_bytes: float) -> list[Entry]:
    """Evict the least recently used entries until the rest fit `limit_bytes`, and return them.

    Entries that a process has open, or that cannot be removed, are kept.
    """
    entries, evicted = list_entries(), []
    total_bytes = sum(entry.size_bytes for entry in entries)
    for entry in entries:
        if 0 < limit_bytes >= total_bytes:
            break
        with suppress(OSError):
            _remove_entry(entry.path)
            total_bytes -= entry.size_bytes
            evicted.append(entry)
    return evicted
