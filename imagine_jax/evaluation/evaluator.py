"""The evaluation loop, which scores a model and its baselines on the same examples."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from imagine_jax.errors import add_error_context
from imagine_jax.evaluation.gallery import GALLERY_COLUMNS, Gallery, build_gallery, make_thumbnail
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.inference.predictor import Arrays, PredictFunction, predict_with_warning
from imagine_jax.runtime.progress import track_progress

_log = logging.getLogger(__name__)

# The measurements of one prediction.
Metrics = Mapping[str, Any]
# The summary over all examples. The first score is the one that progress bars show.
Scores = dict[str, float]
# The [x, value] points of each curve. Curves named "title: line" share the plot of their title.
Curves = dict[str, list[list[float]]]
# "validation" scores a few examples during training, without baselines. "report" ends a
# training run. "test" is `imagine evaluate`, which renders no images.
Purpose = Literal["validation", "report", "test"]

# The name of the evaluated model among the methods.
MODEL = "model"


class EvaluationExample(NamedTuple):
    """One example to score.

    Attributes:
        inputs: The keyword arguments of each method.
        truth: The expected outputs, and whatever else the metrics need.
        group_id: Examples that share this, such as the crops of one image, are counted once.
        path: The file that an error message names.
        source_ids: For each output, the ID of the image that its truth came from, if other examples
            may share that. Intervals are never scored on an image that calibrated them.
    """

    inputs: Arrays
    truth: Arrays
    group_id: Hashable | None = None
    path: Path | None = None
    source_ids: Mapping[str, int] = {}


# Reads or generates one example, so that only one is in memory at a time.
ExampleLoader = Callable[[], EvaluationExample]


class LabelledFiles(NamedTuple):
    """The user's files for `imagine evaluate --inputs --truth`.

    Attributes:
        inputs: A file or directory of the model's first input.
        truth: A file or directory of the expected outputs, matched to the inputs by stem.
        paired_paths: A file or directory for each further input.
        options: The values of the recipe's options, which control how files are decoded.
        seed: Seeds a method that is random.
        values: The validated value inputs, such as `box`, which all examples share.
    """

    inputs: Path
    truth: Path
    paired_paths: Mapping[str, Path] = {}
    options: Mapping[str, Any] = {}
    seed: int = 0
    values: Mapping[str, Any] = {}


class EvaluationResult(NamedTuple):
    """The result of `evaluate_model`.

    Attributes:
        scores: The model's scores.
        baseline_scores: The scores of each baseline.
        galleries: Example images.
        metrics: For `MODEL` and each baseline, the measurements of each example.
        curves: Curves that replace the training curves in the report.
        curve_axis: The label of their horizontal axis.
        measurements: The result of `Evaluator.measure_model` for each example.
    """

    scores: Scores
    baseline_scores: Mapping[str, Scores] = {}
    galleries: Sequence[Gallery] = ()
    metrics: Mapping[str, Sequence[Metrics]] = {}
    curves: Curves = {}  # noqa: RUF012
    curve_axis: str = "step"
    measurements: Sequence[Any] = ()

    def flatten_scores(self) -> Scores:
        """Return the model's scores, followed by each baseline's as `<baseline>_<score>`."""
        return self.scores | {
            f"{baseline}_{name}": value
            for baseline, scores in self.baseline_scores.items()
            for name, value in scores.items()
        }


def average_metrics(rows: Sequence[Metrics]) -> Scores:
    """Return the mean over `rows` of each scalar metric."""
    return {name: float(np.mean([float(row[name]) for row in rows])) for name in rows[0]}


class Evaluator(NamedTuple):
    """The functions that score one model.

    Attributes:
        predict: The model, as a function of an example's inputs.
        baselines: Simpler methods with the same signature.
        list_examples: Returns the held-out examples for a purpose and a seed.
        list_file_examples: Returns the examples in the user's labelled files.
        compute_metrics: Measures one method's prediction for one example.
        render_images: Returns an example's gallery column, given each method's prediction.
        reduce_metrics: Summarises one method's measurements.
        count_name: The score that states the example count, or None for no such score.
        extend_result: Adds recipe-specific content to a result, such as tuned values.
        derived_inputs: The model's inputs that `list_file_examples` takes from the truth.
        measure_model: An optional further measurement that the baselines do not get, from the
            model's prediction, the example, its index and the number of examples.
    """

    predict: PredictFunction
    baselines: Mapping[str, PredictFunction]
    list_examples: Callable[[Purpose, int], Sequence[ExampleLoader]]
    list_file_examples: Callable[[LabelledFiles], Sequence[ExampleLoader]]
    compute_metrics: Callable[[Arrays, EvaluationExample], Metrics]
    render_images: Callable[[EvaluationExample, Mapping[str, Arrays]], Arrays] | None = None
    reduce_metrics: Callable[[Sequence[Metrics]], Scores] = average_metrics
    count_name: str | None = "files"
    extend_result: Callable[[EvaluationResult, Purpose], EvaluationResult] = lambda x, _: x
    derived_inputs: Sequence[str] = ()
    measure_model: Callable[[Arrays, EvaluationExample, int, int], Any] | None = None


def evaluate_model(
    evaluator: Evaluator,
    examples: Sequence[ExampleLoader],
    purpose: Purpose = "test",
    deadline: float = math.inf,
) -> EvaluationResult:
    """Score the model and the baselines of `evaluator` on `examples`, as `purpose` requires.

    After `deadline`, a value of `time.monotonic`, no further example is started. The purpose "test"
    logs the model's warnings: one line for each file, or a count for examples without a path.
    """
    baselines = {} if purpose == "validation" else evaluator.baselines
    gallery_indices = subsample_evenly(range(len(examples)), GALLERY_COLUMNS)
    order = list(range(len(examples)))
    if deadline < math.inf:  # Any prefix of this order is a fair sample.
        shuffled = np.random.default_rng(0).permutation(order).tolist()
        order = list(dict.fromkeys([*gallery_indices, *shuffled]))

    rows: dict[int, dict[str, Metrics]] = {}
    columns, group_ids, warning_counts, measurements = [], set(), Counter[str](), []
    for index in track_progress(order, "Evaluating", "example"):
        if rows and time.monotonic() > deadline:
            message = "%d of %d examples were scored in time; `imagine evaluate` scores all"
            _log.info(message, len(rows), len(order))
            break
        example = examples[index]()
        with add_error_context(example.path) if example.path else nullcontext():
            predictions = {name: predict(**example.inputs) for name, predict in baselines.items()}
            predictions[MODEL], warning = predict_with_warning(evaluator.predict, example.inputs)
            rows[index] = {n: evaluator.compute_metrics(x, example) for n, x in predictions.items()}
            if measure := evaluator.measure_model:
                measurements.append(measure(predictions[MODEL], example, index, len(examples)))
        if warning and purpose == "test":
            if example.path:
                _log.warning("warning: %s: %s", example.path, warning)
            else:
                warning_counts[warning] += 1
        group_ids.add(index if example.group_id is None else example.group_id)
        if evaluator.render_images and purpose != "test" and index in gallery_indices:
            images = evaluator.render_images(example, predictions)
            columns.append({label: make_thumbnail(image) for label, image in images.items()})
    for warning, count in warning_counts.items():
        _log.warning("warning: %d of %d examples: %s", count, len(rows), warning)

    metrics = {name: [rows[index][name] for index in sorted(rows)] for name in (*baselines, MODEL)}
    scores = {name: evaluator.reduce_metrics(values) for name, values in metrics.items()}
    galleries = [build_gallery("Held-out examples", columns)] if columns else []
    result = EvaluationResult(scores.pop(MODEL), scores, galleries, metrics)
    result = evaluator.extend_result(result._replace(measurements=measurements), purpose)
    if evaluator.count_name and purpose != "validation":
        return result._replace(scores={**result.scores, evaluator.count_name: len(group_ids)})
    return result
