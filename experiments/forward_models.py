"""Deblurring, CT and MRI against deepinv's TV solver, and its networks trained for equal time.

Each part of each task is kept below --out as soon as it is measured, and the table shows all that
are there. The parts `network`, `ours` and `speed` are timed, so they need an idle machine.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import forward_model_peers as peers
import numpy as np
from absl import flags
from common import DATA_DIR, VALIDATE, get_output_path, print_table, run_experiment, save_image_grid
from einops import rearrange
from forward_model_peers import Predict
from forward_model_problems import PROBLEMS, TEST_SEED, Examples, crop_centre

import imagine_jax
from imagine_jax.errors import InputError
from imagine_jax.evaluation.uncertainty import score_intervals
from imagine_jax.inference.uncertainty.calibration import ErrorSamples
from imagine_jax.io.atomic import write_atomically
from imagine_jax.recipes.model import Model
from imagine_jax.storage.saved_model import get_trained_steps
from imagine_jax.storage.workdir import Workdir

MINUTES = flags.DEFINE_float("minutes", 4, "The wall time of each training run.")
SAVE_EVERY = flags.DEFINE_integer("save_every", 200, "The steps between our run's saved models.")
TRAIN_FLAGS = flags.DEFINE_multi_string("train_flag", [], "A further flag for `imagine train`.")
CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"
# More than the reach of a kernel.
BORDER_PX = 16
WIENER_PADDING_PX = 32
LARGE_PHOTOS, LARGE_PX, CROP_PX = ("barbara", "man", "monarch", "pepper"), 512, 64
FIGURE_COLUMNS, TIMED_IMAGE_COUNT = 5, 3
TV, NETWORK, OURS = "deepinv TV", "deepinv network", "Ours"
WIENER, OURS_HALFWAY = "Wiener", "Ours, at half the time"

# The cells of one task's column, by row label.
Cells = dict[str, Any]


def predict_each(predict: Predict, examples: Examples) -> np.ndarray:
    """Return the results of `predict` for `examples`, which it gets one at a time."""
    return np.concatenate([predict(examples.get_slice(i, 1)) for i in range(len(examples.truth))])


def score_method(name: str, label: str, predict: Predict, border: int = 0) -> Cells:
    """Return the PSNR of `predict` on the problem `name`, and keep a few results for the figure."""
    examples = PROBLEMS[name].load_examples(VALIDATE.value, border)
    predictions = predict_each(predict, examples)
    if not border:
        np.save(get_result_path(name, f"images_{label}.npy"), predictions[:FIGURE_COLUMNS])
    return {f"{label}{', true borders' * bool(border)} (dB)": examples.compute_psnr(predictions)}


def get_result_path(name: str, file_name: str) -> Path:
    """Return the path of `file_name` among the results of the problem `name` on this split."""
    directory = get_output_path(f"{name}_{'validation' if VALIDATE.value else 'test'}")
    directory.mkdir(exist_ok=True)
    return directory / file_name


def tune_wiener_filter(border: int) -> Predict:
    """Return the Wiener filter with the best balance on the scored examples with `border`."""
    examples = PROBLEMS["deblur"].load_examples(VALIDATE.value, border)
    padding = WIENER_PADDING_PX if border else 0
    filters = (peers.create_wiener_filter(x, padding) for x in peers.WIENER_BALANCES)
    return max(filters, key=lambda predict: examples.compute_psnr(predict(examples)))


def measure_classical(name: str) -> Cells:
    """Return the scores of the methods that need no training on the problem `name`."""
    cells = score_method(name, TV, peers.create_tv_solver(name))
    for border in (0, BORDER_PX) if name == "deblur" else ():
        cells |= score_method(name, WIENER, tune_wiener_filter(border), border)
    return cells


def measure_network(name: str) -> Cells:
    """Return the score of deepinv's network for the problem `name`."""
    predict, step_count = peers.load_network(name, MINUTES.value)
    return score_method(name, NETWORK, predict) | {f"{NETWORK}: steps": str(step_count)}


def get_config_path(name: str) -> Path:
    """Return the config file of the problem `name`."""
    return CONFIG_DIRECTORY / f"{PROBLEMS[name].config_name}.py"


