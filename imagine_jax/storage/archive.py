"""The container of models and neighbour tables: named arrays and a versioned JSON header."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.io.atomic import write_atomically
from imagine_jax.storage.integrity import (
    DamagedFileError,
    compute_json_checksum,
    format_cause,
    translate_read_errors,
)

_HEADER_ENTRY = "header.json"
_CHECKSUM_KEY = "checksum"
# The total number of entries, in the end record of a zip file without a comment.
_ENTRY_COUNT_BYTES = slice(-12, -10)


class FileFormat(NamedTuple):
    """A stored format, and the version of it that this release writes."""

    name: str
    version: int

    def stamp_header(self, header: Mapping[str, Any]) -> dict[str, Any]:
        """Return `header` with the format's name and version, and a checksum of all three."""
        stamped = {"format": self.name, "version": self.version, **header}
        return {**stamped, _CHECKSUM_KEY: _compute_header_checksum(stamped)}

    def check_header(self, header: Any, path: Path) -> None:
        """Raise if the `header` of `path` is damaged or has another version.

        A header without a checksum is valid.
        """
        if not isinstance(header, Mapping) or header.get("format") != self.name:
            raise DamagedFileError(f"{path} is damaged, or is not an imagine_jax {self.name}")
        if _CHECKSUM_KEY in header and header[_CHECKSUM_KEY] != _compute_header_checksum(header):
            raise DamagedFileError(f"{path} is damaged (its checksum does not match)")
        if header.get("version") != self.version:
            raise InputError(
                f"{path} is a {self.name} of format {header.get('version')}, and this release"
                f" reads format {self.version}; upgrade imagine_jax"
            )


def _compute_header_checksum(header: Mapping[str, Any]) -> int:
    """Return the checksum of the other fields of `header`.

    Every format version must keep this definition, since it is checked before the version.
    """
    return compute_json_checksum({key: x for key, x in header.items() if key != _CHECKSUM_KEY})


def write_archive(
    path: Path, file_format: FileFormat, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write `header` and `arrays` atomically to `path`, as an `.npz` file in `file_format`."""
    entries: dict[str, Any] = {
        _HEADER_ENTRY: np.array(json.dumps(file_format.stamp_header(header))),
        **arrays,
    }
    buffer = io.BytesIO()
    np.savez(buffer, **entries)
    write_atomically(path, buffer.getvalue())


def read_archive(
    path: Path, file_format: FileFormat
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and arrays of `path`, an archive in `file_format`, without unpickling.

    Raises:
        DamagedFileError: If the content is invalid.
    """
    with translate_read_errors(path):
        content = path.read_bytes()
    try:
        arrays = _decode_arrays(content)
        header = json.loads(arrays.pop(_HEADER_ENTRY).item())
    except MemoryError:
        raise
    except Exception as error:  # `zipfile` raises many types, and no I/O is left to fail.
        raise DamagedFileError(
            f"{path} is damaged ({format_cause(error)}); run `imagine train` again to rewrite it"
        ) from error
    file_format.check_header(header, path)
    return header, arrays


def _decode_arrays(content: bytes) -> dict[str, np.ndarray]:
    """Decode the `content` of an `.npz` file, verifying the CRC-32 of every entry.

    `np.load` does not: `zipfile` verifies an entry at its end, which a damaged shape never reaches.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = archive.infolist()
        # A damaged length in the central directory hides the entries after it.
        if min(len(entries), 0xFFFF) != int.from_bytes(content[_ENTRY_COUNT_BYTES], "little"):
            raise zipfile.BadZipFile("entries are missing")
        return {
            entry.filename.removesuffix(".npy"): np.lib.format.read_array(
                io.BytesIO(archive.read(entry)), allow_pickle=False
            )
            for entry in entries
        }
