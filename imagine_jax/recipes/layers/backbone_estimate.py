"""The coarse layers of a model with a backbone, trained or not, given any prompts."""

from functools import lru_cache, partial

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.dinov2 import Backbone
from imagine_jax.image.morphology import Mask
from imagine_jax.image.resampling import Image
from imagine_jax.inference.adversarial.matting import build_matting_prior
from imagine_jax.inference.adversarial.saliency import (
    Analysis,
    Constraints,
    analyse_photo,
    estimate_alpha,
)
from imagine_jax.inference.predictor import Arrays, Predictor
from imagine_jax.inference.stage_selection import LEARNED
from imagine_jax.inference.tiling import Box, compute_bounding_box
from imagine_jax.inference.value_inputs import create_box_mask
from imagine_jax.recipes.layers.estimate import Estimate, resample_photo, split_photo
from imagine_jax.recipes.layers.signature import Prompts, validate_prompts
from imagine_jax.runtime.xla import is_traced
from imagine_jax.saliency import INPUT_PX
from imagine_jax.saliency.decoder import Decoder, DecoderInput
from imagine_jax.storage.saved_model import SavedModel, get_parameters, unflatten_arrays

# The window around the boxes has this margin, as a fraction of their longer extent.
_WINDOW_MARGIN = 0.25
# As a fraction of the photo's area. A larger window is not worth a further run of the backbone.
_MAX_WINDOW_AREA = 0.4


@jax.jit(static_argnums=0)
def _apply_decoder(decoder: Decoder, params: PyTree, inputs: DecoderInput) -> Array:
    logits: PyTree = decoder.apply({"params": params}, inputs)
    return logits


def build_backbone_estimator(model: SavedModel, backbone: Backbone) -> Predictor:
    """Return a predictor of an `Estimate` from `backbone`, and the decoder of `model` if trained.

    It keeps the analysis of the last two images, so that a further prompt needs no network.
    """
    decode = None
    if model.arrays:
        params = jax.device_put(unflatten_arrays(get_parameters(model))[LEARNED])
        decode = partial(_apply_decoder, Decoder(**model.config["decoder"]), params)

    @lru_cache(maxsize=2)
    def analyse_bytes(content: bytes) -> Analysis:
        image = np.frombuffer(content, np.float32).reshape(INPUT_PX, INPUT_PX, 3)
        return analyse_photo(backbone, image, decode)

    def analyse_image(image: Image) -> Analysis:
        if is_traced(image):
            return analyse_photo(backbone, image, decode)
        return analyse_bytes(image.astype(np.float32, copy=False).tobytes())

    def predict_example(inputs: Arrays, _key: PRNGKeyArray) -> Arrays:
        prompts, (colours, input_alpha) = validate_prompts(inputs), split_photo(inputs)
        constraints = _draw_prompts(prompts, *colours.shape[:2])
        window = None if constraints.boxes is None else _select_window(constraints.boxes)
        index = window or np.s_[:, :]
        constraints = constraints.select(index)
        image = resample_photo(colours[index], input_alpha[index], INPUT_PX, INPUT_PX)
        alpha = estimate_alpha(analyse_image(image), constraints, model.config["edges"]["crf"])
        coarse = jax.device_get(build_matting_prior(image, alpha))
        return {"estimate": Estimate(colours, input_alpha, coarse, None, window, constraints)}

    return Predictor.without_network(predict_example)


def _draw_prompts(prompts: Prompts, height: int, width: int) -> Constraints:
    boxes, points, seeds = prompts
    if points:
        seeds = np.zeros((height, width), np.int8) if seeds is None else seeds.copy()
        xs, ys, is_inside = np.transpose(points)
        seeds[ys, xs] = np.where(is_inside, 1, -1)
    return Constraints(create_box_mask(boxes, height, width) if boxes else None, seeds)


def _select_window(boxes: Mask) -> Box | None:
    """Return the part of the photo to magnify around small `boxes`, or None if they are large."""
    extent = max(boxes[compute_bounding_box(boxes, margin=0)].shape)
    window = compute_bounding_box(boxes, round(_WINDOW_MARGIN * extent), min_size=INPUT_PX // 4)
    return window if boxes[window].size <= _MAX_WINDOW_AREA * boxes.size else None
