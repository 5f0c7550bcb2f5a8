"""Reading the weights of a pretrained backbone, and identifying them in a saved model.

Every command imports this module, so it imports Flax and the Hub client only when they are needed.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from imagine_jax.errors import InputError, format_error
from imagine_jax.io.paths import parse_path, resolve_path

if TYPE_CHECKING:
    from imagine_jax.dinov2 import Backbone, DINOv2

DEFAULT_BACKBONE = "facebook/dinov2-small"
NO_BACKBONE = "none"
# The key of a backbone's name, in a config and in a model's metadata.
BACKBONE_KEY = "backbone"
DIGEST_KEY = "backbone_sha256"
_REVISION_KEY = "backbone_revision"

_CONFIG_FILE, _WEIGHTS_FILE = "config.json", "model.safetensors"
# NumPy knows `bfloat16` once JAX has been imported.
_FLOAT_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


def resolve_backbone_name(name: str | os.PathLike[str]) -> str:
    """Return `name` unchanged if it is "none" or a Hub name, and otherwise as an absolute path.

    An existing directory takes precedence over the Hub name with the same spelling.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise InputError(
            f"--config.{BACKBONE_KEY} is {name!r}; give a Hub name such as {DEFAULT_BACKBONE}, a"
            f" directory, or {NO_BACKBONE}"
        )
    if isinstance(name, str) and (
        name == NO_BACKBONE or (_is_hub_name(name) and not os.path.exists(name))
    ):
        return name
    return str(resolve_path(name))


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def load_backbone(
    name: str | os.PathLike[str] = DEFAULT_BACKBONE, revision: str | None = None
) -> "Backbone":
    """Return a pretrained DINOv2. A process reads each one only once.

    Args:
        name: A model on the Hugging Face Hub, which is downloaded on its first use, or a directory
            with `config.json` and `model.safetensors`.
        revision: A commit, tag or branch of the model on the Hub; by default, the main branch.
    """
    name = resolve_backbone_name(name)
    with _explain_errors(name):
        directory = _download_model(name, revision) if _is_hub_name(name) else parse_path(name)
        return _read_backbone(name, directory)


def describe_backbone(backbone: "Backbone | None") -> dict[str, str]:
    """Return the metadata entries that identify `backbone` in a saved model."""
    if backbone is None:
        return {}
    return {
        BACKBONE_KEY: backbone.name,
        DIGEST_KEY: backbone.sha256,
        _REVISION_KEY: backbone.revision,
    }


def load_model_backbone(
    config: Mapping[str, Any], metadata: Mapping[str, Any] | None
) -> "Backbone | None":
    """Return the backbone that `config` names, or None if it names none.

    If `metadata` has the entries of `describe_backbone`, the weights must be the same.
    """
    name = resolve_backbone_name(config.get(BACKBONE_KEY, NO_BACKBONE))
    if name == NO_BACKBONE:
        return None
    if not metadata or DIGEST_KEY not in metadata:
        return load_backbone(name)
    original_name, digest = metadata[BACKBONE_KEY], metadata[DIGEST_KEY]
    revision = metadata.get(_REVISION_KEY) if name == original_name else None
    # The main branch may have moved to a commit with the same weights, which needs no download.
    if revision and _find_cached_model(name, None) and load_backbone(name).sha256 == digest:
        revision = None
    backbone = load_backbone(name, revision or None)
    if backbone.sha256 != digest:
        raise InputError(
            f"the weights of {name} have SHA-256 {backbone.sha256[:12]}, but the model was trained"
            f" on {original_name} with {digest[:12]}; name a copy of those weights as"
            f" --config.{BACKBONE_KEY}=DIR, or train in a new --workdir"
        )
    return backbone


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    """Add the backbone's `name` and the remedy to the message of an `InputError`."""
    try:
        yield
    except _UnavailableError:
        raise
    except InputError as error:
        raise InputError(
            f"cannot use the backbone {name}: {error}; set --config.{BACKBONE_KEY} to a DINOv2"
            f" model such as {DEFAULT_BACKBONE}, or to a directory with its {_CONFIG_FILE} and"
            f" {_WEIGHTS_FILE}"
        ) from error


class _UnavailableError(InputError):
    """A valid backbone that cannot be obtained now. The message includes the remedy."""


def _find_cached_model(name: str, revision: str | None) -> Path | None:
    from imagine_jax.storage import hub

    paths = [hub.find_cached_file(name, x, revision) for x in (_CONFIG_FILE, _WEIGHTS_FILE)]
    return paths[0].parent if paths[0] and paths[1] else None


def _download_model(name: str, revision: str | None) -> Path:
    """Return the directory of the Hub's model `name` at `revision`, downloading what it lacks."""
    from imagine_jax.storage import hub

    try:
        # An unsupported architecture is rejected before its weights are downloaded.
        _read_network(hub.download_file(name, _CONFIG_FILE, revision, is_announced=False))
        return hub.download_file(name, _WEIGHTS_FILE, revision, is_announced=True).parent
    except hub.DownloadError as error:
        command = f"hf download {name} {_CONFIG_FILE} {_WEIGHTS_FILE}"
        command += f" --revision={revision}" if revision else ""
        raise _UnavailableError(
            f"cannot download the backbone {name} ({error}); run `{command}` on a connected machine"
            f" and copy its cache to {hub.get_cache_directory(name)}, or name a directory with"
            f" those files as --config.{BACKBONE_KEY}=DIR, or train a model with"
            f" --config.{BACKBONE_KEY}={NO_BACKBONE}"
        ) from error


@functools.cache
def _read_backbone(name: str, directory: Path) -> "Backbone":
    from imagine_jax.dinov2 import Backbone, convert_tensors

    if not directory.is_dir():
        raise InputError("it is a file" if directory.exists() else "there is no such directory")
    if not (weights_path := directory / _WEIGHTS_FILE).is_file():
        raise InputError(f"it has no {_WEIGHTS_FILE}, the only format of weights that is read")
    network, content = _read_network(directory / _CONFIG_FILE), weights_path.read_bytes()
    params = convert_tensors(network, _decode_tensors(content, weights_path))
    with jax.ensure_compile_time_eval():  # A tracer must not be cached.
        params = jax.device_put(params)
    revision = directory.name if _is_hub_name(name) else ""
    return Backbone(name, hashlib.sha256(content).hexdigest(), network, params, revision)


def _read_network(path: Path) -> "DINOv2":
    from imagine_jax.dinov2 import convert_config

    if not path.is_file():
        raise InputError(f"it has no {path.name}")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise _create_damage_error(path, error) from error
    return convert_config(config)


def _decode_tensors(content: bytes, path: Path) -> dict[str, np.ndarray]:
    """Return the floating-point tensors in `content`, the bytes of the safetensors file `path`."""
    import safetensors

    try:
        # `safetensors.numpy.load` does not support bfloat16.
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise _create_damage_error(path, error) from error
    return {
        name: np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
        for name, entry in entries
        if (dtype := _FLOAT_DTYPES.get(entry["dtype"]))
    }


def _create_damage_error(path: Path, cause: Exception) -> InputError:
    """Return the error for `path`. In the Hub's cache, its content is behind a symlink."""
    return _UnavailableError(
        f"the backbone's {path.name} is damaged or incomplete ({format_error(cause)}); delete"
        f" {resolve_path(path)} and download it again"
    )
