"""The inputs and outputs of a task's model, and the validation of a general task's inputs."""

from functools import partial

import jax
import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import dequantise_image, validate_image_shape
from imagine_jax.imagination import Task
from imagine_jax.imagination.probing import MAX_IMAGE_MAGNITUDE
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.signature import IMAGE_FIELD, Field, Signature
from imagine_jax.io import codecs, numeric_files
from imagine_jax.recipes.custom.parameters import list_parameters
from imagine_jax.recipes.custom.shapes import compute_input_shapes
from imagine_jax.runtime.xla import is_traced
from imagine_jax.storage.saved_model import SavedModel


def build_signature(model: SavedModel, task: Task) -> Signature:
    """Return the signature of `model`: the measurement and parameters of `task`, and its layers."""
    if not task.is_general:
        outputs = {layer.name: IMAGE_FIELD for layer in task.layers}
        return Signature({"image": IMAGE_FIELD}, outputs, scale=task.scale)
    is_image, shape = not task.measurement, describe_measurement(model, task).shape
    inputs = {
        task.input_name: Field(
            numeric_files.create_measurement_codec(is_image),
            partial(_get_input_shape, task, task.input_name),
            rank=len(shape),
            drops_unit_axis=not is_image and shape[-1:] != (1,),
        )
    }
    for parameter in list_parameters(task, model.metadata["size"]):
        inputs[parameter.name] = Field(
            codecs.Codec(numeric_files.SUFFIXES, parameter.decode_file),
            partial(_get_input_shape, task, parameter.name),
            is_aligned=False,
            rank=len(parameter.shape),
            validate_numbers=parameter.validate,
        )
    layer_codecs = {
        x.name: numeric_files.create_layer_codec(
            x.name, x.channels, x.value_range, x.is_image, is_image
        )
        for x in task.layers
    }
    outputs = {name: Field(codec, is_aligned=False, rank=3) for name, codec in layer_codecs.items()}
    return Signature(inputs, outputs, scale=task.scale)


def describe_measurement(model: SavedModel, task: Task) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of a measurement of the general `task`, as `model` was trained."""
    return compute_input_shapes(task, (model.metadata["size"],) * 2)[task.input_name]


def validate_parameters(model: SavedModel, task: Task, inputs: Arrays) -> Arrays:
    """Return the parameters of `task` in `inputs`, with the ranks and dtypes of `model`."""
    parameters = list_parameters(task, model.metadata["size"]) if task.sample_parameters else []
    return {
        x.name: inputs[x.name] if is_traced(inputs[x.name]) else x.validate(inputs[x.name])
        for x in parameters
    }


def validate_measured_image(image: np.ndarray, channel_count: int) -> np.ndarray:
    """Return `image`, which is on a scale of 0..1, as unclipped float32 with a channel axis.

    `channel_count` is that of the task's render, and identifies a leading channel axis.
    """
    if is_traced(image):
        return image
    image = numeric_files.move_channels_last(image, channel_count)
    validate_image_shape(image)
    if image.dtype.name in ("uint8", "uint16"):
        return dequantise_image(image)
    image = numeric_files.convert_numbers(image, "image", np.float32)
    if abs(mean := image.mean()) > MAX_IMAGE_MAGNITUDE:
        raise InputError(
            f"`image` has a mean of {mean:.4g}; pass values on a scale of 0 (black) to 1 (white)"
        )
    return image


def _get_input_shape(
    task: Task, name: str, height: int, width: int, channel_count: int
) -> jax.ShapeDtypeStruct:
    """Return the shape of the input `name`, for layers of `task.scale` times `height`, `width`."""
    shape = compute_input_shapes(task, (height * task.scale, width * task.scale))[name]
    if name == task.input_name and not task.measurement:
        return shape.update(shape=(*shape.shape[:2], channel_count))
    return shape
