"""The training data of an adversarial imagination prior."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from imagine_jax.data.adversarial.memories import MemorySplits
from imagine_jax.data.dataset import DatasetSplits, TrainingData
from imagine_jax.data.records import Records
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.imagination import Task
from imagine_jax.renderers import Layers
from imagine_jax.storage.workdir import DatasetIdentity

Visible = Bool[Array, "h w 1"]
# From a key, a whole memory record and a crop's top left corner, to a layer of the crop's size.
CropMemory = Callable[
    [PRNGKeyArray, Float[Array, "H W c"], Int[Array, " 2"]], Float[Array, "h w c"]
]


class AdversarialProblem(NamedTuple):
    """A task with its records, and the rules for sampling batches from them.

    Attributes:
        task: The layers and the renderer.
        inputs: Real observations. Those rendered from memories also have `source_<layer>`.
            If None, each step simulates new ones.
        memory: The memories of each layer.
        pairs: Observations with their true layers in the columns `truth_<layer>`.
        is_symmetric: Whether a pair stays valid when it is flipped or rotated.
        corners: The fixed crop corner of each input. By default, each step samples new ones.
        crop_retrieved: For some layers, replaces the plain crop of a retrieved memory.
        augment_rehearsed: For some layers, replaces `config.augment` for a rehearsed memory.
        sample_visibility: Returns the visibility mask of a synthetic input, from a key, the mask
            of a random real input, and the synthetic input's layers.
        is_croppable: Whether a crop of an input is a valid input. If not, records are used whole.
        margin: The `margin` of the generator.
    """

    task: Task
    inputs: Records | None
    memory: Mapping[str, Records]
    pairs: Records | None = None
    is_symmetric: bool = True
    corners: Int[np.ndarray, "n 2"] | None = None
    crop_retrieved: Mapping[str, CropMemory] = {}
    augment_rehearsed: Mapping[str, CropMemory] = {}
    sample_visibility: Callable[[PRNGKeyArray, Visible, Layers], Visible] = lambda _, x, __: x
    is_croppable: bool = True
    margin: int = 0

    def get_crop_size(self, layer_crop_size: int) -> int:
        """Return the size of the input crops that correspond to layers of `layer_crop_size`."""
        if self.inputs is None:
            record_size = next(iter(self.memory.values()))["image"].shape[1] // self.task.scale
        else:
            record_size = int(self.inputs["image"].shape[1])
        if not self.is_croppable:
            return record_size
        return min(max(layer_crop_size // self.task.scale, 1), record_size)


# The records of each layer, by split.
MemoryDataset = DatasetSplits[Mapping[str, Records], AdversarialProblem]


def build_memory_dataset(
    splits: MemorySplits,
    build_problem: Callable[[], AdversarialProblem],
    get_metadata: Callable[[AdversarialProblem], Mapping[str, Any]],
) -> MemoryDataset:
    """Return the dataset of `splits`, which calls `build_problem` and `get_metadata` on demand."""

    @cache
    def load_training_data() -> TrainingData[AdversarialProblem]:
        problem = build_problem()
        return build_training_data(problem, splits.evaluation.values(), get_metadata(problem))

    return DatasetSplits(splits.memory, splits.evaluation, load_training_data)


def build_training_data(
    problem: AdversarialProblem, evaluation: Iterable[Records], metadata: Mapping[str, Any]
) -> TrainingData[AdversarialProblem]:
    """Return `problem` and `metadata` with an identity, in which `evaluation` is held out."""
    train = [*problem.memory.values(), *filter(None, [problem.inputs, problem.pairs])]
    return TrainingData(problem, identify_records(train, evaluation), metadata)


def identify_records(train: Sequence[Records], evaluation: Iterable[Records]) -> DatasetIdentity:
    """Return the identity of a dataset that trains on `train` and holds out `evaluation`."""
    fingerprint = compute_fingerprint(*(records.fingerprint for records in train))
    return DatasetIdentity(fingerprint, _get_group_ids(train), _get_group_ids(evaluation))


def _get_group_ids(tables: Iterable[Records]) -> set[int]:
    columns = (x[name] for x in tables for name in ("source", "file_source") if name in x.columns)
    return {group_id for column in columns for group_id in column.tolist()}
