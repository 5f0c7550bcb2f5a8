"""Selection of the label values that mean "unknown". docs/reference/labels.md states the rule."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import ImageColor

from imagine_jax.errors import InputError
from imagine_jax.io.interpretations import report_interpretation

# Internal variants of "auto", which treat an ambiguous value as a label or as unknown.
AUTO_OBJECTS, AUTO_RESUMED = "auto for objects", "auto for a resumed run"
_VOID_IDS, _PASCAL_VOID = (255, 65535), "#e0e0c0"
# White or transparency over a larger fraction of the pixels may be a background class.
_MAX_VOID_FRACTION = 0.25


class LabelValues(NamedTuple):
    """The distinct values of label files: RGBA, fraction of the pixels, and any palette index."""

    colours: Int[np.ndarray, "n 4"]
    fractions: Float[np.ndarray, " n"]
    indices: Int[np.ndarray, " n"] | None = None

    @property
    def keys(self) -> list[str]:
        """The formatted palette index of each value, or else its formatted colour."""
        values = self.colours if self.indices is None else self.indices
        return [*map(format_value, values.tolist())]


def format_value(value: Any) -> str:
    """Format `value`, an index or RGBA list, as an integer or hex colour. Models store the text."""
    if isinstance(value, int) or (value[0] == value[1] == value[2] and value[3] == 255):
        return str(np.ravel(value)[0])
    return "#" + "".join(f"{channel:02x}" for channel in value[: 3 + (value[3] != 255)])


def report_unknown(path: object, values: LabelValues, is_unknown: Bool[np.ndarray, " n"]) -> None:
    """Log which `values` of the file at `path` are unknown, as selected by `is_unknown`."""
    names = ", ".join(np.array(values.keys)[is_unknown]).replace("#00000000", "transparent")
    report_interpretation(path, f"unknown label value: {names or 'none'}; see --config.unknown")


def check_unknown_option(choice: str) -> None:
    """Raise `InputError` unless `choice` is a valid `--config.unknown`."""
    if choice not in ("auto", "none", "transparent") and not choice.isdecimal():
        try:
            ImageColor.getrgb(choice)
        except ValueError:
            raise InputError(
                f"--config.unknown is {choice!r}; give auto, none, transparent, an index or grey"
                " level, or a colour such as black or '#e0e0c0'"
            ) from None


def _match_value(values: LabelValues, choice: str) -> Bool[np.ndarray, " n"]:
    if choice == "transparent":
        return values.colours[:, 3] == 0
    if choice.isdecimal() and values.indices is not None:
        return values.indices.astype(int) == int(choice)
    rgb = (int(choice),) * 3 if choice.isdecimal() else ImageColor.getrgb(choice)[:3]
    return (values.colours[:, :3] == rgb).all(axis=1)


def _find_candidate(values: LabelValues) -> tuple[str, Bool[np.ndarray, " n"], bool]:
    """Return the conventional unknown value, its matches, and whether it cannot be a class."""
    colours, fractions, indices = values
    is_grey, is_transparent = not np.ptp(colours[:, :3], axis=1).any(), colours[:, 3] == 0
    ids, is_void = colours[:, 0] if is_grey else indices, _match_value(values, _PASCAL_VOID)
    if ids is not None and ids.max() in _VOID_IDS and not (is_grey and is_transparent.any()):
        *other_ids, void_id = np.sort(ids).tolist()
        # Grey values that were chosen for visibility are neither this low nor consecutive.
        are_class_ids = other_ids[-1] <= 20 or (other_ids[-1] <= 200 and 1 in np.diff(other_ids))
        is_trimap = other_ids in ([0, 127], [0, 128])
        matches = ids == (other_ids[1] if is_trimap else void_id)
        is_large = is_grey and void_id == 255 and fractions[matches].sum() > _MAX_VOID_FRACTION
        is_certain = (are_class_ids and not is_large) or is_void[matches].any()
        return values.keys[matches.argmax()], matches, is_certain
    if is_transparent.any():
        return "transparent", is_transparent, fractions[is_transparent].sum() <= _MAX_VOID_FRACTION
    if is_grey or is_void.any():
        return _PASCAL_VOID, is_void, True
    return "black", _match_value(values, "black") & (indices is None or indices > 0), False


def select_unknown(values: LabelValues, choice: str) -> Bool[np.ndarray, " n"]:
    """Return which of `values` are unknown, for a valid `choice` or a variant of "auto"."""
    if choice == "none" or (choice.startswith("auto") and len(values.fractions) <= 2):
        return np.zeros(len(values.fractions), bool)
    if not choice.startswith("auto"):
        if (matches := _match_value(values, choice)).all():
            raise InputError(f"every pixel is unknown with --config.unknown={choice}")
        return matches
    name, matches, is_certain = _find_candidate(values)
    if choice == AUTO_OBJECTS:
        return matches & (is_certain and name != "transparent")
    if matches.any() and not is_certain and choice != AUTO_RESUMED:
        raise InputError(
            f"the value {name} could be a label or unknown; add --config.unknown=none or"
            f" --config.unknown={name}"
        )
    return matches & (np.sum(~matches) > 1)
