"""Scoring consensus against plain message passing and against the predictors alone."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from imagine_jax.data.probabilistic.problems import Problems
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import (
    MODEL,
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    ExampleLoader,
    Metrics,
    Purpose,
    Scores,
    average_metrics,
)
from imagine_jax.evaluation.gallery import GALLERY_COLUMNS, build_gallery
from imagine_jax.evaluation.probabilistic.beliefs import trace_mean_errors
from imagine_jax.evaluation.probabilistic.quantities import (
    list_quantity_examples,
    validate_quantities,
)
from imagine_jax.inference.predictor import Arrays, PredictFunction
from imagine_jax.messages import Layered
from imagine_jax.messages.calibration import DEVIATION_SUFFIX, compute_coverages
from imagine_jax.messages.layered import Beliefs
from imagine_jax.recipes.consensus.dataset import (
    PeopleDataset,
    compute_fingerprint,
    load_held_out_problems,
)
from imagine_jax.recipes.consensus.predictor import OPTIONS_KEY, ConsensusInference, get_signature
from imagine_jax.storage.saved_model import SavedModel

# For each value of `config.message`, the label of its curves.
_CONSENSUS_LABELS = {"once": "consensus, once", "kept": "consensus, kept"}

_log = logging.getLogger(__name__)


def create_example(problems: Problems, is_report: bool = False) -> EvaluationExample:
    """Return all `problems` as one example. If `is_report`, it gets full curves and a gallery."""
    truth = {"problems": problems, "is_report": is_report}
    return EvaluationExample({"observed": problems.observed}, truth)


def build_evaluator(model: SavedModel, dataset: PeopleDataset | None) -> Evaluator:
    """Return the evaluator of `model` for `dataset`, or without one for the user's files."""
    inference = ConsensusInference(model)

    def list_examples(purpose: Purpose, seed: int) -> list[ExampleLoader]:
        assert dataset
        if model.metadata["fingerprint"] != compute_fingerprint(dataset.train):
            raise InputError("the faces have changed since this model was fitted; train it again")
        problems = load_held_out_problems(inference, dataset.evaluation, seed)
        _log.info("Passing messages for %d held-out problems", len(problems.observed))
        return [partial(create_example, problems, purpose == "report")]

    def reduce_metrics(rows: Sequence[Metrics]) -> Scores:
        scores = average_metrics([row["scores"] for row in rows])
        return dict(sorted(scores.items(), key=lambda x: x[0] != inference.spec.main_score))

    evaluator = Evaluator(
        partial(_solve_batch, inference),
        _build_batch_baselines(inference),
        list_examples,
        lambda files: list_quantity_examples(get_signature(model).inputs, files, "beliefs"),
        partial(_score_batch, inference),
        reduce_metrics=reduce_metrics,
    )
    if dataset:
        return evaluator._replace(count_name=None, extend_result=partial(_add_curves, inference))

    def build_file_baseline(arrays: Mapping[str, np.ndarray], iterations: int) -> PredictFunction:
        options = inference.options._replace(iterations=iterations)._asdict()
        metadata = {**model.metadata, OPTIONS_KEY: options}
        baseline = ConsensusInference(SavedModel(model.config, metadata, arrays))
        return lambda **inputs: baseline.infer_example(*inputs.values())

    priors = {name: x for name, x in model.arrays.items() if name.startswith("priors/")}
    return evaluator._replace(
        predict=lambda **x: inference.validate_marginals(inference.infer_example(*x.values())),
        baselines={
            "plain": build_file_baseline(priors, _get_scored_iteration(inference, "plain")),
            "predictor": build_file_baseline(model.arrays, iterations=0),
        },
        compute_metrics=partial(_score_file, inference),
    )


def _get_scored_iteration(inference: ConsensusInference, method: str) -> int:
    if method == "plain" and inference.spec.is_plain_slow:
        return max(inference.config["test"]["iterations"], inference.options.iterations)
    return inference.options.iterations


def _solve_batch(inference: ConsensusInference, observed: np.ndarray) -> dict[str, Any]:
    marginals, consensus = inference.solve(observed)
    label = _CONSENSUS_LABELS[inference.options.message]
    return {"label": label, "initial_beliefs": consensus, "marginals": marginals}


