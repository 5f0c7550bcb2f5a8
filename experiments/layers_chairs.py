"""Separating chairs from scenes: a table, and Tung and Fragkiadaki's Figure 7."""

from collections.abc import Sequence

import cv2
import numpy as np
from common import RunSpec, print_table, run_experiment, save_image_grid, score_predictions

from imagine_jax import renderers
from imagine_jax.evaluation.adversarial.figure_ground import convert_for_display
from imagine_jax.evaluation.evaluator import EvaluationExample, Scores
from imagine_jax.evaluation.gallery import make_thumbnail
from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.inference.predictor import Arrays
from imagine_jax.recipes.layers.evaluation import render_examples

PAPER_CONFIG = "layers_chairs_paper"
RUNS = {
    "The paper's pre-training on 200 pairs, alone": RunSpec(
        PAPER_CONFIG, {"pretrain_steps": 10**9}
    ),
    "The paper's model": RunSpec(PAPER_CONFIG),
    "Ours": RunSpec("layers_chairs"),
}
TELEA_ALPHA_THRESHOLDS, TELEA_RADII = (0.5, 0.2, 0.0), (2, 3, 5)
FIGURE_COLUMNS = 14


def inpaint_telea(example: EvaluationExample, alpha_threshold: float, radius: int) -> Arrays:
    """Return the true cut-out of `example`, and a background in-painted by OpenCV at `radius`.

    The hole is where the true alpha exceeds `alpha_threshold`.
    """
    pixels = quantise_image(example.inputs["image"], np.uint8)
    hole = np.uint8(example.truth["alpha"] > alpha_threshold)
    background = cv2.inpaint(pixels, hole, radius, cv2.INPAINT_TELEA)
    return {**example.truth, "background": dequantise_image(background)}


def score_baselines(examples: Sequence[EvaluationExample]) -> dict[str, Scores]:
    """Score Telea's method at each alpha threshold, with the radius that is best on `examples`."""
    evaluator, table = RUNS["Ours"].build_evaluator(), {}

    def compute_psnr(alpha_threshold: float, radius: int) -> float:
        predictions = (inpaint_telea(example, alpha_threshold, radius) for example in examples)
        return score_predictions(evaluator, predictions, examples)["background_psnr"]

    for threshold in TELEA_ALPHA_THRESHOLDS:
        psnr = max(compute_psnr(threshold, radius) for radius in TELEA_RADII)
        table[f"Telea, given where the true alpha is above {threshold}"] = {"background_psnr": psnr}
    return table


def save_figure_7(examples: Sequence[EvaluationExample]) -> None:
    """Plot the true layers of `examples`, and those that two of the models predict."""
    rows = {"Input": [example.inputs["image"] for example in examples]}
    for label in ("The paper's model", "Ours"):
        model = RUNS[label].load_model()
        predictions = [model(**example.inputs) for example in examples]
        columns = list(map(convert_for_display, predictions))
        rows |= {f"{label}: {name}": [column[name] for column in columns] for name in columns[0]}
    rows["Ours: composite"] = list(map(renderers.composite, predictions))
    rows |= {f"True {name}": [x.truth[name] for x in examples] for name in ("alpha", "background")}
    save_image_grid({label: map(make_thumbnail, row) for label, row in rows.items()}, "figure7.png")


def main() -> None:
    table = {label: run.train_and_evaluate().scores for label, run in RUNS.items()}
    config, dataset = RUNS["Ours"].load_config(), RUNS["Ours"].load_dataset()
    examples = [load_example() for load_example in render_examples(config, dataset.evaluation, 0)]
    print_table(score_baselines(examples) | table, ("iou", "background_psnr", "rim_error"))
    save_figure_7(examples[:FIGURE_COLUMNS])


if __name__ == "__main__":
    run_experiment(main)
