"""deepinv's methods and the Wiener filter, for experiments/forward_models.py."""

import io
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import torch
from common import get_output_path
from forward_model_problems import (
    PROBLEMS,
    TEST_SEED,
    TRAINING_SEED,
    Examples,
    Problem,
    list_bsds_photos,
)
from skimage import restoration

from imagine_jax.io.atomic import write_atomically

sys.path.append(str(Path(__file__).parent.parent / "tools"))

import deepinv_baseline
import deepinv_physics
from deepinv_baseline import NetworkSpec

Predict = Callable[[Examples], np.ndarray]


class PeerSettings(NamedTuple):
    """The best settings for one problem, on its validation examples.

    Attributes:
        tv_weight: The weight of total variation.
        tv_iterations: Enough for the PSNR to converge.
        network: The best design in short pilot runs, enlarged for a run of a few minutes.
    """

    tv_weight: float
    tv_iterations: int
    network: NetworkSpec


SETTINGS = {
    "deblur": PeerSettings(0.005, 60, NetworkSpec("dncnn", (32,) * 3, 4, (30, 10))),
    "ct": PeerSettings(
        0.55, 50, NetworkSpec("dncnn", (32,) * 3, 4, (0.03, 0.03), "ADMM", True, cg_steps=4)
    ),
    "mri": PeerSettings(
        0.003, 300, NetworkSpec("dncnn", (16,) * 4, 8, (10, 10), is_prior_first=True)
    ),
}
WIENER_BALANCES = 0.01, 0.014, 0.02, 0.028, 0.04
_PARAMETER_POOL_SIZE = 8192


def bind_reconstructor(reconstructor: deepinv_baseline.Reconstructor, cg_steps: int) -> Predict:
    """Return a function that applies deepinv's `reconstructor` to a batch of examples."""
    return lambda x: deepinv_baseline.reconstruct_images(
        reconstructor, x.measurements, x.parameters, x.truth.shape[1:], cg_steps
    )


def train_network(
    problem: Problem, spec: NetworkSpec, seconds: float, clock: Callable[[], float] = time.monotonic
) -> tuple[torch.nn.Module, int]:
    """Train `spec` on `problem` for `seconds` of `clock`; return the network and its step count.

    Reading the photos and drawing the parameters are not counted.
    """
    photos = problem.read_images(list_bsds_photos("train", "val"))
    pool = problem.draw_parameters(TRAINING_SEED, _PARAMETER_POOL_SIZE, spec.crop)
    detector_count = math.ceil(math.sqrt(2) * spec.crop)
    rng = np.random.default_rng(0)

    def sample_crop() -> np.ndarray:
        photo = photos[rng.integers(len(photos))]
        top, left = rng.integers(np.array(photo.shape[:2]) - spec.crop + 1)
        crop = photo[top : top + spec.crop, left : left + spec.crop]
        return np.rot90(crop[:, ::-1] if rng.integers(2) else crop, rng.integers(4))

    def sample_batch() -> deepinv_baseline.TrainingBatch:
        indices = rng.integers(_PARAMETER_POOL_SIZE, size=spec.batch_size)
        crops = np.stack([sample_crop() for _ in indices])
        parameters = jax.tree.map(lambda x: x[indices], pool)
        return deepinv_baseline.TrainingBatch(crops, parameters, detector_count)

    return deepinv_baseline.train_network(spec, sample_batch, seconds, clock)


def load_network(name: str, minutes: float) -> tuple[Predict, int]:
    """Return the network of the problem `name` after `minutes` of training, and its step count.

    Its weights are kept below --out, and reused.
    """
    problem, spec = PROBLEMS[name], SETTINGS[name].network
    path = get_output_path(f"{name}_deepinv_{minutes:g}min.pt")
    if not path.exists():
        network, step_count = train_network(problem, spec, 60 * minutes)
        torch.save((network.state_dict(), step_count), file := io.BytesIO())
        write_atomically(path, file.getvalue())
    weights, step_count = torch.load(path)
    network = deepinv_baseline.create_network(spec, problem.task.layers[0].channels)
    network.load_state_dict(weights)
    return bind_reconstructor(network.eval(), spec.cg_steps), step_count


def create_tv_solver(name: str) -> Predict:
    """Return deepinv's tuned TV solver for the problem `name`."""
    weight, iterations, _ = SETTINGS[name]
    return bind_reconstructor(deepinv_baseline.create_tv_solver(weight, iterations), cg_steps=10)


def compare_operators(problem: Problem, image: np.ndarray) -> float:
    """Return the largest difference between the renders of `problem` and deepinv, over the peak.

    For CT, `image` must have a side such as 129, at which both rotate about the same point.
    """
    parameters = problem.draw_parameters(TEST_SEED, 1, len(image))
    actual = problem.task.map_function("render", parameters, {"image": image[None]})
    expected = deepinv_physics.apply_library_operator(image[None], parameters)
    error = deepinv_physics.convert_to_tensor(np.array(actual)) - expected
    return float(error.abs().max() / expected.abs().max())


def create_wiener_filter(balance: float, padding: int = 0) -> Predict:
    """Return scikit-image's Wiener filter with `balance`, which assumes circular convolution.

    With `padding`, each edge first fades to the mean over that many pixels, which limits ringing.
    """

    def deconvolve(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        padded = np.pad(plane, padding, "linear_ramp", end_values=plane.mean())
        restored = restoration.wiener(padded, kernel, balance, clip=False)
        return restored[padding:, padding:][: plane.shape[0], : plane.shape[1]]

    return lambda x: np.stack(
        [
            np.dstack([deconvolve(plane, kernel) for plane in np.moveaxis(image, -1, 0)])
            for image, kernel in zip(x.measurements, x.parameters["kernel"], strict=True)
        ]
    )
