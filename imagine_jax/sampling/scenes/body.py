"""A depth image of a person in a fixed pose in front of a wall."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import reduce
from jaxtyping import Array, Float, Int

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.renderers.depth import compute_patch_extents, render_depth_image
from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled
from imagine_jax.sampling.priors import Normal, Parameters, Prior
from imagine_jax.sampling.scene import Image, Scene
from imagine_jax.sampling.scenes import SIGMA
from imagine_jax.sampling.scenes.shapes import ShapeBasis, ShapeSpace

# In metres: two distances from the camera, and the height that the image spans at the body.
BODY_DISTANCE, WALL_DISTANCE, VIEW_HEIGHT = 2.5, 2.8, 2.4
# Vertices within cells of this size are merged. The face and the hands have thousands.
_MERGE_CELL_PX = 2.0
# Shape vectors up to this norm are rendered completely. One prior sample in 40,000 exceeds it.
_MAX_SHAPE_NORM = 5.8
_FEATURE_GRID = 15, 10


def apply_shape(basis: ShapeBasis, shape: Float[Any, " components"]) -> Float[Any, "n 3"]:
    """Return the mean points of `basis` plus its components weighted by `shape`."""
    # An accelerator would compute a matrix product at reduced precision.
    terms = zip(shape, basis[1:], strict=True)
    return basis[0] + sum_unrolled(coefficient * component for coefficient, component in terms)


def project_points(points: Float[Any, "n 3"], size: tuple[int, int]) -> Float[Any, "n 3"]:
    """Project `points` to (row, column, depth) in an image of `size`.

    The optical axis is horizontal, at half the height of the view.
    """
    depth = BODY_DISTANCE - points[:, 2]
    scale = size[0] / VIEW_HEIGHT * BODY_DISTANCE / depth
    row = (size[0] - 1) / 2 + (VIEW_HEIGHT / 2 - 0.15 - points[:, 1]) * scale
    column = (size[1] - 1) / 2 + points[:, 0] * scale
    return get_array_namespace(points).stack([row, column, depth], axis=1)


def _cluster_vertices(
    space: ShapeSpace, cell_size: float
) -> tuple[ShapeBasis, Int[np.ndarray, "t 3"]]:
    """Average the vertices in each cube of `cell_size`, and drop degenerate triangles."""
    _, cell_ids, counts = np.unique(
        space.vertices[0] // cell_size, axis=0, return_inverse=True, return_counts=True
    )
    merged = np.zeros((len(space.vertices), len(counts), 3), np.float32)
    contributions = space.vertices / counts[cell_ids, None]
    np.add.at(merged.swapaxes(0, 1), cell_ids, contributions.swapaxes(0, 1))
    triangles = cell_ids[space.triangles]
    return merged, triangles[(triangles != np.roll(triangles, 1, axis=1)).all(axis=1)]


def compute_depth_features(image: Image) -> Float[Array, " features"]:
    """Compute each grid cell's mean and standard deviation in `image`, and the silhouette size."""
    row_count, column_count = _FEATURE_GRID
    cell_height, cell_width = image.shape[0] // row_count, image.shape[1] // column_count
    relief = prevent_fusion(
        WALL_DISTANCE - image[: cell_height * row_count, : cell_width * column_count, 0]
    )

    def average_cells(plane: Array) -> Array:
        row_means = prevent_fusion(plane).reshape(row_count, cell_height, -1).mean(axis=1)
        return reduce(row_means, "h (w b) -> (h w)", "mean", b=cell_width)

    mean, mean_square = map(average_cells, (relief, relief**2))
    is_body = prevent_fusion(jnp.float32(relief > 6 * SIGMA))
    extents = [jnp.sum(is_body.max(axis=axis)) * VIEW_HEIGHT / len(image) for axis in (1, 0)]
    return jnp.hstack([mean, jnp.sqrt(jnp.abs(mean_square - mean**2)), *extents])


def build_render_mesh(
    space: ShapeSpace, size: tuple[int, int]
) -> tuple[ShapeBasis, np.ndarray, int]:
    """Simplify the mesh of `space` for images of `size`.

    Returns:
        The vertex basis, the triangles, and the maximum number of patches to rasterise.
    """
    basis, triangles = _cluster_vertices(space, _MERGE_CELL_PX * VIEW_HEIGHT / size[0])
    directions = np.random.default_rng(0).normal(size=(128, len(basis) - 1))
    shapes = _MAX_SHAPE_NORM * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    corners = (project_points(apply_shape(basis, x), size).T[:2, triangles.T] for x in shapes)
    patch_counts = np.array([compute_patch_extents(x)[1].prod(axis=0) for x in corners])
    triangles = triangles[patch_counts.any(axis=0)].astype(np.int32)
    return basis, triangles, int(patch_counts.sum(axis=1).max())


def scene(space: ShapeSpace, size: tuple[int, int] = (430, 260)) -> Scene:
    """Build the scene for the bodies in `space` and images of `size`.

    The parameter `shape` has a standard normal prior. The derived measurements are in metres.
    """
    basis, triangles, max_patches = build_render_mesh(space, size)

    def render(parameters: Parameters) -> Array:
        points = project_points(prevent_fusion(apply_shape(basis, parameters["shape"])), size)
        return render_depth_image(points, triangles, size, WALL_DISTANCE, max_patches)

    def compute_measurements(parameters: Parameters) -> dict[str, Array]:
        segments = {
            name: apply_shape(np.diff(polyline, axis=1), parameters["shape"])
            for name, polyline in space.tapes.items()
        }
        return {name: jnp.linalg.norm(x, axis=1).sum() for name, x in segments.items()}

    return Scene(
        Prior(shape=Normal(shape=(len(basis) - 1,))),
        render,
        SIGMA,
        features=compute_depth_features,
        derived=compute_measurements,
        candidates=4,
        is_depth=True,
    )


def compute_surface_statistics(
    space: ShapeSpace, shapes: Float[np.ndarray, "k components"]
) -> tuple[Float[np.ndarray, "n 3"], Float[np.ndarray, " n"]]:
    """Compute each vertex's mean over `shapes` in `space`, and its RMS distance from that mean."""
    components, covariance = space.vertices[1:], np.cov(shapes.T, dtype=np.float64)
    variance = np.einsum("inx,ij,jnx->n", components, covariance, components, optimize=True)
    return apply_shape(space.vertices, shapes.mean(axis=0)), np.sqrt(np.maximum(variance, 0))
