"""DINOv2 (Oquab and others, 2024): a frozen vision transformer that describes image patches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import linen as nn
from jaxtyping import Array, Float, PyTree

from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import is_cpu_backend

# The number of evenly spaced blocks whose outputs are returned. The last is the final block.
LEVEL_COUNT = 4
PATCH_PX = 14
# At this limit, the attention scores of one head take 1 GiB.
MAX_PATCH_COUNT = 128 * 128
# The statistics of ImageNet, with which the published models were trained.
_PIXEL_MEAN, _PIXEL_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
# The parameter of the cubic convolution kernel in PyTorch. `jax.image.resize` uses -0.5.
_CUBIC_SHARPNESS = -0.75
# The entries of a `transformers` config that select a variant, each with the only supported value.
_SUPPORTED_VARIANT = {
    "model_type": "dinov2",
    "use_swiglu_ffn": False,
    "patch_size": PATCH_PX,
    "num_channels": 3,
    "hidden_act": "gelu",
    "qkv_bias": True,
    "layer_norm_eps": 1e-6,
}

_LayerNorm = partial(nn.LayerNorm, epsilon=1e-6, use_fast_variance=False)


class Features(NamedTuple):
    """The description of one image. Every token has passed the final layer normalisation.

    Attributes:
        patches: The patch tokens after each of `LEVEL_COUNT` blocks: 3, 6, 9 and 12 of 12.
        class_token: The class token after the final block, which describes the whole image.
        attention: The weight of each patch in the class token's attention in the penultimate
            block, which marks the salient object better than the final one.
    """

    patches: Float[Array, "rows columns levels width"]
    class_token: Float[Array, " width"]
    attention: Float[Array, "rows columns heads"]


def _build_cubic_matrix(input_size: int, output_size: int) -> Float[np.ndarray, "output input"]:
    """Return the matrix of PyTorch's bicubic resampling, which has no antialiasing."""
    centres = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    indices = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance, sharpness = np.abs(indices - centres), _CUBIC_SHARPNESS
    weights = np.where(
        distance <= 1,
        ((sharpness + 2) * distance - sharpness - 3) * distance**2 + 1,
        sharpness * (((distance - 5) * distance + 8) * distance - 4),
    )
    matrix = np.zeros((output_size, input_size), np.float32)
    np.add.at(matrix, (np.arange(output_size)[:, None], indices.clip(0, input_size - 1)), weights)
    return matrix


class _Linear(nn.Module):
    """A dense layer with PyTorch's weight layout, so that loading transposes nothing."""

    width: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "n input"]) -> Float[Array, "n width"]:
        weight = self.param("weight", nn.initializers.zeros, (self.width, inputs.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return jnp.einsum("ni,oi->no", inputs, weight) + bias


class _Embedding(nn.Module):
    """The linear map from an image to its class token and patch tokens, with their positions."""

    width: int
    grid_size: int

    @nn.compact
    def __call__(self, image: Float[Array, "h w 3"]) -> Float[Array, "n width"]:
        rows, columns = (size // PATCH_PX for size in image.shape[:2])
        pixels = image[: rows * PATCH_PX, : columns * PATCH_PX]
        pixels = (pixels - _PIXEL_MEAN) / _PIXEL_STD
        patches = rearrange(pixels, "(r y) (q x) c -> (r q) (c y x)", y=PATCH_PX, x=PATCH_PX)
        grid_shape = self.grid_size, self.grid_size, self.width
        positions = jnp.einsum(
            "ry,qx,yxc->rqc",
            _build_cubic_matrix(self.grid_size, rows),
            _build_cubic_matrix(self.grid_size, columns),
            self.param("positions", nn.initializers.zeros, grid_shape),
        )
        tokens = _Linear(self.width, name="projection")(patches) + positions.reshape(-1, self.width)
        class_token = self.param("class_token", nn.initializers.zeros, (1, self.width))
        return jnp.vstack([class_token, tokens])


def _apply_head(head: Float[Array, "3 n c"]) -> tuple[Float[Array, "n c"], Float[Array, " n"]]:
    """Return the output for the queries, keys and values in `head`, and the first's weights."""
    queries, keys, values = head
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.T
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=1, keepdims=True)))
    totals = weights.sum(axis=1, keepdims=True)
    return weights @ values / totals, weights[0] / totals[0]


