"""Segmenting an image of any size."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from skimage.segmentation import slic

from imagine_jax.dinov2 import PATCH_PX, Backbone
from imagine_jax.image.conversion import convert_channels, split_alpha, validate_image
from imagine_jax.image.resampling import average_pool, resample_image
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork, bind_network, create_key
from imagine_jax.inference.streaming import ChunkStream, stream_rows
from imagine_jax.models.segmenter import OUTPUT_STRIDE, PATCH_STRIDE, Segmenter, SegmenterInput
from imagine_jax.storage.backbones import load_model_backbone
from imagine_jax.storage.saved_model import SavedModel, unflatten_arrays

# The kernels grow with the square of the area, so the area is at most this multiple of `size**2`.
_MAX_RELATIVE_AREA = 4
_PADDING_MULTIPLE_PX = 24
_SUPERPIXEL_SIZE_PX = 12
_SLIC_COMPACTNESS, _SLIC_ITERATIONS = 12, 3
# A backbone's input has one of these aspect ratios, so that few shapes are compiled.
_ASPECT_RATIOS = np.sqrt([1, 2, 4, 8])
# The segmenter uses the features of this many levels of a backbone, counted from its output.
_BACKBONE_LEVEL_COUNT = 2


def build_segmenter_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, which is a run of `segment`."""
    label_count = len(model.metadata["classes"]["shares"])
    network = Segmenter(labels=label_count, **model.config["network"])
    backbone = load_model_backbone(model.config, model.metadata)

    def predict_example(run_network: RunNetwork, inputs: Arrays, key: PRNGKeyArray) -> ChunkStream:
        image = inputs["image"]
        coarse = _predict_coarse(model, backbone, run_network, image)

        def upsample_rows(rows: slice) -> Arrays:
            probabilities = resample_image(coarse, len(image), image.shape[1], rows)
            return {"probabilities": probabilities, "labels": probabilities.argmax(axis=-1)}

        return stream_rows(upsample_rows, image)

    return Predictor(
        unflatten_arrays(model.arrays)["learned"],
        lambda params, inputs, key: _compute_probabilities(network, params, inputs),
        predict_example,
    )


def build_coarse_segmenter(model: SavedModel) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from an image to the probabilities of `model`, before upsampling."""
    run_network = bind_network(build_segmenter_predictor(model), create_key())
    backbone = load_model_backbone(model.config, model.metadata)
    return partial(_predict_coarse, model, backbone, run_network)


def compute_working_size(image: np.ndarray, size: int) -> tuple[int, int]:
    """Return the height and width of the network's input for `image`; the shorter is `size`."""
    height, width = image.shape[:2]
    scale = size / min(height, width)
    scale *= min(_MAX_RELATIVE_AREA * min(height, width) / max(height, width), 1) ** 0.5
    height, width = (
        OUTPUT_STRIDE * min(max(round(n * scale / OUTPUT_STRIDE), 1), 4 * _MAX_RELATIVE_AREA * size)
        for n in (height, width)
    )
    return height, width


def count_patches(size: int) -> int:
    """Return the number of a backbone's patches that is nearest to `size` pixels, at least 1."""
    return max(round(size / PATCH_PX), 1)


def compute_patch_grid(image: np.ndarray, size: int) -> tuple[int, int]:
    """Return the rows and columns of patches for `image`; the fewer cover about `size` pixels."""
    height, width = image.shape[:2]
    image_ratio = max(height, width) / min(height, width)
    ratio = _ASPECT_RATIOS[np.abs(np.log(_ASPECT_RATIOS / image_ratio)).argmin()]
    grid = count_patches(size), round(count_patches(size) * float(ratio))
    return grid if height <= width else grid[::-1]


def compute_backbone_inputs(
    backbone: Backbone, colours: Float[np.ndarray, "h w _"], grid: tuple[int, int]
) -> tuple[Float[np.ndarray, "_ _ 3"], Float[np.ndarray, "rows columns channels"]]:
    """Return the `image` and `patches` of a `SegmenterInput` for `colours`, stretched to `grid`."""
    image, backbone_image = (
        convert_channels(resample_image(colours, stride * grid[0], stride * grid[1]), 3)
        for stride in (PATCH_STRIDE, PATCH_PX)
    )
    levels = np.asarray(backbone(backbone_image).patches)[:, :, -_BACKBONE_LEVEL_COUNT:]
    return image, levels.reshape(*grid, -1)


def count_max_superpixels(height: int, width: int) -> int:
    """Return an upper bound on the superpixel count of an image of `height` and `width`."""
    return -(-height // _SUPERPIXEL_SIZE_PX) * -(-width // _SUPERPIXEL_SIZE_PX)


def compute_superpixels(image: Float[np.ndarray, "h w 3"]) -> Int[np.ndarray, "h/2 w/2"]:
    """Return the SLIC superpixel indices of `image`, from 0.

    A superpixel may be disconnected, which suits thin structures.
    """
    height, width, _ = image.shape
    return slic(
        average_pool(image, OUTPUT_STRIDE),
        height * width / _SUPERPIXEL_SIZE_PX**2,
        _SLIC_COMPACTNESS,
        _SLIC_ITERATIONS,
        enforce_connectivity=False,
        start_label=0,
    ).astype(np.int32)


@jax.jit(static_argnums=0)
def _compute_probabilities(network: Segmenter, params: PyTree, inputs: SegmenterInput) -> Array:
    segment_count = count_max_superpixels(*inputs.image.shape[:2])
    return jax.nn.softmax(network.apply({"params": params}, inputs, segment_count))  # type: ignore[arg-type]


def _predict_coarse(
    model: SavedModel, backbone: Backbone | None, run_network: RunNetwork, image: np.ndarray
) -> Float[np.ndarray, "_ _ labels"]:
    colours, alpha = split_alpha(validate_image(image))
    colours = colours * (alpha > 0) if alpha.size else colours
    size, patches = model.metadata["size"], None
    if backbone:
        grid = compute_patch_grid(colours, size)
        image, patches = compute_backbone_inputs(backbone, colours, grid)
        height, width, _ = image.shape
    else:
        height, width = compute_working_size(colours, size)
        padding = [*((0, -n % _PADDING_MULTIPLE_PX) for n in (height, width)), (0, 0)]
        image = convert_channels(resample_image(colours, height, width), 3)
        image = np.pad(image, padding, "symmetric")
    segments = np.zeros([n // OUTPUT_STRIDE for n in image.shape[:2]], np.int32)
    if model.config["network"]["inception"]:
        segments = compute_superpixels(image)
    row_range = np.array([0, len(image) / height], np.float32)
    inputs = SegmenterInput(image, segments, row_range, patches)  # type: ignore[arg-type]
    return np.asarray(run_network(inputs))[: height // OUTPUT_STRIDE, : width // OUTPUT_STRIDE]
