"""Segmenting a coloured square with a bilateral network, and with a CNN of the same widths.

Each network uses the learning rate that reaches `TARGET_IOU` on validation tiles in fewest steps.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from classifier_training import predict_labels, save_report, train_classifier
from common import STEPS, VALIDATE, print_table, run_experiment
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.bilateral import BilateralConv, build_lattice
from imagine_jax.models.restoration import compute_pixel_positions, flatten_pixels

TILE_SIZE, SQUARE_SIZE, NOISE_STD, LAYER_WIDTHS = 64, 20, 0.02, (32, 16, 2)
TRAIN_TILE_COUNT, EVALUATION_TILE_COUNT, CURVE_TILE_COUNT = 10_000, 1000, 96
BATCH_SIZE, VALIDATION_PERIOD, MAX_STEPS, TARGET_IOU = 8, 25, 500, 0.975
LEARNING_RATES = 3e-2, 1e-2, 3e-3, 1e-3
# An upper bound on a tile's lattice vertices. An overflow makes the loss NaN, which stops the run.
LATTICE_CAPACITY = 768


class Trial(NamedTuple):
    """A training run at one learning rate, which ended at `step` with the validation `iou`."""

    learning_rate: float
    step: int
    iou: float
    curve: list[list[float]]
    variables: PyTree


def generate_tile(seed: Array) -> tuple[Array, Array]:
    """Return the image of `seed`, and labels that are 1 inside its square."""
    position_key, colour_key, noise_key = jax.random.split(jax.random.key(seed), 3)
    corner = jax.random.randint(position_key, (2, 1, 1), 0, TILE_SIZE - SQUARE_SIZE + 1)
    offsets = np.indices((TILE_SIZE, TILE_SIZE)) - corner
    labels = jnp.all((offsets >= 0) & (offsets < SQUARE_SIZE), axis=0).astype(int)
    colours = jax.random.uniform(colour_key, (2, 3))[labels]
    return colours + NOISE_STD * jax.random.normal(noise_key, colours.shape), labels


class BilateralNetwork(nn.Module):
    """Bilateral convolutions. With `neighbourhood=0`, each is a Gaussian that mixes channels."""

    neighbourhood: int = 1

    @nn.compact
    def __call__(self, image: Array) -> Array:
        positions, x = compute_pixel_positions((TILE_SIZE, TILE_SIZE)), flatten_pixels(image)
        features = jnp.hstack([0.05 * positions, 10 * x])
        lattice = build_lattice(
            features, neighbourhood=self.neighbourhood, capacity=LATTICE_CAPACITY
        )
        for index, width in enumerate(LAYER_WIDTHS):
            x = BilateralConv(width, self.neighbourhood)(lattice, nn.relu(x) if index else x)
        return x.reshape(TILE_SIZE, TILE_SIZE, -1)


class ConvolutionalNetwork(nn.Module):
    """Spatial convolutions with 9x9 kernels."""

    @nn.compact
    def __call__(self, image: Array) -> Array:
        x = image - 0.5
        for index, width in enumerate(LAYER_WIDTHS):
            x = nn.Conv(width, (9, 9))(nn.relu(x) if index else x)
        return x


def sample_example(_: None, key: PRNGKeyArray) -> tuple[Array, Array]:
    """Return the training tile that `key` selects."""
    return generate_tile(jax.random.randint(key, (), 0, TRAIN_TILE_COUNT))


def compute_iou(prediction: np.ndarray, truth: Array) -> float:
    """Return the IoU of the binary labels `prediction` and `truth`, pooled over all tiles."""
    return float(np.sum(prediction & truth) / np.sum(prediction | truth))


def run_trial(
    network: nn.Module, learning_rate: float, max_steps: int, validation_tiles: PyTree
) -> Trial:
    """Train `network` at `learning_rate` for `max_steps`, or until it reaches `TARGET_IOU`.

    The IoU is measured on `validation_tiles`, a pair of images and labels.
    """
    (images, labels), optimiser, curve = validation_tiles, optax.adam(learning_rate), []
    for step, variables in train_classifier(
        network, sample_example, None, optimiser, BATCH_SIZE, max_steps, VALIDATION_PERIOD
    ):
        iou = compute_iou(predict_labels(network, variables, images, BATCH_SIZE), labels)
        curve.append([step, iou])
        if iou >= TARGET_IOU:
            break
    return Trial(learning_rate, step, iou, curve, variables)


def main() -> None:
    seeds = TRAIN_TILE_COUNT + np.arange(2 * EVALUATION_TILE_COUNT).reshape(2, -1)
    validation_tiles, test_tiles = map(jax.vmap(generate_tile), seeds)
    images, truth = validation_tiles if VALIDATE.value else test_tiles
    curve_tiles = [x[:CURVE_TILE_COUNT] for x in validation_tiles]
    networks = {
        "CNN, 9x9": ConvolutionalNetwork(),
        "Gaussian": BilateralNetwork(neighbourhood=0),
        "Learned": BilateralNetwork(),
    }
    table, curves, image_rows = {}, {}, {"Tile": images[:8]}
    for name, network in networks.items():
        max_steps, trials = STEPS.value or MAX_STEPS, []
        for learning_rate in LEARNING_RATES:
            trials.append(run_trial(network, learning_rate, max_steps, curve_tiles))
            max_steps = trials[-1].step  # A longer trial could not be the best.
        best = min(trials, key=lambda trial: (trial.step, -trial.iou, trial.learning_rate))
        prediction = predict_labels(network, best.variables, images, BATCH_SIZE)
        iou = compute_iou(prediction, truth)
        table[name] = {"iou": iou, "steps": best.step, "rate": best.learning_rate}
        curves[f"IoU/{name}"], image_rows[name] = best.curve, prediction[:8]
    print_table(table, ["iou", "steps", "rate"])
    save_report("tiles", table, curves, {**image_rows, "Truth": truth[:8]})


if __name__ == "__main__":
    run_experiment(main, requires_data=False)
