"""The learnable lattice filter of Jampani, Kiefel and Gehler, with arbitrary taps as the blur."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from imagine_jax.bilateral import filters, neighbourhoods
from imagine_jax.bilateral.lattice import Lattice
from imagine_jax.bilateral.normalisation import Normalisation
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import (
    Chunk,
    fold_chunks,
    gather_clipped,
    prevent_fusion,
    with_linear_vjp,
)

GroupedTaps = Float[Array, "taps groups in out"]
# Each vertex's neighbour for each tap, and the number of rows in use.
_Adjacency = tuple[Int[Array, "taps rows"], Array]
# The feature count and the neighbourhood, which together determine the taps' offsets.
_Stencil = tuple[int, int]
# An efficient matrix product needs more rows per chunk than fit in the cache.
_CHUNK_SIZE_FACTOR = 8


def _gather_neighbours(
    adjacency: _Adjacency, taps: GroupedTaps, sums: Array, chunk: Chunk
) -> Float[Array, "rows taps groups in"]:
    neighbours = chunk.read(adjacency[0], 1).T
    return prevent_fusion(gather_clipped(sums, neighbours)).reshape(-1, *taps.shape[:3])


def _fold_vertex_chunks(
    step: Callable[[Array, Chunk], Array], initial: Array, adjacency: _Adjacency, sums: Array
) -> Array:
    neighbours, active_row_count = adjacency
    elements_per_row = -(-len(neighbours) * sums.shape[1] // _CHUNK_SIZE_FACTOR)
    return fold_chunks(step, initial, len(sums), elements_per_row, active_row_count)


def _is_depthwise(taps: GroupedTaps) -> bool:
    return taps.shape[1] > 1 and taps.shape[2:] == (1, 1)


def _correlate_chunks(_: _Stencil, adjacency: _Adjacency, taps: GroupedTaps, sums: Array) -> Array:
    def write_chunk(result: Array, chunk: Chunk) -> Array:
        patches = _gather_neighbours(adjacency, taps, sums, chunk)
        if _is_depthwise(taps):
            return chunk.write(result, (patches[..., 0] * taps[..., 0, 0]).sum(axis=1))
        outputs = jnp.einsum("rtgi,tgio->rgo", patches, taps, precision="highest")
        return chunk.write(result, outputs.reshape(len(outputs), -1))

    zeros = jnp.zeros((len(sums), taps.shape[1] * taps.shape[3]), sums.dtype)
    return _fold_vertex_chunks(write_chunk, zeros, adjacency, sums)


def _compute_taps_gradient(
    _: _Stencil, adjacency: _Adjacency, taps: GroupedTaps, sums: Array, cotangent: Array
) -> GroupedTaps:
    def add_chunk(gradient: Array, chunk: Chunk) -> Array:
        rows = jnp.where(chunk.is_unvisited[:, None], chunk.read(cotangent), 0)
        rows = rows.reshape(-1, *taps.shape[1::2])
        patches = _gather_neighbours(adjacency, taps, sums, chunk)
        if _is_depthwise(taps):
            return gradient + (patches[..., 0] * rows[:, None, :, 0]).sum(axis=0)[..., None, None]
        return gradient + jnp.einsum("rtgi,rgo->tgio", patches, rows, precision="highest")

    return _fold_vertex_chunks(add_chunk, jnp.zeros(taps.shape, sums.dtype), adjacency, sums)


def _correlate_transposed(
    stencil: _Stencil, adjacency: _Adjacency, taps: GroupedTaps, cotangent: Array
) -> Array:
    mirrored_taps = taps[neighbourhoods.find_opposite_taps(neighbourhoods.offsets(*stencil))]
    return _correlate(stencil, adjacency, mirrored_taps.swapaxes(2, 3), cotangent)


_correlate = with_linear_vjp(_correlate_chunks, _compute_taps_gradient, _correlate_transposed)


def infer_neighbourhood(tap_count: int, d: int) -> int:
    """Return the neighbourhood of a filter with `tap_count` taps over `d` features."""
    tap_counts = [len(neighbourhoods.offsets(d, size)) for size in neighbourhoods.NEIGHBOURHOODS]
    if tap_count not in tap_counts:
        raise InputError(
            f"`taps` has {tap_count} taps on its first axis; in {d} dimensions, pass one of"
            f" {tap_counts}"
        )
    return tap_counts.index(tap_count)


def _select_adjacency(lattice: Lattice, neighbourhood: int) -> _Adjacency:
    d, neighbours = lattice.dimensions, lattice.tap_neighbours
    if neighbours is None:
        neighbours = jnp.arange(lattice.capacity + 1)[None]
    lattice_neighbourhood = infer_neighbourhood(len(neighbours), d)
    if lattice_neighbourhood < neighbourhood:
        raise InputError(
            f"`lattice` has a neighbourhood of {lattice_neighbourhood}, which is too small for"
            f" `taps`; build it with neighbourhood={neighbourhood}"
        )
    if lattice_neighbourhood > neighbourhood:
        tap_indices = neighbourhoods.find_tap_indices(
            neighbourhoods.offsets(d, neighbourhood),
            neighbourhoods.offsets(d, lattice_neighbourhood),
        )
        neighbours = neighbours[tap_indices]
    return neighbours, lattice.active_row_count


def _group_taps(taps: Array, channels: int) -> GroupedTaps:
    if taps.ndim == 1:
        return jnp.broadcast_to(taps[:, None, None, None], (len(taps), channels, 1, 1))
    if (
        taps.ndim != 3
        or not taps.size
        or channels % taps.shape[1]
        or taps.shape[2] % (group_count := channels // taps.shape[1])
    ):
        raise InputError(
            f"`taps` has shape {taps.shape}, for {channels} channels; pass (taps,) or (taps, inputs"
            " per group, outputs), where the number of groups divides both inputs and outputs"
        )
    return taps.reshape(*taps.shape[:2], group_count, -1).swapaxes(1, 2)


@jax.jit
def convolve(
    lattice: Lattice, sums: Float[Array, "capacity+1 c"], taps: Float[Array, "taps ..."]
) -> Float[Array, "capacity+1 out"]:
    """Correlate `sums`, the values at the vertices of `lattice`, with `taps`.

    This stage replaces `blur` in `learned_filter`, which describes the shape of `taps`.
    """
    sums, d = filters.validate_vertex_values(lattice, sums), lattice.dimensions
    taps = _group_taps(taps.astype(sums.dtype), sums.shape[1])
    neighbourhood = infer_neighbourhood(len(taps), d)
    adjacency = _select_adjacency(lattice, neighbourhood)
    return _correlate((d, neighbourhood), adjacency, taps, sums).at[0].set(0)


@partial(jax.jit, static_argnames="normalise")
def learned_filter(
    lattice: Lattice,
    values: Float[Array, "n c"],
    taps: Float[Array, "taps ..."],
    normalise: Normalisation = "after",
) -> Float[Array, "m out"]:
    """Splat `values`, correlate each vertex's neighbourhood with `taps`, and slice the result.

    Args:
        lattice: A lattice whose neighbourhood is at least that of `taps`.
        values: The values at the input points of `lattice`.
        taps: Shape (taps,) to filter all channels equally, or (taps, inputs per group, outputs) for
            a grouped convolution. Initialise them from `gaussian_taps`.
        normalise: As in `gaussian_filter`, using the response of `gaussian_taps`, never of `taps`.
    """
    gaussian_blur = partial(convolve, lattice, taps=get_matching_gaussian_taps(lattice, taps))
    lattice = filters.normalise_lattice(lattice, normalise, gaussian_blur)
    return filters.slice_out(lattice, convolve(lattice, filters.splat(lattice, values), taps))


def get_matching_gaussian_taps(lattice: Lattice, taps: Array) -> Float[np.ndarray, " taps"]:
    """Return the Gaussian taps for `lattice` that have the same neighbourhood as `taps`."""
    d = lattice.dimensions
    return neighbourhoods.gaussian_taps(d, infer_neighbourhood(len(taps) if taps.ndim else 0, d))