def train_model(name: str) -> Path:
    """Run `imagine train` for the problem `name` with empty caches, unless that has been done.

    Returns:
        A directory with the workdir `run`, the wall time in `seconds.txt`, and in the workdir
        `halfway` the last model that was saved in the first half of --minutes.
    """
    directory = get_output_path(f"{name}_ours_{MINUTES.value:g}min")
    if (directory / "seconds.txt").exists():
        return directory
    shutil.rmtree(directory, ignore_errors=True)  # A resumed run would have had more time.
    (directory / "halfway").mkdir(parents=True)
    values = {"data_dir": DATA_DIR.value, "max_minutes": MINUTES.value, "steps": 10**6}
    values["save_every"] = SAVE_EVERY.value
    command = [sys.executable, "-m", "imagine_jax", "train", get_config_path(name)]
    command += [f"--workdir={directory / 'run'}", *(f"--config.{k}={x}" for k, x in values.items())]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"IMAGINE_CACHE": cache, "JAX_COMPILATION_CACHE_DIR": ""}
        start_time = time.monotonic()
        process = subprocess.Popen(command + TRAIN_FLAGS.value, env=environment, stdout=sys.stderr)
        with suppress(subprocess.TimeoutExpired):
            process.wait(30 * MINUTES.value)
        with suppress(FileNotFoundError):
            shutil.copy(Workdir(directory / "run").model, directory / "halfway")
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, process.args)
        (directory / "seconds.txt").write_text(f"{time.monotonic() - start_time:.0f}")
    return directory


def load_model(name: str, workdir_name: str = "run", uncertainty: bool = False) -> Model:
    """Return our model of the problem `name`, from `workdir_name` of `train_model`."""
    workdir = train_model(name) / workdir_name
    return imagine_jax.load(workdir, config=get_config_path(name), uncertainty=uncertainty)


def bind_model(model: Model, output_name: str = "image") -> Predict:
    """Return a function that gives `output_name` of `model` for a batch of examples."""
    input_name = next(iter(model.signature.inputs))
    return lambda x: model(**{input_name: x.measurements}, **x.parameters)[output_name]


def measure_ours(name: str) -> Cells:
    """Return the scores of our final and our halfway model on the problem `name`."""
    directory, model = train_model(name), load_model(name)
    cells = score_method(name, OURS, bind_model(model))
    if name == "deblur":
        cells |= score_method(name, OURS, bind_model(model), BORDER_PX)
    cells[f"{OURS}: steps"] = str(get_trained_steps(model.saved))
    cells[f"{OURS}: wall time (s)"] = (directory / "seconds.txt").read_text()
    if Workdir(directory / "halfway").model.exists():
        model = load_model(name, "halfway")
        cells |= score_method(name, OURS_HALFWAY, bind_model(model))
        cells[f"{OURS_HALFWAY}: steps"] = str(get_trained_steps(model.saved))
    return cells


def read_large_photos(name: str) -> np.ndarray:
    """Return square crops of `LARGE_PHOTOS`, with the channels of the problem `name`."""
    paths = [Path(DATA_DIR.value, "restoration", "Set14", f"{x}.png") for x in LARGE_PHOTOS]
    return np.stack([crop_centre(x, LARGE_PX) for x in PROBLEMS[name].read_images(paths)])


