"""The per-pixel standard deviation of a sequence of images, in memory independent of its length."""

import numpy as np
from jaxtyping import Float

from imagine_jax.inference.streaming import split_rows


class DeviationAccumulator:
    """Welford's running variance of images.

    Args:
        reference: An image of the same shape as the others. Rows in which all of them equal it are
            never written, so their statistics occupy no resident memory.
        pools_channels: Whether to average the variance over the channels.
    """

    def __init__(self, reference: Float[np.ndarray, "h w c"], pools_channels: bool) -> None:
        self._reference, self._pools_channels = reference, pools_channels
        self._count = 0
        self._mean_offset = np.zeros(reference.shape, np.float32)
        channel_count = 1 if pools_channels else reference.shape[-1]
        self._squared_error = np.zeros((*reference.shape[:2], channel_count), np.float32)

    def add_image(self, image: Float[np.ndarray, "h w c"]) -> None:
        """Update the statistics with `image`."""
        self._count += 1
        for rows in split_rows(*image.shape[:2]):
            difference = image[rows] - self._reference[rows] - self._mean_offset[rows]
            if difference.any():
                self._mean_offset[rows] += difference / self._count
                squares = np.square(difference, out=difference)
                if self._pools_channels:
                    squares = np.einsum("hwc->hw", squares)[..., None] / image.shape[-1]
                self._squared_error[rows] += (1 - 1 / self._count) * squares

    def compute_deviation(self) -> Float[np.ndarray, "h w _"]:
        """Return the square root of the population variance of the images so far."""
        return np.sqrt(self._squared_error / self._count)
