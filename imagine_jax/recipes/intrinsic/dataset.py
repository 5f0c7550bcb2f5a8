"""The data of intrinsic images, from a user's directories or the MIT benchmark."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.log_light import (
    augment_albedo,
    augment_shading,
    create_log_light_reader,
)
from imagine_jax.data.adversarial.memories import (
    MemorySplits,
    build_memories,
    build_pair_records,
    build_unpaired_records,
    split_memories,
)
from imagine_jax.data.adversarial.problem import (
    AdversarialProblem,
    MemoryDataset,
    build_memory_dataset,
)
from imagine_jax.data.adversarial.readers import LayerReader
from imagine_jax.data.adversarial.synthesis import render_inputs
from imagine_jax.data.augmentation import Augmentation
from imagine_jax.data.benchmarks.mit import scan_mit_objects, split_mit_objects
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.configured_sources import scan_configured_images, scan_configured_pairs
from imagine_jax.data.sources import SourceFile
from imagine_jax.imagination import Task, intrinsic
from imagine_jax.lazy_arrays import map_rows
from imagine_jax.renderers import Layers


def _render_known_pixels(layers: Layers) -> jax.Array:
    return intrinsic.render(layers) * ((layers["albedo"] > 0) & (layers["shading"] > 0))


# Renders synthetic inputs, in which a pixel is unknown if it is unknown in either memory.
SYNTHESIS_TASK = Task(intrinsic.build_intrinsic_task().layers, _render_known_pixels)


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> MemoryDataset:
    """Return the splits of `config`, which do not depend on `stored_metadata`."""
    is_linear = config.linear or bool(config.benchmark)
    readers = {
        layer.name: create_log_light_reader(config.size, layer.channels, is_linear)
        for layer in SYNTHESIS_TASK.layers
    }
    splits = _load_splits(config, readers)
    return build_memory_dataset(
        splits,
        partial(_build_problem, config, splits, readers),
        lambda problem: {"side": problem.get_crop_size(config.crop)},
    )


def has_known_pixels(images: np.ndarray) -> np.ndarray:
    """Return whether each of the records' `images` has any pixel that is not unknown."""
    return np.asarray(images.any(axis=(1, 2, 3)))


def _find_known_pixels(*batches: np.ndarray) -> np.ndarray:
    return np.all([batch[..., :1] > 0 for batch in batches], axis=0)


def _load_splits(config: ConfigDict, readers: Mapping[str, LayerReader]) -> MemorySplits:
    if not config.benchmark:
        files = {name: scan_configured_images(config, f"memory.{name}") for name in readers}
        memory, group_index = build_memories(files, readers, config.min_crops)
        memory = {name: x.filter_images(has_known_pixels) for name, x in memory.items()}
        return split_memories(files, memory, group_index, config.validate)

    def scan_layers(objects: Collection[str]) -> dict[str, list[SourceFile]]:
        return {name: scan_mit_objects(config, objects, name) for name in readers}

    locate_benchmark(config, ["mit", "mit_paired"])
    train_files, evaluation_files = map(scan_layers, split_mit_objects(config))
    memory, group_index = build_memories(train_files, readers, config.min_crops)
    evaluation, _ = build_memories(evaluation_files, readers, 1)
    return MemorySplits(memory, evaluation, evaluation["albedo"]["source"], group_index)


def _build_problem(
    config: ConfigDict, splits: MemorySplits, readers: Mapping[str, LayerReader]
) -> AdversarialProblem:
    paired_files = scan_configured_pairs(config)
    if config.benchmark:
        files = scan_mit_objects(config, split_mit_objects(config)[0], "image")
        paired_files = files if config.benchmark == "mit_paired" else paired_files
    else:
        files = scan_configured_images(config, "inputs") if config.inputs else []
    rgb_reader = readers["albedo"]
    inputs = build_unpaired_records(files, rgb_reader, config.min_crops, splits)
    inputs = inputs or render_inputs(SYNTHESIS_TASK, splits, config.seed)
    if pairs := build_pair_records(paired_files, rgb_reader, readers, config.min_crops, splits):
        columns = pairs["image"], pairs["truth_albedo"], pairs["truth_shading"]
        is_known = map_rows(_find_known_pixels, *columns)
        shading = map_rows(np.multiply, pairs["truth_shading"], is_known)
        pairs = pairs.with_columns(truth_shading=shading).apply_visibility(is_known)

    size, limits = min(config.crop, config.size), Augmentation(**config.augment)
    return AdversarialProblem(
        task=intrinsic.build_intrinsic_task(config.plain),
        inputs=inputs.apply_visibility(map_rows(_find_known_pixels, inputs["image"])),
        memory=splits.memory,
        pairs=pairs,
        augment_rehearsed={
            name: partial(
                augment, size=size, limits=limits, procedural_probability=config.procedural[name]
            )
            for name, augment in [("albedo", augment_albedo), ("shading", augment_shading)]
        },
        sample_visibility=lambda key, visible, layers: layers["shading"] > 0,
    )
