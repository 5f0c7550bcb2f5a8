"""The saved model: one file that holds everything that inference needs, and no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from imagine_jax.errors import InputError
from imagine_jax.storage.archive import FileFormat, read_archive, write_archive
from imagine_jax.storage.integrity import translate_read_errors

MODEL_FORMAT = FileFormat("model", 1)
# The header key under which the file stores `SavedModel.metadata`.
_METADATA_KEY = "facts"
# Arrays whose names have this prefix are training data rather than parameters.
DATA_PREFIX = "data/"
# The metadata key of their digest, which spares readers from hashing them.
DATA_FINGERPRINT_KEY = "data_fingerprint"
# It replaces a slash inside one key of a path, as in the variables of `nn.WeightNorm`.
_ESCAPED_SLASH = "%2F"


class SavedModel(NamedTuple):
    """A trained model.

    Attributes:
        config: The config of the run, whose key `recipe` names the recipe.
        metadata: JSON values that training derived from the data, such as the channel count.
        arrays: The parameters, as `flatten_arrays` names them, and any stored training data.
    """

    config: Mapping[str, Any]
    metadata: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]


def get_trained_steps(model: SavedModel) -> int:
    """Return the number of steps for which `model` has trained, which may be below its config's."""
    return int(model.metadata.get("step", model.config["steps"]))


def get_parameters(model: SavedModel) -> dict[str, np.ndarray]:
    """Return the arrays of `model` that are not stored training data."""
    return {name: x for name, x in model.arrays.items() if not name.startswith(DATA_PREFIX)}


def flatten_arrays(tree: PyTree) -> dict[str, np.ndarray]:
    """Return the leaves of `tree` under their slash-separated paths.

    The leaves are copied, because the next training step reuses their buffers.
    """

    def format_key(key: Any) -> str:
        return jax.tree_util.keystr((key,), simple=True).replace("/", _ESCAPED_SLASH)

    leaves = jax.tree.leaves_with_path(tree)
    return {"/".join(map(format_key, path)): np.array(x) for path, x in leaves}


def unflatten_arrays(arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Return the result of `flatten_arrays` as nested dicts of arrays on the default device."""
    from flax.traverse_util import unflatten_dict  # Untrained recipes start faster without Flax.

    def parse_path(name: str) -> tuple[str, ...]:
        return tuple(key.replace(_ESCAPED_SLASH, "/") for key in name.split("/"))

    return jax.device_put(unflatten_dict({parse_path(name): x for name, x in arrays.items()}))


def write_model(path: Path, model: SavedModel) -> None:
    """Write `model` to `path`, replacing any existing file atomically."""
    header = {"config": model.config, _METADATA_KEY: model.metadata}
    write_archive(path, MODEL_FORMAT, header, model.arrays)


def read_model(path: Path) -> SavedModel:
    """Return the model that `write_model` wrote to `path`."""
    with translate_read_errors(path):
        exists = path.exists()
    if not exists:
        raise InputError(f"{path.parent} holds no trained model; name a workdir of `imagine train`")
    header, arrays = read_archive(path, MODEL_FORMAT)
    return SavedModel(restore_tuples(header["config"]), header[_METADATA_KEY], arrays)


def restore_tuples(value: Any) -> Any:
    """Return the config `value` with each list, which JSON made of a tuple, as a tuple again."""
    if isinstance(value, dict):
        return {key: restore_tuples(element) for key, element in value.items()}
    return tuple(value) if isinstance(value, list) else value
