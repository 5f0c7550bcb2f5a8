"""STL files, binary or text, parsed so that the corners of their triangles can be replaced."""

import re

import numpy as np
from jaxtyping import Float, Int

from imagine_jax.errors import InputError

_HEADER_BYTES, _BODY_OFFSET = 80, 84
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_VERTEX_LINE, _NORMAL_LINE = (
    re.compile(rb"(?im)^([ \t]*%b[ \t]+)(\S+)[ \t]+(\S+)[ \t]+(\S+)" % keyword)
    for keyword in (b"vertex", rb"facet[ \t]+normal")
)


def _view_binary_facets(content: bytes | bytearray) -> np.ndarray | None:
    """Return None for a text file. Binary headers may start with `solid` too, so size decides."""
    count = int.from_bytes(content[_HEADER_BYTES:_BODY_OFFSET], "little")
    if len(content) < _BODY_OFFSET + count * _FACET.itemsize:
        return None
    return np.frombuffer(content, _FACET, count, _BODY_OFFSET)


def parse_mesh(content: bytes) -> tuple[Float[np.ndarray, "n 3"], Int[np.ndarray, "f 3"]]:
    """Return the distinct corners in `content` as float64 vertices, and the triangles in order."""
    if (facets := _view_binary_facets(content)) is not None:
        corners = facets["corners"].reshape(-1, 3).astype(np.float64)
    elif re.search(rb"(?i)end\s?solid", content.rstrip().rpartition(b"\n")[2]):
        corners = np.array([line[1:] for line in _VERTEX_LINE.findall(content)], np.float64)
    else:
        raise InputError("truncated, or not an STL file; save it again")
    vertices, indices = np.unique(corners, axis=0, return_inverse=True)
    return vertices, indices.reshape(-1, 3)


def _replace_vectors(pattern: re.Pattern[bytes], content: bytes, vectors: np.ndarray) -> bytes:
    rows = iter(vectors.reshape(-1, 3).tolist())
    return pattern.sub(lambda line: line[1] + b"%r %r %r" % tuple(next(rows)), content)


def replace_corners(content: bytes, corners: Float[np.ndarray, "f 3 3"], comment: bytes) -> bytes:
    """Return `content` with new `corners` and normals. `comment` ends the header or the file."""
    import trimesh

    normals = trimesh.util.unitize(trimesh.triangles.cross(corners)).round(6)
    if (facets := _view_binary_facets(result := bytearray(content))) is None:
        content = _replace_vectors(_VERTEX_LINE, content, corners)
        return _replace_vectors(_NORMAL_LINE, content, normals).rstrip() + b" " + comment + b"\n"
    facets["corners"], facets["normal"] = corners, normals
    result[_HEADER_BYTES - len(comment) : _HEADER_BYTES] = comment
    return bytes(result)
