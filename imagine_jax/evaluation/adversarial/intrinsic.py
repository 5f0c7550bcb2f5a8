"""The baseline of intrinsic images, and errors of albedo and shading that are invariant to gain."""

from collections.abc import Sequence

import jax
import numpy as np

from imagine_jax import metrics
from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics, Scores
from imagine_jax.image.conversion import convert_channels
from imagine_jax.imagination.intrinsic import build_intrinsic_task
from imagine_jax.inference.predictor import Arrays
from imagine_jax.io.codecs import encode_srgb

_EPSILON = 1e-12
_LAYERS = build_intrinsic_task().layers


def assume_constant_shading(
    image: np.ndarray, valid: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Return `image` as the albedo, with a shading of 1 whether or not a pixel is `valid`."""
    return {"albedo": image, "shading": np.ones_like(image[..., :1])}


def compute_metrics(prediction: Arrays, example: EvaluationExample) -> Metrics:
    """Measure each layer of `prediction` that `example` has a truth for, on its `valid` pixels."""
    predicted, truth = (
        {
            x.name: convert_channels(arrays[x.name], x.channels)
            for x in _LAYERS
            if x.name in example.truth
        }
        for arrays in (prediction, example.truth)
    )
    return _compute_errors(predicted, truth, example.truth["valid"][..., None])


@jax.jit
def _compute_errors(predicted: Arrays, truth: Arrays, valid: jax.Array) -> Metrics:
    errors = {f"{n}_mse": metrics.scale_invariant_mse(predicted[n], truth[n], valid) for n in truth}
    local_errors = [metrics.local_mse(predicted[name], truth[name], valid) for name in truth]
    return {**errors, "lmse": sum(local_errors) / len(truth)}


def reduce_metrics(rows: Sequence[Metrics]) -> Scores:
    """Return the geometric means over `rows`, as is usual for MIT, and then the arithmetic ones."""
    columns = {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}
    geometric = {name: float(np.exp(np.log(x + _EPSILON).mean())) for name, x in columns.items()}
    return geometric | {f"mean_{name}": float(x.mean()) for name, x in columns.items()}


def convert_for_display(arrays: Arrays) -> Arrays:
    """Return the linear `arrays`, and the product of any layers, as sRGB with a maximum of 1."""
    images = {name: x for name, x in arrays.items() if name != "valid"}
    if "albedo" in images:
        images["product"] = images["albedo"] * images["shading"]
    return {name: encode_srgb(x / max(x.max(), _EPSILON)) for name, x in images.items()}
