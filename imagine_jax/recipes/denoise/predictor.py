"""Denoising an image of any size."""

from functools import partial

import numpy as np

from imagine_jax.image.conversion import (
    append_alpha,
    convert_channels,
    get_array_namespace,
    split_alpha,
    validate_image,
)
from imagine_jax.image.resampling import fill_from_pyramid
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork
from imagine_jax.inference.signature import IMAGE_FIELD, Signature
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.tiling import apply_in_tiles
from imagine_jax.storage.saved_model import SavedModel

_TILE_PX, _OVERLAP_PX = 176, 12
# Brightness and two colour differences. The rows are orthonormal, so the noise level is unchanged.
_OPPONENT = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype("f4")


def get_signature(model: SavedModel) -> Signature:
    """Return the signature of `model`."""
    return Signature({"image": IMAGE_FIELD}, {"image": IMAGE_FIELD})


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`."""
    # These import Flax, which is slow and which `get_signature` does not need.
    from imagine_jax.inference.restoration.restorer import build_restoration_predictor
    from imagine_jax.models.denoiser import DENOISING

    predict_example = partial(_denoise_image, model.metadata["channels"])
    return build_restoration_predictor(model, DENOISING, predict_example)


def _denoise_image(network_channels: int, run_network: RunNetwork, inputs: Arrays) -> ChunkStream:
    image = inputs["image"]
    colours, alpha = split_alpha(validate_image(image))
    xp, channel_count = get_array_namespace(colours), colours.shape[-1]
    if alpha.size:
        colours = fill_from_pyramid(xp.where(alpha > 0, colours, 0), alpha > 0)
    # The noise of three equal channels is not independent.
    is_grey = channel_count == 1 or (xp is np and not np.ptp(colours, axis=-1).any())

    def restore_channels(rows: slice, denoised: np.ndarray) -> Arrays:
        denoised = convert_channels(denoised.clip(0, 1), channel_count)
        if alpha.size:
            denoised = xp.where(alpha[rows] > 0, denoised, image[rows, :, :channel_count])
        return {"image": append_alpha(denoised, alpha[rows])}

    denoise_tile = partial(_denoise_tile, run_network, network_channels)
    noisy = colours[..., :1] if is_grey else colours
    stream = apply_in_tiles(denoise_tile, (noisy,), _TILE_PX, overlap=_OVERLAP_PX, is_batched=False)
    return stream.map(restore_channels)


def _denoise_tile(run_network: RunNetwork, network_channels: int, noisy: np.ndarray) -> np.ndarray:
    xp, channel_count = get_array_namespace(noisy), noisy.shape[-1]
    if channel_count <= network_channels:
        denoised = run_network(convert_channels(noisy, network_channels))
        return convert_channels(xp.asarray(denoised), channel_count)
    planes = xp.einsum("hwc,kc->khw", noisy, _OPPONENT)[..., None]
    # Centre each plane in the range of values that the grey network was trained on.
    offsets = 0.5 - planes.mean(axis=(1, 2), keepdims=True)
    denoised = xp.stack([run_network(plane) for plane in planes + offsets]) - offsets
    return xp.einsum("khw,kc->hwc", denoised[..., 0], _OPPONENT)
