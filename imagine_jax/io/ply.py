"""PLY files, parsed so that the position of each value is known and vertices can be replaced.

trimesh reads neither binary lists of varying length nor more digits than `float` declares.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from imagine_jax.errors import InputError

_POSITION, _NORMAL = ("x", "y", "z"), ("nx", "ny", "nz")
_BYTE_ORDERS: dict[str, Literal["<", ">"]] = {
    "ascii": "<",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}
# PLY's other type names, such as `uint8` and `short`, mean the same in NumPy.
_TYPE_CODES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}


class _Property(NamedTuple):
    """A scalar, or a list if `length_dtype` is set. `line_index` is its line in the header."""

    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None
    line_index: int


class _Column(NamedTuple):
    """A property, and its position in the body for each row of its element."""

    property: _Property
    positions: Int[np.ndarray, " rows"]


class _Body:
    """The data after the header. A position counts tokens in a text file, and otherwise bytes."""

    def __init__(self, content: bytes, encoding: str) -> None:
        self.content, self.byte_order = content, _BYTE_ORDERS[encoding]
        self.is_text = is_text = encoding == "ascii"
        self._text_values = np.fromstring(content, sep=" ") if is_text else np.empty(0)
        self.length = len(self._text_values) if is_text else len(content)

    def get_size(self, dtype: np.dtype) -> int:
        """Return the number of positions that one value of `dtype` takes."""
        return 1 if self.is_text else dtype.itemsize

    def view(self, dtype: np.dtype) -> np.ndarray:
        """Return the value that starts at each position. Text is always float64."""
        if self.is_text:
            return self._text_values
        count = max(self.length - dtype.itemsize + 1, 0)
        return np.ndarray(count, dtype, self.content, strides=(1,))

    def find_byte_ranges(self, columns: Sequence[_Column]) -> Int[np.ndarray, "rows columns 2"]:
        """Return the start and the end in `content` of each value of the scalar `columns`."""
        positions = np.column_stack([column.positions for column in columns])
        if not self.is_text:
            return np.dstack([positions, positions + [c.property.dtype.itemsize for c in columns]])
        is_token = np.frombuffer(self.content, np.uint8) > ord(" ")
        edges = np.flatnonzero(np.diff(is_token, prepend=False, append=False))
        return edges.reshape(-1, 2)[positions]


def _parse_header(lines: Sequence[bytes]) -> tuple[str, list[tuple[str, int, list[_Property]]]]:
    """Return the format, and the name, row count and properties of each element."""
    encoding, elements = "", list[tuple[str, int, list[_Property]]]()

    def parse_dtype(name: str) -> np.dtype:
        return np.dtype(_TYPE_CODES.get(name, name)).newbyteorder(_BYTE_ORDERS[encoding])

    for index, line in enumerate(lines):
        match line.decode("latin-1").split():
            case ["format", value, *_]:
                encoding = value
            case ["element", name, row_count]:
                elements.append((name, int(row_count), []))
            case ["property", "list", length_type, item_type, name, *_]:
                dtypes = parse_dtype(item_type), parse_dtype(length_type)
                elements[-1][2].append(_Property(name, *dtypes, index))
            case ["property", item_type, name, *_]:
                elements[-1][2].append(_Property(name, parse_dtype(item_type), None, index))
    return encoding, elements


def _locate_rows(
    body: _Body, properties: Sequence[_Property], row_count: int, start: int
) -> Int[np.ndarray, "rows properties+1"]:
    """Return the position of each property in each row, followed by the end of the row."""
    lengths = {p: body.view(p.length_dtype) for p in properties if p.length_dtype is not None}
    fields = [
        (lengths.get(p), body.get_size(p.dtype), body.get_size(p.length_dtype or p.dtype))
        for p in properties
    ]

    def locate_row(position: int) -> list[int]:
        positions = [position]
        for length_view, item_size, first_size in fields:
            length = 0 if length_view is None else int(length_view[position])
            position += first_size + max(length, 0) * item_size
            positions.append(position)
        return positions

    # Usually each list is as long as in the first row, so no loop is needed.
    first_row = locate_row(start)
    stride = first_row[-1] - start
    if start + row_count * stride <= body.length:
        rows = np.array(first_row) + stride * np.arange(row_count)[:, None]
        list_lengths = (view[rows[:, properties.index(p)]] for p, view in lengths.items())
        if not any(map(np.ptp, list_lengths)):
            return rows
    row_positions = [first_row]
    while len(row_positions) < row_count and row_positions[-1][-1] <= body.length:
        row_positions.append(locate_row(row_positions[-1][-1]))
    if row_positions[-1][-1] > body.length:
        raise IndexError(f"it ends in row {len(row_positions)} of {row_count}")
    return np.array(row_positions)


def _parse_file(content: bytes) -> tuple[list[bytes], _Body, dict[str, dict[str, _Column]]]:
    """Return the header's lines, the body, and the columns by element name and property name."""
    if not (end := re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r)", content)):
        raise InputError("truncated, or not a PLY file: `end_header` is missing; save it again")
    header = content[: end.end()].splitlines(keepends=True)
    encoding, declarations = _parse_header(header)
    body, position, elements = _Body(content[end.end() :], encoding), 0, {}
    for name, row_count, properties in declarations:
        if row_count and properties:
            rows = _locate_rows(body, properties, row_count, position)
            elements[name] = {p.name: _Column(p, rows[:, i]) for i, p in enumerate(properties)}
            position = int(rows[-1, -1])
    if position < body.length and (body.is_text or body.content[position:].strip(b"\0\r\n ")):
        raise InputError("it has more data than its header declares; export it again")
    return header, body, elements


