"""Central crops that bound the cost of evaluation and the size of report images."""

import numpy as np

from imagine_jax.evaluation.gallery import THUMBNAIL_PX

# A larger crop would take longer to evaluate and hardly change a mean score.
_MAX_EVALUATION_SIZE = 1024


def crop_for_evaluation(image: np.ndarray) -> np.ndarray:
    """Return the central region of `image` on which metrics are computed."""
    return _crop_centre(image, _MAX_EVALUATION_SIZE)


def crop_for_gallery(image: np.ndarray) -> np.ndarray:
    """Return the central region of `image` that a report displays without downsampling."""
    return _crop_centre(image, THUMBNAIL_PX)


def _crop_centre(image: np.ndarray, max_size: int) -> np.ndarray:
    top, left = (max(extent - max_size, 0) // 2 for extent in image.shape[:2])
    return image[top : top + max_size, left : left + max_size]
