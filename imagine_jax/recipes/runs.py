"""`imagine train` and `imagine retrieve`, as Python functions."""

import functools
import json
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from imagine_jax import recipes
from imagine_jax.config_validation import flatten_config, is_same_value
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.errors import InputError, Stopped
from imagine_jax.evaluation.evaluator import EvaluationResult, ExampleLoader, Scores, evaluate_model
from imagine_jax.evaluation.uncertainty import enable_error_sampling
from imagine_jax.inference.stage_selection import GAUSSIAN, LEARNED, with_stage
from imagine_jax.io.paths import parse_path
from imagine_jax.recipes import configuration
from imagine_jax.recipes.configuration import LEGACY_VALUES
from imagine_jax.recipes.uncertainty import calibrate_model, score_held_out_intervals
from imagine_jax.runtime import distributed
from imagine_jax.storage.backbones import BACKBONE_KEY, DIGEST_KEY, load_model_backbone
from imagine_jax.storage.integrity import DamagedFileError
from imagine_jax.storage.saved_model import SavedModel, get_trained_steps, read_model
from imagine_jax.storage.workdir import ResumeRules, Workdir
from imagine_jax.training.run import Run
from imagine_jax.training.time_budget import TimeBudget

_log = logging.getLogger(__name__)

# The scores that decide between two stages, each with the sign that makes higher better.
_SCORE_SIGNS = {"psnr": 1, "mean_iou": 1, "rmse": -1, "vertex_error": -1}


def train(
    config: ConfigDict, workdir: str | os.PathLike[str], explicit_keys: Collection[str] = ()
) -> Scores:
    """Train or resume the run of `config` in `workdir`, and return its held-out scores.

    The workdir receives checkpoints, the model, TensorBoard logs and `report.html`. A baseline's
    scores have its name as a prefix.

    `explicit_keys` are the dotted keys whose values the caller set, rather than left at their
    defaults. A run that began without texture, a backbone or the grouping of near-duplicates does
    not take the default of such a key unless they include it.
    """
    return train_and_evaluate(config, workdir, explicit_keys).flatten_scores()


def train_and_evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str], explicit_keys: Collection[str] = ()
) -> EvaluationResult:
    """Run `train` for `config`, `workdir` and `explicit_keys`; return the `EvaluationResult`.

    Only the primary process gets the galleries and the curves.
    """
    recipe = recipes.get_config_recipe(config)
    with _open_run("train", config, workdir, explicit_keys) as (run, dataset):
        try:
            model = recipe.train_model(run, dataset)
            finish = functools.cache(lambda: _finish_run(run, dataset, model))
            scores: Any = distributed.run_on_primary_process(lambda: finish()[:2])
        except Stopped:
            distributed.run_on_primary_process(lambda: _report_stopped_run(run))
            raise
    return finish() if distributed.is_primary_process() else EvaluationResult(*scores)


def retrieve(config: ConfigDict, workdir: str | os.PathLike[str]) -> list[Path]:
    """Build the missing or stale neighbour tables of `config` in `workdir`; return all paths."""
    if not (retrieve_neighbours := recipes.get_config_recipe(config).retrieve_neighbours):
        raise InputError(f"`{config.recipe}` has no neighbour tables; run `imagine train`")
    with _open_run("retrieve", config, workdir) as (run, dataset):
        return retrieve_neighbours(run, dataset)


