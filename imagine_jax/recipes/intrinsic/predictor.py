"""Decomposing a linear image of any size into albedo and shading, whose product is the image."""

import numpy as np

from imagine_jax.image.batching import map_pixels
from imagine_jax.image.conversion import (
    append_alpha,
    convert_channels,
    get_array_namespace,
    split_alpha,
    validate_image,
)
from imagine_jax.image.resampling import Image, resample_masked
from imagine_jax.image.tracing import run_if
from imagine_jax.imagination import intrinsic
from imagine_jax.inference.adversarial.generator import build_generator_predictor
from imagine_jax.inference.adversarial.linear_light import (
    WORKING_SIZE_PX,
    build_shading_upsampler,
    divide_by_shading,
    downsample_light,
    find_valid_pixels,
    predict_log_shading,
)
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork
from imagine_jax.inference.signature import Field, Signature, get_image_shape, get_mask_shape
from imagine_jax.inference.streaming import ChunkStream, stream_rows
from imagine_jax.io import codecs
from imagine_jax.io.masks import VALID_REGION, convert_mask
from imagine_jax.recipes.intrinsic.uncertainty import UNCERTAINTY
from imagine_jax.recipes.user_modules import get_sampling_error
from imagine_jax.storage.saved_model import SavedModel


def get_signature(model: SavedModel, linear: bool = False) -> Signature:
    """Return the signature of `model`. Its files are in sRGB, unless `linear` is true."""
    image = Field(codecs.IMAGE if linear else codecs.SRGB_IMAGE, get_image_shape, rank=3)
    valid = Field(codecs.VALID_REGION, get_mask_shape, is_optional=True, rank=2)
    inputs, outputs = {"image": image, "valid": valid}, {"albedo": image, "shading": image}
    return Signature(
        inputs, outputs, sampling_error=get_sampling_error(model), uncertainty=UNCERTAINTY
    )


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, whose metadata may override the `working_size`.

    Black pixels get black layers. Other pixels outside `valid` get a shading of 1.
    """
    tile_size = model.metadata["side"]
    working_size = model.metadata.get("working_size", WORKING_SIZE_PX)

    def predict_example(run_network: RunNetwork, inputs: Arrays) -> ChunkStream:
        image = validate_image(inputs["image"])
        (colours, alpha), valid = split_alpha(image), find_valid_pixels(image)
        if inputs.get("valid") is not None:
            valid &= convert_mask(inputs["valid"], VALID_REGION, image)[..., None]
        light, coarse_valid = downsample_light(colours, valid, working_size)
        rgb_light = convert_channels(light, 3)
        coarse = run_if(
            valid.any(),
            lambda: predict_log_shading(run_network, tile_size, rgb_light, coarse_valid),
            get_array_namespace(image).zeros(coarse_valid.shape, np.float32),
        )

        def upsample_bilinear(rows: slice) -> Image:
            return resample_masked(coarse, coarse_valid, len(image), image.shape[1], rows)[0]

        upsample_log_shading = (
            build_shading_upsampler(coarse, light, coarse_valid, colours)
            if model.config["edges"]["upsample"] and light.shape != colours.shape
            else upsample_bilinear
        )

        def compute_layers(rows: slice) -> Arrays:
            log_shading = upsample_log_shading(rows)
            layers = map_pixels(divide_by_shading, colours[rows], log_shading, valid[rows])
            return {name: append_alpha(layer, alpha[rows]) for name, layer in layers.items()}

        return stream_rows(compute_layers, image)

    task = intrinsic.build_intrinsic_task(model.config["plain"])
    return build_generator_predictor(model, task, predict_example)
