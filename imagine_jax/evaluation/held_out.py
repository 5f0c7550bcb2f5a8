"""Selecting the files or records that were held out when a model was trained."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile, get_file_id
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationExample, ExampleLoader, Purpose
from imagine_jax.evaluation.gallery import GALLERY_COLUMNS
from imagine_jax.image.batching import subsample_evenly
from imagine_jax.storage.saved_model import SavedModel

_MAX_EXAMPLES = 200
# Evaluation holds its records in memory, and more than these would hardly change a mean.
_MAX_EVALUATION_PIXELS = 500 * 128**2


def _create_missing_data_error(model: SavedModel, noun: str) -> InputError:
    return InputError(
        f"none of the model's {len(model.metadata['held_out'])} held-out {noun} is in its data"
        " directories; restore them, or score other files with --inputs and --truth"
    )


def select_held_out_records(records: Records, model: SavedModel) -> Records:
    """Return a bounded number of the evaluation `records` that were held out from `model`."""
    if not (records := records.where(np.isin(records["source"], model.metadata["held_out"]))):
        raise _create_missing_data_error(model, "images")
    return records.subsample(_MAX_EVALUATION_PIXELS)


def list_held_out_examples(
    model: SavedModel,
    files: Sequence[SourceFile],
    load_example: Callable[[SourceFile, np.random.Generator], EvaluationExample],
    purpose: Purpose,
    seed: int,
) -> list[ExampleLoader]:
    """Return an example for each of the evaluation `files` that was held out from `model`.

    `load_example` receives a generator that depends on `seed` and the file alone. The count is
    limited according to `purpose`.
    """
    held_out_ids = set(model.metadata["held_out"])
    if not (files := [file for file in files if get_file_id(file) in held_out_ids]):
        raise _create_missing_data_error(model, "files")

    def load_with_rng(file: SourceFile) -> EvaluationExample:
        return load_example(file, np.random.default_rng([seed, get_file_id(file)]))

    max_count = GALLERY_COLUMNS if purpose == "validation" else _MAX_EXAMPLES
    return [partial(load_with_rng, file) for file in subsample_evenly(files, max_count)]
