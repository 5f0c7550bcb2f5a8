"""Real photos for figure-ground separation: Oxford-IIIT Pet, and DUTS with ECSSD."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy.ndimage import distance_transform_edt

from imagine_jax.data.adversarial.figure_ground import CUTOUTS, MASK_ROLE, PHOTOS, LabelledPhotos
from imagine_jax.data.sources import SourceFile, attach_paired_images, scan_image_directory
from imagine_jax.io import images

_TRIMAP_UNCLASSIFIED, _TRIMAP_OBJECT = 128, 255


def read_trimap(path: Path) -> Float[np.ndarray, "h w 1"]:
    """Return the mask of the pet in `path`. An unclassified pixel takes the nearer class."""
    trimap = images.read_image(path).pixels[..., 0]
    indices = distance_transform_edt(
        trimap == _TRIMAP_UNCLASSIFIED, return_distances=False, return_indices=True
    )
    return np.asarray(trimap[tuple(indices)] == _TRIMAP_OBJECT, np.float32)[..., None]


def _scan_sorted(directory: Path) -> list[SourceFile]:
    return sorted(scan_image_directory(directory), key=lambda file: file.stem)


def _attach_masks(files: Sequence[SourceFile], directory: Path, name: str) -> list[SourceFile]:
    """Pair `files`, from `directory`/images, with the files in `directory`/`name`."""
    return attach_paired_images(files, {MASK_ROLE: directory / name}, directory / "images")


def _scan_splits(directory: Path, mask_name: str, validate: bool) -> list[list[SourceFile]]:
    """Return the split of `directory` that is scored, `val` if `validate`, and then `val`."""
    roots = directory / ("val" if validate else "test"), directory / "val"
    return [_attach_masks(_scan_sorted(root / "images"), root, mask_name) for root in roots]


def scan_pets_training(directory: Path) -> dict[str, list[SourceFile]]:
    """Return the cut-outs and the unlabelled photos in `directory`. No trimap is read."""
    return {
        CUTOUTS: _scan_sorted(directory / "memory" / "cutouts"),
        PHOTOS: _scan_sorted(directory / "inputs" / "images"),
    }


def scan_pets_evaluation(directory: Path, validate: bool) -> LabelledPhotos:
    """Return the labelled pets in `directory`, with `val` as the test split if `validate`."""
    test, validation = _scan_splits(directory, "trimaps", validate)
    return LabelledPhotos(test, validation, read_trimap)


def scan_duts_training(image_directory: Path) -> dict[str, list[SourceFile]]:
    """Return every other photo in `image_directory` as a cut-out, and the rest without a mask."""
    files = _scan_sorted(image_directory)
    cutouts = _attach_masks(files[::2], image_directory.parent, "masks")
    return {CUTOUTS: cutouts, PHOTOS: files[1::2]}


def scan_ecssd(directory: Path, validate: bool) -> LabelledPhotos:
    """Return the labelled photos in `directory`, with `val` as the test split if `validate`."""
    test, validation = _scan_splits(directory, "masks", validate)
    return LabelledPhotos(test, validation)
