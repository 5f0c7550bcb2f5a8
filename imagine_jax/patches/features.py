"""The features that patches are compared by: one byte for each channel, four to an integer.

With this packing, a row of a patch is one vector load, and XLA compares patches ten times as fast
as with float channels. Integer arithmetic also makes NumPy and XLA agree exactly.
"""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32, UInt8, UInt16

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import Mask, reduce_windows
from imagine_jax.runtime.xla import sum_unrolled

Plane = UInt8[np.ndarray, "h w"]

# The weight of a pixel that is wholly visible, or wholly in the hole.
FULL_WEIGHT = 16
# The indices of the bytes of `colours` and of `textures`.
COLOUR_CHANNELS, TEXTURE_CHANNELS = range(3), range(2)
WEIGHT_BYTE, HOLE_BYTE = 3, 2
# From RGB to luma and two opponent colours, in units of 1/64.
_OPPONENT_MATRIX = np.array([[21, 22, 21], [26, 0, -26], [15, -30, 15]])
_OPPONENT_OFFSETS = 0, 128, 128
MAX_UINT16 = 65535
OPPONENT_TO_RGB16 = np.linalg.inv(_OPPONENT_MATRIX / 64 / 256).astype(np.float32)
# A texture channel is the mean absolute gradient in a window of this size, times a gain.
_TEXTURE_WINDOW_PX = 8
_TEXTURE_GAIN = 3


class Planes(NamedTuple):
    """The features of an image at one resolution.

    Attributes:
        colours: Luma and two opponent colours.
        textures: The local mean of the horizontal and of the vertical gradient of luma, times the
            visible fraction. Without them, smooth patches would win most comparisons.
        visible: The fraction of each pixel that is known, from 0 to 255.
        hole: The fraction of each pixel that is to be filled. The rest of it is ignored.
    """

    colours: tuple[Plane, ...]
    textures: tuple[Plane, ...]
    visible: Plane
    hole: Plane


def compute_planes(pixels: UInt16[np.ndarray, "h w 3"], visible: Mask, hole: Mask) -> Planes:
    """Return the features of the RGB `pixels`. Texture is measured where they are `visible`."""
    xp = get_array_namespace(pixels)
    rgb = [(pixels[..., channel] >> 8).astype(np.int16) for channel in range(3)]
    colours: tuple[Any, ...] = tuple(
        ((sum_unrolled(map(operator.mul, rgb, row.tolist())) >> 6) + offset).astype(np.uint8)
        for row, offset in zip(_OPPONENT_MATRIX, _OPPONENT_OFFSETS, strict=True)
    )
    is_measured = xp.pad(visible[:-1, :-1] & visible[1:, :-1] & visible[:-1, 1:], (0, 1))
    counts = xp.maximum(sum_windows(is_measured, _TEXTURE_WINDOW_PX), 1)
    sums = (sum_windows(x * is_measured, _TEXTURE_WINDOW_PX) for x in compute_gradients(colours[0]))
    textures = (xp.minimum(_TEXTURE_GAIN * x // counts, 255).astype(np.uint8) for x in sums)
    fractions = (mask * np.uint8(255) for mask in (visible, hole))
    return Planes(colours, tuple(texture * visible for texture in textures), *fractions)


def compute_gradients(plane: Plane) -> tuple[Plane, Plane]:
    """Return the absolute differences of `plane` to the right and downward, and 0 at its edges."""
    xp = get_array_namespace(plane)
    centre, neighbours = plane[:-1, :-1], (plane[:-1, 1:], plane[1:, :-1])
    right, down = (xp.maximum(centre, x) - xp.minimum(centre, x) for x in neighbours)
    return xp.pad(right, (0, 1)), xp.pad(down, (0, 1))


def sum_windows(plane: Plane | Mask, size: int) -> UInt16[np.ndarray, "h w"]:
    """Return the sum of `plane` in the square of `size`, a power of two, around each pixel."""
    return reduce_windows(operator.add, plane.astype(np.uint16), size // 2, size // 2 - 1)


def downsample_plane(plane: Plane) -> Plane:
    """Return the mean of each 2x2 block of `plane`. An odd last row or column is repeated."""
    padding = [(0, extent % 2) for extent in plane.shape]
    plane = get_array_namespace(plane).pad(plane, padding, "edge")
    sums = plane[::2].astype(np.uint16) + plane[1::2]
    return ((sums[:, ::2] + sums[:, 1::2] + 2) >> 2).astype(np.uint8)


def pack_planes(planes: Planes) -> tuple[Int32[np.ndarray, "h w"], Int32[np.ndarray, "h w"]]:
    """Return the packed colours and the packed textures of `planes`."""
    xp, visible = get_array_namespace(planes.visible), planes.visible.astype(np.uint16)
    textures = (
        xp.minimum(x * np.uint16(255) // xp.maximum(visible, 1), 255) for x in planes.textures
    )
    visible_weight, hole_weight = (
        (x.astype(np.uint16) * FULL_WEIGHT + 254) // 255 for x in (visible, planes.hole)
    )
    return (
        pack_bytes([*planes.colours, visible_weight]),
        pack_bytes([*textures, hole_weight, visible_weight]),
    )


def pack_bytes(channels: Iterable[Any]) -> Int32[Any, "..."]:
    """Return up to four `channels` of integers from 0 to 255 as one array, lowest byte first."""
    return sum_unrolled(x.astype(np.int32) << 8 * index for index, x in enumerate(channels))


def get_byte(packed: Int32[Any, "..."], index: int) -> Int32[Any, "..."]:
    """Return channel `index` of the result of `pack_bytes`."""
    return (packed >> 8 * index) & 255
