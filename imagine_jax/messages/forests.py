"""Regression forests with a linear model for the mean, and a constant variance, in each leaf."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from imagine_jax import decision_trees
from imagine_jax.messages.families import Moments, dot_product
from imagine_jax.messages.layered import Context
from imagine_jax.runtime.xla import gather_clipped, prevent_fusion, sum_unrolled

# The number of candidate splits at each node, and the maximum number of examples that score them.
_SPLIT_CANDIDATE_COUNT, _MAX_SCORING_EXAMPLES = 24, 2000
# The minimum variance of a leaf, as a fraction of the variance of all targets.
_MIN_RELATIVE_VARIANCE = 1e-6


class Growth(NamedTuple):
    """The hyperparameters of a forest.

    Attributes:
        trees: The number of trees.
        depth: The maximum depth of a tree.
        leaf: The minimum number of examples in a leaf.
        ridge: The ridge penalty that shrinks a node's weights towards its parent's, in units of
            examples.
        rows: The maximum number of examples for one tree, which also uses at most 80% of all.
    """

    trees: int = 6
    depth: int = 10
    leaf: int = 20
    ridge: float = 1.0
    rows: int = 100_000


class Forest(NamedTuple):
    """A fitted forest as arrays. Saved models store the field names.

    Attributes:
        columns: The index of the split feature that each node tests.
        thresholds: The largest value that goes to each node's first child.
        children: Each node's two children, which for a leaf are itself.
        depth: The maximum depth of a tree.
        origin: The mean of the linear features, which is subtracted from them.
        weights: Each node's regression weights, with the intercept last.
        variances: Each node's predictive variances.
    """

    columns: Int[Array, "trees nodes"]
    thresholds: Float[Array, "trees nodes"]
    children: Int[Array, "trees nodes 2"]
    depth: Int[Array, ""]
    origin: Float[Array, " linear"]
    weights: Float[Array, "trees nodes outputs linear+1"]
    variances: Float[Array, "trees nodes outputs"]


class _Node(NamedTuple):
    column: int
    threshold: float
    children: tuple[int, int]
    weights: np.ndarray
    variances: np.ndarray


def _solve_ridge(
    grams: np.ndarray, input_count: int, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and the explained sum of squares, from `grams` of [inputs, residuals]."""
    penalty = np.diag([*[ridge] * (input_count - 1), 0]) + 1e-9 * np.eye(input_count)
    cross_products = grams[..., :input_count, input_count:]
    weights = np.linalg.solve(grams[..., :input_count, :input_count] + penalty, cross_products)
    return weights, np.sum(weights * cross_products, axis=(-2, -1))


def _find_best_split(
    rng: np.random.Generator,
    split_features: np.ndarray,
    inputs_and_residuals: np.ndarray,
    input_count: int,
    config: Growth,
) -> tuple[int, float] | None:
    """Return the random (column, threshold) whose children's linear fits have the lowest error."""
    example_count, feature_count = split_features.shape
    columns = rng.integers(feature_count, size=_SPLIT_CANDIDATE_COUNT)
    thresholds = split_features[rng.integers(example_count, size=_SPLIT_CANDIDATE_COUNT), columns]
    is_right = split_features[:, columns] > thresholds
    right_counts = is_right.sum(axis=0)
    min_counts = np.minimum(right_counts, example_count - right_counts)
    valid_indices = np.flatnonzero(min_counts >= config.leaf)
    if not valid_indices.size:
        return None
    subset = inputs_and_residuals[:_MAX_SCORING_EXAMPLES]
    right_subsets = (subset[is_right[:_MAX_SCORING_EXAMPLES, index]] for index in valid_indices)
    right_grams = np.stack([rows.T @ rows for rows in right_subsets])
    grams = np.stack([right_grams, subset.T @ subset - right_grams])
    _, explained_squares = _solve_ridge(grams, input_count, config.ridge)
    best_index = valid_indices[explained_squares.sum(axis=0).argmax()]
    return columns[best_index], thresholds[best_index]


