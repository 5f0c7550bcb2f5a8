"""Time every recipe through the command line and through Python, cold and warm, with a baseline.

    python tools/benchmark.py --data_dir=DATA       # all recipes
    python tools/benchmark.py WORKDIR|RECIPE ...    # only these

A model that is missing from --out is trained briefly, since its speed hardly depends on its
weights. A cold command has an empty cache. The first Python call is in a new process, and includes
loading and compilation. Memory is the peak resident set size, which is measured only on Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from absl import app, flags
from processes import measure_process, read_peak_gb, start_command
from timing import benchmark_calls, time_call, time_rounds
from workloads import build_workload, load_target, write_workload

from imagine_jax import recipes
from imagine_jax.recipes import configuration
from imagine_jax.storage.workdir import Workdir

DATA_DIR = flags.DEFINE_string("data_dir", "", "The training data; see docs/results/index.md.")
OUTPUT_DIRECTORY = flags.DEFINE_string("out", "runs", "The directory of the experiments' workdirs.")
STEP_COUNT = flags.DEFINE_integer("steps", 200, "The training steps for a missing model.")
SCALES = flags.DEFINE_list("scales", ["1", "10"], "Input size multipliers; 39 is 12 megapixels.")
TIME_COMMANDS = flags.DEFINE_bool("commands", True, "Also time `imagine apply`.")
IN_PYTHON = flags.DEFINE_bool("in_python", False, "Time one model in this process; print JSON.")
CONFIG_NAMES = (
    *("inpaint_flowers", "intrinsic_mit", "layers_chairs", "superres_flowers", "upsample_depth"),
    *("denoise_bsds", "denoise_mesh", "segment_camvid", "propagate_davis", "sample_room"),
    "consensus_face",
)
COLUMNS = (
    *("Model", "Input", "Cold command (s)", "Warm command (s)", "Peak memory (GB)"),
    *("First Python call (s)", "Later calls (s)", "Peak memory (GB)"),
    *("Baseline", "Baseline (s)", "Speed-up"),
)
_ROUND_COUNT = 3
# A model whose first call takes longer than this is timed only once more, without a warm-up.
_SLOW_SECONDS = 12


def train_missing_model(name: str) -> str:
    """Return the workdir of `configs/<name>.py`, training its model first if there is none."""
    from imagine_jax.recipes import runs  # The process that times inference must not import this.

    workdir = Path(OUTPUT_DIRECTORY.value, name)
    if not Workdir(workdir).model.exists():
        config_path = Path(__file__).parents[1] / "configs" / f"{name}.py"
        config = configuration.load_config(str(config_path))
        config.data_dir = DATA_DIR.value
        if recipes.get_config_recipe(config).has_checkpoints:
            config.steps = STEP_COUNT.value
        runs.train(config, workdir)
    return str(workdir)


def measure_python_calls(target: str, scale: float) -> dict[str, Any]:
    """Return the timings of `target` and of any baseline, on a workload of `scale`."""
    start_time, model = time.perf_counter(), load_target(target)
    _ = model.signature  # This imports the recipe's modules, which is part of loading.
    load_seconds = time.perf_counter() - start_time
    workload = build_workload(model, Path(target), scale)

    def run_model() -> None:
        for inputs in workload.calls:
            model(**inputs)

    first_seconds = load_seconds + time_call(run_model)[1]
    result: dict[str, Any] = {"first_seconds": first_seconds, "peak_gb": read_peak_gb(os.getpid())}
    from baselines import get_baseline  # Its libraries must not count towards the peak memory.

    calls = [run_model]
    if baseline := get_baseline(model):
        result["baseline"] = baseline.name
        baseline_calls = [baseline.prepare_call(model, **inputs) for inputs in workload.calls]
        calls.append(lambda: [call() for call in baseline_calls])
    if first_seconds > _SLOW_SECONDS:
        seconds: np.ndarray = time_rounds(calls, 1)[0]
    else:
        seconds = benchmark_calls(calls, _ROUND_COUNT)[1] / 1000
    return result | {"later_seconds": seconds.tolist()}


def measure_row(target: str, scale: str) -> list[str]:
    """Return the table cells of `target` at `scale`."""
    workload = build_workload(load_target(target), Path(target), float(scale))
    cells = ["", "", ""]
    if TIME_COMMANDS.value:
        with tempfile.TemporaryDirectory() as directory:
            arguments = write_workload(workload, Path(directory))
            arguments += ["--overwrite", f"--out={directory}/out"]
            cold, warm = (
                measure_process(
                    start_command(Path(directory, "cache"), "apply", target, *arguments)
                )
                for _ in range(2)
            )
        cells = [f"{cold.seconds:.1f}", f"{warm.seconds:.1f}", f"{warm.peak_gb:.1f}"]
    command = [sys.executable, __file__, target, f"--scales={scale}", "--in_python"]
    result = json.loads(subprocess.check_output(command))
    seconds = result["later_seconds"]
    cells += [f"{result['first_seconds']:.1f}", f"{seconds[0]:.3g}", f"{result['peak_gb']:.1f}"]
    if "baseline" in result:
        cells += [result["baseline"], f"{seconds[1]:.3g}", f"{seconds[1] / seconds[0]:.3g}x"]
    else:
        cells += ["", "", ""]
    return [Path(target).name, workload.label, *cells]


def measure_machine_limits() -> str:
    """Return JAX's start-up time and peak FLOP rate, which bound every command and network."""
    process = subprocess.Popen([sys.executable, "-c", "import jax; jax.devices()"])
    seconds, matrix = measure_process(process).seconds, jnp.ones((2048, 2048))
    _, (milliseconds,) = benchmark_calls([partial(jnp.matmul, matrix, matrix)], 5)
    gflops = 2e-6 * len(matrix) ** 3 / milliseconds
    return f"Starting JAX: {seconds:.1f} s. A matrix product: {gflops:.0f} GFLOP/s."


def main(arguments: list[str]) -> None:
    if IN_PYTHON.value:
        print(json.dumps(measure_python_calls(arguments[1], float(*SCALES.value))))
        return
    targets = arguments[1:] or [
        *(name for name in recipes.MODULES if recipes.get_recipe(name).config_rules.untrained_keys),
        *map(train_missing_model, CONFIG_NAMES),
    ]
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for target in targets:
        for scale in SCALES.value:
            print(f"| {' | '.join(measure_row(target, scale))} |", flush=True)
    print(measure_machine_limits())


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
