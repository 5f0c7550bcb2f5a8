"""Super-resolving held-out flowers by a factor of 4, against Pillow's resampling filters."""

from functools import partial

import numpy as np
from common import (
    RunSpec,
    load_examples,
    print_table,
    run_experiment,
    save_image_grid,
    score_predictions,
)
from PIL import Image

from imagine_jax.inference.predictor import Arrays

RUNS = {
    "The paper's losses": RunSpec("superres_flowers_paper"),
    "Ours": RunSpec("superres_flowers"),
}
KERNELS = {"Bicubic": Image.Resampling.BICUBIC, "Lanczos": Image.Resampling.LANCZOS}
SCALE_FACTOR, FIGURE_COLUMNS = 4, 10


def upsample_image(kernel: Image.Resampling, image: np.ndarray) -> Arrays:
    """Upsample `image` by `SCALE_FACTOR` with `kernel`, in floating point."""
    size = SCALE_FACTOR * image.shape[1], SCALE_FACTOR * len(image)
    planes = [Image.fromarray(plane).resize(size, kernel) for plane in np.moveaxis(image, -1, 0)]
    return {"image": np.dstack(planes).clip(0, 1)}


def main() -> None:
    methods = {name: partial(upsample_image, kernel) for name, kernel in KERNELS.items()}
    for label, run in RUNS.items():
        run.train_and_evaluate()
        methods[label] = run.load_model()
    examples = load_examples(evaluator := RUNS["Ours"].build_evaluator())
    table, rows = {}, {}
    for label, predict in methods.items():
        predictions = [predict(**example.inputs) for example in examples]
        table[label] = score_predictions(evaluator, predictions, examples)
        rows[label] = [prediction["image"] for prediction in predictions[:FIGURE_COLUMNS]]
    print_table(table, ["image_psnr"])
    rows["Truth"] = [example.truth["image"] for example in examples[:FIGURE_COLUMNS]]
    save_image_grid(rows, "superres.png")


if __name__ == "__main__":
    run_experiment(main)
