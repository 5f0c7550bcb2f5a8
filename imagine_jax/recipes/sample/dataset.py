"""The data of `sample`: simulations from the prior, and for bodies a shape space."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from imagine_jax.data.benchmarks import makehuman
from imagine_jax.data.dataset import DatasetSplits, TrainingData
from imagine_jax.errors import InputError
from imagine_jax.recipes.sample.serialisation import build_scene
from imagine_jax.sampling import Scene
from imagine_jax.sampling.scenes.shapes import ShapeSpace
from imagine_jax.storage.workdir import DatasetIdentity

MIN_SIMULATIONS = 2
# Independent streams of random keys. Training uses neither.
TEST_STREAM, REPORT_STREAM = 1 << 30, (1 << 30) + 1
_MAX_FEATURE_ELEMENTS = 1 << 30

SceneDataset = DatasetSplits[tuple[()], ShapeSpace | None]


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> SceneDataset:
    """Return empty splits, whose training data is the shape space of `config.scene`, if any."""

    @cache
    def load_training_data() -> TrainingData[ShapeSpace | None]:
        is_body = config.scene == "body"
        space, digest = makehuman.load_shape_space(config.data_dir) if is_body else (None, 0)
        scene = build_scene(config, space)
        image = jax.ShapeDtypeStruct(scene.shape, np.float32)
        feature_count = jax.eval_shape(scene.compute_features, image).size
        max_count = _MAX_FEATURE_ELEMENTS // max(feature_count, 64)
        if not MIN_SIMULATIONS <= (count := config.steps * config.batch_size) <= max_count:
            raise InputError(
                f"--config.steps times batch_size is {count} simulations; it must be at least"
                f" {MIN_SIMULATIONS}, and at most {max_count} for their features to fit in memory"
            )
        return TrainingData(space, DatasetIdentity(str(digest), {digest}, set()))

    return DatasetSplits((), (), load_training_data)


def simulate_example(
    scene: Scene, seed: int, index: int, stream: int = TEST_STREAM
) -> tuple[np.ndarray, np.ndarray, PRNGKeyArray]:
    """Return example `index` of `stream` and `seed`: a position in `scene`, its image and a key."""
    stream_key = jax.random.fold_in(jax.random.key(seed), stream)
    simulation_key, sampler_key = jax.random.split(jax.random.fold_in(stream_key, index))
    position, image = jax.device_get(scene.simulate(simulation_key))
    return position, image, sampler_key
