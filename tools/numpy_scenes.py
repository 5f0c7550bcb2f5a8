"""The three scenes in vectorised float32 NumPy, as speed baselines and references for the tests.

Each renderer maps a batch of positions to a batch of images with the channel axis first.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.spatial.transform import Rotation

from imagine_jax.renderers.depth import PATCH_SIZE, SKIRT_PX, compute_patch_extents
from imagine_jax.sampling import Prior, Scene
from imagine_jax.sampling.scenes import body, tiles
from imagine_jax.sampling.scenes.shapes import ShapeSpace

# From a batch of positions to their images.
Renderer = Callable[[np.ndarray], np.ndarray]
# From a batch of positions to their unnormalised log posterior densities.
LogDensity = Callable[[np.ndarray], np.ndarray]

# Batches this small stay in the CPU cache.
_BATCH_SIZE = 2


def _compute_pixel_centres(size: int) -> np.ndarray:
    return np.linspace(1 / size - 1, 1 - 1 / size, size, dtype=np.float32)


def render_rooms(positions: np.ndarray, size: int = 200) -> np.ndarray:
    """Render the room from each camera pose in `positions`, at `size` by `size` pixels."""
    axes = np.float32(Rotation.from_euler("ZYX", positions[:, 3:]).as_matrix())[..., None, None]
    origin, centres = positions[:, :3, None, None], _compute_pixel_centres(size)
    rays = (axes[:, :, 0] + axes[:, :, 2] * centres[:, None]) + axes[:, :, 1] * centres
    inverse_depth = np.maximum(rays / (1 - origin), rays / (-1 - origin)).max(axis=1, keepdims=True)
    rays /= inverse_depth
    rays += origin
    squared_distances = np.einsum("nxhw,nxhw->nhw", rays, rays)
    return 1 / (squared_distances * np.sqrt(squared_distances))[:, None]


def render_tiles(positions: np.ndarray, size: int = 200) -> np.ndarray:
    """Render the six tiles of each of `positions`, at `size` by `size` pixels.

    Each tile is rasterised only within its bounding box, which static shapes prevent under `jit`.
    """
    images = np.full((len(positions), 3, size, size), tiles.BACKGROUND, np.float32)
    centres = _compute_pixel_centres(size)
    blur_radius = np.float32(5**0.5 * tiles.BLUR_PX * 2 / size)
    for image, poses in zip(images, positions.reshape(-1, 6, 4), strict=True):
        for index in np.argsort(-poses[:, 2]):
            x, y, z, angle = poses[index]
            scale = tiles.FOCAL_LENGTH / (tiles.CAMERA_DISTANCE + z)
            cos, sin = np.cos(angle), np.sin(angle)
            radius = (tiles.TILE_HALF_SIZE * scale + blur_radius) * (abs(cos) + abs(sin))
            columns, rows = (
                slice(*np.searchsorted(centres, [centre - radius, centre + radius]))
                for centre in (x * scale, y * scale)
            )
            dx, dy = centres[columns] - x * scale, centres[rows, None] - y * scale
            offsets = np.abs([cos * dx + sin * dy, cos * dy - sin * dx])
            margins = np.clip((tiles.TILE_HALF_SIZE * scale - offsets) / blur_radius, -1, 1)
            coverage = np.prod(0.5 + margins * (0.75 - 0.25 * margins * margins), axis=0)
            window = image[:, rows, columns]
            window += coverage * (tiles.COLOURS[index, :, None, None] - window)
    return images


def build_body_renderer(space: ShapeSpace, size: tuple[int, int] = (430, 260)) -> Renderer:
    """Return a renderer of depth images of `size`, with the scene's own triangles for `space`."""
    vertices, triangles, _ = body.build_render_mesh(space, size)
    patch_grid = np.indices((PATCH_SIZE, PATCH_SIZE), np.float32).reshape(2, -1, 1)
    max_start, triangles = np.float32(size)[:, None] - PATCH_SIZE, triangles.T.copy()

    def render_body(position: np.ndarray) -> np.ndarray:
        points = body.project_points(vertices[0] + np.tensordot(position, vertices[1:], 1), size)
        corners = np.take(points.T, triangles, axis=1)
        first_starts, grid_shapes = compute_patch_extents(corners[:2])
        patch_counts = grid_shapes.prod(axis=0).astype(np.intp)
        triangle_indices = np.repeat(np.arange(len(patch_counts)), patch_counts)
        first_indices = (patch_counts.cumsum() - patch_counts)[triangle_indices]
        patch_indices = np.float32(np.arange(len(triangle_indices)) - first_indices)
        starts = np.take(first_starts, triangle_indices, axis=1) + PATCH_SIZE * np.array(
            divmod(patch_indices, grid_shapes[1, triangle_indices])
        )
        corners = np.take(corners, triangle_indices, axis=2)
        pixels = patch_grid + np.clip(starts, 0, max_start)[:, None]
        (ys, xs, zs), corners_2d = corners, corners[:2, :, None]
        distance_outside = np.maximum(
            corners_2d.min(axis=1) - pixels, pixels - corners_2d.max(axis=1)
        ).max(axis=0)
        depth, total_area = np.zeros((2, *distance_outside.shape), np.float32)
        for opposite, (a, b) in enumerate(((1, 2), (2, 0), (0, 1))):
            dy, dx = ys[b] - ys[a], xs[b] - xs[a]
            area = dy * (pixels[1] - xs[a]) - dx * (pixels[0] - ys[a])
            edge_distance = area / -np.sqrt(dy**2 + dx**2 + 1e-12)
            np.maximum(distance_outside, edge_distance, out=distance_outside)
            np.maximum(area, 1e-6, out=area)
            total_area += area
            depth += area * zs[opposite]
        depth /= total_area
        depth += np.clip(distance_outside / SKIRT_PX, 0, 1) * (body.WALL_DISTANCE - depth)
        image = np.full(size[0] * size[1], body.WALL_DISTANCE, np.float32)
        pixel_indices = (pixels[0] * size[1] + pixels[1]).astype(np.intp)
        np.minimum.at(image, pixel_indices.ravel(), depth.ravel())
        return image.reshape(1, *size)

    return lambda positions: np.stack(list(map(render_body, positions)))


