"""The evaluator of the recipes that label the pixels of an image."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.labelling.examples import read_classes, read_labelled_image
from imagine_jax.data.sources import SourceFile
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.evaluation.evaluator import (
    EvaluationExample,
    Evaluator,
    ExampleLoader,
    LabelledFiles,
    Metrics,
    Purpose,
)
from imagine_jax.evaluation.held_out import list_held_out_examples
from imagine_jax.evaluation.labelled_files import list_labelled_examples
from imagine_jax.evaluation.labelling.confusions import (
    LabelMap,
    colourise_labels,
    count_confusions,
    summarise_confusions,
)
from imagine_jax.image.conversion import split_alpha
from imagine_jax.inference.labelling.fields import normalise_probabilities
from imagine_jax.inference.predictor import Arrays, PredictFunction
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.io import codecs, images, listing
from imagine_jax.io.labels.classes import Classes, check_shared_values
from imagine_jax.storage.saved_model import SavedModel

_log = logging.getLogger(__name__)

# From a held-out file, its image and the model's classes to the example's inputs.
LoadInputs = Callable[[SourceFile, np.ndarray, Classes], Arrays]

# This decodes to the path, since reading a label file needs classes that may depend on all files.
_LABEL_PATH = Field(
    codecs.Codec(images.SUFFIXES, lambda path, _: codecs.Decoded(path)), is_aligned=False
)
_SIGNATURE = Signature(
    {
        "image": Field(codecs.IMAGE),
        "probabilities": Field(codecs.PROBABILITIES),
        "labels": _LABEL_PATH,
    },
    {"labels": _LABEL_PATH},
)


def build_label_evaluator(
    model: SavedModel,
    dataset: DatasetSplits | None,
    predict: PredictFunction,
    baselines: Mapping[str, PredictFunction],
    load_inputs: LoadInputs = lambda file, image, classes: {"image": image},
) -> Evaluator:
    """Return an evaluator that compares each method's `labels` with label files.

    Args:
        model: Its classes number the labels. If it is untrained, the user's files define them.
        dataset: Has the held-out files, if they are to be scored.
        predict: The model as a function.
        baselines: The other methods.
        load_inputs: Returns the inputs of a held-out example.
    """

    def load_example(file: SourceFile, _: np.random.Generator) -> EvaluationExample:
        classes = Classes(**model.metadata["classes"])
        image, labels = read_labelled_image(file, classes)
        inputs = load_inputs(file, image, classes)
        return EvaluationExample(inputs, {"labels": labels, "classes": classes}, path=file.path)

    def list_examples(purpose: Purpose, seed: int) -> Sequence[ExampleLoader]:
        assert dataset
        return list_held_out_examples(model, dataset.evaluation, load_example, purpose, seed)

    return Evaluator(
        predict,
        baselines,
        list_examples,
        partial(_list_file_examples, model),
        _compute_metrics,
        _render_images,
        summarise_confusions,
    )


def predict_unrefined(image: np.ndarray, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Return the most probable labels, or `labels` with each unknown one set to the nearest."""
    if (labels := inputs.get("labels")) is None:
        return {"labels": inputs["probabilities"].argmax(axis=-1)}
    nearest = ndimage.distance_transform_edt(
        labels < 0, return_distances=False, return_indices=True
    )
    return {"labels": labels[tuple(nearest)]}


def _compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    label_count = len(example.truth["classes"].colours)
    return count_confusions(prediction["labels"], example.truth["labels"], label_count)


def _render_images(example: EvaluationExample, predictions: Mapping[str, Arrays]) -> Arrays:
    colours = np.array(example.truth["classes"].colours)
    label_maps = {**predictions, "truth": example.truth}
    rows = {name: colourise_labels(x["labels"], colours) for name, x in label_maps.items()}
    return {"image": example.inputs["image"], **rows}


def _list_file_examples(model: SavedModel, files: LabelledFiles) -> list[ExampleLoader]:
    loaders, unknown = list_labelled_examples(_SIGNATURE, files), model.config["unknown"]
    is_trained = "classes" in model.metadata
    if is_trained:
        classes = Classes(**model.metadata["classes"])
    else:
        classes = _read_file_classes(files, loaders[0]().inputs, unknown)

    def read_labels(path: Path, image: np.ndarray) -> LabelMap:
        labels = classes.read(path, unknown if is_trained else None)
        codecs.check_same_size("the image", image, path, labels)
        if labels.max() < 0:
            raise InputError(f"every pixel of {path} is unknown; label some, or remove the image")
        if not is_trained and not np.take(classes.shares, labels[labels >= 0]).all():
            message = (
                "warning: %s has a label that is in no truth file; do both use the same values?"
            )
            _log.warning(message, path)
        return labels

    def load_example(load_files: ExampleLoader) -> EvaluationExample:
        example = load_files()
        inputs, image = dict(example.inputs), example.inputs["image"]
        with add_error_context(example.path):
            truth = read_labels(example.truth["labels"], image)
            if "labels" in inputs:
                inputs["labels"] = read_labels(inputs["labels"], image)
            if "probabilities" in inputs:
                label_count = len(classes.colours)
                inputs["probabilities"] = normalise_probabilities(
                    inputs["probabilities"], label_count
                )
        truth = np.where((split_alpha(image)[1] > 0).all(axis=-1), truth, -1)
        return example._replace(inputs=inputs, truth={"labels": truth, "classes": classes})

    return [partial(load_example, loader) for loader in loaders]


def _read_file_classes(files: LabelledFiles, first_inputs: Arrays, unknown: str) -> Classes:
    """Return the classes of the truth and of any input labels, with the truth's frequencies."""
    input_paths = [files.inputs, *files.paired_paths.values()]
    entries = listing.list_files(files.truth, images.SUFFIXES, input_paths)
    truth_count, label_count = len(entries), None
    if "labels" in first_inputs:
        excluded_paths = [files.inputs, files.truth]
        entries += listing.list_files(files.paired_paths["labels"], images.SUFFIXES, excluded_paths)
        check_shared_values(entry.path for entry in entries)
    else:
        label_count = max(first_inputs["probabilities"].shape[-1], 2)
    return read_classes({entry: entry.path for entry in entries}, truth_count, unknown, label_count)
