"""The layout of an image or a volume as a flat list of points.

The grid's shape is a run-time value, so one compiled program serves all images of similar area. For
a separable blur, each line (a run along the last axis) is padded so that the blur cannot cross into
the next line, and then to a multiple of `BLOCK_SIZE`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from imagine_jax.runtime.xla import gather_clipped, prevent_fusion

BLOCK_SIZE = 16


def compute_padded_shape(shape: tuple[int, ...], radius: int) -> tuple[int, ...]:
    """Return `shape` with its last axis padded for a blur of `radius`, or unchanged if it is 0."""
    if not radius:
        return shape
    width = shape[-1] + radius
    return (*shape[:-1], width + -width % BLOCK_SIZE)


class GridLayout(NamedTuple):
    """The mapping between a grid and the rows of its flattened, padded arrays.

    Attributes:
        padded_shape: The grid's shape, including the padding of each line.
        width: The size of the last axis without padding.
        valid: False for every row of padding.
    """

    padded_shape: Int[Array | np.ndarray, " axes"]
    width: Int[Array | np.ndarray, ""]
    valid: Bool[Array, " n"]

    @property
    def valid_weights(self) -> Float[Array, "n 1"]:
        """A column with 1 for valid points and 0 for padding."""
        return self.valid[:, None].astype(jnp.float32)

    def compute_coordinates(self) -> Int[Array, "axes n"]:
        """Return each point's index along each axis."""
        quotient, coordinates = jnp.arange(len(self.valid), dtype=jnp.int32), []
        for size in self.padded_shape[:0:-1]:
            coordinates.append(lax.rem(quotient, size))
            quotient = lax.div(quotient, size)
        return jnp.stack([quotient, *reversed(coordinates)])

    def remove_line_padding(self, array: Array, row_count: int) -> Array:
        """Return `row_count` rows of `array` without line padding, with 0 for invalid points."""
        index = jnp.arange(row_count, dtype=jnp.int32)
        line = lax.div(index, self.width)
        index = prevent_fusion(index + line * (self.padded_shape[-1] - self.width))
        valid = gather_clipped(self.valid, index)[:, None]
        return jnp.where(valid, gather_clipped(array, index), 0)