@contextmanager
def _open_run(
    command: str,
    config: ConfigDict,
    root: str | os.PathLike[str],
    explicit_keys: Collection[str] = (),
) -> Iterator[tuple[Run, DatasetSplits]]:
    """Validate `config`, load its data and claim the workdir `root`, in all processes at once.

    Nothing is written before every check has passed. `train` describes `explicit_keys`.
    """
    budget = TimeBudget(config.get("max_minutes", 0))
    recipe, workdir = recipes.get_config_recipe(config), Workdir(parse_path(root))
    rules = recipe.config_rules
    with distributed.collective_scope(), ExitStack() as exit_stack:
        # Loading the data may take long, so a workdir that is in use is detected first.
        acquire_lock = functools.cache(lambda: exit_stack.enter_context(workdir.acquire_lock()))
        distributed.run_on_primary_process(lambda: acquire_lock() if workdir.run.exists() else None)
        legacy_keys, stored_metadata = distributed.run_on_primary_process(
            lambda: _read_previous_run(workdir, config, explicit_keys)
        )
        config, stored_config = distributed.run_with_shared_errors(
            lambda: _prepare_config(config, legacy_keys)
        )
        _check_agreement({"command": command, **stored_config}, [*rules.path_keys, BACKBONE_KEY])
        dataset = recipe.load_dataset(config, stored_metadata)
        # This may download, so it follows the checks of the files.
        backbone = distributed.run_with_shared_errors(
            lambda: load_model_backbone(config, stored_metadata)
        )
        _check_agreement({"backbone": backbone and backbone.sha256})

        _, identity, metadata = dataset.load_training_data()
        _check_agreement({"data": identity.fingerprint})

        # The digest identifies a backbone, so its name may change. `run.json` has a copy of the
        # digest, since a run can resume without its model.
        recorded_config = stored_config | ({DIGEST_KEY: backbone.sha256} if backbone else {})
        may_move = backbone and (not stored_metadata or DIGEST_KEY in stored_metadata)
        resume_rules = ResumeRules(
            rules.path_keys,
            [*rules.mutable_keys, *([BACKBONE_KEY] if may_move else [])],
            recipe.has_checkpoints,
            configuration.complete_config,
        )
        distributed.run_on_primary_process(acquire_lock)
        distributed.run_on_primary_process(
            lambda: workdir.claim(recorded_config, resume_rules, identity)
        )
        metadata = {**metadata, "held_out": sorted(identity.evaluation_ids)}
        score_model = _build_validator(config, dataset)
        yield Run(config, stored_config, workdir, metadata, score_model, budget), dataset


def _prepare_config(
    config: ConfigDict, legacy_keys: Collection[str]
) -> tuple[ConfigDict, dict[str, Any]]:
    """Return the validated `config` with the values of `legacy_keys`, and its stored form."""
    config = configuration.copy_config(config)
    # If the processes were given different recipes, `_check_agreement` reports it.
    keys = flatten_config(config.to_dict()).keys() & legacy_keys
    config.update_from_flattened_dict({key: LEGACY_VALUES[key].value for key in keys})
    config = configuration.resolve_paths(config)
    stored_config = configuration.serialise_config(config)
    configuration.validate_config(config)
    for key in keys:
        if LEGACY_VALUES[key].is_mutable:
            # The group stays absent, so that the next command with the default changes nothing.
            del stored_config[key.partition(".")[0]]
    return config, stored_config


def _check_agreement(values: Mapping[str, Any], ignored_keys: Collection[str] = ()) -> None:
    """Raise `InputError` if `values` differ between processes, which would deadlock or mix runs."""
    local = {key: x for key, x in flatten_config(values).items() if key not in ignored_keys}
    first, *others = map(json.loads, distributed.run_on_all_processes(lambda: json.dumps(local)))
    for index, other in enumerate(others, start=1):
        for key in {**first, **other}:
            if not is_same_value(first.get(key), other.get(key)):
                raise InputError(
                    f"processes 0 and {index} differ in their {key}; give all the same command"
                    " and the same files"
                )


def _read_previous_run(
    workdir: Workdir, config: ConfigDict, explicit_keys: Collection[str]
) -> list[Any]:
    """Return what a command with `config` and `explicit_keys` inherits from a run in `workdir`.

    Returns:
        The result of `_list_legacy_keys`, and the model's metadata. The metadata is None if there
        is no run of the same recipe, and empty if its model is missing or damaged.
    """
    stored_config = workdir.read_record().config if workdir.has_results() else None
    if stored_config is None or stored_config["recipe"] != config.recipe:
        return [[], None]
    metadata: Mapping[str, Any] = {}
    with suppress(DamagedFileError):  # Training rewrites the model.
        metadata = read_model(workdir.model).metadata if workdir.model.exists() else {}
    return [list(_list_legacy_keys(stored_config, config, explicit_keys)), metadata]


