"""Near-duplicates: resized, recompressed or converted copies of one image.

Two images match if their thumbnails differ nowhere by more than a tolerance. The maximum, unlike
the mean, separates images that differ in one small object.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from imagine_jax.image.conversion import compute_luma, dequantise_image, split_alpha
from imagine_jax.retrieval import nearest

THUMBNAIL_SIZE = 16
# The tolerance is the smaller of two. One is a fraction of the thumbnails' standard deviation.
# The other is a fraction of the difference between two random images of the set, which keeps a set
# with a common background from becoming one group. docs/how-to/data.md has the error rates.
_CONTRAST_TOLERANCE = 0.4
_SET_TOLERANCE = 0.2
_SAMPLED_PAIR_COUNT = 256
# Candidates come from a k-d tree over block means, in units of the standard deviation.
_KEY_SIZE = 4
_CANDIDATE_RADIUS = 0.2
_CANDIDATE_COUNT = 8
_MIN_VISIBLE_FRACTION = 0.25

Thumbnail = Float[np.ndarray, "size size"]
Thumbnails = Float[np.ndarray, "n size size"]


class Preview(NamedTuple):
    """The inputs of near-duplicate detection for one file.

    Attributes:
        source_id: A digest of the file's pixels or bytes.
        resolution: The pixel count. The largest member of a group represents it.
        thumbnail: From `compute_thumbnail`.
    """

    source_id: int
    resolution: int
    thumbnail: Thumbnail


def compute_thumbnail(
    pixels: UInt[np.ndarray, "h w c"], hole: Bool[np.ndarray, "_ _"] | None = None
) -> Thumbnail:
    """Return the low-pass filtered luma of `pixels` over mid-grey, NaN where `hole` affects it."""
    size = (2 * THUMBNAIL_SIZE,) * 2

    def downsample_plane(plane: np.ndarray) -> Thumbnail:
        # The filter removes aliasing, which differs from one resampling kernel to the next.
        return gaussian_filter(cv2.resize(plane, size, interpolation=cv2.INTER_AREA), 1)[::2, ::2]

    colours, alpha = split_alpha(pixels)
    luma = compute_luma(dequantise_image(colours))
    thumbnail = downsample_plane(
        0.5 + (luma - 0.5) * dequantise_image(alpha) if alpha.size else luma
    )
    if hole is not None:
        thumbnail[downsample_plane(hole.astype(np.float32)) > 0.01] = np.nan
    return thumbnail


def find_representatives(previews: Sequence[Preview]) -> Int[np.ndarray, " n"]:
    """Return, for each of `previews`, the index of the largest member of its group.

    The closest pairs merge first, and only if their groups' representatives match too, so that a
    chain of similar images does not become one group.
    """
    # The high bits of `source_id` decide the split, so ties are broken by the low bits.
    order = np.lexsort(np.transpose([(p.source_id % 2**32, -p.resolution) for p in previews]))
    thumbnails = np.stack([previews[index].thumbnail for index in order])
    contrasts, set_tolerance = thumbnails.std(axis=(1, 2)), _estimate_set_tolerance(thumbnails)
    tolerances = np.minimum(_CONTRAST_TOLERANCE * contrasts, set_tolerance)
    parents = np.arange(len(order))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    # A group may have more members than `_CANDIDATE_COUNT`, so merged groups are searched again.
    active = np.flatnonzero(contrasts > 0)
    while len(active) > 1:
        merged = []
        for pair in active[_find_matching_pairs(thumbnails[active], tolerances[active])]:
            roots = sorted(map(find_root, pair))
            difference = _measure_difference(*thumbnails[roots])
            if roots[0] != roots[1] and difference <= tolerances[roots].min():
                parents[roots[1]] = roots[0]
                merged.append(roots[0])
        active = np.unique([find_root(index) for index in merged])
    representatives = np.empty_like(order)
    representatives[order] = order[[find_root(index) for index in range(len(order))]]
    return representatives


def map_duplicates(
    references: Sequence[Preview], queries: Sequence[Preview] = ()
) -> dict[int, int]:
    """Map the `source_id` of each near-duplicate to that of its representative among `references`.

    Each of `queries` joins the group of its nearest reference if they match outside its hole.
    """
    if not references:
        return {}
    group_ids = {
        preview.source_id: references[index].source_id
        for preview, index in zip(references, find_representatives(references), strict=True)
    }
    queries = [
        query
        for query in queries
        if query.source_id not in group_ids
        and np.isfinite(query.thumbnail).mean() >= _MIN_VISIBLE_FRACTION
    ]
    if queries:
        reference_images = np.stack([reference.thumbnail for reference in references])
        query_images = np.stack([query.thumbnail for query in queries])
        indices = nearest(query_images, reference_images, 1, np.isfinite(query_images))[0][:, 0]
        tolerances = np.minimum(
            _CONTRAST_TOLERANCE * np.nanstd(query_images, axis=(1, 2)),
            _estimate_set_tolerance(reference_images),
        )
        differences = _measure_difference(query_images, reference_images[indices])
        for index in np.flatnonzero(differences <= tolerances):
            group_ids[queries[index].source_id] = group_ids[references[indices[index]].source_id]
    return {x: group_id for x, group_id in group_ids.items() if x != group_id}


def _measure_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the maximum absolute difference of thumbnails, ignoring NaN."""
    return np.asarray(np.fmax.reduce(np.abs(first - second), axis=(-2, -1)))


def _estimate_set_tolerance(thumbnails: Thumbnails) -> float:
    rng = np.random.default_rng(0)
    first, second = rng.integers(len(thumbnails), size=(2, _SAMPLED_PAIR_COUNT))
    differences = _measure_difference(thumbnails[first], thumbnails[second])
    # The upper quartile, since many pairs of a small set may be duplicates.
    return _SET_TOLERANCE * float(np.quantile(differences, 0.75))


def _find_matching_pairs(
    thumbnails: Thumbnails, tolerances: Float[np.ndarray, " n"]
) -> Int[np.ndarray, "pairs 2"]:
    """Return the indices of neighbouring thumbnails that match, the closest pair first."""
    count, block = len(thumbnails), THUMBNAIL_SIZE // _KEY_SIZE
    contrasts = thumbnails.std(axis=(1, 2))[:, None]
    means = thumbnails.reshape(count, _KEY_SIZE, block, _KEY_SIZE, block).mean(axis=(2, 4))
    means = means.reshape(count, -1)
    means = (means - means.mean(axis=1, keepdims=True)) / (contrasts * _KEY_SIZE)
    keys = np.hstack([means, np.log(contrasts) / 2])
    # `eps` lets the search skip cells that could hold only slightly nearer points.
    _, neighbours = KDTree(keys).query(
        keys, _CANDIDATE_COUNT + 1, eps=2, distance_upper_bound=_CANDIDATE_RADIUS
    )
    pairs, differences = [], []
    for column in neighbours.T:
        first = np.flatnonzero((column < count) & (column != np.arange(count)))
        second = column[first]
        difference = _measure_difference(thumbnails[first], thumbnails[second])
        matches = difference <= np.minimum(tolerances[first], tolerances[second])
        pairs.append(np.c_[first, second][matches])
        differences.append(difference[matches])
    return np.concatenate(pairs)[np.argsort(np.concatenate(differences), kind="stable")]
