"""The clips of video propagation, from a user's directories or a benchmark."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.benchmarks import camvid, davis
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.dataset import DatasetSplits, build_file_dataset
from imagine_jax.data.labelling import clip_files
from imagine_jax.data.labelling.clip_files import LabelFormat, LabelledClip, ScannedClip
from imagine_jax.data.sources import SourceFile
from imagine_jax.data.splits import FileSplits, split_files
from imagine_jax.errors import InputError
from imagine_jax.image.chroma import extract_colours, has_colour
from imagine_jax.inference.labelling.segmentation import build_coarse_segmenter
from imagine_jax.inference.labelling.tracking import COLOUR, OBJECTS, build_tracker
from imagine_jax.io.clips import find_clips
from imagine_jax.io.labels.classes import Classes
from imagine_jax.io.labels.unknowns import AUTO_RESUMED
from imagine_jax.io.paths import parse_path
from imagine_jax.recipes.pretrained_segmenter import (
    compute_weights_digest,
    describe_segmenter,
    load_segmenter,
)
from imagine_jax.recipes.propagate.config import infer_training_use, resolve_unknown
from imagine_jax.recipes.propagate.variants import VARIANTS
from imagine_jax.runtime import distributed
from imagine_jax.training.tracker_records import Record, RecordSource, generate_records

_BENCHMARK_DIRECTORIES = {"davis": davis.CLIP_DIRECTORIES, "camvid": camvid.CLIP_DIRECTORIES}
# The size of a record relative to the crops that are sampled from it.
_RECORD_SCALE = 1.25


class TrainingInputs(NamedTuple):
    """A `source` with the untrained filter, one `record` from it, and any segmenter's weights."""

    source: RecordSource
    record: Record
    segmenter_arrays: Mapping[str, np.ndarray]


ClipDataset = DatasetSplits[Sequence[ScannedClip], TrainingInputs]


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> ClipDataset:
    """Return the clips of `config`, with labels read as when the run of `stored_metadata` began."""
    use = infer_training_use(config)
    # A run that began before ambiguous label values were rejected took them as unknown.
    checks_labels = stored_metadata is None or stored_metadata.get("checks_labels", False)
    unknown = AUTO_RESUMED if config.unknown == "auto" and not checks_labels else config.unknown
    metadata: dict[str, Any] = {"use": use, "checks_labels": checks_labels}
    segmenter, classes = load_segmenter(config, "segmenter") if config.segmenter else None, None
    if segmenter:
        classes = Classes(**segmenter.saved.metadata["classes"])
        metadata["segmenter"] = describe_segmenter(segmenter)
    label_format = LabelFormat(resolve_unknown(unknown, use), use == OBJECTS, classes)
    clips = distributed.run_with_shared_errors(lambda: _list_clips(config, use, label_format))
    clips_by_entry = {clip.entry: clip for clip in clips}
    files = clip_files.scan_clips(clips, config, compute_weights_digest(segmenter))
    train, evaluation = (
        [ScannedClip(file, clips_by_entry[file.entry]) for file in split]
        for split in _split_clips(files, config)[:2]
    )

    def load_inputs(_: Sequence[SourceFile]) -> TrainingInputs:
        for clip in clips if use != COLOUR else ():
            clip.classes  # noqa: B018  This finds bad label files before training.
        segment_frame = build_coarse_segmenter(segmenter.saved) if segmenter else None
        tracker = build_tracker(config, use, segment_frame=segment_frame)
        source = RecordSource(
            clips=[clip for _, clip in train],
            tracker=tracker,
            track_sequence=VARIANTS[use].track_sequence,
            max_length=config.frames,
            record_size=min(int(config.crop * _RECORD_SCALE), tracker.size),
            feature_dtype=np.result_type(*{x.read_frames([0]).frames[0].dtype for _, x in train}),
        )
        (record,) = generate_records(source, 1, [config.seed])
        return TrainingInputs(source, record, segmenter.saved.arrays if segmenter else {})

    # A benchmark that is trained on whole is also scored whole, but has nothing held out.
    held_out = [] if evaluation == train else [file for file, _ in evaluation]
    splits = FileSplits([file for file, _ in train], held_out)
    load_training_data = build_file_dataset(splits, load_inputs, metadata).load_training_data
    return DatasetSplits(train, evaluation, load_training_data)


def _list_clips(config: ConfigDict, use: str, label_format: LabelFormat) -> list[LabelledClip]:
    """Return the clips of `config`. CamVid's one clip is cut into a training and a test clip."""
    if config.benchmark:
        root = locate_benchmark(config, _BENCHMARK_DIRECTORIES)
        inputs, labels = (root / name for name in _BENCHMARK_DIRECTORIES[config.benchmark])
    elif config.inputs and (config.labels or use == COLOUR):
        inputs, labels = parse_path(config.inputs), parse_path(config.labels)
    else:
        raise InputError(
            "there is no training data; set --config.inputs=DIR to a directory of clips, and for"
            " objects or labels --config.labels=DIR"
        )
    if use == COLOUR:
        clips = clip_files.attach_labels(find_clips(inputs), None, label_format)
        if not any(has_colour(extract_colours(clip.read_middle_frame())) for clip in clips):
            raise InputError(
                f"the clips in {inputs} are grey; colour is learned from clips in colour, and"
                " objects with --config.labels=DIR"
            )
    else:
        clips = clip_files.attach_labels(find_clips(inputs, [labels]), labels, label_format)
    for clip in clips:
        if np.diff(clip.truth_indices).min() >= config.frames:
            raise InputError(
                f"{labels} labels no two frames of {clip.clip.path} within --config.frames"
                f"={config.frames} of each other; raise that, or label more frames"
            )
    if config.benchmark == "camvid":
        return list(map(clips[0].select_frames, camvid.get_clip_splits(config.validate)))
    return clips


def _split_clips(files: Sequence[SourceFile], config: ConfigDict) -> FileSplits:
    if config.benchmark == "camvid":
        return FileSplits(files[:1], files[1:])
    if config.fold >= 0:
        return clip_files.split_folds(files, config.fold, config.folds, config.validate)
    if config.benchmark:
        return FileSplits(files, files)
    return split_files(files, config.validate, "clips")
