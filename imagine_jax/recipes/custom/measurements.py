"""Running the generator of a general task on one measurement, whole or in tiles."""

import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.imagination import Task, locality
from imagine_jax.imagination.task import Size
from imagine_jax.inference.adversarial.generator import GeneratorBatch
from imagine_jax.inference.adversarial.wrapping import predict_with_wrapping
from imagine_jax.inference.predictor import Arrays, RunNetwork
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.tiling import apply_in_tiles
from imagine_jax.io import images, numeric_files
from imagine_jax.recipes.custom import shapes
from imagine_jax.recipes.custom.signature import describe_measurement
from imagine_jax.runtime.xla import is_traced
from imagine_jax.storage.saved_model import SavedModel

# In pixels of the layers.
_TILE_OVERLAP = 32


def invert_measurement(
    run_network: RunNetwork,
    model: SavedModel,
    task: Task,
    measurement: np.ndarray,
    parameters: Arrays,
) -> tuple[ChunkStream, Size]:
    """Return the concatenated layers of `task` for `measurement`, and their size.

    The shape of `measurement` is checked against the validated `parameters` before it is read.
    """
    expected = describe_measurement(model, task)
    measurement = numeric_files.match_rank(measurement, expected.shape)
    infer_size = _infer_tiled_size if model.metadata["local"] else _infer_untiled_size
    size = infer_size(model, task, measurement.shape, parameters)
    if task.measurement and not is_traced(measurement):
        measurement = numeric_files.convert_numbers(measurement, task.input_name, expected.dtype)
    margin = _choose_margin(model, task, parameters, is_traced(measurement))

    def predict_batch(
        batch: np.ndarray, visible: np.ndarray, size: Size | None = None
    ) -> np.ndarray:
        repeated = {
            name: get_array_namespace(x).broadcast_to(x, (len(batch), *x.shape))
            for name, x in parameters.items()
        }
        layers = run_network(GeneratorBatch(batch, visible, repeated, size, margin))
        xp = get_array_namespace(*layers.values())
        channels: np.ndarray = xp.concatenate([layers[x.name] for x in task.layers], axis=-1)
        if not is_traced(channels) and np.isnan(channels).any():
            names = ", ".join(f"`{name}`" for name in (task.input_name, *parameters))
            raise InputError(f"the result is NaN; check the values and the units of {names}")
        return channels

    def predict_tiles(image: np.ndarray) -> ChunkStream:
        tile_size = _choose_tile_size(model, task, min(image.shape[:2]))
        return apply_in_tiles(
            predict_batch,
            (image, _create_visible_mask(image)),
            tile_size,
            overlap=min(-(-_TILE_OVERLAP // task.scale), tile_size // 2),
            scale=task.scale,
            # A mirrored blur is another blur, and invisible padding slows data consistency.
            is_padded=False,
        )

    if not model.metadata["local"]:
        (channels,) = predict_batch(
            measurement[None], _create_visible_mask(measurement)[None], size
        )
        return ChunkStream.from_arrays(channels), size
    return predict_with_wrapping(predict_tiles, measurement, 2 * margin, task.scale), size


def _create_visible_mask(measurement: np.ndarray) -> np.ndarray:
    xp = get_array_namespace(measurement)
    return xp.broadcast_to(True, (*measurement.shape[:-1], 1))


def _infer_tiled_size(
    model: SavedModel, task: Task, shape: shapes.Shape, parameters: Arrays
) -> Size:
    training_size = (model.metadata["size"],) * 2
    expected = shapes.compute_input_shapes(task, training_size, parameters)[task.input_name].shape
    if expected != describe_measurement(model, task).shape:
        raise InputError(
            f"with {shapes.format_shapes(parameters)}, the task's render gives the shape {expected}"
            " in place of the one in training, so it cannot be tiled; check these shapes"
        )
    if shape[2:] != expected[2:]:
        raise InputError(
            f"`{task.input_name}` has shape {shape}; pass (height, width, {expected[-1]})"
        )
    height, width = shape[0] * task.scale, shape[1] * task.scale
    images.check_size(width, height, images.MAX_RESULT_MEGAPIXELS)
    return height, width


def _infer_untiled_size(
    model: SavedModel, task: Task, shape: shapes.Shape, parameters: Arrays
) -> Size:
    training_size = model.metadata["size"]
    size = shapes.infer_layer_size(task, training_size, shape, parameters)
    cause = (
        f"`{task.input_name}` of shape {shape} implies {shapes.format_size(size)} layers, but the"
        " task's render is not local"
    )
    if size != (training_size, training_size) and not model.config["any_size"]:
        raise InputError(
            f"{cause}, so the model may be wrong at any size other than its training size"
            f" {training_size}x{training_size}; train with --config.size and --config.crop at this"
            " size, or accept that with --config.any_size (in Python, set `any_size` in the"
            " config of `load`)"
        )
    if size[0] * size[1] > shapes.MAX_UNTILED_SIZE**2:
        raise InputError(
            f"{cause}, so they cannot be tiled; pass a measurement of at most"
            f" {shapes.MAX_UNTILED_SIZE}x{shapes.MAX_UNTILED_SIZE} pixels"
        )
    return size


def _choose_margin(model: SavedModel, task: Task, parameters: Arrays, is_export: bool) -> int:
    """Return the margin of training, or a larger one if the given `parameters` reach further."""
    margin: int = model.metadata["margin"]
    if is_export or not (model.metadata["local"] and parameters):
        return margin
    if (reach := locality.measure_reach(task, parameters)) > locality.MAX_REACH:
        raise InputError(
            f"with {shapes.format_shapes(parameters) or 'these parameters'}, the task's render"
            f" spreads a pixel over more than {locality.MAX_REACH} pixels, so it cannot be tiled;"
            " downsample the inputs"
        )
    return max(margin, locality.compute_margin(reach))


def _choose_tile_size(model: SavedModel, task: Task, extent: int) -> int:
    """Return `config.tile` if it fits in `extent`, or else a doubling of the training size.

    Measurements of mixed sizes then compile few shapes.
    """
    tile_size: int = model.metadata["side"]
    limit = max(model.config["tile"] // task.scale, tile_size)
    while tile_size < limit and min(2 * tile_size, limit) <= extent:
        tile_size = min(2 * tile_size, limit)
    return tile_size