def _fit_tree(
    rng: np.random.Generator,
    split_features: np.ndarray,
    inputs: np.ndarray,
    targets: Moments,
    config: Growth,
) -> list[_Node]:
    """Fit a tree to shuffled examples. Each node fits the residuals of its parent."""
    nodes: list[_Node] = []
    input_count = inputs.shape[1]

    def fit_subtree(rows: np.ndarray, parent_weights: np.ndarray, max_depth: int) -> int:
        node_inputs = inputs[rows]
        table = np.hstack([node_inputs, targets.mean[rows] - node_inputs @ parent_weights])
        update, _ = _solve_ridge(table.T @ table, input_count, config.ridge)
        table[:, input_count:] -= node_inputs @ update
        index, weights = len(nodes), parent_weights + update
        # Residuals on the training examples underestimate the error.
        degrees_of_freedom = max(len(rows) - input_count, len(rows) / 4)
        residual_variances = np.sum(table[:, input_count:] ** 2, axis=0) / degrees_of_freedom
        variances = residual_variances + targets.variance[rows].mean(0)
        nodes.append(_Node(0, 0, (index, index), weights, variances))
        if max_depth and (
            split := _find_best_split(rng, split_features[rows], table, input_count, config)
        ):
            column, threshold = split
            is_right = split_features[rows, column] > threshold
            left = fit_subtree(rows[~is_right], weights, max_depth - 1)
            right = fit_subtree(rows[is_right], weights, max_depth - 1)
            nodes[index] = _Node(column, threshold, (left, right), weights, variances)
        return index

    initial_weights = np.zeros((input_count, targets.mean.shape[1]))
    fit_subtree(np.arange(len(inputs)), initial_weights, config.depth)
    return nodes


def fit_forest(
    context: Context, targets: Moments, growth: Growth = Growth(), seed: int = 0
) -> Forest:
    """Fit a regression forest in NumPy.

    Args:
        context: The features, each of shape (examples, features).
        targets: The moments, each of shape (examples, outputs). An exact value has variance 0.
        growth: The hyperparameters.
        seed: The seed of the subsampling and of the candidate splits.
    """
    splits, linear = np.asarray(context.splits, np.float32), np.asarray(context.linear)
    mean, variance = map(np.asarray, targets)
    origin = linear.mean(axis=0, dtype=np.float64).astype(np.float32)
    input_scale, target_scale = (np.std(x, axis=0, dtype=np.float64) for x in (linear, mean))
    # Standardising a feature that varies only by rounding would amplify the rounding error.
    input_scale = np.where(input_scale > 3e-7 * np.abs(origin), input_scale, np.inf)
    target_scale = np.where(target_scale > 0, target_scale, 1)
    rng, trees = np.random.default_rng(seed), []
    row_count = min(growth.rows, math.ceil(4 * len(mean) / 5))
    for _ in range(growth.trees):
        rows = rng.choice(len(mean), row_count, replace=False)
        inputs = np.c_[(linear[rows] - origin) / input_scale, np.ones(row_count)]
        scaled_targets = Moments(mean[rows] / target_scale, variance[rows] / target_scale**2)
        # The matrices are small, so on a busy machine BLAS threads mostly wait for each other.
        with threadpool_limits(1, "blas"):
            trees.append(_fit_tree(rng, splits[rows], inputs, scaled_targets, growth))
    node_count = max(map(len, trees))
    trees = [nodes + nodes[-1:] * (node_count - len(nodes)) for nodes in trees]
    columns, thresholds, children, weights, variances = (
        np.array([[node[field] for node in nodes] for nodes in trees]) for field in range(5)
    )
    weights = (weights * target_scale).mT / np.append(input_scale, 1)
    variances = np.maximum(variances, _MIN_RELATIVE_VARIANCE) * target_scale**2
    arrays = columns, thresholds.astype(float), children, growth.depth, origin, weights, variances
    return Forest(*map(jnp.asarray, arrays))


def forest_moments(forest: Forest, context: Context) -> Moments:
    """Predict (rows, outputs) moments for `context`, as the mixture of the trees of `forest`."""
    leaves = decision_trees.find_leaves(*forest[:3], context.splits, forest.depth)
    inputs = jnp.pad(context.linear - forest.origin, ((0, 0), (0, 1)), constant_values=1)
    weights, variances = (
        gather_clipped(x.reshape(-1, *x.shape[2:]), leaves)
        for x in (forest.weights, forest.variances)
    )
    tree_means = prevent_fusion(dot_product(weights, prevent_fusion(inputs)[:, None]))
    mean = sum_unrolled(tree_means) / len(tree_means)
    return Moments(mean, sum_unrolled(variances + (tree_means - mean) ** 2) / len(tree_means))
