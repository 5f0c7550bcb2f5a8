"""Reading and writing of OBJ, OFF, PLY and STL meshes.

An output is a copy of the input file with new coordinates, since trimesh would preserve neither
polygons, groups, materials nor double precision.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.io import ply, stl, text_meshes
from imagine_jax.io.images import SOFTWARE
from imagine_jax.io.paths import get_file_size
from imagine_jax.io.text_meshes import OBJ_FACE, OBJ_VERTEX

MAX_MIB = 256
_MARKER = f"denoised by {SOFTWARE}".encode()
_BOM = "\ufeff".encode()
# The maximum rounding error of a PLY's declared coordinate type, in mean edge lengths.
_ROUNDING_TOLERANCE_EDGES = 1e-3


class Mesh(NamedTuple):
    """A triangle mesh: vertex positions, and three vertex indices for each face."""

    vertices: Float[np.ndarray, "n 3"]
    faces: Int[np.ndarray, "f 3"]


class MeshFile(NamedTuple):
    """The suffix, bytes and triangles of an input file, from which its output is written."""

    suffix: str
    content: bytes
    faces: Int[np.ndarray, "f 3"]


def _load_with_trimesh(content: bytes, file_type: str) -> tuple[np.ndarray, np.ndarray]:
    import trimesh  # Imported lazily, as it takes half a second.

    options: Any = {"maintain_order": True, "skip_materials": True, "fix_texture": False}
    mesh = trimesh.load(io.BytesIO(content), file_type, process=False, **options)
    return np.asarray(getattr(mesh, "vertices", ())), np.asarray(getattr(mesh, "faces", ()))


_PARSERS: dict[str, Callable[[bytes], tuple[np.ndarray, np.ndarray]]] = {
    ".obj": lambda content: _load_with_trimesh(text_meshes.strip_obj(content), "obj"),
    ".off": lambda content: _load_with_trimesh(text_meshes.convert_off_to_ply(content), "ply"),
    ".ply": ply.parse_mesh,
    ".stl": stl.parse_mesh,
}
SUFFIXES = frozenset(_PARSERS)


def _parse_mesh(content: bytes, suffix: str) -> Mesh:
    try:
        mesh = Mesh(*_PARSERS[suffix](content))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Parsers raise arbitrary exception types for a bad file.
        raise InputError(f"truncated or damaged ({error}); export it again") from error
    if not len(mesh.faces):
        raise InputError("it has no faces; a point cloud must be meshed first")
    return mesh


def _join_continued_lines(content: bytes) -> bytes:
    """Join the OBJ lines that end in a backslash, except in comments."""
    return re.sub(rb"(#.*)|\\\r?\n", lambda match: match[1] or b" ", content)


def read_mesh(path: Path) -> tuple[Mesh, MeshFile]:
    """Return the triangulated mesh at `path`, and the `MeshFile` for `open_mesh_writer`.

    Vertices are in the file's order, except for STL, which has no vertex list.
    """
    suffix = path.suffix.lower()
    with add_error_context(path):
        if suffix not in SUFFIXES:
            raise InputError(
                f"the format {suffix} is unsupported; convert it to OBJ, OFF, PLY or STL"
            )
        if get_file_size(path) > MAX_MIB * 2**20:
            raise InputError(f"it is over the limit of {MAX_MIB} MiB; simplify or split the mesh")
        content = path.read_bytes().removeprefix(_BOM)
        content = _join_continued_lines(content) if suffix == ".obj" else content
        mesh = _parse_mesh(content, suffix)
    return mesh, MeshFile(suffix, content, mesh.faces)


def _replace_tokens(line: bytes, columns: Sequence[int], values: Sequence[float]) -> bytes:
    # Tokens are at the odd indices, and the original whitespace at the even ones.
    parts = re.split(rb"([^\s#]+)", line)
    for column, value in zip(columns, values, strict=True):
        parts[2 * column + 1] = b"%r" % value
    return b"".join(parts)


def _replace_columns(
    text: bytes, first_row: int, columns: Sequence[int], values: np.ndarray
) -> bytes:
    """Write `values` to `columns` from `first_row` on, not counting blank and comment lines."""
    lines = text.splitlines(keepends=True)
    data_indices = [
        index for index, line in enumerate(lines) if line.strip()[:1] not in (b"", b"#")
    ]
    for index, row in zip(data_indices[first_row:], values.tolist(), strict=False):
        lines[index] = _replace_tokens(lines[index], columns, row)
    return b"".join(lines)


def _compute_normals(mesh: Mesh) -> Float[np.ndarray, "n 3"]:
    import trimesh

    return trimesh.Trimesh(*mesh, process=False).vertex_normals.round(6)


def _encode_obj(mesh_file: MeshFile, mesh: Mesh) -> bytes:
    """Return the OBJ with new vertices and no normals, as the old ones would show the noise."""
    rows = iter(mesh.vertices.tolist())
    text = OBJ_VERTEX.sub(
        lambda line: _replace_tokens(line[0], (1, 2, 3), next(rows)), mesh_file.content
    )
    text = re.sub(rb"(?m)^[ \t]*vn[ \t].*\n?", b"", text)
    text = OBJ_FACE.sub(lambda line: re.sub(rb"(/-?\d+)/-?\d+|//-?\d+", rb"\1", line[0]), text)
    return text.rstrip() + b"\n# " + _MARKER + b"\n"


def _encode_off(mesh_file: MeshFile, mesh: Mesh) -> bytes:
    header = re.search(rb"(?m)^[^#\n]*?(N?)OFF[ \t]*(\d?)", mesh_file.content)
    assert header, "`read_mesh` has validated the header"
    values = np.c_[mesh.vertices, _compute_normals(mesh)] if header[1] else mesh.vertices
    text = _replace_columns(
        mesh_file.content, 1 if header[2] else 2, range(values.shape[1]), values
    )
    return text.rstrip() + b"\n# " + _MARKER + b"\n"


def _encode_ply(mesh_file: MeshFile, mesh: Mesh) -> bytes:
    edges = mesh.vertices[mesh.faces[:, 0]] - mesh.vertices[mesh.faces[:, 1]]
    tolerance = _ROUNDING_TOLERANCE_EDGES * float(np.linalg.norm(edges, axis=1).mean())
    return ply.replace_vertices(
        mesh_file.content, mesh.vertices, lambda: _compute_normals(mesh), tolerance, _MARKER
    )


def _encode_stl(mesh_file: MeshFile, mesh: Mesh) -> bytes:
    return stl.replace_corners(mesh_file.content, mesh.vertices[mesh.faces], _MARKER)


_ENCODERS = {".obj": _encode_obj, ".off": _encode_off, ".ply": _encode_ply, ".stl": _encode_stl}


@contextmanager
def open_mesh_writer(path: Path, mesh_file: MeshFile) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends new vertices, then save `mesh_file` with them at `path`."""
    chunks: list[np.ndarray] = []
    yield chunks.append
    encode = _ENCODERS[mesh_file.suffix]
    path.write_bytes(encode(mesh_file, Mesh(np.concatenate(chunks), mesh_file.faces)))


def is_generated_file(path: Path) -> bool:
    """Return whether `open_mesh_writer` wrote the file at `path`."""
    with path.open("rb") as file:
        head, size = file.read(128), file.seek(0, io.SEEK_END)
        file.seek(max(size - 128, 0))
        return _MARKER in head + file.read()
