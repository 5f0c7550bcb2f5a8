"""A common label numbering for many files, each of which may contain only some labels."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from imagine_jax.errors import InputError
from imagine_jax.io.labels.maps import MAX_LABELS, Legend, decode_labels, read_labels
from imagine_jax.io.labels.unknowns import LabelValues, format_value, report_unknown, select_unknown

# Palette indices or grey values serve as labels if at least this fraction of their range is used.
_MIN_USED_ID_FRACTION = 0.25


class LabelHistogram(NamedTuple):
    """The distinct values of one label file, as JSON-serialisable lists.

    Attributes:
        colours: Each value's RGBA.
        fractions: Each value's fraction of the pixels.
        indices: Each value's palette index, if the file has a palette.
        palette: The flat RGB palette, if any.
    """

    colours: list[list[int]]
    fractions: list[float]
    indices: list[int] | None
    palette: list[int] | None


def read_label_histogram(path: Path) -> LabelHistogram:
    """Return the histogram of the label file at `path`, for `build_classes`."""
    _, legend, (colours, fractions, _) = decode_labels(path)
    indices = legend.values.tolist() if legend.palette else None
    return LabelHistogram(colours.tolist(), fractions.tolist(), indices, legend.palette)


def check_shared_values(paths: Iterable[Path]) -> None:
    """Raise `InputError` if the palette, grey and colour files among `paths` disagree on labels.

    Two such kinds must share more than one colour or class ID, since one may be the background.
    """
    examples: dict[str, Path] = {}
    colours, class_ids = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for path in paths:
        histogram = read_label_histogram(path)
        keys = [*map(format_value, histogram.colours)]
        is_grey = all(map(str.isdecimal, keys))
        kind = "palette" if histogram.indices else "grey" if is_grey else "colour"
        examples.setdefault(kind, path)
        colours[kind].update(keys)
        class_ids[kind].update(map(str, histogram.indices or keys))
    for first, second in itertools.combinations(examples, 2):
        shared_count = max(len(x[first] & x[second]) for x in (colours, class_ids))
        if shared_count < 2 <= min(len(colours[first]), len(colours[second])):
            raise InputError(
                f"the {first} label file {examples[first]} and the {second} one {examples[second]}"
                " use different values; save each label with the same value in every file"
            )


class Classes(NamedTuple):
    """The label set of a model. Saved models store these fields by name.

    Attributes:
        colours: Each label's RGBA.
        shares: Each label's fraction of the known pixels.
        others: Maps the `format_value` of any other value in the files to the label that it is
            equivalent to, or to -1 if it means unknown.
        indices: Each label's palette index, if the files have a common palette.
        palette: That flat RGB palette.
    """

    colours: list[list[int]]
    shares: list[float]
    others: dict[str, int]
    indices: list[int] | None = None
    palette: list[int] | None = None

    @property
    def class_ids(self) -> list[int] | None:
        """Each label's palette index or grey value, or None for colours, which have no order."""
        is_grey = all(format_value(colour).isdecimal() for colour in self.colours)
        return self.indices or ([colour[0] for colour in self.colours] if is_grey else None)

    @property
    def legend(self) -> Legend:
        """The encoding of the labels in the training files."""
        if class_ids := self.class_ids:
            return Legend(np.array(class_ids, np.min_scalar_type(max(class_ids))), self.palette)
        colours = np.array(self.colours, np.uint8)
        return Legend(colours[:, :3] if colours[:, 3].min() == 255 else colours)

    def format_summary(self) -> str:
        """Return one line with the labels and unknown values, for the user to verify."""
        texts = map(format_value, self.indices or self.colours)
        descriptions = [
            f"{text} ({fraction:.1%})"
            for text, fraction in zip(texts, self.shares, strict=True)
            if fraction
        ]
        unknown = ", ".join(text for text, label in self.others.items() if label < 0)
        return (
            f"Labels: {', '.join(descriptions)}. Unknown: {unknown or 'none'}; see --config.unknown"
        )

    def _index_by_id(self, class_count: int) -> "Classes":
        """Return `class_count` labels, each at its class ID, with empty labels in the gaps."""
        fractions = np.zeros(class_count)
        fractions[self.class_ids] = self.shares
        palette = self.palette and self.palette + [0] * (3 * class_count - len(self.palette))
        legend = Legend(np.arange(class_count, dtype=np.uint8), palette)
        indices = [*range(class_count)] if palette else None
        return Classes(legend.colours.tolist(), fractions.tolist(), self.others, indices, palette)

    def _find_labels(self, values: LabelValues) -> list[int | None]:
        """Return each value's label: -1 if unknown, and None if no training file has it."""
        keys = LabelValues(values.colours, values.fractions).keys
        match_by_index = self.indices and (
            values.indices is not None or all(map(str.isdecimal, keys))
        )
        class_keys = map(format_value, (match_by_index and self.indices) or self.colours)
        labels = {key: label for label, key in enumerate(class_keys)} | self.others
        if self.palette and not match_by_index:  # `others` has indices, but the file has colours.
            for index, label in self.others.items():
                rgb = self.palette[3 * int(index) : 3 * int(index) + 3]
                labels.setdefault(format_value([*rgb, 255]), label)
        # A palette whose colours are unknown may still index the classes of a grey model.
        if self.class_ids and not self.indices and not labels.keys() >= {*keys}:
            keys = values.keys
        return [*map(labels.get, values.keys if match_by_index else keys)]

    def read(self, path: Path, unknown: str | None = None) -> Int[np.ndarray, "h w"]:
        """Return the label map at `path`, with -1 for unknown pixels.

        `unknown` may name a value to treat as unknown in addition to those of training.
        """
        indices, _, values = decode_labels(path)
        is_unknown = select_unknown(values, unknown if unknown and unknown != "auto" else "none")
        labels = np.where(is_unknown, -1, np.array(self._find_labels(values)))
        if None in labels:
            raise InputError(
                f"{path} contains {values.keys[labels.tolist().index(None)]}, which is none of the"
                " model's labels; use the values of the files that it was trained on"
            )
        if unknown:
            report_unknown(path, values, labels < 0)
        return labels.astype(np.int16)[indices]

    def read_initial_labels(
        self, path: Path, unknown: str
    ) -> tuple[Int[np.ndarray, "h w"], Legend]:
        """Return `read_labels(path, unknown)` for a label map that is to be refined.

        "auto" selects the unknown values of training if every value in the file occurred there.
        """

        def select_values(values: LabelValues, choice: str) -> Bool[np.ndarray, " n"]:
            labels = self._find_labels(values)
            if choice != "auto" or None in labels or {*labels} == {-1}:
                return select_unknown(values, choice)
            return np.array(labels) < 0

        return read_labels(path, unknown, select_values)


