"""Checksums, and errors that distinguish a damaged file from a temporarily unreadable one."""

import errno
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from imagine_jax.errors import InputError, format_error, get_root_cause

_MAX_CAUSE_LENGTH = 300


class DamagedFileError(InputError):
    """A stored file was read, and its content is invalid. Reading it again cannot help."""


def compute_json_checksum(value: Any) -> int:
    """Return the CRC-32 of `value` as JSON, independent of indentation and key order."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def format_cause(error: BaseException) -> str:
    """Return the root cause of `error` as one short line."""
    cause = get_root_cause(error)
    return format_error(cause)[:_MAX_CAUSE_LENGTH] or type(cause).__name__


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise any failure to read `path` as an `OSError` that gives the cause and advises a retry.

    A bucket's clients report HTTP errors as exceptions of many types. A missing file and an
    `InputError` pass unchanged.
    """
    try:
        yield
    except (FileNotFoundError, InputError):
        raise
    except Exception as error:
        message = (
            f"it cannot be read now ({format_cause(error)}); it was left unchanged, so check your"
            " access to it and run the same command again"
        )
        raise OSError(getattr(error, "errno", None) or errno.EIO, message, str(path)) from error
