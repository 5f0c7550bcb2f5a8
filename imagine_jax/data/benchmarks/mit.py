"""The MIT intrinsic images, in Barron and Malik's split."""

from collections.abc import Collection

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.benchmarks.registry import get_benchmark_directory
from imagine_jax.data.sources import SourceFile, scan_image_directory
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.io.images import read_image

MIT_VALIDATION_OBJECTS = ("cup1", "frog1", "panther", "teabag2")
MIT_TRAIN_OBJECTS = (
    *MIT_VALIDATION_OBJECTS,
    *("apple", "box", "dinosaur", "paper1", "phone", "squirrel"),
)
MIT_TEST_OBJECTS = (
    *("cup2", "deer", "frog2", "paper2", "pear"),
    *("potato", "raccoon", "sun", "teabag1", "turtle"),
)
_FILE_NAMES = {"image": "diffuse.png", "albedo": "reflectance.png", "shading": "shading.png"}


def split_mit_objects(config: ConfigDict) -> tuple[list[str], Collection[str]]:
    """Return the names of the training and the evaluation objects for `config.validate`."""
    evaluation = MIT_VALIDATION_OBJECTS if config.validate else MIT_TEST_OBJECTS
    return [name for name in MIT_TRAIN_OBJECTS if name not in evaluation], evaluation


def scan_mit_objects(config: ConfigDict, names: Collection[str], role: str) -> list[SourceFile]:
    """Scan the `role` (`image`, `albedo` or `shading`) of the objects `names` in `config.data_dir`.

    Each file has its object's name as the stem, and the files of all three roles as paired files.
    """
    directory, files = get_benchmark_directory(config.data_dir, "mit"), []
    for name in names:
        paths = {key: directory / name / file_name for key, file_name in _FILE_NAMES.items()}
        (file,) = scan_image_directory(paths[role])
        files.append(file._replace(entry=file.entry._replace(stem=name), paired_paths=paths))
    return files


def read_mit_object(config: ConfigDict, name: str) -> dict[str, np.ndarray]:
    """Return the `image`, `albedo`, `shading` and `valid` mask of `name` in `config.data_dir`."""
    directory = get_benchmark_directory(config.data_dir, "mit") / name
    arrays = {
        role: dequantise_image(read_image(directory / x).pixels) for role, x in _FILE_NAMES.items()
    }
    return {**arrays, "valid": read_image(directory / "mask.png").pixels[..., 0] > 0}
