"""In-painting MNIST: Tung and Fragkiadaki's Figure 4, and a table of the same models."""

import numpy as np
from absl import flags
from common import RunSpec, print_table, run_experiment, save_image_grid

from imagine_jax.data.adversarial.neighbours import build_neighbour_table
from imagine_jax.data.benchmarks.mnist import IMAGE_SIZE
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.inference.predictor import bind_network, create_key
from imagine_jax.recipes.inpaint.dataset import load_splits, make_evaluation_masks
from imagine_jax.retrieval import colour_distance

SEED_COUNT = flags.DEFINE_integer("seeds", 3, "The number of runs of each model.", lower_bound=1)

PAPER_CONFIG = "inpaint_mnist_paper"
RUNS = {
    "L2 to retrieved memories": RunSpec(
        PAPER_CONFIG, {"loss.reconstruction": 0.0, "loss.adversarial": 0.0, "loss.imitation": 1.0}
    ),
    "Random memories": RunSpec(PAPER_CONFIG, {"retrieval.random": True}),
    "Random memories, high reconstruction": RunSpec(
        PAPER_CONFIG, {"retrieval.random": True, "loss.reconstruction": 20.0}
    ),
    "The paper's model": RunSpec(PAPER_CONFIG),
    "Ours": RunSpec("inpaint_mnist"),
}
SCORE_NAMES = "hole_mse", "grey", "accuracy", "relative_accuracy"
FIGURE_COLUMNS = 24


def summarise_seeds(run: RunSpec) -> dict[str, str]:
    """Train `run` with each seed, and return the mean and standard deviation of each score."""
    further_runs = [
        run._replace(overrides={**run.overrides, "seed": seed})
        for seed in range(1, SEED_COUNT.value)
    ]
    rows = [x.train_and_evaluate().scores for x in (run, *further_runs)]
    columns = {name: [row[name] for row in rows] for name in SCORE_NAMES}
    return {name: f"{np.mean(x):.4f} ± {np.std(x):.4f}" for name, x in columns.items()}


def save_figure_4() -> None:
    """Plot the generator's output for the first test digits, with the first seed of each run."""
    config = RUNS["Ours"].load_config()
    memory, evaluation, *_ = load_splits(config)
    digits = evaluation.where(np.arange(len(evaluation)) < FIGURE_COLUMNS)
    truth = dequantise_image(digits["image"])
    visible = make_evaluation_masks(config, IMAGE_SIZE, FIGURE_COLUMNS, seed=0)
    rows = {"Input": np.where(visible, truth, 0.5)}
    for label, run in RUNS.items():
        run_network = bind_network(run.load_model().predictor, create_key())
        rows[label] = run_network((truth, visible))["image"]
    table = build_neighbour_table(digits.apply_visibility(visible), memory, colour_distance, k=1)
    nearest_images = dequantise_image(memory["image"][table.get_memory_indices(memory)[:, 0]])
    save_image_grid({**rows, "Retrieved memory": nearest_images, "Truth": truth}, "figure4.png")


def main() -> None:
    print_table({label: summarise_seeds(run) for label, run in RUNS.items()}, SCORE_NAMES)
    save_figure_4()


if __name__ == "__main__":
    run_experiment(main)
