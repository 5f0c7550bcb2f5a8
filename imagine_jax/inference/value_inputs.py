"""Inputs that are values rather than files, such as boxes, and the masks that they describe."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from imagine_jax.errors import InputError

Box = tuple[int, int, int, int]
BOX_SYNTAX = "X0,Y0,X1,Y1"
# The column and the row of a pixel, and whether it is inside the object.
Point = tuple[int, int, bool]
POINT_SYNTAX = "X,Y[,in|out]"

_POINT_PATTERN = re.compile(r"\s*(-?\d{1,9})\s*,\s*(-?\d{1,9})\s*(?:,\s*(in|out|1|0)\s*)?")


class ValueInput(NamedTuple):
    """An optional input that is a keyword in Python, and a flag of `apply` and `evaluate`.

    Attributes:
        syntax: The placeholder for the flag's value in messages, such as `PIXELS`.
        help: The text for `imagine list`.
        parse: Converts the text of each occurrence of the flag to the value that Python would pass.
        validate: Returns a value in canonical form, as JSON values, or raises `InputError`.
        replaces: The name of a required file input that may be omitted if this one is given.
    """

    syntax: str
    help: str
    parse: Callable[[Sequence[str]], Any]
    validate: Callable[[Any], Any]
    replaces: str = ""


def parse_boxes(texts: Sequence[str]) -> list[list[int]]:
    """Return the coordinates in each of `texts`, the values of `--box`."""
    for text in texts:
        if not re.fullmatch(",".join([r"\s*-?\d{1,9}\s*"] * 4), text):
            raise InputError(
                f"--box is {text!r}; write four integers {BOX_SYNTAX}, such as 10,20,110,80"
            )
    return [list(map(int, text.split(","))) for text in texts]


def validate_boxes(value: Any) -> list[Box]:
    """Return `value`, one box or a sequence of boxes, as a list of non-empty boxes."""
    coordinates = _convert_to_integers(value)
    if coordinates is not None and coordinates.shape == (0,):
        return []
    if coordinates is None or coordinates.ndim > 2 or coordinates.shape[-1:] != (4,):
        raise InputError(
            f"`box` is {_format_value(value)}; pass four integers (x0, y0, x1, y1), or a sequence"
            " of such boxes"
        )
    boxes = [(x0, y0, x1, y1) for x0, y0, x1, y1 in coordinates.reshape(-1, 4).tolist()]
    for box in boxes:
        if box[0] >= box[2] or box[1] >= box[3]:
            raise InputError(
                f"the box {_format_box(box)} is empty; in {BOX_SYNTAX}, X1 must exceed X0 and Y1"
                " must exceed Y0"
            )
    return boxes


def check_box_bounds(boxes: Sequence[Box], height: int, width: int) -> None:
    """Raise `InputError` unless all `boxes` lie in an image of `height` by `width`."""
    for box in boxes:
        x0, y0, x1, y1 = box
        if min(x0, y0) < 0 or x1 > width or y1 > height:
            raise InputError(
                f"the box {_format_box(box)} extends outside the {width}x{height} image; keep it"
                f" within 0,0,{width},{height}"
            )


def create_box_mask(boxes: Sequence[Box], height: int, width: int) -> Bool[np.ndarray, "h w"]:
    """Return the union of `boxes`, which must lie in an image of `height` by `width`."""
    check_box_bounds(boxes, height, width)
    mask = np.zeros((height, width), bool)
    for x0, y0, x1, y1 in boxes:
        mask[y0:y1, x0:x1] = True
    return mask


def parse_points(texts: Sequence[str]) -> list[Point]:
    """Return the point in each of `texts`, the values of `--points`."""
    points = []
    for text in texts:
        if not (match := _POINT_PATTERN.fullmatch(text.lower())):
            raise InputError(
                f"--points is {text!r}; write integers X,Y for a point inside the object or X,Y,out"
                " for one outside, and repeat the flag for several"
            )
        points.append((int(match[1]), int(match[2]), match[3] not in ("out", "0")))
    return points


def validate_points(value: Any) -> list[Point]:
    """Return `value`, one point or a sequence of points, as a list of distinct points.

    A point is (x, y), which is inside the object, or (x, y, is_inside).
    """
    array = _convert_to_integers(value)
    if array is None:  # Points with and without a label form a ragged sequence.
        rows = list(map(_convert_to_integers, value)) if isinstance(value, list | tuple) else [None]
    else:
        rows = [] if array.shape == (0,) else list(np.atleast_2d(array))
    labels: dict[tuple[int, int], bool] = {}
    for row in rows:
        if row is None or row.shape not in ((2,), (3,)) or row[2:].tolist() not in ([], [0], [1]):
            raise InputError(
                f"`points` is {_format_value(value)}; pass a sequence of integer points (x, y)"
                " inside the object, or (x, y, 0) outside it"
            )
        (x, y), is_inside = row[:2].tolist(), bool(row[2:].all())
        if labels.setdefault((x, y), is_inside) != is_inside:
            raise InputError(f"the point {x},{y} is both inside and outside the object; remove one")
    return [(x, y, is_inside) for (x, y), is_inside in labels.items()]


def parse_radius(texts: Sequence[str]) -> int:
    """Return the last of `texts`, the values of `--dilate`, as a number of pixels."""
    if not re.fullmatch(r"\d{1,9}", texts[-1]):
        raise InputError(f"--dilate is {texts[-1]!r}; write a non-negative integer, in pixels")
    return int(texts[-1])


def validate_radius(value: Any) -> int:
    """Return `value`, the input `dilate`, as a non-negative number of pixels."""
    radius = _convert_to_integers(value)
    if radius is None or radius.ndim or radius < 0:
        raise InputError(
            f"`dilate` is {_format_value(value)}; pass a non-negative integer, in pixels"
        )
    return int(radius)


def _convert_to_integers(value: Any) -> Int[np.ndarray, "..."] | None:
    """Return `value` as an integer array, or None unless it holds only 32-bit integral numbers."""
    try:
        array = np.asarray(value)
    except ValueError:  # The sequence is ragged.
        return None
    if array.dtype.kind not in "iuf" or not (np.abs(array) < 2**31).all() or (array % 1).any():
        return None
    return array.astype(np.int64)


def _format_box(box: Box) -> str:
    return ",".join(map(str, box))


def _format_value(value: Any) -> str:
    return " ".join(repr(value).split())[:80]
