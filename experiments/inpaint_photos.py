"""In-painting photos with texture, against Telea, PyPatchMatch and MI-GAN's published results.

No method sees the truth inside a hole, and every result is rounded to 8 bits. The feature distance
depends on the number of holes, so it is comparable only within one table.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from absl import flags
from common import (
    DATA_DIR,
    VALIDATE,
    RunSpec,
    load_examples,
    print_table,
    run_experiment,
    save_image_grid,
)
from feature_distance import compute_frechet_distance, extract_hole_features
from hole_masks import HOLE_SAMPLERS, sample_holes
from inpainting_methods import (
    Hole,
    Photo,
    erase_hole,
    fill_with_patchmatch,
    fill_with_telea,
    read_photo,
    run_method,
)
from ml_collections import ConfigDict

import imagine_jax
from imagine_jax.evaluation.adversarial import inpainting
from imagine_jax.evaluation.evaluator import EvaluationExample, Scores, average_metrics
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.inference.predictor import PredictFunction
from imagine_jax.recipes import inpaint
from imagine_jax.recipes.model import untrained
from imagine_jax.storage.saved_model import get_parameters

PART_NAMES = *HOLE_SAMPLERS, "places2", "flowers"
PARTS = flags.DEFINE_list("parts", list(PART_NAMES), "The tables to print.")
flags.register_validator(PARTS, {*PART_NAMES}.issuperset, f"choose from {', '.join(PART_NAMES)}")
MAX_IMAGES = flags.DEFINE_integer("max_images", 1000, "The most images in a table.", 1)
TRAINED = flags.DEFINE_bool("trained", True, "Include a trained model in the tables of photos.")
PHOTOS_WORKDIR = flags.DEFINE_string(
    "photos_workdir", None, "Score this model, and do not train configs/inpaint_photos.py."
)
FLOWERS_WORKDIR = flags.DEFINE_string(
    "flowers_workdir", None, "Score this model on its held-out split, and train none on flowers."
)

PHOTOS_RUN = RunSpec("inpaint_photos")
FLOWERS_RUN = RunSpec("inpaint", data_paths={"memory.image": "flowers"})
SCORE_NAMES = "hole_psnr", "feature_distance", "texture_ratio"
FIGURE_COLUMNS = 7

Methods = Mapping[str, PredictFunction]


def prepare_workdir(run: RunSpec, workdir: str | None) -> Path:
    """Return `workdir` if it is set, and otherwise train `run` and return its workdir."""
    if workdir:
        return Path(workdir)
    run.train_and_evaluate()
    return run.workdir


def load_untrained_methods() -> Methods:
    """Return the methods that need no training."""
    return {
        "Telea": fill_with_telea,
        "Smooth fill": inpainting.fill_smoothly,
        "PyPatchMatch": fill_with_patchmatch,
        "Untrained": untrained(inpaint.defaults()),
    }


def load_trained_methods(workdir: Path) -> Methods:
    """Return the model in `workdir`: its network alone, and with each source of texture."""
    model = imagine_jax.load(workdir, texture=True)
    methods = {"Trained, mean": imagine_jax.load(workdir, texture=False), "Trained": model}
    if (parameters := get_parameters(model.saved)).keys() == model.saved.arrays.keys():
        logging.warning("%s stores no memories, so its texture is the photo's alone", workdir)
        return methods
    saved = model.saved._replace(arrays=parameters)
    return methods | {"Trained, no memories": dataclasses.replace(model, saved=saved)}


def score_results(
    results: Mapping[str, Sequence[Photo]], photos: Sequence[Photo], holes: Sequence[Hole]
) -> dict[str, Scores]:
    """Return the scores of each method's `results` against `photos`, inside `holes`."""

    def extract_features(images: Sequence[Photo]) -> np.ndarray:
        return np.concatenate(list(map(extract_hole_features, images, holes)))

    examples = [
        EvaluationExample({"hole": hole}, {"image": photo})
        for photo, hole in zip(photos, holes, strict=True)
    ]
    table, true_features = {}, extract_features(photos)
    for label, images in results.items():
        pairs = zip(images, examples, strict=True)
        rows = [inpainting.compute_metrics({"image": image}, example) for image, example in pairs]
        table[label] = scores = average_metrics([row["scalars"] for row in rows])
        scores["texture_ratio"] = inpainting.average_texture_ratios(rows)
        # With fewer cells than channels, the covariances are singular.
        if len(true_features) > true_features.shape[1]:
            features = extract_features(images)
            scores["feature_distance"] = compute_frechet_distance(features, true_features)
    return table


