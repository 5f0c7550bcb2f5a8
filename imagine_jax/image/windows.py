"""Tracking windows: crops of video frames, resized to one square size, and the flow between them.

A model thus compiles once for clips of any size, and sees every object at a similar scale.
"""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Shaped, UInt8

# The ratio of a window's size to its object's. The margin must cover one frame's motion.
_MARGIN_FACTOR = 1.6
# A window's minimum size, as a fraction of the frame's shorter edge and of its own longer edge.
_MIN_FRAME_FRACTION, _MIN_ASPECT_RATIO = 1 / 6, 0.6
# The minimum ratio of a window's size to the previous one's, and the ratio if the object is lost.
_MIN_SHRINK_FACTOR, _SEARCH_GROWTH_FACTOR = 0.93, 1.1
# The fraction of an object's pixels that is ignored as outliers at each end of each axis.
_OUTLIER_FRACTION = 0.002


def resize_array(array: Shaped[np.ndarray, "h w c"], height: int, width: int) -> np.ndarray:
    """Resize `array` to `height` by `width`: by area if no axis grows, and else bilinearly."""
    is_downsampling = height <= len(array) and width <= array.shape[1]
    method = cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR
    # OpenCV averages at most four channels at a time.
    chunks = (array[..., start : start + 4] for start in range(0, array.shape[-1], 4))
    return np.dstack([cv2.resize(chunk, (width, height), interpolation=method) for chunk in chunks])


class Window(NamedTuple):
    """A rectangle inside a frame, in integer pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select the window from a frame."""
        return np.s_[self.top : self.top + self.height, self.left : self.left + self.width]

    def crop_frame(self, frame: Shaped[np.ndarray, "h w c"], size: int) -> np.ndarray:
        """Crop `frame` to the window, and resize it to `size` by `size`."""
        return resize_array(frame[self.slices], size, size)

    def crop_mask(self, mask: Shaped[np.ndarray, "h w"], size: int) -> Float[np.ndarray, "_ _ 1"]:
        """Crop `mask` to the window, and return its coverage of `size` by `size` pixels."""
        return resize_array(mask[self.slices][..., None].astype(np.float32), size, size)

    def fit_to_mask(
        self,
        coverage: Float[np.ndarray, "rows columns"],
        bounds: "Window",
        limit_shrinking: bool = True,
    ) -> "Window":
        """Return the window for the next frame, centred on the object, or enlarged if it is lost.

        Args:
            coverage: The object's soft mask over this window, at any resolution.
            bounds: The window of the whole frame.
            limit_shrinking: Whether to limit how much smaller than this window the result is.
        """
        mask, size = coverage > 0.5, np.array(self[2:], float)
        centre, new_size = self[:2] + size / 2, size * _SEARCH_GROWTH_FACTOR
        if mask.any():
            for axis in (0, 1):
                cdf = np.cumsum(mask.sum(axis=1 - axis)) / mask.sum()
                first, last = np.searchsorted(cdf, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])
                scale = size[axis] / len(cdf)
                centre[axis] = self[axis] + (first + last + 1) / 2 * scale
                new_size[axis] = (last + 1 - first) * scale * _MARGIN_FACTOR
            min_size = np.maximum(
                max(_MIN_FRAME_FRACTION * min(bounds[2:]), _MIN_ASPECT_RATIO * new_size.max()),
                limit_shrinking * _MIN_SHRINK_FACTOR * size,
            )
            new_size = np.maximum(new_size, min_size)
        new_size = np.minimum(np.ceil(new_size), bounds[2:])
        corner = np.clip(np.round(centre - new_size / 2), 0, bounds[2:] - new_size)
        return Window(*map(int, (*corner, *new_size)))

    def compute_static_flow(
        self, previous: "Window", size: int
    ) -> Float[np.ndarray, "size size 2"]:
        """Return the flow from this window's crop to that of `previous`, for a static scene.

        Both crops have `size` by `size` pixels.
        """
        centres = np.arange(size, dtype=np.float32) + 0.5
        y, x = (
            (centres * self[2 + axis] + (self[axis] - previous[axis]) * size) / previous[2 + axis]
            - centres
            for axis in (0, 1)
        )
        return np.stack(np.meshgrid(x, y), axis=-1)


def compute_optical_flow(
    current: UInt8[np.ndarray, "h w"], previous: UInt8[np.ndarray, "h w"], finest_scale: int = 1
) -> Float[np.ndarray, "h w 2"]:
    """Return the displacement from each pixel of `current` to its position in `previous`.

    It uses Kroeger et al.'s dense inverse search, down to the pyramid level `finest_scale`.
    """
    estimator = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM)
    estimator.setFinestScale(finest_scale)
    return estimator.calc(current, previous, None)  # type: ignore[call-overload]
