"""The effect of the CRF and of bilateral upsampling on `layers` and `intrinsic` at large sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import cv2
import jax
import numpy as np
from absl import flags
from common import (
    RunSpec,
    print_table,
    run_experiment,
    save_image_grid,
    score_method,
    score_predictions,
)

from imagine_jax.data.adversarial.cutouts import ObjectPlacement, paste_cutout
from imagine_jax.data.benchmarks.mit import MIT_TEST_OBJECTS, MIT_TRAIN_OBJECTS
from imagine_jax.data.records import Records
from imagine_jax.evaluation.evaluator import EvaluationExample
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.image.conversion import convert_channels, dequantise_image, split_alpha
from imagine_jax.inference.predictor import Arrays
from imagine_jax.recipes.intrinsic.evaluation import load_mit_example
from imagine_jax.recipes.model import Model

USE_TRAINING_DATA = flags.DEFINE_bool(
    "seen", False, "Score the training data, on which the refinement parameters were selected."
)
INTRINSIC_RUN, LAYERS_RUN = RunSpec("intrinsic_mit"), RunSpec("layers_chairs")
# The number of composites of each size in pixels.
COMPOSITE_COUNTS = {128: 200, 1024: 20}
# The values of `config.edges` for `layers`.
REFINEMENTS = {
    "Neither": {"crf": False, "upsample": False},
    "CRF": {"crf": True, "upsample": False},
    "CRF and bilateral upsampling": {"crf": True, "upsample": True},
}
# `intrinsic` downsamples a photo of 12 megapixels by about this factor.
DOWNSAMPLING_FACTOR = 5
FIGURE_COLUMNS = 6

_paste_cutout = jax.jit(paste_cutout, static_argnums=(2, 3))


def override_model(model: Model, edges: Mapping[str, bool], **metadata: int) -> Model:
    """Return `model` with `edges` as its `config.edges`, and with `metadata` added."""
    saved = model.saved._replace(
        config={**model.saved.config, "edges": edges}, metadata={**model.saved.metadata, **metadata}
    )
    return replace(model, saved=saved)


def render_composites(
    memory: Mapping[str, Records], placement: ObjectPlacement, size: int, count: int
) -> Iterator[EvaluationExample]:
    """Yield `count` composites of `size` pixels, of a chair from `memory` within `placement`.

    The records have 128 pixels. If they are upsampled, the alpha is sharpened by the same factor.
    """
    rng = np.random.default_rng(0)
    chairs, scenes = (
        dequantise_image(memory[name]["image"][rng.integers(len(memory[name]), size=count)])
        for name in ("foreground", "background")
    )
    for seed, (chair, scene) in enumerate(zip(chairs, scenes, strict=True)):
        cutout = np.asarray(_paste_cutout(jax.random.key(seed), chair, size, placement))
        premultiplied_colours, alpha = split_alpha(cutout)
        foreground = premultiplied_colours / np.maximum(alpha, 1e-3)
        alpha = np.clip(0.5 + (alpha - 0.5) * max(size / len(scene), 1), 0, 1)
        interpolation = cv2.INTER_AREA if size < len(scene) else cv2.INTER_CUBIC
        background = cv2.resize(scene, (size, size), interpolation=interpolation).clip(0, 1)
        truth = {"alpha": alpha, "foreground": foreground, "background": background}
        yield EvaluationExample({"image": alpha * foreground + (1 - alpha) * background}, truth)


def compare_layers_refinements() -> None:
    """Print the scores of `layers` with each of `REFINEMENTS`, and plot its alphas."""
    model, dataset = LAYERS_RUN.load_model(), LAYERS_RUN.load_dataset()
    memory = dataset.train if USE_TRAINING_DATA.value else dataset.evaluation
    placement = ObjectPlacement(**model.saved.config["object"])
    evaluator, table, rows = LAYERS_RUN.build_evaluator(dataset), {}, {}
    for size, count in COMPOSITE_COUNTS.items():
        examples = list(render_composites(memory, placement, size, count))
        rows["Input"] = [x.inputs["image"] for x in subsample_evenly(examples, FIGURE_COLUMNS)]
        for label, edges in REFINEMENTS.items():
            if edges["upsample"] and size < max(COMPOSITE_COUNTS):
                continue  # The CRF runs at the full size, so there is nothing to upsample.
            predict = override_model(model, edges)
            predictions = [predict(**example.inputs) for example in examples]
            alphas = [prediction["alpha"] for prediction in predictions]
            errors = np.subtract(alphas, [example.truth["alpha"] for example in examples])
            scores = score_predictions(evaluator, predictions, examples)
            table[f"{size} pixels: {label}"] = scores | {"alpha_error": np.abs(errors).mean()}
            rows[label] = [convert_channels(x, 3) for x in subsample_evenly(alphas, FIGURE_COLUMNS)]
    print_table(table, ("iou", "alpha_error", "rim_error", "background_psnr"))
    save_image_grid(rows, "bridges.png")


def compare_intrinsic_upsampling() -> None:
    """Print the scores of `intrinsic` at a reduced working size with each upsampling method."""
    model, config = INTRINSIC_RUN.load_model(), INTRINSIC_RUN.load_config()
    names = MIT_TRAIN_OBJECTS if USE_TRAINING_DATA.value else MIT_TEST_OBJECTS
    examples = [load_mit_example(config, name) for name in names]
    evaluator = INTRINSIC_RUN.build_evaluator()

    def decompose_downsampled(is_bilateral: bool, image: np.ndarray, valid: np.ndarray) -> Arrays:
        working_size = max(image.shape) // DOWNSAMPLING_FACTOR
        predict = override_model(model, {"upsample": is_bilateral}, working_size=working_size)
        return predict(image=image, valid=valid)

    methods = {
        "Bilinear": partial(decompose_downsampled, False),
        "Bilateral": partial(decompose_downsampled, True),
        "Not shrunk": model,
    }
    table = {label: score_method(evaluator, x, examples) for label, x in methods.items()}
    print_table(table, ("albedo_mse", "shading_mse", "lmse"))


def main() -> None:
    for run in (INTRINSIC_RUN, LAYERS_RUN):
        if not run.workdir.exists():
            run.train_and_evaluate()
    compare_intrinsic_upsampling()
    compare_layers_refinements()


if __name__ == "__main__":
    run_experiment(main)
