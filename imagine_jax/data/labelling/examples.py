"""The classes and the decoded examples of images whose paired file `labels` is a label map."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from imagine_jax.data.sources import SourceFile, map_across_hosts
from imagine_jax.data.splits import FileSplits
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import convert_channels, dequantise_image, split_alpha
from imagine_jax.io import codecs, images
from imagine_jax.io.labels.classes import (
    Classes,
    LabelHistogram,
    build_classes,
    read_label_histogram,
)
from imagine_jax.io.labels.unknowns import AUTO_RESUMED
from imagine_jax.io.listing import ListedFile

_log = logging.getLogger(__name__)

# A larger image is subsampled, since it would take long and hardly change a score.
_MAX_SIZE_PX = 1024


def subsample_pixels(array: np.ndarray, max_size: int = _MAX_SIZE_PX) -> np.ndarray:
    """Return every nth row and column of `array`, so that neither axis exceeds `max_size`."""
    step = math.ceil(max(array.shape[:2]) / max_size)
    return array[min(step, len(array)) // 2 :: step, min(step, array.shape[1]) // 2 :: step]


def read_labelled_image(
    file: SourceFile, classes: Classes
) -> tuple[Float[np.ndarray, "h w 3"], Int[np.ndarray, "h w"]]:
    """Return the subsampled RGB image of `file`, and its labels as indices of `classes`.

    A transparent pixel is black, and its label is -1, which means unknown.
    """
    label_path, pixels = file.paired_paths["labels"], images.read_image(file.path).pixels
    labels = classes.read(label_path)
    codecs.check_same_size(file.path, pixels, label_path, labels)
    colours, alpha = split_alpha(dequantise_image(subsample_pixels(pixels)))
    visible = np.asarray((alpha > 0).all(axis=-1))
    image = convert_channels(colours, 3) * visible[..., None]
    return image, np.where(visible, subsample_pixels(labels), -1)


def read_classes(
    label_paths: Mapping[ListedFile, Path],
    counted_file_count: int,
    unknown: str,
    label_count: int | None = None,
    stored_classes: Classes | None = None,
) -> Classes:
    """Read all `label_paths`, and log and return their common classes.

    Only the first `counted_file_count` files contribute to the classes' frequencies. The other
    arguments are those of `build_classes`.
    """
    rows: list[Any] = map_across_hosts(
        lambda entry: [*read_label_histogram(label_paths[entry])], [*label_paths], "Reading labels"
    )
    histograms = [LabelHistogram(*row) for row in rows]
    histograms[counted_file_count:] = [
        x._replace(fractions=[0] * len(x.fractions)) for x in histograms[counted_file_count:]
    ]
    with add_error_context(f"the label files in {next(iter(label_paths.values())).parent}"):
        classes = build_classes(histograms, unknown, label_count, stored_classes)
    _log.info("%s", classes.format_summary())
    return classes


def read_training_classes(
    splits: FileSplits,
    unknown: str,
    stored_metadata: Mapping[str, Any] | None,
    label_count: int | None = None,
) -> Classes:
    """Return the classes in all `splits`, with their frequencies in the training split.

    A resumed run keeps the numbering in `stored_metadata`, which is as for `Recipe.load_dataset`.
    `unknown` and `label_count` are as for `build_classes`.
    """
    stored_classes = Classes(**stored_metadata["classes"]) if stored_metadata else None
    if stored_metadata == {} and unknown == "auto":
        unknown = AUTO_RESUMED
    paths = {file.entry: file.paired_paths["labels"] for split in splits for file in split}
    classes = read_classes(paths, len(splits.train), unknown, label_count, stored_classes)
    if stored_classes and stored_classes.colours != classes.colours:
        raise InputError(
            f"the {len(classes.colours)} labels in the files are not the"
            f" {len(stored_classes.colours)} that this run began with; use a new --workdir"
        )
    return classes
