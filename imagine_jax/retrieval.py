"""Exact nearest-neighbour search over each query's visible pixels, with bounded memory use."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import convert_channels, dequantise_image, split_alpha
from imagine_jax.image.resampling import resample_image
from imagine_jax.lazy_arrays import LazyArray, MaybeLazyArray, select_rows
from imagine_jax.runtime import distributed
from imagine_jax.runtime.sharding import build_shardings

if TYPE_CHECKING:
    from imagine_jax.dinov2 import Backbone

Images = Shaped[np.ndarray, "n h w _"]


class Distance(NamedTuple):
    """The squared Euclidean distance between the features of two images.

    Attributes:
        name: An identifier that stored neighbour tables record. Change it when `features` changes.
        features: Maps a NumPy batch of unsigned integer images to a batch of images or vectors.
    """

    name: str
    features: Callable[[Images], Images]


def _compute_luminance(images: Images) -> Images:
    return images.mean(axis=-1, keepdims=True, dtype=np.float32)


colour_distance = Distance("colour", np.asarray)
"""The distance between the values of all channels."""

luminance_distance = Distance("luminance", _compute_luminance)
"""The distance between each pixel's mean over the channels."""


def compute_backbone_vector(
    backbone: "Backbone", image: Float[np.ndarray, "h w _"], size_px: int = 224
) -> Float[np.ndarray, " width"]:
    """Return the class token of `backbone` for `image`, scaled to unit length.

    `image` has 1 to 4 channels in 0..1. Its colours are multiplied by any alpha, and it is
    resampled to a square of `size_px`.
    """
    colours, alpha = split_alpha(np.atleast_3d(np.asarray(image, np.float32)))
    colours = resample_image(colours * alpha if alpha.size else colours, size_px, size_px)
    token = np.asarray(backbone(convert_channels(colours, 3)).class_token)
    return token / np.linalg.norm(token)


def create_backbone_distance(backbone: "Backbone", size_px: int = 224) -> Distance:
    """Return the distance between the results of `compute_backbone_vector`.

    It is 2 minus twice the cosine similarity, and compares what two images show, whatever their
    sizes and layouts.

    Args:
        backbone: A result of `imagine_jax.load_backbone`.
        size_px: The side of the square to which each image is resampled. Time grows with its area.
    """

    def compute_vectors(images: Images) -> Float[np.ndarray, "n width"]:
        vectors = np.empty((len(images), backbone.network.width), np.float32)
        for index, pixels in enumerate(images):
            vectors[index] = compute_backbone_vector(backbone, dequantise_image(pixels), size_px)
        return vectors

    return Distance(f"backbone-{size_px}-{backbone.sha256}", compute_vectors)


# The float32 search keeps this many candidates beyond k, which are then re-ranked in float64.
_EXTRA_CANDIDATES = 8
# Limits on a block of queries or memories. The row limits keep a block of distances below 32 MB,
# the largest allocation that glibc reuses.
_MAX_QUERY_ROWS = 896
_MAX_MEMORY_ROWS = 3072
_MAX_BLOCK_VALUES = 1 << 23
# The float32 search uses larger blocks, because the memory is read once per query block and a
# matrix product with few, long rows is slow.
_MAX_SEARCH_BLOCK_VALUES = 1 << 25
# An on-disk memory up to this size is loaded once, instead of once per query block.
_MAX_PRELOAD_BYTES = 1 << 27


class _Candidates(NamedTuple):
    """The running top-k memories, best first. The score is |query|^2 minus the squared distance."""

    scores: Float[Array, "q candidates"]
    indices: Int[Array, "q candidates"]


