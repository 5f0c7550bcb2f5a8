"""Proposals learned from simulated images: k-means or a forest, with a KDE for each group.

scikit-learn fits the model. It is then stored as plain arrays, which JAX evaluates.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from imagine_jax import decision_trees
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import is_cpu_backend, prevent_fusion
from imagine_jax.sampling.mixtures import Kde, stack_pytrees
from imagine_jax.sampling.scene import Image, Observation, Scene

PROPOSAL_METHODS = ("kmeans", "forest")
_MAX_PCA_COMPONENTS = 32
_TREE_COUNT, _MAX_TREE_DEPTH = 10, 15
# A KDE uses at most this many members of each group.
_MAX_GROUP_MEMBERS = 128
# Sampling noise is slower than rendering, so the simulations reuse a pool of this many values.
_NOISE_POOL_SIZE = 1 << 24


class Examples(NamedTuple):
    """Simulated positions with their image features. `mean_image` replaces unobserved pixels."""

    positions: Float[np.ndarray, "n d"]
    features: Float[np.ndarray, "blocks n features"]
    mean_image: Float[np.ndarray, "h w c"]


class Groups(NamedTuple):
    """Examples grouped by k-means cluster or by tree leaf. Saved models store the field names.

    Attributes:
        origin: The mean of the features.
        basis: The principal components of the features.
        members: The example indices. Group g has `members[starts[g] : starts[g + 1]]`.
        starts: The offset of each group in `members`.
        centres: The cluster centres, which are empty for a forest.
        columns: The component that each node of each tree tests. K-means has no trees.
        thresholds: The largest value that goes to each node's first child.
        children: Each node's two children, which for a leaf are itself. Every node is a group.
    """

    origin: Float[Array, " features"]
    basis: Float[Array, "features components"]
    members: Int[Array, " memberships"]
    starts: Int[Array, " groups+1"]
    centres: Float[Array, "clusters components"]
    columns: Int[Array, "trees nodes"]
    thresholds: Float[Array, "trees nodes"]
    children: Int[Array, "trees nodes 2"]


class Learned(NamedTuple):
    """A fitted proposal model. `groups` is stacked, with an entry for each block of the scene."""

    positions: Float[Array, "n d"]
    mean_image: Image
    groups: Groups


def simulate(
    scene: Scene,
    key: PRNGKeyArray,
    count: int,
    hidden: Bool[np.ndarray, "h w"] | bool = False,
    batch_size: int = 250,
    watch: Callable[[range], Iterable[int]] = iter,
) -> Examples:
    """Sample positions from the prior, and compute the features of their noisy images.

    Args:
        scene: The generative model.
        key: The random key.
        count: The number of examples.
        hidden: A mask of the pixels that are never observed.
        batch_size: The number of examples in one compiled call.
        watch: Wraps the range of batch offsets, for example in a progress bar.
    """
    position_key, noise_key = jax.random.split(key)
    element_count, is_hidden = math.prod(scene.shape), jnp.asarray(hidden)[..., None]
    vmap_size = int(np.clip((2**18 if is_cpu_backend() else 2**26) // element_count, 1, batch_size))
    noise_count = int(np.clip(_NOISE_POOL_SIZE // element_count, 1, count))
    noise = scene.sigma * jax.random.normal(noise_key, (noise_count, *scene.shape))

    def sample_position(index: Array) -> Array:
        return scene.prior.sample(jax.random.fold_in(position_key, index))

    @jax.jit
    def compute_mean_image() -> Image:
        return lax.fori_loop(
            0, 64, lambda i, mean: mean + scene.image(sample_position(i)) / 64, noise[0] * 0
        )

    @jax.jit
    def simulate_batch(start: int, noise: Array, mean_image: Image) -> tuple[Array, Array]:
        def simulate_example(index: Array) -> tuple[Array, Array]:
            position = sample_position(index)
            image = scene.image(position) + noise[index % noise_count]
            return position, scene.compute_features(
                prevent_fusion(jnp.where(is_hidden, mean_image, image))
            )

        padded_size = math.ceil(batch_size / vmap_size) * vmap_size
        return lax.map(simulate_example, start + jnp.arange(padded_size), batch_size=vmap_size)

    mean_image, batches = compute_mean_image(), []
    for start in watch(range(0, count, batch_size)):
        batch = simulate_batch(start, noise, mean_image)
        positions, features = (np.asarray(x)[:batch_size] for x in batch)
        if not (np.isfinite(features).all() and np.isfinite(mean_image).all()):
            raise InputError(
                "the scene's render or features returns NaN or infinity for some samples of its"
                " prior; narrow the prior, or guard the function"
            )
        batches.append((positions, features))
    positions, features = (np.concatenate(x)[:count] for x in zip(*batches, strict=True))
    return Examples(positions, features.swapaxes(0, 1), np.asarray(mean_image))


def fit_proposal(
    scene: Scene, examples: Examples, method: str = "kmeans", members: int = 50, seed: int = 0
) -> Learned:
    """Fit a proposal model that groups examples with similar features, for each block.

    Args:
        scene: The generative model.
        examples: The result of `simulate`.
        method: `kmeans` or `forest`.
        members: The mean number of examples in a cluster, or the minimum in a leaf.
        seed: The seed for scikit-learn.
    """
    if method not in PROPOSAL_METHODS:
        raise InputError(
            f"there is no proposal method {method!r}; choose from: {', '.join(PROPOSAL_METHODS)}"
        )
    targets = (examples.positions - scene.prior.mean) / scene.prior.deviation
    groups = stack_pytrees(
        _fit_groups(features, targets[:, block], method, members, seed)
        for features, block in zip(examples.features, scene.block_masks, strict=True)
    )
    groups = jax.tree.map(
        lambda x: x.astype(np.float32 if x.dtype.kind == "f" else np.int32), groups
    )
    return Learned(examples.positions, examples.mean_image, groups)  # type: ignore[arg-type]


def _fit_groups(
    features: np.ndarray, targets: np.ndarray, method: str, group_size: int, seed: int
) -> Groups:
    from sklearn.cluster import MiniBatchKMeans
    from sklearn.decomposition import PCA

    pca = PCA(min(_MAX_PCA_COMPONENTS, *features.shape), random_state=seed)
    with np.errstate(invalid="ignore"):  # Constant features have an explained variance of 0 / 0.
        points = pca.fit_transform(features)
    group_count = max(len(points) // group_size, 1)
    if method == "kmeans":
        kmeans = MiniBatchKMeans(
            group_count,
            init="random",
            n_init=1,
            batch_size=max(4 * group_count, 1024),
            max_iter=10,
            random_state=seed,
        )
        labels = kmeans.fit_predict(points)
        # An empty cluster must never be the nearest.
        is_empty = np.bincount(labels, minlength=group_count)[:, None] == 0
        centres = np.where(is_empty, np.inf, kmeans.cluster_centers_)
        trees = np.zeros((0, 0), int), np.zeros((0, 0)), np.zeros((0, 0, 2), int)
    else:
        labels, trees = _fit_forest(points, targets, group_size, seed, node_count=2 * group_count)
        centres, group_count = points[:0], trees[0].size
    order = np.argsort(labels, axis=None, kind="stable")
    starts = np.searchsorted(labels.ravel()[order], np.arange(group_count + 1))
    return Groups(pca.mean_, pca.components_.T, order % len(points), starts, centres, *trees)  # type: ignore[arg-type]


def _fit_forest(
    points: np.ndarray, targets: np.ndarray, min_leaf_size: int, seed: int, node_count: int
) -> tuple[Int[np.ndarray, "trees n"], tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return each example's group in each tree, and the tree arrays, padded to `node_count`."""
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(
        _TREE_COUNT,
        max_depth=_MAX_TREE_DEPTH,
        min_samples_leaf=min_leaf_size,
        n_jobs=-1,
        random_state=seed,
    ).fit(points, targets[:, 0] if targets.shape[1] == 1 else targets)
    columns = np.zeros((_TREE_COUNT, node_count), int)
    thresholds = np.zeros((_TREE_COUNT, node_count))
    children = np.tile(np.arange(node_count)[:, None], (_TREE_COUNT, 1, 2))
    for index, tree in enumerate(estimator.tree_ for estimator in forest.estimators_):
        split_nodes = np.flatnonzero(tree.children_left >= 0)
        columns[index, split_nodes] = tree.feature[split_nodes]
        thresholds[index, split_nodes] = tree.threshold[split_nodes]
        children[index, split_nodes] = np.c_[tree.children_left, tree.children_right][split_nodes]
    labels = forest.apply(points).T + node_count * np.arange(_TREE_COUNT)[:, None]
    return labels, (columns, thresholds, children)


