"""CamVid: labelled frames of drives in `train/`, and one labelled clip in `val/`."""

from pathlib import Path

from imagine_jax.data.labelling.images import scan_labelled_directory
from imagine_jax.data.splits import FileSplits, split_sequences

# The subdirectories with the frames and the labels of the clip.
CLIP_DIRECTORIES = "val", "valannot"
# The fractions of each drive for training, calibration and validation.
_SPLIT_FRACTIONS = 0.71, 0.19, 0.1


def load_splits(directory: Path, validate: bool) -> FileSplits:
    """Return the segmentation splits of `directory`. Unless `validate`, the clip is evaluated."""
    files = scan_labelled_directory(directory / "train", directory / "trainannot")
    train, calibration, validation, _ = split_sequences(files, _SPLIT_FRACTIONS)
    test = scan_labelled_directory(*(directory / name for name in CLIP_DIRECTORIES))
    return FileSplits(train, validation if validate else test, calibration)


def get_clip_splits(validate: bool) -> tuple[slice, slice]:
    """Return the clip's training frames, and its test frames or if `validate` validation frames."""
    return (slice(32), slice(35, 50)) if validate else (slice(50), slice(55, None))
