"""Classifying digits from sparse, unordered samples, with LeNet after a lattice filter or a raster.

A network is trained at each sample density, and scored at all densities.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from classifier_training import predict_labels, save_report, train_classifier
from common import DATA_DIR, STEPS, VALIDATE, print_table, run_experiment
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from imagine_jax.bilateral import BilateralConv, Lattice, build_lattice, lattice_filter
from imagine_jax.data.benchmarks.mnist import CLASS_COUNT, IMAGE_SIZE, read_idx
from imagine_jax.models.restoration import compute_pixel_positions
from imagine_jax.nets import Classifier

# The number of samples per pixel.
DENSITIES = 1.0, 0.6, 0.2
BATCH_SIZE, TRAINING_STEPS, LEARNING_RATE, PREDICTION_BATCH_SIZE = 32, 1000, 3e-3, 100
VALIDATION_COUNT, VALIDATION_PERIOD, CURVE_DIGIT_COUNT = 5000, 250, 500
# The lattice's standard deviation, and an upper bound on the vertices that an image then covers.
SIGMA_PX, LATTICE_CAPACITY = 1.5, 512
CENTRE_PX = (IMAGE_SIZE - 1) / 2


class Samples(NamedTuple):
    """The `values` of an image at (x, y) `positions`, in pixels from its centre."""

    positions: Float[Array, "n 2"]
    values: Float[Array, "n 1"]


def sample_image(density: float, image: Array, key: PRNGKeyArray) -> Samples:
    """Interpolate the 8-bit `image` at `density` positions per pixel, sampled from `key`."""
    positions = jax.random.uniform(key, (round(density * IMAGE_SIZE**2), 2), maxval=IMAGE_SIZE - 1)
    values = map_coordinates(image[..., 0] / 255, list(positions.T[::-1]), order=1)
    return Samples(positions - CENTRE_PX, values[:, None])


def rasterise_samples(samples: Samples) -> Array:
    """Return an image with the mean of the `samples` in each pixel, or 0 where there are none."""
    x, y = jnp.round(samples.positions + CENTRE_PX).astype(int).T
    homogeneous_values = jnp.pad(samples.values, ((0, 0), (0, 1)), constant_values=1)
    sums = jnp.zeros((IMAGE_SIZE, IMAGE_SIZE, 2)).at[y, x].add(homogeneous_values)
    return sums[..., :1] / jnp.maximum(sums[..., 1:], 1)


def build_sample_lattice(samples: Samples, neighbourhood: int) -> Lattice:
    """Return the lattice from `samples` to the pixel grid, for filters of `neighbourhood`."""
    grid = compute_pixel_positions((IMAGE_SIZE, IMAGE_SIZE))
    return build_lattice(
        samples.positions / SIGMA_PX,
        grid / SIGMA_PX,
        neighbourhood=neighbourhood,
        capacity=LATTICE_CAPACITY,
    )


def smooth_samples(samples: Samples) -> Array:
    """Return the image that a Gaussian lattice filter interpolates from `samples`."""
    values = lattice_filter(build_sample_lattice(samples, 0), samples.values)
    return values.reshape(IMAGE_SIZE, IMAGE_SIZE, 1)


class LeNet(nn.Module):
    """A small CNN. Its `input_layer`, "Raster", "Gaussian" or "Learned", maps samples to a grid."""

    input_layer: str

    @nn.compact
    def __call__(self, samples: Samples) -> Array:
        if self.input_layer == "Learned":
            x = BilateralConv(4, 2)(build_sample_lattice(samples, 2), samples.values)
            x = x.reshape(IMAGE_SIZE, IMAGE_SIZE, -1)
        else:
            x = (smooth_samples if self.input_layer == "Gaussian" else rasterise_samples)(samples)
        x = nn.Conv(16, (5, 5))(x)
        x = nn.relu(x).reshape(IMAGE_SIZE // 2, 2, IMAGE_SIZE // 2, 2, -1).mean(axis=(1, 3))
        return Classifier(CLASS_COUNT, (32, 64))(x[None])[0]


def sample_example(density: float, digits: PyTree, key: PRNGKeyArray) -> tuple[Samples, Array]:
    """Return the samples at `density` and the label of the one of `digits` that `key` selects."""
    (images, labels), (index_key, position_key) = digits, jax.random.split(key)
    index = jax.random.randint(index_key, (), 0, len(images))
    return sample_image(density, images[index], position_key), labels[index]


def sample_digits(density: float, digits: PyTree, keys: PRNGKeyArray) -> tuple[Samples, Array]:
    """Return the samples at `density` and the labels of the first `digits`, one for each key."""
    images, labels = (x[: len(keys)] for x in digits)
    return jax.vmap(partial(sample_image, density))(images, keys), labels


def compute_accuracy(network: LeNet, variables: PyTree, samples: Samples, labels: Array) -> float:
    """Return the fraction of `labels` that `network` with `variables` predicts from `samples`."""
    predictions = predict_labels(network, variables, samples, PREDICTION_BATCH_SIZE)
    return float(np.mean(predictions == labels))


def main() -> None:
    directory, step_count = Path(DATA_DIR.value, "mnist"), STEPS.value or TRAINING_STEPS
    digits = read_idx(directory, "train")
    train_digits = [x[VALIDATION_COUNT:] for x in digits]
    validation_digits = [x[:VALIDATION_COUNT] for x in digits]
    test_digits = validation_digits if VALIDATE.value else read_idx(directory, "t10k")
    keys = jax.random.split(jax.random.key(1), len(test_digits[0]))
    test_sets = {f"{x:.0%}": sample_digits(x, test_digits, keys) for x in DENSITIES}
    optimiser = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, step_count))
    table, curves = {}, {}
    for density in DENSITIES:
        sampler = partial(sample_example, density)
        curve_set = sample_digits(density, validation_digits, keys[:CURVE_DIGIT_COUNT])
        for input_layer in ("Raster", "Gaussian", "Learned"):
            network, name = LeNet(input_layer), f"{input_layer}, trained at {density:.0%}"
            for step, variables in train_classifier(
                network, sampler, train_digits, optimiser, BATCH_SIZE, step_count, VALIDATION_PERIOD
            ):
                accuracy = compute_accuracy(network, variables, *curve_set)
                curves.setdefault(name, []).append([step, accuracy])
            table[name] = {
                column: compute_accuracy(network, variables, *test_set)
                for column, test_set in test_sets.items()
            }
    print_table(table, list(test_sets))
    gallery_samples = jax.tree.map(lambda x: x[:8], test_sets["20%"][0])
    image_rows = {
        "Digit": test_digits[0][:8] / 255,
        "20%, raster": jax.vmap(rasterise_samples)(gallery_samples),
        "20%, Gaussian": jax.vmap(smooth_samples)(gallery_samples),
    }
    save_report("digits", table, curves, image_rows)


if __name__ == "__main__":
    run_experiment(main)
