"""The fixed pool of examples on which a decoder trains, cached with their backbone features."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, PyTree

from imagine_jax.data.adversarial import composites
from imagine_jax.data.adversarial.figure_ground import FigureGroundData
from imagine_jax.data.adversarial.neighbours import ANY_CATEGORY
from imagine_jax.data.record_cache import Example, load_cached_records
from imagine_jax.data.records import Records
from imagine_jax.dinov2 import Backbone
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.image.conversion import dequantise_image, quantise_image, split_alpha
from imagine_jax.image.resampling import resample_image
from imagine_jax.inference.adversarial.saliency import analyse_photo, estimate_alpha
from imagine_jax.retrieval import Distance, create_backbone_distance, nearest
from imagine_jax.saliency import INPUT_PX
from imagine_jax.saliency.decoder import LOGITS_PER_PATCH

_log = logging.getLogger(__name__)

# Part of every cache key: increment it when `composites` or the untrained estimate changes.
_VERSION = 2
_COLUMNS = "image", "alpha", "patches", "saliency"
_ITEMS_PER_SHARD = 16
_RETRIEVAL_PX = 140
# The share of composites whose cut-out is retrieved. The others cycle through all the cut-outs.
_RETRIEVED_SHARE = 0.25


class PoolSettings(NamedTuple):
    """How a pool is drawn.

    Attributes:
        example_count: The number of composites, and the least number of views of the pairs.
        seed: Determines every random choice.
        neighbour_count: The number of cut-outs that a photo retrieves, or 0 for random ones.
        composite: The ranges of each composite.
    """

    example_count: int
    seed: int
    neighbour_count: int
    composite: composites.CompositeSettings


def build_example_pool(
    data: FigureGroundData, backbone: Backbone, settings: PoolSettings
) -> PyTree:
    """Return the columns `image`, `alpha`, `patches` and `saliency` of examples made from `data`.

    The pool has `settings.example_count` composites if there are cut-outs, then views of any pairs.
    """
    composite_count = settings.example_count if data.cutouts else 0
    view_count = max(settings.example_count, len(data.pairs)) if data.pairs else 0
    tables = (data.cutouts, data.scenes, data.photos, data.pairs)
    key = "pool", backbone.sha256, settings, *(x and x.fingerprint for x in tables)
    compose = _create_composer(data, backbone, settings) if data.cutouts else None

    def create_example(index: int) -> Example:
        rng = np.random.default_rng([settings.seed, index])
        if compose and index < composite_count:
            return _describe_example(backbone, compose(index, rng))
        assert data.pairs
        view_index, row = divmod(index - composite_count, len(data.pairs))
        pixels = dequantise_image(np.dstack([data.pairs[x][row] for x in ("image", "alpha")]))
        if view_index:
            pixels = composites.select_view(rng, pixels, settings.composite.augmentation)
        return _describe_example(backbone, pixels)

    _log.info("Preparing the backbone's features of %d examples", composite_count + view_count)
    records = _cache_examples(key, composite_count + view_count, create_example)
    return {name: records[name] for name in _COLUMNS}


def _cache_examples(
    key: Sequence[object], count: int, create_example: Callable[[int], Example]
) -> Records:
    fingerprint = compute_fingerprint(_VERSION, *key)
    return load_cached_records(fingerprint, count, partial(map, create_example), _ITEMS_PER_SHARD)


def _describe_example(backbone: Backbone, pixels: Float[np.ndarray, "s s 4"]) -> Example:
    """Return the record of a photo whose fourth channel in `pixels` is its true alpha."""
    analysis = analyse_photo(backbone, np.ascontiguousarray(pixels[..., :3]))
    size = LOGITS_PER_PATCH * len(analysis.saliency)
    image, alpha = split_alpha(quantise_image(resample_image(pixels, size, size), np.uint8))
    patches = np.asarray(analysis.features.patches, np.float16)
    return dict(zip(_COLUMNS, (image, alpha, patches, analysis.saliency[..., 0]), strict=True))


def _create_composer(
    data: FigureGroundData, backbone: Backbone, settings: PoolSettings
) -> Callable[[int, np.random.Generator], np.ndarray]:
    """Return a function from an index and its random generator to a composite with its alpha."""
    assert data.cutouts
    max_pixels = settings.example_count * INPUT_PX**2
    cutouts = data.cutouts.subsample(max_pixels)
    photos = data.photos and data.photos.subsample(max_pixels)
    erased = photos and _erase_objects(photos, backbone)
    sources = [records for records in (erased, data.scenes) if records]
    neighbours = None
    if photos and settings.neighbour_count:
        distance = create_backbone_distance(backbone, _RETRIEVAL_PX)
        categories, neighbours = retrieve_cutouts(
            photos, cutouts, distance, settings.neighbour_count
        )
        counts = Counter(data.category_names[x] for x in categories if x != ANY_CATEGORY)
        if counts:
            _log.info("The inputs' categories are %s", dict(counts.most_common()))

    def compose(index: int, rng: np.random.Generator) -> np.ndarray:
        turn, source_index = divmod(index, len(sources))
        records = sources[source_index]
        row = _select_in_turn(turn, len(records), [settings.seed, 1 + source_index])
        background = dequantise_image(records["image"][row])
        first_row = _select_in_turn(index, len(cutouts), [settings.seed, 0])
        rows = [first_row, int(rng.integers(len(cutouts)))]
        centre = records["centre"][row] if records is erased else None
        if records is erased and neighbours and rng.random() < _RETRIEVED_SHARE:
            rows[0] = int(rng.choice(neighbours[row]))
        if settings.composite.augmentation.flip and rng.random() < 0.5:
            background = background[:, ::-1]
            centre = None if centre is None else np.array([centre[0], 1 - centre[1]])
        objects = [
            composites.Cutout(dequantise_image(cutouts["image"][x]), cutouts["is_cut"][x])
            for x in rows
        ]
        return composites.compose_photo(rng, background, centre, objects, settings.composite)

    return compose


def _select_in_turn(index: int, row_count: int, seeds: Sequence[int]) -> int:
    """Return element `index` of a sequence of random permutations of `row_count` rows."""
    epoch, position = divmod(index, row_count)
    return int(np.random.default_rng([*seeds, epoch]).permutation(row_count)[position])


def _erase_objects(photos: Records, backbone: Backbone) -> Records:
    """Return `photos` without their salient objects, whose centroids are the column `centre`."""

    def create_example(index: int) -> Example:
        image = dequantise_image(photos["image"][index])
        mask = estimate_alpha(analyse_photo(backbone, image))[..., 0] > 0.3
        centre = np.argwhere(mask | ~mask.any()).mean(axis=0, dtype=np.float32) / len(mask)
        erased = quantise_image(composites.erase_object(image, mask), np.uint8)
        return {"image": erased, "centre": centre}

    _log.info("Removing the objects from %d inputs, which then serve as backgrounds", len(photos))
    key = "backgrounds", backbone.sha256, photos.fingerprint
    return _cache_examples(key, len(photos), create_example)


def retrieve_cutouts(
    photos: Records, cutouts: Records, distance: Distance, k: int
) -> tuple[list[int], list[Int[np.ndarray, " k"]]]:
    """Return the category of each of `photos`, and the rows of its `k` nearest `cutouts` in it.

    A photo without a category takes that of its nearest cut-out by `distance`. This replaces the
    object detector of Tung and Fragkiadaki.
    """

    def compute_vectors(records: Records) -> np.ndarray:
        def create_example(index: int) -> Example:
            return {"vector": distance.features(records["image"][index : index + 1])[0]}

        key = distance.name, records.fingerprint
        return np.asarray(_cache_examples(key, len(records), create_example)["vector"])

    rankings, _ = nearest(compute_vectors(photos), compute_vectors(cutouts), len(cutouts))
    categories, neighbours = [], []
    for ranking, category, group in zip(
        rankings, photos["category"], photos["source"], strict=True
    ):
        rows = _prefer_rows(ranking, cutouts["source"][ranking] != group)
        categories.append(
            int(cutouts["category"][rows[0]] if category == ANY_CATEGORY else category)
        )
        neighbours.append(_prefer_rows(rows, cutouts["category"][rows] == categories[-1])[:k])
    return categories, neighbours


def _prefer_rows(rows: np.ndarray, is_preferred: np.ndarray) -> np.ndarray:
    return rows[is_preferred] if is_preferred.any() else rows
