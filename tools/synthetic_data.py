"""Generated photos, digits, probabilities, meshes and videos, as inputs for the other tools."""

import gzip
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import safetensors.numpy
import trimesh
from scipy import ndimage, special

from imagine_jax.io.atomic import write_atomically
from imagine_jax.io.images import DecodedImage, encode_png, resize_image
from imagine_jax.io.videos import FrameMetadata, open_video_writer

FRAME_RATE = Fraction(24)


def write_png(path: Path, pixels: np.ndarray) -> None:
    """Write the integer `pixels`, of shape `(h, w, c)`, to `path`, creating its directory."""
    write_atomically(path, encode_png(DecodedImage(pixels)))


def write_video(path: Path, frames: Iterable[np.ndarray]) -> None:
    """Write the 8-bit RGB `frames` to an MP4 at `path`."""
    with open_video_writer(path) as write_frame:
        for index, frame in enumerate(frames):
            write_frame(frame, FrameMetadata(index / FRAME_RATE, FRAME_RATE))


def write_photos(directory: Path, count: int, size: int) -> Path:
    """Write `count` smooth random images of `size` by `size` with noise, and return `directory`.

    Files that already exist are kept.
    """

    def write_photo(seed: int) -> None:
        path = directory / f"{seed // 1000}" / f"{seed}.png"
        if not path.exists():
            rng = np.random.default_rng(seed)
            smooth = resize_image(rng.integers(248, size=(6, 6, 3), dtype=np.uint8), size, size)
            noise = rng.integers(8, size=(size, size, 1), dtype=np.uint8)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_png(DecodedImage(smooth + noise)))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_photo, range(count)))
    return directory


def make_noisy_torus(vertex_count: int) -> trimesh.Trimesh:
    """Return a torus with about `vertex_count` vertices, and noise of 0.2 edge lengths."""
    section_count = round((vertex_count / 2) ** 0.5)
    mesh = trimesh.creation.torus(2, 1, 2 * section_count, section_count)
    mesh.vertices = np.random.default_rng(0).normal(mesh.vertices, 0.2 * 2 * np.pi / section_count)
    return mesh


def make_probabilities(shape: Sequence[int], label_count: int, seed: int) -> np.ndarray:
    """Return smooth class probabilities with noise, as `(*shape, label_count)`, from `seed`."""
    rng = np.random.default_rng(seed)
    coarse = rng.standard_normal((label_count, *[8] * len(shape)), np.float32)
    smooth = np.stack([ndimage.zoom(x, np.divide(shape, 8), order=1) for x in coarse], axis=-1)
    return special.softmax(3 * smooth + rng.standard_normal(smooth.shape, np.float32) / 2, -1)


def write_digits(data_directory: Path) -> Path:
    """Write random block patterns as MNIST's four files, in `data_directory/mnist`."""
    rng = np.random.default_rng(0)
    (data_directory / "mnist").mkdir(parents=True)
    for split, count in (("train", 30_000), ("t10k", 100)):
        images = rng.integers(256, size=(count, 7, 7), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
        labels = np.uint8(np.arange(count) % 10)
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            content = gzip.compress(header + array.tobytes(), compresslevel=1)
            (data_directory / "mnist" / f"{split}-{name}-ubyte.gz").write_bytes(content)
    return data_directory


def write_random_backbone(
    directory: Path, seed: int = 0, width: int = 16, depth: int = 2, head_count: int = 2
) -> Path:
    """Write a DINOv2 with random weights as `transformers` saves one; return its `directory`."""
    rng, tensors, grid_size = np.random.default_rng(seed), {}, 5

    def add_tensor(name: str, *shape: int, mean: float = 0, deviation: float = 0.2) -> None:
        tensors[name] = rng.normal(mean, deviation, shape).astype(np.float32)

    def add_layer(name: str, *shape: int) -> None:
        """Add a linear layer with weights of `shape`, or a normalisation if it has one axis."""
        deviation = np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.2
        add_tensor(f"{name}.weight", *shape, mean=len(shape) == 1, deviation=deviation)
        add_tensor(f"{name}.bias", shape[0])

    add_tensor("embeddings.cls_token", 1, 1, width)
    add_tensor("embeddings.mask_token", 1, width)
    add_tensor("embeddings.position_embeddings", 1, 1 + grid_size**2, width)
    add_layer("embeddings.patch_embeddings.projection", width, 3, 14, 14)
    add_layer("layernorm", width)
    for prefix in (f"encoder.layer.{index}" for index in range(depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            add_layer(f"{prefix}.attention.{name}", width, width)
        add_layer(f"{prefix}.mlp.fc1", 4 * width, width)
        add_layer(f"{prefix}.mlp.fc2", width, 4 * width)
        for number in (1, 2):
            add_layer(f"{prefix}.norm{number}", width)
            add_tensor(f"{prefix}.layer_scale{number}.lambda1", width, mean=0.5)
    config = {
        "model_type": "dinov2",
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": head_count,
        "mlp_ratio": 4,
        "image_size": 14 * grid_size,
        "patch_size": 14,
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory
