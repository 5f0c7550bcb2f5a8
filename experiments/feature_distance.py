"""The feature distance of in-painting: a Fréchet distance between ResNet-18 features in holes.

It depends on the number of features, so only distances from the same holes are comparable. The
weights are a 47 MB download from Hugging Face, and nothing in the package is trained on them.
"""

from collections.abc import Mapping
from functools import cache

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Bool, Float
from safetensors.numpy import load_file

REPOSITORY, REVISION = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
IMAGENET_MEAN, IMAGENET_STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
# The stride of `layer2`.
CELL_PX = 8
_BATCH_NORM_EPSILON = 1e-5
_BLOCK_STRIDES = {"layer1.0": 1, "layer1.1": 1, "layer2.0": 2, "layer2.1": 1}

Weights = Mapping[str, Array]


@cache
def load_weights() -> Weights:
    """Return the parameters of ResNet-18 up to `layer2`, by their PyTorch names."""
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
    prefixes = "conv1", "bn1", *_BLOCK_STRIDES
    return jax.device_put({name: x for name, x in weights.items() if name.startswith(prefixes)})


def _convolve_and_normalise(
    weights: Weights, x: Array, convolution_name: str, norm_name: str, stride: int = 1
) -> Array:
    """Apply a convolution and a batch normalisation in inference mode to the NHWC array `x`."""
    kernel = weights[f"{convolution_name}.weight"]
    padding = [(size // 2, size // 2) for size in kernel.shape[2:]]
    x = jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
        precision="highest",
    )
    mean, variance, scale, bias = (
        weights[f"{norm_name}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
    )
    return (x - mean) * jax.lax.rsqrt(variance + _BATCH_NORM_EPSILON) * scale + bias


@jax.jit
def compute_features(weights: Weights, image: Float[Array, "h w 3"]) -> Float[Array, "y x 128"]:
    """Return the output of `layer2` for an `image` with values in 0..1."""
    x = (image[None] - IMAGENET_MEAN) / IMAGENET_STD
    x = jax.nn.relu(_convolve_and_normalise(weights, x, "conv1", "bn1", stride=2))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block, stride in _BLOCK_STRIDES.items():
        y = _convolve_and_normalise(weights, x, f"{block}.conv1", f"{block}.bn1", stride)
        y = _convolve_and_normalise(weights, jax.nn.relu(y), f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            names = f"{block}.downsample.0", f"{block}.downsample.1"
            x = _convolve_and_normalise(weights, x, *names, stride)
        x = jax.nn.relu(x + y)
    return x[0]


def extract_hole_features(
    image: Float[np.ndarray, "h w 3"], hole: Bool[np.ndarray, "h w"]
) -> Float[np.ndarray, "n 128"]:
    """Return the features of `image` at the cells that have over half of their pixels in `hole`."""
    features = np.asarray(compute_features(load_weights(), np.float32(image)))
    row_count, column_count = features.shape[:2]
    padded = np.pad(hole, [(0, -size % CELL_PX) for size in hole.shape])
    coverage = padded.reshape(row_count, CELL_PX, column_count, CELL_PX).mean(axis=(1, 3))
    return features[coverage > 0.5]


def compute_frechet_distance(a: Float[np.ndarray, "n c"], b: Float[np.ndarray, "m c"]) -> float:
    """Return the squared Fréchet distance, as in FID, between Gaussians fitted to `a` and `b`."""
    a, b = np.float64(a), np.float64(b)
    covariance_a, covariance_b = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    # The eigenvalues of a product of two covariances are real and non-negative, up to rounding.
    root_trace = np.sqrt(np.linalg.eigvals(covariance_a @ covariance_b).real.clip(0)).sum()
    mean_term = np.sum((a.mean(axis=0) - b.mean(axis=0)) ** 2)
    return float(mean_term + np.trace(covariance_a + covariance_b) - 2 * root_trace)