class _Block(nn.Module):
    """A pre-norm transformer block with layer scale."""

    head_count: int
    hidden_width: int

    @nn.compact
    def __call__(
        self, tokens: Float[Array, "n width"]
    ) -> tuple[Float[Array, "n width"], Float[Array, "heads n"]]:
        """Return the updated `tokens`, and the attention weights of the first."""
        width = tokens.shape[-1]
        projections = _Linear(3 * width, name="projection")(_LayerNorm(name="norm1")(tokens))
        heads = rearrange(projections, "n (part h c) -> h part n c", part=3, h=self.head_count)
        # One head's scores fit in a CPU's cache, and a loop compiles faster than unrolled heads.
        outputs, first_weights = (
            jax.lax.map(_apply_head, heads) if is_cpu_backend() else jax.vmap(_apply_head)(heads)
        )
        update = _Linear(width, name="output")(rearrange(outputs, "h n c -> n (h c)"))
        tokens += self.param("scale1", nn.initializers.ones, (width,)) * update
        hidden = _Linear(self.hidden_width, name="fc1")(_LayerNorm(name="norm2")(tokens))
        # This is the exact GELU. `nn.gelu` computes it with `erfc`, which is slower.
        update = _Linear(width, name="fc2")(0.5 * hidden * (1 + jax.lax.erf(hidden * 0.5**0.5)))
        tokens += self.param("scale2", nn.initializers.ones, (width,)) * update
        return tokens, first_weights


class _Readout(nn.Module):
    """The final normalisation, and the arrangement of tokens as `rows` by `columns` patches."""

    rows: int
    columns: int

    @nn.compact
    def __call__(
        self, levels: list[Float[Array, "n width"]], attention: Float[Array, "heads n"]
    ) -> Features:
        tokens = jnp.stack(list(map(_LayerNorm(name="norm"), levels)), axis=1)
        return Features(
            tokens[1:].reshape(self.rows, self.columns, LEVEL_COUNT, -1),
            tokens[0, -1],
            attention.T[1:].reshape(self.rows, self.columns, -1),
        )


class DINOv2(NamedTuple):
    """The sizes of the network. The defaults are those of `facebook/dinov2-small`.

    Attributes:
        width: The number of channels of a token.
        depth: The number of blocks.
        head_count: The number of attention heads.
        hidden_width: The number of hidden channels in each block's perceptron.
        grid_size: The number of rows and of columns of the learned position embeddings.
    """

    width: int = 384
    depth: int = 12
    head_count: int = 6
    hidden_width: int = 1536
    grid_size: int = 37


@jax.jit(static_argnums=0)
def _apply_module(module: nn.Module, params: PyTree, *inputs: PyTree) -> Any:
    return module.apply({"params": params}, *inputs)


