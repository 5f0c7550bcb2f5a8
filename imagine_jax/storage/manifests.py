"""Manifests: records of the files that `apply` wrote for an input, and of what they depend on.

Each input has a separate manifest, so concurrent commands can share an output directory.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from imagine_jax.errors import InputError
from imagine_jax.io.atomic import write_atomically
from imagine_jax.storage.archive import FileFormat
from imagine_jax.storage.integrity import DamagedFileError

_FORMAT = FileFormat("manifest", 1)
_HEAD_BYTES, _TAIL_BYTES = 128, 12


class FileState(NamedTuple):
    """A file's size, and in hexadecimal its SHA-256, its first bytes and its last bytes."""

    size_bytes: int
    digest: str
    head: str
    tail: str

    def is_truncation_of(self, original: "FileState") -> bool:
        """Return whether this is shorter than `original`, starts like it, and lacks its end."""
        is_shorter = self.size_bytes < original.size_bytes
        return is_shorter and original.head.startswith(self.head) and self.tail != original.tail


class Manifest(NamedTuple):
    """The results of one recipe for one input. It holds digests instead of the user's paths.

    Attributes:
        source_id: A digest of the input's path, relative to the output directory.
        source_digest: A digest of the input's bytes.
        key: A digest of all input files, the model and the options; empty if incomplete.
        outputs: The state of each result, by its path relative to the output directory.
        warning: Why the results are unreliable, if they are.
    """

    source_id: str = ""
    source_digest: str = ""
    key: str = ""
    outputs: Mapping[str, FileState] = {}
    warning: str = ""


def read_file_state(path: Path) -> FileState:
    """Return the state of the file at `path`."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        size_bytes = file.tell()
        file.seek(max(size_bytes - _TAIL_BYTES, 0))
        return FileState(size_bytes, digest, head.hex(), file.read().hex())


def read_manifest(path: Path) -> Manifest:
    """Return the manifest at `path`, or an empty one if it is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
        _FORMAT.check_header(content, path)
        outputs = {name: FileState(*state) for name, state in content["outputs"].items()}
        return Manifest(*(content[field] for field in Manifest._fields))._replace(outputs=outputs)
    except DamagedFileError:
        return Manifest()
    except InputError:  # It is from a later release.
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return Manifest()


def list_recorded_files(directory: Path) -> set[tuple[str, FileState]]:
    """Return the name and state of every result that a manifest in `directory` lists."""
    paths = directory.glob("*.json")
    return {output for path in paths for output in read_manifest(path).outputs.items()}


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Write `manifest` to `path` atomically."""
    write_atomically(path, json.dumps(_FORMAT.stamp_header(manifest._asdict())).encode())
