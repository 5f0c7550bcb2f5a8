"""Traversal of decision trees that are stored as arrays, in JAX."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from imagine_jax.runtime.xla import gather_clipped


def find_leaves(
    columns: Int[Array, "trees nodes"],
    thresholds: Float[Array, "trees nodes"],
    children: Int[Array, "trees nodes 2"],
    points: Float[Array, "n features"],
    depth: int | Int[Array, ""],
) -> Int[Array, "trees n"]:
    """Return the leaf of each point in each tree, as an index into the flattened (trees, nodes).

    Args:
        columns: The index of the feature that each node tests.
        thresholds: A point goes to the node's second child if its feature exceeds this.
        children: Each node's two children, which for a leaf are itself.
        points: The feature vectors.
        depth: The maximum depth of the trees.
    """
    roots = columns.shape[1] * jnp.arange(len(columns))[:, None]
    point_offsets = points.shape[1] * jnp.arange(len(points))
    tables = columns, thresholds, children + roots[..., None], points
    columns, thresholds, children, points = map(jnp.ravel, tables)

    def descend_level(_: int, nodes: Array) -> Array:
        values = gather_clipped(points, point_offsets + gather_clipped(columns, nodes))
        is_above = values > gather_clipped(thresholds, nodes)
        return gather_clipped(children, 2 * nodes + is_above)

    return lax.fori_loop(0, depth, descend_level, roots + jnp.zeros_like(point_offsets))
