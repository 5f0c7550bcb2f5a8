"""Clips with label files for some of their frames: finding, reading, sampling and splitting."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.duplicates import Preview
from imagine_jax.data.labelling.examples import subsample_pixels
from imagine_jax.data.previews import compute_preview
from imagine_jax.data.sources import SourceFile, scan_files
from imagine_jax.data.splits import FileSplits, exclude_duplicates, group_duplicates
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.label_maps import fill_unknown_labels, find_background_label
from imagine_jax.io import clips, codecs, images, listing
from imagine_jax.io.clips import Clip
from imagine_jax.io.labels.classes import Classes, build_classes, read_label_histogram

# A video is decoded from its start for each sequence, so only this many frames are used.
MAX_VIDEO_FRAMES = 500
# Skipping frames simulates faster motion than the clips have.
_STRIDES = 1, 1, 2, 3


class FrameSequence(NamedTuple):
    """The integer pixels of some frames, and for each its label map or None."""

    frames: list[np.ndarray]
    labels: list[Any]


class LabelFormat(NamedTuple):
    """How the label files of a clip are read.

    Attributes:
        unknown: The value of `--config.unknown`, or a variant of "auto".
        has_background: Whether the labels are renumbered so that the background is 0.
        classes: The labels of all clips. By default each clip has the labels in its files.
    """

    unknown: str = "auto"
    has_background: bool = False
    classes: Classes | None = None


@dataclass(frozen=True)
class LabelledClip:
    """A clip, the label file or None of each frame that is used, and the format of those files."""

    clip: Clip
    label_paths: tuple[Path | None, ...]
    label_format: LabelFormat

    @property
    def frame_count(self) -> int:
        return len(self.label_paths)

    @property
    def entry(self) -> listing.ListedFile:
        """The file that identifies the clip: the video, or else the first frame."""
        return listing.ListedFile((*self.clip.files, self.clip.path)[0], self.clip.stem)

    @property
    def truth_indices(self) -> Sequence[int]:
        """The indices of the labelled frames. Without labels, each frame is its own truth."""
        return [i for i, path in enumerate(self.label_paths) if path] or range(self.frame_count)

    @cached_property
    def classes(self) -> Classes:
        """The labels of the clip."""
        if self.label_format.classes:
            return self.label_format.classes
        histograms = [read_label_histogram(path) for path in self.label_paths if path]
        with add_error_context(self.clip.path):
            return build_classes(histograms, self.label_format.unknown)

    @cached_property
    def _label_lookup(self) -> np.ndarray:
        """The new index of each label. The last entry maps -1, which is unknown, to itself."""
        lookup = np.r_[: len(self.classes.shares), -1].astype(np.int16)
        if self.label_format.has_background:
            first = self.classes.read(next(filter(None, self.label_paths)))
            background = find_background_label(fill_unknown_labels(first))
            lookup[[0, background]] = background, 0
        return lookup

    def select_frames(self, frames: slice) -> "LabelledClip":
        """Return the range `frames` of this clip, which must be a directory."""
        clip = self.clip._replace(files=self.clip.files[frames])
        return replace(self, clip=clip, label_paths=self.label_paths[frames])

    def read_frames(self, indices: Sequence[int]) -> FrameSequence:
        """Return the frames at `indices`, subsampled if they are large."""
        order, clip = sorted(indices), self.clip
        if clip.files:
            decoded = clips.read_clip(clip._replace(files=tuple(clip.files[i] for i in order)))
        else:
            is_selected = np.isin(range(order[-1] + 1), order)
            decoded = itertools.compress(clips.read_clip(clip), is_selected)
        frames, labels = {}, {}
        for index, frame in zip(order, decoded, strict=False):
            pixels = frame.image.pixels
            frames[index] = subsample_pixels(pixels).copy()
            if path := self.label_paths[index]:
                label_map = self._label_lookup[self.classes.read(path)]
                codecs.check_same_size(clips.describe_frame(clip, index), pixels, path, label_map)
                labels[index] = subsample_pixels(label_map).copy()
        return FrameSequence([frames[i] for i in indices], [labels.get(i) for i in indices])

    def read_middle_frame(self) -> np.ndarray:
        """Return the pixels of the frame that represents the clip."""
        return self.read_frames([self.frame_count // 2]).frames[0]

    def sample_sequence(self, rng: np.random.Generator, max_length: int) -> FrameSequence:
        """Return up to `max_length` frames, from a labelled one towards the clip's further end.

        `rng` selects the start and the stride.
        """
        indices = self.truth_indices
        start, stride = rng.choice(indices), rng.choice(_STRIDES)
        if 2 * start > indices[0] + indices[-1]:
            return self.read_frames(range(start, indices[0] - 1, -stride)[:max_length])
        return self.read_frames(range(start, indices[-1] + 1, stride)[:max_length])


class ScannedClip(NamedTuple):
    """A clip, and the source file that has the digest of all its frames and labels."""

    file: SourceFile
    clip: LabelledClip


def attach_labels(
    source_clips: Sequence[Clip], labels: Path | None, label_format: LabelFormat
) -> list[LabelledClip]:
    """Return `source_clips` with any files in the directory `labels`, read as `label_format`."""
    annotations = clips.FrameAnnotations(labels, source_clips) if labels else None

    def attach_files(clip: Clip) -> LabelledClip:
        frames = itertools.islice(clips.read_clip(clip), MAX_VIDEO_FRAMES)
        if (count := len(clip.files) or sum(1 for _ in frames)) < 2:
            raise InputError(f"{clip.path} has one frame; a clip needs at least two")
        paths = [annotations.find_match(clip, i) if annotations else None for i in range(count)]
        if labels and count - paths.count(None) < 2:
            raise InputError(
                f"{labels} labels fewer than two frames of {clip.path}; add files such as"
                f" {clip.stem}/{clip.get_frame_stem(0 if paths[1] else 1)}.png"
            )
        return LabelledClip(clip, tuple(paths), label_format)

    return list(map(attach_files, source_clips))


def scan_clips(
    labelled_clips: Sequence[LabelledClip], config: ConfigDict, digest_suffix: str
) -> list[SourceFile]:
    """Return a source file for each distinct one of `labelled_clips`, grouped as `config` says.

    `digest_suffix` identifies anything else on which the training examples depend.
    """
    clips_by_entry = {clip.entry: clip for clip in labelled_clips}

    def read_header(path: Path) -> tuple[int, int]:
        return images.read_extent(path) if clips.is_still_image(path) else (0, 3)

    def read_previews(file: SourceFile) -> list[Preview]:
        return [compute_preview(clips_by_entry[file.entry].read_middle_frame())]

    entries = [
        (entry, {str(i): x for i, x in enumerate(clip.clip.files + clip.label_paths) if x})
        for entry, clip in clips_by_entry.items()
    ]
    files = [x._replace(digest=x.digest + digest_suffix) for x in scan_files(entries, read_header)]
    return group_duplicates(files, config, read_previews)


def split_folds(
    files: Sequence[SourceFile], fold: int, fold_count: int, validate: bool
) -> FileSplits:
    """Hold out every `fold_count`-th of `files`, starting at the index `fold`.

    With `validate`, that fold is in neither split and the next one is evaluated.
    """
    folds = [files[i % fold_count :: fold_count] for i in range(fold, fold + 1 + validate)]
    train = exclude_duplicates(files, list(itertools.chain(*folds)))
    if fold >= fold_count or not (train and folds[-1]):
        raise InputError(
            f"{len(files)} clips in {fold_count} folds leave fold {fold} nothing to train on or to"
            " score; change --config.fold, from 0, or --config.folds"
        )
    return FileSplits(train, folds[-1])
