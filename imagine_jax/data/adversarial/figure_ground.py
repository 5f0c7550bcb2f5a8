"""The records of figure-ground separation with a backbone, and their splits."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from imagine_jax.data.adversarial import categories, memories
from imagine_jax.data.adversarial.cutouts import create_tight_cutout_reader
from imagine_jax.data.adversarial.readers import (
    IntegerImage,
    LayerReader,
    build_layer_records,
    create_photo_reader,
    create_stretching_reader,
)
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile
from imagine_jax.image.conversion import quantise_image, split_alpha
from imagine_jax.io import codecs, images, masks
from imagine_jax.saliency import INPUT_PX

# The kinds of file, and the config key of each. The first two are the names of layers.
CUTOUTS, SCENES, PHOTOS, PAIRS = "foreground", "background", "photos", "pairs"
CONFIG_KEYS = {
    CUTOUTS: "memory.foreground",
    SCENES: "memory.background",
    PHOTOS: "inputs",
    PAIRS: "pairs.inputs",
}
# The role of the paired file that holds a photo's mask, matte or aligned cut-out.
MASK_ROLE = "foreground"


class FigureGroundData(NamedTuple):
    """The training records. Each `image` is an 8-bit square of `saliency.INPUT_PX`.

    Attributes:
        cutouts: Premultiplied RGBA objects, centred, whose longer extent fills the record. The
            column `category` indexes `category_names`, or is `ANY_CATEGORY`. `is_cut` says whether
            the top, bottom, left and right edge of the file truncates the object.
        scenes: Whole RGB photos without an object, resampled to the square.
        photos: Unlabelled photos in the same form, with the column `category`.
        pairs: Labelled photos in the same form, with the column `alpha`.
        category_names: The subdirectories of the cut-outs.
    """

    cutouts: Records | None
    scenes: Records | None
    photos: Records | None
    pairs: Records | None
    category_names: Sequence[str] = ()


class LabelledPhotos(NamedTuple):
    """The real photos on which a benchmark is scored.

    Attributes:
        test: The photos of the report and of `evaluate`, each with the paired file `MASK_ROLE`.
        validation: The photos that may be scored during training.
        read_alpha: Returns the true alpha in such a paired file.
    """

    test: Sequence[SourceFile]
    validation: Sequence[SourceFile]
    read_alpha: Callable[[Path], Float[np.ndarray, "h w 1"]] = masks.read_matte


class HeldOutRecords(NamedTuple):
    """The part of a user's data that training excludes.

    Attributes:
        records: The records by kind.
        pair_files: The files that the column `photo` of `records[PAIRS]` indexes.
    """

    records: Mapping[str, Records]
    pair_files: Sequence[SourceFile]


# Its `train` holds the source files by kind, and its `evaluation` one of the two types above.
FigureGroundDataset = DatasetSplits[Any, FigureGroundData]

_PHOTO_READER = create_photo_reader(INPUT_PX)
_TRUTH_READERS = {MASK_ROLE: create_stretching_reader("matte", INPUT_PX, masks.extract_matte)}


def _decode_cutout(file: SourceFile) -> IntegerImage:
    """Return the pixels of `file`, with any paired file `MASK_ROLE` as their alpha."""
    pixels = images.read_image(file.path).pixels
    if not (mask_path := file.paired_paths.get(MASK_ROLE)):
        return pixels
    alpha = masks.read_matte(mask_path)
    codecs.check_same_size(file.path, pixels, mask_path, alpha)
    return np.dstack([split_alpha(pixels)[0], quantise_image(alpha, pixels.dtype)])


def _get_reader(kind: str) -> LayerReader:
    if kind != CUTOUTS:
        return _PHOTO_READER
    return create_tight_cutout_reader(INPUT_PX)._replace(decode_file=_decode_cutout)


def split_files(files: Mapping[str, Sequence[SourceFile]], validate: bool) -> memories.MemorySplits:
    """Group and split the `files` of each kind; see `split_memories` for `validate`.

    Unlabelled photos are split only if evaluation needs them, as the backgrounds of composites.
    """
    needs_photos = SCENES not in files and PAIRS not in files
    files = {kind: x for kind, x in files.items() if kind != PHOTOS or needs_photos}
    readers = {kind: _get_reader(kind) for kind in files}
    records, group_index = memories.build_memories(files, readers, 1, {PAIRS: _TRUTH_READERS})
    return memories.split_memories(files, records, group_index, validate, CONFIG_KEYS.__getitem__)


def keep_all_cutouts(files: Sequence[SourceFile]) -> memories.MemorySplits:
    """Return splits that hold out none of the cut-out `files`, for a benchmark with a test set."""
    records = build_layer_records(files, {"image": _get_reader(CUTOUTS)}, 1)
    return memories.MemorySplits({CUTOUTS: records}, {}, np.zeros(0, np.int64), {})


def build_figure_ground_data(
    files: Mapping[str, Sequence[SourceFile]], splits: memories.MemorySplits, detections: str
) -> FigureGroundData:
    """Return the records of `files` that `splits` does not hold out.

    `detections` is the path of a CSV file with the categories of the photos, or empty.
    """
    cutout_files, photo_files = files.get(CUTOUTS, ()), files.get(PHOTOS, ())
    category_indices = categories.index_categories(cutout_files)
    if cutouts := splits.memory.get(CUTOUTS):
        file_categories = categories.categorise_by_directory(cutout_files, category_indices)
        cutouts = cutouts.with_columns(
            category=file_categories[cutouts["photo"]], is_cut=np.asarray(cutouts["is_cut"])
        )
    file_categories = categories.categorise_inputs(photo_files, category_indices, detections)
    if photos := memories.build_unpaired_records(photo_files, _PHOTO_READER, 1, splits):
        photos = photos.with_columns(category=file_categories[photos["photo"]])
    pair_files = files.get(PAIRS, ())
    if pairs := memories.build_pair_records(pair_files, _PHOTO_READER, _TRUTH_READERS, 1, splits):
        pairs = pairs.with_columns(alpha=pairs[f"truth_{MASK_ROLE}"])
    return FigureGroundData(cutouts, splits.memory.get(SCENES), photos, pairs, [*category_indices])
