"""Stages for recipes that learn from pairs: tuning a Gaussian filter, then training the rest."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from imagine_jax.inference.stage_selection import GAUSSIAN, LEARNED
from imagine_jax.optimisers import build_optimiser, build_tuning_optimiser
from imagine_jax.runtime.distributed import run_on_primary_process
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.loop import InitialiseState, TrainingStage
from imagine_jax.training.parameter_groups import GroupState, GroupTrainer
from imagine_jax.training.run import Run
from imagine_jax.training.stages import ExtractModel, train_stages

_log = logging.getLogger(__name__)

# From a key and one example to the parameters of each group.
InitialiseParams = Callable[[PRNGKeyArray, PyTree], dict[str, PyTree]]


class Objective(NamedTuple):
    """A loss, and the examples over which it is averaged.

    Attributes:
        compute_loss: A function of all parameter groups and one example.
        records: A tree of arrays whose leading axis indexes the records.
        make_example: Crops and augments one record, given a key.
    """

    compute_loss: Callable[[PyTree, PyTree], Array]
    records: PyTree
    make_example: Callable[[PyTree, PRNGKeyArray], PyTree] = lambda record, _: record


def train_supervised(
    run: Run,
    initialise_params: InitialiseParams,
    objective: Objective,
    build_learned_objective: Callable[[PyTree], Objective] | None = None,
) -> SavedModel:
    """Tune the group `GAUSSIAN` for any `config.tuning.steps`, then train the group `LEARNED`.

    Args:
        run: The config, the workdir and the logs.
        initialise_params: Creates the parameters from an example of `objective`.
        objective: The objective of the tuning, or of all training if there is no other.
        build_learned_objective: Returns the objective after the tuning, from the tuned parameters.
    """
    config, trainer = run.config, build_trainer(run.config)
    tuning_steps = config.tuning.steps if "tuning" in config else 0
    if config.steps <= tuning_steps:
        _log.info("Only the Gaussian is tuned, since steps is at most tuning.steps")
    make_stage = partial(build_supervised_stage, trainer, config.batch_size)
    initial_stage = make_stage(
        objective, GAUSSIAN if tuning_steps else LEARNED, tuning_steps or config.steps
    )

    def build_stage(step: int, state: GroupState) -> TrainingStage:
        if step < tuning_steps or not build_learned_objective:
            return initial_stage
        learned_objective = build_learned_objective(jax.device_get(state.average))
        return make_stage(learned_objective, LEARNED, config.steps)

    initialise_state = build_state_initialiser(trainer, initialise_params)
    return train_stages(run, initial_stage, initialise_state, build_stage, build_extractor(run))


def build_trainer(config: ConfigDict) -> GroupTrainer:
    """Return the optimisers that `config.optimiser` and any `config.tuning` describe."""
    optimisers = {LEARNED: build_optimiser(config.optimiser)}
    if "tuning" in config:
        optimisers[GAUSSIAN] = build_tuning_optimiser(config.tuning)
    return GroupTrainer(optimisers, config.optimiser.average_decay)


def build_supervised_stage(
    trainer: GroupTrainer, batch_size: int, objective: Objective, group: str, end_step: int
) -> TrainingStage:
    """Return a stage up to `end_step`, in which `trainer` fits `group` to `objective`.

    Each batch has `batch_size` examples, from records that are sampled with replacement.
    """

    def sample_batch(records: PyTree, key: PRNGKeyArray) -> PyTree:
        keys = jax.random.split(key, batch_size + 1)
        indices = jax.random.randint(keys[0], (batch_size,), 0, len(jax.tree.leaves(records)[0]))
        batch = jax.tree.map(lambda array: array[indices], records)
        return jax.vmap(objective.make_example)(batch, keys[1:])

    train_step = partial(trainer.step, group, objective.compute_loss)
    return TrainingStage(end_step, objective.records, sample_batch, train_step)


def build_state_initialiser(
    trainer: GroupTrainer, initialise_params: InitialiseParams
) -> InitialiseState:
    """Return the initialiser of `trainer`, which calls `initialise_params` on one example."""

    def initialise_state(key: PRNGKeyArray, batch: PyTree) -> GroupState:
        return trainer.init(initialise_params(key, jax.tree.map(lambda x: x[0], batch)))

    return initialise_state


def build_extractor(run: Run) -> ExtractModel:
    """Return a function that makes a model of `run` from the moving average in a `GroupState`."""
    # This includes the files that have left the training split since the run began.
    trained_on = run_on_primary_process(lambda: sorted(run.workdir.read_record().trained_on))

    def extract_model(state: GroupState) -> SavedModel:
        step = sum(map(int, state.steps.values()))
        return run.create_model(state.average, trained_on=trained_on, step=step)

    return extract_model
