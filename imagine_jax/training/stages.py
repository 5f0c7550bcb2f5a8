"""Training by gradient descent in a workdir: resuming, validating, saving and stopping."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from imagine_jax.errors import InputError, Stopped
from imagine_jax.runtime import signals
from imagine_jax.runtime.distributed import (
    get_process_index,
    run_on_all_processes,
    run_on_primary_process,
)
from imagine_jax.runtime.progress import create_progress_bar
from imagine_jax.runtime.sharding import put_on_devices
from imagine_jax.storage.saved_model import SavedModel, get_parameters, read_model
from imagine_jax.training import checkpoints, loop
from imagine_jax.training.loop import InitialiseState, InputPipeline, TrainingStage
from imagine_jax.training.run import Run

_log = logging.getLogger(__name__)

# From the number of completed steps and the state, to the stage that continues from there.
BuildStage = Callable[[int, PyTree], TrainingStage]
# From the state to the model, whose metadata has the state's `step`.
ExtractModel = Callable[[PyTree], SavedModel]


def train_stages(
    run: Run,
    initial_stage: TrainingStage,
    initialise_state: InitialiseState,
    build_stage: BuildStage,
    extract_model: ExtractModel,
) -> SavedModel:
    """Train until `config.steps` or `config.max_minutes`, resuming from any checkpoint.

    SIGINT or SIGTERM, sent to any process, saves the run and raises `Stopped` in all.

    Args:
        run: The config, the workdir and the logs.
        initial_stage: The stage whose first batch `initialise_state` receives.
        initialise_state: Creates the state of a new run.
        build_stage: Returns each stage, and may return `initial_stage`.
        extract_model: Returns the part of a state that inference needs.
    """
    config = run.config
    build_pipeline = partial(
        loop.build_pipeline,
        seed=config.seed,
        batch_size=config.batch_size,
        resident_mib=config.resident_mib,
    )
    initial_pipeline = build_pipeline(initial_stage)
    step, state = _restore_or_create_state(run, initial_pipeline, initialise_state, extract_model)
    if step == config.steps:
        _log.info("%s has already trained for its %d steps", run.workdir.root, step)
        run_on_primary_process(lambda: run.save_model(extract_model(state)))
    elif step:
        _log.info("Resuming from step %d", step)
    if config.max_minutes and step < config.steps:
        # This compiles the predictor, and measures the time to reserve for the last validation.
        run_on_primary_process(lambda: run.validate_model(extract_model(state), step))

    while step < config.steps:
        start_time = time.monotonic()
        stage = build_stage(step, state)
        pipeline = initial_pipeline if stage is initial_stage else build_pipeline(stage)
        setup_seconds = time.monotonic() - start_time
        step, state = _train_stage(run, stage, pipeline, step, state, extract_model)
        # The setup of a stage cannot be interrupted, so the next must be expected to fit.
        # Only the primary process's times count, since all processes must decide alike.
        if not run_on_primary_process(partial(run.budget.has_training_time, setup_seconds)):
            break
    return extract_model(state)


def _restore_or_create_state(
    run: Run,
    pipeline: InputPipeline,
    initialise_state: InitialiseState,
    extract_model: ExtractModel,
) -> tuple[int, PyTree]:
    """Return the step and the state of the latest checkpoint, or else 0 and a new state."""
    shapes = loop.infer_state_shapes(initialise_state, pipeline)

    def restore_leaves() -> list[Any]:
        verify = partial(_verify_checkpoint, run, extract_model)
        checkpoint = checkpoints.restore_checkpoint(run.workdir.checkpoints, shapes, verify)
        run.start_step, state, run.curves = checkpoint or (0, None, {})
        return [run.start_step, jax.tree.leaves(state)]

    step, leaves = run_on_primary_process(restore_leaves)
    if not step:
        return 0, loop.create_state(initialise_state, pipeline)
    state = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    return step, put_on_devices(state, pipeline.shardings.replicated)


def _train_stage(
    run: Run,
    stage: TrainingStage,
    pipeline: InputPipeline,
    step: int,
    state: PyTree,
    extract_model: ExtractModel,
) -> tuple[int, PyTree]:
    """Run `stage` from `step` and `state`, and return both as they were last saved."""
    config, label = run.config, "Training"
    if jax.device_count() > 1:
        label += f" on {pipeline.shardings.split.num_devices} of {jax.device_count()} devices"
    steps = range(step, min(stage.end_step, config.steps))
    validation_periods = config.save_every, config.evaluate_every
    periods = config.log_every, *validation_periods
    is_primary = get_process_index() == 0

    def request_stop() -> bool:
        is_out_of_time = is_primary and not run.budget.has_training_time()
        return is_out_of_time or signals.is_signal_pending()

    def record_output(output: loop.LoopOutput, is_validated: bool, is_saved: bool) -> None:
        run.log_scalars("loss", output.losses, output.step)
        if not (is_validated or is_saved):
            return
        host_state = jax.device_get(output.state)
        # A step's losses are computed before its update, so they do not reveal this.
        if not _is_finite(host_state):
            raise InputError(
                f"the gradient is not finite at step {output.step}; {loop.DIVERGENCE_ADVICE}"
            )
        model = extract_model(host_state)
        if is_validated and not signals.is_signal_pending():
            run.validate_model(model, output.step)
        if is_saved:
            checkpoint = checkpoints.Checkpoint(output.step, host_state, run.curves)
            checkpoints.save_checkpoint(run.workdir.checkpoints, checkpoint)
            run.save_model(model)
            run.summaries.flush()

    with signals.defer_signals(), create_progress_bar(label, "step", steps.stop, step) as bar:
        for output in loop.run_steps(
            stage.train_step, pipeline, state, steps, bar, periods, request_stop
        ):
            step, state, losses, should_stop = output
            is_last = should_stop or step == config.steps
            is_validated = is_last or any(step % period == 0 for period in validation_periods)
            # The next stage may take long to set up, so each one ends with a checkpoint.
            is_saved = is_last or step == steps.stop or step % config.save_every == 0
            run_on_primary_process(partial(record_output, output, is_validated, is_saved))
            bar.set_postfix(run.get_bar_values() | losses, refresh=is_validated)
            if is_saved:
                _raise_pending_signal(step)
    return step, state


def _raise_pending_signal(saved_step: int) -> None:
    try:
        run_on_all_processes(signals.raise_pending_signal)
    except Stopped as interrupt:
        message = f"stopped, and saved at step {saved_step}; run it again to resume"
        raise Stopped(interrupt.signal, message) from None


def _is_finite(state: PyTree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def _verify_checkpoint(
    run: Run, extract_model: ExtractModel, checkpoint: checkpoints.Checkpoint
) -> None:
    """Raise `ValueError` if a `checkpoint` without checksums cannot be one that was saved."""
    if not _is_finite(checkpoint.state):
        raise ValueError("it holds values that are not finite")
    if any(np.shape(points)[1:] != (2,) for points in checkpoint.curves.values()):
        raise ValueError("its curves are invalid")
    try:
        stored = read_model(run.workdir.model)
    except InputError:  # The model is missing or damaged, and will be rewritten.
        return
    if stored.metadata.get("step") == checkpoint.step:
        model = extract_model(checkpoint.state)
        if model.metadata["step"] != checkpoint.step or not all(
            np.array_equal(x, stored.arrays.get(name, x))
            for name, x in get_parameters(model).items()
        ):
            raise ValueError(f"it differs from {run.workdir.model.name} of the same step")
