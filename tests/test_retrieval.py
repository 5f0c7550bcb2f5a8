"""Exact nearest-neighbour search, compared with brute force."""

import tracemalloc

import numpy as np
import pytest

from imagine_jax import retrieval
from imagine_jax.errors import InputError
from imagine_jax.retrieval import nearest


def search_brute_force(queries, memory, k, visible=True, excluded=False):
    differences = np.float64(queries)[:, None] - np.float64(memory)
    mask = np.broadcast_to(visible, queries.shape)[:, None]
    distances = (np.where(mask, differences, 0) ** 2).reshape(len(queries), len(memory), -1).sum(2)
    distances = np.where(excluded, np.inf, distances)
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return order, np.take_along_axis(distances, order, axis=1)


def assert_same_neighbours(actual, expected):
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-6)


@pytest.fixture
def _small_blocks(monkeypatch):
    monkeypatch.setattr(retrieval, "_MAX_QUERY_ROWS", 8)
    monkeypatch.setattr(retrieval, "_MAX_MEMORY_ROWS", 16)


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("seed", range(6))
def test_nearest_matches_brute_force_across_blocks(seed):
    rng = np.random.default_rng(seed)
    query_count, memory_count = rng.integers(1, 30), rng.integers(30, 90)
    k = rng.integers(1, 20)
    queries, memory = (
        rng.random((rows, 5, 4, 3), np.float32) for rows in (query_count, memory_count)
    )
    visible = rng.random((query_count, 5, 4, 1)) < 0.6
    query_groups, memory_groups = (
        rng.integers(9, size=query_count),
        rng.integers(9, size=memory_count),
    )
    assert_same_neighbours(nearest(queries, memory, k), search_brute_force(queries, memory, k))
    assert_same_neighbours(
        nearest(
            queries,
            memory,
            k,
            visible[..., 0],
            query_sources=query_groups,
            memory_sources=memory_groups,
        ),
        search_brute_force(queries, memory, k, visible, query_groups[:, None] == memory_groups),
    )


def test_shared_mask_is_broadcast_and_masked_nans_are_ignored():
    rng = np.random.default_rng(0)
    queries, memory = (rng.random((rows, 6, 5, 1), np.float32) for rows in (7, 40))
    visible = rng.random((6, 5)) < 0.5
    expected = search_brute_force(queries, memory, 3, visible[..., None])
    queries[:, ~visible] = np.nan
    assert_same_neighbours(nearest(queries, memory, 3, visible), expected)


def test_ties_go_to_the_lower_index():
    rng = np.random.default_rng(0)
    queries, memory = (rng.integers(2, size=(rows, 3), dtype=np.uint8) for rows in (9, 300))
    assert_same_neighbours(nearest(queries, memory, 5), search_brute_force(queries, memory, 5))


def test_differences_below_float32_rounding_are_still_ordered():
    rng = np.random.default_rng(0)
    centres = rng.choice([-1000.0, 1000.0], (2, 64))
    memory = np.float32(centres.repeat(100, axis=0) + 0.01 * rng.normal(size=(200, 64)))
    queries = np.float32(centres + 0.01 * rng.normal(size=(2, 64)))
    assert_same_neighbours(nearest(queries, memory, 4), search_brute_force(queries, memory, 4))


def test_group_labels_can_be_strings_or_64_bit_integers():
    memory = np.float32([[0], [1], [2]])
    for labels in (["a", "b", "c"], [7, 7 + 2**32, 7 + 2**40]):
        indices, _ = nearest(memory, memory, 1, query_sources=labels, memory_sources=labels)
        assert indices.tolist() == [[1], [0], [1]]


def test_peak_host_memory_is_under_a_tenth_of_the_distance_matrix():
    rng = np.random.default_rng(0)
    queries, memory = rng.random((1000, 8), np.float32), rng.random((50_000, 8), np.float32)
    tracemalloc.start()
    nearest(queries, memory, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(queries) * len(memory) * 4 / 10


@pytest.mark.parametrize(
    ("queries", "memory", "k", "visible", "message"),
    [
        (np.zeros((2, 3)), np.zeros((5, 4)), 1, None, "same shape"),
        (np.zeros((2, 3)), np.zeros((5, 3)), 6, None, "only 5 memories"),
        (np.zeros((2, 3)), np.zeros((5, 3)), 1, np.ones((2, 2)), "does not broadcast"),
        (np.full((2, 3), np.nan), np.zeros((5, 3)), 1, None, "NaN"),
        (np.zeros((2, 3)), np.full((5, 3), np.nan), 1, None, "NaN"),
    ],
)
def test_invalid_arguments_raise_input_error(queries, memory, k, visible, message):
    with pytest.raises(InputError, match=message):
        nearest(queries, memory, k, visible)
