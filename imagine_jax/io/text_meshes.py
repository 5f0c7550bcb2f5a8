"""Conversion of OBJ and OFF files to the subsets that trimesh parses correctly."""

import re

from imagine_jax.errors import InputError

OBJ_VERTEX, OBJ_FACE = (re.compile(rb"(?m)^[ \t]*%b[ \t]+([^#\r\n]*)" % k) for k in (b"v", b"f"))
_PLY_FACE_HEADER = "element face {}\nproperty list uchar int vertex_indices\nend_header\n"


def strip_obj(content: bytes) -> bytes:
    """Return the OBJ `content` with only its vertex positions and faces.

    With other attributes, trimesh would split vertices at seams and reorder them by material.
    """
    faces = b"\nf ".join(OBJ_FACE.findall(content))
    if b"-" in faces and OBJ_VERTEX.search(content, next(OBJ_FACE.finditer(content)).end()):
        raise InputError("its objects use relative vertex indices; export it with absolute ones")
    if re.search(rb"(?<!\S)0(?![^\s/])", faces):
        raise InputError("a face names vertex 0, but OBJ counts from 1; export it again")
    vertices = (b" ".join(row.split()[:3]) for row in OBJ_VERTEX.findall(content))
    return b"v " + b"\nv ".join(vertices) + b"\nf " + re.sub(rb"/\S*", b"", faces)


def convert_off_to_ply(content: bytes) -> bytes:
    """Return the OFF `content` as a text PLY, in which trimesh accepts arbitrary polygons."""
    text = re.sub(rb"#.*", b"", content)
    if not (counts := re.match(rb"\s*[A-Z]*OFF\s*(\d+)\s+(\d+).*", text)):
        raise InputError("it does not start with OFF and its counts; save it again, as text")
    vertex_count, face_count = int(counts[1]), int(counts[2])
    rows = [row for row in text[counts.end() :].splitlines() if row.strip()]
    if len(rows) < (row_count := vertex_count + face_count):
        raise InputError(f"truncated: it has {len(rows)} of its {row_count} rows; save it again")
    header = f"ply\nformat ascii 1.0\nelement vertex {vertex_count}\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz")
    header += _PLY_FACE_HEADER.format(face_count)
    return header.encode() + b"\n".join(rows)
