"""Held-out examples of a general task: memories, measured with seeded parameters and noise."""

from collections.abc import Mapping
from functools import partial

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from imagine_jax.data.records import Records
from imagine_jax.evaluation.evaluator import EvaluationExample, ExampleLoader
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.imagination import Task
from imagine_jax.inference.predictor import Arrays, create_key
from imagine_jax.recipes.custom.parameters import list_parameters
from imagine_jax.storage.saved_model import SavedModel


def simulate_examples(
    model: SavedModel, task: Task, memory: Mapping[str, Records], seed: int
) -> list[ExampleLoader]:
    """Return a measurement by `task` of each record in `memory`, drawn from `seed` on demand.

    Each covers the centre of its record at the training size of `model`. As in training, a margin
    is rendered and then dropped, so that the renderer's boundary rule has no effect.
    """
    count, rng = max(map(len, memory.values())), np.random.default_rng(seed)
    indices = {name: np.resize(rng.permutation(len(x)), count) for name, x in memory.items()}
    record_size, size = next(iter(memory.values()))["image"].shape[1], model.metadata["size"]
    scalars = (x for x in list_parameters(task, size) if not x.shape and x.dtype.kind == "f")
    limits = {x.name: x.compute_limits() for x in scalars}
    margin = min(model.metadata["margin"], (record_size - size) // (2 * task.scale))
    extended_size = size + 2 * margin * task.scale

    def load_example(index: int) -> EvaluationExample:
        rows = {name: (records, indices[name][index]) for name, records in memory.items()}
        pixels = {
            name: _crop_centre(x["image"][row], extended_size) for name, (x, row) in rows.items()
        }
        layers: Arrays = task.denormalise_layers(jax.tree.map(dequantise_image, pixels))
        inputs = jax.device_get(_measure_layers(task, create_key(seed, index), layers, limits))
        if margin:
            measurement = inputs[task.input_name]
            inputs[task.input_name] = _crop_centre(measurement, len(measurement) - 2 * margin)
            layers = {n: _crop_centre(x, size) for n, x in layers.items()}
        source_ids = {name: int(x["source"][row]) for name, (x, row) in rows.items()}
        return EvaluationExample(inputs, layers, source_ids=source_ids)

    return [partial(load_example, index) for index in range(count)]


def _crop_centre(image: np.ndarray, size: int) -> np.ndarray:
    start = (len(image) - size) // 2
    return image[start : start + size, start : start + size]


@jax.jit(static_argnums=0)
def _measure_layers(
    task: Task, key: PRNGKeyArray, layers: Arrays, limits: Mapping[str, tuple[float, float]]
) -> Arrays:
    """Return the model's inputs for `layers`. A rare draw beyond `limits` would be refused."""
    parameter_key, noise_key = jax.random.split(key)
    drawn = task.draw_parameters(parameter_key, next(iter(layers.values())).shape[:2])
    parameters = {name: x.clip(*limits[name]) if name in limits else x for name, x in drawn.items()}
    return {task.input_name: task.measure(noise_key, layers, parameters), **parameters}
