"""The record of a run in progress: its saved model, its curves and its TensorBoard log."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from imagine_jax.evaluation.evaluator import Curves, EvaluationResult, Scores
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.io.atomic import write_atomically
from imagine_jax.storage.saved_model import (
    DATA_FINGERPRINT_KEY,
    SavedModel,
    flatten_arrays,
    write_model,
)
from imagine_jax.storage.workdir import Workdir
from imagine_jax.training.summaries import SummaryWriter
from imagine_jax.training.time_budget import TimeBudget

# The prefix of the validation scores' curves. Checkpoints store it.
_VALIDATION_PREFIX = "held_out"
_REPORT_PERIOD_SECONDS = 30


@dataclass
class Run:
    """One `imagine train` command. Only the primary process calls the methods that write.

    Attributes:
        config: The config, with any of the user's code.
        stored_config: The same as JSON values.
        workdir: The claimed workdir.
        metadata: The dataset's entries in the metadata of each model.
        score_model: Evaluates a model on a few held-out examples.
        budget: The time limit.
        start_step: The step from which this command resumed.
        curves: The losses and validation scores so far.
        latest_model: The model that the workdir holds, once this command has saved one.
        validation_scores: The latest result of `validate_model`.
    """

    config: ConfigDict
    stored_config: Mapping[str, Any]
    workdir: Workdir
    metadata: Mapping[str, Any]
    score_model: Callable[[SavedModel], EvaluationResult]
    budget: TimeBudget
    start_step: int = 0
    curves: Curves = field(default_factory=dict)
    latest_model: SavedModel | None = None
    validation_scores: Scores = field(default_factory=dict)
    _data_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    _report_time: float = field(default_factory=time.monotonic)

    @cached_property
    def summaries(self) -> SummaryWriter:
        """The TensorBoard log, which is opened at its first use."""
        return SummaryWriter(self.workdir.tensorboard, self.start_step + 1)

    def set_data_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Add `arrays` of training data, whose names have `DATA_PREFIX`, to every later model."""
        self._data_arrays = arrays
        fingerprint = compute_fingerprint(*arrays.values())
        self.metadata = {**self.metadata, DATA_FINGERPRINT_KEY: fingerprint}

    def create_model(self, params: PyTree, **metadata: Any) -> SavedModel:
        """Return a model with a copy of `params`, and with `metadata` added to the run's."""
        arrays = {**flatten_arrays(params), **self._data_arrays}
        return SavedModel(self.stored_config, {**self.metadata, **metadata}, arrays)

    def save_model(self, model: SavedModel) -> None:
        """Write `model` to the workdir."""
        write_model(self.workdir.model, model)
        self.latest_model = model

    def log_scalars(self, prefix: str, values: Mapping[str, float], step: int) -> None:
        """Add `values` at `step` to the curves and to TensorBoard, as `<prefix>/<name>`."""
        for key, value in values.items():
            name = f"{prefix}/{key}"
            # A resumed run validates the step of its checkpoint, which may have that score.
            if not (points := self.curves.setdefault(name, [])) or points[-1][0] != step:
                points.append([step, value])
                self.summaries.add_scalars({name: value}, step)

    def validate_model(self, model: SavedModel, step: int) -> None:
        """Score `model`, log the result at `step`, and refresh the report if it is old."""
        start_time = time.monotonic()
        result = self.score_model(model)
        self.log_validation(result, step)
        if time.monotonic() > self._report_time + _REPORT_PERIOD_SECONDS:
            self.write_report(result, f"Training is in progress, at {self.format_step(step)}.")
        duration = time.monotonic() - start_time
        self.budget.validation_seconds = max(self.budget.validation_seconds, duration)

    def log_validation(self, result: EvaluationResult, step: int) -> None:
        """Add the scores and the galleries of `result` at `step` to the logs."""
        self.validation_scores = result.scores
        self.log_scalars(_VALIDATION_PREFIX, result.scores, step)
        for gallery in result.galleries:
            mosaic = np.vstack([np.hstack(list(row)) for row in gallery.rows.values()])
            self.summaries.add_image(gallery.title, mosaic, step)
        self.summaries.flush()

    def get_bar_values(self) -> dict[str, float]:
        """Return the first validation score, if there is one, labelled for a progress bar."""
        return {f"validation_{name}": x for name, x in list(self.validation_scores.items())[:1]}

    def format_step(self, step: int) -> str:
        """Return `step` and the total step count as text."""
        return f"step {step} of {self.config.steps}"

    def write_report(self, result: EvaluationResult, status: str) -> None:
        """Write the HTML report of `result` and the curves, headed by the sentence `status`."""
        from imagine_jax.evaluation.report import render_report  # Matplotlib is slow to import.

        result = result._replace(curves=result.curves or self.curves)
        write_atomically(self.workdir.report, render_report(self.stored_config, result, status))
        self._report_time = time.monotonic()
