"""Metrics of a posterior, against the true parameters of its image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from blackjax.diagnostics import potential_scale_reduction
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from imagine_jax.evaluation.evaluator import EvaluationExample, Metrics, Scores
from imagine_jax.evaluation.probabilistic.quantities import compute_error_norm, validate_quantities
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.probabilistic.posterior import SceneInference
from imagine_jax.sampling import Prior, Scene
from imagine_jax.sampling.diagnostics import Samples, embed_angles
from imagine_jax.sampling.posterior import render_samples
from imagine_jax.sampling.priors import wrap_offset
from imagine_jax.sampling.scenes import body
from imagine_jax.sampling.summary import (
    NamedArrays,
    SamplingResult,
    compute_interval,
    compute_quantities,
    flatten_quantities,
)

_ROOM_MODE_COUNT, _MAX_PSRF = 24, 1.05
# The scores that are means over the images. The others are medians.
_MEAN_SCORES = "converged_share", "interval_coverage", "all_modes_share", "modes"


def compute_psrf(points: Samples) -> float:
    """Compute the paper's potential scale reduction factor for the worst coordinate of `points`."""
    # BlackJAX computes in single precision, and a posterior may be very narrow.
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = np.asarray(potential_scale_reduction(points - points.mean(axis=(0, 1))))
    return float(np.nan_to_num(factors.max(), nan=1e6, posinf=1e6))


def compute_poses(samples: Float[np.ndarray, "... 6"]) -> Float[np.ndarray, "... 12"]:
    """Convert the room's `samples` to positions and rotation matrices.

    Unlike Euler angles, of which each rotation has two triples, the matrices are unique.
    """
    flat = samples.reshape(-1, 6).astype(np.float64)
    matrices = np.dstack([flat[:, :3, None], Rotation.from_euler("ZYX", flat[:, 3:]).as_matrix()])
    return matrices.reshape(*samples.shape[:-1], 12)


def count_visited_modes(truth: Float[np.ndarray, "6"], samples: Samples) -> int:
    """Count the poses with the same image as `truth` that are the nearest to one of `samples`."""
    modes = Rotation.create_group("O").as_matrix() @ compute_poses(truth).reshape(3, 4)
    # All modes have the same norm, so the nearest has the largest dot product.
    return len(np.unique(np.argmax(compute_poses(samples) @ modes.reshape(-1, 12).T, axis=-1)))


def compute_rendering_rmse(scene: Scene, truth: np.ndarray, rendering: np.ndarray) -> float:
    """Compute the RMSE of `rendering` against the noiseless image of `scene` at `truth`."""
    return float(np.sqrt(np.mean((rendering - render_samples(scene, truth)[0]) ** 2)))


def _match_truth_file(
    prior: Prior, path: Path, quantities: NamedArrays, means: NamedArrays
) -> tuple[NamedArrays, np.ndarray | None]:
    """Return the `quantities` of `path` with angles unwrapped around `means`, and any position."""
    truth, position = validate_quantities(path, quantities, means), None
    if truth.keys() >= prior.shapes.keys():
        position = np.concatenate([truth[name].ravel() for name in prior.shapes])
    for name, period in prior.named(prior.period).items():
        if name in truth and period.any():
            truth[name] = means[name] + wrap_offset(truth[name] - means[name], period)
    return truth, position


def _derive_truth(scene: Scene, position: np.ndarray, samples: Samples) -> NamedArrays:
    """Return the derived quantities at `position`, or if there are none its parameters."""
    quantities = compute_quantities(scene, position[None, None], samples)
    names = [name for name in quantities if name not in scene.prior.shapes] or list(quantities)
    return {name: quantities[name][0, 0] for name in names}


def _score_draws(prior: Prior, result: SamplingResult, truth: NamedArrays, is_room: bool) -> Scores:
    """Score the convergence of `result`, and how often its intervals contain `truth`."""
    draws, diagnostics, _ = result.posterior
    true_values = flatten_quantities({name: np.asarray(x)[None, None] for name, x in truth.items()})
    named_draws = flatten_quantities(result.named_draws)
    bounds = [(*compute_interval(named_draws[n]), x.item()) for n, x in true_values.items()]
    points = compute_poses(draws.position) if is_room else embed_angles(prior, draws.position)
    return {
        "converged_share": float(not diagnostics.problems),
        "interval_coverage": float(np.mean([low <= x <= high for low, high, x in bounds])),
        "psrf": compute_psrf(points),
        "ess": diagnostics.ess,
        "acceptance": float(draws.acceptance.mean()),
    }


def compute_metrics(
    inference: SceneInference, is_room: bool, prediction: Arrays, example: EvaluationExample
) -> Metrics:
    """Return those scores of a prediction that its example's truth allows.

    Args:
        inference: The scene and any shape space.
        is_room: Whether the scene is the room, whose modes are known.
        prediction: The quantities' `means`, the mean `rendering` and any mean `vertices`. A
            sampler's also has its `SamplingResult` as `result`, and the `seconds` that it took.
        example: Its truth is a simulation's `position`, or a truth file as `parameters`.
    """
    scene, position, truth, scores = inference.scene, example.truth.get("position"), None, {}
    if position is None:
        (path, quantities), means = example.truth["parameters"], prediction["means"]
        truth, position = _match_truth_file(scene.prior, path, quantities, means)
        scores = {f"{n}_error": float(compute_error_norm(means[n] - x)) for n, x in truth.items()}
    if position is not None:
        scores["rmse"] = compute_rendering_rmse(scene, position, prediction["rendering"])
    if position is not None and inference.space:
        residuals = prediction["vertices"] - body.apply_shape(inference.space.vertices, position)
        scores["vertex_error_mm"] = 1000 * float(np.linalg.norm(residuals, axis=1).mean())
    if not (result := prediction.get("result")):
        return {"scores": scores}

    draws = result.posterior.draws
    if truth is None:
        truth = _derive_truth(scene, example.truth["position"], draws.position)
    scores = _score_draws(scene.prior, result, truth, is_room) | scores
    if inference.space:
        scores["vertex_deviation_mm"] = 1000 * float(result.surface["vertex_deviation"].mean())
    if position is not None and is_room:
        mode_count = count_visited_modes(position, draws.position)
        has_all_modes = mode_count == _ROOM_MODE_COUNT and scores["psrf"] < _MAX_PSRF
        scores |= {"all_modes_share": float(has_all_modes), "modes": mode_count}
    return {"scores": scores, "seconds": prediction["seconds"], "logdensity": draws.logdensity[0]}


def reduce_metrics(rows: Sequence[Metrics]) -> Scores:
    """Return the mean over `rows` of the fractions and `modes`, and the median of the rest."""
    columns = {name: [row["scores"][name] for row in rows] for name in rows[0]["scores"]}
    return {n: float(np.mean(x) if n in _MEAN_SCORES else np.median(x)) for n, x in columns.items()}
