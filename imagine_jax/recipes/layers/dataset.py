"""The data of figure-ground separation, from a user's directories or the chairs benchmark."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ml_collections import ConfigDict

from imagine_jax.data.adversarial import categories, cutouts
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
from imagine_jax.data.adversarial.readers import create_image_reader
from imagine_jax.data.adversarial.synthesis import render_inputs, render_pairs
from imagine_jax.data.augmentation import Augmentation
from imagine_jax.data.benchmarks import chairs
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.configured_sources import scan_configured_images, scan_configured_pairs
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.imagination.figure_ground import build_figure_ground_task
from imagine_jax.recipes.layers.backbone_dataset import load_backbone_dataset
from imagine_jax.retrieval import Distance
from imagine_jax.storage.backbones import NO_BACKBONE


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> DatasetSplits:
    """Return the splits of `config`. `stored_metadata` identifies the weights of any backbone."""
    if config.backbone == NO_BACKBONE:
        return _load_memory_dataset(config)
    return load_backbone_dataset(config, stored_metadata)


def _load_memory_dataset(config: ConfigDict) -> MemoryDataset:
    readers = {
        "foreground": cutouts.create_cutout_reader(config.crop),
        "background": create_image_reader(max(config.size, config.crop), 3, upsample=True),
    }
    if config.benchmark:
        files = chairs.scan_layers(locate_benchmark(config, ["chairs"]))
    else:
        files = {name: scan_configured_images(config, f"memory.{name}") for name in readers}
    memory, group_index = build_memories(
        files, readers, 1 if config.benchmark else config.min_crops
    )
    category_indices = categories.index_categories(files["foreground"])
    file_categories = categories.categorise_by_directory(files["foreground"], category_indices)
    objects = memory["foreground"]
    memory["foreground"] = objects.with_columns(category=file_categories[objects["photo"]])
    splits = split_memories(files, memory, group_index, config.validate)
    build_problem = partial(_build_problem, config, splits, category_indices)
    return build_memory_dataset(splits, build_problem, lambda _: {"side": config.crop})


def _build_problem(
    config: ConfigDict, splits: MemorySplits, category_indices: Mapping[str, int]
) -> AdversarialProblem:
    size, placement = config.crop, cutouts.ObjectPlacement(**config.object)
    # Scenes are larger than inputs, so retrieval compares and returns their centres.
    crop_centre = partial(cutouts.crop_centre, size=size)
    task = build_figure_ground_task(config.plain, Distance(f"centre {size}", crop_centre))
    arrange_layers = partial(cutouts.arrange_layers, size=size, placement=placement)

    # Each file has one record, its central square, since the network sees an object whole.
    reader = create_image_reader(size, 3, upsample=True)
    truth_readers = {"foreground": cutouts.create_aligned_cutout_reader(size), "background": reader}
    pairs = build_pair_records(scan_configured_pairs(config), reader, truth_readers, 1, splits)
    if config.rendered_pairs and not pairs:
        seed = config.seed + 2**32
        pairs = render_pairs(task, splits.memory, config.rendered_pairs, seed, arrange_layers)

    files = scan_configured_images(config, "inputs") if config.inputs else []
    file_categories = categories.categorise_inputs(files, category_indices, config.detections)
    if inputs := build_unpaired_records(files, reader, 1, splits):
        inputs = inputs.with_columns(category=file_categories[inputs["photo"]])

    limits = Augmentation(**config.augment)
    scene_limits = Augmentation(flip=limits.flip, tint=limits.tint / 2)
    return AdversarialProblem(
        task=task,
        inputs=inputs or render_inputs(task, splits, config.seed, arrange_layers),
        memory=splits.memory,
        pairs=pairs,
        crop_retrieved={
            "foreground": lambda key, x, _: cutouts.paste_cutout(key, x, size, placement),
            "background": lambda key, x, _: crop_centre(x),
        },
        augment_rehearsed={
            "foreground": lambda key, x, _: cutouts.augment_cutout(key, x, size, placement, limits),
            "background": lambda key, x, _: cutouts.sample_background(key, x, size, scene_limits),
        },
    )
