"""The thread map, progress lines, the unraisable hook, and the representation of lazy arrays."""

import itertools
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from imagine_jax.lazy_arrays import LazyArray
from imagine_jax.runtime import signals
from imagine_jax.runtime.progress import create_progress_bar
from imagine_jax.runtime.threads import map_in_threads


def test_map_in_threads_yields_in_input_order():
    last_item_started = threading.Event()

    def square(item):
        if item == 2:
            last_item_started.set()
        assert last_item_started.wait(timeout=10)
        return item**2

    assert list(map_in_threads(square, range(3), thread_count=3)) == [0, 1, 4]


def test_map_in_threads_prefetches_a_bounded_number_of_items():
    items = itertools.count()
    with closing(map_in_threads(str, items, thread_count=2, prefetch_count=5)) as results:
        assert next(results) == "0"
    assert next(items) == 6


def test_map_in_threads_raises_an_error_after_the_earlier_results():
    results = map_in_threads(int, ["1", "x", "3"], thread_count=2)
    assert next(results) == 1
    with pytest.raises(ValueError, match="'x'"):
        next(results)


def test_log_lines_include_the_whole_postfix(capsys):
    postfix = f"{'loss=1, ' * 20}validation_psnr=31.5"
    with create_progress_bar("Training", "step", 2, log_seconds=0) as bar:
        bar.set_postfix_str(postfix, refresh=False)
        bar.update()
    _, stderr = capsys.readouterr()
    assert [postfix in line for line in stderr.splitlines()] == [False, True, True]


def test_the_repr_of_a_lazy_array_is_the_one_in_stored_fingerprints():
    array = np.zeros((3, 2), np.uint8)
    assert repr(LazyArray(3, array.__getitem__, array)) == "Column((3, 2), uint8)"


def test_signal_handling_keeps_an_unraisable_hook_that_was_installed_later(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", original_hook := lambda _: None)
    with signals._resend_discarded_signals():
        assert sys.unraisablehook is not original_hook
    assert sys.unraisablehook is original_hook
    with signals._resend_discarded_signals():
        sys.unraisablehook = later_hook = lambda _: None
    assert sys.unraisablehook is later_hook