def _build_batch_baselines(inference: ConsensusInference) -> dict[str, PredictFunction]:
    """Return the baselines, which initialise the consensus's variables and so share its program."""

    def initialise_batch(
        label: str, initialise: Callable[[Layered, Any], Beliefs], observed: np.ndarray
    ) -> dict[str, Any]:
        beliefs = jax.jit(jax.vmap(partial(initialise, inference.model)))(observed)
        return {"label": label, "initial_beliefs": jax.device_get(beliefs)}

    def get_priors(model: Layered, _: object) -> Beliefs:
        return {name: model.priors[name] for name in inference.forests}

    initialisers = {"plain": get_priors, **inference.spec.initialisers}
    return {name: partial(initialise_batch, name, x) for name, x in initialisers.items()}


def _score_batch(
    inference: ConsensusInference, prediction: Arrays, example: EvaluationExample
) -> Metrics:
    """Trace the errors from the initial beliefs in `prediction`, which may have marginals too."""
    problems, is_report = example.truth["problems"], example.truth["is_report"]
    label, marginals = prediction["label"], prediction.get("marginals")
    iteration = _get_scored_iteration(inference, label)
    length = max(iteration, inference.config["test"]["iterations"] if is_report else 0)
    trace = partial(trace_mean_errors, inference.spec.compute_errors, inference.model, length)
    arguments = jax.device_put(problems), prediction["initial_beliefs"]
    curves = {
        name: jax.device_get(trace(*arguments, name == _CONSENSUS_LABELS["kept"]))
        for name in (_CONSENSUS_LABELS.values() if marginals else [label])
    }
    scores, columns = {name: x[iteration] for name, x in curves[label].items()}, []
    if marginals:
        scores |= compute_coverages(inference.model, marginals, problems.truth)
        # Before the first sweep, the beliefs are those of the predictors alone.
        curves["predictor"] = {name: np.full_like(x, x[0]) for name, x in curves[label].items()}
    if marginals and is_report:
        for index in np.random.default_rng(0).permutation(len(problems.observed))[:GALLERY_COLUMNS]:
            row = {name: x[index] for name, x in marginals.items()}
            columns.append(inference.spec.render_images(problems.observed[index], row))
    return {"scores": scores, "curves": curves, "columns": columns}


def _add_curves(
    inference: ConsensusInference, result: EvaluationResult, purpose: Purpose
) -> EvaluationResult:
    """Add to `result` the curves, any gallery, and the baselines that share the model's forests."""
    if purpose == "validation":
        return result
    (metrics,) = result.metrics[MODEL]
    options, baseline_scores = inference.options, dict(result.baseline_scores)
    labels = {f"consensus_{x}": y for x, y in _CONSENSUS_LABELS.items() if x != options.message}
    for name, label in {"predictor": "predictor", **labels}.items():
        errors = metrics["curves"][label]
        baseline_scores[name] = {key: float(x[options.iterations]) for key, x in errors.items()}
    curves = {
        f"{score}: {label}": [[*point] for point in enumerate(values.tolist())]
        for (method_metrics,) in result.metrics.values()
        for label, errors in method_metrics["curves"].items()
        for score, values in errors.items()
    }
    columns = metrics["columns"]
    return result._replace(
        baseline_scores=baseline_scores,
        galleries=[build_gallery("Held-out problems", columns)] if columns else [],
        curves=curves,
        curve_axis="iteration",
    )


def _score_file(
    inference: ConsensusInference, prediction: Arrays, example: EvaluationExample
) -> Metrics:
    """Score the marginals in `prediction` against the quantities in a truth file."""
    (array,), (path, quantities) = example.inputs.values(), example.truth["beliefs"]
    means = {name: x for name, x in prediction.items() if not name.endswith(DEVIATION_SUFFIX)}
    quantities = {name: x for name, x in quantities.items() if not name.endswith(DEVIATION_SUFFIX)}
    # A face's map may have the size of its image.
    maps = {n: x for n, x in quantities.items() if x.shape[:2] == array.shape[:2] and x.ndim < 4}
    maps = {name: x.astype(np.float32) for name, x in maps.items() if x.dtype.kind in "biuf"}
    quantities |= inference.spec.resize_maps(maps, inference.shape[:2])
    truth = validate_quantities(path, quantities, means)
    return {"scores": inference.spec.compute_errors(means, Problems(array, truth))}
