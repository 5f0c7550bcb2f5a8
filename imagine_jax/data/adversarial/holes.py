"""Synthetic hole masks for training and evaluation. A mask is true inside the hole."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

_MAX_BOX_COUNT = 3
_MAX_STROKE_COUNT = 2
_SEGMENTS_PER_STROKE = 4


def create_central_hole(size: int, hole_size: int) -> Bool[np.ndarray, "size size 1"]:
    """Return a square hole of `hole_size` at the centre of a square image of `size`."""
    hole = np.zeros((size, size, 1), bool)
    start = (size - hole_size) // 2
    hole[start : start + hole_size, start : start + hole_size] = True
    return hole


def sample_hole(key: PRNGKeyArray, size: int, scale_px: int) -> Bool[Array, "size size 1"]:
    """Sample one to three boxes and up to two free-form strokes in a square image of `size`.

    A box's height and width are 15-55% of `scale_px`, and a stroke's width is up to 16% of it.
    """
    # All values come from one call, since each call of the generator adds to the compile time.
    shape = (_MAX_BOX_COUNT + _MAX_STROKE_COUNT, 4 + 2 * _SEGMENTS_PER_STROKE)
    uniforms = jax.random.uniform(key, shape).at[:, :2].multiply(size / scale_px)
    coordinates = (jnp.arange(size) + 0.5) / scale_px
    y, x = coordinates[:, None], coordinates[None, :]

    def rasterise_box(values: Float[Array, " _"]) -> Bool[Array, "size size"]:
        centre, half_size = values[:2], jnp.maximum(0.075 + 0.2 * values[2:4], 0.5 / scale_px)
        return (jnp.abs(y - centre[0]) <= half_size[0]) & (jnp.abs(x - centre[1]) <= half_size[1])

    def rasterise_stroke(values: Float[Array, " _"]) -> Bool[Array, "size size"]:
        radius = jnp.maximum(0.08 * values[2] ** 2, 0.6 / scale_px)
        rotations, lengths = values[4:].reshape(2, _SEGMENTS_PER_STROKE)
        angles = 2 * jnp.pi * values[3] + jnp.cumsum(2.5 * (rotations - 0.5))
        segments = (0.1 + 0.25 * lengths) * jnp.stack([jnp.sin(angles), jnp.cos(angles)])
        starts = values[:2, None] + jnp.cumsum(segments, axis=1) - segments
        mask = jnp.zeros((size, size), bool)
        for (y0, x0), (dy, dx) in zip(starts.T, segments.T, strict=True):
            t = jnp.clip(((y - y0) * dy + (x - x0) * dx) / (dy**2 + dx**2), 0, 1)
            mask |= (y - y0 - t * dy) ** 2 + (x - x0 - t * dx) ** 2 <= radius**2
        return mask

    hole = rasterise_box(uniforms[0])
    for values in uniforms[1:_MAX_BOX_COUNT]:
        hole |= rasterise_box(values) & (values[-1] < 0.8)
    for values in uniforms[_MAX_BOX_COUNT:]:
        hole |= rasterise_stroke(values) & (values[-1] < 0.8)
    return hole[..., None]


def sample_crop_corner(
    hole: Bool[np.ndarray, "h w 1"], crop_size: int, rng: np.random.Generator
) -> Int[np.ndarray, " 2"]:
    """Sample the top left corner of a square of `crop_size`, centred on part of `hole` if any."""
    points = np.argwhere(hole[..., 0])
    max_corner = np.subtract(hole.shape[:2], crop_size)
    if not len(points):
        return rng.integers(max_corner + 1)
    is_near = np.abs(points - rng.choice(points)).max(axis=1) <= crop_size // 2
    corner = np.rint(points[is_near].mean(axis=0) - (crop_size - 1) / 2)
    return np.clip(corner, 0, max_corner).astype(int)
