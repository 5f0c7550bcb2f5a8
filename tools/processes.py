"""Child processes: `imagine` commands, their resource usage on Linux, and isolated functions."""

import faulthandler
import multiprocessing
import os
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock


class ResourceUsage(NamedTuple):
    """The wall-clock time and the peak resident memory of a process."""

    seconds: float
    peak_gb: float


def start_command(
    cache_directory: Path, *arguments: object, **popen_options: Any
) -> subprocess.Popen[bytes]:
    """Start `imagine` with `arguments`, caching its records and programs in `cache_directory`."""
    command = [sys.executable, "-m", "imagine_jax", *map(str, arguments)]
    environment = {**os.environ, "IMAGINE_CACHE": str(cache_directory)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # This would take precedence.
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, **popen_options)


def read_peak_gb(pid: int) -> float:
    """Return the peak resident memory of the process `pid` in GB, or 0 once it has exited.

    `ru_maxrss` is unsuitable, since it is at least the peak of the parent process.
    """
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) * 1024e-9


def measure_process(process: subprocess.Popen[bytes], expected_status: int = 0) -> ResourceUsage:
    """Wait for `process`, which has just started and must exit with `expected_status`."""
    start_time, peak_gb = time.perf_counter(), 0.0
    while process.poll() is None:
        peak_gb = max(peak_gb, read_peak_gb(process.pid))
        time.sleep(0.02)
    if process.returncode != expected_status:
        sys.exit(f"{process.args!r} exited with status {process.returncode}, not {expected_status}")
    return ResourceUsage(time.perf_counter() - start_time, peak_gb)


def start_function(
    function: Callable[[], Any], log_path: Path, timeout: float, platform: str | None = None
) -> Future[Any]:
    """Call `function` in a new interpreter, whose stdout and stderr go to `log_path`.

    The future completes once that process has exited, and so has released its devices. After
    `timeout` seconds the process logs a traceback and exits. `platform` overrides JAX's default.
    """
    start_time = time.perf_counter()
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # Importing BlackJAX initialises JAX, so the platform must be set before the process starts.
    with mock.patch.dict(os.environ, JAX_PLATFORMS=platform) if platform else nullcontext():
        future = pool.submit(_call_with_log, function, log_path, timeout)

    def wait_for_exit() -> Any:
        pool.shutdown()
        if future.exception() and time.perf_counter() - start_time > timeout:
            raise TimeoutError(f"no result within the timeout of {timeout:g} s")
        return future.result()

    thread = ThreadPoolExecutor(1)
    exit_future = thread.submit(wait_for_exit)
    thread.shutdown(wait=False)
    return exit_future


def _call_with_log(function: Callable[[], Any], log_path: Path, timeout: float) -> Any:
    with log_path.open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        return function()
    except Exception as error:
        traceback.print_exc()
        # Not every exception can be pickled.
        raise RuntimeError(f"{type(error).__name__}: {str(error)[:300]}") from None
