"""The data of in-painting, from a user's directories or a benchmark."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PRNGKeyArray
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.holes import create_central_hole, sample_crop_corner, sample_hole
from imagine_jax.data.adversarial.memories import build_input_records
from imagine_jax.data.adversarial.problem import AdversarialProblem, Visible, build_training_data
from imagine_jax.data.adversarial.readers import (
    LayerReader,
    build_image_records,
    create_image_reader,
)
from imagine_jax.data.adversarial.synthesis import count_synthetic_inputs
from imagine_jax.data.benchmarks import flowers, mnist
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.configured_sources import (
    get_other_paths,
    scan_configured_images,
    scan_configured_pairs,
)
from imagine_jax.data.dataset import DatasetSplits, TrainingData
from imagine_jax.data.extraction import RecordLayout, infer_layout
from imagine_jax.data.previews import attach_previews, read_preview
from imagine_jax.data.records import Records
from imagine_jax.data.sources import SourceFile, scan_image_directory
from imagine_jax.data.splits import split_records
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.imagination.inpainting import build_inpainting_task
from imagine_jax.io.masks import HOLE, find_region
from imagine_jax.io.paths import parse_path
from imagine_jax.lazy_arrays import map_rows
from imagine_jax.renderers import Layers

# The benchmarks with a fixed central hole. `duts` has random holes, as a user's directory does.
_HOLE_FRACTIONS = {
    "mnist": mnist.HOLE_FRACTION,
    "mnist_5k": mnist.HOLE_FRACTION,
    "flowers": flowers.HOLE_FRACTION,
}

_log = logging.getLogger(__name__)


class InpaintingSplits(NamedTuple):
    """Records of intact images, by split.

    Attributes:
        memory: The training records.
        evaluation: The evaluation records.
        held_out_ids: The group IDs excluded from training. With `validate`, not all are evaluated.
        inputs: The records that a benchmark reserves for the inputs, if any.
        files: The source files, unless the benchmark is MNIST.
    """

    memory: Records
    evaluation: Records
    held_out_ids: np.ndarray
    inputs: Records | None = None
    files: Sequence[SourceFile] = ()

    @property
    def layout(self) -> RecordLayout:
        return RecordLayout(*self.memory["image"].shape[-2:])


def load_dataset(
    config: ConfigDict, stored_metadata: Mapping[str, Any] | None
) -> DatasetSplits[Records, AdversarialProblem]:
    """Return the splits of `config`, with the record layout in any `stored_metadata`."""
    metadata = stored_metadata or {}
    layout = RecordLayout(metadata["size"], metadata["channels"]) if metadata else None
    splits = load_splits(config, layout)
    # A run that began without the check of each mask's background took black as the background.
    checks_holes = stored_metadata is None or metadata.get("checks_holes", False)
    inversions = {"auto": None if checks_holes else False, "black": False, "white": True}

    @cache
    def load_training_data() -> TrainingData[AdversarialProblem]:
        problem = _build_problem(config, splits, inversions[config.hole_background])
        new_metadata = {**splits.layout._asdict(), "checks_holes": checks_holes}
        return build_training_data(problem, [splits.evaluation], new_metadata)

    return DatasetSplits(splits.memory, splits.evaluation, load_training_data)


def _build_problem(
    config: ConfigDict, splits: InpaintingSplits, invert_hole: bool | None
) -> AdversarialProblem:
    def sample_visibility(key: PRNGKeyArray, visible: Visible, _: Layers) -> Visible:
        """Return the mask of a new random hole, or else `visible`, that of a real input."""
        if not config.drawn_hole_share:
            return visible
        bernoulli_key, hole_key = jax.random.split(key)
        is_new = jax.random.uniform(bernoulli_key) < config.drawn_hole_share
        return jnp.where(is_new, ~sample_hole(hole_key, len(visible), len(visible)), visible)

    inputs = load_inputs(config, splits, invert_hole)
    size, rng = min(config.crop, splits.layout.size), np.random.default_rng(config.seed)
    return AdversarialProblem(
        task=build_inpainting_task(splits.layout.channels, **config.task),
        inputs=inputs,
        memory={"image": splits.memory},
        pairs=load_pairs(config, splits, invert_hole),
        corners=np.stack([sample_crop_corner(~x, size, rng) for x in inputs["visible"]]),
        sample_visibility=sample_visibility,
    )


def load_splits(config: ConfigDict, layout: RecordLayout | None = None) -> InpaintingSplits:
    """Return the intact images of `config`, in `layout` or else in one inferred from the files."""
    if config.benchmark:
        directory = locate_benchmark(config, [*_HOLE_FRACTIONS, "duts"])
        if config.benchmark in ("mnist", "mnist_5k"):
            is_demo = config.benchmark == "mnist_5k"
            inputs, memory, evaluation = (
                mnist.load_mnist_5k() if is_demo else mnist.load_mnist(directory, config.validate)
            )
            return InpaintingSplits(memory, evaluation, evaluation["source"], inputs)
        files = scan_image_directory(directory)
        min_crops = flowers.MIN_CROPS if config.benchmark == "flowers" else config.min_crops
    elif config.holes and not config.inputs:
        raise InputError("--config.holes needs the damaged images; add --config.inputs=DIR")
    else:
        directory = parse_path(config.memory.image)
        files, min_crops = scan_configured_images(config, "memory.image"), config.min_crops
    records = build_image_records(files, layout or infer_layout(files, config.size), min_crops)
    with add_error_context(directory):
        memory, evaluation = split_records(records, config.validate)
    held_out_ids = np.setdiff1d(records["source"], memory["source"])
    return InpaintingSplits(memory, evaluation, held_out_ids, files=files)


def load_inputs(
    config: ConfigDict, splits: InpaintingSplits, invert_hole: bool | None = None
) -> Records:
    """Return the training inputs of `config` that `splits` does not hold out, with holes erased.

    Without `config.holes`, the holes are synthetic. `invert_hole` applies to the user's masks.
    """
    size = splits.layout.size
    if config.benchmark in _HOLE_FRACTIONS:
        records = splits.inputs or splits.memory
        return records.apply_visibility(make_evaluation_masks(config, size, len(records), seed=0))
    records = _load_user_inputs(config, splits, invert_hole) if config.inputs else splits.memory
    if config.inputs and config.holes:
        return records
    count = count_synthetic_inputs(records)
    if config.inputs:
        _log.info("Without --config.holes, the inputs count as clean and get random holes")
        if count < len(records):
            _log.info("Using %d of the %d crops of the inputs", count, len(records))
    records = records.where(np.random.default_rng(config.seed).permutation(len(records)) < count)
    return records.apply_visibility(_sample_visibility(config, size, len(records), ~config.seed))


def _load_user_inputs(
    config: ConfigDict, splits: InpaintingSplits, invert_hole: bool | None
) -> Records:
    holes = parse_path(config.holes) if config.holes else None
    files = scan_image_directory(
        parse_path(config.inputs), holes, get_other_paths(config, "inputs"), splits.files
    )
    if config.group_duplicates:
        files = attach_previews(files, partial(read_preview, invert_hole=invert_hole), invert_hole)
    records = build_image_records(files, splits.layout, config.min_crops, splits.files, invert_hole)
    # The inputs may contain a copy of a held-out memory.
    records = records.where(~np.isin(records["source"], splits.held_out_ids))
    if not records:
        raise InputError(f"every image in {config.inputs} is held out for evaluation; add more")
    return records


def load_pairs(
    config: ConfigDict, splits: InpaintingSplits, invert_hole: bool | None = None
) -> Records | None:
    """Return the damaged and the intact images of `config.pairs`, or None if it is unset.

    Pairs that `splits` holds out are excluded. `invert_hole` applies to the hole masks.
    """
    if not (files := scan_configured_pairs(config)):
        return None
    image_reader = create_image_reader(*splits.layout, upsample=True)
    hole_reader = LayerReader(
        "inverted hole" if invert_hole else "hole",
        image_reader.size,
        preprocess=lambda x: find_region(x, HOLE, invert_hole)[..., None].astype(np.float32),
        # A pixel is unknown if resampling mixes any hole pixel into it.
        postprocess=lambda crop: (crop > 0).astype(np.uint8),
    )
    readers = {"image": image_reader, "holes": hole_reader, "truth_image": image_reader}
    pairs = build_input_records(
        files, readers, config.min_crops, splits.held_out_ids, {}, splits.files
    )
    return pairs.apply_visibility(map_rows(np.logical_not, pairs["holes"]))


def make_evaluation_masks(
    config: ConfigDict, size: int, count: int, seed: int
) -> Bool[np.ndarray, "count size size 1"]:
    """Return `count` masks of `size` that are true where an evaluation image is visible.

    The hole of a `config.benchmark` is fixed, except for `duts`. Others are sampled from `seed`.
    """
    if config.benchmark not in _HOLE_FRACTIONS:
        return _sample_visibility(config, size, count, seed)
    hole = create_central_hole(size, round(size * _HOLE_FRACTIONS[config.benchmark]))
    return np.broadcast_to(~hole, (count, *hole.shape))


def _sample_visibility(
    config: ConfigDict, size: int, count: int, seed: int
) -> Bool[np.ndarray, "count size size 1"]:
    return ~np.asarray(_sample_holes(size, min(config.crop, size), count, seed))


@jax.jit(static_argnums=(0, 1, 2))
def _sample_holes(size: int, scale_px: int, count: int, seed: int) -> jax.Array:
    keys = jax.random.split(jax.random.key(seed), count)
    return jax.lax.map(lambda key: sample_hole(key, size, scale_px), keys)
