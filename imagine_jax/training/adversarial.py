"""Stages for imagination priors: pre-training on any pairs, then one per round of retrieval."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.batches import (
    UnpairedArrays,
    sample_paired_batch,
    sample_simulated_batch,
    sample_unpaired_batch,
)
from imagine_jax.data.adversarial.neighbours import NeighbourTable
from imagine_jax.data.adversarial.problem import AdversarialProblem
from imagine_jax.data.batches import replicate_data
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.imagination import LossWeights, State, Task, Trainer, rehearsal_loss
from imagine_jax.inference.adversarial.generator import (
    build_discriminator,
    build_generator,
    generate_layers,
)
from imagine_jax.optimisers import build_optimiser
from imagine_jax.runtime.distributed import run_on_primary_process
from imagine_jax.runtime.sharding import select_shardings
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.loop import TrainingStage, TrainStep
from imagine_jax.training.neighbour_tables import remove_neighbour_tables, update_neighbour_tables
from imagine_jax.training.run import Run
from imagine_jax.training.stages import train_stages


def train_adversarial(run: Run, dataset: DatasetSplits[Any, AdversarialProblem]) -> SavedModel:
    """Train or resume `run` on the problem in `dataset`, and return its model."""
    config, problem = run.config, dataset.load_training_data().arrays
    trainer = build_trainer(config, problem.task, problem.margin)
    initial_tables = update_neighbour_tables(run, problem).values()
    build_unpaired_stage = create_unpaired_stage_builder(config, problem, trainer)
    period = config.retrieval.again_every or config.steps
    initial_stage = build_unpaired_stage(initial_tables, period)

    def build_stage(step: int, state: State) -> TrainingStage:
        if problem.pairs and step < config.pretrain_steps:
            return _build_pretraining_stage(config, problem, trainer)
        if step < period:
            return initial_stage
        start_step = step - step % period
        if step == start_step:
            # A run that ended before its next checkpoint may have left tables of other weights.
            run_on_primary_process(partial(remove_neighbour_tables, run, step))
        generate = partial(generate_layers, trainer.generator, jax.device_get(state.variables))
        tables = update_neighbour_tables(run, problem, start_step, generate)
        return build_unpaired_stage(tables.values(), start_step + period)

    def extract_model(state: State) -> SavedModel:
        params = {**state.variables, "discriminators": state.params["discriminators"]}
        return run.create_model(params, step=int(state.step))

    return train_stages(run, initial_stage, trainer.init, build_stage, extract_model)


def retrieve_neighbours(run: Run, dataset: DatasetSplits[Any, AdversarialProblem]) -> list[Path]:
    """Build the missing or stale neighbour tables of `dataset` in `run`, and return all paths."""
    return list(update_neighbour_tables(run, dataset.load_training_data().arrays))


def build_trainer(config: ConfigDict, task: Task, margin: int = 0) -> Trainer:
    """Return the networks, losses and optimiser that `config` describes for `task` and `margin`."""
    dtype = jnp.bfloat16 if config.bfloat16 else jnp.float32
    return Trainer(
        generator=build_generator(config, task, dtype).clone(margin=margin),
        discriminator=build_discriminator(config, dtype),
        optimiser=build_optimiser(config.optimiser),
        weights=LossWeights(**config.loss),
        average_decay=config.optimiser.average_decay,
        rehearsal_loss=partial(
            rehearsal_loss, power=config.rehearsal.power, log_floor=config.rehearsal.log_floor
        ),
        noise=config.noise.deviation,
        noise_steps=config.noise.steps,
    )


def create_unpaired_stage_builder(
    config: ConfigDict, problem: AdversarialProblem, trainer: Trainer
) -> Callable[[Iterable[NeighbourTable], int], TrainingStage]:
    """Return a function from each layer's table and an end step to a stage of `trainer`.

    The records of `problem` are copied to the devices once, if `config.resident_mib` allows.
    """
    memory = {name: records["image"] for name, records in problem.memory.items()}
    train_step = _build_train_step(config, trainer)
    if (inputs := problem.inputs) is None:
        simulate_batch = partial(sample_simulated_batch, problem, config)
        return lambda _, end_step: TrainingStage(end_step, memory, simulate_batch, train_step)
    arrays = replicate_data(
        UnpairedArrays(inputs["image"], inputs["visible"], problem.corners, memory, {}),
        select_shardings(config.batch_size),
        config.resident_mib * 2**20,
    )
    sample_batch = partial(sample_unpaired_batch, problem, config)

    def build_stage(tables: Iterable[NeighbourTable], end_step: int) -> TrainingStage:
        neighbours = {
            layer.name: table.get_memory_indices(problem.memory[layer.name])
            for layer, table in zip(problem.task.layers, tables, strict=True)
        }
        stage_arrays = arrays._replace(neighbours=neighbours)
        return TrainingStage(end_step, stage_arrays, sample_batch, train_step)

    return build_stage


def _build_train_step(config: ConfigDict, trainer: Trainer) -> TrainStep:
    """Return the step of `trainer` for the devices that `config.batch_size` is split over."""
    split = select_shardings(config.batch_size).split
    if not trainer.generator.unrolling or split.num_devices == 1:
        return trainer.step
    # XLA does not partition an FFT: it would gather the whole batch on each device, for each one.
    (axis_name,), replicated = split.spec, PartitionSpec()
    return jax.shard_map(
        dataclasses.replace(trainer, axis_name=axis_name).step,
        mesh=split.mesh,
        in_specs=(replicated, split.spec, replicated),
        out_specs=replicated,
        check_vma=False,  # `Trainer.step` averages the gradients itself, as under `pmap`.
    )


def _build_pretraining_stage(
    config: ConfigDict, problem: AdversarialProblem, trainer: Trainer
) -> TrainingStage:
    assert problem.pairs
    names = "image", "visible", *(f"truth_{name}" for name in problem.memory)
    trainer = dataclasses.replace(trainer, weights=LossWeights(reconstruction=0.0, imitation=1.0))
    return TrainingStage(
        config.pretrain_steps,
        {name: problem.pairs[name] for name in names},
        partial(sample_paired_batch, problem, config),
        _build_train_step(config, trainer),
    )
