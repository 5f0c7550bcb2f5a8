"""The alpha of a photo's object, from a backbone's features, any decoder and any prompts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int8

from imagine_jax.bilateral import bilateral_kernel, dense_crf, spatial_kernel
from imagine_jax.dinov2 import PATCH_PX, Backbone, Features
from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.morphology import Mask, dilate_mask
from imagine_jax.image.resampling import Image, average_pool, resample_image
from imagine_jax.saliency.affinities import PatchGraph, build_patch_graph
from imagine_jax.saliency.decoder import DecoderInput
from imagine_jax.saliency.estimation import estimate_in_boxes, estimate_saliency
from imagine_jax.saliency.seeds import compute_seed_correction

Logits = Float[np.ndarray, "n n 1"]
Decode = Callable[[DecoderInput], Float[Array, "n n"]]

# Logits are clipped to this magnitude, so that the CRF can move any boundary by about a patch.
_MAX_LOGIT = 5.0
_CONSTRAINT_LOGIT = 30.0
# Alpha within this of 0 or 1 becomes exactly that, so that matting can skip most pixels.
_ALPHA_MARGIN = 0.01
_SEED_RADIUS_PX = 2
# A mark removes a whole connected component only if this fraction of the object's area remains.
_MIN_REMAINING_FRACTION = 0.2
# A decoder's masks are slightly larger on real photos than on composites, by this logit.
_DECODER_BIAS = 0.7
# In boxes, a decoder's weight rises with the share of the untrained estimate that it includes.
_DECODER_WEIGHT_CURVE = (0.3, 0.8), (0.0, 0.5)
# The spatial kernel removes specks.
_CRF_KERNELS = bilateral_kernel(16.0, 0.055, 5.5), spatial_kernel(2.0, 3.0)
_CRF_STEPS = 5
# The weight of the logits in the CRF. A decoder's boundary needs less correction.
_UNTRAINED_WEIGHT, _DECODER_WEIGHT = 0.5, 1.0


class Analysis(NamedTuple):
    """Everything about a photo that no prompt changes.

    Attributes:
        image: The photo, as an RGB square of `saliency.INPUT_PX`.
        features: The backbone's features.
        graph: The affinities between its patches.
        saliency: The untrained logits of its patches.
        decoded: The logits of a trained decoder, if there is one.
    """

    image: Image
    features: Features
    graph: PatchGraph
    saliency: Logits
    decoded: Logits | None


class Constraints(NamedTuple):
    """Prompts as images of the photo's size.

    Attributes:
        boxes: The union of the boxes, outside which there is no object.
        seeds: 1 where a point or a stroke marks the object, -1 the background, and 0 elsewhere.
    """

    boxes: Mask | None = None
    seeds: Int8[np.ndarray, "h w"] | None = None

    def select(self, index: slice | tuple[slice, slice]) -> "Constraints":
        """Return the constraints of the pixels at `index`."""
        return jax.tree.map(lambda x: x[index], self)

    def enforce(self, values: Image, background_value: float, object_value: float) -> Image:
        """Return `values`, with `background_value` or `object_value` at each constrained pixel."""
        if self.seeds is not None:
            values = np.where(self.seeds[..., None] > 0, object_value, values)
            values = np.where(self.seeds[..., None] < 0, background_value, values)
        if self.boxes is not None:
            values = np.where(self.boxes[..., None], values, background_value)
        return values


def analyse_photo(backbone: Backbone, image: Image, decode: Decode | None = None) -> Analysis:
    """Run `backbone` and any `decode` on `image`, an RGB square of `saliency.INPUT_PX`."""
    features = backbone(image)
    graph = build_patch_graph(features, image)
    saliency = _convert_to_grid(estimate_saliency(graph))
    if not decode:
        return Analysis(image, features, graph, saliency, None)
    inputs: Any = image, features.patches, saliency[..., 0]
    decoded = jax.device_get(decode(DecoderInput(*inputs)))
    return Analysis(image, features, graph, saliency, decoded[..., None] - _DECODER_BIAS)


def estimate_alpha(
    analysis: Analysis, constraints: Constraints | None = None, uses_crf: bool = True
) -> Image:
    """Return the object's alpha in `analysis.image`, given the `constraints` on the photo."""
    image, (boxes, seeds) = analysis.image, constraints or Constraints()
    logits = analysis.saliency if analysis.decoded is None else analysis.decoded
    logits = _resize(logits.clip(-_MAX_LOGIT, _MAX_LOGIT), len(image))
    # In a blank photo, the backbone's position embeddings alone would define an object.
    is_blank = abs(image - image[0, 0]).max() < 1 / 255
    logits = get_array_namespace(logits).where(is_blank, -_MAX_LOGIT, logits)
    if boxes is not None:
        coverage = _resize(boxes[..., None].astype(np.float32), len(image))
        logits, boxes = _combine_in_boxes(analysis, logits, coverage), coverage[..., 0] > 0
    if seeds is not None:
        seeds = _resize_seeds(seeds, len(image))
        is_rejected = dilate_mask((seeds < 0) & (logits[..., 0] > _MAX_LOGIT / 2), _SEED_RADIUS_PX)
        if boxes is None and seeds.max() > 0 and logits[seeds > 0].max() < 0:
            logits = np.full_like(logits, -_MAX_LOGIT)  # The marks select another object.
        logits = _correct_from_seeds(analysis, logits, seeds)
    logits = Constraints(boxes, seeds).enforce(logits, -_CONSTRAINT_LOGIT, _CONSTRAINT_LOGIT)
    weight = _UNTRAINED_WEIGHT if analysis.decoded is None else _DECODER_WEIGHT
    alpha = _compute_sigmoid(weight * logits if uses_crf else 2 * logits)
    if uses_crf:
        alpha = jax.device_get(dense_crf(alpha, image, _CRF_STEPS, kernels=_CRF_KERNELS))[..., 1:]
    alpha = ((alpha - _ALPHA_MARGIN) / (1 - 2 * _ALPHA_MARGIN)).clip(0, 1)
    if seeds is None:
        return alpha
    return _select_components(alpha, seeds > 0, is_rejected, boxes is not None or seeds.max() < 1)


