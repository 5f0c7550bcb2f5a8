"""Time training on MNIST against the paper's networks in PyTorch. Evaluation is not timed."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
from absl import app, flags
from timing import time_rounds
from training_runs import (
    CompleteImages,
    TrainingSetup,
    measure_step_rates,
    prepare_mnist_training,
    train_with_jax,
    train_with_pytorch,
)

from imagine_jax import metrics
from imagine_jax.allocator import keep_freed_memory
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.recipes.inpaint.dataset import make_evaluation_masks

DATA_DIR = flags.DEFINE_string("data_dir", None, "The directory that holds mnist/.", required=True)
VALIDATE = flags.DEFINE_bool("validate", False, "Score the validation split, not the test split.")

_compute_mses = jax.jit(jax.vmap(metrics.mse))


def iterate_learning_curve(
    train: Callable[[TrainingSetup], Iterator[CompleteImages]], setup: TrainingSetup
) -> Iterator[tuple[float, float]]:
    """Yield the seconds that `train(setup)` has run, compilation included, and the hole MSE."""
    truth = dequantise_image(setup.dataset.evaluation["image"][:])
    visible = make_evaluation_masks(setup.run.config, truth.shape[1], len(truth), seed=0)
    elapsed_seconds, start_time = 0.0, time.perf_counter()
    for complete_images in train(setup):
        elapsed_seconds += time.perf_counter() - start_time
        mses = _compute_mses(complete_images(truth, visible), truth, ~visible)
        yield elapsed_seconds, float(np.asarray(mses).mean(dtype=np.float64))
        start_time = time.perf_counter()


def measure_batch_seconds(setup: TrainingSetup) -> float:
    """Return the seconds per batch of `setup` without training, which bounds the loop's wait."""
    return float(np.median(time_rounds([partial(next, setup.pipeline.iterate_batches(0))], 200)))


def main(_: list[str]) -> None:
    keep_freed_memory()  # As in `imagine train`. PyTorch benefits from it too.
    paper, default = (
        prepare_mnist_training(name, DATA_DIR.value, VALIDATE.value)
        for name in ("inpaint_mnist_paper", "inpaint_mnist")
    )
    torch_curve = list(iterate_learning_curve(train_with_pytorch, paper))
    best_seconds, best_mse = min(torch_curve, key=lambda point: point[1])
    total_seconds, final_mse = torch_curve[-1]
    jax_curve = iterate_learning_curve(train_with_jax, default)
    jax_seconds = next((seconds for seconds, mse in jax_curve if mse <= best_mse), math.inf)
    torch_rate, paper_rate, default_rate = measure_step_rates(
        train_with_pytorch(paper), train_with_jax(paper), train_with_jax(default)
    )
    print(
        f"PyTorch: best hole MSE {best_mse:.4f} after {best_seconds:.1f} s;"
        f" {final_mse:.4f} after {total_seconds:.1f} s"
    )
    print(
        f"Our default reaches {best_mse:.4f} after {jax_seconds:.1f} s:"
        f" {jax_seconds / best_seconds:.2f} of PyTorch's time to its best,"
        f" {jax_seconds / total_seconds:.2f} of its whole run"
    )
    print(
        f"Same networks: {paper_rate:.1f} steps/s against {torch_rate:.1f},"
        f" {paper_rate / torch_rate:.2f}x"
    )
    print(
        f"A batch takes {measure_batch_seconds(default) * default_rate:.1%} of our default's step"
    )


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
