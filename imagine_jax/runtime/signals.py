"""Handling of SIGINT, SIGTERM and SIGHUP: raised immediately, or deferred to a safe point."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from imagine_jax.errors import Stopped

_RESEND_DELAY_SECONDS = 0.05

_deferred_signals: list[int] = []
# Signals that a handler has raised as `Stopped`. Python discards an exception that is
# raised in a C library's callback or in a finaliser, so they stay here until `raise_on_signal` or
# `raise_pending_signal` clears them.
_unconfirmed_signals: list[int] = []


@contextmanager
def _install_handler(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal_numbers.append(signal.SIGHUP)
    # Python allows signal handlers only in the main thread.
    if threading.current_thread() is not threading.main_thread():
        signal_numbers = []
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            # None denotes a handler installed outside Python, which cannot be restored.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _raise_interrupt(signal_number: int, _: Any) -> None:
    _deferred_signals.clear()
    _unconfirmed_signals.append(signal_number)
    raise Stopped(signal_number)


def _resend_signal() -> None:
    for signal_number in _unconfirmed_signals[:1]:
        os.kill(os.getpid(), signal_number)


@contextmanager
def _resend_discarded_signals() -> Iterator[None]:
    """Send a signal again, without a traceback, if Python has discarded its `Stopped`."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(event: Any) -> None:
        if isinstance(event.exc_value, Stopped):
            # Without a delay, the handler would raise inside this hook.
            threading.Timer(_RESEND_DELAY_SECONDS, _resend_signal).start()
        else:
            previous_hook(event)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        # A failed checkpoint leaves its own hook installed, for transfers that end later.
        if sys.unraisablehook is handle_unraisable:
            sys.unraisablehook = previous_hook


def _record_signal(signal_number: int, _: Any) -> None:
    _deferred_signals.append(signal_number)
    # Job schedulers may send SIGTERM twice, so only a second SIGINT terminates the process.
    if signal_number == signal.SIGINT:
        signal.signal(signal_number, signal.SIG_DFL)


def is_signal_pending() -> bool:
    """Return whether a signal has been deferred, or its exception discarded."""
    return bool(_deferred_signals or _unconfirmed_signals)


def raise_pending_signal() -> None:
    """Raise `Stopped` if a signal is pending."""
    if signal_numbers := [*_deferred_signals, *_unconfirmed_signals]:
        _deferred_signals.clear()
        _unconfirmed_signals.clear()
        raise Stopped(signal_numbers[0])


def terminate_on_signal() -> AbstractContextManager[None]:
    """Let a signal terminate the process, for a blocking C++ call in which no handler would run."""
    return _install_handler(signal.SIG_DFL)


@contextmanager
def raise_on_signal() -> Iterator[None]:
    """Raise a signal as `Stopped`, so that partial files and locks are cleaned up."""
    try:
        with _install_handler(_raise_interrupt), _resend_discarded_signals():
            raise_pending_signal()
            yield
    except Exception:
        raise_pending_signal()  # A library may have converted the interrupt into another error.
        raise
    else:
        raise_pending_signal()
    finally:
        _unconfirmed_signals.clear()


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer signals until `raise_pending_signal`, or until the outermost such context exits.

    A second SIGINT terminates the process.
    """
    if signal.getsignal(signal.SIGTERM) is _record_signal:
        yield
        return
    try:
        with _install_handler(_record_signal):
            yield
        raise_pending_signal()
    finally:
        _deferred_signals.clear()