def _convert_to_grid(values: Float[Array, " n"]) -> Logits:
    return jax.device_get(values).reshape(math.isqrt(len(values)), -1, 1)


def _resize(image: Image, size: int) -> Image:
    return resample_image(image, size, size)


def _compute_sigmoid(logits: Logits) -> Image:
    return 0.5 + 0.5 * get_array_namespace(logits).tanh(logits / 2)


def _combine_in_boxes(analysis: Analysis, logits: Logits, coverage: Image) -> Logits:
    """Return the untrained logits within `coverage`, mixed with a decoder's `logits` if they agree.

    A decoder knows only its own kinds of object, and a box may enclose anything.
    """
    support = average_pool(coverage, PATCH_PX)
    estimate = _convert_to_grid(estimate_in_boxes(analysis.graph, support.ravel()))
    estimate = _resize(estimate.clip(-_MAX_LOGIT, _MAX_LOGIT), len(logits))
    if analysis.decoded is None:
        return estimate
    is_estimated = (estimate > 0) & (coverage > 0)
    agreement = (is_estimated & (logits > 0)).sum() / max(is_estimated.sum(), 1)
    weight = np.float32(np.interp(agreement, *_DECODER_WEIGHT_CURVE))
    return weight * logits + (1 - weight) * estimate


def _resize_seeds(seeds: Int8[np.ndarray, "h w"], size: int) -> Int8[np.ndarray, "size size"]:
    """Return `seeds` at `size`, widened so that a single pixel has weight in the CRF."""
    signs = np.sign(_resize(seeds[..., None].astype(np.float32), size)[..., 0])
    is_object, is_background = (dilate_mask(signs == x, _SEED_RADIUS_PX) for x in (1, -1))
    return np.where(signs, signs, np.int8(is_object) - np.int8(is_background)).astype(np.int8)


def _correct_from_seeds(analysis: Analysis, logits: Logits, seeds: np.ndarray) -> Logits:
    votes, patch_logits = (
        average_pool(x, PATCH_PX).ravel() for x in (seeds[..., None].astype(np.float32), logits)
    )
    correction = compute_seed_correction(analysis.graph, patch_logits, votes > 0, votes < 0)
    logits = logits + _resize(_convert_to_grid(correction), len(logits))
    return logits.clip(-_MAX_LOGIT, _MAX_LOGIT)


def _select_components(
    alpha: Image, is_object: Mask, is_rejected: Mask, keeps_unmarked: bool
) -> Image:
    """Return `alpha` with only some of its connected components.

    Those with a pixel in `is_object` are kept. With `keeps_unmarked`, so are those with none in
    `is_rejected`. If that leaves little, the rejection was meant as a local correction.
    """
    import cv2

    is_occupied = (alpha[..., 0] > 0.5) | is_object | is_rejected
    _, components = cv2.connectedComponents(is_occupied.astype(np.uint8))
    is_kept = np.isin(components, np.unique(components[is_object]))
    if keeps_unmarked:
        is_kept |= is_occupied & ~np.isin(components, np.unique(components[is_rejected]))
        if is_kept.sum() < _MIN_REMAINING_FRACTION * is_occupied.sum():
            return alpha
    return alpha * dilate_mask(is_kept, _SEED_RADIUS_PX)[..., None]