def nearest(
    queries: ArrayLike | LazyArray,
    memory: ArrayLike | LazyArray,
    k: int,
    visible: ArrayLike | LazyArray | None = None,
    *,
    query_sources: ArrayLike | None = None,
    memory_sources: ArrayLike | None = None,
) -> tuple[Int[np.ndarray, "n k"], Float[np.ndarray, "n k"]]:
    """Find the `k` rows of `memory` nearest to each query, nearest first.

    Values are converted to float32, and ties go to the lower index. `memory` is read in blocks and
    may be memory-mapped. Queries are sharded over the local devices. Inside
    `distributed.collective_scope`, each process reads only its shard of `memory`, and every process
    receives the complete result.

    Args:
        queries: Vectors or images of shape `(n, ...)`.
        memory: Vectors or images of shape `(m, ...)`, with the same trailing shape as `queries`.
        k: The number of neighbours.
        visible: A mask of the values that enter the distance, per query or shared. It is broadcast
            against `queries`, and may omit the channel axis of `(n, h, w, c)` images.
        query_sources: A group label for each query, which never matches a memory with that label.
        memory_sources: A group label for each memory.

    Returns:
        Indices into `memory`, and squared distances summed over the visible values.
    """
    queries, memory = (x if isinstance(x, LazyArray) else np.asarray(x) for x in (queries, memory))
    if queries.ndim < 2 or queries.shape[1:] != memory.shape[1:]:
        raise InputError(
            f"queries has shape {queries.shape} and memory has shape {memory.shape}; both need at"
            " least 2 axes and the same shape after the first axis"
        )
    mask = visible if isinstance(visible, LazyArray) else _broadcast_visible(visible, queries.shape)
    query_groups, memory_groups = _encode_groups(
        query_sources, memory_sources, len(queries), len(memory)
    )
    group_sizes = np.bincount(memory_groups, minlength=query_groups.max(initial=0) + 1)
    eligible_count = len(memory) - group_sizes[query_groups].max(initial=0)
    if not 1 <= k <= eligible_count:
        raise InputError(f"k is {k}, but a query has only {eligible_count} memories to match")

    shard_rows = distributed.get_process_shard(len(memory))
    shard = select_rows(memory, shard_rows)
    if shard.nbytes <= _MAX_PRELOAD_BYTES:
        shard = np.asarray(shard)

    def search_shard(rows: slice, padded_size: int) -> list[np.ndarray]:
        block = queries[rows]
        block_mask = np.broadcast_to(mask[rows], block.shape)
        shard_indices, shard_distances = _search_block(
            block, block_mask, query_groups[rows], shard, memory_groups[shard_rows], k, padded_size
        )
        return [shard_indices + shard_rows.start, shard_distances]

    indices = np.empty((len(queries), k), np.int32)
    distances = np.empty((len(queries), k), np.float32)
    dimension = math.prod(memory.shape[1:])
    blocks = _split_rows(len(queries), dimension, _MAX_QUERY_ROWS, _MAX_SEARCH_BLOCK_VALUES)
    for rows, padded_size in blocks:
        shard_results = distributed.run_on_all_processes(partial(search_shard, rows, padded_size))
        all_indices, all_distances = map(np.hstack, zip(*shard_results, strict=True))
        # The shards are in index order, so a stable sort still breaks ties by the lower index.
        order = np.argsort(all_distances, kind="stable")[:, :k]
        indices[rows] = np.take_along_axis(all_indices, order, 1)
        distances[rows] = np.take_along_axis(all_distances, order, 1)
    return indices, distances


def _broadcast_visible(visible: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(True if visible is None else visible, bool)
    if len(shape) == 4 and mask.shape in (shape[:3], shape[1:3]):
        mask = mask[..., None]
    try:
        return np.broadcast_to(mask, shape)
    except ValueError:
        raise InputError(
            f"visible has shape {mask.shape}, which does not broadcast to the shape of queries,"
            f" {shape}"
        ) from None


def _encode_groups(
    query_sources: ArrayLike | None,
    memory_sources: ArrayLike | None,
    query_count: int,
    memory_count: int,
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " m"]]:
    """Map group labels of any type to small integers, because JAX truncates to 32 bits."""
    if query_sources is None and memory_sources is None:
        return np.zeros(query_count, np.int32), np.ones(memory_count, np.int32)
    query_labels, memory_labels = np.asarray(query_sources), np.asarray(memory_sources)
    if query_labels.shape != (query_count,) or memory_labels.shape != (memory_count,):
        raise InputError(
            f"query_sources has shape {query_labels.shape} and memory_sources has shape"
            f" {memory_labels.shape}; pass {query_count} and {memory_count} labels, or neither"
        )
    labels = np.concatenate([query_labels, memory_labels])
    groups = np.unique(labels, return_inverse=True)[1].astype(np.int32)
    return groups[:query_count], groups[query_count:]


