"""In-painting an image of any size, in grey or colour: a smooth estimate, and then texture."""

from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from imagine_jax.image.conversion import (
    append_alpha,
    get_array_namespace,
    split_alpha,
    validate_image,
)
from imagine_jax.image.morphology import Mask
from imagine_jax.image.resampling import Image
from imagine_jax.image.tracing import run_if, write_masked
from imagine_jax.inference.adversarial.hole_filling import Tiles, fill_holes
from imagine_jax.inference.adversarial.texture import NO_SOURCES_WARNING, synthesise_texture
from imagine_jax.inference.adversarial.transparency import (
    fill_transparent_pixels,
    interpolate_in_place,
)
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork
from imagine_jax.inference.signature import IMAGE_FIELD, Field, Signature, get_mask_shape
from imagine_jax.inference.streaming import Auxiliary, ChunkStream
from imagine_jax.io.codecs import create_hole_codec
from imagine_jax.io.masks import HOLE, convert_mask
from imagine_jax.recipes.inpaint import VALUE_INPUTS
from imagine_jax.recipes.inpaint.holes import merge_hole_inputs
from imagine_jax.recipes.inpaint.uncertainty import UNCERTAINTY
from imagine_jax.recipes.user_modules import get_sampling_error
from imagine_jax.runtime.xla import is_traced
from imagine_jax.storage.saved_model import DATA_PREFIX, SavedModel

# The array of a model that holds training records, as further sources of texture.
MEMORIES_KEY = f"{DATA_PREFIX}memories"

_TEXTURE_FIX = "add --texture (in Python, pass `texture=True` to `load`), or "


def get_signature(model: SavedModel, invert_hole: bool | None = None) -> Signature:
    """Return the signature of `model`. `invert_hole` is true if holes are black in their files."""
    has_texture = model.config["texture"]["enabled"]
    hole = Field(create_hole_codec(invert_hole), get_mask_shape, rank=2)
    return Signature(
        {"image": IMAGE_FIELD, "hole": hole},
        {"image": IMAGE_FIELD},
        values=VALUE_INPUTS,
        merge_values=merge_hole_inputs,
        uncertainty=UNCERTAINTY,
        sampling_error="" if has_texture else get_sampling_error(model, _TEXTURE_FIX),
    )


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, whose output is a float32 copy of the image, filled."""
    is_trained = bool(model.arrays)

    def finish_example(inputs: Arrays, estimate: Arrays, key: PRNGKeyArray) -> ChunkStream:
        image, colours, hole = inputs["image"], estimate["colours"], estimate["hole"]
        transparent, warning = estimate.get("transparent"), ""
        if model.config["texture"]["enabled"]:
            memories = model.arrays.get(MEMORIES_KEY)
            colours, has_sources = synthesise_texture(
                colours, hole, key, is_guided=is_trained, memories=memories, ignored=transparent
            )
            if not is_traced(hole) and not has_sources:
                warning = NO_SOURCES_WARNING
        if transparent is not None:
            colours = write_masked(colours, split_alpha(image)[0], transparent)
            colours = append_alpha(colours, estimate["alpha"])
        stream = ChunkStream.from_arrays({"image": colours.reshape(image.shape)})
        return stream._replace(auxiliary=Auxiliary(warning=warning))

    if is_trained:
        predictor = _build_network_predictor(model)
    else:
        predictor = Predictor.without_network(
            lambda inputs, _: _compute_estimate(interpolate_in_place, inputs)
        )
    return predictor._replace(finish_example=finish_example)


def _build_network_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `_compute_estimate` with the network of the trained `model`."""
    # These import Flax, which is slow and which neither `get_signature` nor `untrained` needs.
    from imagine_jax.imagination.inpainting import build_inpainting_task
    from imagine_jax.inference.adversarial.generator import build_generator_predictor

    tile_size = min(model.config["crop"], model.metadata["size"])
    channel_count = model.metadata["channels"]

    def predict_example(run_network: RunNetwork, inputs: Arrays) -> Arrays:
        inpaint_tiles = partial(_inpaint_tiles, run_network, channel_count)
        return _compute_estimate(partial(fill_holes, inpaint_tiles, tile_size=tile_size), inputs)

    task = build_inpainting_task(channel_count, **model.config["task"])
    return build_generator_predictor(model, task, predict_example)


def _compute_estimate(fill: Callable[[Image, Mask], Image], inputs: Arrays) -> Arrays:
    """Return the `hole` of `inputs`, and a copy of its `colours` that `fill` has completed.

    For an image with alpha, the result also has the completed `alpha`, and the `transparent`
    pixels outside the hole, whose colours `fill` has replaced too.
    """
    hole = convert_mask(inputs["hole"], HOLE, inputs["image"])
    colours, alpha = split_alpha(validate_image(inputs["image"], ignored_mask=hole))
    if not alpha.size:
        return {"colours": fill(colours, hole), "hole": hole}
    # The colours under transparent pixels are ignored, unless no other pixel is visible.
    transparent = (alpha[..., 0] == 0) & ~hole
    transparent &= hole.any() & ~(transparent | hole).all()
    return {
        "colours": fill(colours, hole | transparent),
        "hole": hole,
        "alpha": _fill_alpha(alpha, hole),
        "transparent": transparent,
    }


def _inpaint_tiles(
    run_network: RunNetwork, channel_count: int, tiles: Tiles, visible: Bool[np.ndarray, "n h w 1"]
) -> Tiles:
    """Complete grey or colour `tiles` with a network that has `channel_count` channels."""
    if tiles.shape[-1] == channel_count:
        return run_network((tiles, visible))["image"]
    if channel_count == 3:
        return run_network((tiles.repeat(3, axis=-1), visible))["image"].mean(-1, keepdims=True)
    planes = [run_network((tiles[..., [channel]], visible))["image"] for channel in range(3)]
    return get_array_namespace(tiles).concatenate(planes, axis=-1)


def _fill_alpha(alpha: Float[np.ndarray, "h w 1"], hole: Bool[np.ndarray, "h w"]) -> np.ndarray:
    """Return `alpha` with the pixels in `hole` interpolated from their surroundings."""
    alpha = get_array_namespace(alpha).where(hole[..., None], np.float32(1), alpha)
    # Most images with alpha are opaque outside the hole, and need no interpolation.
    return run_if((alpha < 1).any(), lambda: fill_transparent_pixels(alpha, hole), alpha)
