"""Wall-clock timing of function calls."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

Output = TypeVar("Output")


def time_call(call: Callable[[], Output]) -> tuple[Output, float]:
    """Return the result of `call`, and the seconds until that result was ready on its device."""
    start_time = time.perf_counter()
    output = jax.block_until_ready(call())
    return output, time.perf_counter() - start_time


def time_rounds(calls: Sequence[Callable[[], Any]], round_count: int) -> np.ndarray:
    """Return the seconds of each of `calls` in `round_count` rounds, with one row per round.

    The calls are interleaved, so that a change in the machine's load affects all of them equally.
    """
    return np.array([[time_call(call)[1] for call in calls] for _ in range(round_count)])


def benchmark_calls(
    calls: Sequence[Callable[[], Any]], round_count: int
) -> tuple[list[Any], np.ndarray]:
    """Return the results of a warm-up of `calls`, and their median ms over `round_count` rounds."""
    outputs = [jax.block_until_ready(call()) for call in calls]
    return outputs, 1000 * np.median(time_rounds(calls, round_count), axis=0)
