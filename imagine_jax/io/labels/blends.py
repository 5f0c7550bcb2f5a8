"""Detection of soft edges and compression noise in label files.

docs/reference/labels.md states the rules.
"""

import cv2
import numpy as np
from jaxtyping import Float, Int

from imagine_jax.errors import InputError

# On a scale of 0..255: the amplitude of compression noise, and the minimum contrast of a soft mask.
_NOISE_AMPLITUDE, _MIN_CONTRAST = 32, 64
_MAX_SPECK_PX = 4
_WINDOW = np.ones((3, 3), np.uint8)


def merge_blends(
    indices: Int[np.ndarray, "h w"], colours: Float[np.ndarray, "values 4"], is_lossy: bool
) -> Int[np.ndarray, " values"]:
    """Map each value's index to itself, or in a soft mask to that of the nearer mask colour.

    `indices` selects each pixel's row of `colours`, which are in 0..255. `is_lossy` is whether
    the file's format adds compression noise.
    """
    counts = np.bincount(indices.ravel())
    first_distances = np.abs(colours - colours[counts.argmax()]).max(axis=1)
    if len(counts) <= 2 or (first_distances.max() <= _MIN_CONTRAST and not is_lossy):
        return np.arange(len(counts))
    # The mask's colours are the most frequent value, and the most frequent one far from it.
    pair = np.array([counts.argmax(), (counts * (first_distances > _MIN_CONTRAST)).argmax()])
    second_distances = np.abs(colours - colours[pair[1]]).max(axis=1)
    is_near = np.array([first_distances, second_distances]) < _NOISE_AMPLITUDE

    distance_image = first_distances.astype(np.uint8)[indices]
    low, high = cv2.erode(distance_image, _WINDOW), cv2.dilate(distance_image, _WINDOW)
    in_patch = cv2.dilate((low == high).view(np.uint8), _WINDOW)
    on_ramp = (low < distance_image) & (distance_image < high)
    is_solid, is_step = (
        2 * np.bincount(indices.ravel(), x.ravel()) > counts for x in (in_patch, on_ramp)
    )
    # Compression disturbs both colours of a mask, unlike a small class beside one of them.
    is_noise = is_near & ~is_solid
    is_blend = is_step | (is_noise.any(axis=0) & is_noise.any(axis=1).all())
    is_soft = is_lossy or is_blend.sum() >= max(2, 0.75 * (len(counts) - 2))
    has_specks = is_near.sum() == 2 and indices.size - counts[pair].sum() <= _MAX_SPECK_PX
    if not (is_soft or (has_specks and first_distances.max() == first_distances[pair[1]])):
        return np.arange(len(counts))

    # JPEG's subsampled chroma leaves a fringe of further colours, but no solid region.
    is_pure = is_near.any(axis=0)
    is_outlier = ~is_pure & (
        first_distances + second_distances > first_distances[pair[1]] + 2 * _NOISE_AMPLITUDE
    )
    max_outlier_count = 0.02 * counts[pair].min() + 16
    has_third_label = (is_solid & ~is_pure).any() or counts[is_outlier].sum() > max_outlier_count
    is_mask = (
        first_distances[pair[1]] > _MIN_CONTRAST and counts[is_pure].sum() >= 0.8 * indices.size
    )
    if has_third_label or not is_mask:
        raise InputError(
            f"it has {len(counts)} different values, blended as in a natural image, a JPEG or a"
            " soft stroke; save labels as PNG with hard edges, and resize them by nearest neighbour"
        )
    return pair[(second_distances < first_distances).astype(int)]
