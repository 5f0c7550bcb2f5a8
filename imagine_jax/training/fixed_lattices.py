"""Precomputed lattices, for training stages that do not change the filter's features."""

import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict

from imagine_jax.bilateral.lattice import Lattice
from imagine_jax.runtime.progress import track_progress
from imagine_jax.training.supervised import Objective

_log = logging.getLogger(__name__)

# From an example and each lattice's capacity, or None, to the lattices and the loss's other inputs.
BuildLattices = Callable[[PyTree, Sequence[int | None]], tuple[Sequence[Lattice], PyTree]]


def precompute_lattices(
    objective: Objective,
    build_lattices: BuildLattices,
    lattice_count: int,
    max_examples: int,
    config: ConfigDict,
) -> PyTree:
    """Build lattices for examples, padded to common capacities and stacked along axis 0.

    Args:
        objective: Supplies the records and makes the examples.
        build_lattices: Is applied to each example.
        lattice_count: The number of lattices that it returns.
        max_examples: The example count, unless fewer fit in `config.filter.most_mib`.
        config: Also supplies the `seed`.
    """
    record_count = len(jax.tree.leaves(objective.records)[0])
    order = np.random.RandomState(config.seed).permutation(record_count)

    def get_record(index: int) -> PyTree:
        return jax.tree.map(lambda array: array[order[index % record_count]], objective.records)

    def build_example(record: PyTree, index: Array, capacities: Sequence[int | None]) -> PyTree:
        key = jax.random.fold_in(jax.random.key(config.seed), index)
        return build_lattices(objective.make_example(record, key), capacities)

    # The compiler removes the parts of a lattice that its vertex count does not depend on.
    @jax.jit
    def count_vertices(record: PyTree, index: Array) -> list[Array]:
        lattices, _ = build_example(record, index, [None] * lattice_count)
        return [lattice.vertex_count for lattice in lattices]

    counts = [jax.device_get(count_vertices(get_record(i), i)) for i in range(max_examples)]
    capacities = tuple(np.maximum(np.max(counts, axis=0), 1).tolist())
    build_padded = jax.jit(build_example, static_argnums=2)
    first = build_padded(get_record(0), 0, capacities)
    example_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(first))
    count = max(min(max_examples, config.filter.most_mib * 2**20 // example_bytes), 1)
    if count < max_examples:
        message = "The lattices of %d of %d examples fit in --config.filter.most_mib"
        _log.info(message, count, max_examples)
    result = jax.tree.map(lambda leaf: np.empty((count, *leaf.shape), leaf.dtype), first)
    for index in track_progress(range(count), "Building lattices", "example"):
        example = build_padded(get_record(index), index, capacities) if index else first
        for array, leaf in zip(jax.tree.leaves(result), jax.tree.leaves(example), strict=True):
            array[index] = leaf
    return result