def measure_sizes(name: str) -> Cells:
    """Return our PSNR on large photos, and on their crops of the training size, for `name`."""
    problem, predict = PROBLEMS[name], bind_model(load_model(name))
    photos = read_large_photos(name)
    crops = rearrange(photos, "n (i h) (j w) c -> (n i j) h w c", h=CROP_PX, w=CROP_PX)
    photo_parameters = problem.draw_parameters(TEST_SEED, len(photos), LARGE_PX)
    crop_parameters = problem.draw_parameters(TEST_SEED, len(crops), CROP_PX)
    if name == "deblur":  # The choice of kernels would have more effect than the size.
        crop_parameters["kernel"] = photo_parameters["kernel"].repeat(len(crops) // len(photos), 0)
    cells: Cells = {}
    for images, parameters in (crops, crop_parameters), (photos, photo_parameters):
        examples = problem.measure_images(images, TEST_SEED, parameters)
        label = f"{OURS}, Set14 at {images.shape[1]} pixels (dB)"
        try:
            errors = examples.compute_errors(predict_each(predict, examples))
            cells[label] = float(-10 * np.log10(errors.mean()))
        except InputError as error:
            print(f"{name}: {error}", file=sys.stderr)
            cells[label] = "refused"
    return cells


def measure_intervals(name: str) -> Cells:
    """Return the coverage and the widths of our 90% intervals, on all values of problem `name`."""
    model, examples = (
        load_model(name, uncertainty=True),
        PROBLEMS[name].load_examples(VALIDATE.value),
    )
    errors = np.abs(predict_each(bind_model(model), examples) - examples.truth)
    half_widths = predict_each(bind_model(model, "image_uncertainty"), examples)
    samples = ErrorSamples({}, errors.ravel(), np.arange(len(errors)).repeat(errors[0].size))
    half_widths = np.broadcast_to(half_widths, errors.shape).ravel()
    scores = score_intervals(model.signature.uncertainty, "image", samples, half_widths)
    return {f"Intervals: {key.removeprefix('image_')}": x for key, x in scores.items()}


def measure_speed(name: str) -> Cells:
    """Return each method's median time for one image of the problem `name`, after a first call."""
    methods = {WIENER: peers.create_wiener_filter(0.02)} if name == "deblur" else {}
    methods[TV] = peers.create_tv_solver(name)
    methods[NETWORK], _ = peers.load_network(name, MINUTES.value)
    methods[OURS] = bind_model(load_model(name))
    examples, cells = PROBLEMS[name].load_examples(is_validation=True), {}
    for label, predict in methods.items():
        times = []
        for index in range(1 + TIMED_IMAGE_COUNT):
            predict(examples.get_slice(index, 1))
            times.append(time.perf_counter())
        cells[f"{label}: time per image (ms)"] = 1000 * float(np.median(np.diff(times)))
    return cells


def measure_operators(name: str) -> Cells:
    """Return the relative difference between the renderer of problem `name` and deepinv's."""
    error = peers.compare_operators(PROBLEMS[name], crop_centre(read_large_photos(name)[0], 129))
    return {"Renderer's largest difference from deepinv's, over the peak": f"{error:.0e}"}


PARTS: dict[str, Callable[[str], Cells]] = {
    "operators": measure_operators,
    "classical": measure_classical,
    "network": measure_network,
    "ours": measure_ours,
    "sizes": measure_sizes,
    "intervals": measure_intervals,
    "speed": measure_speed,
}
TASKS = flags.DEFINE_list("tasks", list(PROBLEMS), "The problems to measure.")
SELECTED_PARTS = flags.DEFINE_list("parts", list(PARTS), "The parts to measure, unless they exist.")
flags.register_validator(TASKS, {*PROBLEMS}.issuperset, f"choose from {', '.join(PROBLEMS)}")
flags.register_validator(SELECTED_PARTS, {*PARTS}.issuperset, f"choose from {', '.join(PARTS)}")


def get_part_path(name: str, part: str) -> Path:
    """Return the file of the cells of `part` for the problem `name`."""
    is_trained = part not in ("operators", "classical")
    return get_result_path(name, f"{part}{f'_{MINUTES.value:g}min' * is_trained}.json")


def read_column(name: str) -> Cells:
    """Return all measured cells of the problem `name`, with our margins over the best peer."""
    cells: Cells = {}
    for path in filter(Path.exists, (get_part_path(name, part) for part in PARTS)):
        cells |= json.loads(path.read_text())
    peer_scores = [cells.get(f"{label} (dB)") for label in (TV, NETWORK)]
    for label in (OURS, OURS_HALFWAY) if all(peer_scores) else ():
        if score := cells.get(f"{label} (dB)"):
            cells[f"{label}, minus the best of deepinv (dB)"] = f"{score - max(peer_scores):+.2f}"
    return cells


def save_figure(name: str) -> None:
    """Save the first examples of the problem `name`, with the latest results of each method."""
    paths = {x: get_result_path(name, f"images_{x}.npy") for x in (WIENER, TV, NETWORK, OURS)}
    rows = {label: np.load(path) for label, path in paths.items() if path.exists()}
    truth = PROBLEMS[name].load_examples(VALIDATE.value).truth[:FIGURE_COLUMNS]
    save_image_grid(rows | {"Truth": truth}, f"forward_models_{name}.png")


def main() -> None:
    """Measure the selected parts, save a figure for each selected task, and print the table."""
    for name in TASKS.value:
        for part in SELECTED_PARTS.value:
            if not (path := get_part_path(name, part)).exists():
                write_atomically(path, json.dumps(PARTS[part](name)).encode())
        save_figure(name)
    rows: dict[str, Cells] = {}
    for name in PROBLEMS:
        for label, cell in read_column(name).items():
            rows.setdefault(label, {})[name] = cell
    print_table(rows, list(PROBLEMS))


if __name__ == "__main__":
    run_experiment(main)
