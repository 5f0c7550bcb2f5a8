"""Atomic file writes, and the removal of partial files that killed processes leave."""

import errno
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imagine_jax.io.paths import is_local
from imagine_jax.runtime import signals

# A partial file's name may include the host ID and the PID of the process that writes it.
_PARTIAL_PATTERN = re.compile(r"\.[0-9a-f]{32}(?:\.(?P<host>\d+)\.(?P<pid>\d+))?\.partial")
# Whether a process on another host is alive cannot be checked, so its files have a timeout.
_ABANDONED_SECONDS = 24 * 3600
NO_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise any exception in the block as an `OSError` that names `path`.

    Encoding libraries report a full disk with their own exception types.
    """
    try:
        yield
    except Exception as error:
        message = " ".join(str(error).split())
        for error_number in NO_SPACE_ERRNOS:
            if os.strerror(error_number) in message:
                raise OSError(error_number, os.strerror(error_number), str(path)) from error
        raise OSError(
            errno.EIO, f"the file cannot be written ({message[:300]})", str(path)
        ) from error


def _get_host_id() -> int:
    return zlib.crc32(socket.gethostname().encode())


def _get_scratch_directory(directory: Path) -> Path:
    return directory if is_local(directory) else Path(tempfile.gettempdir())


@contextmanager
def create_scratch_file(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Yield a hidden local file with permissions `mode`, and remove it on exit.

    It is in the directory of `path` if that is local, and otherwise in the temporary directory.
    """
    directory = _get_scratch_directory(path.parent)
    directory.mkdir(parents=True, exist_ok=True)
    scratch_path = directory / f".{uuid.uuid4().hex}.{_get_host_id()}.{os.getpid()}.partial"
    try:
        scratch_path.touch(mode, exist_ok=False)
        yield scratch_path
    finally:
        scratch_path.unlink(missing_ok=True)


def _upload_file(local_path: Path, path: Path) -> None:
    """Copy `local_path` to the bucket path `path`.

    Signals are deferred, since closing an object publishes it, even during an exception.
    """
    with (
        signals.defer_signals(),
        translate_write_errors(path),
        local_path.open("rb") as file,
        path.open("wb") as target,
    ):
        shutil.copyfileobj(file, target)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a local file to write, which replaces `path` if the block succeeds.

    Missing parent directories are created.
    """
    try:
        with create_scratch_file(path, 0o666 if is_local(path) else 0o600) as partial_path:
            yield partial_path
            if is_local(path):
                with partial_path.open("rb+") as file:
                    os.fsync(file.fileno())
                partial_path.replace(path)
            else:
                _upload_file(partial_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with a file of `content`, creating any missing parent directories."""
    with replace_atomically(path) as partial_path:
        partial_path.write_bytes(content)


def _list_partial_files(directory: Path) -> dict[Path, re.Match[str]]:
    paths = directory.glob(".*.partial") if is_local(directory) else ()
    return {path: match for path in paths if (match := _PARTIAL_PATTERN.fullmatch(path.name))}


def remove_partial_files(directory: Path) -> None:
    """Remove all partial files in `directory`, to which no other process may be writing."""
    for path in _list_partial_files(directory):
        path.unlink()


def _is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Signal 0 only checks that the process exists.
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    # A restarted container gives this process the id of the one that was killed.
    return pid != os.getpid()


def remove_abandoned_files(directory: Path) -> None:
    """Remove the partial files of killed processes, before this one writes to `directory`."""
    for path, match in _list_partial_files(_get_scratch_directory(directory)).items():
        with suppress(OSError):  # Another process may rename the file, or own the directory.
            is_in_use = match["pid"] and time.time() - path.stat().st_mtime < _ABANDONED_SECONDS
            if is_in_use and int(match["host"]) == _get_host_id():
                is_in_use = _is_process_running(int(match["pid"]))
            if not is_in_use:
                path.unlink()
