"""Measurements that wrap around, as the result of a circular convolution does.

Beyond the edge of such an input lies its opposite edge, which a generator's margin cannot guess.
Simulated inputs are often of this kind, and real ones hardly ever.
"""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Bool, Inexact

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.runtime.xla import is_traced

Image = Inexact[np.ndarray, "h w c"]

# Limits on the squared difference between opposite edges, over that between an edge and the next
# line. A directional blur smooths the seam of only one axis, so the other gets a wider limit.
_MAX_LOWER_RATIO, _MAX_HIGHER_RATIO = 2, 25


def is_periodic(image: Image) -> Bool[np.ndarray, ""]:
    """Return whether the opposite edges of `image`, of at least 2x2, continue each other."""
    xp = get_array_namespace(image)

    def compute_ratio(x: Image) -> np.ndarray:
        seam, first, last = (xp.mean(abs(x[i] - x[i + 1]) ** 2) for i in (-1, 0, -2))
        return 2 * seam / (first + last + 1e-30)

    ratios = xp.stack([compute_ratio(image), compute_ratio(image.swapaxes(0, 1))])
    return (ratios.min() < _MAX_LOWER_RATIO) & (ratios.max() < _MAX_HIGHER_RATIO)


def predict_with_wrapping(
    predict: Callable[[Image], ChunkStream], image: Image, padding: int, scale: int
) -> ChunkStream:
    """Return `predict(image)`, for which a periodic `image` is extended by `padding` on each side.

    The result has `scale` times the size of `image`.
    """
    if not 0 < padding < min(image.shape[:2]):
        return predict(image)

    def predict_extended() -> ChunkStream:
        widths = (padding, padding), (padding, padding), (0, 0)
        stream = predict(get_array_namespace(image).pad(image, widths, "wrap"))
        return stream.crop(scale * image.shape[0], scale * image.shape[1], scale * padding)

    if is_traced(image):
        branches = (lambda: predict_extended().concatenate(), lambda: predict(image).concatenate())
        return ChunkStream.from_arrays(jax.lax.cond(is_periodic(image), *branches))
    return predict_extended() if is_periodic(image) else predict(image)
