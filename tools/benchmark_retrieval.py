"""Time `retrieval.nearest` against faiss's flat index on MNIST, and check both by brute force."""

from functools import partial
from pathlib import Path

import faiss
import numpy as np
from absl import app, flags
from baselines import search_by_brute_force
from timing import time_call, time_rounds

from imagine_jax.data.benchmarks import mnist
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.retrieval import nearest

DATA_DIR = flags.DEFINE_string("data_dir", None, "The directory that holds mnist/.", required=True)
QUERY_COUNT = flags.DEFINE_integer("queries", 2500, "The number of query digits.")
MEMORY_COUNT = flags.DEFINE_integer("memories", 60000, "The number of other digits to search.")
NEIGHBOUR_COUNT = 10
_ROUND_COUNT = 5


def search_with_faiss(queries: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared distances of the rows of `memory` nearest to `queries`."""
    index = faiss.IndexFlatL2(memory.shape[1])
    index.add(memory)
    return index.search(queries, NEIGHBOUR_COUNT)[::-1]


def make_visibility_masks(count: int) -> np.ndarray:
    """Return `count` flattened 28x28 masks, each false in a random 14x14 square."""
    visible = np.ones((count, 28, 28), bool)
    corners = np.random.default_rng(0).integers(15, size=(count, 2))
    for mask, (top, left) in zip(visible, corners, strict=True):
        mask[top : top + 14, left : left + 14] = False
    return visible.reshape(count, -1)


def main(_: list[str]) -> None:
    directory = Path(DATA_DIR.value, "mnist")
    digits = np.concatenate([mnist.read_idx(directory, split)[0] for split in ("train", "t10k")])
    if (required_count := MEMORY_COUNT.value + QUERY_COUNT.value) > len(digits):
        raise app.UsageError(
            f"--memories and --queries sum to {required_count}, but there are only {len(digits)}"
            " digits; lower either"
        )
    digits = dequantise_image(digits).reshape(len(digits), -1)
    memory, queries = digits[: MEMORY_COUNT.value], digits[-QUERY_COUNT.value :]
    visible = make_visibility_masks(len(queries))
    search = partial(nearest, queries, memory, NEIGHBOUR_COUNT)
    calls = {
        "faiss flat": partial(search_with_faiss, queries, memory),
        "nearest": search,
        "nearest, a hole in each query": partial(search, visible),
    }
    first_results = [time_call(call) for call in calls.values()]
    median_seconds = np.median(time_rounds([*calls.values()], _ROUND_COUNT), axis=0)
    unmasked, masked = (
        search_by_brute_force(queries, memory, NEIGHBOUR_COUNT, mask)
        for mask in (np.ones_like(visible), visible)
    )
    print("| | First call (s) | Median (s) | Speed against faiss | Queries equal to brute force |")
    for name, ((indices, _), first_seconds), seconds, expected in zip(
        calls, first_results, median_seconds, (unmasked, unmasked, masked), strict=True
    ):
        print(
            f"| {name} | {first_seconds:.2f} | {seconds:.2f} | {median_seconds[0] / seconds:.2f}x"
            f" | {np.all(indices == expected, axis=1).sum()} |"
        )


if __name__ == "__main__":
    app.run(main)
