"""Training in stages, each on the predictions of the one before, so no gradient crosses time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.data.crops import sample_crop
from imagine_jax.inference.labelling.tracking import build_tracker
from imagine_jax.inference.stage_selection import LEARNED
from imagine_jax.models.video_propagation import IMAGE_FEATURE_COUNT, Candidates, VideoNetwork
from imagine_jax.recipes.propagate.dataset import ClipDataset
from imagine_jax.recipes.propagate.predictor import SEGMENTER_PREFIX
from imagine_jax.recipes.propagate.variants import VARIANTS
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training import supervised
from imagine_jax.training.loop import Metrics, TrainingStage
from imagine_jax.training.parameter_groups import GroupState
from imagine_jax.training.run import Run
from imagine_jax.training.stages import train_stages
from imagine_jax.training.tracker_records import Record, generate_records

# A parameter group that is never optimised. It is a ring buffer of the weights at the start of each
# stage whose records are in use, from which a resumed run regenerates those records.
_SNAPSHOTS = "earlier"


def train_model(run: Run, dataset: ClipDataset) -> SavedModel:
    """Train or resume `run` on `dataset`. The first stage learns from the untrained filter."""
    config, use = run.config, run.metadata["use"]
    source, first_record, segmenter_arrays = dataset.load_training_data().arrays
    stage_steps, record_count, slot_count = (config.stage[x] for x in ("steps", "examples", "kept"))
    dtype = jnp.bfloat16 if config.bfloat16 else jnp.float32
    network = VideoNetwork(is_mask=source.tracker.variant.is_mask, dtype=dtype, **config.network)
    trainer = supervised.build_trainer(config)
    trainer = trainer._replace(optimisers={**trainer.optimisers, _SNAPSHOTS: optax.set_to_zero()})
    make_stage = partial(supervised.build_supervised_stage, trainer, config.batch_size)

    def initialise_params(key: PRNGKeyArray, record: Record) -> dict[str, PyTree]:
        params = network.init(key, Candidates(*(jnp.zeros(x.shape) for x in record[:2])))["params"]
        snapshots = jax.tree.map(lambda x: jnp.stack([x] * slot_count), params)
        return {LEARNED: params, _SNAPSHOTS: snapshots}

    def compute_loss(params: PyTree, example: tuple[Candidates, Array]) -> Array:
        output: Any = network.apply({"params": params[LEARNED]}, example[0])
        return VARIANTS[use].compute_loss(output, example[1])

    # The loop jits this too, but the inner `jit` lets all stages share one trace.
    @jax.jit
    def train_step(state: GroupState, batch: PyTree, key: Array) -> tuple[GroupState, Metrics]:
        state, losses = trainer.step(LEARNED, compute_loss, state, batch, key)
        return _store_snapshot(state, stage_steps, slot_count), losses

    # A ring buffer with `record_count` records in each slot, and the stages that have filled one.
    buffer = Record(
        *(np.empty((slot_count * record_count, *x.shape), x.dtype) for x in first_record)
    )
    generated_stages = set[int]()

    def fill_slot(stage_index: int, snapshots: PyTree) -> None:
        slot, tracker = stage_index % slot_count, source.tracker
        if stage_index:
            params = jax.device_put(jax.tree.map(lambda x: x[slot], snapshots))
            tracker = build_tracker(config, use, params, tracker.segment_frame)
        seed = [config.seed, stage_index + 1]
        records = generate_records(source._replace(tracker=tracker), record_count, seed)
        for row, record in enumerate(records, start=slot * record_count):
            for column, array in zip(buffer, record, strict=True):
                column[row] = array
        generated_stages.add(stage_index)

    def build_stage(step: int, state: GroupState) -> TrainingStage:
        stage_count = step // stage_steps + 1
        for stage_index in range(max(stage_count - slot_count, 0), stage_count):
            if stage_index not in generated_stages:
                fill_slot(stage_index, jax.device_get(state.average[_SNAPSHOTS]))
        records = jax.tree.map(lambda x: x[: stage_count * record_count], buffer)
        augment = partial(_augment_record, min(config.crop, source.tracker.size))
        objective = supervised.Objective(compute_loss, records, augment)
        stage = make_stage(objective, LEARNED, stage_count * stage_steps)
        return stage._replace(train_step=train_step)

    extract_groups = supervised.build_extractor(run)

    def extract_model(state: GroupState) -> SavedModel:
        model = extract_groups(state._replace(average={LEARNED: state.average[LEARNED]}))
        arrays = {SEGMENTER_PREFIX + name: array for name, array in segmenter_arrays.items()}
        return model._replace(arrays={**model.arrays, **arrays})

    # This stage only provides the shapes of the state, so its one record is not augmented.
    objective = supervised.Objective(compute_loss, jax.tree.map(lambda x: x[None], first_record))
    initial_stage = make_stage(objective, LEARNED, 0)
    initialise_state = supervised.build_state_initialiser(trainer, initialise_params)
    return train_stages(run, initial_stage, initialise_state, build_stage, extract_model)


def _store_snapshot(state: GroupState, stage_steps: int, slot_count: int) -> GroupState:
    """Copy the averaged weights to the next stage's slot, if `state` is at the end of a stage."""
    stage_index, stage_step = jnp.divmod(state.steps[LEARNED], stage_steps)
    slot = jnp.where(stage_step == 0, stage_index % slot_count, slot_count)
    snapshots = jax.tree.map(
        lambda ring, weights: ring.at[slot].set(weights, mode="drop"),
        state.average[_SNAPSHOTS],
        state.average[LEARNED],
    )
    return state._replace(average={**state.average, _SNAPSHOTS: snapshots})


def _augment_record(size: int, record: Record, key: PRNGKeyArray) -> tuple[Candidates, Array]:
    """Return a crop of `size` pixels from `record`, with random colours."""
    *_, sign_key, gain_key, swap_key = jax.random.split(key, 5)  # `sample_crop` uses the first two.

    def crop_array(array: Any) -> Array:
        channels = array.reshape(*array.shape[:2], -1).astype(jnp.float32)
        return sample_crop(channels, size, key).reshape(size, size, *array.shape[2:])

    features = record.features / np.iinfo(record.features.dtype).max
    values, cropped_features, truth = map(crop_array, (record.values, features, record.truth))
    image, other_features = jnp.split(cropped_features, [IMAGE_FEATURE_COUNT], axis=-1)
    # The network must not learn the colours of the few objects in the clips.
    image = jnp.where(jax.random.bernoulli(swap_key), image[..., np.array([0, 2, 1])], image) - 0.5
    image *= jax.random.rademacher(sign_key, (IMAGE_FEATURE_COUNT,))
    image *= jax.random.uniform(gain_key, (IMAGE_FEATURE_COUNT,), minval=0.7, maxval=1.3)
    return Candidates(values, jnp.dstack([image + 0.5, other_features])), truth
