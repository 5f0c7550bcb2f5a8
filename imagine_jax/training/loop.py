"""The training loop of every model that is trained by gradient descent."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from tqdm import tqdm

from imagine_jax.data.batches import create_batch_stream, replicate_data
from imagine_jax.errors import InputError
from imagine_jax.runtime import signals
from imagine_jax.runtime.sharding import Shardings, put_on_devices, select_shardings

Metrics = Mapping[str, Array]
# A pure function from a key and a batch to the state, which is opaque to the loop.
InitialiseState = Callable[[PRNGKeyArray, PyTree], PyTree]
# A pure function from the state, a batch and a key to the next state and the losses.
TrainStep = Callable[[PyTree, PyTree, PRNGKeyArray], tuple[PyTree, Metrics]]

DIVERGENCE_ADVICE = "what was saved is kept, but use a lower learning rate, in a new --workdir"


class TrainingStage(NamedTuple):
    """A range of steps with the same data and the same update, such as pre-training.

    Attributes:
        end_step: The step count at which the next stage begins.
        arrays: The training data. Lazy arrays that exceed `resident_mib` are streamed from disk.
        sample_batch: A pure function from `arrays` and a key to an augmented batch.
        train_step: The update.
    """

    end_step: int
    arrays: PyTree
    sample_batch: Callable[[PyTree, PRNGKeyArray], PyTree]
    train_step: TrainStep


class InputPipeline(NamedTuple):
    """The batches of a stage.

    Attributes:
        iterate_batches: Yields the batches from a zero-based step onwards.
        shardings: The devices over which each batch is split.
        seed: Determines, with the step, each batch and each key.
    """

    iterate_batches: Callable[[int], Generator[PyTree, None, None]]
    shardings: Shardings
    seed: int


class LoopOutput(NamedTuple):
    """The `state` after `step` steps, with the mean `losses` since the previous output."""

    step: int
    state: PyTree
    losses: dict[str, float]
    should_stop: bool


def build_pipeline(
    stage: TrainingStage, seed: int, batch_size: int, resident_mib: float = math.inf
) -> InputPipeline:
    """Return the batches of `stage` for `seed`, split over the devices that `batch_size` allows.

    The stage's arrays are copied to the devices unless they exceed `resident_mib`.
    """
    shardings = select_shardings(batch_size)
    arrays = replicate_data(stage.arrays, shardings, resident_mib * 2**20)
    return InputPipeline(
        create_batch_stream(arrays, stage.sample_batch, seed, shardings), shardings, seed
    )


def _derive_key(seed: Array, step: Array | int) -> PRNGKeyArray:
    # Batches fold the step into `key(seed)`, so the model's keys start from another root.
    return jax.random.fold_in(jax.random.key(~seed), step)


def _get_first_batch(pipeline: InputPipeline) -> PyTree:
    with closing(pipeline.iterate_batches(0)) as batch_iterator:
        return next(batch_iterator)


def create_state(initialise_state: InitialiseState, pipeline: InputPipeline) -> PyTree:
    """Return `initialise_state` of the first batch of `pipeline`, replicated on its devices."""
    initialise = jax.jit(
        # The inner `jit` reuses the trace of `infer_state_shapes`.
        lambda seed, batch: jax.jit(initialise_state)(_derive_key(seed, 0), batch),
        out_shardings=pipeline.shardings.replicated,
        # It runs once, and optimising it would make it five times as slow to compile.
        compiler_options={"xla_backend_optimization_level": 0},
    )
    return initialise(pipeline.seed, _get_first_batch(pipeline))


def infer_state_shapes(initialise_state: InitialiseState, pipeline: InputPipeline) -> PyTree:
    """Return the shapes and dtypes of `create_state` for the same arguments."""
    return jax.eval_shape(initialise_state, jax.random.key(0), _get_first_batch(pipeline))


def run_steps(
    train_step: TrainStep,
    pipeline: InputPipeline,
    state: PyTree,
    steps: range,
    bar: tqdm,
    output_periods: Sequence[int] = (),
    request_stop: Callable[[], bool] = signals.is_signal_pending,
) -> Iterator[LoopOutput]:
    """Apply `train_step` to `state` and to the batches of `pipeline`, and yield the results.

    Each step donates the previous state, so a yielded state is valid only until the next output is
    requested. A loss that is not finite raises `InputError` before its state is yielded.

    Args:
        train_step: The update.
        pipeline: The batches.
        state: The state after `steps.start` steps.
        steps: The zero-based indices of the steps to run.
        bar: A progress bar to advance at each step.
        output_periods: An output follows each multiple of any of these, and the last step.
        request_stop: Once it returns true in any process, all end early at the same step.
    """

    # Called from Python: inside `lax.scan`, the gradients of convolutions are far slower on a CPU.
    @jax.jit(donate_argnums=0, out_shardings=pipeline.shardings.replicated)
    def advance(state: PyTree, batch: PyTree, seed: Array, step: Array, requests: Array) -> PyTree:
        state, losses = train_step(state, batch, _derive_key(seed, step))
        return state, losses, requests.any() | ~jnp.isfinite(jnp.stack([*losses.values()])).all()

    # Each device's stop request is an input of the step, so agreeing needs no further collective.
    split = pipeline.shardings.split
    requests = {x: put_on_devices(np.full(split.num_devices, x), split) for x in (False, True)}
    pending_losses: list[Metrics] = []
    stop_flag = False
    with closing(pipeline.iterate_batches(steps.start)) as batch_iterator:
        for step, batch in zip(
            range(steps.start + 1, steps.stop + 1), batch_iterator, strict=False
        ):
            previous_flag = stop_flag
            state, losses, stop_flag = advance(
                state, batch, pipeline.seed, step, requests[request_stop()]
            )
            # Waiting for the previous step keeps the device busy, and the bar close to it.
            was_stopped = bool(previous_flag)
            pending_losses.append(losses)
            bar.update()
            if was_stopped or step == steps.stop or any(step % x == 0 for x in output_periods):
                mean_losses = _average_losses(jax.device_get(pending_losses), step)
                should_stop, pending_losses = bool(stop_flag), []
                yield LoopOutput(step, state, mean_losses, should_stop)
                if should_stop:
                    return


def _average_losses(rows: list[Metrics], last_step: int) -> dict[str, float]:
    for step, row in enumerate(rows, start=last_step - len(rows) + 1):
        for name, value in row.items():
            if not math.isfinite(value):
                raise InputError(f"the {name} loss is {value} at step {step}; {DIVERGENCE_ADVICE}")
    return {name: math.fsum(float(row[name]) for row in rows) / len(rows) for name in rows[0]}
