"""Progress bars, which only the primary process displays."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from imagine_jax.runtime import distributed

Item = TypeVar("Item")
_TERMINAL_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 1, 60


def track_progress(
    items: Iterable[Item], label: str, unit: str, total: int | None = None
) -> Iterable[Item]:
    """Return `items` wrapped in a transient bar, which appears on a terminal after two seconds.

    The bar is titled `label`, and counts in `unit` up to `total`, by default `len(items)`.
    """
    disable = None if distributed.is_primary_process() else True
    return tqdm(items, label, total, unit=unit, delay=2, leave=False, disable=disable)


class _LogStream:
    """A stream that writes each state of a progress bar to stderr as a separate line."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


def create_progress_bar(
    label: str,
    unit: str,
    total: int | None,
    initial: int = 0,
    log_seconds: float = _LOG_INTERVAL_SECONDS,
) -> tqdm:
    """Return a persistent bar titled `label`, which counts in `unit` from `initial` to `total`.

    If stderr is not a terminal, the bar prints a line at the start, every `log_seconds`, and at the
    end. Each line includes the whole of the current postfix.
    """
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        initial=initial,
        total=total,
        unit=unit,
        file=sys.stderr if is_terminal else _LogStream(),
        mininterval=_TERMINAL_INTERVAL_SECONDS if is_terminal else log_seconds,
        miniters=1,  # Otherwise tqdm's monitor thread redraws the bar every ten seconds.
        disable=not distributed.is_primary_process(),
    )
