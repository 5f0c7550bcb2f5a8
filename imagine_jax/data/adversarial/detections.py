"""The output of an object detector, read from a CSV file."""

from pathlib import Path
from typing import NamedTuple

from imagine_jax.errors import InputError
from imagine_jax.io.tables import ERROR_VALUE, REPLACEMENT_CHARACTER, parse_number, read_table


class Detection(NamedTuple):
    """One row of the CSV file. The path in `file` has forward slashes."""

    file: str
    category: str
    score: float


def read_detections(path: Path) -> list[Detection]:
    """Return the rows of `path` that have a category. Other columns than the fields are ignored."""
    header, rows = read_table(path)
    if header.count("file") != 1 or header.count("category") != 1 or header.count("score") > 1:
        raise InputError(f"{path} has the columns {header}; it needs one `file` and one `category`")
    detections = [_parse_row(header, cells, f"{path}, line {line}") for line, cells in rows.items()]
    return [detection for detection in detections if detection.category]


def _parse_row(header: list[str], cells: list[str], location: str) -> Detection:
    if any(cells[len(header) :]):
        raise InputError(f"{location}: more cells than columns; quote any with commas")
    row = dict(zip(header, cells, strict=False))
    file, category, text = (row.get(name, "") for name in Detection._fields)
    if not file or ERROR_VALUE.match(file) or ERROR_VALUE.match(category):
        raise InputError(f"{location}: {cells} lacks a file or a category; correct or remove it")
    if category and REPLACEMENT_CHARACTER in file + category:
        raise InputError(f"{location}: a name is not UTF-8 text; save the file as CSV UTF-8")
    # R writes NA where others leave the cell empty.
    score = 0.0 if text in ("", "NA") or not category else parse_number(text.removesuffix("%"))
    if score is None:
        raise InputError(f"{location}: the score {text!r} is not a number; correct or clear it")
    return Detection(file.replace("\\", "/"), category, score / (100 if "%" in text else 1))
