"""A camera in a cubic room of edge length 2, with matte walls and a point light at the centre."""

import functools

import einops
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from imagine_jax.runtime.xla import prevent_fusion
from imagine_jax.sampling.priors import Parameters, Prior, Uniform, Wrapped
from imagine_jax.sampling.scene import Image, Scene, pool_image
from imagine_jax.sampling.scenes import SIGMA

_ORIENTATION_BINS, _CELLS_PER_AXIS, _CELL_PX = 9, 10, 4


def compute_rotation_matrix(angles: Float[Array, "3"]) -> Float[Array, "3 3"]:
    """Convert `angles` (yaw about z, pitch about y, roll about x) to a rotation matrix.

    Its columns are the camera's forward, right and down axes.
    """
    (cy, cp, cr), (sy, sp, sr) = jnp.cos(angles), jnp.sin(angles)
    return jnp.array(
        [
            [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
            [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
            [-sp, cp * sr, cp * cr],
        ]
    )


def render(parameters: Parameters, size: int = 200) -> Float[Array, "size size"]:
    """Render the camera pose in `parameters` at `size` x `size` pixels, with a 90-degree view.

    The brightness is cos(incidence) / distance^2, which in this room is 1 / distance^3.
    """
    position, axes = parameters["position"][:, None], compute_rotation_matrix(parameters["angles"])
    coordinates = ((2 * np.arange(size) + 1) / size - 1).astype(np.float32)
    x, y = coordinates[None], coordinates[:, None]
    # Each row holds the coefficients of an affine function of the pixel: the inverse depths of the
    # six walls, then twice the dot product of the position and the ray.
    walls = [sign * axes / jnp.maximum(1 - sign * position, 1e-6) for sign in (1, -1)]
    rows = prevent_fusion(jnp.vstack([*walls, jnp.sum(2 * position * axes, axis=0)]))
    *wall_inverse_depths, cross_term = ((row[0] + row[2] * y) + row[1] * x for row in rows)
    inverse_depth = functools.reduce(jnp.maximum, wall_inverse_depths)
    # This is (distance from the light / depth)^2.
    squared_ratio = (jnp.sum(position**2) * inverse_depth + cross_term) * inverse_depth + (
        1 + x**2 + y**2
    )
    return (inverse_depth * lax.rsqrt(squared_ratio)) ** 3


def compute_hog_features(image: Image) -> Float[Array, " features"]:
    """Compute histograms of oriented gradients of `image`, with 9 bins in 10x10 cells."""
    # Downsampling first reduces the noise.
    downsampled = pool_image(image, max(len(image) // (_CELLS_PER_AXIS * _CELL_PX), 1))[..., 0]
    dy, dx = jnp.gradient(prevent_fusion(downsampled))
    bin_position = prevent_fusion(jnp.arctan2(dy, dx) * (_ORIENTATION_BINS / np.pi))
    bin_indices = np.arange(_ORIENTATION_BINS)[:, None, None]
    bin_offset = (bin_position - bin_indices + 1) % _ORIENTATION_BINS - 1
    weights = prevent_fusion(jnp.hypot(dy, dx) * jnp.maximum(1 - jnp.abs(bin_offset), 0))
    size = len(downsampled) - len(downsampled) % _CELL_PX
    histograms = einops.reduce(
        weights[:, :size, :size], "o (h a) (w b) -> (o h w)", "mean", a=_CELL_PX, b=_CELL_PX
    )
    return histograms**0.5


def scene(side: int = 200) -> Scene:
    """Build the scene for images of `side` x `side` pixels.

    The cube's 24 rotational symmetries give 24 poses for each image. No sampler uses this fact.
    """
    return Scene(
        Prior(position=Uniform(-1, 1, (3,)), angles=Wrapped(shape=(3,))),
        functools.partial(render, size=side),
        SIGMA,
        features=compute_hog_features,
        derived=lambda parameters: {"rotation": compute_rotation_matrix(parameters["angles"])},
        coarse=lambda parameters, factor: render(parameters, side // factor),
        candidates=256,
    )
