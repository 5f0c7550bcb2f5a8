"""Setting each pixel of a hole to a weighted mean of the source patches that cover it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, UInt16

from imagine_jax.patches.features import (
    COLOUR_CHANNELS,
    FULL_WEIGHT,
    HOLE_BYTE,
    MAX_UINT16,
    OPPONENT_TO_RGB16,
    TEXTURE_CHANNELS,
    WEIGHT_BYTE,
    get_byte,
    pack_bytes,
)
from imagine_jax.patches.field import (
    Estimate,
    Field,
    Targets,
    decode_match,
    fold_targets,
    write_cells,
)
from imagine_jax.patches.pyramid import PATCH_PX, Level, Pyramid
from imagine_jax.patches.settings import Settings
from imagine_jax.runtime.xla import gather_clipped, prevent_fusion, sum_unrolled

# The position of a cell within each of the 16 patches that cover it, in cells.
_CELL_ROWS, _CELL_COLUMNS = np.indices((PATCH_PX // 2,) * 2).reshape(2, -1, 1)
# The position of each of its 4 pixels within those patches.
_ROWS = (2 * _CELL_ROWS + [0, 0, 1, 1])[..., None]
_COLUMNS = (2 * _CELL_COLUMNS + [0, 1, 0, 1])[..., None]
_SQUARED_RADII = (_ROWS - (PATCH_PX - 1) / 2) ** 2 + (_COLUMNS - (PATCH_PX - 1) / 2) ** 2
# The sharpness and the falloff of the last vote. In the hole it is close to the best match alone,
# which keeps the grain. Next to the hole it is soft, since it only measures a colour offset.
_FINAL_VOTE, _BOUNDARY_VOTE = (5.0, 0.2), (1.0, 0.02)
# The last vote has more contrast than the others, so it gets this multiple of the tolerance.
_FINAL_TOLERANCE_FACTOR = 2
# From this tolerance on, a pixel's weight is no longer raised.
_UNCERTAIN_TOLERANCE = 40


class _Votes(NamedTuple):
    """The 16 source pixels of each pixel of some cells, with their weights and biases."""

    sources: Int32[Array, "16 4 n"]
    weights: Float[Array, "16 4 n"]
    biases: Float[Array, "16 n 3"]

    def average(self, values: Array) -> Float[Array, "4 n"]:
        """Return the weighted mean of `values`, which broadcast to the shape of `sources`."""
        return sum_unrolled(self.weights * values) / sum_unrolled(self.weights)


def _gather_votes(
    field: Field, targets: Targets, level: Level, sharpness: Array, falloff: Array | float = 0.0
) -> _Votes:
    """Return the votes for the pixels of `targets`.

    A patch's weight is divided by its distance to the power `sharpness`, and its logarithm drops by
    `falloff` times a pixel's squared distance from the patch's centre.
    """
    cells = targets.cells - _CELL_ROWS * (level.width // 2) - _CELL_COLUMNS
    matches, distances, biases, confidences = (gather_clipped(array, cells) for array in field)
    confidences, log_distances = (
        prevent_fusion(x)[:, None] for x in (confidences, jnp.log(distances))
    )
    logits = confidences - sharpness * log_distances - falloff * _SQUARED_RADII.astype(np.float32)
    corners, is_mirrored = decode_match(matches[:, None])
    columns = jnp.where(is_mirrored, PATCH_PX - 1 - _COLUMNS, _COLUMNS)
    sources = prevent_fusion(corners + _ROWS * level.width + columns)
    return _Votes(sources, prevent_fusion(jnp.exp(logits - logits.max(axis=0))), biases)


def _pack_rounded(channels: list[Array]) -> Array:
    return pack_bytes(jnp.rint(x).clip(0, 255) for x in channels)


def weigh_hole(estimate: Estimate, pyramid: Pyramid, level: Level, weight: Array) -> Estimate:
    """Return `estimate` with `weight` on the initial colours in the hole of `level`."""

    def weigh_chunk(colours: Array, targets: Targets) -> Array:
        pixels = targets.list_pixels(level)
        hole_weights = weight * get_byte(gather_clipped(pyramid.textures, pixels), HOLE_BYTE)
        added = jnp.rint(hole_weights).astype(np.int32) << 8 * WEIGHT_BYTE
        return write_cells(colours, pixels, gather_clipped(pyramid.colours, pixels) + added)

    return estimate._replace(colours=fold_targets(weigh_chunk, estimate.colours, pyramid, level))


def vote_features(
    estimate: Estimate, field: Field, pyramid: Pyramid, level: Level, settings: Settings
) -> Estimate:
    """Return `estimate` with the features that `field` votes for in the hole of `level`."""

    def vote_chunk(estimate: Estimate, targets: Targets) -> Estimate:
        votes = _gather_votes(field, targets, level, settings.sharpness)
        pixels, arrays = targets.list_pixels(level), (pyramid.colours, pyramid.textures)
        colours, textures = (prevent_fusion(gather_clipped(x, votes.sources)) for x in arrays)
        initial_colours, initial_textures = (gather_clipped(x, pixels) for x in arrays)
        hole_weights = get_byte(initial_textures, HOLE_BYTE)
        # The visible part of a coarse pixel keeps its initial value.
        hole_fraction = hole_weights / FULL_WEIGHT
        tolerances = gather_clipped(pyramid.tolerances, pixels).astype(np.float32)
        # A pixel with a small tolerance is almost known.
        weight = jnp.maximum(settings.hole_weight, 1 - tolerances / _UNCERTAIN_TOLERANCE)
        weights = get_byte(initial_colours, WEIGHT_BYTE) + weight * hole_weights

        def vote_colour(channel: int) -> Array:
            voted = votes.average(get_byte(colours, channel) + votes.biases[:, None, :, channel])
            initial = get_byte(initial_colours, channel)
            change = jnp.clip(voted - initial, -tolerances, tolerances)
            return initial + hole_fraction * (1 - settings.guide_weight) * change

        def vote_texture(channel: int) -> Array:
            voted = jnp.minimum(votes.average(get_byte(textures, channel)), tolerances)
            return hole_fraction * voted + (1 - hole_fraction) * get_byte(initial_textures, channel)

        new_colours = _pack_rounded([*map(vote_colour, COLOUR_CHANNELS), weights])
        new_textures = _pack_rounded([*map(vote_texture, TEXTURE_CHANNELS), hole_weights, weights])
        return Estimate(
            write_cells(estimate.colours, pixels, new_colours),
            write_cells(estimate.textures, pixels, new_textures),
        )

    return fold_targets(vote_chunk, estimate, pyramid, level)


def vote_pixels(field: Field, pyramid: Pyramid) -> UInt16[Array, "n 3"]:
    """Return `pyramid.pixels` with the colours that `field` votes for in and next to the hole."""
    level = pyramid.get_level(0)

    def vote_chunk(result: Array, targets: Targets) -> Array:
        pixels = targets.list_pixels(level)
        is_hole = get_byte(gather_clipped(pyramid.textures, pixels), HOLE_BYTE) > 0
        pairs = zip(_FINAL_VOTE, _BOUNDARY_VOTE, strict=True)
        votes = _gather_votes(field, targets, level, *(jnp.where(is_hole, *x) for x in pairs))
        colours = prevent_fusion(gather_clipped(pyramid.pixels, votes.sources))
        biases = jnp.matmul(votes.biases, OPPONENT_TO_RGB16.T, precision="highest")[:, None]
        values = jnp.dstack([votes.average(colours[..., c] + biases[..., c]) for c in range(3)])
        initial = gather_clipped(pyramid.pixels, pixels)
        tolerances = gather_clipped(pyramid.tolerances, pixels)[..., None].astype(np.float32)
        max_change = _FINAL_TOLERANCE_FACTOR * 256 * tolerances
        values = jnp.clip(values, initial - max_change, initial + max_change)
        return write_cells(result, pixels, jnp.rint(values).clip(0, MAX_UINT16).astype(np.uint16))

    return fold_targets(vote_chunk, pyramid.pixels, pyramid, level)
