"""Gallery images of one problem of a layered model, and of its beliefs."""

import cv2
import numpy as np
from jaxtyping import Float

from imagine_jax.inference.probabilistic.faces import FACE_MAPS, render_face_map
from imagine_jax.messages.calibration import Marginals

_CANVAS_PX = 256


def _plot_points(
    points: Float[np.ndarray, "n coordinates"], circle: tuple[np.ndarray, float] | None = None
) -> np.ndarray:
    """Plot the first and last coordinates of `points`, and any `circle` as centre and radius."""
    points, canvas = points[:, [0, -1]], np.full((_CANVAS_PX, _CANVAS_PX, 3), 255, np.uint8)
    if not (points := points[~np.isnan(points).any(axis=1)]).size:
        return canvas / 255
    centroid = points.mean(axis=0)
    scale = _CANVAS_PX / (2 * np.ptp(points, axis=0).max() or 1)

    def convert_to_pixel(point: np.ndarray) -> list[int]:
        return np.rint((point - centroid) * [scale, -scale] + _CANVAS_PX / 2).astype(int).tolist()

    if circle:
        centre, radius = convert_to_pixel(circle[0]), round(abs(circle[1]) * scale)
        cv2.circle(canvas, centre, radius, (220, 60, 40), 2, cv2.LINE_AA)
    for point in points:
        cv2.circle(canvas, convert_to_pixel(point), 4, (0, 0, 0), -1, cv2.LINE_AA)
    return canvas / 255


def render_circle(points: np.ndarray, marginals: Marginals) -> dict[str, np.ndarray]:
    """Return a plot of `points` and of the circle in `marginals`."""
    return {"points": _plot_points(points, (marginals["centre"], float(marginals["radius"])))}


def render_face(image: np.ndarray, marginals: Marginals) -> dict[str, np.ndarray]:
    """Return `image`, and each map in the face's `marginals`."""
    return {"image": image} | {name: render_face_map(name, marginals[name]) for name in FACE_MAPS}


def render_problem(observed: np.ndarray, marginals: Marginals) -> dict[str, np.ndarray]:
    """Return an image of `observed`, and of each of `marginals` that has a value for each pixel."""
    if observed.ndim == 2:
        return {"points": _plot_points(observed)}
    size, factor = observed.shape[:2], max(_CANVAS_PX // len(observed), 1)
    maps = {"image": observed} | {name: x for name, x in marginals.items() if x.shape[:2] == size}
    maps = {name: np.nan_to_num(x).reshape(*size, -1) for name, x in maps.items()}
    return {
        name: np.kron(x[..., : 3 if x.shape[2] > 2 else 1], np.ones((factor, factor, 1)))
        for name, x in maps.items()
    }
