"""Exporting a trained model as one `jax.export` program, which runs without this package."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import jax
import numpy as np

from imagine_jax.errors import InputError, format_error
from imagine_jax.inference.predictor import bind_predictor
from imagine_jax.io.images import MAX_MEGAPIXELS
from imagine_jax.recipes.model import Model

PLATFORMS = ("cpu", "cuda", "tpu")


def export(
    model: Model,
    size: tuple[int, int] | None = None,
    channels: int | None = None,
    optional: Collection[str] = (),
    batch: bool = False,
) -> bytes:
    """Serialise the whole prediction for inputs of one shape, with the weights.

    Args:
        model: A model from `load`.
        size: The height and width of the inputs; by default, those of the training images. For a
            measurement that is not an image, they are those of the layers over the task's `scale`.
        channels: The image's channel count, 1 to 4; by default, that of the training images.
        optional: The optional inputs of `model` that the program takes.
        batch: Whether every input and output has a leading batch axis of symbolic length.

    Returns:
        The bytes for `jax.export.deserialize`.
    """
    config = model.saved.config
    if not all(field.get_shape for field in model.signature.inputs.values()):
        raise InputError(
            f"`{config['recipe']}` cannot be exported, since part of its work is outside JAX; use"
            " `imagine_jax.load`"
        )
    if "adapt" in config and config["adapt"]["steps"]:
        raise InputError("adaptation cannot be exported; export with --adapt=0")
    input_shapes = _get_input_shapes(model, size, channels, optional)
    if batch:
        (batch_size,) = jax.export.symbolic_shape("batch")
        input_shapes = {n: x.update(shape=(batch_size, *x.shape)) for n, x in input_shapes.items()}
    predict = bind_predictor(model.predictor)

    def imagine_jax_model(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        # Unlike `vmap`, a loop keeps the branches that skip work, and the memory of one example.
        return jax.lax.map(lambda x: predict(**x), inputs) if batch else predict(**inputs)

    # Accelerators would otherwise round products to 10 bits or fewer.
    with jax.default_matmul_precision("highest"), _omit_source_paths():
        export_function = jax.export.export(jax.jit(imagine_jax_model), platforms=PLATFORMS)
        try:
            return bytes(export_function(**input_shapes).serialize())
        except InputError:
            raise
        except (NotImplementedError, ValueError, jax.errors.JAXTypeError) as error:
            raise InputError(
                f"this model cannot be exported ({format_error(error)[:300]}); all its functions"
                " must be plain JAX, without callbacks"
            ) from error


def is_export(content: bytes) -> bool:
    """Return whether `content` is a result of `export`."""
    try:
        return jax.export.deserialize(bytearray(content)).fun_name == "imagine_jax_model"
    except Exception:  # FlatBuffers does not validate its input, so any exception is possible.
        return False


def _get_input_shapes(
    model: Model, size: tuple[int, int] | None, channels: int | None, optional: Collection[str]
) -> dict[str, jax.ShapeDtypeStruct]:
    signature, (config, metadata, _) = model.signature, model.saved
    config_size = config.get("size", config.get("crop", 0))
    training_size = metadata.get("size", config_size) // signature.scale
    if size is None and not training_size:
        raise InputError("this model has no default size; add --size=WIDTHxHEIGHT")
    height, width = (training_size, training_size) if size is None else size
    if min(height, width) < 1 or height * width > MAX_MEGAPIXELS * 10**6:
        raise InputError(
            f"cannot export for {width}x{height}; choose from 1x1 to {MAX_MEGAPIXELS} megapixels"
        )
    if channels is None:
        channels = metadata.get("channels", 3)
    elif measurement_name := getattr(config.get("task"), "measurement", ""):
        raise InputError(f"the task sets the shape of `{measurement_name}`; leave out --channels")
    elif not 1 <= channels <= 4:
        raise InputError(f"cannot export for {channels} channels; choose from 1 to 4")
    optional_names = [name for name, field in signature.inputs.items() if field.is_optional]
    if unknown_names := sorted(set(optional) - set(optional_names)):
        raise InputError(f"this model's optional inputs are {optional_names}, not {unknown_names}")
    return {
        name: field.get_shape(height, width, channels)
        for name, field in signature.inputs.items()
        if field.get_shape and (name in optional or not field.is_optional)
    }


_JAX_CONFIG_LOCK = threading.Lock()


@contextmanager
def _omit_source_paths() -> Iterator[None]:
    """Stop JAX from recording each operation's traceback, which holds the user's file paths."""
    option = "jax_traceback_in_locations_limit"
    with _JAX_CONFIG_LOCK:  # The option is global, so another thread must not restore it meanwhile.
        previous_value = jax.config.values[option]
        jax.config.update(option, 0)
        try:
            yield
        finally:
            jax.config.update(option, previous_value)
