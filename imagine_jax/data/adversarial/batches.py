"""Batches for adversarial training, sampled with replacement from a problem's records."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.problem import AdversarialProblem, CropMemory
from imagine_jax.data.augmentation import Augmentation, augment_image
from imagine_jax.data.batches import dequantise_batch
from imagine_jax.imagination import Batch, Observation
from imagine_jax.imagination.generator import crop_margin
from imagine_jax.imagination.task import observe_fully, simulate_measurements


class UnpairedArrays(NamedTuple):
    """The arrays of an `AdversarialProblem`. The images may be lazy arrays that stay on disk.

    Attributes:
        images: The inputs.
        visible: Their visibility masks.
        corners: Their crop corners, or None.
        memory: The memories of each layer.
        neighbours: For each layer, the indices of each input's nearest memories.
    """

    images: Any
    visible: Any
    corners: Any
    memory: Mapping[str, Any]
    neighbours: Mapping[str, Any]


def _crop_batch(images: Array, corners: Int[Array, "n 2"], size: int) -> Array:
    starts = jnp.pad(corners, ((0, 0), (0, 1)))
    shape = (size, size, images.shape[-1])
    return jax.vmap(lambda image, start: jax.lax.dynamic_slice(image, start, shape))(images, starts)


def _build_augmentation(problem: AdversarialProblem, config: ConfigDict) -> CropMemory:
    """Return the function that crops a rehearsed memory, with the margin of `problem`."""
    size = (problem.get_crop_size(config.crop) + 2 * problem.margin) * problem.task.scale
    return partial(augment_image, size=size, limits=Augmentation(**config.augment))


def sample_simulated_batch(
    problem: AdversarialProblem, config: ConfigDict, memory: Mapping[str, Any], key: PRNGKeyArray
) -> Batch:
    """Sample a batch for a `problem` without inputs, from the records of each layer in `memory`.

    The inputs are measurements of random memories, and other random memories stand for retrieved
    ones. `config` gives the counts, crops and augmentation, and `key` determines the batch.
    """
    task, margin, count = problem.task, problem.margin, config.batch_size
    synthetic_count = count * config.rehearsal.per_input if config.loss.rehearsal else 0
    total_count, size = 2 * count + synthetic_count, problem.get_crop_size(config.crop)
    measurement_key, *layer_keys = jax.random.split(key, 1 + len(memory))

    def sample_crops(records: Any, key: PRNGKeyArray) -> Array:
        keys = jax.random.split(key, total_count + 1)
        offset_count = max(records.shape[1] - (size + 2 * margin) * task.scale, 0) + 1
        bounds = jnp.array([len(records), offset_count, offset_count])
        choices = jax.random.randint(keys[0], (total_count, 3), 0, bounds)
        images = dequantise_batch(records[choices[:, 0]])
        return jax.vmap(_build_augmentation(problem, config))(keys[1:], images, choices[:, 1:])

    crops = dict(zip(memory, map(sample_crops, memory.values(), layer_keys), strict=True))
    measured, retrieved, rehearsed = (
        task.denormalise_layers({name: x[rows] for name, x in crops.items()})
        for rows in (np.s_[:count], np.s_[count : 2 * count], np.s_[2 * count :])
    )
    measurements, parameters = simulate_measurements(task, measurement_key, measured)
    inputs = jax.vmap(observe_fully)(crop_margin(measurements, margin))
    batch = Batch(inputs, crop_margin(retrieved, margin * task.scale), parameters=parameters)
    if not synthetic_count:
        return batch
    visible = inputs.visible.repeat(config.rehearsal.per_input, axis=0)
    return batch._replace(rehearsed=rehearsed, rehearsed_visible=visible)


def sample_unpaired_batch(
    problem: AdversarialProblem, config: ConfigDict, arrays: UnpairedArrays, key: PRNGKeyArray
) -> Batch:
    """Sample inputs from `arrays`, a retrieved memory for each, and memories to rehearse.

    `problem` and `config` give the crops and augmentation, and `key` determines the batch.
    """
    size, scale = problem.get_crop_size(config.crop), problem.task.scale
    real_count, layer_count = config.batch_size, len(arrays.memory)
    synthetic_count = real_count * config.rehearsal.per_input if config.loss.rehearsal else 0
    total_count = real_count + synthetic_count
    keys = jax.random.split(key, (3 + 2 * layer_count, max(synthetic_count, real_count)))
    # One row per example, real ones first. Column 0 selects the input; each layer has three more.
    bits = jax.random.bits(keys[0, 0], (total_count, 1 + 3 * layer_count))
    input_indices = (bits[:, 0] % len(arrays.images)).astype(jnp.int32)
    if arrays.corners is None:
        max_offset = arrays.images.shape[1] - size
        corners = jax.random.randint(keys[-1, 0], (total_count, 2), 0, max_offset + 1)
    else:
        corners = arrays.corners[input_indices]
    retrieval_probability = jnp.where(
        jnp.arange(total_count) < real_count, 1.0, config.rehearsal.retrieved_share
    ) * (not config.retrieval.random)

    retrieved, rehearsed = {}, {}
    augment = _build_augmentation(problem, config)
    real_corners, synthetic_corners = jnp.split(corners * scale, [real_count])
    for index, (name, memory) in enumerate(arrays.memory.items()):
        uniform, query, choice = (bits[:, 1 + 3 * index : 4 + 3 * index].T >> 8).astype(jnp.int32)
        # Each rehearsed layer is a neighbour of a different input, so the layers are independent.
        query = (query % len(arrays.images)).at[:real_count].set(input_indices[:real_count])
        table = arrays.neighbours[name]
        neighbour = table[query, choice % table.shape[1]]
        rows = jnp.where(uniform < retrieval_probability * 2**24, neighbour, choice % len(memory))
        records = memory[rows[:real_count]]
        if crop_retrieved := problem.crop_retrieved.get(name):
            crop_keys = keys[2 + layer_count + index, :real_count]
            retrieved[name] = jax.vmap(crop_retrieved)(
                crop_keys, dequantise_batch(records), real_corners
            )
        else:
            retrieved[name] = dequantise_batch(_crop_batch(records, real_corners, size * scale))
        if synthetic_count:
            rehearsed[name] = jax.vmap(problem.augment_rehearsed.get(name, augment))(
                keys[2 + index], dequantise_batch(memory[rows[real_count:]]), synthetic_corners
            )

    def crop_inputs(array: Any, examples: slice) -> Array:
        return _crop_batch(array[input_indices[examples]], corners[examples], size)

    images = dequantise_batch(crop_inputs(arrays.images, slice(real_count)))
    inputs = Observation(images, crop_inputs(arrays.visible, slice(real_count)))
    if not synthetic_count:
        return Batch(inputs, retrieved)
    visible = crop_inputs(arrays.visible, slice(real_count, None))
    rehearsed_visible = jax.vmap(problem.sample_visibility)(keys[1], visible, rehearsed)
    return Batch(inputs, retrieved, rehearsed, rehearsed_visible)


def sample_paired_batch(
    problem: AdversarialProblem, config: ConfigDict, columns: Mapping[str, Array], key: PRNGKeyArray
) -> Batch:
    """Sample pairs from `columns`, with their true layers in place of retrieved memories.

    The batch has as many examples as `sample_unpaired_batch` has for `problem` and `config`, real
    and synthetic together. `key` determines it.
    """
    count = config.batch_size * (1 + config.rehearsal.per_input * bool(config.loss.rehearsal))
    size, (pair_count, record_size, *_) = problem.get_crop_size(config.crop), columns["image"].shape
    offset_count = record_size - size + 1
    bounds = jnp.array([pair_count, offset_count, offset_count, 2, 2, 2])
    choices = jax.random.randint(key, (count, 6), 0, bounds)
    is_flipped, is_rotated_180, is_rotated_90 = choices[:, 3:].T[..., None, None, None] == 1

    def crop_column(name: str, scale: int = 1) -> Array:
        crops = _crop_batch(columns[name][choices[:, 0]], choices[:, 1:3] * scale, size * scale)
        if problem.is_symmetric and config.augment.flip:
            crops = jnp.where(is_flipped, crops[:, :, ::-1], crops)
        if problem.is_symmetric and config.augment.quarter_turns:
            crops = jnp.where(is_rotated_180, crops[:, ::-1, ::-1], crops)
            crops = jnp.where(is_rotated_90, jnp.rot90(crops, axes=(1, 2)), crops)
        return crops

    truth = {
        name: dequantise_batch(crop_column(f"truth_{name}", problem.task.scale))
        for name in problem.memory
    }
    return Batch(Observation(dequantise_batch(crop_column("image")), crop_column("visible")), truth)
