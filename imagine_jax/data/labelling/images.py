"""Images with label files, in two directories or in the layout of Pascal VOC."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from imagine_jax.data.configured_sources import get_required_path
from imagine_jax.data.sources import (
    SourceFile,
    list_entries,
    match_paired_paths,
    scan_files,
    zip_paired_paths,
)
from imagine_jax.data.splits import (
    FileSplits,
    exclude_duplicates,
    group_duplicates,
    reserve_calibration_files,
    split_files,
)
from imagine_jax.errors import InputError
from imagine_jax.io import listing
from imagine_jax.io.paths import parse_path
from imagine_jax.io.tables import read_text

VOC_LABEL_DIRECTORY = "SegmentationClass"
_VOC_IMAGE_DIRECTORY = "JPEGImages"
_VOC_EVALUATION_LIST = "ImageSets/Segmentation/val.txt"


def scan_labelled_directory(image_directory: Path, label_directory: Path) -> list[SourceFile]:
    """Scan `image_directory`, with each image's file in `label_directory` paired as `labels`."""
    entries = list_entries(image_directory, [label_directory])
    return _scan_with_labels(entries, image_directory, label_directory)


def scan_voc_directory(root: Path, label_directory: Path) -> list[SourceFile]:
    """Scan the images of the VOC layout at `root`, skipping those not in `label_directory`."""
    image_directory = root / _VOC_IMAGE_DIRECTORY
    labelled_stems = {entry.stem for entry in list_entries(label_directory)}
    entries = [entry for entry in list_entries(image_directory) if entry.stem in labelled_stems]
    if not entries:
        raise InputError(
            f"no image in {image_directory} has a label file in {label_directory}; give each pair"
            " the same stem"
        )
    return _scan_with_labels(entries, image_directory, label_directory)


def _scan_with_labels(
    entries: Sequence[listing.ListedFile], image_directory: Path, label_directory: Path
) -> list[SourceFile]:
    paths = match_paired_paths(entries, label_directory, "labels", [image_directory])
    return scan_files(zip_paired_paths(entries, labels=paths))


def scan_labelled_images(config: ConfigDict) -> tuple[list[SourceFile], list[SourceFile]]:
    """Scan `config.inputs` and `config.labels`, and return the files not in and in VOC's val.txt.

    Near-duplicates of the listed files are dropped. Without that list, the second result is empty.
    """
    root = get_required_path(config, "inputs")
    label_directory = parse_path(config.labels) if config.labels else root / VOC_LABEL_DIRECTORY
    if not (root / _VOC_IMAGE_DIRECTORY).is_dir():
        if not config.labels:
            raise InputError(
                f"{root} has no {_VOC_IMAGE_DIRECTORY}/, so it is not in the layout of Pascal VOC;"
                " set --config.labels=DIR"
            )
        return group_duplicates(scan_labelled_directory(root, label_directory), config), []
    files = group_duplicates(scan_voc_directory(root, label_directory), config)
    if not (list_path := root / _VOC_EVALUATION_LIST).exists():
        return files, []
    listed, unlisted = partition_by_stem(
        files, {*map(str.strip, read_text(list_path).splitlines())}
    )
    if not listed:
        raise InputError(f"{list_path} names no labelled image; list stems, without suffixes")
    return exclude_duplicates(unlisted, listed), listed


def partition_by_stem(
    files: Sequence[SourceFile], stems: Collection[str]
) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return the `files` whose stem is in `stems`, and the other files."""
    return [x for x in files if x.stem in stems], [x for x in files if x.stem not in stems]


def split_labelled_images(
    unlisted: Sequence[SourceFile],
    listed: Sequence[SourceFile],
    validate: bool,
    calibration_fraction: float,
) -> FileSplits:
    """Split the results of `scan_labelled_images`.

    Args:
        unlisted: The training files, if there are `listed` ones too.
        listed: The evaluation files. If either list is empty, `split_files` divides the other.
        validate: Evaluate on a validation split, and leave the test split unused.
        calibration_fraction: The fraction of the training files to reserve for a CRF.
    """
    if not (unlisted and listed):
        splits = split_files([*unlisted, *listed], validate)
    elif validate:
        splits = split_files(unlisted, validate=False)
    else:
        splits = FileSplits(unlisted, listed)
    return reserve_calibration_files(splits, calibration_fraction)