def report_comparison(
    name: str,
    methods: Methods,
    photos: Sequence[Photo],
    holes: Sequence[Hole],
    stored_results: Mapping[str, Sequence[Photo]] = {},
) -> None:
    """Print the table `name` of `methods` and `stored_results`, and save a figure of them."""
    results = {
        label: [run_method(predict, *pair) for pair in zip(photos, holes, strict=True)]
        for label, predict in methods.items()
    } | stored_results
    print(f"\n{name}: {len(photos)} images, of which holes cover {np.mean(holes):.1%}\n")
    print_table(score_results(results, photos, holes), SCORE_NAMES)
    rows = {"Input": list(map(erase_hole, photos, holes)), **results, "Truth": photos}
    columns = {label: subsample_evenly(row, FIGURE_COLUMNS) for label, row in rows.items()}
    save_image_grid(columns, f"inpaint_{name}.png")


def read_photos(*path_components: str) -> list[Photo]:
    """Return up to --max_images of the photos in `path_components`, below DATA/inpainting."""
    paths = sorted(Path(DATA_DIR.value, "inpainting", *path_components).iterdir())
    return [read_photo(path) for path in subsample_evenly(paths, MAX_IMAGES.value)]


def report_photos(part: str, methods: Methods) -> None:
    """Compare `methods` on `places2`, or on held-out photos with random holes of kind `part`."""
    if part == "places2":
        photos, masks, migan = (read_photos(part, name) for name in ("images", "masks", "migan"))
        holes = [mask[..., 0] == 0 for mask in masks]
        report_comparison(part, methods, photos, holes, {"MI-GAN": migan})
    else:
        photos = read_photos("val" if VALIDATE.value else "test")
        report_comparison(part, methods, photos, sample_holes(part, len(photos)))


def report_flowers() -> None:
    """Compare all methods on the held-out flowers, with ellipses and with the run's own holes."""
    model = imagine_jax.load(workdir := prepare_workdir(FLOWERS_RUN, FLOWERS_WORKDIR.value))
    dataset = model.recipe.load_dataset(ConfigDict(model.saved.config), model.saved.metadata)
    examples = load_examples(model.recipe.build_evaluator(model.saved, dataset))
    examples = subsample_evenly(examples, MAX_IMAGES.value)
    photos = [example.truth["image"] for example in examples]
    methods = {**load_untrained_methods(), **load_trained_methods(workdir)}
    holes_by_name = {
        "flowers_ellipses": sample_holes("ellipses", len(photos), len(photos[0])),
        "flowers_evaluation_holes": [example.inputs["hole"] for example in examples],
    }
    for name, holes in holes_by_name.items():
        report_comparison(name, methods, photos, holes)


def main() -> None:
    methods, photo_parts = load_untrained_methods(), [x for x in PARTS.value if x != "flowers"]
    if photo_parts and TRAINED.value:
        workdir = prepare_workdir(PHOTOS_RUN, PHOTOS_WORKDIR.value)
        methods = {**methods, **load_trained_methods(workdir)}
    for part in photo_parts:
        report_photos(part, methods)
    if "flowers" in PARTS.value:
        report_flowers()


if __name__ == "__main__":
    run_experiment(main)
