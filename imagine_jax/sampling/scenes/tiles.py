"""Six coloured squares that face the camera and occlude each other."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled
from imagine_jax.sampling.priors import Distribution, Parameters, Prior, Uniform, Wrapped
from imagine_jax.sampling.scene import Image, Scene
from imagine_jax.sampling.scenes import SIGMA

NAMES = ("red", "green", "blue", "cyan", "magenta", "yellow")
BACKGROUND = 0.1
COLOURS = BACKGROUND + 0.8 * np.vstack([np.eye(3), 1 - np.eye(3)], dtype=np.float32)
# The distance is from the cube's centre. The image spans [-1, 1] at the focal length.
CAMERA_DISTANCE, FOCAL_LENGTH, TILE_HALF_SIZE = 4.0, 2.0, 0.4
BLUR_PX = 1.0
# The number of orientations at which a bounding rectangle is evaluated.
_ANGLE_COUNT = 32


def _smooth_step(signed_distance: Array) -> Array:
    """Return a unit step convolved with the Epanechnikov kernel, whose support is [-1, 1]."""
    t = jnp.clip(signed_distance, -1, 1)
    return 0.5 + t * (0.75 - 0.25 * t * t)


def render(parameters: Parameters, size: int = 200, factor: int = 1) -> Image:
    """Render the tiles in `parameters` at `size` x `size` pixels, downsampled by `factor`.

    Each tile is blurred in closed form, and the tiles are composited from back to front.
    """
    x, y, z = jnp.stack([parameters[name] for name in NAMES], axis=1)
    angle = jnp.stack([parameters[f"{name}_angle"] for name in NAMES])
    # The blur kernel's radius. Downsampling adds the variance of a box filter.
    radius = math.sqrt(5 * (BLUR_PX**2 + (factor**2 - 1) / 12)) * 2 / size
    scale = FOCAL_LENGTH / (CAMERA_DISTANCE + z)
    cos, sin = jnp.cos(angle) / radius, jnp.sin(angle) / radius
    tiles = jnp.c_[x * scale, y * scale, cos, sin, TILE_HALF_SIZE * scale / radius, COLOURS]
    coordinates = ((2 * np.arange(size // factor) + 1) * factor / size - 1).astype(np.float32)
    planes: list[Array] = [jnp.float32(BACKGROUND)] * 3
    for x, y, cos, sin, half_size, *colour in prevent_fusion(tiles[jnp.argsort(-z)]):
        dx, dy = coordinates[None] - x, coordinates[:, None] - y
        u, v = cos * dx + sin * dy, cos * dy - sin * dx
        alpha = _smooth_step(half_size - jnp.abs(u)) * _smooth_step(half_size - jnp.abs(v))
        planes = [old + alpha * (new - old) for old, new in zip(planes, colour, strict=True)]
    return jnp.stack(planes, axis=-1)


def _fit_bounding_rectangle(is_tile: Bool[Array, "h w"]) -> Float[Array, "5"]:
    """Return the centre, length and orientation of the minimum-area rectangle around `is_tile`."""
    coordinates = (np.arange(len(is_tile), dtype=np.float32) + 0.5) * 2 / len(is_tile) - 1
    # The values 2 and -2 lie outside the image, and mark a column without tile pixels.
    tops = prevent_fusion(jnp.where(is_tile, coordinates[:, None], 2)).min(axis=0)
    bottoms = prevent_fusion(jnp.where(is_tile, coordinates[:, None], -2)).max(axis=0)
    x, y = np.tile(coordinates, 2), jnp.append(tops, bottoms)
    angles = np.arange(2 * _ANGLE_COUNT, dtype=np.float32) * np.float32(np.pi / 2 / _ANGLE_COUNT)
    projections = np.cos(angles)[:, None] * x + np.sin(angles)[:, None] * y
    is_valid = jnp.abs(y) < 2
    low = prevent_fusion(jnp.where(is_valid, projections, 2)).min(axis=1).reshape(2, -1)
    high = prevent_fusion(jnp.where(is_valid, projections, -2)).max(axis=1).reshape(2, -1)
    best_index = jnp.prod(high - low, axis=0).argmin()
    (u, v), angle = (high + low)[:, best_index] / 2, jnp.asarray(angles)[best_index]
    centre = u * jnp.cos(angle) - v * jnp.sin(angle), u * jnp.sin(angle) + v * jnp.cos(angle)
    # The constant factors give the tile's four parameters roughly equal weight.
    length = 2 * (high - low)[:, best_index].max()
    orientation = jnp.cos(4 * angle) / 8, jnp.sin(4 * angle) / 8
    return jnp.where(is_valid.any(), jnp.array([*centre, length, *orientation]), 0)


def compute_rectangle_features(image: Image) -> Float[Array, "6 5"]:
    """Compute, for each tile, the bounding rectangle of the pixels of `image` with its colour."""
    distances = sum_unrolled((image[..., c] - COLOURS[:, c, None, None]) ** 2 for c in range(3))
    return jax.vmap(_fit_bounding_rectangle)(prevent_fusion(distances < 0.3**2))


def scene(side: int = 200) -> Scene:
    """Build the scene for images of `side` x `side` pixels.

    Each tile has a position in a cube and an angle, which together form one block.
    """
    distributions: dict[str, Distribution] = {}
    for name in NAMES:
        distributions[name] = Uniform(-1, 1, (3,))
        distributions[f"{name}_angle"] = Wrapped(-math.pi / 4, math.pi / 4)
    return Scene(
        Prior(**distributions),
        partial(render, size=side),
        SIGMA,
        features=compute_rectangle_features,
        blocks=[(name, f"{name}_angle") for name in NAMES],
        coarse=lambda parameters, factor: render(parameters, side, factor),
        candidates=16,
    )
