"""Square crops: of files when records are extracted, and of records when batches are sampled."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from imagine_jax.data.augmentation import Augmentation, augment_image

_RECORD_TO_CROP_RATIO = 2
_NATIVE_COVERAGE = 2
_DIHEDRAL_GROUP = Augmentation(flip=True, quarter_turns=True)


def generate_crop_boxes(
    shape: Sequence[int],
    size: int,
    seed: int,
    focus: Bool[np.ndarray, "h w"] | None = None,
    keep_scale: bool = False,
    coverage: int = 1,
) -> Iterator[tuple[int, int, int]]:
    """Yield the top, left and size of the largest central square, then of random squares.

    Args:
        shape: The height and width of the image.
        size: The minimum size of a square, unless the image is smaller.
        seed: Seeds the scales and the positions.
        focus: If any pixel is true, each square contains such a pixel.
        keep_scale: Make `size` the maximum size too, so that no crop is downsampled.
        coverage: Yield as many squares as cover the image this many times at `size`, or one.
    """
    height, width = shape
    rng = np.random.default_rng(seed)
    focus_indices = np.flatnonzero(focus) if focus is not None else np.zeros(0)
    max_size = min(height, width, size if keep_scale else width)
    for index in range(max(math.ceil(coverage * height * width / size**2), 1)):
        box_size, centre = max_size, np.array([height, width]) / 2
        if index:
            box_size = round(max_size * min(size / max_size, 1) ** rng.random())
            centre = rng.random(2) * (height, width)
        if focus_indices.size and (index or box_size < max(height, width)):
            centre = np.array(divmod(int(rng.choice(focus_indices)), width))
        max_corner = height - box_size, width - box_size
        top, left = np.clip(centre - box_size / 2, 0, max_corner).astype(int)
        yield int(top), int(left), box_size


def pad_to_size(image: Shaped[np.ndarray, "h w c"], size: int) -> Shaped[np.ndarray, "_ _ c"]:
    """Extend `image` by reflection at the bottom and right, to at least `size` on both axes."""
    padding = [(0, max(size - extent, 0)) for extent in image.shape[:2]]
    return np.pad(image, [*padding, (0, 0)], "symmetric")


def extract_patches(
    image: Shaped[np.ndarray, "h w c"], crop_size: int, max_count: int, seed: int
) -> list[np.ndarray]:
    """Return up to `max_count` squares of `image` at its native scale, positioned by `seed`.

    Each is twice `crop_size`, so that `sample_crop` can vary the position of a crop in it.
    """
    size = _RECORD_TO_CROP_RATIO * crop_size
    image = pad_to_size(image, size)
    boxes = generate_crop_boxes(
        image.shape[:2], size, seed, keep_scale=True, coverage=_NATIVE_COVERAGE
    )
    return [image[y : y + size, x : x + size] for y, x, _ in itertools.islice(boxes, max_count)]


def sample_crop(
    record: Float[Array, "h h c"], crop_size: int, key: PRNGKeyArray
) -> Float[Array, "crop_size crop_size c"]:
    """Sample a square of `crop_size` from `record`, in 0..1, with a random flip and rotation."""
    corner_key, augmentation_key = jax.random.split(key)
    corner = jax.random.randint(corner_key, (2,), 0, len(record) - crop_size + 1)
    return augment_image(augmentation_key, record, corner, crop_size, _DIHEDRAL_GROUP)
