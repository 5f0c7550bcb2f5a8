"""Generated inputs for any model, as arrays and as files. No recipe was tuned on them."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from skimage import data
from synthetic_data import make_noisy_torus, write_png, write_video

import imagine_jax
from imagine_jax import recipes
from imagine_jax.image.conversion import dequantise_image, format_image_size, quantise_image
from imagine_jax.image.resampling import resample_image
from imagine_jax.io import codecs
from imagine_jax.io.images import resize_image
from imagine_jax.recipes.model import Model, untrained

# The sizes at scale 1. A scale multiplies the count of pixels, vertices, frames or files.
IMAGE_SIZE, VERTEX_COUNT, FRAME_COUNT = (480, 640), 10_000, 10
# The label count for a CRF that was not trained.
LABEL_COUNT = 5
# The scores of a smaller texture would depend too much on the seed.
_MIN_TEXTURE_PX = 256


class Workload(NamedTuple):
    """The inputs on which a model is run.

    Attributes:
        label: Describes their size.
        calls: The keyword arguments of each call of the model.
        example_path: The file of every call's input, for a model that accepts only one size.
    """

    label: str
    calls: list[dict[str, Any]]
    example_path: Path | None = None


def load_target(target: str) -> Model:
    """Return the model of `target`, which is a workdir or a recipe that needs no training."""
    if target in recipes.MODULES:
        return untrained(recipes.get_recipe(target).defaults())
    return imagine_jax.load(target)


def make_photo(height: int, width: int) -> np.ndarray:
    """Return a CC0 photo of `height` by `width`, with noise that limits its compression ratio."""
    noise = np.random.default_rng(0).integers(-2, 3, (height, width, 1), np.int16)
    pixels = resize_image(data.coffee(), height, width) + noise
    return dequantise_image(pixels.clip(0, 255).astype(np.uint8))


def _make_disc_mask(height: int, width: int) -> np.ndarray:
    y, x = np.ogrid[:height, :width]
    return np.hypot(y - height / 2, x - width / 2) < height / 6


def make_texture_example(scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a CC0 photo of gravel with `scale` times 512x512 pixels, and a central hole."""
    size = max(round(512 * scale**0.5), _MIN_TEXTURE_PX)
    pixels = np.pad(data.gravel(), (0, size), mode="reflect")[:size, :size, None]
    return dequantise_image(pixels.repeat(3, axis=-1)), _make_disc_mask(size, size)


def build_workload(model: Model, workdir: Path, scale: float) -> Workload:
    """Return inputs for `model` whose size is multiplied by `scale`.

    For a model that upsamples, `IMAGE_SIZE` is the size of the output. A model that accepts only
    one size receives the example in `workdir`, `scale` times.
    """
    input_names, metadata = model.signature.inputs.keys(), model.saved.metadata
    if not model.recipe.has_checkpoints:
        path = next(workdir.glob("example.*"))
        image = np.load(path) if path.suffix == ".npy" else codecs.IMAGE.decode(path).array
        label = f"{scale:g} of {format_image_size(image)}"
        return Workload(label, [{"image": image}] * round(scale), path)
    if "mesh" in input_names:
        mesh = make_noisy_torus(round(scale * VERTEX_COUNT))
        return Workload(f"{len(mesh.vertices):,} vertices", [{"mesh": mesh}])
    if "frames" in input_names:
        height, width = IMAGE_SIZE
        panorama = make_photo(height, width + 100)
        frame_indices = np.arange(max(round(scale * FRAME_COUNT), 3))
        offsets = (50 + 50 * np.sin(frame_indices / 12)).astype(int)
        frames = np.stack([panorama[:, offset : offset + width] for offset in offsets])
        inputs = {"frames": frames, "first": _make_disc_mask(height, width)}
        return Workload(f"{len(frames)} frames of {format_image_size(frames[0])}", [inputs])

    size = [round(length * scale**0.5) // model.signature.scale for length in IMAGE_SIZE]
    image = make_photo(*size)
    inputs = {"image": image}
    if "guide" in input_names:
        coarse = resample_image(image, *(length // model.saved.config["factor"] for length in size))
        inputs = {"values": coarse[..., : metadata.get("channels", 1)], "guide": image}
    if "hole" in input_names:
        inputs["hole"] = _make_disc_mask(*size)
    if "probabilities" in input_names:
        label_count = len(metadata["classes"]["shares"]) if metadata else LABEL_COUNT
        logits = 2 * np.random.default_rng(0).standard_normal((8, 8, label_count), np.float32)
        inputs["probabilities"] = resample_image(softmax(logits, -1), *size)
    return Workload(format_image_size(image), [inputs])


def _write_input(directory: Path, name: str, value: Any) -> Path:
    if name == "mesh":
        value.export(path := directory / "mesh.ply")
    elif name == "probabilities":
        np.save(path := directory / "probabilities.npy", value)
    elif name == "frames":
        write_video(path := directory / "clip.mp4", (quantise_image(x, np.uint8) for x in value))
    else:
        pixels = quantise_image(np.atleast_3d(value).astype(np.float32), np.uint8)
        write_png(path := directory / f"{name}.png", pixels)
    return path


def write_workload(workload: Workload, directory: Path) -> list[str]:
    """Write `workload` into `directory`, and return the matching arguments of `imagine apply`."""
    if example := workload.example_path:
        paths = (directory / f"{index}{example.suffix}" for index in range(len(workload.calls)))
        return [str(shutil.copy(example, path)) for path in paths]
    (_, primary_path), *paired_paths = (
        (name, _write_input(directory, name, value)) for name, value in workload.calls[0].items()
    )
    return [str(primary_path), *(f"--{name}={path}" for name, path in paired_paths)]
