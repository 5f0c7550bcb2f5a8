"""In-painting held-out flowers, against scikit-image's biharmonic in-painting."""

import numpy as np
from common import (
    RunSpec,
    load_examples,
    print_table,
    run_experiment,
    save_image_grid,
    score_predictions,
)
from skimage.restoration import inpaint_biharmonic

RUN = RunSpec("inpaint_flowers")
FIGURE_COLUMNS = 10


def compute_boundary_difference(images: np.ndarray, holes: np.ndarray) -> float:
    """Return the mean absolute difference between pixels of `images` across the edge of `holes`.

    A visible seam makes it larger than that of the ground truth.
    """
    differences = [np.abs(np.diff(images, axis=axis))[np.diff(holes, axis=axis)] for axis in (1, 2)]
    return float(np.concatenate(differences).mean())


def main() -> None:
    RUN.train_and_evaluate()
    examples = load_examples(evaluator := RUN.build_evaluator())
    truth = np.stack([example.truth["image"] for example in examples])
    holes = np.stack([example.inputs["hole"] for example in examples])
    inputs = np.where(holes[..., None], 0.5, truth)
    methods = {
        "Biharmonic": lambda image, hole: inpaint_biharmonic(image, hole, channel_axis=-1),
        "Ours": lambda image, hole: evaluator.predict(image=image, hole=hole)["image"],
    }
    results = {name: np.stack(list(map(x, inputs, holes))) for name, x in methods.items()}
    table, true_difference = {}, compute_boundary_difference(truth, holes)
    for name, images in results.items():
        table[name] = score_predictions(evaluator, ({"image": x} for x in images), examples)
        table[name]["rim_step"] = compute_boundary_difference(images, holes) / true_difference
    print_table(table, ("hole_psnr", "rim_step"))
    rows = {"Input": inputs, **results, "Truth": truth}
    save_image_grid({label: row[:FIGURE_COLUMNS] for label, row in rows.items()}, "flowers.png")


if __name__ == "__main__":
    run_experiment(main)
