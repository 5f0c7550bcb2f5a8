"""Calibrating a trained model's intervals, and the recipe of a model that outputs them."""

import logging
from collections.abc import Mapping
from typing import Any

from imagine_jax.config_validation import flatten_config
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.errors import InputError
from imagine_jax.evaluation import uncertainty
from imagine_jax.evaluation.evaluator import EvaluationResult, Evaluator, Purpose, Scores
from imagine_jax.inference.uncertainty import UncertaintySpec
from imagine_jax.inference.uncertainty.calibration import FOLD_COUNT, Calibration, fit_calibration
from imagine_jax.inference.uncertainty.predictor import extend_predictor, extend_signature
from imagine_jax.recipes import Recipe
from imagine_jax.recipes.configuration import complete_config
from imagine_jax.storage.saved_model import SavedModel

_log = logging.getLogger(__name__)

_METADATA_KEY = "uncertainty"
# The config keys that `load` can override, and that change a model's errors.
_SETTING_KEYS = ("texture.enabled", "adapt.steps")
# With fewer held-out images than this, the coverage on new ones is often several points off.
_RELIABLE_SOURCE_COUNT = 16


def _get_settings(model: SavedModel) -> dict[str, Any]:
    values = flatten_config(complete_config(model.config))
    return {key: x for key, x in values.items() if key in _SETTING_KEYS}


def calibrate_model(model: SavedModel, result: EvaluationResult) -> SavedModel:
    """Return `model` with calibrations to `result`, for which error sampling was enabled."""
    samples = uncertainty.select_calibratable(uncertainty.merge_samples(result.measurements))
    outputs = {name: fit_calibration(x)._asdict() for name, x in samples.items()}
    record = {"settings": _get_settings(model), "outputs": outputs}
    return model._replace(metadata={**model.metadata, _METADATA_KEY: record})


def score_held_out_intervals(spec: UncertaintySpec, result: EvaluationResult) -> Scores:
    """Return the scores of intervals for `spec`, cross-validated on the samples in `result`."""
    samples = uncertainty.select_calibratable(uncertainty.merge_samples(result.measurements))
    scores: Scores = {}
    for name, x in samples.items():
        scores |= uncertainty.score_intervals(spec, name, x, uncertainty.cross_validate(x))
    return scores


def _score_stored_intervals(
    spec: UncertaintySpec, calibrations: Mapping[str, Calibration], result: EvaluationResult
) -> Scores:
    scores: Scores = {}
    for name, samples in uncertainty.merge_samples(result.measurements).items():
        if name in calibrations:
            half_widths = calibrations[name].compute_half_widths(samples.features.items())
            scores |= uncertainty.score_intervals(spec, name, samples, half_widths)
    return scores


def _read_calibrations(model: SavedModel) -> dict[str, Calibration]:
    """Return the calibration of each output of `model`, or raise `InputError` with the fix."""
    if not (record := model.metadata.get(_METADATA_KEY)):
        raise InputError(
            "this model has no calibrated intervals; run its `imagine train` command again, to its"
            " end, which adds them"
        )
    if not record["outputs"]:
        raise InputError(
            f"this model has no calibrated intervals, since fewer than {FOLD_COUNT} held-out images"
            " were scored; train on more (about a tenth are held out), or raise any max_minutes"
        )
    for key, value in _get_settings(model).items():
        if value != record["settings"][key]:
            raise InputError(
                f"the intervals are calibrated for {key}={record['settings'][key]}; leave out"
                f" --{key.partition('.')[0]}, or run the `imagine train` command again with"
                f" --config.{key}={value}"
            )
    return {name: Calibration(**fields) for name, fields in record["outputs"].items()}


def add_uncertainty(recipe: Recipe, model: SavedModel) -> Recipe:
    """Return `recipe` with the intervals of `model` in its signature, predictor and evaluator."""
    if not (spec := recipe.get_signature(model).uncertainty):
        raise InputError(
            f"`{model.config['recipe']}` has no per-pixel intervals; leave out --uncertainty"
        )
    calibrations = _read_calibrations(model)
    if (
        source_count := min(x.source_count for x in calibrations.values())
    ) < _RELIABLE_SOURCE_COUNT:
        _log.warning(
            "warning: the intervals are calibrated on only %d images, so their coverage is"
            " approximate; train on more",
            source_count,
        )

    def build_evaluator(saved: SavedModel, dataset: DatasetSplits | None) -> Evaluator:
        evaluator = recipe.build_evaluator(saved, dataset)

        def extend_result(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
            # The held-out images are those that the stored calibrations were fitted to.
            scores = (
                score_held_out_intervals(spec, result)
                if dataset
                else _score_stored_intervals(spec, calibrations, result)
            )
            result = evaluator.extend_result(result, purpose)
            return result._replace(scores=result.scores | scores)

        sampling_evaluator = uncertainty.enable_error_sampling(evaluator, spec)
        return sampling_evaluator._replace(extend_result=extend_result)

    return recipe._replace(
        get_signature=lambda saved, **options: extend_signature(
            recipe.get_signature(saved, **options), calibrations
        ),
        build_predictor=lambda saved: extend_predictor(
            recipe.build_predictor(saved), spec, calibrations
        ),
        build_evaluator=build_evaluator,
    )
