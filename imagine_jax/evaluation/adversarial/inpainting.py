"""The baseline, the metrics and the gallery rows of in-painting."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

import jax
import numpy as np
from jaxtyping import Array

from imagine_jax import metrics
from imagine_jax.data.adversarial.neighbours import build_neighbour_table
from imagine_jax.data.adversarial.problem import AdversarialProblem
from imagine_jax.data.adversarial.synthesis import MAX_SYNTHETIC_PIXELS
from imagine_jax.data.records import Records
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics
from imagine_jax.image.conversion import convert_channels, dequantise_image, split_alpha
from imagine_jax.image.interpolation import interpolate_holes
from imagine_jax.inference.adversarial.transparency import fill_transparent_pixels
from imagine_jax.inference.predictor import Arrays, PredictFunction

# The colour of a hole in the galleries.
_HOLE_GREY = 0.5
# The baseline interpolates a larger image in tiles.
_MAX_UNTILED_PX = 1024
_interpolate_holes = jax.jit(interpolate_holes)


def fill_smoothly(image: np.ndarray, hole: np.ndarray) -> dict[str, np.ndarray]:
    """Return `image` with the pixels in `hole` interpolated from their surroundings."""
    colours, _ = split_alpha(image)
    if max(hole.shape) > _MAX_UNTILED_PX:
        return {"image": fill_transparent_pixels(colours, hole)}
    return {"image": np.asarray(_interpolate_holes(colours, ~hole[..., None]))}


def compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    """Measure `prediction` inside the hole of `example`. A digit is kept for the classifier."""
    image, truth = split_alpha(prediction["image"])[0], example.truth["image"]
    hole = example.inputs["hole"][..., None]
    mse, psnr, grey = jax.device_get(_measure_hole(image, truth, hole))
    scalars = {"hole_psnr": psnr, "hole_mse": mse}
    if "label" not in example.truth:
        return {"scalars": scalars, "texture_ratio": metrics.texture_ratio(image, truth, hole)}
    digits = {"completed": image, "intact": truth, "label": example.truth["label"]}
    return {"scalars": {**scalars, "grey": grey}, **digits}


@jax.jit
def _measure_hole(image: Array, truth: Array, hole: Array) -> tuple[Array, Array, Array]:
    errors = metrics.mse(image, truth, hole), metrics.psnr(image, truth, hole)
    return *errors, metrics.grey_share(image, hole)


def average_texture_ratios(rows: Sequence[Metrics]) -> float:
    """Return the geometric mean of the texture ratios in `rows`, results of `compute_metrics`."""
    return geometric_mean(float(row["texture_ratio"]) for row in rows)


def convert_file_example(example: EvaluationExample) -> EvaluationExample:
    """Return `example` with a truth that has the colour channels of its input."""
    if not example.inputs["hole"].any():
        raise InputError("its hole is empty, so there is nothing to score; remove it")
    channel_count = split_alpha(example.inputs["image"])[0].shape[-1]
    truth = convert_channels(split_alpha(example.truth["image"])[0], channel_count)
    return example._replace(truth={"image": truth})


def render_gallery_rows(
    predict: PredictFunction, problem: AdversarialProblem, inputs: Records
) -> Mapping[str, np.ndarray]:
    """Return the damaged `inputs`, results of `predict` and nearest memories in `problem`."""
    images, visible = dequantise_image(inputs["image"][:]), inputs["visible"][:]
    results = [predict(image=x, hole=~v)["image"] for x, v in zip(images, visible, strict=True)]
    # Searching all of a large memory at every validation would take longer than training.
    memory = problem.memory["image"].subsample(MAX_SYNTHETIC_PIXELS)
    table = build_neighbour_table(inputs, memory, problem.task.layers[0].distance, k=1)
    return {
        "input": np.where(visible, images, _HOLE_GREY),
        "result": np.stack(results),
        "retrieved memory": dequantise_image(
            memory["image"][table.get_memory_indices(memory)[:, 0]]
        ),
    }
