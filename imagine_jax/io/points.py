"""Reading of point sets from CSV or `.npy` files."""

import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from imagine_jax.errors import InputError
from imagine_jax.io import arrays
from imagine_jax.io.paths import get_file_size
from imagine_jax.io.tables import parse_number, read_table

SUFFIXES = frozenset({".csv", ".tsv", ".txt"}) | arrays.SUFFIXES
MAX_POINTS = 1 << 16
_THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def read_points(path: Path, axis_count: int = 2) -> Float[np.ndarray, "n axis_count"]:
    """Return the points at `path`, each with `axis_count` coordinates.

    A table must have `axis_count` columns, or a header that names `x`, `y` and any `z`.
    """
    if path.suffix.lower() in arrays.SUFFIXES:
        return arrays.read_npy(path)
    if get_file_size(path) > 256 * MAX_POINTS:
        raise InputError(f"{path} is too large for at most {MAX_POINTS} points; save fewer")
    header, rows = read_table(path)
    if not header and next(iter(rows.values()), []) == list(map(str, range(axis_count))):
        raise InputError(f"{path}: the first row could be a header or a point; name the columns")
    (columns, max_cell_count), values = _find_columns(header, axis_count), []
    for line, cells in rows.items():
        values += (point := [cells[column] for column in columns if column < len(cells)])
        if any(cells[max_cell_count:]):
            raise InputError(
                f"{path}, line {line}: more than {max_cell_count} cells; the first row must name"
                f" every column, with {', '.join('xyz'[:axis_count])} among them"
            )
        if len(point) < axis_count or None in map(parse_number, point):
            raise InputError(f"{path}, line {line}: {axis_count} numbers are needed, not {point}")
    comma_cells = [cell for cell in values if "," in cell]
    if 0 < len(comma_cells) < len(values) and all(map(_THOUSANDS_PATTERN.fullmatch, comma_cells)):
        raise InputError(
            f"{path}: {comma_cells[0]} could mark decimals or thousands; use plain numbers"
        )
    points = np.array(list(map(parse_number, values)), float).reshape(-1, axis_count)
    # The tolerance, 1% of a column's standard deviation, allows for rounded cells.
    if len(previous_points := points[:-1]) > 2:
        distances = np.abs(points[-1] - [previous_points.sum(axis=0), previous_points.mean(axis=0)])
        if (distances < 0.01 * previous_points.std(axis=0)).all(axis=1).any():
            raise InputError(
                f"{path}, line {max(rows)}: it is the total or mean of the rows above; remove it,"
                " or move it up if it is a point"
            )
    return points


def _find_columns(header: list[str], axis_count: int) -> tuple[list[int], int]:
    """Return the column indices of the coordinates, and how many cells a row may have."""
    # A unit may follow, as in "x (mm)".
    for names in (header, [re.split(r"[\W_]", name)[0] for name in header]):
        if axis_count <= 3 and all(names.count(axis) == 1 for axis in "xyz"[:axis_count]):
            return list(map(names.index, "xyz"[:axis_count])), len(names)
    # R and pandas leave the header cell of the row names empty.
    start = int(len(header) == axis_count + 1 and not header[0])
    return list(range(start, start + axis_count)), start + axis_count
