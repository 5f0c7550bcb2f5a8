"""Intrinsic images of the MIT objects: a table, and Tung and Fragkiadaki's Figures 5 and 6."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from common import (
    RunSpec,
    get_output_path,
    print_table,
    run_experiment,
    save_image_grid,
    score_method,
    score_predictions,
)
from matplotlib.figure import Figure
from retinex import Retinex

from imagine_jax.data.benchmarks.mit import split_mit_objects
from imagine_jax.evaluation.adversarial.intrinsic import (
    assume_constant_shading,
    convert_for_display,
)
from imagine_jax.evaluation.adversarial.memories import render_comparison
from imagine_jax.evaluation.evaluator import MODEL, EvaluationExample, EvaluationResult, Scores
from imagine_jax.evaluation.gallery import build_gallery
from imagine_jax.inference.predictor import Arrays
from imagine_jax.recipes.intrinsic.evaluation import load_mit_example

PAPER_CONFIG, OUR_CONFIG = "intrinsic_mit_paper", "intrinsic_mit"
RUNS = {
    "The paper's model, own object retrievable": RunSpec(
        PAPER_CONFIG, {"retrieval.exclude_own": False}
    ),
    "The paper's model": RunSpec(PAPER_CONFIG),
    "The paper's model, whole-image discriminators": RunSpec(
        PAPER_CONFIG, {"discriminator.whole_image": True}
    ),
    "Paired oracle": RunSpec(OUR_CONFIG, {"benchmark": "mit_paired", "pretrain_steps": 10**9}),
    "Ours": RunSpec(OUR_CONFIG),
}
SCORE_NAMES = [
    f"{prefix}{name}" for prefix in ("", "mean_") for name in ("albedo_mse", "shading_mse", "lmse")
]
LAYER_NAMES = "albedo", "shading"
# The candidate pairs of a brightness and a colour threshold.
RETINEX_GRID = list(itertools.product((0.1, 0.2, 0.4, 0.8, 1.6), (0.01, 0.02, 0.04, 0.08, 0.16)))


def assume_grey_shading(image: np.ndarray, valid: np.ndarray) -> Arrays:
    """Return the greyscale of `image` as the shading, whether or not a pixel is `valid`."""
    shading = image.mean(axis=-1, keepdims=True) + 1e-9
    return {"albedo": image / shading, "shading": shading}


def score_baselines(
    train_examples: Sequence[EvaluationExample], test_examples: Sequence[EvaluationExample]
) -> dict[str, Scores]:
    """Score each baseline on `test_examples`. Retinex is tuned for LMSE on `train_examples`."""
    evaluator = RUNS["Ours"].build_evaluator()
    solvers = [Retinex(**example.inputs) for example in train_examples]

    def compute_train_lmse(thresholds: tuple[float, float]) -> float:
        predictions = (solve(*thresholds) for solve in solvers)
        return score_predictions(evaluator, predictions, train_examples)["lmse"]

    thresholds = min(RETINEX_GRID, key=compute_train_lmse)
    methods = {
        "Constant shading": assume_constant_shading,
        "Shading is the grey image": assume_grey_shading,
        f"Colour Retinex at {thresholds}": lambda **inputs: Retinex(**inputs)(*thresholds),
    }
    return {label: score_method(evaluator, x, test_examples) for label, x in methods.items()}


def save_figure_5(examples: Sequence[EvaluationExample]) -> None:
    """Plot the true layers of `examples`, and those that three of the models predict."""
    rows: dict[str, np.ndarray] = {}
    for label in ("The paper's model", "Paired oracle", "Ours"):
        model = RUNS[label].load_model()
        columns = [
            render_comparison(convert_for_display, example, {MODEL: model(**example.inputs)})
            for example in examples
        ]
        thumbnails = build_gallery(label, columns).rows
        rows.setdefault("Input", thumbnails["input"])
        rows |= {f"{label}: {name}": thumbnails[f"imagined {name}"] for name in LAYER_NAMES}
    rows["Ours: product"] = thumbnails["imagined product"]
    rows |= {f"True {name}": thumbnails[f"true {name}"] for name in LAYER_NAMES}
    save_image_grid(rows, "figure5.png")


def save_figure_6(results: Mapping[str, EvaluationResult]) -> None:
    """Plot the held-out albedo error during training, for the paper's models in `results`."""
    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.add_subplot(xlabel="step", ylabel="albedo MSE on held-out objects", yscale="log")
    for label, result in results.items():
        if RUNS[label].config_name == PAPER_CONFIG:
            axes.plot(*np.transpose(result.curves["held_out/albedo_mse"]), ".-", label=label)
    axes.legend(fontsize=8)
    figure.savefig(get_output_path("figure6.png"), dpi=120)


def main() -> None:
    results = {label: run.train_and_evaluate() for label, run in RUNS.items()}
    config = RUNS["Ours"].load_config()
    train_examples, test_examples = (
        [load_mit_example(config, name) for name in names] for names in split_mit_objects(config)
    )
    table = score_baselines(train_examples, test_examples)
    print_table(table | {label: result.scores for label, result in results.items()}, SCORE_NAMES)
    save_figure_5([*train_examples[:3], *test_examples])
    save_figure_6(results)


if __name__ == "__main__":
    run_experiment(main)
