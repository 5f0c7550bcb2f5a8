"""Finding a source for each target patch, with Barnes and others' PatchMatch."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, UInt32

from imagine_jax.patches.comparison import (
    compute_colour_differences,
    compute_distances,
    gather_patches,
)
from imagine_jax.patches.features import FULL_WEIGHT, WEIGHT_BYTE, get_byte
from imagine_jax.patches.field import (
    Estimate,
    Field,
    Targets,
    decode_match,
    encode_match,
    fold_targets,
    write_cells,
)
from imagine_jax.patches.pyramid import PATCH_PX, SAMPLED_SOURCE_COUNT, Level, Pyramid
from imagine_jax.patches.settings import Settings
from imagine_jax.runtime.xla import gather_clipped, prevent_fusion, sum_unrolled

# Each pass tries 16 candidates: the current match, 8 neighbours' matches and 7 random ones.
_DIRECTIONS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
_JITTER_RADII_PX = np.array([1, 1, 2, 4, 8, 16, 32])
_CANDIDATE_COUNT = 1 + 2 * len(_DIRECTIONS) + len(_JITTER_RADII_PX)
# The distance of a match that has not been compared, which then has no weight in a vote.
_UNKNOWN_DISTANCE = 1e6
# These are added to each distance and contrast, so that ratios of noise do not decide a match.
_DISTANCE_FLOOR, _CONTRAST_FLOOR = 40.0, 6.0
# The factor on the cost of a mirrored source, whose shadows and text point the wrong way.
_MIRROR_PENALTY = 1.3
_MAX_BIAS = 40.0


def hash_integers(values: Array) -> UInt32[Array, "..."]:
    """Return a pseudorandom integer for each of `values`, with the finaliser of MurmurHash3.

    It compiles and runs far faster than `jax.random`, and depends on no array shape.
    """
    values = values.astype(np.uint32)
    values = (values ^ values >> 16) * np.uint32(0x85EBCA6B)
    values = (values ^ values >> 13) * np.uint32(0xC2B2AE35)
    return values ^ values >> 16


def _sample_matches(sampled_sources: Array, bits: UInt32[Array, "*n"]) -> Int32[Array, "*n"]:
    """Return a random match for each entry of `bits`."""
    indices, is_mirrored = decode_match((bits % (2 * SAMPLED_SOURCE_COUNT)).astype(np.int32))
    return encode_match(gather_clipped(sampled_sources, indices), is_mirrored)


def _upsample_matches(
    field: Field, targets: Targets, level: Level, coarse: Level
) -> tuple[Int32[Array, " n"], Int32[Array, " n"]]:
    """Return the cell of `coarse` that is centred on each of `targets`, and its scaled match."""
    # A coarse patch covers twice the size, and starts at `2 * coordinate - PATCH_PX` in `level`.
    coordinates = jnp.stack([targets.rows, targets.columns])
    cell_coordinates = (coordinates + PATCH_PX // 2 + 2) // 4
    row_offsets, column_offsets = coordinates - (4 * cell_coordinates - PATCH_PX)
    cells = coarse.start // 4 + cell_coordinates[0] * (coarse.width // 2) + cell_coordinates[1]
    sources, is_mirrored = decode_match(gather_clipped(field.matches, cells))
    rows, columns = jnp.divmod(sources - coarse.start, coarse.width)
    is_memory = rows >= coarse.memory_row
    rows = 2 * rows - PATCH_PX + is_memory * (level.memory_row - 2 * coarse.memory_row)
    column_offsets = jnp.where(is_mirrored, PATCH_PX - column_offsets, column_offsets)
    sources = level.start + (rows + row_offsets) * level.width + 2 * columns - PATCH_PX
    return cells, encode_match(sources + column_offsets, is_mirrored)


def _get_contrasts(pyramid: Pyramid, level: Level, matches: Int32[Array, "*n"]) -> Array:
    """Return the contrast of each of `matches`, which is 0 unless it is a source in `level`."""
    sources, _ = decode_match(matches)
    is_in_level = (sources >= level.start) & (sources < level.stop)
    return gather_clipped(pyramid.contrasts, sources) * is_in_level


def initialise_field(
    field: Field,
    pyramid: Pyramid,
    level: Level,
    coarse: Level,
    sampled_sources: Array,
    settings: Settings,
    seed: UInt32[Array, ""],
) -> Field:
    """Return `field` with the matches of the level `coarse` upsampled to the next finer `level`.

    A target gets one of `sampled_sources` if that yields no source, as it does if `coarse` has not
    been searched.
    """

    def initialise_chunk(field: Field, targets: Targets) -> Field:
        coarse_cells, matches = _upsample_matches(field, targets, level, coarse)
        is_valid = (_get_contrasts(pyramid, level, matches) > 0) & (
            gather_clipped(field.matches, coarse_cells) > 0
        )
        random_matches = _sample_matches(sampled_sources, hash_integers(seed + targets.cells))
        weights = get_byte(
            gather_patches(pyramid.colours, targets.corners, level.width), WEIGHT_BYTE
        )
        visible_fraction = weights.sum(axis=(0, 2)) / (FULL_WEIGHT * PATCH_PX**2)
        values = Field(
            jnp.where(is_valid, matches, random_matches),
            jnp.where(is_valid, gather_clipped(field.distances, coarse_cells), _UNKNOWN_DISTANCE),
            is_valid[:, None] * gather_clipped(field.biases, coarse_cells),
            settings.visibility_gain * visible_fraction,
        )
        pairs = zip(field, values, strict=True)
        return Field(*(write_cells(array, targets.cells, x) for array, x in pairs))

    return fold_targets(initialise_chunk, field, pyramid, level)


def _propose_matches(
    matches: Int32[Array, " cells"],
    targets: Targets,
    level: Level,
    sampled_sources: Array,
    global_count: Array,
    seed: UInt32[Array, ""],
) -> Int32[Array, "n 16"]:
    """Return the candidates of `targets`: their match, then those of adjacent cells, then others.

    The last `global_count` are from `sampled_sources`.
    """
    current = gather_clipped(matches, targets.cells)[:, None]
    far_step = 2 << (seed & 1).astype(np.int32)
    rows, columns = jnp.vstack([_DIRECTIONS, far_step * _DIRECTIONS]).T
    neighbours = gather_clipped(
        matches, targets.cells[:, None] + rows * (level.width // 2) + columns
    )
    sources, is_mirrored = decode_match(neighbours)
    sources -= 2 * (rows * level.width + jnp.where(is_mirrored, -columns, columns))

    indices = np.arange(len(_JITTER_RADII_PX))
    bits = hash_integers(hash_integers(seed + targets.cells)[:, None] + indices.astype(np.uint32))
    rows, columns = (
        (half.astype(np.int32) * (2 * _JITTER_RADII_PX + 1) >> 16) - _JITTER_RADII_PX
        for half in (bits >> 16, bits & 0xFFFF)
    )
    jittered = current + encode_match(rows * level.width + columns, 0)
    is_global = indices >= len(indices) - global_count
    random_matches = jnp.where(is_global, _sample_matches(sampled_sources, bits), jittered)
    return jnp.hstack([current, encode_match(sources, is_mirrored), random_matches])


def _compute_penalties(
    candidates: Int32[Array, "n 16"],
    targets: Targets,
    pyramid: Pyramid,
    level: Level,
    settings: Settings,
) -> Float[Array, "n 16"]:
    """Return the factor on the distance of each of `candidates`, infinite if it is no source."""
    sources, is_mirrored = decode_match(candidates)
    # Unlike integer division, this is vectorised. Its rounding moves a source by a few pixels.
    rows = jnp.floor((sources - level.start) / level.width)
    columns = sources - level.start - rows * level.width
    separation = jnp.hypot(rows - targets.rows[:, None], columns - targets.columns[:, None])
    penalties = jnp.where(
        rows >= level.memory_row, settings.memory_penalty, 1 + settings.locality * separation
    )
    adjacent = candidates[:, 1 : 1 + len(_DIRECTIONS)]
    agreement = sum_unrolled((candidates == x[:, None]) * 1.0 for x in adjacent.T)
    penalties *= 1 - settings.coherence * agreement / len(_DIRECTIONS)
    penalties *= jnp.where(is_mirrored, _MIRROR_PENALTY, 1)
    contrasts = _get_contrasts(pyramid, level, candidates)
    penalties *= jnp.exp(-settings.contrast_power * jnp.log(contrasts + _CONTRAST_FLOOR))
    return jnp.where(contrasts > 0, penalties, jnp.inf)


def improve_matches(
    field: Field,
    estimate: Estimate,
    pyramid: Pyramid,
    level: Level,
    sampled_sources: Array,
    settings: Settings,
    seed: UInt32[Array, ""],
) -> Field:
    """Return `field` after one pass of propagation and random search in `level`."""

    def improve_chunk(state: tuple[Array, Array], targets: Targets) -> tuple[Array, Array]:
        candidates = prevent_fusion(
            _propose_matches(state[0], targets, level, sampled_sources, settings.global_count, seed)
        )
        distances = compute_distances(*estimate, targets.corners, candidates, level.width)
        distances = prevent_fusion(distances + _DISTANCE_FLOOR)
        costs = distances * _compute_penalties(candidates, targets, pyramid, level, settings)
        best = _find_minimum(costs)[:, None]
        matches, distances = (
            write_cells(array, targets.cells, jnp.take_along_axis(x, best, axis=1)[:, 0])
            for array, x in zip(state, (candidates, distances), strict=True)
        )
        return matches, distances

    matches, distances = fold_targets(improve_chunk, field[:2], pyramid, level)
    return field._replace(matches=matches, distances=distances)


def _find_minimum(costs: Float[Array, "n 16"]) -> Int32[Array, " n"]:
    """Return the argmin of each row of the positive `costs`, which XLA would not vectorise."""
    # Positive floats are ordered like their bits. The index replaces the lowest four.
    keys = lax.bitcast_convert_type(costs, np.int32) & -_CANDIDATE_COUNT
    return prevent_fusion(keys | np.arange(_CANDIDATE_COUNT)).min(axis=1) % _CANDIDATE_COUNT


def fit_biases(
    field: Field, estimate: Estimate, pyramid: Pyramid, level: Level, settings: Settings
) -> Field:
    """Return `field` with biases that move each source's mean colour towards its target's."""

    def fit_chunk(biases: Array, targets: Targets) -> Array:
        matches = gather_clipped(field.matches, targets.cells)
        differences = compute_colour_differences(
            estimate.colours, targets.corners, matches, level.width
        )
        values = jnp.clip(settings.bias_gain * differences, -_MAX_BIAS, _MAX_BIAS)
        return write_cells(biases, targets.cells, values)

    return field._replace(biases=fold_targets(fit_chunk, field.biases, pyramid, level))
