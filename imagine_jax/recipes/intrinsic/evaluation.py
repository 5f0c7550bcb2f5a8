"""Scoring albedo and shading on products of held-out memories, or on the MIT objects."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.problem import MemoryDataset
from imagine_jax.data.adversarial.synthesis import render_pairs
from imagine_jax.data.benchmarks.mit import read_mit_object, split_mit_objects
from imagine_jax.data.records import Records
from imagine_jax.errors import InputError
from imagine_jax.evaluation.adversarial import intrinsic
from imagine_jax.evaluation.adversarial.memories import build_memory_evaluator, list_pair_examples
from imagine_jax.evaluation.evaluator import EvaluationExample, Evaluator, ExampleLoader
from imagine_jax.evaluation.labelled_files import list_labelled_examples
from imagine_jax.imagination.intrinsic import decode_log_light
from imagine_jax.inference.adversarial.linear_light import find_valid_pixels
from imagine_jax.inference.predictor import Arrays
from imagine_jax.recipes.intrinsic.dataset import SYNTHESIS_TASK, has_known_pixels
from imagine_jax.recipes.intrinsic.predictor import build_predictor, get_signature
from imagine_jax.storage.saved_model import SavedModel

_EXAMPLE_COUNT = 100


def build_evaluator(model: SavedModel, dataset: MemoryDataset | None) -> Evaluator:
    """Return the evaluator of `model`, on the held-out memories of `dataset` or on MIT objects."""
    return build_memory_evaluator(
        model,
        dataset,
        build_predictor(model),
        baselines={"constant_shading": intrinsic.assume_constant_shading},
        render_examples=partial(render_examples, ConfigDict(model.config)),
        list_file_examples=lambda files: list_labelled_examples(
            get_signature(model, **files.options), files, _add_valid_mask
        ),
        compute_metrics=intrinsic.compute_metrics,
        reduce_metrics=intrinsic.reduce_metrics,
        decode_record=_decode_record,
        convert_for_display=intrinsic.convert_for_display,
    )


def render_examples(
    config: ConfigDict, memory: Mapping[str, Records], seed: int
) -> list[ExampleLoader]:
    """Return products of the layers in `memory`, paired by `seed`, or the benchmark of `config`."""
    if config.benchmark:
        return [partial(load_mit_example, config, name) for name in split_mit_objects(config)[1]]

    def create_example(image: np.ndarray, layers: Arrays) -> EvaluationExample:
        truth = {name: _decode_light(layer) for name, layer in layers.items()}
        return _add_valid_mask(EvaluationExample(_decode_record(image), truth))

    pairs = render_pairs(SYNTHESIS_TASK, memory, _EXAMPLE_COUNT, seed)
    if not (pairs := pairs.filter_images(has_known_pixels)):
        raise InputError("the held-out albedos and shadings never overlap; add more of each")
    return list_pair_examples(pairs, create_example)


def load_mit_example(config: ConfigDict, name: str) -> EvaluationExample:
    """Return the MIT object `name` in `config.data_dir`, at full size."""
    truth = read_mit_object(config, name)
    return EvaluationExample({"image": truth.pop("image"), "valid": truth["valid"]}, truth)


def _decode_light(encoded: np.ndarray) -> np.ndarray:
    return np.minimum(decode_log_light(encoded), 1)  # type: ignore[arg-type]


def _decode_record(image: np.ndarray) -> Arrays:
    return {"image": _decode_light(image), "valid": image[..., 0] > 0}


def _add_valid_mask(example: EvaluationExample) -> EvaluationExample:
    """Return `example` with the truth `valid`: the pixels known in the input and in all layers."""
    images = example.inputs["image"], *example.truth.values()
    valid = np.all([find_valid_pixels(x)[..., 0] for x in images], axis=0)
    if not (valid := valid & example.inputs.get("valid", True)).any():
        raise InputError(
            "every pixel is black or transparent in it or its truth, or is not --valid; remove it"
        )
    return example._replace(truth={**example.truth, "valid": valid})