def _find_common_palette(histograms: Sequence[LabelHistogram]) -> list[int] | None:
    """Return the palette that is consistent with all `histograms`, or None.

    There is none if files map one index to different colours, as PNG optimisers do.
    """
    palette_histograms = [histogram for histogram in histograms if histogram.indices]
    colours = defaultdict(set)
    for histogram in palette_histograms:
        for index, colour in zip(histogram.indices or (), histogram.colours, strict=True):
            colours[index].add(tuple(colour[:3]))
    if not palette_histograms or max(map(len, colours.values())) > 1:
        return None
    # If other files have a colour palette, grey values are its indices, as in extended Pascal VOC.
    direct_colours = [
        colour for histogram in histograms if not histogram.indices for colour in histogram.colours
    ]
    is_coloured = any(len({*colour}) > 1 for (colour,) in colours.values())
    are_grey = all(colour == [min(colour[0], 255)] * 3 + [255] for colour in direct_colours)
    if direct_colours and not (is_coloured and are_grey):
        return None
    palette = np.zeros((256, 3), int)
    longest_palette = max((histogram.palette or [] for histogram in palette_histograms), key=len)
    palette.flat[: len(longest_palette)] = longest_palette
    palette[[*colours]] = [colour for (colour,) in colours.values()]
    return palette.ravel().tolist()


def _pool_values(histograms: Sequence[LabelHistogram], palette: list[int] | None) -> LabelValues:
    colours = np.concatenate([histogram.colours for histogram in histograms])
    class_ids = np.concatenate(
        [histogram.indices or np.array(histogram.colours)[:, 0] for histogram in histograms]
    )
    keys, first_indices, inverse = np.unique(class_ids if palette else colours, True, True, axis=0)
    totals = np.bincount(inverse, np.concatenate([histogram.fractions for histogram in histograms]))
    rgba = np.c_[np.reshape(palette, (-1, 3))[keys], colours[first_indices, 3]] if palette else keys
    return LabelValues(rgba, totals / totals.sum(), keys if palette else None)


def build_classes(
    histograms: Sequence[LabelHistogram],
    unknown: str,
    class_count: int | None = None,
    stored_classes: Classes | None = None,
) -> Classes:
    """Return the labels of all files, in value order.

    Args:
        histograms: One histogram for each label file.
        unknown: The value of `--config.unknown`.
        class_count: A network's output channel count, if the labels must match its channels.
        stored_classes: The classes of a resumed run, which are returned if they cover all values.
    """
    palette = _find_common_palette(histograms)
    values = _pool_values(histograms, palette)
    if stored_classes and None not in stored_classes._find_labels(values):
        return stored_classes
    # Masks of 0/1 may be mixed with masks of 0/255.
    is_mixed = (
        unknown.startswith(("auto", "none"))
        and values.colours[:, :3].tolist() == [[grey] * 3 for grey in (0, 1, 255)]
        and not any(
            {1, 255} <= {colour[0] for colour in histogram.colours} for histogram in histograms
        )
    )
    is_known = np.array([True, False, True]) if is_mixed else ~select_unknown(values, unknown)
    colours = values.colours[is_known]
    fractions = np.bincount([0, 1, 1], values.fractions) if is_mixed else values.fractions[is_known]
    if not 1 < len(colours) <= MAX_LABELS:
        raise InputError(
            f"the label files have {len(colours)} known values in total; there must be from 2"
            f" to {MAX_LABELS}, with the same value for a label in every file"
        )
    others = dict.fromkeys(np.array(values.keys)[~is_known].tolist(), 1 if is_mixed else -1)
    indices = None if values.indices is None else values.indices[is_known].tolist()
    classes = Classes(
        colours.tolist(), (fractions / fractions.sum()).tolist(), others, indices, palette
    )
    id_count = max(classes.class_ids or [MAX_LABELS]) + 1
    max_id_count = class_count or min(len(colours) / _MIN_USED_ID_FRACTION, MAX_LABELS)
    if not is_mixed and id_count <= max_id_count:
        return classes._index_by_id(class_count or id_count)
    if class_count and not len(colours) == class_count == 2:
        raise InputError(
            f"the {len(colours)} values in the label files do not index the {class_count} channels"
            " of the probabilities; save each label as its channel's index, and name any value that"
            " means unknown with --config.unknown"
        )
    return classes