def _list_legacy_keys(
    stored_config: Mapping[str, Any], config: ConfigDict, explicit_keys: Collection[str]
) -> Iterator[str]:
    """Yield the keys of `LEGACY_VALUES` whose values the run of `stored_config` keeps.

    It does not keep one for which `config` has another value that is among `explicit_keys` or is
    not the default.
    """
    stored_values, values = flatten_config(stored_config), flatten_config(config.to_dict())
    defaults = flatten_config(recipes.get_config_recipe(config).defaults().to_dict())
    for key, (legacy_value, is_mutable) in LEGACY_VALUES.items():
        is_stored = key in stored_values and (is_mutable or stored_values[key] != legacy_value)
        if key not in values or is_stored:
            continue
        if values[key] == legacy_value:
            yield key
        elif key not in explicit_keys and values[key] == defaults[key]:
            remedy = f"; --config.{key}={values[key]} changes it" if is_mutable else ""
            _log.info("This run began with %s=%s, and keeps that%s", key, legacy_value, remedy)
            yield key


def _attach_code(model: SavedModel, config: ConfigDict) -> SavedModel:
    """Return `model` with `config`, which has the user's code and not only its signature."""
    return model._replace(config=config.to_dict())


def _build_validator(
    config: ConfigDict, dataset: DatasetSplits
) -> Callable[[SavedModel], EvaluationResult]:
    """Return a function that scores a model's latest stage, always on the same few examples."""
    examples: Sequence[ExampleLoader] = ()

    def score_model(model: SavedModel) -> EvaluationResult:
        nonlocal examples
        model = with_stage(_attach_code(model, config), LEARNED)
        evaluator = recipes.get_config_recipe(config).build_evaluator(model, dataset)
        examples = examples or evaluator.list_examples("validation", 0)
        return evaluate_model(evaluator, examples, "validation")

    return score_model


def _finish_run(run: Run, dataset: DatasetSplits, model: SavedModel) -> EvaluationResult:
    """Evaluate the trained `model`, calibrate any intervals, and write the report."""
    recipe, step = recipes.get_config_recipe(run.config), get_trained_steps(model)
    if not recipe.has_checkpoints:
        run.workdir.record_refit(run.stored_config, dataset.load_training_data().identity)
    evaluator = recipe.build_evaluator(_attach_code(model, run.config), dataset)
    if uncertainty_spec := recipe.get_signature(_attach_code(model, run.config)).uncertainty:
        evaluator = enable_error_sampling(evaluator, uncertainty_spec)
    examples = evaluator.list_examples("report", 0)
    result = evaluate_model(evaluator, examples, "report", run.budget.evaluation_deadline)
    if not recipe.has_checkpoints and step == run.config.steps:
        run.log_validation(result, step)
    interval_scores = {}
    if uncertainty_spec:
        run.save_model(calibrate_model(model, result))
        interval_scores = score_held_out_intervals(uncertainty_spec, result)

    status = f"Training finished after {step} steps."
    if step < run.config.steps:
        # A fit has no checkpoints, so the same limit would give about the same step count again.
        remedy = "run the same command" if recipe.has_checkpoints else "rerun with a higher limit"
        status = (
            f"Training reached max_minutes={run.config.max_minutes:g} at {run.format_step(step)};"
            f" {remedy} to continue."
        )
        _log.info("%s", status)
    run.write_report(result._replace(scores=result.scores | interval_scores), status)
    result = result._replace(curves=result.curves or run.curves)

    # A benchmark holds out its test set, on which nothing may be selected.
    if not run.config.get("benchmark") and _is_gaussian_better(result):
        _log.warning(
            "warning: the learned stage scores worse than the tuned Gaussian on the held-out"
            " files, so the model uses the Gaussian; raise --config.steps to train further"
        )
        run.save_model(with_stage(model, GAUSSIAN))
        return result._replace(scores=result.scores | result.baseline_scores[GAUSSIAN])
    return result


def _is_gaussian_better(result: EvaluationResult) -> bool:
    return any(
        _SCORE_SIGNS.get(name, 0) * (score - result.scores[name]) > 0
        for name, score in result.baseline_scores.get(GAUSSIAN, {}).items()
    )


def _report_stopped_run(run: Run) -> None:
    """Write the report after a signal, with the validation scores of any saved model."""
    with suppress(OSError, InputError):  # No error may mask the caller's `Stopped`.
        if model := run.latest_model:
            _log.info("Saved; writing the report")
            status = f"Training was stopped at {run.format_step(get_trained_steps(model))}."
            run.write_report(run.score_model(model), f"{status} These are validation scores.")
        elif not run.workdir.report.exists():
            run.write_report(EvaluationResult({}), "Training was stopped before a model was saved.")
