"""Validating and padding points for the circle model, which is wrong far from its prior."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from imagine_jax.errors import InputError
from imagine_jax.io.points import MAX_POINTS
from imagine_jax.messages.calibration import DEVIATION_SUFFIX, Marginals

# Points further than this many standard deviations from the prior are probably in other units.
_MAX_DEVIATIONS = 8
# An arc is rejected if it is below this fraction of a circle, and this improbable by chance.
_MIN_ARC_FRACTION, _MIN_ARC_PROBABILITY = 0.45, 1e-4


def _compute_max_distance(prior: Mapping[str, float], deviation_key: str) -> float:
    return prior["radius"] + _MAX_DEVIATIONS * prior[deviation_key]


def check_prior(prior: Mapping[str, float], sigma: float) -> None:
    """Raise `InputError` unless float32 resolves `sigma` in the range of the config's `prior`."""
    max_offset = _compute_max_distance(prior, "centre_deviation")
    max_coordinate = max(abs(prior["x"]), abs(prior["y"])) + max_offset
    if max_coordinate * np.finfo(np.float32).eps > sigma / 20:
        raise InputError(
            f"coordinates near {max_coordinate:.3g} are too coarse in float32 for a sigma of"
            f" {sigma}; subtract an origin from your points, and narrow --config.circle.*"
        )


def pad_points(points: np.ndarray, prior: Mapping[str, float], sigma: float) -> np.ndarray:
    """Validate `points` against `prior` and `sigma`, and pad with NaN to a power-of-two length."""
    if points.shape[1:] != (2,) or points.dtype.kind not in "fiu" or len(points) > MAX_POINTS:
        raise InputError(
            f"the points are {points.dtype} {points.shape}; pass at most {MAX_POINTS} rows"
            " of x and y"
        )
    observed = points[~np.isnan(points).any(axis=1)].astype(float)
    if len(np.unique(observed, axis=0)) < 3 or not np.isfinite(observed).all():
        raise InputError("a circle needs three different points, and no infinite one")
    centroid, spread = observed.mean(axis=0), np.sqrt(observed.var(axis=0).sum())
    distance = np.linalg.norm(centroid - (prior["x"], prior["y"]))
    is_near = distance < _compute_max_distance(prior, "centre_deviation")
    min_spread = min(sigma, prior["radius"] / 20)
    max_spread = _compute_max_distance(prior, "radius_deviation") + 3 * sigma
    if not (is_near and min_spread < spread < max_spread):
        raise InputError(
            f"the points lie {spread:.3g} around ({centroid[0]:.3g}, {centroid[1]:.3g}), unlike the"
            " model's; train with --config.circle.* and --config.sigma in your units"
        )
    padding = max(1 << (len(points) - 1).bit_length(), 16) - len(points)
    return np.pad(points.astype(np.float32), ((0, padding), (0, 0)), constant_values=np.nan)


def crop_directions(marginals: Marginals, points: np.ndarray) -> Marginals:
    """Return `marginals` without the rows that `pad_points` added to `points`."""
    names = "direction", "direction" + DEVIATION_SUFFIX
    return marginals | {name: marginals[name][: len(points)] for name in names}


def check_arc(directions: Float[np.ndarray, "n 2"]) -> None:
    """Raise `InputError` if `directions` cover only a short arc.

    The model assumes uniform angles, so it would underestimate the radius.
    """
    x, y = directions[directions.any(axis=1)].T
    angles = np.sort(np.arctan2(y, x)).astype(float) / (2 * np.pi)  # As fractions of a circle.
    arc = 1 - np.diff(angles, append=angles[0] + 1).max()
    if arc < _MIN_ARC_FRACTION and len(angles) * arc ** (len(angles) - 1) < _MIN_ARC_PROBABILITY:
        raise InputError(
            f"the points cover about {360 * arc:.0f} degrees, and this model would shrink their"
            " circle; give points on at least half of it"
        )
