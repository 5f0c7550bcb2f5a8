"""Training for models that are fitted in one pass over simulated data, without checkpoints."""

import time
from collections.abc import Callable
from contextlib import suppress

from imagine_jax.errors import InputError
from imagine_jax.runtime.distributed import run_on_primary_process
from imagine_jax.runtime.progress import create_progress_bar
from imagine_jax.storage.saved_model import SavedModel, get_trained_steps, read_model
from imagine_jax.training.run import Run

# Under a time limit, the first fit measures the speed on this fraction of the steps, up to a
# maximum count.
_PROBE_FRACTION, _MAX_PROBE_STEPS = 1 / 32, 8
# The time of a fit is assumed to grow at most with this power of the step count.
_TIME_EXPONENT = 1.5
# A further fit runs only if it increases the step count by at least this factor.
_MIN_GROWTH = 1.25


def fit_once(
    run: Run,
    fit_model: Callable[[int], SavedModel],
    is_reusable: Callable[[SavedModel, int], bool],
    min_steps: int = 1,
) -> SavedModel:
    """Fit a model to `config.steps` batches on the primary process, and save it.

    An interrupted fit gives no model. So under `config.max_minutes`, fits of increasing size are
    run, validated and saved while the next is expected to end in time. The metadata of a model with
    fewer batches than requested has their count as `step`. A reusable stored model is replaced
    only by a larger one. Other processes get an empty model.

    Args:
        run: The config, the workdir and the logs.
        fit_model: Returns the model for a batch count, from `run.create_model`.
        is_reusable: Returns whether a stored model is what `fit_model` would return for a count.
        min_steps: The smallest batch count that `fit_model` accepts.
    """
    run_on_primary_process(lambda: _fit_and_save(run, fit_model, is_reusable, min_steps))
    return run.latest_model or run.create_model({})


def _fit_and_save(
    run: Run,
    fit_model: Callable[[int], SavedModel],
    is_reusable: Callable[[SavedModel, int], bool],
    min_steps: int,
) -> None:
    total_steps = run.config.steps
    stored, saved_steps = _read_reusable_model(run, is_reusable)
    if saved_steps < total_steps and not run.config.max_minutes:
        _save_fit(run, fit_model(total_steps), total_steps)
    elif saved_steps < total_steps:
        _fit_within_budget(run, fit_model, min_steps, saved_steps)
    if stored and not run.latest_model:  # It gets the new config.
        _save_fit(run, stored, saved_steps)


def _read_reusable_model(
    run: Run, is_reusable: Callable[[SavedModel, int], bool]
) -> tuple[SavedModel | None, int]:
    """Return the workdir's model and its step count, or None and 0 if it must be fitted again."""
    with suppress(InputError):  # The model is missing or damaged.
        model = read_model(run.workdir.model)
        step_count = get_trained_steps(model)
        if step_count <= run.config.steps and is_reusable(model, step_count):
            return model, step_count
    return None, 0


def _save_fit(run: Run, model: SavedModel, step_count: int) -> SavedModel:
    metadata = {key: value for key, value in model.metadata.items() if key != "step"}
    if step_count < run.config.steps:
        metadata["step"] = step_count
    run.save_model(model := SavedModel(run.stored_config, metadata, model.arrays))
    return model


def _fit_within_budget(
    run: Run, fit_model: Callable[[int], SavedModel], min_steps: int, saved_steps: int
) -> None:
    """Run fits of increasing size while time remains, and save those above `saved_steps`."""
    total_steps = run.config.steps
    probe_steps = min(round(_PROBE_FRACTION * total_steps), _MAX_PROBE_STEPS)
    step_count = min(max(probe_steps, min_steps), total_steps)
    with create_progress_bar("Fitting", "step", total_steps, saved_steps) as bar:
        while True:
            start_time = time.monotonic()
            model = fit_model(step_count)
            duration = time.monotonic() - start_time
            if step_count > saved_steps:
                bar.update(step_count - saved_steps)
                model, saved_steps = _save_fit(run, model, step_count), step_count
                if step_count == total_steps:
                    return
                run.validate_model(model, step_count)
                bar.set_postfix(run.get_bar_values())
            growth = (max(run.budget.get_training_seconds(), 0) / duration) ** (1 / _TIME_EXPONENT)
            next_count = int(growth * step_count)
            if next_count < min(_MIN_GROWTH * step_count, total_steps):
                return
            step_count = min(next_count, total_steps)
