"""In-painting runs, in JAX and in PyTorch, that advance in intervals so that they can be timed."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict
from timing import time_rounds
from tqdm import tqdm

from imagine_jax.data.adversarial.neighbours import NeighbourTable
from imagine_jax.data.adversarial.problem import AdversarialProblem
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.records import Records
from imagine_jax.evaluation.evaluator import EvaluationResult, evaluate_model
from imagine_jax.image.batching import map_image_chunks
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.imagination import State, Trainer
from imagine_jax.inference.predictor import bind_predictor
from imagine_jax.recipes import configuration, inpaint
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.storage.workdir import Workdir
from imagine_jax.training import adversarial, loop
from imagine_jax.training.neighbour_tables import update_neighbour_tables
from imagine_jax.training.run import Run
from imagine_jax.training.time_budget import TimeBudget

CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"
STEPS_PER_INTERVAL = 25

# From a batch of images and their visibility masks to the completed images.
CompleteImages = Callable[[np.ndarray, np.ndarray], np.ndarray]


class TrainingSetup(NamedTuple):
    """An in-painting run with its data loaded and its neighbours retrieved, which is not timed."""

    run: Run
    dataset: DatasetSplits[Records, AdversarialProblem]
    table: NeighbourTable
    trainer: Trainer
    pipeline: loop.InputPipeline

    def extract_model(self, state: State) -> SavedModel:
        """Return the model of the generator in `state`."""
        return self.run.create_model(state.variables, step=int(state.step))


def prepare_training(config: ConfigDict, workdir: Path) -> TrainingSetup:
    """Load the data of the in-painting `config`, and retrieve its neighbours into `workdir`."""
    dataset = inpaint.RECIPE.load_dataset(config, None)
    problem, identity, metadata = dataset.load_training_data()

    def score_model(model: SavedModel) -> EvaluationResult:
        evaluator = inpaint.RECIPE.build_evaluator(model, dataset)
        return evaluate_model(evaluator, evaluator.list_examples("validation", 0), "validation")

    metadata = {**metadata, "held_out": sorted(identity.evaluation_ids)}
    stored_config = configuration.serialise_config(config)
    run = Run(config, stored_config, Workdir(workdir), metadata, score_model, TimeBudget())
    (table,) = update_neighbour_tables(run, problem).values()
    trainer = adversarial.build_trainer(config, problem.task)
    build_stage = adversarial.create_unpaired_stage_builder(config, problem, trainer)
    pipeline = loop.build_pipeline(
        build_stage([table], config.steps), config.seed, config.batch_size, config.resident_mib
    )
    return TrainingSetup(run, dataset, table, trainer, pipeline)


def prepare_mnist_training(name: str, data_directory: str, validate: bool) -> TrainingSetup:
    """Prepare `configs/<name>.py` on `data_directory`, with the validation split if `validate`."""
    config = configuration.load_config(str(CONFIG_DIRECTORY / f"{name}.py"))
    config.update(data_dir=data_directory, validate=validate)
    with tempfile.TemporaryDirectory() as workdir:
        return prepare_training(config, Path(workdir))


def iterate_states(setup: TrainingSetup, interval: int = STEPS_PER_INTERVAL) -> Iterator[State]:
    """Train `setup`, and yield its state after every `interval` steps."""
    state = loop.create_state(setup.trainer.init, setup.pipeline)
    steps, bar = range(setup.run.config.steps), tqdm(disable=True)
    for output in loop.run_steps(setup.trainer.step, setup.pipeline, state, steps, bar, [interval]):
        yield output.state


def train_with_jax(setup: TrainingSetup) -> Iterator[CompleteImages]:
    """Train `setup`, and yield the current model after every `STEPS_PER_INTERVAL` steps."""

    def complete_images(state: State, images: np.ndarray, visible: np.ndarray) -> np.ndarray:
        predictor = inpaint.RECIPE.build_predictor(setup.extract_model(jax.device_get(state)))
        predict, examples = bind_predictor(predictor), zip(images, visible, strict=True)
        return np.stack([predict(image=image, hole=~mask)["image"] for image, mask in examples])

    return (partial(complete_images, state) for state in iterate_states(setup))


def train_with_pytorch(setup: TrainingSetup) -> Iterator[CompleteImages]:
    """Do what `train_with_jax` does for `setup`, with the paper's networks in PyTorch."""
    import torch_baseline  # PyTorch is optional.

    inputs, memory = setup.dataset.load_training_data().arrays.inputs, setup.dataset.train
    train_step, complete_images = torch_baseline.build_trainer(
        setup.run.config,
        dequantise_image(inputs["image"][:]),
        inputs["visible"][:],
        dequantise_image(memory["image"][:]),
        setup.table.get_memory_indices(memory),
    )
    for _ in range(setup.run.config.steps // STEPS_PER_INTERVAL):
        for _ in range(STEPS_PER_INTERVAL):
            train_step()
        yield partial(map_image_chunks, complete_images)


def measure_step_rates(
    *runs: Iterator[object], interval: int = STEPS_PER_INTERVAL, round_count: int = 7
) -> list[float]:
    """Return the median steps per second of `runs`, each of which yields every `interval` steps.

    The runs are interleaved for `round_count` rounds. The first includes compilation, and is
    excluded.
    """
    seconds = time_rounds([partial(next, run) for run in runs], round_count)
    return (interval / np.median(seconds[1:], axis=0)).tolist()
