"""Evaluation examples of video propagation, from held-out clips or from the user's files.

The inputs are `frames` and `first`. The truth has each frame's `values` or None, and the `use`.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from imagine_jax.data.labelling.clip_files import (
    MAX_VIDEO_FRAMES,
    LabelFormat,
    LabelledClip,
    attach_labels,
)
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.evaluation.evaluator import EvaluationExample, ExampleLoader, LabelledFiles
from imagine_jax.image.chroma import extract_colours, has_colour
from imagine_jax.image.conversion import compute_luma, convert_channels, quantise_image
from imagine_jax.image.label_maps import fill_unknown_labels
from imagine_jax.inference.labelling.propagation import infer_label_use
from imagine_jax.inference.labelling.tracking import COLOUR, LABELS, OBJECTS
from imagine_jax.io import images, listing
from imagine_jax.io.clips import Clip, find_clips, read_clip
from imagine_jax.io.codecs import check_same_size
from imagine_jax.io.first_frames import is_coloured_copy
from imagine_jax.io.labels.classes import check_shared_values

_log = logging.getLogger(__name__)


def load_label_example(clip: LabelledClip, length: int) -> EvaluationExample:
    """Return `length` frames of `clip` from its first labelled one, or up to its second."""
    indices = clip.truth_indices
    start, second = indices[:2]
    stop = min(max(start + length, second + 1), indices[-1] + 1)
    frames, labels = clip.read_frames(range(start, stop))
    use = OBJECTS if clip.label_format.has_background else LABELS
    if use == OBJECTS and labels[0].max() <= 0:
        raise InputError(f"{clip.label_paths[start]} marks no object to track; remove it")
    truth = {"values": labels, "use": use, "colours": np.array(clip.classes.colours)}
    return EvaluationExample({"frames": frames, "first": labels[0]}, truth, path=clip.clip.path)


def load_colour_example(
    clip: LabelledClip, length: int, input_clip: LabelledClip | None = None
) -> EvaluationExample:
    """Return the first `length` frames of `clip`. The input is their luma or `input_clip`'s."""
    indices = range(min(length, clip.frame_count))
    colour_frames, _ = clip.read_frames(indices)
    frames = input_clip.read_frames(indices).frames if input_clip else colour_frames
    inputs = {
        "frames": [quantise_image(compute_luma(extract_colours(x)), np.uint16) for x in frames],
        "first": convert_channels(extract_colours(colour_frames[0]), 3),
    }
    return EvaluationExample(inputs, {"values": colour_frames, "use": COLOUR}, path=clip.clip.path)


def list_clip_examples(
    files: LabelledFiles, use: str, label_format: LabelFormat
) -> list[ExampleLoader]:
    """Return an example for each whole clip in `files`.

    The truth is colour clips or label files of `label_format`, according to `use`. With "auto",
    the first clip's truth decides.
    """
    clips = find_clips(files.inputs, [files.truth])
    if use == COLOUR or (use == "auto" and _has_colour_truth(clips, files.truth)):
        matches = _match_clips(clips, files.truth)
        for clip in clips:
            if clip not in matches:
                raise InputError(
                    f"{files.truth} has no colour clip for {clip.path}; add one named {clip.stem}"
                )
        _log.info("Scoring the colours of %s", files.truth)
        return [partial(_load_colour_pair, *pair) for pair in matches.items()]

    labelled_clips = attach_labels(clips, files.truth, label_format)
    listing.report_unused_files(
        [file.path for file in listing.list_files(files.truth, images.SUFFIXES)],
        {path for clip in labelled_clips for path in clip.label_paths if path},
        "no frame matches",
    )
    for labelled_clip in labelled_clips:
        check_shared_values(filter(None, labelled_clip.label_paths))
    _, (first_labels,) = labelled_clips[0].read_frames(labelled_clips[0].truth_indices[:1])
    with add_error_context(clips[0].path):
        use = infer_label_use(fill_unknown_labels(first_labels), use)
    _log.info("Scoring the %s of %s", use, files.truth)
    label_format = label_format._replace(has_background=use == OBJECTS)
    return [
        partial(load_label_example, replace(clip, label_format=label_format), clip.frame_count)
        for clip in labelled_clips
    ]


def _match_clips(clips: Sequence[Clip], truth: Path) -> dict[Clip, Clip]:
    """Map each of `clips` to any clip in `truth` with its stem. Two single clips always match."""
    truth_clips = {clip.stem: clip for clip in find_clips(truth)}
    if len(clips) == len(truth_clips) == 1:
        return dict(zip(clips, truth_clips.values(), strict=True))
    return {clip: truth_clips[clip.stem] for clip in clips if clip.stem in truth_clips}


def _read_first_frame(clip: Clip) -> np.ndarray:
    return next(read_clip(clip)).image.pixels


def _has_colour_truth(clips: Sequence[Clip], truth: Path) -> bool:
    """Return whether the first match of `clips` in `truth` is a video or a coloured copy."""
    with suppress(InputError):  # Label files need not form clips.
        for clip, truth_clip in _match_clips(clips, truth).items():
            pixels, frame = _read_first_frame(truth_clip), _read_first_frame(clip)
            return not truth_clip.files or is_coloured_copy(pixels, frame)
    return False


def _load_colour_pair(clip: Clip, truth_clip: Clip) -> EvaluationExample:
    first_truth = _read_first_frame(truth_clip)
    check_same_size(clip.path, _read_first_frame(clip), truth_clip.path, first_truth)
    if not has_colour(extract_colours(first_truth)):
        raise InputError(f"{truth_clip.path} is grey; name the clip in colour as --truth")
    inputs, truth = attach_labels([clip, truth_clip], None, LabelFormat())
    length = min(inputs.frame_count, truth.frame_count)
    if inputs.frame_count != truth.frame_count and length != MAX_VIDEO_FRAMES:
        raise InputError(
            f"{clip.path} has {inputs.frame_count} frames but {truth_clip.path} has"
            f" {truth.frame_count}; give both the same frames"
        )
    return load_colour_example(truth, length, inputs)