def _find_groups(groups: Groups, features: Float[Array, " features"], cluster_count: int) -> Array:
    """Return the indices of the nearest clusters, nearest first, or of the leaf in each tree."""
    point = jnp.sum((features - groups.origin)[:, None] * groups.basis, axis=0)
    if len(groups.centres):
        distances = jnp.sum((groups.centres - point) ** 2, axis=-1)
        return lax.top_k(-distances, min(cluster_count, len(distances)))[1]
    trees = groups.columns, groups.thresholds, groups.children
    return decision_trees.find_leaves(*trees, point[None], _MAX_TREE_DEPTH)[:, 0]


def build_proposal(
    scene: Scene,
    learned: Learned,
    observation: Observation,
    bandwidth: float = 0.05,
    cluster_count: int = 1,
    parity: Int[Array, ""] | None = None,
) -> Kde:
    """Build a KDE of the examples whose images resemble the observation, stacked over the blocks.

    Args:
        scene: The generative model.
        learned: The result of `fit_proposal`.
        observation: The image to condition on.
        bandwidth: The KDE's bandwidth, in standard deviations of the prior.
        cluster_count: The number of nearest clusters. The nearest one's members come first.
        parity: If 0 or 1, use only the examples with even or odd indices, unless there are none.
    """
    image = jnp.moveaxis(observation.planes, 0, -1)
    image = jnp.where(observation.weight[..., None] > 0, image, learned.mean_image)
    features = scene.compute_features(image)

    def build_block_kde(groups: Groups, features: Array, block: Array) -> Kde:
        group_indices = _find_groups(groups, features, cluster_count)[:, None]
        offsets = groups.starts[group_indices] + jnp.arange(_MAX_GROUP_MEMBERS)
        is_used = offsets < groups.starts[group_indices + 1]
        members = groups.members[offsets]
        if parity is not None:
            has_parity = is_used & (members % 2 == parity)
            is_used = jnp.where(has_parity.any(), has_parity, is_used)
        weights = (is_used / jnp.maximum(is_used.sum(axis=1, keepdims=True), 1)).ravel()
        centres = jnp.asarray(learned.positions)[members.ravel()]
        bandwidths = bandwidth * scene.prior.deviation
        return Kde(centres, weights / weights.sum(), bandwidths, scene.prior.period, block)

    return jax.vmap(build_block_kde)(learned.groups, features, jnp.asarray(scene.block_masks))
