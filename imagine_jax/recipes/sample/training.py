"""Fitting a scene's proposal to simulated images."""

import logging
import math
from functools import cache, partial

import jax
import numpy as np

from imagine_jax import sampling
from imagine_jax.recipes.sample import codecs, serialisation
from imagine_jax.recipes.sample.dataset import (
    MIN_SIMULATIONS,
    REPORT_STREAM,
    SceneDataset,
    simulate_example,
)
from imagine_jax.runtime.distributed import run_on_primary_process
from imagine_jax.runtime.progress import track_progress
from imagine_jax.sampling.posterior import choose_default_sampler, render_samples
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.fitting import fit_once
from imagine_jax.training.run import Run

_log = logging.getLogger(__name__)


def train_model(run: Run, dataset: SceneDataset) -> SavedModel:
    """Fit the proposal of `run`, with any shape space in `dataset`, and write an example image."""
    config, space = run.config, dataset.load_training_data().arrays
    scene = serialisation.build_scene(config, space)
    hidden = serialisation.build_hidden_mask(config, scene)
    get_default_sampler = cache(partial(choose_default_sampler, scene))

    def fit_model(step_count: int) -> SavedModel:
        count, key = step_count * config.batch_size, jax.random.key(config.seed)
        _log.info("Simulating %d images", count)
        show_progress = partial(track_progress, label="Simulating", unit="step")
        examples = sampling.simulate(scene, key, count, hidden, config.batch_size, show_progress)
        learned = sampling.fit_proposal(scene, examples, **config.proposal, seed=config.seed)
        arrays = {**learned._asdict(), "space": space}
        return run.create_model(arrays, default_sampler=get_default_sampler())

    def is_reusable(model: SavedModel, step_count: int) -> bool:
        return len(model.arrays["positions"]) == step_count * config.batch_size

    def write_example() -> None:
        position, image, _ = simulate_example(scene, 0, 0, REPORT_STREAM)
        image = np.where(hidden[..., None], np.nan, image)
        codecs.write_example(run.workdir.root, scene, image, render_samples(scene, position))

    model = fit_once(run, fit_model, is_reusable, math.ceil(MIN_SIMULATIONS / config.batch_size))
    run_on_primary_process(write_example)
    return model
