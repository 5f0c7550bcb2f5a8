"""The exceptions for invalid input and for signals, and the formatting of error messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix, with one line per problem."""


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Prefix the message of any `InputError` with `context`, such as a path or a config key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{context}: {error}") from error


def format_error(error: BaseException) -> str:
    """Return the message of `error` on one line."""
    # `str` would put the message of a `KeyError` in quotes.
    message = error.args[0] if isinstance(error, KeyError) and error.args else error
    return " ".join(str(message).split())


def get_root_cause(error: BaseException) -> BaseException:
    """Return the first exception in the `raise ... from` chain of `error`."""
    return get_root_cause(error.__cause__) if error.__cause__ else error


def is_memory_error(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation.

    XLA, OpenCV and libvips report one only in the message.
    """
    if error.__cause__ and is_memory_error(error.__cause__):
        return True
    pattern = "RESOURCE_EXHAUSTED|[Oo]ut of memory|Insufficient memory|bad_alloc|Cannot allocate"
    message_matches = not isinstance(error, InputError) and re.search(pattern, str(error))
    return isinstance(error, MemoryError) or bool(message_matches)


def describe_memory_error(error: BaseException) -> str:
    """Return a one-line message for `error`, which must satisfy `is_memory_error`."""
    error = get_root_cause(error)
    detail = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return f"out of memory ({detail}); use a smaller input, or a machine with more memory"


class Stopped(KeyboardInterrupt):
    """An interruption by the signal whose number is `signal`."""

    def __init__(self, signal: int, message: str = "stopped; completed work is kept") -> None:
        super().__init__(message)
        self.signal = signal
