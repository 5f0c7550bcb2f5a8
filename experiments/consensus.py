"""Consensus against plain message passing and the predictors alone, on the paper's three models.

With --validate, the face model is cross-validated on four folds of the training people.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from absl import flags
from common import (
    VALIDATE,
    RunSpec,
    average_tables,
    get_output_path,
    print_table,
    run_experiment,
)
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from imagine_jax.data.probabilistic.problems import Problems
from imagine_jax.evaluation.evaluator import EvaluationResult, Scores, evaluate_model
from imagine_jax.recipes.consensus.dataset import load_held_out_problems
from imagine_jax.recipes.consensus.evaluation import build_evaluator, create_example
from imagine_jax.recipes.consensus.predictor import OPTIONS_KEY, ConsensusInference

# The scores to plot for each model.
PLOTTED_SCORES = {
    "circle": ["centre_error"],
    "square": ["centre_error"],
    "face": ["light_error_degrees", "reflectance_rmse"],
}
# The colour of each method's curves.
COLOURS = {
    "plain": "C0",
    "consensus, once": "C1",
    "consensus, kept": "C2",
    "predictor": "C3",
    "centroid": "C4",
}
# On faces, plain VMP is most accurate with a much larger noise sigma than consensus is.
PLAIN_SIGMA = 0.1
FOLD_COUNT = 4

MODEL_NAMES = flags.DEFINE_list(
    "models", list(PLOTTED_SCORES), "The models to run. Only `face` needs --data_dir."
)


def score_plain_variant(run: RunSpec) -> Scores:
    """Score plain message passing with `PLAIN_SIGMA`, on the held-out problems of `run`."""
    saved = run.load_model().saved
    options = {**saved.metadata[OPTIONS_KEY], "sigma": PLAIN_SIGMA}
    saved = saved._replace(metadata={**saved.metadata, OPTIONS_KEY: options})
    evaluator = build_evaluator(saved, run.load_dataset())
    return evaluate_model(evaluator, evaluator.list_examples("test", 0)).baseline_scores["plain"]


def score_transposed_squares(run: RunSpec) -> Scores:
    """Score consensus on the held-out squares of `run`, transposed and flipped on both axes."""
    inference = ConsensusInference(run.load_model().saved)
    observed, truth, *_ = load_held_out_problems(inference, people=(), seed=0)
    truth = {**truth, "centre": inference.options.size - 1 - truth["centre"][:, ::-1]}
    example = create_example(Problems(observed.swapaxes(1, 2)[:, ::-1, ::-1], truth))
    evaluator = run.build_evaluator()._replace(baselines={})
    return evaluate_model(evaluator, [lambda: example]).scores


def build_table(model_name: str, run: RunSpec, result: EvaluationResult) -> dict[str, Scores]:
    """Return each method's scores, given the `result` of `run`, which trained `model_name`.

    The last row is the method that the run uses, and only it has the coverages of the intervals.
    """
    table = {}
    if model_name == "face":
        table[f"plain, sigma {PLAIN_SIGMA}"] = score_plain_variant(run)
    if model_name == "square":
        table["columns first, backwards"] = score_transposed_squares(run)
    error_names = result.baseline_scores["plain"]
    table = {label: {name: x[name] for name in error_names} for label, x in table.items()}
    # The curves have a label for each method. The one that is no baseline is the model's.
    for label in dict.fromkeys(name.split(": ")[1] for name in result.curves):
        if scores := result.baseline_scores.get(label.replace(", ", "_")):
            table[label] = scores
        else:
            model_label = label
    # The columns are the errors in alphabetical order, and then the coverages.
    model_scores = {name: result.scores[name] for name in sorted(error_names)} | result.scores
    return {**table, model_label: model_scores}


def plot_curves(
    model_name: str, results: Sequence[EvaluationResult], panels: Mapping[tuple[str, str], Axes]
) -> None:
    """Plot the mean curves of `results` in the `panels` of `model_name`, one for each score."""
    for curve_name in results[0].curves:
        score_name, method = curve_name.split(": ")
        if axes := panels.get((model_name, score_name)):
            points = np.mean([result.curves[curve_name] for result in results], axis=0)
            axes.plot(*points.T, COLOURS[method], label=method)
            scale = "linear" if model_name == "face" else "log"
            axes.set(title=f"{model_name}: {score_name}", xlabel="iteration", yscale=scale)
            axes.legend(fontsize=7)


def main() -> None:
    keys = [(model, score) for model in MODEL_NAMES.value for score in PLOTTED_SCORES[model]]
    figure = Figure(figsize=(3.6 * len(keys), 3), layout="tight")
    panels = dict(zip(keys, figure.subplots(1, len(keys), squeeze=False)[0], strict=True))
    for model_name in MODEL_NAMES.value:
        runs = [RunSpec(f"consensus_{model_name}")]
        if model_name == "face" and VALIDATE.value:
            runs = [runs[0]._replace(overrides={"seed": fold}) for fold in range(FOLD_COUNT)]
        results = [run.train_and_evaluate() for run in runs]
        table = average_tables(
            [build_table(model_name, *x) for x in zip(runs, results, strict=True)]
        )
        *_, default_scores = table.values()
        print(f"\n{model_name}")
        print_table(table, list(default_scores))
        plot_curves(model_name, results, panels)
    figure.savefig(get_output_path("consensus.png"), dpi=90)


if __name__ == "__main__":
    run_experiment(main, requires_data=False)
