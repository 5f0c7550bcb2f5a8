"""The evaluator of the priors whose examples are rendered from held-out memories."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from imagine_jax.data.adversarial.problem import MemoryDataset
from imagine_jax.data.records import Records
from imagine_jax.evaluation.evaluator import (
    MODEL,
    EvaluationExample,
    EvaluationResult,
    Evaluator,
    ExampleLoader,
    LabelledFiles,
    Metrics,
    Purpose,
    Scores,
    average_metrics,
)
from imagine_jax.evaluation.gallery import GALLERY_COLUMNS, build_gallery
from imagine_jax.evaluation.held_out import select_held_out_records
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.inference.predictor import Arrays, PredictFunction, Predictor, bind_predictor
from imagine_jax.storage.saved_model import SavedModel

_VALIDATION_COUNT = 100


def list_pair_examples(
    pairs: Records,
    create_example: Callable[[np.ndarray, Arrays], EvaluationExample] = lambda image, layers: (
        EvaluationExample({"image": image}, layers)
    ),
) -> list[ExampleLoader]:
    """Return `create_example` of the image and the true layers, in 0..1, of each of `pairs`."""
    columns = {
        n.removeprefix("truth_"): x for n, x in pairs.columns.items() if n.startswith("truth_")
    }

    def load_example(index: int) -> EvaluationExample:
        layers = {name: dequantise_image(column[index]) for name, column in columns.items()}
        example = create_example(dequantise_image(pairs["image"][index]), layers)
        sources = {n: pairs.columns.get(f"source_{n}", pairs["source"]) for n in example.truth}
        return example._replace(source_ids={n: int(x[index]) for n, x in sources.items()})

    return [partial(load_example, index) for index in range(len(pairs))]


def render_comparison(
    convert_for_display: Callable[[Arrays], Arrays],
    example: EvaluationExample,
    predictions: Mapping[str, Arrays],
) -> Arrays:
    """Return a gallery column: the input of `example`, then each predicted layer above its truth.

    `predictions[MODEL]` holds those layers. All arrays first pass through `convert_for_display`.
    """
    truth = convert_for_display(example.truth)
    column = {"input": convert_for_display(example.inputs)["image"]}
    for name, image in convert_for_display(predictions[MODEL]).items():
        column[f"imagined {name}"] = image
        if name in truth:
            column[f"true {name}"] = truth[name]
    return column


def add_input_gallery(
    result: EvaluationResult,
    inputs: Iterable[Arrays],
    predict: PredictFunction,
    render_images: Callable[[EvaluationExample, Mapping[str, Arrays]], Arrays],
) -> EvaluationResult:
    """Return `result` with a gallery of `predict` on unlabelled `inputs`, by `render_images`."""
    columns = [render_images(EvaluationExample(x, {}), {MODEL: predict(**x)}) for x in inputs]
    return result._replace(galleries=[*result.galleries, build_gallery("Your inputs", columns)])


def build_memory_evaluator(
    model: SavedModel,
    dataset: MemoryDataset | None,
    predictor: Predictor,
    *,
    baselines: Mapping[str, PredictFunction],
    render_examples: Callable[[Mapping[str, Records], int], Sequence[ExampleLoader]],
    list_file_examples: Callable[[LabelledFiles], Sequence[ExampleLoader]],
    compute_metrics: Callable[[Arrays, EvaluationExample], Metrics],
    reduce_metrics: Callable[[Sequence[Metrics]], Scores] = average_metrics,
    decode_record: Callable[[np.ndarray], Arrays] = lambda image: {"image": image},
    convert_for_display: Callable[[Arrays], Arrays] = lambda arrays: arrays,
) -> Evaluator:
    """Return the evaluator of the prior `model`, on renderings of its held-out memories.

    `dataset` is None for a user's labelled files. `render_examples` returns the examples for each
    layer's held-out records and a seed. `convert_for_display` converts inputs or layers to gallery
    images. If `model` has real inputs, they get a second gallery, for which `decode_record`
    converts a record's image, in 0..1, to the inputs of `predictor`. The other arguments are fields
    of `Evaluator`.
    """
    predict = bind_predictor(predictor)
    render_images = partial(render_comparison, convert_for_display)

    def list_examples(purpose: Purpose, seed: int) -> Sequence[ExampleLoader]:
        assert dataset
        memory = {name: select_held_out_records(x, model) for name, x in dataset.evaluation.items()}
        examples = render_examples(memory, seed)
        return (
            subsample_evenly(examples, _VALIDATION_COUNT) if purpose == "validation" else examples
        )

    def extend_result(result: EvaluationResult, purpose: Purpose) -> EvaluationResult:
        if not dataset or purpose == "test" or not model.config["inputs"]:
            return result
        inputs = dataset.load_training_data().arrays.inputs
        assert inputs
        records = map(dequantise_image, subsample_evenly(inputs["image"], GALLERY_COLUMNS))
        return add_input_gallery(result, map(decode_record, records), predict, render_images)

    return Evaluator(
        predict,
        baselines,
        list_examples,
        list_file_examples,
        compute_metrics,
        render_images,
        reduce_metrics,
        count_name="images",
        extend_result=extend_result,
    )
