"""Operations on a map of integer labels, in which a negative value means unknown."""

import numpy as np
from jaxtyping import Int

from imagine_jax.errors import InputError

LabelMap = Int[np.ndarray, "h w"]


def fill_unknown_labels(labels: LabelMap) -> LabelMap:
    """Return `labels` with each unknown pixel set to the label of the nearest known one."""
    if labels.min() >= 0:
        return labels
    if labels.max() < 0:
        raise InputError("every pixel of the first frame is unknown; label some")
    from scipy import ndimage  # It is slow to import, and rarely needed.

    nearest = ndimage.distance_transform_edt(
        labels < 0, return_distances=False, return_indices=True
    )
    return labels[tuple(nearest)]


def find_background_label(labels: LabelMap) -> int:
    """Return the most frequent value on the border of `labels`, which has no unknown pixels."""
    border = np.r_[labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()]
    ids, counts = np.unique(border, return_counts=True)
    return int(ids[counts.argmax()])
