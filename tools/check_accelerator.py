"""Check every recipe on this machine's accelerator against its CPU, and time the main workloads.

    python tools/check_accelerator.py                    # all checks
    python tools/check_accelerator.py inpaint retrieval  # only these

All data is generated. Each check runs in its own process and prints one line when it ends, so a
crash or a timeout fails only that check. The exit status is 1 if any has failed.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from absl import app, flags
from accelerator_checks import (
    RECIPE_CHECKS,
    TIMED_CHECKS,
    CheckContext,
    CheckResult,
    describe_devices,
)
from processes import start_function

OUTPUT_DIRECTORY = flags.DEFINE_string(
    "out", None, "Keep workdirs and logs in a new directory below this one."
)
JOB_COUNT = flags.DEFINE_integer(
    "jobs", None, "Recipes to check in parallel; by default 3/4 of the cores.", 1
)
SCALE = flags.DEFINE_float(
    "scale", None, "Multiplies input sizes; by default 1, or 0.05 on a CPU.", 0.01
)
TIMEOUT = flags.DEFINE_float("timeout", 600, "The timeout of each check, in seconds.", 0.001)
_LOG_LINE_COUNT = 12


def run_check(
    name: str, check: Callable[[CheckContext], CheckResult], context: CheckContext
) -> bool:
    """Run `check` in a new process, print its result, and return whether it passed."""
    context.directory.mkdir()
    start_time, log_path = time.perf_counter(), context.directory / "check.log"
    try:
        future = start_function(partial(check, context), log_path, context.timeout)
        passed, message = future.result()
    except Exception as error:
        passed, message = False, f"{type(error).__name__}: {error}"
    seconds = time.perf_counter() - start_time
    lines = [f"{'PASS' if passed else 'FAIL'} {name} ({seconds:.0f} s): {message}"]
    if not passed and log_path.exists():
        log_lines = log_path.read_text(errors="replace").splitlines()[-_LOG_LINE_COUNT:]
        lines += [f"    {line[:200]}" for line in log_lines]
    print("\n".join(lines) + "\n", end="", flush=True)
    return passed


def run_checks(names: list[str], directory: Path) -> list[str]:
    """Run the checks `names` in `directory`, and return those that failed."""
    os.environ["IMAGINE_CACHE"] = str(directory / "cache")
    # By default, the first process would allocate three quarters of a GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    probe = start_function(describe_devices, directory / "device.log", TIMEOUT.value)
    platform, description = probe.result()
    print(f"{description}, with {os.cpu_count()} CPU cores", flush=True)
    scale = SCALE.value or (0.05 if platform == "cpu" else 1)
    if platform == "cpu":
        print(f"No accelerator: comparing the CPU with itself, at --scale={scale:g}", flush=True)
    # Only one process at a time can open a TPU.
    job_count = JOB_COUNT.value or (
        1 if platform == "tpu" else max((os.cpu_count() or 1) * 3 // 4, 1)
    )
    passed: dict[str, bool] = {}
    # The timed checks run one at a time.
    for checks, worker_count in ((RECIPE_CHECKS, job_count), (TIMED_CHECKS, 1)):
        selected = [name for name in checks if name in names]
        contexts = [CheckContext(directory / name, scale, TIMEOUT.value) for name in selected]
        with ThreadPoolExecutor(worker_count) as pool:
            results = pool.map(run_check, selected, map(checks.get, selected), contexts)
            passed |= zip(selected, results, strict=True)
    return [name for name in names if not passed[name]]


def main(arguments: list[str]) -> None:
    all_names, start_time = [*RECIPE_CHECKS, *TIMED_CHECKS], time.perf_counter()
    names = [*dict.fromkeys(arguments[1:])] or all_names
    if unknown := [name for name in names if name not in all_names]:
        raise app.UsageError(f"no check {unknown[0]!r}; choose from: {', '.join(all_names)}")
    if OUTPUT_DIRECTORY.value:
        os.makedirs(OUTPUT_DIRECTORY.value, exist_ok=True)
        failed = run_checks(names, Path(tempfile.mkdtemp(dir=OUTPUT_DIRECTORY.value)).resolve())
    else:
        with tempfile.TemporaryDirectory() as directory:
            failed = run_checks(names, Path(directory).resolve())
    summary = f"{len(names) - len(failed)} of {len(names)} checks passed"
    print(f"{summary} in {time.perf_counter() - start_time:.0f} s", *failed, sep="; FAILED: ")
    sys.exit(bool(failed))


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
