"""The held-out measurements of experiments/forward_models.py, which all methods share."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from common import DATA_DIR, RunSpec
from jaxtyping import PRNGKeyArray

from imagine_jax import renderers
from imagine_jax.image.conversion import convert_channels
from imagine_jax.imagination import Task
from imagine_jax.io.images import read_pixels

VALIDATION_IMAGE_COUNT = 8
# The seeds of the kernels, masks and noise.
VALIDATION_SEED, TEST_SEED, TRAINING_SEED = 1001, 1002, 1003


class Examples(NamedTuple):
    """A batch of images in 0..1, their measurements, and the parameters of each."""

    truth: np.ndarray
    measurements: np.ndarray
    parameters: Mapping[str, np.ndarray]

    def get_slice(self, start: int, count: int) -> "Examples":
        """Return at most `count` examples from index `start`."""
        return jax.tree.map(lambda x: x[start : start + count], self)

    def compute_errors(self, predictions: np.ndarray) -> np.ndarray:
        """Return the mean squared error of each of `predictions`, after clipping to 0..1."""
        return np.mean((predictions.clip(0, 1) - self.truth) ** 2, axis=(1, 2, 3))

    def compute_psnr(self, predictions: np.ndarray) -> float:
        """Return the mean PSNR of `predictions`, after clipping to 0..1."""
        return float(-10 * np.log10(self.compute_errors(predictions)).mean())


class Problem(NamedTuple):
    """One benchmark.

    Attributes:
        config_name: The stem of the file in configs/ whose renderer and noise model it uses.
        side: The side of the centre crops on which methods are scored.
        sample_parameters: Maps a key and an image's side to the parameters of one measurement.
    """

    config_name: str
    side: int
    sample_parameters: Callable[[PRNGKeyArray, int], Mapping[str, Any]]

    @property
    def task(self) -> Task:
        """The task of the config."""
        return _load_task(self.config_name)

    def read_images(self, paths: list[Path]) -> list[np.ndarray]:
        """Return the images at `paths` in 0..1, with the channel count of the task's layer."""
        channels = self.task.layers[0].channels
        return [convert_channels(read_pixels(x) / np.float32(255), channels) for x in paths]

    def draw_parameters(self, seed: int, count: int, side: int) -> dict[str, np.ndarray]:
        """Return `count` sets of parameters for images of `side`, drawn from `seed`."""
        keys = jax.random.split(jax.random.key(seed), count)
        return jax.device_get(jax.jit(jax.vmap(lambda x: self.sample_parameters(x, side)))(keys))

    def measure_images(
        self, images: np.ndarray, seed: int, parameters: Mapping[str, np.ndarray]
    ) -> Examples:
        """Return the examples of `images` and their `parameters`, with noise drawn from `seed`."""
        keys = jax.random.split(jax.random.key(-seed), len(images))
        inputs = keys, {"image": images}, parameters
        measurements = jax.jit(lambda x: jax.lax.map(lambda y: self.task.measure(*y), x))(inputs)
        return Examples(images, np.array(measurements), parameters)

    def load_examples(self, is_validation: bool, border: int = 0) -> Examples:
        """Return the validation or the test examples.

        With a `border`, larger crops are measured, and that many pixels are then removed from each
        edge of them and their measurements, so that the renderer's wrapping has no effect.
        """
        paths = list_bsds_photos("val" if is_validation else "test")
        images = self.read_images(paths[: VALIDATION_IMAGE_COUNT if is_validation else None])
        crops = np.stack([crop_centre(x, self.side + 2 * border) for x in images])
        seed = VALIDATION_SEED if is_validation else TEST_SEED
        examples = self.measure_images(crops, seed, self.draw_parameters(seed, *crops.shape[:2]))
        if not border:
            return examples
        truth, blurred = (x[:, border:-border, border:-border] for x in examples[:2])
        return Examples(truth, blurred, examples.parameters)


@functools.cache
def _load_task(config_name: str) -> Task:
    return RunSpec(config_name).load_config().task


def list_bsds_photos(*splits: str) -> list[Path]:
    """Return the paths of the photos in `splits` of BSDS."""
    return sorted(x for s in splits for x in Path(DATA_DIR.value, "bsds/images", s).glob("*.jpg"))


def crop_centre(image: np.ndarray, side: int) -> np.ndarray:
    """Return the central square of `image` with `side` pixels."""
    top, left = ((length - side) // 2 for length in image.shape[:2])
    return image[top : top + side, left : left + side]


def _sample_blur(key: PRNGKeyArray, side: int) -> dict[str, Any]:
    return {"kernel": renderers.sample_motion_kernel(key, 15), "noise_std": 0.02}


def _sample_views(key: PRNGKeyArray, side: int) -> dict[str, Any]:
    """Return 32 views for 128 pixels, and the same undersampling for any other `side`."""
    return {"angles": np.linspace(0, 180, side // 4, False, dtype=np.float32), "noise_std": 0.2}


def _sample_mask(key: PRNGKeyArray, side: int) -> dict[str, Any]:
    return {"mask": renderers.sample_cartesian_mask(key, side, 4, 0.08), "noise_std": 0.01}


PROBLEMS = {
    "deblur": Problem("deblur_bsds", 256, _sample_blur),
    "ct": Problem("ct_bsds", 128, _sample_views),
    "mri": Problem("mri_bsds", 128, _sample_mask),
}
