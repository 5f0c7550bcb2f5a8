"""File locks, and an exclusive lock on a directory that does not outlive a killed process."""

import errno
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from imagine_jax.errors import InputError
from imagine_jax.io.paths import is_local

# A bucket allows one write per second to an object.
HEARTBEAT_SECONDS = 3.0
_MAX_MISSED_HEARTBEATS = 6
_LOCK_FILE_NAME = ".lock"
# From `flock` on Lustre with noflock, on NFS without a lock daemon, and on some FUSE mounts. NFS
# reports EBADF for an exclusive lock on a read-only descriptor, such as that of a directory.
_FLOCK_UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF


def acquire_flock(descriptor: int, shared: bool = False) -> bool:
    """Lock `descriptor` until it is closed. Return False if its file system cannot lock it.

    On a conflict, a `shared` lock waits, and an exclusive one raises `BlockingIOError`.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        return False
    return True


def lock_directory(directory: Path) -> AbstractContextManager[None]:
    """Return a context that locks `directory`, or raises `InputError` if another run has."""
    return _hold_flock(directory) if is_local(directory) else _hold_lease(directory)


def _create_busy_error(directory: Path) -> InputError:
    return InputError(f"{directory} is in use by another run; wait for it, or use a new --workdir")


@contextmanager
def _hold_flock(directory: Path) -> Iterator[None]:
    """Hold an `flock`, which the kernel releases at any exit, or a lease if there is no `flock`."""
    with (directory / _LOCK_FILE_NAME).open("ab") as file:
        try:
            is_locked = acquire_flock(file.fileno())
        except BlockingIOError:
            raise _create_busy_error(directory) from None
        if is_locked:
            yield
            return
    with _hold_lease(directory):
        yield


@contextmanager
def _hold_lease(directory: Path) -> Iterator[None]:
    """Hold a lease by writing a new token at every heartbeat. This needs no synchronised clocks."""
    path, released = directory / _LOCK_FILE_NAME, threading.Event()

    def read_token() -> bytes:
        with suppress(FileNotFoundError):
            return path.read_bytes()
        return b""

    def write_token() -> bytes:
        path.write_bytes(token := uuid.uuid4().hex.encode())
        return token

    def check_token_unchanged(token: bytes, heartbeat_count: int) -> None:
        for _ in range(heartbeat_count):
            time.sleep(HEARTBEAT_SECONDS)
            if read_token() not in (token, b""):
                raise _create_busy_error(directory)

    def renew_lease() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(Exception):  # If the bucket stays unreachable, the next save fails.
                write_token()

    try:
        if existing_token := read_token():
            check_token_unchanged(existing_token, _MAX_MISSED_HEARTBEATS)
        check_token_unchanged(write_token(), 1)  # If two runs race, the last writer gets the lease.
    except InputError:
        raise
    except Exception as error:  # gcsfs raises exceptions that are not `OSError`.
        if is_local(directory):
            raise
        raise InputError(
            f"{directory} cannot be written ({type(error).__name__}); check that the bucket exists,"
            " and your credentials"
        ) from error
    heartbeat_thread = threading.Thread(target=renew_lease, daemon=True)
    heartbeat_thread.start()
    try:
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        path.unlink(missing_ok=True)
