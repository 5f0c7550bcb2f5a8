"""The description of a recipe's data, which training and evaluation share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from imagine_jax.data.sources import SourceFile, get_file_id
from imagine_jax.data.splits import FileSplits
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.storage.workdir import DatasetIdentity

Split = TypeVar("Split")
Arrays = TypeVar("Arrays")


class TrainingData(NamedTuple, Generic[Arrays]):
    """The decoded training split.

    Attributes:
        arrays: What batches are sampled from. Large arrays may be lazy, and stay on disk.
        identity: What a workdir checks before it resumes a run on this data.
        metadata: JSON values that are stored with the model, such as the channel count.
    """

    arrays: Arrays
    identity: DatasetIdentity
    metadata: Mapping[str, Any] = {}


class DatasetSplits(NamedTuple, Generic[Split, Arrays]):
    """A recipe's examples, split by purpose. A recipe that simulates its data has empty splits.

    Attributes:
        train: The examples that the model is trained on, usually as source files.
        evaluation: The held-out examples.
        load_training_data: Decodes `train`. Evaluation does not call it, so it needs neither the
            time nor the files. Wrap it in `functools.cache`, since training calls it repeatedly.
        calibration: Examples that are reserved for fitting a later model, such as a CRF.
    """

    train: Split
    evaluation: Split
    load_training_data: Callable[[], TrainingData[Arrays]]
    calibration: Split | None = None


def build_file_dataset(
    splits: FileSplits,
    decode_files: Callable[[Sequence[SourceFile]], Arrays],
    metadata: Mapping[str, Any] | Callable[[Arrays], Mapping[str, Any]],
) -> DatasetSplits[Sequence[SourceFile], Arrays]:
    """Return the dataset of a supervised recipe, which is identified by the digests of its files.

    Args:
        splits: The source files.
        decode_files: Returns the arrays of `splits.train`. It is called at most once, on demand.
        metadata: What to store with the model, or a function that derives it from those arrays.
    """

    @functools.cache
    def load_training_data() -> TrainingData[Arrays]:
        arrays = decode_files(splits.train)
        identity = DatasetIdentity(
            compute_fingerprint([file.digest for file in splits.train]),
            set(map(get_file_id, splits.train)),
            set(map(get_file_id, splits.evaluation)),
        )
        return TrainingData(arrays, identity, metadata(arrays) if callable(metadata) else metadata)

    return DatasetSplits(splits.train, splits.evaluation, load_training_data, splits.calibration)
