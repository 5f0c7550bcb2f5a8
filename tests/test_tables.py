"""CSV parsing in common dialects, and errors for ambiguous or invalid tables."""

import numpy as np
import pytest
from conftest import write_file
from numpy.testing import assert_array_equal

from imagine_jax.data.adversarial.detections import read_detections
from imagine_jax.errors import InputError
from imagine_jax.io.points import read_points


def join_rows(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def quote_cells(rows):
    return [[f'"{cell}"' for cell in row] for row in rows]


def use_decimal_commas(rows):
    return [[cell.replace(".5", ",5") for cell in row] for row in rows]


def add_row_names(rows, header_prefix, name="{}"):
    return [header_prefix + rows[0], *([name.format(n), *row] for n, row in enumerate(rows[1:], 1))]


# Each function converts the rows, header first, to a file's text or bytes.
DIALECTS = {
    "plain": join_rows,
    "Excel's UTF-8": lambda rows: join_rows(rows, end="\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": lambda rows: join_rows(rows, "\t", "\r\n").encode("utf-16"),
    "big-endian": lambda rows: ("\ufeff" + join_rows(rows)).encode("utf-16-be"),
    "semicolons": lambda rows: join_rows(use_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda rows: join_rows(quote_cells(use_decimal_commas(rows))),
    "sep= line": lambda rows: "sep=|\r\n" + join_rows(rows, "|"),
    "tabs as space": lambda rows: join_rows(rows, ",\t", end="\t\n"),
    "blank lines": lambda rows: "\n" + join_rows(rows, end="\n \n,,\n"),
    "empty columns": lambda rows: join_rows(["", *row, "", ""] for row in rows),
    "capitals": lambda rows: join_rows([[name.upper() for name in rows[0]], *rows[1:]], ", "),
    "comments": lambda rows: '# A 5" screen; today\n' + join_rows(rows),
    "pandas": lambda rows: join_rows(add_row_names(rows, [""])),
    "R's write.csv": lambda rows: join_rows(
        add_row_names([*quote_cells(rows[:1]), *rows[1:]], ['""'], '"{}"')
    ),
    "R's write.table": lambda rows: join_rows(
        add_row_names([*quote_cells(rows[:1]), *rows[1:]], [], '"row {}"'), " "
    ),
    "R without quotes": lambda rows: join_rows(add_row_names(rows, []), "\t"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_all_dialects_parse_to_the_same_values(tmp_path, dialect):
    def write_table(*rows):
        return write_file(tmp_path / "a.CSV", DIALECTS[dialect]([row.split() for row in rows]))

    for rows in [
        ("y x", "2 1.5", "-4 3"),
        ("V1 V2", "1.5 2", "3 -4"),
        ("id y_mm x_mm", "7 2 1.5", "8 -4 3"),
    ]:
        assert_array_equal(read_points(write_table(*rows)), [[1.5, 2], [3, -4]], rows[0])
    detections = read_detections(write_table("category file score", "猫 é.jpg 0.5", "cup b.png NA"))
    assert detections == [("é.jpg", "猫", 0.5), ("b.png", "cup", 0)]


def test_legacy_encoding_is_rejected_only_in_used_cells(tmp_path):
    path = write_file(
        tmp_path / "a.csv", "x (µm);y (µm);file;category\n1;2;a;Löwe".encode("cp1252")
    )
    assert_array_equal(read_points(path), [[1, 2]])
    with pytest.raises(InputError, match=r"line 2: .*CSV UTF-8"):
        read_detections(path)


def test_integer_points_and_quoted_delimiters_are_accepted(tmp_path):
    np.save(tmp_path / "a.npy", [[15, 2]])
    for path in (tmp_path / "a.npy", write_file(tmp_path / "a.csv", '"a;b",x,y\n0,15,2')):
        assert_array_equal(read_points(path), [[15, 2]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('x,y\n"1,234",987', "1,234 could mark decimals or thousands"),
        ('x,y\n"7",5,2', "line 2: more than 2 cells"),
        ("x,y\n1,5,2\n3,5,4", "line 2: more than 2 cells"),
        ("sep=;\n\nx;y\n1;2\nNA;3", "line 5: 2 numbers"),
        ('x,y\n"1,2', "save it as CSV"),
        (b"PK\3\4\x14\0\6\0", "not text"),
    ],
)
def test_ambiguous_or_malformed_table_is_rejected(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"a.csv.*{cause}"):
        read_points(write_file(tmp_path / "a.csv", content))


POINTS = "1.504,2\n3,-4.25\n-1,7\n"
NUMBERED_POINTS = "id,x,y\na,1.504,2\nb,3,-4.25\nc,-1,7\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"x,y\n{POINTS}#N/A,#N/A\n5,6", "line 5: 2 numbers.*#N/A"),
        (f"x,y\n{POINTS}#DIV/0!,3", "line 5: 2 numbers"),
        (f"x,y\n{POINTS}####,3", "line 5: 2 numbers"),
        (f"# x,y\n#N/A,#N/A\n{POINTS}", "line 2: 2 numbers"),
        (f"NA,NA\n{POINTS}", "line 1: 2 numbers"),
        (f"nan,nan\n{POINTS}", "line 1: 2 numbers"),
        (f"########,0.5\n{POINTS}", "line 1: 2 numbers"),
        (f"#WERT!,1\n{POINTS}", "line 1: 2 numbers"),
        (f"{NUMBERED_POINTS}Total,9,9\nd,1,1", "line 5: 'Total' marks a summary row"),
        (f"{NUMBERED_POINTS}\nSumme,3.50,4.75", "line 6: it is the total or mean"),
        (f"{POINTS}3.504,4.75", "line 4: it is the total or mean"),
        (f"{NUMBERED_POINTS},1.17,1.58", "line 5: it is the total or mean"),
    ],
)
def test_invalid_point_error_names_the_line(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"a.csv, {cause}"):
        read_points(write_file(tmp_path / "a.csv", content))


def test_only_comments_and_unused_cells_are_ignored(tmp_path):
    content = "#survey\nid,x,y,mean\n#1,1,2,#DIV/0!\n# moved\n#N/A,3,4,5"
    assert_array_equal(read_points(write_file(tmp_path / "a.csv", content)), [[1, 2], [3, 4]])


@pytest.mark.parametrize("row", ["#N/A,cup,1", "b.jpg,#N/A,1", "b.jpg,cup,#N/A", "Total,,2", ",,2"])
def test_invalid_detection_error_names_the_line(tmp_path, row):
    path = write_file(tmp_path / "a.csv", f"file,category,score\nempty.jpg,,\na.jpg,cup,1\n{row}")
    with pytest.raises(InputError, match=r"a\.csv, line 4: "):
        read_detections(path)
