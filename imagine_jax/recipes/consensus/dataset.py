"""The data of `consensus`: face images, or else the model's own simulations."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.dataset import DatasetSplits, TrainingData
from imagine_jax.data.probabilistic import faces, problems
from imagine_jax.data.probabilistic.faces import Person
from imagine_jax.errors import InputError
from imagine_jax.inference.probabilistic.faces import get_face_shape
from imagine_jax.messages.consensus import get_observation_shape
from imagine_jax.recipes.consensus.predictor import ConsensusInference
from imagine_jax.recipes.consensus.specs import get_spec, resolve_options
from imagine_jax.storage.workdir import DatasetIdentity

# The maximum number of elements in the observations of a batch of problems.
_MAX_ELEMENTS = 1 << 27

PeopleDataset = DatasetSplits[Sequence[Person], None]


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> PeopleDataset:
    """Return the people of `config`. The splits are empty for a model that is simulated."""
    spec, options, people = get_spec(config), resolve_options(config), faces.PeopleSplits()
    if "inputs" in spec.config_keys:
        people = faces.read_people(config, get_face_shape(options.size))

    @cache
    def load_training_data() -> TrainingData[None]:
        if people.train:
            shape = [*people.train[0].images.shape[1:], 1]
        else:
            shape = list(get_observation_shape(spec.build_model(config, options, {}, 0)))
        max_count = _MAX_ELEMENTS // math.prod(shape)
        if max(config.steps * config.batch_size, config.test.problems) > max_count:
            raise InputError(
                f"only {max_count} such problems fit in memory; lower --config.steps times"
                " batch_size, and test.problems, to that"
            )
        fingerprint = compute_fingerprint(people.train)
        train_ids, held_out_ids = map(_collect_digests, people)
        identity = DatasetIdentity(fingerprint, train_ids or {0}, held_out_ids)
        return TrainingData(None, identity, {"fingerprint": fingerprint, "shape": shape})

    return DatasetSplits(people.train, people.held_out, load_training_data)


def _collect_digests(people: Sequence[Person]) -> set[int]:
    return {digest for person in people for digest in person.digests}


def compute_fingerprint(people: Sequence[Person]) -> str:
    """Compute a digest of all the files of `people`."""
    return str(zlib.crc32(np.array(sorted(_collect_digests(people)), "<u4").tobytes()))


def load_held_out_problems(
    inference: ConsensusInference, people: Sequence[Person], seed: int
) -> problems.Problems:
    """Return the problems of any held-out `people`, or else simulate for `inference` and `seed`."""
    if people:
        return faces.build_face_problems(people)
    config = inference.config
    stream = problems.VALIDATION_STREAM if config["validate"] else problems.TEST_STREAM
    return problems.simulate_problems(inference.model, seed, stream, config["test"]["problems"])
