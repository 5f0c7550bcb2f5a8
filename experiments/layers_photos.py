"""Cutting objects out of real photos: pets and ECSSD, with and without prompts, beside GrabCut.

Prompts are simulated from the true mask. The box is its bounding box. Each point is the pixel that
lies deepest in the method's present error, so the first is the deepest pixel of the object.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from common import (
    DATA_DIR,
    VALIDATE,
    RunSpec,
    get_output_path,
    print_table,
    run_experiment,
    save_image_grid,
)
from scipy.ndimage import distance_transform_edt

import imagine_jax
from imagine_jax.data.adversarial.figure_ground import MASK_ROLE, LabelledPhotos
from imagine_jax.data.benchmarks import salient_objects
from imagine_jax.data.benchmarks.registry import get_benchmark_directory
from imagine_jax.evaluation.adversarial.figure_ground import compute_metrics, reduce_metrics
from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics
from imagine_jax.evaluation.gallery import make_thumbnail
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.inference.predictor import PredictFunction
from imagine_jax.inference.tiling import compute_bounding_box
from imagine_jax.inference.value_inputs import Point
from imagine_jax.io.images import read_image
from imagine_jax.recipes import layers
from imagine_jax.recipes.layers.evaluation import run_grabcut
from imagine_jax.recipes.model import untrained

GRABCUT, UNTRAINED = "grabcut", "untrained"
WORST_COUNT, THUMBNAIL_PX = 10, 192


class Row(NamedTuple):
    """One row of the table.

    Attributes:
        label: Its first cell.
        photos: The photos that are scored: `pets` or `ecssd`.
        method: `UNTRAINED`, `GRABCUT`, or the benchmark that the model is trained on.
        has_box: Whether the method receives the object's box.
        point_count: The number of points that it receives.
    """

    label: str
    photos: str
    method: str
    has_box: bool = False
    point_count: int = 0


ROWS = {
    "pets": Row("Pets, unpaired", "pets", "pets"),
    "pets_untrained": Row("Pets, untrained", "pets", UNTRAINED),
    "duts": Row("ECSSD, unpaired from DUTS", "ecssd", "duts"),
    "untrained": Row("ECSSD, untrained", "ecssd", UNTRAINED),
    "duts_box": Row("ECSSD, from DUTS, with the box", "ecssd", "duts", has_box=True),
    "untrained_box": Row("ECSSD, untrained, with the box", "ecssd", UNTRAINED, has_box=True),
    "duts_point": Row("ECSSD, from DUTS, with 1 point", "ecssd", "duts", point_count=1),
    "untrained_point": Row("ECSSD, untrained, with 1 point", "ecssd", UNTRAINED, point_count=1),
    "duts_points": Row("ECSSD, from DUTS, with 3 points", "ecssd", "duts", point_count=3),
    "untrained_points": Row("ECSSD, untrained, with 3 points", "ecssd", UNTRAINED, point_count=3),
}
ROW_NAMES = flags.DEFINE_list("rows", list(ROWS), "The rows of the table.")
flags.register_validator(ROW_NAMES, {*ROWS}.issuperset, f"choose from {', '.join(ROWS)}")
SPLIT = flags.DEFINE_enum("split", "val", ["val", "test"], "The photos to score.")
flags.register_multi_flags_validator(
    [SPLIT, VALIDATE], lambda x: x["split"] == "val" or not x["validate"], "choose one split"
)
MAX_IMAGES = flags.DEFINE_integer("max_images", 1000, "The most photos in a row.", 1)
HAS_BASELINE = flags.DEFINE_bool("grabcut", True, "Score GrabCut with the same prompts.")
WORKDIRS = {
    name: flags.DEFINE_string(
        f"{name}_workdir", None, f"Score this model, and do not train configs/layers_{name}.py."
    )
    for name in layers.PHOTO_BENCHMARKS
}


@cache
def load_method(name: str) -> PredictFunction:
    """Return the method `name` of a `Row`, without texture, and train it first if necessary."""
    if name == GRABCUT:
        return run_grabcut
    if name == UNTRAINED:
        config = layers.defaults()
        config.texture.enabled = False
        return untrained(config)
    if not (workdir := WORKDIRS[name].value):
        # `validate` does not change the training data, and keeps the run off the test split.
        run = RunSpec(f"layers_{name}", {"validate": True})
        run.train_and_evaluate()
        workdir = run.workdir
    return imagine_jax.load(workdir, texture=False)


@cache
def load_photos(name: str) -> list[EvaluationExample]:
    """Return the photos of --split in the data set `name`, with their true alpha."""
    scan = salient_objects.scan_pets_evaluation if name == "pets" else salient_objects.scan_ecssd
    photos: LabelledPhotos = scan(
        get_benchmark_directory(DATA_DIR.value, name), SPLIT.value == "val"
    )
    return [
        EvaluationExample(
            {"image": dequantise_image(read_image(file.path).pixels)},
            {"alpha": photos.read_alpha(file.paired_paths[MASK_ROLE])},
            path=file.path,
        )
        for file in subsample_evenly(photos.test, MAX_IMAGES.value)
    ]


def simulate_point(truth: np.ndarray, mask: np.ndarray) -> Point:
    """Return the pixel deepest in the region that `mask` misses of `truth`, or adds to it."""
    errors = truth & ~mask, mask & ~truth
    depths = sum(distance_transform_edt(np.pad(error, 1))[1:-1, 1:-1] for error in errors)
    y, x = np.unravel_index(np.argmax(depths), truth.shape)
    return int(x), int(y), bool(truth[y, x])


def predict_mask(row: Row, example: EvaluationExample) -> np.ndarray:
    """Return the mask that the method of `row` finds in `example`, given the prompts of `row`."""
    truth = example.truth["alpha"][..., 0] > 0.5

    def run_method(**prompts: Any) -> np.ndarray:
        return load_method(row.method)(**example.inputs, **prompts)["alpha"][..., 0] > 0.5

    if row.has_box:
        rows, columns = compute_bounding_box(truth, margin=0)
        return run_method(box=(columns.start, rows.start, columns.stop, rows.stop))
    if not row.point_count:
        return run_method()
    points, mask = [], np.zeros_like(truth)
    for _ in range(row.point_count):
        if (mask != truth).any():
            points.append(simulate_point(truth, mask))
            mask = run_method(points=points)
    return mask


@cache
def score_row(row: Row) -> tuple[list[np.ndarray], list[Metrics]]:
    """Return the mask and the metrics of each photo of `row`."""
    examples = load_photos(row.photos)
    masks = [predict_mask(row, example) for example in examples]
    predictions = ({"alpha": np.float32(mask[..., None])} for mask in masks)
    return masks, list(map(compute_metrics, predictions, examples))


def save_worst_photos(name: str, masks: Sequence[np.ndarray], metrics: Sequence[Metrics]) -> None:
    """Plot the photos with the lowest IoU in `metrics` for the row `name`, with their `masks`."""
    indices = np.argsort([x["iou"] for x in metrics])[:WORST_COUNT]
    examples = [load_photos(ROWS[name].photos)[index] for index in indices]
    images: Mapping[str, list[np.ndarray]] = {
        "Photo": [x.inputs["image"] for x in examples],
        "Truth": [x.truth["alpha"] for x in examples],
        "Result": [masks[index] for index in indices],
    }
    file_name = f"layers_worst_{name}_{SPLIT.value}.png"
    grid = {label: [make_thumbnail(x, THUMBNAIL_PX) for x in row] for label, row in images.items()}
    save_image_grid(grid, file_name)
    scores = (
        f"{x.path.stem} {metrics[i]['iou']:.2f}" for x, i in zip(examples, indices, strict=True)
    )
    print(f"{get_output_path(file_name)}: {', '.join(scores)}")


def main() -> None:
    table = {}
    for name in ROW_NAMES.value:
        row = ROWS[name]
        masks, metrics = score_row(row)
        save_worst_photos(name, masks, metrics)
        table[row.label] = {**reduce_metrics(metrics), "photos": len(masks)}
        if HAS_BASELINE.value:
            _, baseline_metrics = score_row(row._replace(label="", method=GRABCUT))
            scores = reduce_metrics(baseline_metrics)
            table[row.label] |= {f"{GRABCUT}_{key}": value for key, value in scores.items()}
    print_table(table, ("iou", "boundary_f", "grabcut_iou", "grabcut_boundary_f", "photos"))


if __name__ == "__main__":
    run_experiment(main)
