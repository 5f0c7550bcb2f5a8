"""The data of any task whose memories, inputs and pairs are ordinary images."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from imagine_jax.data.adversarial.layer_files import create_layer_reader, scan_layer_files
from imagine_jax.data.adversarial.memories import (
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
from imagine_jax.data.adversarial.synthesis import render_inputs
from imagine_jax.data.benchmarks import bsds, flowers
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.configured_sources import scan_configured_images, scan_configured_pairs
from imagine_jax.data.extraction import infer_layout
from imagine_jax.data.sources import SourceFile, map_across_hosts, scan_image_directory
from imagine_jax.errors import InputError
from imagine_jax.imagination import Task
from imagine_jax.imagination.locality import is_local, measure_training_margin
from imagine_jax.imagination.probing import is_symmetric
from imagine_jax.io import decoders, listing
from imagine_jax.recipes.custom.shapes import compute_input_shapes

_log = logging.getLogger(__name__)


def load_dataset(
    config: ConfigDict, stored_metadata: Mapping[str, Any] | None, task: Task
) -> MemoryDataset:
    """Return the splits of `config` for `task`. `stored_metadata` tells if the run uses crops."""
    files = _scan_memories(config, task)
    size = min(infer_layout(layer_files, config.size).size for layer_files in files.values())
    if not (size := size - size % task.scale):
        raise InputError(f"the memories are under {task.scale} pixels; use larger ones")
    readers = {layer.name: create_layer_reader(task, layer, size) for layer in task.layers}
    min_crops = flowers.MIN_CROPS if config.benchmark == "flowers" else config.min_crops
    splits = split_memories(files, *build_memories(files, readers, min_crops), config.validate)
    crop_size = min(config.crop, config.size) // task.scale
    # A run that began on crops continues on them. Older models do not record it, and all did.
    began_on_crops = bool(stored_metadata and stored_metadata.get("cropped", True))

    def get_input_shape(layer_size: int) -> tuple[int, ...]:
        return tuple(compute_input_shapes(task, (layer_size, layer_size))[task.input_name].shape)

    def build_problem() -> AdversarialProblem:
        if not task.is_general:
            return build_image_problem()
        has_margin = config.unroll.steps and is_local(task, crop_size)
        margin = measure_training_margin(task) if has_margin else 0
        if not (config.inputs or any(config.pairs.values())):
            return AdversarialProblem(task, None, splits.memory, margin=margin)
        if task.sample_parameters or task.measurement or not all(x.is_image for x in task.layers):
            raise InputError(
                "--config.inputs and --config.pairs hold images without parameters, so this task"
                " trains on simulated measurements alone; leave them out"
            )
        losses = config.loss
        if config.inputs and not (losses.reconstruction or losses.adversarial or losses.imitation):
            raise InputError(
                "no loss uses --config.inputs; raise --config.loss.adversarial or"
                " --config.loss.reconstruction above 0, or leave it out"
            )
        return build_image_problem()._replace(margin=margin)

    def build_image_problem() -> AdversarialProblem:
        input_size, _, channel_count = get_input_shape(size)
        reader = create_image_reader(input_size, channel_count, keep_scale=True)
        input_files = scan_configured_images(config, "inputs") if config.inputs else []
        paired_files = scan_configured_pairs(config)
        if not (is_croppable := is_local(task, crop_size) or began_on_crops):
            message = "The render is not local, so training uses whole %dx%d inputs"
            _log.info(message, input_size, input_size)
            _check_input_sizes([*input_files, *paired_files], input_size)
        inputs = build_unpaired_records(input_files, reader, config.min_crops, splits)
        pairs = build_pair_records(paired_files, reader, readers, config.min_crops, splits)
        return AdversarialProblem(
            task=task,
            inputs=inputs or render_inputs(task, splits, config.seed),
            memory=splits.memory,
            pairs=pairs,
            is_symmetric=bool(pairs) and is_symmetric(task),
            is_croppable=is_croppable,
        )

    def get_metadata(problem: AdversarialProblem) -> dict[str, Any]:
        side = problem.get_crop_size(config.crop)
        metadata = {
            "side": side,
            "channels": get_input_shape(side * task.scale)[-1],
            "local": is_local(task, crop_size),
            "cropped": problem.is_croppable,
        }
        if task.is_general:
            metadata |= {"size": side * task.scale, "margin": problem.margin}
        return metadata

    return build_memory_dataset(splits, build_problem, get_metadata)


def _scan_memories(config: ConfigDict, task: Task) -> dict[str, list[SourceFile]]:
    """Return the files of each layer of `task`. The user's own replace those of `bsds`."""
    if not config.benchmark or (config.benchmark == "bsds" and any(config.memory.values())):
        return {x.name: scan_layer_files(config, task, x) for x in task.layers}
    directory = locate_benchmark(config, ["flowers" if config.recipe == "superres" else "bsds"])
    if config.benchmark == "flowers":
        files = scan_image_directory(directory)
    else:  # The test split stays unseen.
        files = [
            file for split in bsds.load_bsds_splits(directory, validate=True) for file in split
        ]
    return {layer.name: files for layer in task.layers}


def _check_input_sizes(files: Sequence[SourceFile], size: int) -> None:
    """Raise `InputError` for any of `files` whose header does not state `size` by `size` pixels."""

    def check_size(file: listing.ListedFile) -> None:
        with decoders.open_image(file.path) as header:
            width, height = header.width, header.height
        if (width, height) != (size, size):
            raise InputError(
                f"{file.path} is {width}x{height}, but the task's render is not local, so it"
                f" cannot be cropped to {size}x{size}; give square inputs that match --config.size"
            )

    if files:
        map_across_hosts(check_size, [file.entry for file in files], "Checking sizes")
