"""MSRC: labelled images in the layout of Pascal VOC, some with accurate boundaries too."""

from pathlib import Path

from imagine_jax.data.labelling.images import (
    VOC_LABEL_DIRECTORY,
    partition_by_stem,
    scan_voc_directory,
)
from imagine_jax.data.sources import list_entries
from imagine_jax.data.splits import FileSplits, split_sequences

ACCURATE_LABEL_DIRECTORY = "SegmentationClassHQ"
# The fractions of each theme for training, calibration and validation. The rest is the test split.
_SPLIT_FRACTIONS = 0.55, 0.17, 0.08


def load_splits(directory: Path, validate: bool) -> FileSplits:
    """Return the splits of `directory`, with the validation split evaluated if `validate`.

    All images with accurate labels are in the test split.
    """
    files = scan_voc_directory(directory, directory / VOC_LABEL_DIRECTORY)
    accurate_stems = {entry.stem for entry in list_entries(directory / ACCURATE_LABEL_DIRECTORY)}
    accurate, others = partition_by_stem(files, accurate_stems)
    train, calibration, validation, test = split_sequences(others, _SPLIT_FRACTIONS)
    return FileSplits(train, validation if validate else test + accurate, calibration)
