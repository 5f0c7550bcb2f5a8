"""The labels and probabilities that the recipes which label pixels read and write."""

import numpy as np

from imagine_jax import bilateral
from imagine_jax.errors import InputError
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.io import codecs
from imagine_jax.io.labels.classes import Classes
from imagine_jax.storage.saved_model import SavedModel


def get_label_fields(model: SavedModel) -> dict[str, Field]:
    """Return the outputs of `model`. If trained, it encodes labels as its training files do."""
    unknown = model.config["unknown"]
    if "classes" in model.metadata:
        classes = Classes(**model.metadata["classes"])
        label_codec = codecs.create_label_codec(
            unknown, classes.legend, classes.read_initial_labels
        )
    else:
        label_codec = codecs.create_label_codec(unknown)
    probabilities = Field(codecs.PROBABILITIES, rank=3)
    return {"probabilities": probabilities, "labels": Field(label_codec, rank=2)}


def get_segmenter_signature(model: SavedModel) -> Signature:
    """Return the signature of the segmenter `model`. SLIC cannot be traced, so it has no export."""
    return Signature({"image": Field(codecs.IMAGE, rank=3)}, get_label_fields(model))


def check_label_count(label_count: int, expected_count: int) -> None:
    """Raise `InputError` if probabilities have `label_count` labels, not `expected_count`."""
    if label_count != expected_count:
        raise InputError(
            f"the probabilities are of {label_count} labels, but this CRF is for {expected_count};"
            " use those of one network throughout"
        )


def normalise_probabilities(probabilities: np.ndarray, label_count: int) -> np.ndarray:
    """Validate `probabilities` of `label_count` labels, and return them as a CRF interprets them.

    A single channel is expanded to two, and each value is at least 1e-5.
    """
    probabilities = np.exp(-np.asarray(bilateral.unaries_from_probabilities(probabilities)))
    check_label_count(probabilities.shape[-1], label_count)
    return probabilities
