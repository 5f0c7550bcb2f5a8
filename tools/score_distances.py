"""Score each `retrieval.Distance` by how often a photo's nearest neighbour has its category.

    python tools/score_distances.py DATA/flowers DATA/scenes

Each subdirectory of an argument is a category.
"""

from pathlib import Path

import numpy as np
from absl import app, flags

from imagine_jax import load_backbone, retrieval
from imagine_jax.image.conversion import convert_to_rgb8
from imagine_jax.io import images
from imagine_jax.io.listing import list_files

PHOTO_COUNT = flags.DEFINE_integer("photos", 6, "The number of photos from each category.", 2)
SIZE = flags.DEFINE_integer("size", 128, "The side to which the photos are resized.", 1)


def load_photos(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a random sample of each subdirectory of `directory`, and their category indices."""
    rng, photos, categories = np.random.default_rng(0), [], []
    for category, path in enumerate(sorted(filter(Path.is_dir, directory.iterdir()))):
        files = list_files(path, images.SUFFIXES)
        for index in rng.permutation(len(files))[: PHOTO_COUNT.value]:
            pixels = convert_to_rgb8(images.read_image(files[index].path).pixels)
            photos.append(images.resize_image(pixels, SIZE.value, SIZE.value))
            categories.append(category)
    return np.stack(photos), np.array(categories)


def compute_accuracy(
    distance: retrieval.Distance, photos: np.ndarray, categories: np.ndarray
) -> float:
    """Return the fraction of `photos` whose nearest other photo has the same category."""
    features, ids = distance.features(photos), np.arange(len(photos))
    indices, _ = retrieval.nearest(features, features, 1, query_sources=ids, memory_sources=ids)
    return float(np.mean(categories[indices[:, 0]] == categories))


def main(arguments: list[str]) -> None:
    if not arguments[1:]:
        raise app.UsageError("name a directory with one subdirectory for each category")
    distances = retrieval.colour_distance, retrieval.create_backbone_distance(load_backbone())
    print(f"| Data | Photos | Categories | Colour | Backbone |\n{'|---' * 5}|")
    for directory in map(Path, arguments[1:]):
        photos, categories = load_photos(directory)
        scores = " | ".join(f"{compute_accuracy(x, photos, categories):.0%}" for x in distances)
        print(f"| {directory.name} | {len(photos)} | {len(set(categories))} | {scores} |")


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
