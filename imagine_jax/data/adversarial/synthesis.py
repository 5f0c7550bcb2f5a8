"""Synthetic inputs, rendered from independently sampled memories."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from imagine_jax.data.adversarial.memories import MemorySplits
from imagine_jax.data.batches import dequantise_batch
from imagine_jax.data.records import Records
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.image.batching import map_image_chunks
from imagine_jax.image.conversion import quantise_image
from imagine_jax.imagination import Task
from imagine_jax.lazy_arrays import select_rows
from imagine_jax.renderers import Layers

# Crops or positions the layers of one example before they are rendered.
LayerTransform = Callable[[PRNGKeyArray, Layers], Layers]

# The limit keeps the cost of retrieval linear in the number of memories, not quadratic.
_MAX_SYNTHETIC_INPUTS = 2500
MAX_SYNTHETIC_PIXELS = _MAX_SYNTHETIC_INPUTS * 160**2


def render_pairs(
    task: Task,
    memory: Mapping[str, Records],
    count: int,
    seed: int,
    transform_layers: LayerTransform = lambda _, layers: layers,
) -> Records:
    """Render `count` inputs of `task` from `memory`, and return them with their true layers.

    `seed` permutes each layer independently, and every record is used once before any is repeated.
    `transform_layers` is applied before rendering.
    """
    rng = np.random.default_rng(seed)
    indices = {name: np.resize(rng.permutation(len(x)), count) for name, x in memory.items()}
    dtype = np.result_type(*(records["image"].dtype for records in memory.values()))

    @jax.jit
    @jax.vmap
    def render_batch(pixels: Layers, example_seed: Array) -> tuple[Array, Layers]:
        key = jax.random.fold_in(jax.random.key(0), example_seed)
        layers = transform_layers(key, {name: dequantise_batch(x) for name, x in pixels.items()})
        return task.render(layers), layers

    def render_chunk(pixels: Layers, seeds: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return jax.tree.map(
            lambda x: quantise_image(np.array(x), dtype), render_batch(pixels, seeds)
        )

    pixels = {
        name: select_rows(records["image"], indices[name]) for name, records in memory.items()
    }
    images, truth = map_image_chunks(render_chunk, pixels, rng.integers(2**31, size=count))
    columns = {"id": np.arange(count), "image": images}
    for name, records in memory.items():
        group_ids = records["source"][indices[name]]
        columns |= {f"truth_{name}": truth[name], f"source_{name}": group_ids}
        columns.setdefault("source", group_ids)
        if "category" in records.columns:
            columns["category"] = records["category"][indices[name]]
    # The pixels are not hashed, since their last bit may differ between devices.
    digest = compute_fingerprint([records.fingerprint for records in memory.values()], count, seed)
    return Records(digest, columns).apply_visibility(True)


def count_synthetic_inputs(memory: Records) -> int:
    """Return the number of inputs to synthesise from `memory`. All of them are held in RAM."""
    return min(memory.count_within(MAX_SYNTHETIC_PIXELS), _MAX_SYNTHETIC_INPUTS)


def render_inputs(
    task: Task,
    splits: MemorySplits,
    seed: int,
    transform_layers: LayerTransform = lambda _, layers: layers,
) -> Records:
    """Return `render_pairs` of `splits.memory` without the true layers, as training inputs."""
    count = max(map(count_synthetic_inputs, splits.memory.values()))
    # Evaluation examples are rendered with `seed` itself.
    records = render_pairs(task, splits.memory, count, seed + 2**31, transform_layers)
    columns = {name: x for name, x in records.columns.items() if not name.startswith("truth_")}
    return Records(records.fingerprint, columns)
