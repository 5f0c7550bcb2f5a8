"""The coverage and the width of the 90% intervals of each prior.

Each run is scored on its held-out examples, by cross-validation, and then with its stored
calibration on whole photos from another source. A figure shows the half-widths beside the errors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from absl import flags
from common import DATA_DIR, VALIDATE, RunSpec, print_table, run_experiment, save_image_grid
from hole_masks import HOLE_SAMPLERS

import imagine_jax
from imagine_jax.evaluation.evaluator import (
    EvaluationExample,
    ExampleLoader,
    Scores,
    evaluate_model,
)
from imagine_jax.evaluation.gallery import make_thumbnail
from imagine_jax.image.conversion import convert_channels, dequantise_image
from imagine_jax.imagination import Task
from imagine_jax.io.images import read_image
from imagine_jax.io.masks import read_matte
from imagine_jax.recipes import superres
from imagine_jax.recipes.model import Model
from imagine_jax.recipes.uncertainty import score_held_out_intervals

SCORE_NAMES = "coverage", "half_width", "constant_half_width"
FIGURE_COLUMNS, FIGURE_PX = 5, 320
MAX_PHOTOS = 30
SHORT_RUN = {"steps": 300, "optimiser.average_decay": 0.98}
# These are no true layers, but they give more held-out images than the ten objects of MIT.
INTRINSIC_MEMORIES = {"memory.albedo": "duts/images", "memory.shading": "yale_b"}


def list_photos(pattern: str) -> list[Path]:
    """Return some files that match `pattern` below --data_dir, where {} stands for the split."""
    pattern = pattern.format("val" if VALIDATE.value else "test")
    return sorted(Path(DATA_DIR.value).glob(pattern))[:MAX_PHOTOS]


def read_photo(path: Path, channel_count: int = 3) -> np.ndarray:
    """Return the image at `path` in 0..1, with `channel_count` channels."""
    return convert_channels(dequantise_image(read_image(path).pixels), channel_count)


def list_task_examples(task: Task, paths: Sequence[Path], side: int = 320) -> list[ExampleLoader]:
    """Return a measurement by `task`, which has one layer, of each photo in `paths`.

    The truth is the photo's top-left square of `side` pixels, at its own resolution.
    """
    (layer,) = task.layers

    @jax.jit
    def measure_layer(values: jax.Array, index: int) -> dict[str, jax.Array]:
        parameter_key, noise_key = jax.random.split(jax.random.key(index))
        parameters = task.draw_parameters(parameter_key, (side, side))
        measurement = task.measure(noise_key, {layer.name: values}, parameters)
        return {task.input_name: measurement, **parameters}

    def load_example(index: int) -> EvaluationExample:
        photo = read_photo(paths[index], layer.channels)[:side, :side]
        truth = task.denormalise_layers({layer.name: photo})
        return EvaluationExample(jax.device_get(measure_layer(truth[layer.name], index)), truth)

    return [partial(load_example, index) for index in range(len(paths))]


def list_hole_examples(kind: str) -> list[ExampleLoader]:
    """Return 320x320 photos of BSDS, each with a hole of `kind`."""

    def load_example(index: int, path: Path) -> EvaluationExample:
        photo = read_photo(path)[:320, :320]
        hole = HOLE_SAMPLERS[kind](np.random.default_rng(index), len(photo))
        return EvaluationExample(
            {"image": photo * ~hole[..., None], "hole": hole}, {"image": photo}
        )

    return [partial(load_example, *x) for x in enumerate(list_photos("bsds/images/{}/*.jpg"))]


def list_mask_examples() -> list[ExampleLoader]:
    """Return photos of ECSSD, with the masks of their salient objects."""

    def load_example(path: Path) -> EvaluationExample:
        (mask_path,) = (path.parent.parent / "masks").glob(f"{path.stem}.*")
        inputs = {"image": read_photo(path), "skips_texture": True}
        return EvaluationExample(inputs, {"alpha": read_matte(mask_path)})

    return [partial(load_example, path) for path in list_photos("ecssd/{}/images/*")]


def score_examples(model: Model, examples: Sequence[ExampleLoader]) -> Scores:
    """Return the scores on `examples` of `model`, which was loaded with `uncertainty=True`.

    They use the stored calibration, so the examples must not be its run's held-out images.
    """
    evaluator = model.recipe.build_evaluator(model.saved, None)
    return evaluate_model(evaluator._replace(baselines={}), examples).scores


def tabulate_scores(label: str, scores: Scores) -> dict[str, Scores]:
    """Return a row, named with `label`, for each output that has intervals in `scores`."""
    names = [key.removesuffix("_coverage") for key in scores if key.endswith("_coverage")]
    return {f"{label}: {n}": {key: scores[f"{n}_{key}"] for key in SCORE_NAMES} for n in names}


def save_figure(model: Model, examples: Sequence[ExampleLoader], file_name: str) -> None:
    """Save the outputs of `model` for a few `examples`, with their errors and half-widths."""
    rows: dict[str, list[np.ndarray]] = {}
    for example in (load_example() for load_example in examples[:FIGURE_COLUMNS]):
        outputs = model(**{n: x for n, x in example.inputs.items() if n in model.signature.inputs})
        truth = model.signature.uncertainty.align_truth(outputs, example.truth)
        for name in (name for name in truth if f"{name}_uncertainty" in outputs):
            half_widths = outputs[f"{name}_uncertainty"]
            error = np.nan_to_num(np.abs(outputs[name] - truth[name]).mean(-1, keepdims=True))
            images = {"": outputs[name], "error": error, "half-width": half_widths}
            for label, image in images.items():
                scaled = image / half_widths.max() if label else image
                rows.setdefault(f"{name} {label}", []).append(make_thumbnail(scaled, FIGURE_PX))
    save_image_grid(rows, file_name)


class Part(NamedTuple):
    """A run, and functions that list examples from other sources than its training data."""

    run: RunSpec
    list_examples: dict[str, Callable[[], list[ExampleLoader]]]


PARTS = {
    "superres": Part(
        RunSpec("superres", SHORT_RUN, data_paths={"memory.image": "bsds/images/train"}),
        {"BSDS": lambda: list_task_examples(superres.TASK, list_photos("bsds/images/{}/*.jpg"))},
    ),
    "inpaint": Part(
        RunSpec("inpaint_photos"),
        {f"BSDS with {kind}": partial(list_hole_examples, kind) for kind in HOLE_SAMPLERS},
    ),
    "intrinsic": Part(RunSpec("intrinsic", SHORT_RUN, data_paths=INTRINSIC_MEMORIES), {}),
    "intrinsic_mit": Part(RunSpec("intrinsic_mit", SHORT_RUN), {}),
    "layers": Part(RunSpec("layers_pets", {"validate": True}), {"ECSSD": list_mask_examples}),
}
SELECTED_PARTS = flags.DEFINE_list("parts", list(PARTS), "The priors to measure.")
flags.register_validator(SELECTED_PARTS, {*PARTS}.issuperset, f"choose from {', '.join(PARTS)}")


def main() -> None:
    """Train each selected run, print the table, and save the figures."""
    rows = {}
    for name in SELECTED_PARTS.value:
        run, list_examples = PARTS[name]
        result = run.train_and_evaluate()
        model = imagine_jax.load(run.workdir, uncertainty=True)
        scores = score_held_out_intervals(model.signature.uncertainty, result)
        rows |= tabulate_scores(f"{name}, held out", scores)
        example_sets = {label: list_set() for label, list_set in list_examples.items()}
        for label, examples in example_sets.items():
            rows |= tabulate_scores(f"{name}, {label}", score_examples(model, examples))
        shown = next(iter(example_sets.values()), None)
        shown = shown or run.build_evaluator().list_examples("test", 0)
        save_figure(model, shown, f"uncertainty_{name}.png")
    print_table(rows, SCORE_NAMES)


if __name__ == "__main__":
    run_experiment(main)
