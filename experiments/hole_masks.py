"""Random holes for square photos. Lengths are given for 256x256, and scale with the photo."""

from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Bool

REFERENCE_PX = 256

Hole = Bool[np.ndarray, "size size"]


def sample_ellipse(rng: np.random.Generator, size: int = REFERENCE_PX) -> Hole:
    """Return an ellipse at any angle, with its centre in 70..185 and its semi-axes in 20..43."""
    scale = size / REFERENCE_PX
    centre, semi_axes = rng.uniform(70, 185, 2) * scale, rng.uniform(20, 43, 2) * scale
    angle = rng.uniform(0, np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    offsets = (np.dstack(np.indices((size, size))) - centre) @ rotation
    return np.sum((offsets / semi_axes) ** 2, axis=-1) <= 1


def _sample_polyline(rng: np.random.Generator, size: int, segment_count: int) -> np.ndarray:
    """Return the vertices of a random walk with steps of 20..50 pixels, clipped to the image."""
    angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.uniform(-1.2, 1.2, segment_count))
    steps = rng.uniform(20, 50, (segment_count, 1)) * np.c_[np.cos(angles), np.sin(angles)]
    vertices = np.cumsum([rng.uniform(50, 205, 2), *steps], axis=0) * size / REFERENCE_PX
    return np.int32(vertices.clip(0, size - 1).round())


def sample_strokes(rng: np.random.Generator, size: int = REFERENCE_PX) -> Hole:
    """Return one to three free-form brush strokes, each 12 to 28 pixels wide."""
    canvas = np.zeros((size, size), np.uint8)
    for _ in range(rng.integers(1, 4)):
        vertices = _sample_polyline(rng, size, rng.integers(3, 6))
        width_px = round(rng.uniform(12, 28) * size / REFERENCE_PX)
        cv2.polylines(canvas, [vertices], isClosed=False, color=1, thickness=width_px)
    return canvas > 0


def sample_scratches(rng: np.random.Generator, size: int = REFERENCE_PX) -> Hole:
    """Return three to six scratches, each 1 to 3 pixels wide at any `size`."""
    hole = np.zeros((size, size), bool)
    for _ in range(rng.integers(3, 7)):
        vertices = _sample_polyline(rng, size, rng.integers(2, 5))
        line = cv2.polylines(np.zeros_like(hole, np.uint8), [vertices], isClosed=False, color=1)
        # The `thickness` of OpenCV gives odd widths only.
        width_px = rng.integers(1, 4)
        hole |= cv2.dilate(line, np.ones((width_px, width_px), np.uint8)) > 0
    return hole


HOLE_SAMPLERS: dict[str, Callable[[np.random.Generator, int], Hole]] = {
    "ellipses": sample_ellipse,
    "strokes": sample_strokes,
    "scratches": sample_scratches,
}


def sample_holes(kind: str, count: int, size: int = REFERENCE_PX, seed: int = 0) -> list[Hole]:
    """Return `count` holes of `kind`, a key of `HOLE_SAMPLERS`. Each has its own generator."""
    return [HOLE_SAMPLERS[kind](np.random.default_rng([seed, i]), size) for i in range(count)]
