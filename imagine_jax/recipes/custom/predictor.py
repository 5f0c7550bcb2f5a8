"""Predicting the layers of any task at the image's resolution, in tiles if the task allows it."""

import logging
from functools import partial
from typing import Any

import numpy as np

from imagine_jax.errors import InputError, format_error
from imagine_jax.image.conversion import (
    append_alpha,
    convert_channels,
    count_colour_channels,
    format_image_size,
    get_array_namespace,
    split_alpha,
    validate_image,
)
from imagine_jax.image.resampling import resample_image
from imagine_jax.imagination import Task, locality
from imagine_jax.imagination.consistency import split_layers
from imagine_jax.inference.adversarial.generator import build_generator_predictor
from imagine_jax.inference.adversarial.transparency import fill_transparent_pixels
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork
from imagine_jax.inference.signature import Signature
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.tiling import apply_in_tiles
from imagine_jax.io.images import MAX_RESULT_MEGAPIXELS
from imagine_jax.recipes.custom.measurements import invert_measurement
from imagine_jax.recipes.custom.signature import (
    build_signature,
    validate_measured_image,
    validate_parameters,
)
from imagine_jax.recipes.custom.uncertainty import create_uncertainty_spec
from imagine_jax.recipes.custom.user_code import has_renderer
from imagine_jax.recipes.user_modules import get_sampling_error
from imagine_jax.storage.saved_model import SavedModel

# Without tiles, the network's activations for the whole image are in memory at once.
_MAX_UNTILED_MEGAPIXELS = 16

_log = logging.getLogger(__name__)


def get_signature(model: SavedModel, task: Task) -> Signature:
    """Return the signature of `model`, with an output for each layer of `task`."""
    spec = create_uncertainty_spec(model, task)
    return build_signature(model, task)._replace(
        uncertainty=spec, sampling_error=get_sampling_error(model)
    )


def build_predictor(model: SavedModel, task: Task) -> Predictor:
    """Return the predictor of `model`, which was trained on `task`."""
    predict_example = partial(predict_layers, model, task, _is_render_local(model, task))
    return build_generator_predictor(model, task, predict_example)


def predict_layers(
    model: SavedModel, task: Task, is_local: bool, run_network: RunNetwork, inputs: Arrays
) -> ChunkStream:
    """Return the layers of `task` for one example's `inputs`, from the generator `run_network`.

    An image layer with the channels of the training inputs gets those of the input image.
    """
    parameters = validate_parameters(model, task, inputs)
    if task.measurement:
        measurement = inputs[task.measurement]
        stream, _ = invert_measurement(run_network, model, task, measurement, parameters)
        return stream.map(lambda _, channels: _split_layers(task, channels))

    channel_count = model.metadata["channels"]
    if task.is_general:
        image = validate_measured_image(inputs["image"], channel_count)
        measurement = convert_input(image, channel_count)
        stream, size = invert_measurement(run_network, model, task, measurement, parameters)
    else:
        image = validate_image(inputs["image"])
        size = task.scale * image.shape[0], task.scale * image.shape[1]
        _check_output_size(image, size[0] * size[1], is_local)
        measurement = convert_input(image, channel_count)
        stream = _predict_channels(run_network, model, task, is_local, measurement)
    colours, alpha = split_alpha(image)
    copies_alpha = bool(alpha.size) and channel_count == count_colour_channels(channel_count)

    def restore_channels(rows: slice, channels: np.ndarray) -> Arrays:
        layers = _split_layers(task, channels)
        opacity = resample_image(alpha, *size, rows).clip(0, 1) if copies_alpha else None
        for layer in (x for x in task.layers if x.is_image):
            if layer.channels == channel_count == 3:
                layers[layer.name] = convert_channels(layers[layer.name], colours.shape[-1])
            if opacity is not None and layer.channels == count_colour_channels(layer.channels):
                layers[layer.name] = append_alpha(layers[layer.name], opacity)
        return layers

    return stream.map(restore_channels)


def _split_layers(task: Task, channels: Any) -> dict[str, Any]:
    """Return the layers of `task` in `channels`, clipped to the ranges that blending may exceed."""
    layers = split_layers(task, channels)
    return {x.name: layers[x.name].clip(*x.value_range) for x in task.layers}


def convert_input(image: np.ndarray, channel_count: int) -> np.ndarray:
    """Return `image` with `channel_count` channels, filling hidden colours if it loses alpha."""
    colours, alpha = split_alpha(image)
    if alpha.size and channel_count == count_colour_channels(channel_count):
        image = fill_transparent_pixels(colours, alpha[..., 0] == 0)
    return convert_channels(image, channel_count)


def _is_render_local(model: SavedModel, task: Task) -> bool:
    if "local" in model.metadata:
        return bool(model.metadata["local"])
    # Older models do not record it.
    if has_renderer(task):
        return locality.is_local(task, model.metadata["side"])
    _log.warning(
        "warning: this model is applied in tiles, which assumes a local renderer; add"
        " --config=FILE.py to have that checked"
    )
    return True


def _check_output_size(image: np.ndarray, output_pixel_count: int, is_local: bool) -> None:
    if output_pixel_count > MAX_RESULT_MEGAPIXELS * 10**6:
        raise InputError(
            f"{format_image_size(image)} would give a result over the limit of"
            f" {MAX_RESULT_MEGAPIXELS} megapixels; crop or shrink it"
        )
    if not is_local and output_pixel_count > _MAX_UNTILED_MEGAPIXELS * 10**6:
        raise InputError(
            f"the task's render is not local, so {format_image_size(image)} cannot be tiled, and"
            f" its result would be over the limit of {_MAX_UNTILED_MEGAPIXELS} megapixels"
        )


def _predict_channels(
    run_network: RunNetwork, model: SavedModel, task: Task, is_local: bool, image: np.ndarray
) -> ChunkStream:
    """Return all layers of `image`, concatenated along the channel axis."""
    xp, training_size = get_array_namespace(image), model.metadata["side"]

    def predict_tiles(tiles: np.ndarray) -> np.ndarray:
        layers = run_network((tiles, xp.ones((*tiles.shape[:-1], 1), bool)))
        return xp.concatenate([layers[layer.name] for layer in task.layers], axis=-1)

    if not is_local:
        try:
            return ChunkStream.from_arrays(predict_tiles(image[None])[0])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"the task's render is not local, and its functions fail on the whole"
                f" {format_image_size(image)} image ({format_error(error)[:300]}); the model was"
                f" trained on {training_size}x{training_size}"
            ) from error
    tile_size = training_size
    while 2 * tile_size <= min(model.config["tile"] // task.scale, *image.shape[:2]):
        tile_size *= 2
    overlap = training_size - training_size // 2
    is_padded = not model.config["unroll"]["steps"]
    return apply_in_tiles(
        predict_tiles, (image,), tile_size, overlap=overlap, scale=task.scale, is_padded=is_padded
    )
