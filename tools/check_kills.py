"""Send SIGKILL to runs at random times, and check that each resumes to the uninterrupted result."""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from absl import app, flags
from processes import measure_process, start_command
from synthetic_data import write_photos

from imagine_jax.storage.saved_model import read_model

RUN_COUNT = flags.DEFINE_integer("runs", 5, "The number of runs, each of which is killed 4 times.")
SEED = flags.DEFINE_integer("seed", 0, "The seed of the delay before each signal.")
CONFIG_FLAGS = (
    *("--config.steps=150", "--config.save_every=30", "--config.retrieval.again_every=60"),
    *("--config.size=48", "--config.crop=32", "--config.generator.widths=(16,32)"),
    "--config.resident_mib=0",
)
# For each phase, a glob for the file that appears when it starts, and its duration in seconds.
PHASES = {
    "preparing": ("cache/data/*/*/index-*", 0.8),
    "retrieving": ("run/run.json", 0.8),
    "saving": ("run/checkpoints/*tmp*", 0.1),
    "training": ("run/model.npz", 6.0),
}


def detect_phase(directory: Path) -> str:
    """Return the phase in which the run in `directory` was killed."""
    if not (directory / "run/run.json").exists():
        return "preparing"
    if not (directory / "run/neighbours/image.npz").exists():
        return "retrieving"
    return "saving" if any(directory.glob(PHASES["saving"][0])) else "training"


def start_training(directory: Path) -> subprocess.Popen[bytes]:
    """Start or resume the run in `directory`, on the photos in the parent directory.

    Each run starts without cached records, but all share their compiled programs.
    """
    cache_directory = directory / "cache"
    if not directory.exists():
        cache_directory.mkdir(parents=True)
        (cache_directory / "compiled").symlink_to(directory.with_name("compiled"))
    return start_command(
        cache_directory,
        *("train", "inpaint", f"--workdir={directory / 'run'}", *CONFIG_FLAGS),
        f"--config.memory.image={directory.with_name('photos')}",
        stderr=subprocess.DEVNULL,
    )


def finish_training(directory: Path) -> dict[str, np.ndarray]:
    """Train the run in `directory` to its end, and return its weights."""
    measure_process(start_training(directory))
    return dict(read_model(directory / "run" / "model.npz").arrays)


def kill_training(directory: Path, start_glob: str, delay_seconds: float) -> None:
    """Start the run in `directory`, and kill it `delay_seconds` after `start_glob` matches."""
    process = start_training(directory)
    while process.poll() is None and not any(directory.glob(start_glob)):
        time.sleep(0.005)
    time.sleep(delay_seconds)
    if process.poll() is not None:
        sys.exit(f"a run exited with status {process.returncode} before it could be killed")
    process.kill()
    process.wait()


def main(_: list[str]) -> None:
    rng, kill_counts = random.Random(SEED.value), Counter[str]()
    with tempfile.TemporaryDirectory() as root:
        write_photos(Path(root, "photos"), 3000, 48)
        Path(root, "compiled").mkdir()
        expected = finish_training(Path(root, "uninterrupted"))
        for index in range(RUN_COUNT.value):
            directory = Path(root, str(index))
            for start_glob, seconds in PHASES.values():
                kill_training(directory, start_glob, rng.uniform(0, seconds))
                kill_counts[detect_phase(directory)] += 1
            np.testing.assert_equal(finish_training(directory), expected)
    print(
        f"{kill_counts.total()} kills ({dict(kill_counts)}); every run's weights are bit-identical"
        " to those of the uninterrupted run"
    )


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
