"""The neighbour tables of a run, retrieved with its inputs or with the generator's layers."""

import logging
from functools import partial
from pathlib import Path

import numpy as np

from imagine_jax.data.adversarial.neighbours import (
    NeighbourTable,
    build_neighbour_table,
    load_or_build_table,
)
from imagine_jax.data.adversarial.problem import AdversarialProblem
from imagine_jax.data.records import Records
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.image.batching import map_image_chunks
from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.imagination import Layer
from imagine_jax.inference.adversarial.generator import GenerateLayers
from imagine_jax.lazy_arrays import map_rows
from imagine_jax.training.run import Run

_log = logging.getLogger(__name__)


def update_neighbour_tables(
    run: Run, problem: AdversarialProblem, step: int = 0, generate: GenerateLayers | None = None
) -> dict[Path, NeighbourTable]:
    """Return a table for each layer of `problem` by path, rebuilding stale ones in `run.workdir`.

    With `generate`, the queries are the generated layers, and the tables apply from `step` on.
    These are stored too, so that a resumed run uses the same ones. A layer without a distance
    keeps its first table. A problem without inputs has no tables.
    """
    tables = {}
    for layer in problem.task.layers if problem.inputs else ():
        generate_layer = generate if layer.distance else None
        suffix = f".{step}.npz" if generate_layer else ".npz"
        path = run.workdir.neighbours / f"{layer.name}{suffix}"
        tables[path] = _update_table(path, run, problem, layer, generate_layer)
    return tables


def remove_neighbour_tables(run: Run, step: int) -> None:
    """Remove the tables of `run` that apply from `step` on."""
    directory = run.workdir.neighbours
    for path in list(directory.iterdir()) if directory.exists() else ():
        if path.name.endswith(f".{step}.npz"):
            path.unlink()


def _update_table(
    path: Path, run: Run, problem: AdversarialProblem, layer: Layer, generate: GenerateLayers | None
) -> NeighbourTable:
    assert problem.inputs
    inputs, memory, distance = problem.inputs, problem.memory[layer.name], layer.distance
    k, exclude_own = run.config.retrieval.k, run.config.retrieval.exclude_own

    def build_table() -> NeighbourTable:
        _log.info("Retrieving %s for %d inputs among %d", layer.name, len(inputs), len(memory))
        group_ids = inputs.columns.get(f"source_{layer.name}", inputs["source"])
        queries = inputs.with_columns(source=group_ids)
        if generate:
            queries = _generate_queries(queries, generate, layer.name, memory["image"].dtype)
        return build_neighbour_table(queries, memory, distance, k, exclude_own)

    fingerprint = compute_fingerprint(
        inputs.fingerprint, memory.fingerprint, distance and distance.name, k, exclude_own
    )
    return load_or_build_table(path, fingerprint, build_table)


def _generate_queries(
    inputs: Records, generate: GenerateLayers, layer_name: str, dtype: np.dtype
) -> Records:
    def generate_pixels(images: np.ndarray, visible: np.ndarray) -> np.ndarray:
        return quantise_image(generate(dequantise_image(images), visible)[layer_name], dtype)

    layer = map_rows(partial(map_image_chunks, generate_pixels), inputs["image"], inputs["visible"])
    return inputs.with_columns(image=layer).apply_visibility(True)
