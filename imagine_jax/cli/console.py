"""What commands print: errors, log records and tables."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from imagine_jax.io import interpretations


def _print_message(text: str) -> None:
    """Print `text` on stderr, above any progress bar on a terminal."""
    if sys.stderr.isatty():
        tqdm.write(text, sys.stderr)
    else:
        print(text, file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    """Print each line of `error` on stderr."""
    for line in str(error).splitlines():
        _print_message(f"error: {line}")


def print_table(rows: Mapping[str, object]) -> None:
    """Print the names and values of `rows` in two columns."""
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:<{width}}  {value}")


def print_scores(scores: Mapping[str, float]) -> None:
    """Print `scores` as a table, rounded to four decimal places."""
    print_table({name: round(value, 4) for name, value in scores.items()})


class _ConsoleHandler(logging.Handler):
    """A handler that prints log records, but each interpretation only for its first file."""

    def __init__(self) -> None:
        super().__init__()
        self._reported: set[tuple[str, str]] = set()
        self.file_counts: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == interpretations.__name__ and isinstance(record.args, tuple):
            path, text = map(str, record.args)
            if (path, text) in self._reported:
                return
            self._reported.add((path, text))
            self.file_counts[text] += 1
            if self.file_counts[text] > 1:
                return
        _print_message(record.getMessage())


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print the package's log records, and at the end how many files shared an interpretation."""
    logger, handler = logging.getLogger("imagine_jax"), _ConsoleHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Orbax and TFDS log their progress through absl, and the decoders repeat reported errors.
    for library in ("absl", "pyvips", "tifffile"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        for text, file_count in handler.file_counts.items():
            if file_count > 1:
                _print_message(f"{file_count} files in all: {text}")
