"""Comparing target patches with source patches."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from imagine_jax.patches.features import COLOUR_CHANNELS, TEXTURE_CHANNELS, WEIGHT_BYTE, get_byte
from imagine_jax.patches.field import decode_match
from imagine_jax.patches.pyramid import PATCH_PX
from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled

Packed = Int32[Array, " pixels"]

# The texture channels are smooth, so two rows stand for a whole patch.
TEXTURE_ROWS = 1, 5
COLOUR_ROWS = tuple(range(PATCH_PX))


class PatchPairs(NamedTuple):
    """Some rows of target patches and of their candidate sources.

    Attributes:
        rows: For each row, the packed target pixels, mirrored if the source is, and the source's.
        total_weight: The sum of the target's weights in those rows.
    """

    rows: list[tuple[Int32[Array, "n k 8"], Int32[Array, "n k 8"]]]
    total_weight: Int32[Array, "n 1"]

    def average_differences(self, channels: range, power: int) -> Float[Array, "n k"]:
        """Return the weighted mean of (target - source) ** `power`, summed over `channels`."""
        # Adding the rows before the reduction lets XLA fuse the gathers into one vectorised loop.
        sums = sum_unrolled(
            get_byte(target, WEIGHT_BYTE)
            * sum_unrolled((get_byte(target, c) - get_byte(source, c)) ** power for c in channels)
            for target, source in self.rows
        ).sum(axis=-1)
        return sums / jnp.maximum(self.total_weight, 1)


def gather_rows(array: Packed, starts: Int32[Array, "*n"]) -> Int32[Array, "*n 8"]:
    """Return the `PATCH_PX` entries of `array` from each of `starts`."""
    dimensions = lax.GatherDimensionNumbers((starts.ndim,), (), (0,))
    return lax.gather(array, starts[..., None], dimensions, (PATCH_PX,), mode="clip")


def gather_patches(
    array: Packed, corners: Int32[Array, " n"], width: Array, rows: tuple[int, ...] = COLOUR_ROWS
) -> Int32[Array, "rows n 8"]:
    """Return `rows` of the patches at `corners`, in a level of `width`."""
    return gather_rows(array, corners + np.array(rows)[:, None] * width)


def gather_pairs(
    array: Packed,
    corners: Int32[Array, " n"],
    matches: Int32[Array, "n k"],
    width: Array,
    rows: tuple[int, ...],
) -> PatchPairs:
    """Return `rows` of the targets at `corners` and of their `matches`, in a level of `width`."""
    targets = gather_patches(array, corners, width, rows)[:, :, None]
    targets, mirrored_targets = prevent_fusion(jnp.stack([targets, targets[..., ::-1]]))
    sources, is_mirrored = decode_match(matches)
    pairs = [
        (
            jnp.where(is_mirrored[..., None], mirrored_targets[index], targets[index]),
            gather_rows(array, sources + row * width),
        )
        for index, row in enumerate(rows)
    ]
    return PatchPairs(pairs, get_byte(targets, WEIGHT_BYTE).sum(axis=(0, 3)))


def compute_distances(
    colours: Packed,
    textures: Packed,
    corners: Int32[Array, " n"],
    matches: Int32[Array, "n k"],
    width: Array,
) -> Float[Array, "n k"]:
    """Return the weighted mean squared difference of the targets at `corners` and `matches`."""
    colour_pairs = gather_pairs(colours, corners, matches, width, COLOUR_ROWS)
    texture_pairs = gather_pairs(textures, corners, matches, width, TEXTURE_ROWS)
    colour_distances = colour_pairs.average_differences(COLOUR_CHANNELS, power=2)
    return colour_distances + texture_pairs.average_differences(TEXTURE_CHANNELS, power=2)


def compute_colour_differences(
    colours: Packed, corners: Int32[Array, " n"], matches: Int32[Array, " n"], width: Array
) -> Float[Array, "n 3"]:
    """Return the weighted mean colour of the targets at `corners` minus that of their `matches`."""
    pairs = gather_pairs(colours, corners, matches[:, None], width, COLOUR_ROWS)
    return jnp.hstack([pairs.average_differences(range(c, c + 1), 1) for c in COLOUR_CHANNELS])
