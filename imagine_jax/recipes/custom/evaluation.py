"""Scoring the layers of any task by PSNR, beside the task's initial estimate."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import numpy as np
from flax import linen as nn
from jaxtyping import PyTree

from imagine_jax import metrics
from imagine_jax.data.adversarial.problem import MemoryDataset
from imagine_jax.data.adversarial.synthesis import render_pairs
from imagine_jax.data.records import Records
from imagine_jax.errors import InputError
from imagine_jax.evaluation.adversarial.memories import build_memory_evaluator, list_pair_examples
from imagine_jax.evaluation.evaluator import (
    MODEL,
    EvaluationExample,
    Evaluator,
    ExampleLoader,
    Metrics,
    Purpose,
)
from imagine_jax.evaluation.labelled_files import list_labelled_examples
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.image.conversion import (
    convert_channels,
    count_colour_channels,
    format_image_size,
    split_alpha,
)
from imagine_jax.imagination import Generator, Observation, Task, Unrolling
from imagine_jax.imagination.task import Size
from imagine_jax.inference.adversarial.generator import GeneratorBatch
from imagine_jax.inference.predictor import Arrays, PredictFunction
from imagine_jax.recipes.custom.predictor import (
    build_predictor,
    convert_input,
    get_signature,
    predict_layers,
)
from imagine_jax.recipes.custom.simulation import simulate_examples
from imagine_jax.runtime.probes import probe_function
from imagine_jax.storage.saved_model import SavedModel

# An unrolled generator costs several passes of its network.
_VALIDATION_COUNT = 16

_compute_psnr = jax.jit(metrics.psnr)


def build_evaluator(model: SavedModel, dataset: MemoryDataset | None, task: Task) -> Evaluator:
    """Return the evaluator of `model`, on renderings by `task` of the memories of `dataset`."""
    evaluator = build_memory_evaluator(
        model,
        dataset,
        build_predictor(model, task),
        baselines={"guess": partial(_guess_layers, task, model.metadata["channels"])},
        render_examples=(
            partial(simulate_examples, model, task)
            if task.is_general
            else partial(render_examples, task)
        ),
        list_file_examples=partial(list_labelled_examples, get_signature(model, task)),
        compute_metrics=partial(compute_metrics, task),
    )
    if not task.is_general:
        return evaluator

    def list_examples(purpose: Purpose, seed: int) -> Sequence[ExampleLoader]:
        examples = evaluator.list_examples(purpose, seed)
        is_validation = purpose == "validation"
        return subsample_evenly(examples, _VALIDATION_COUNT) if is_validation else examples

    def predict_first_guess(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        run_network = partial(_run_first_guess, task, Unrolling(**model.config["unroll"]))
        stream = predict_layers(model, task, model.metadata["local"], run_network, inputs)
        return dict(stream.concatenate())

    return evaluator._replace(
        baselines={"guess": predict_first_guess},
        list_examples=list_examples,
        render_images=partial(_render_column, task, predict_first_guess),
    )


def render_examples(task: Task, memory: Mapping[str, Records], seed: int) -> list[ExampleLoader]:
    """Return renderings by `task` of all records in `memory`, whose layers are paired by `seed`."""
    return list_pair_examples(render_pairs(task, memory, max(map(len, memory.values())), seed))


def compute_metrics(task: Task, prediction: Arrays, example: EvaluationExample) -> Metrics:
    """Return the PSNR of each layer of `task` in `prediction` that `example` has a truth for.

    The peak value is the width of the layer's `value_range`.
    """
    scores = {}
    for layer in (x for x in task.layers if x.name in example.truth):
        truth = example.truth[layer.name]
        if task.is_general and truth.shape[:2] != prediction[layer.name].shape[:2]:
            raise InputError(
                f"its true {layer.name} is {format_image_size(truth)}, but the result is"
                f" {format_image_size(prediction[layer.name])}; save it at that size"
            )
        region, alpha = np.ones((*truth.shape[:2], 1), bool), split_alpha(truth)[1]
        # If the layer has no alpha, the colours under transparent pixels are arbitrary.
        if alpha.size and layer.channels == count_colour_channels(layer.channels):
            region = alpha > 0
        if not region.any():
            raise InputError(f"its true {layer.name} is fully transparent; remove it")
        images = (
            convert_channels(np.asarray(task.normalise_layers(layers)[layer.name]), layer.channels)
            for layers in (prediction, example.truth)
        )
        scores[f"{layer.name}_psnr"] = _compute_psnr(*images, region)
    return scores


def _guess_layers(task: Task, channel_count: int, image: np.ndarray) -> dict[str, np.ndarray]:
    """Return the layers that the generator corrects: the guess of `task`, or else 0.5."""
    assert task.guess
    inputs = convert_input(image, channel_count), np.ones((*image.shape[:2], 1), bool)
    guess = probe_function("the task's guess", task.guess, Observation._make(inputs))
    height, width = (n * task.scale for n in image.shape[:2])
    constant = {x.name: np.full((height, width, x.channels), 0.5, np.float32) for x in task.layers}
    return constant | {name: np.clip(layer, 0, 1) for name, layer in jax.device_get(guess).items()}


def _run_first_guess(task: Task, unrolling: Unrolling, batch: GeneratorBatch) -> Arrays:
    images, visible, parameters, size, margin = batch
    # The first guess uses no network.
    generator = Generator(task, nn.Sequential(()), unrolling=unrolling, margin=margin)
    observation = Observation._make((images, visible))
    return dict(jax.device_get(_compute_first_guess(generator, size, observation, parameters)))


@jax.jit(static_argnums=(0, 1))
def _compute_first_guess(
    generator: Generator, size: Size | None, observation: Observation, parameters: Arrays
) -> PyTree:
    return generator.compute_first_guess(observation, parameters, size)


def _render_column(
    task: Task,
    predict_first_guess: PredictFunction,
    example: EvaluationExample,
    predictions: Mapping[str, Arrays],
) -> Arrays:
    """Return a gallery column of a general `task`. The first guess replaces a named measurement."""
    column, versions = {}, {"imagined": predictions[MODEL], "true": example.truth}
    if task.measurement:
        guess = predictions.get("guess") or predict_first_guess(**example.inputs)
        versions = {"first guess of": guess, **versions}
    else:
        column["input"] = example.inputs["image"].clip(0, 1)
    for layer in task.layers:
        for label, layers in versions.items():
            image = task.normalise_layers(layers)[layer.name]
            if not layer.is_image:  # The first, middle and last channels become the colours.
                image = image[..., [0, layer.channels // 2, -1]]
            column[f"{label} {layer.name}"] = image
    return column
