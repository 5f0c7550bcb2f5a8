"""The comparison of models and tuned baselines in the upsampling and denoising experiments."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from common import RunSpec, load_examples, print_table, score_method

from imagine_jax.data.sources import get_file_id
from imagine_jax.evaluation.evaluator import Evaluator
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.stage_selection import GAUSSIAN
from imagine_jax.recipes.model import Model, untrained

FILTER_STEPS = 1000


class Baseline(NamedTuple):
    """A method whose parameters are tuned by grid search.

    Attributes:
        predict: Takes the parameters by position, and then a recipe's inputs by keyword.
        parameter_grid: The candidate values of each parameter in order, by its label in the table.
    """

    predict: Callable[..., Arrays]
    parameter_grid: Mapping[str, Sequence[float]]


def _build_validation_evaluator(run: RunSpec, model: Model) -> Evaluator:
    """Return an evaluator of `model` on the validation split of `run`, regardless of --validate."""
    dataset = run._replace(overrides={**run.overrides, "validate": True}).load_dataset()
    metadata = {**model.saved.metadata, "held_out": list(map(get_file_id, dataset.evaluation))}
    return model.recipe.build_evaluator(model.saved._replace(metadata=metadata), dataset)


def tune_baseline(baseline: Baseline, evaluator: Evaluator, score_name: str) -> tuple[float, ...]:
    """Return the parameters of `baseline` with the best `score_name` according to `evaluator`."""
    examples, select_best = load_examples(evaluator), max if score_name == "psnr" else min

    def compute_score(parameters: tuple[float, ...]) -> float:
        return score_method(evaluator, partial(baseline.predict, *parameters), examples)[score_name]

    return select_best(itertools.product(*baseline.parameter_grid.values()), key=compute_score)


def compare_methods(
    config_name: str, baselines: Mapping[str, Baseline], score_names: Sequence[str]
) -> None:
    """Print `score_names` for the `baselines`, the filter and the networks of `config_name`.

    The baselines are tuned for the first score, on validation data.
    """
    filter_run = RunSpec(config_name, {"model": "filter", "steps": FILTER_STEPS})
    filter_result, model = filter_run.train_and_evaluate(), filter_run.load_model()
    validation_evaluator, methods = _build_validation_evaluator(filter_run, model), {}
    for label, baseline in baselines.items():
        parameters = tune_baseline(baseline, validation_evaluator, score_names[0])
        named_parameters = zip(baseline.parameter_grid, parameters, strict=True)
        description = ", ".join(f"{name} {value:g}" for name, value in named_parameters)
        methods[f"{label} ({description})"] = partial(baseline.predict, *parameters)
    if model.recipe.config_rules.untrained_keys:
        methods["Untrained"] = untrained(model.recipe.defaults())

    examples = load_examples(evaluator := filter_run.build_evaluator())
    table = {name: x for name, x in filter_result.baseline_scores.items() if name != GAUSSIAN}
    table |= {label: score_method(evaluator, x, examples) for label, x in methods.items()}
    table["Tuned Gaussian"] = filter_result.baseline_scores[GAUSSIAN]
    table["Learned filter"] = filter_result.scores
    ablation_run = RunSpec(config_name, {"network.bilateral": False})
    table["Network without its filters"] = ablation_run.train_and_evaluate().scores
    table["Bilateral network"] = RunSpec(config_name).train_and_evaluate().scores
    print_table(table, score_names)
