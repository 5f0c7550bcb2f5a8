"""Depth images of triangle meshes that vary continuously with the vertices.

Each pixel has the depth of the nearest front-facing triangle, as in a z-buffer. Every triangle has
a skirt, a margin of half a pixel in which its depth falls off to the background, so silhouettes
are differentiable too. Points are (row, column, depth), with pixel centres at integer coordinates.
A front-facing triangle is anticlockwise in the image, and is rasterised in square patches.
"""

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.runtime.xla import gather_clipped, prevent_fusion, sum_unrolled

SKIRT_PX = 0.5
PATCH_SIZE = 4
# A scatter runs on one core, so the patches are distributed over this many depth buffers.
_BUFFER_COUNT = 2


def compute_patch_extents(
    corners: Float[Any, "2 3 t"],
) -> tuple[Float[Any, "2 t"], Float[Any, "2 t"]]:
    """Return the top-left pixel, and the patch rows and columns, of each triangle in `corners`.

    A back-facing triangle has no patches.
    """
    xp, (ys, xs) = get_array_namespace(corners), corners
    low, high = (reduce(bound, corners.swapaxes(0, 1)) for bound in (xp.minimum, xp.maximum))
    front_facing = (ys[1] - ys[0]) * (xs[2] - xs[0]) > (xs[1] - xs[0]) * (ys[2] - ys[0])
    origins = xp.ceil(low - SKIRT_PX)
    return origins, front_facing * xp.ceil((xp.ceil(high + SKIRT_PX) - origins) / PATCH_SIZE)


def _rasterise_patches(
    corners: Float[Array, "3 3 p"], origins: Float[Array, "2 p"], background: float
) -> Float[Array, "patch patch p"]:
    """Return the depths in each patch, from its triangle's `corners` and its top-left pixel."""
    ys, xs, zs = corners
    pixels = np.indices((PATCH_SIZE, PATCH_SIZE), np.float32)[..., None] + origins[:, None, None]
    # Signed distances, positive outside, to the bounding box and to the three edges.
    distances = [reduce(jnp.minimum, x) - p for x, p in zip((ys, xs), pixels, strict=True)]
    distances += [p - reduce(jnp.maximum, x) for x, p in zip((ys, xs), pixels, strict=True)]
    # Each edge function is the unnormalised barycentric weight of the opposite vertex.
    weights = []
    for a, b in ((1, 2), (2, 0), (0, 1)):
        dy, dx = ys[b] - ys[a], xs[b] - xs[a]
        area = dy * (pixels[1] - xs[a]) - dx * (pixels[0] - ys[a])
        weights.append(jnp.maximum(area, 1e-6))
        distances.append(area * prevent_fusion(-lax.rsqrt(dy**2 + dx**2 + 1e-12)))
    height = sum_unrolled(
        w * (background - z) for w, z in zip(weights, zs, strict=True)
    ) / sum_unrolled(weights)
    coverage = jnp.clip(1 - reduce(jnp.maximum, distances) / SKIRT_PX, 0, 1)
    return prevent_fusion(background - height * coverage)


def render_depth_image(
    points: Float[Array, "n 3"],
    triangles: Int[np.ndarray, "t 3"],
    shape: tuple[int, int],
    background: float,
    max_patches: int,
) -> Float[Array, "h w"]:
    """Render the depth of a triangle mesh.

    Args:
        points: The vertices, as (row, column, depth).
        triangles: The vertex indices of each triangle.
        shape: The image's height and width, both at least `PATCH_SIZE`.
        background: The depth of the pixels that no nearer triangle covers.
        max_patches: A bound on the total patch count from `compute_patch_extents`. Any further
            patches are dropped.
    """
    corners = prevent_fusion(gather_clipped(prevent_fusion(points.T), (slice(None), triangles.T)))
    origins, grid_shapes = compute_patch_extents(corners[:2])
    patch_counts = (grid_shapes[0] * grid_shapes[1]).astype(jnp.int32)
    offsets = jnp.cumsum(patch_counts) - patch_counts
    slot_count = _BUFFER_COUNT * -(-max_patches // _BUFFER_COUNT)
    slot_triangles = jnp.cumsum(
        jnp.zeros(slot_count, jnp.int32).at[offsets[1:]].add(1, mode="drop")
    )
    # Rows 0-8: corners. 9-10: origin. 11: patch columns. 12: first slot. 13: patch count.
    triangle_table = prevent_fusion(
        jnp.vstack([corners.reshape(9, -1), origins, grid_shapes[1], offsets, patch_counts])
    )

    def render_buffer(buffer_index: int) -> Array:
        slots = np.arange(buffer_index, slot_count, _BUFFER_COUNT, dtype=np.float32)
        triangle_indices = slot_triangles[buffer_index::_BUFFER_COUNT]
        table = prevent_fusion(gather_clipped(triangle_table, (slice(None), triangle_indices)))
        column_count, patch_index = jnp.maximum(table[11], 1), slots - table[12]
        row = jnp.floor((patch_index + 0.5) / column_count)
        starts = table[9:11] + PATCH_SIZE * jnp.stack([row, patch_index - row * column_count])
        starts = prevent_fusion(jnp.clip(starts, 0, np.array(shape)[:, None] - PATCH_SIZE))
        return lax.scatter_min(
            jnp.full(shape, background, jnp.float32),
            jnp.where(patch_index < table[13], starts, -1).T.astype(jnp.int32),
            _rasterise_patches(table[:9].reshape(3, 3, -1), starts, background),
            lax.ScatterDimensionNumbers((0, 1), (), (0, 1)),
            mode="drop",
        )

    return reduce(jnp.minimum, map(render_buffer, range(_BUFFER_COUNT)))
