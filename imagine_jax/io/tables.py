"""Reading of CSV and text files in the dialects that spreadsheets and scripts write."""

import csv
import io
import json
import math
import re
from pathlib import Path

from imagine_jax.errors import InputError

# Replaces the non-ASCII bytes of a legacy code page, since a file does not declare its encoding.
REPLACEMENT_CHARACTER = "\ufffd"
# A spreadsheet's #N/A, #DIV/0! and the like, in any language.
ERROR_VALUE = re.compile(r"#(?:[^\s\da-z,;#]+[/!?]|NV\b|##+(?=[,;\t]))")
_MISSING_VALUE = re.compile(rf"{ERROR_VALUE.pattern}|(?i:#+|n/?a|nan|null|none|-?inf)$")
_PREAMBLE = re.compile(rf'(?i:"?sep=(.)"?\n)?(?:[ \t]*(?:(?!{ERROR_VALUE.pattern})#(.*))?\n)*')
_SUMMARY_LABEL = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average):?")


def read_text(path: Path) -> str:
    """Return the UTF-8 or UTF-16 text at `path`, with normalised line endings.

    Undecodable bytes become `REPLACEMENT_CHARACTER`.
    """
    content = path.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()
    if "\0" in text:
        raise InputError(f"{path} is not text, so its format is unsupported; save it as CSV UTF-8")
    return text


def _read_rows(path: Path) -> tuple[str, dict[int, list[str]]]:
    """Return the last comment above the table, and the cells of each row by its line number."""
    preamble = _PREAMBLE.match(text := read_text(path) + "\n")
    assert preamble, "the pattern matches the empty string"
    body = re.sub(r"(?m)^[ \t]*#( .*)?$", "", text[preamble.end() :])
    # A tab at the end of a line, or after another delimiter, is whitespace.
    first_line = re.sub(r'"[^"]*"|(?<=[,;])\t', "", body.partition("\n")[0].rstrip())
    delimiter = preamble[1] or next(
        (character for character in "\t;," if character in first_line), " "
    )
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = {preamble[0].count("\n") + reader.line_num: [*map(str.strip, x)] for x in reader}
    except csv.Error as error:
        raise InputError(f"{path}: {error}; save it as CSV") from None
    rows = {line: cells for line, cells in rows.items() if any(cells)}
    # R's `write.table` has no header cell for the row names, which are quoted or count from 1.
    first_row, *other_rows = rows.values() or [[]]
    is_quoted = not re.search(r'(?m)^[^"\n]', body)
    if other_rows and all(
        len(cells) == len(first_row) + 1
        and cells[-1]
        and (is_quoted or cells[0] == str(row_number))
        for row_number, cells in enumerate(other_rows, start=1)
    ):
        first_row.insert(0, "")
    used_columns = sorted(
        {index for cells in rows.values() for index, cell in enumerate(cells) if cell}
    )
    return preamble[2] or "", {
        n: [x[i] for i in used_columns if i < len(x)] for n, x in rows.items()
    }


def read_table(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    """Return the case-folded column names at `path`, if any, and the rows by line number."""
    comment, rows = _read_rows(path)
    first_line, header = next(iter(rows.items()), (0, []))
    has_values = any(
        parse_number(cell) is not None or _MISSING_VALUE.match(cell) for cell in header
    )
    # pandas numbers unnamed columns, and NumPy writes the header as a comment.
    if has_values and header != ["", *map(str, range(len(header) - 1))]:
        names = re.split(r"\s*[,;]\s*|\s+", comment.strip())
        header = names if len(names) == len(header) else []
    else:
        rows.pop(first_line, None)
    for line, cells in rows.items():
        if label := next(filter(_SUMMARY_LABEL.fullmatch, cells), None):
            raise InputError(f"{path}, line {line}: {label!r} marks a summary row; remove it")
    return [name.casefold() for name in header], rows


def parse_number(cell: str) -> float | None:
    """Return `cell` as a finite float, with a decimal point or comma, or else None."""
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