def apply_dinov2(network: DINOv2, params: PyTree, image: Float[Any, "h w 3"]) -> Features:
    """Return the features of an RGB `image` in 0..1, from `network` with `params`.

    Pixels after the last whole patch are ignored. Outside `jax.jit`, all blocks share one compiled
    program, whereas an enclosing `jax.jit` compiles each of them.
    """
    _validate_image(image)
    embedding = _Embedding(network.width, network.grid_size)
    block, outputs = _Block(network.head_count, network.hidden_width), []
    tokens = _apply_module(embedding, params["embedding"], image)
    for index in range(network.depth):
        tokens, attention = _apply_module(block, params[f"block{index}"], tokens)
        outputs.append((tokens, attention))
    depths = (max(level * network.depth // LEVEL_COUNT, 1) for level in range(1, LEVEL_COUNT + 1))
    levels, attention = [outputs[depth - 1][0] for depth in depths], outputs[-2:][0][1]
    readout = _Readout(*(size // PATCH_PX for size in image.shape[:2]))
    features: Features = _apply_module(readout, params["readout"], levels, attention)
    return features


def _validate_image(image: Float[Any, "..."]) -> None:
    if image.shape[2:] != (3,) or not jnp.issubdtype(image.dtype, jnp.floating):
        raise InputError(
            f"the image has shape {image.shape} and dtype {image.dtype}; pass the backbone"
            " (height, width, 3) float32 values from 0 to 1"
        )
    height, width, _ = image.shape
    if not 1 <= (patch_count := (height // PATCH_PX) * (width // PATCH_PX)) <= MAX_PATCH_COUNT:
        raise InputError(
            f"a {width}x{height} image has {patch_count} patches of {PATCH_PX}x{PATCH_PX} pixels,"
            f" and the backbone takes 1 to {MAX_PATCH_COUNT}; resize the image"
        )


@dataclass(frozen=True)
class Backbone:
    """A network with its pretrained weights. Call it with an RGB image to get its `Features`.

    Attributes:
        name: The model's name on the Hugging Face Hub, or its absolute directory.
        sha256: The digest of its weights file.
        network: The architecture.
        params: The weights.
        revision: The commit on the Hub, or "" for a directory.
    """

    name: str
    sha256: str
    network: DINOv2
    params: PyTree = field(repr=False, compare=False)
    revision: str = ""

    def __call__(self, image: Float[Any, "h w 3"]) -> Features:
        return apply_dinov2(self.network, self.params, image)


def convert_config(config: Mapping[str, Any]) -> DINOv2:
    """Return the network for the `config` of a `Dinov2Model` of `transformers`."""
    for key, supported in _SUPPORTED_VARIANT.items():
        if (value := config.get(key, None if key == "model_type" else supported)) != supported:
            raise InputError(f"its {key} is {value!r}, and only {supported!r} is supported")

    def get_size(key: str) -> int:
        if not (isinstance(size := config.get(key), int) and size > 0):
            raise InputError(f"its {key} is {size!r}, which is not a positive integer")
        return size

    width, head_count = get_size("hidden_size"), get_size("num_attention_heads")
    if width % head_count:
        raise InputError(f"its hidden_size, {width}, is not a multiple of num_attention_heads")
    hidden_width, grid_size = get_size("mlp_ratio") * width, get_size("image_size") // PATCH_PX
    return DINOv2(width, get_size("num_hidden_layers"), head_count, hidden_width, grid_size)


def convert_tensors(network: DINOv2, tensors: Mapping[str, np.ndarray]) -> PyTree:
    """Return the float32 parameters of `network`, from the `tensors` of a `Dinov2Model`."""
    width, _, _, hidden_width, grid_size = network

    def get_tensor(name: str, *shape: int) -> np.ndarray:
        # A model with a classification head stores the same tensors under a prefix.
        tensor = tensors.get(name, tensors.get(f"dinov2.{name}"))
        if tensor is None or tensor.shape != shape:
            raise InputError(f"it has no floating-point tensor {name} of shape {shape}")
        return tensor.astype(np.float32, copy=False)

    def convert_linear(name: str, *shape: int) -> dict[str, np.ndarray]:
        weight = get_tensor(f"{name}.weight", *shape).reshape(shape[0], -1)
        return {"weight": weight, "bias": get_tensor(f"{name}.bias", shape[0])}

    def convert_norm(name: str) -> dict[str, np.ndarray]:
        scale, bias = (get_tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
        return {"scale": scale, "bias": bias}

    def convert_block(prefix: str) -> dict[str, Any]:
        names = (f"{prefix}.attention.attention.{x}" for x in ("query", "key", "value"))
        projections = (convert_linear(name, width, width) for name in names)
        return {
            "projection": jax.tree.map(lambda *parts: np.concatenate(parts), *projections),
            "output": convert_linear(f"{prefix}.attention.output.dense", width, width),
            "fc1": convert_linear(f"{prefix}.mlp.fc1", hidden_width, width),
            "fc2": convert_linear(f"{prefix}.mlp.fc2", width, hidden_width),
            **{f"norm{i}": convert_norm(f"{prefix}.norm{i}") for i in (1, 2)},
            **{f"scale{i}": get_tensor(f"{prefix}.layer_scale{i}.lambda1", width) for i in (1, 2)},
        }

    positions = get_tensor("embeddings.position_embeddings", 1, 1 + grid_size**2, width)[0]
    embedding = {
        "projection": convert_linear(
            "embeddings.patch_embeddings.projection", width, 3, PATCH_PX, PATCH_PX
        ),
        "class_token": get_tensor("embeddings.cls_token", 1, 1, width)[0] + positions[:1],
        "positions": positions[1:].reshape(grid_size, grid_size, width),
    }
    return {
        "embedding": embedding,
        **{f"block{i}": convert_block(f"encoder.layer.{i}") for i in range(network.depth)},
        "readout": {"norm": convert_norm("layernorm")},
    }
