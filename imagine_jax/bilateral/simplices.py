"""The simplex of the permutohedral lattice that encloses each point, and its barycentric weights.

With D = d + 1, a vertex has D coordinates that sum to zero and have the same remainder k modulo D.
Its key is (coordinate - k) / D for the first d of them. A simplex has one vertex of each remainder.

Points are on the last axis, and sums over the short axes are unrolled. XLA then compiles each step
to one vectorised loop, whereas a reduction or a sort would take many times as long.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from imagine_jax.runtime.xla import gather_clipped, prevent_fusion, sum_unrolled

MAX_DIMENSIONS = 8
# From this magnitude, adjacent float32 values differ by 8 standard deviations, so only equal values
# interact. Such "large" features are therefore compared bit by bit.
LARGE_FEATURE = 2.0**26
_REMAINDER_BITS = 4
_REMAINDER_MASK = 2**_REMAINDER_BITS - 1

# The words that identify each point's simplex. Each of the first d holds one coordinate's cell and,
# in its low bits, the last remainder whose vertex is in that cell. Any further words hold the bit
# patterns of large features.
SimplexCodes = Int[Array, "words n"]


def compute_vertex_keys(
    codes: Sequence[Array] | SimplexCodes, remainder: Array | np.ndarray, d: int
) -> list[Array]:
    """Return the key of the vertex with `remainder` in each `d`-dimensional simplex of `codes`."""
    return [
        (word - remainder) >> _REMAINDER_BITS if i < d else word for i, word in enumerate(codes)
    ]


def translate_vertices(
    keys: Sequence[Array], remainder: Array, offsets: Int[np.ndarray, "t d+1"]
) -> tuple[list[Int[Array, "t n"]], Int[Array, "t n"]]:
    """Return the `keys` and `remainder` of some vertices after moving by each row of `offsets`."""
    d, steps = offsets.shape[1] - 1, offsets.T[..., None]
    carry, remainder = _divmod_small(remainder - steps.sum(axis=0, dtype=np.int32), d + 1)
    return [key + steps[j] + carry for j, key in enumerate(keys[:d])] + [*keys[d:]], remainder


def _divmod_small(value: Array, divisor: int) -> tuple[Array, Array]:
    """Compute `divmod` for quotients from -2 to 2 by comparisons; XLA would not fuse a division."""
    quotient = sum_unrolled((value >= divisor * k).astype(jnp.int32) for k in (-1, 0, 1, 2)) - 2
    return quotient, value - quotient * divisor


def compute_periods_per_sigma(d: int) -> Float[np.ndarray, " d"]:
    """Return the scale of each of `d` features that gives the filter a deviation of about 1."""
    j = np.arange(1, d + 1)
    return np.sqrt(2 / 3 / (j * (j + 1)))


def _scale_to_periods(features: Float[Array, "d n"]) -> Array:
    return features * compute_periods_per_sigma(len(features)).astype(np.float32)[:, None]


def _build_hyperplane_basis(d: int) -> Int[np.ndarray, "d d+1"]:
    """Return an orthogonal basis of the hyperplane in which d + 1 coordinates sum to zero."""
    j, index = np.arange(1, d + 1)[:, None], np.arange(d + 1)
    return (index < j) - j * (index == j)


def _combine_rows(matrix: Int[np.ndarray, "a b"], rows: Float[Array, "a n"]) -> Float[Array, "b n"]:
    """Compute `matrix.T @ rows` as an unrolled sum."""
    return sum_unrolled(
        coefficients[:, None].astype(rows.dtype) * row
        for coefficients, row in zip(matrix, rows, strict=True)
    )


def _compute_barycentric_weights(
    fractions: Array, last_remainders: Array, cell_sum: Array
) -> Float[Array, "d+1 n"]:
    """Return the differences between `fractions` of consecutive rank."""
    corner_count = len(last_remainders)
    # XLA splits the rows among cores, and is several times slower if the split is uneven.
    index = np.arange(corner_count + corner_count % 2, dtype=np.int32)[:, None]
    previous = (index - 1) % corner_count
    differences = sum_unrolled(
        jnp.where(last == index, fraction, jnp.where(last == previous, -fraction, 0))
        for last, fraction in zip(last_remainders, fractions, strict=True)
    )
    # The fractions are cyclic with period 1, so one difference wraps around and needs 1 added.
    wraps_around = _divmod_small(cell_sum + index, corner_count)[1] == 0
    return prevent_fusion(differences + wraps_around)[:corner_count]


def find_simplices(
    features: Float[Array, "d n"], allow_large: bool
) -> tuple[SimplexCodes, Float[Array, "d+1 n"]]:
    """Return the simplex of each point of `features`, and its weights in order of remainder.

    Unless `allow_large` is true, every magnitude must be below `LARGE_FEATURE`.
    """
    d, is_small = len(features), jnp.abs(features) < LARGE_FEATURE
    basis = _build_hyperplane_basis(d)
    scaled = prevent_fusion(_scale_to_periods(jnp.where(is_small, features, 0)))
    # Whole periods are handled as integers, so one feature's magnitude costs no other precision.
    periods = jnp.floor(scaled)
    position = prevent_fusion(_combine_rows(basis, scaled - periods))
    cells = jnp.floor(position).astype(jnp.int32)
    fractions, cell_sum = position - cells, sum_unrolled(cells)

    index = np.arange(d + 1, dtype=np.int32)[:, None]
    rank = sum_unrolled(
        jnp.where(i < index, other >= fractions, other > fractions).astype(jnp.int32)
        for i, other in enumerate(fractions)
    )
    carry, last_remainders = _divmod_small(d - rank - cell_sum, d + 1)
    absolute_cells = _combine_rows(basis, periods.astype(jnp.int32)) + cells + carry
    codes = prevent_fusion((absolute_cells << _REMAINDER_BITS) + last_remainders)
    weights = _compute_barycentric_weights(fractions, codes & _REMAINDER_MASK, cell_sum)
    large_bits = jnp.where(is_small, 0, lax.bitcast_convert_type(features, jnp.int32))
    return jnp.vstack([codes[:d], large_bits] if allow_large else [codes[:d]]), weights


def compute_features_gradient(
    codes: SimplexCodes, features: Array, weights_gradient: Float[Array, "n d+1"]
) -> Float[Array, "d n"]:
    """Backpropagate `weights_gradient` to `features`, whose simplices are `codes`.

    Within one simplex, the weights are linear in the features.
    """
    d, n = features.shape
    last = codes[:d] & _REMAINDER_MASK
    last = prevent_fusion(jnp.vstack([last, d * (d + 1) // 2 - sum_unrolled(last)]))
    at_last, at_next = (
        gather_clipped(weights_gradient.ravel(), jnp.arange(n) * (d + 1) + remainder)
        for remainder in (last, jnp.where(last < d, last + 1, 0))
    )
    gradient = _combine_rows(_build_hyperplane_basis(d).T, prevent_fusion(at_last - at_next))
    is_small = jnp.abs(features) < LARGE_FEATURE
    return prevent_fusion(jnp.where(is_small, _scale_to_periods(gradient), 0))