def is_in_support(prior: Prior, positions: np.ndarray) -> np.ndarray:
    """Return whether each of `positions` lies within the bounds of `prior`."""
    return ((prior.low < positions) & (positions < prior.high)).all(axis=1)


def build_logdensity(
    scene: Scene, render: Renderer, image: np.ndarray, thread_count: int
) -> LogDensity:
    """Return the log posterior of `scene` given `image`, which calls `render` in threads.

    `thread_count` is the size of its thread pool.
    """
    observed, pool = np.moveaxis(image, -1, 0).copy(), ThreadPoolExecutor(thread_count)

    def compute_log_likelihood(positions: np.ndarray) -> np.ndarray:
        residuals = (render(positions) - observed).reshape(len(positions), -1)
        return (residuals.shape[1] - np.vecdot(residuals, residuals) / scene.sigma**2) / 2

    def compute_logdensity(positions: np.ndarray) -> np.ndarray:
        positions, values = np.float32(positions), np.full(len(positions), -np.inf)
        indices = np.flatnonzero(is_in_support(scene.prior, positions))
        batches = [indices[i : i + _BATCH_SIZE] for i in range(0, len(indices), _BATCH_SIZE)]
        log_likelihoods = pool.map(lambda rows: compute_log_likelihood(positions[rows]), batches)
        for rows, log_likelihood in zip(batches, log_likelihoods, strict=True):
            values[rows] = log_likelihood
        return values - np.sum(scene.prior.is_normal * positions**2, axis=1) / 2

    return compute_logdensity