def _read_lists(body: _Body, columns: dict[str, _Column]) -> np.ndarray | list[np.ndarray]:
    """Return the vertex indices of each row, as one array if the rows have equal lengths."""
    lists = {name: c for name, c in columns.items() if c.property.length_dtype is not None}
    column = lists.get("vertex_indices") or lists.get("vertex_index") or next(iter(lists.values()))
    (_, dtype, length_dtype, _), positions = column
    assert length_dtype is not None
    lengths, item_size = body.view(length_dtype)[positions].astype(int), body.get_size(dtype)
    offsets = lengths.cumsum() - lengths
    starts = np.repeat(positions + body.get_size(length_dtype) - offsets * item_size, lengths)
    indices = body.view(dtype)[starts + item_size * np.arange(len(starts))].astype(np.int64)
    return np.split(indices, offsets[1:]) if np.ptp(lengths) else indices.reshape(len(lengths), -1)


def parse_mesh(content: bytes) -> tuple[Float[np.ndarray, "n 3"], Int[np.ndarray, "f 3"]]:
    """Return float64 vertices and the triangulated polygons or triangle strips of `content`."""
    import trimesh

    _, body, elements = _parse_file(content)
    columns = (elements["vertex"][axis] for axis in _POSITION)
    vertices = np.column_stack([body.view(c.property.dtype)[c.positions] for c in columns])
    faces = np.empty((0, 3), np.int64)
    if "face" in elements:
        faces = trimesh.geometry.triangulate_quads(_read_lists(body, elements["face"]))
    elif "tristrips" in elements:
        rows = _read_lists(body, elements["tristrips"])
        # An index of -1 starts a new strip.
        strips = [s[s >= 0] for row in rows for s in np.split(row, np.flatnonzero(row < 0))]
        faces = trimesh.util.triangle_strips_to_faces([s for s in strips if len(s) > 2])
    return vertices.astype(np.float64), faces


def replace_vertices(
    content: bytes,
    vertices: Float[np.ndarray, "n 3"],
    compute_normals: Callable[[], np.ndarray],
    tolerance: float,
    comment: bytes,
) -> bytes:
    """Return `content` with new `vertices`, new normals if it has any, and `comment`.

    The positions are declared `double` if their type is an integer, or would round one by more
    than `tolerance`.
    """
    header, body, elements = _parse_file(content)
    vertex = elements["vertex"]
    new_values = dict(zip(_POSITION, vertices.T, strict=True))
    if all(name in vertex and vertex[name].property.dtype.kind == "f" for name in _NORMAL):
        new_values.update(zip(_NORMAL, compute_normals().T, strict=True))
    with np.errstate(invalid="ignore"):
        errors = [new_values[a].astype(vertex[a].property.dtype) - new_values[a] for a in _POSITION]
    is_float = all(vertex[axis].property.dtype.kind == "f" for axis in _POSITION)
    needs_double = not is_float or np.abs(errors).max() > tolerance

    columns, encoded = [column for name, column in vertex.items() if name in new_values], []
    for (name, dtype, _, line_index), _ in columns:
        if needs_double and name in _POSITION:
            dtype = np.dtype(np.float64).newbyteorder(body.byte_order)
            header[line_index] = re.sub(rb"(property\s+)\S+", rb"\1double", header[line_index])
        if body.is_text:
            encoded.append([b"%r" % value for value in new_values[name].tolist()])
        else:
            encoded.append(new_values[name].astype(dtype).view(f"V{dtype.itemsize}").tolist())

    # The unchanged bytes lie between the end of one value and the start of the next.
    bounds = [0, *body.find_byte_ranges(columns).ravel().tolist(), len(body.content)]
    parts = [b""] * (len(bounds) - 1)
    parts[::2] = map(body.content.__getitem__, map(slice, bounds[::2], bounds[1::2]))
    parts[1::2] = [value for row in zip(*encoded, strict=True) for value in row]
    replacement = rb"\g<0>comment %b\1" % comment
    new_header = re.sub(rb"format.*?(\r\n|\n|\r)", replacement, b"".join(header), count=1)
    return new_header + b"".join(parts)
