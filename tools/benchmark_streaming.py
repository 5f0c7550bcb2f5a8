"""Time data preparation, retrieval and streamed training on generated 128x128 memories."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
from absl import app, flags
from processes import measure_process, start_command
from synthetic_data import write_photos
from timing import time_call
from training_runs import iterate_states, measure_step_rates, prepare_training

from imagine_jax.allocator import keep_freed_memory
from imagine_jax.recipes import inpaint
from imagine_jax.storage.workdir import Workdir

SCRATCH = flags.DEFINE_string("scratch", None, "A directory with 10 GB free.", required=True)
COUNTS = flags.DEFINE_list("counts", ["10000", "100000"], "The numbers of memories to generate.")
_INTERVAL_STEPS, _ROUND_COUNT = 50, 16


def measure_command(photo_directory: Path, directory: Path) -> tuple[float, float, float]:
    """Train briefly on `photo_directory`, with a new workdir and cache in `directory`.

    Return the seconds of data preparation, the seconds of retrieval, and the peak memory in GB.
    """
    start_time, workdir = time.time(), Workdir(directory / "run")
    process = start_command(
        directory / "cache",
        *("train", "inpaint", f"--workdir={workdir.root}", "--config.steps=200"),
        *(f"--config.memory.image={photo_directory}", "--config.resident_mib=0"),
    )
    peak_gb = measure_process(process).peak_gb
    # The run record is written when the data is ready, and the table when the search ends.
    data_time, table_time = (
        path.stat().st_mtime for path in (workdir.run, workdir.neighbours / "image.npz")
    )
    return data_time - start_time, table_time - data_time, peak_gb


def measure_rates(photo_directory: Path, directory: Path) -> tuple[float, float, float, float]:
    """Time training on `photo_directory`, reusing what `measure_command` left in `directory`.

    Return the steps per second when streamed and when resident, their ratio, and the records that
    can be read per second.
    """
    os.environ["IMAGINE_CACHE"] = str(directory / "cache")
    runs = []
    for resident_mib in (0, 10**6):
        config = inpaint.defaults()
        config.memory.image = str(photo_directory)
        config.update(resident_mib=resident_mib, steps=_INTERVAL_STEPS * _ROUND_COUNT)
        setup = prepare_training(config, directory / "run")
        runs.append(iterate_states(setup, _INTERVAL_STEPS))
    streamed_rate, resident_rate = measure_step_rates(
        *runs, interval=_INTERVAL_STEPS, round_count=_ROUND_COUNT
    )
    images = setup.dataset.train["image"]
    index_batches = np.random.default_rng(0).integers(len(images), size=(200, 32))
    record_count, seconds = time_call(lambda: sum(len(images[rows]) for rows in index_batches))
    return streamed_rate, resident_rate, streamed_rate / resident_rate, record_count / seconds


def main(_: list[str]) -> None:
    keep_freed_memory()  # As in `imagine train`.
    directories = {}
    for count in map(int, COUNTS.value):
        directory = Path(SCRATCH.value, f"streaming-{count}").resolve()
        shutil.rmtree(directory, ignore_errors=True)
        photo_directory = write_photos(directory.with_name(f"photos-{count}"), count, 128)
        directories[count] = photo_directory, directory
    # A child process inherits the peak memory of its parent, so the commands run first.
    command_results = {count: measure_command(*paths) for count, paths in directories.items()}
    print(
        "| Memories | Preparation (s) | Retrieval (s) | Peak memory (GB) | Streamed steps/s"
        " | Resident steps/s | Ratio | Records/s |"
    )
    for count, paths in directories.items():
        values = *command_results[count], *measure_rates(*paths)
        print(f"| {count:,} | {' | '.join(f'{value:.2f}' for value in values)} |")


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