def _split_rows(
    row_count: int, row_size: int, max_rows: int, max_values: int = _MAX_BLOCK_VALUES
) -> list[tuple[slice, int]]:
    """Split rows into near-equal blocks. Return each slice with the common padded block size.

    Padding every block to that size avoids recompilation.
    """
    max_rows = max(1, min(max_rows, max_values // row_size))
    size = math.ceil(row_count / math.ceil(row_count / max_rows)) if row_count else 1
    return [(slice(start, start + size), size) for start in range(0, row_count, size)]


def _flatten_and_pad(rows: np.ndarray, size: int) -> np.ndarray:
    flat = rows.reshape(len(rows), -1)
    return flat if len(flat) == size else np.pad(flat, ((0, size - len(flat)), (0, 0)), "edge")


def _search_block(
    queries: np.ndarray,
    visible: np.ndarray,
    query_groups: np.ndarray,
    memory: MaybeLazyArray,
    memory_groups: np.ndarray,
    k: int,
    padded_size: int,
) -> tuple[Int[np.ndarray, "q k"], Float[np.ndarray, "q k"]]:
    """Search `memory` for one block of `queries`. Missing neighbours have infinite distance."""
    query_count, dimension = len(queries), queries[0].size
    indices, distances = np.zeros((query_count, k), np.int32), np.full((query_count, k), np.inf)
    if not len(memory):
        return indices, distances
    shardings = build_shardings(jax.local_devices())
    sharded, replicated = shardings.split, shardings.replicated
    padded_size += -padded_size % sharded.num_devices
    # The mask is usually broadcast over the channels, and then needs only one weight per pixel.
    is_per_pixel = visible.shape[-1] <= 4 and not visible.strides[-1]
    weights = (visible[..., 0] if is_per_pixel else visible).reshape(query_count, -1)
    visible = visible.reshape(query_count, dimension)
    queries = np.where(visible, queries.reshape(visible.shape), 0).astype(np.float32, copy=False)
    if not np.isfinite(queries).all():
        raise InputError("queries contains NaN or infinity; set visible to false at those values")
    # Distances are differences of dot products. Centring the data reduces their cancellation error.
    sample = memory[:: max(1, len(memory) // 32)]
    centre = sample.reshape(len(sample), dimension).mean(axis=0, dtype=np.float32)
    centred = queries - centre
    centred *= visible
    # If all masks are equal, one row suffices, which avoids the second matrix product.
    is_shared_mask = (weights == weights[0]).all()
    weights = weights[:1] if is_shared_mask else _flatten_and_pad(weights, padded_size)
    query_block = (
        jax.device_put(_flatten_and_pad(centred, padded_size), sharded),
        jax.device_put(np.float32(weights), sharded if len(weights) > 1 else replicated),
        jax.device_put(_flatten_and_pad(query_groups, padded_size), sharded),
        jax.device_put(centre, replicated),
    )

    shape = padded_size, min(k + _EXTRA_CANDIDATES, len(memory))
    empty = np.full(shape, -np.inf, "f4"), np.full(shape, -1, "i4")
    candidates = _Candidates(*jax.device_put(empty, sharded))
    blocks = _split_rows(len(memory), dimension, _MAX_MEMORY_ROWS, _MAX_SEARCH_BLOCK_VALUES // 2)
    for rows, size in blocks:
        memory_block = (
            _flatten_and_pad(memory[rows], size),
            _flatten_and_pad(memory_groups[rows], size),
        )
        candidates, is_finite = _update_candidates(
            candidates, *query_block, *memory_block, rows.start, len(memory)
        )
        if not is_finite:  # This synchronisation also stops blocks from accumulating on the device.
            raise InputError("memory contains NaN or infinity; remove or replace those rows")

    squared_norms = np.einsum("qd,qd->q", centred, centred)
    # A lower bound, up to rounding, on the distance of every memory that is not a candidate.
    min_excluded = squared_norms - np.asarray(candidates.scores)[:query_count, -1]

    def rerank_query(row: int, memory_indices: Int[np.ndarray, " m"]) -> None:
        ranked, exact = _rank_exactly(queries[row], visible[row], memory, k, memory_indices)
        indices[row, : len(ranked)], distances[row, : len(ranked)] = ranked, exact

    for row, row_candidates in enumerate(np.asarray(candidates.indices)[:query_count]):
        rerank_query(row, np.sort(row_candidates[row_candidates >= 0]))
    # Repeat the search in float64 wherever float32 rounding could have excluded a neighbour.
    kth_distances = distances[:, -1].copy()
    tolerance = _estimate_rounding_error(squared_norms, kth_distances, dimension)
    ambiguous = np.flatnonzero(min_excluded < kth_distances + tolerance)
    for rows, _ in _split_rows(len(ambiguous), max(len(memory) // 8, dimension), _MAX_QUERY_ROWS):
        retry = ambiguous[rows]
        in_range = _search_range(queries[retry], visible[retry], memory, kth_distances[retry])
        for row, row_in_range in zip(retry, in_range, strict=True):
            rerank_query(row, np.flatnonzero(row_in_range & (memory_groups != query_groups[row])))
    return indices, distances


def _estimate_rounding_error(
    squared_norms: np.ndarray, squared_distances: np.ndarray, dimension: int
) -> np.ndarray:
    """Conservatively estimate the float32 error for memories within `squared_distances`."""
    magnitude = 2 * np.sqrt(squared_norms) + np.sqrt(squared_distances)
    return (4 + math.sqrt(dimension)) * 2**-24 * magnitude**2


def _search_range(
    queries: Float[np.ndarray, "q d"],
    visible: Bool[np.ndarray, "q d"],
    memory: MaybeLazyArray,
    max_distances: Float[np.ndarray, " q"],
) -> Bool[np.ndarray, "q m"]:
    """Return a mask of the memories within `max_distances`, with a margin for float64 rounding."""
    queries, weights = queries.astype(np.float64), visible.astype(np.float64)
    query_norms = np.einsum("qd,qd->q", queries, queries)[:, None]
    in_range = np.empty((len(queries), len(memory)), bool)
    for rows, _ in _split_rows(len(memory), queries.shape[1], _MAX_MEMORY_ROWS):
        block = memory[rows].reshape(-1, queries.shape[1]).astype(np.float32).astype(np.float64)
        norm_sums = query_norms + weights @ (block**2).T
        lower_bounds = (1 - 1e-11) * norm_sums - 2 * queries @ block.T
        in_range[:, rows] = lower_bounds <= max_distances[:, None]
    return in_range


@jax.jit
def _update_candidates(
    candidates: _Candidates,
    centred_queries: Float[Array, "q d"],
    visible: Float[Array, "#q pixels"],
    query_groups: Int[Array, "q 1"],
    centre: Float[Array, " d"],
    memory: Shaped[Array, "m d"],
    memory_groups: Int[Array, "m 1"],
    start: int,
    memory_count: int,
) -> tuple[_Candidates, Bool[Array, ""]]:
    """Merge the block `memory`, which begins at row `start`, into `candidates`.

    The second result is false if the block contains NaN or infinity.
    """
    memory = memory.astype(jnp.float32) - centre
    # The default precision on a GPU has a 10-bit mantissa.
    compute_dots = partial(jnp.einsum, "qd,md->qm", precision="highest")
    # A reduction over the short channel axis is 20 times slower than summing these slices.
    channels = memory.shape[1] // visible.shape[1]
    squared_norms = compute_dots(visible, sum(memory[:, c::channels] ** 2 for c in range(channels)))
    scores = 2 * compute_dots(centred_queries, memory) - squared_norms
    eligible = (query_groups != memory_groups.T) & (start + jnp.arange(len(memory)) < memory_count)
    candidate_count = candidates.indices.shape[1]
    scores, indices = jax.lax.top_k(
        jnp.where(eligible, scores, -jnp.inf), min(candidate_count, len(memory))
    )
    # `top_k` is stable, so the initial index -1 stays ahead of every ineligible memory.
    scores, order = jax.lax.top_k(jnp.hstack([candidates.scores, scores]), candidate_count)
    indices = jnp.take_along_axis(jnp.hstack([candidates.indices, start + indices]), order, axis=1)
    return _Candidates(scores, indices), jnp.isfinite(squared_norms[0]).all()


def _rank_exactly(
    query: Float[np.ndarray, " d"],
    visible: Bool[np.ndarray, " d"],
    memory: MaybeLazyArray,
    k: int,
    indices: Int[np.ndarray, " m"],
) -> tuple[Int[np.ndarray, " k"], Float[np.ndarray, " k"]]:
    """Return the `k` rows among `indices` that are nearest to `query`, from float64 differences."""
    distances = np.empty(len(indices))
    for rows, _ in _split_rows(len(indices), query.size, _MAX_MEMORY_ROWS):
        block = memory[indices[rows]].reshape(-1, query.size).astype(np.float32, copy=False)
        squares = block - query.astype(np.float64)
        squares *= squares
        distances[rows] = squares @ visible.astype(np.float64)
    order = np.argsort(distances, kind="stable")[:k]
    return indices[order], distances[order]
