"""Propagating a first frame's mask, labels or colours through frames that are read lazily."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.chroma import Frame, colourise_frame, convert_to_float
from imagine_jax.image.conversion import (
    append_alpha,
    convert_channels,
    format_image_size,
    split_alpha,
    validate_image,
)
from imagine_jax.image.label_maps import LabelMap, fill_unknown_labels, find_background_label
from imagine_jax.image.windows import Window, resize_array
from imagine_jax.inference.labelling.tracking import (
    COLOUR,
    LABELS,
    OBJECTS,
    Tracker,
    start_colour_track,
    start_label_track,
    start_object_track,
)
from imagine_jax.io.labels.maps import MAX_LABELS

# With `use` "auto", a map with more objects than this is taken as the labels of a scene.
_MAX_OBJECT_COUNT = 5


class Propagator(NamedTuple):
    """A trained or untrained model of video propagation.

    Attributes:
        use: One of `USES`, or "auto" to infer it from the first frame's values.
        build_tracker: Returns the tracker for one of `USES`.
        label_count: The label count of the trackers' segmenter, or 0 if they have none.
    """

    use: str
    build_tracker: Callable[[str], Tracker]
    label_count: int = 0


def infer_label_use(labels: LabelMap, use: str) -> str:
    """Return `use`, or for "auto" whether `labels` shows `OBJECTS` or the `LABELS` of a scene.

    Objects are few, and each covers less area than the background.
    """
    if use != "auto":
        return use
    ids, counts = np.unique(labels, return_counts=True)
    is_background_largest = ids[counts.argmax()] == find_background_label(labels)
    object_limit = _MAX_OBJECT_COUNT if is_background_largest else 1
    return OBJECTS if len(ids) - 1 <= object_limit else LABELS


def propagate_clip(
    propagator: Propagator, frames: Iterable[Frame], first: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the values of `propagator` for each of `frames`, of the same type as `first`."""
    if first.ndim not in (2, 3) or first.dtype.kind not in "biuf":
        raise InputError(
            f"`first` has shape {first.shape} and dtype {first.dtype}; pass a (height, width) mask"
            " or labels"
        )
    is_colour = first.ndim == 3 and first.shape[-1] > 1
    if propagator.use != "auto" and is_colour != (propagator.use == COLOUR):
        raise InputError(
            f"this model propagates {propagator.use}, but `first` has shape {first.shape}; pass a"
            " colour image for colour, and otherwise a (height, width) mask or labels"
        )
    frames = _check_frame_sizes(frames, first)
    if (frame := next(frames, None)) is None:
        return
    if is_colour:
        yield from _propagate_colours(propagator, frame, frames, validate_image(first))
    elif first.dtype.kind in "iu":
        yield from _propagate_labels(propagator, frame, frames, first.reshape(first.shape[:2]))
    else:
        mask = validate_image(first.astype(np.float32))[..., 0]
        yield from _propagate_mask(propagator, frame, frames, mask)


def _check_frame_sizes(frames: Iterable[Frame], first: np.ndarray) -> Iterator[Frame]:
    for index, frame in enumerate(frames):
        if frame.shape[:2] != first.shape[:2]:
            raise InputError(
                f"frame {index} is {format_image_size(frame)} but `first` is"
                f" {format_image_size(first)}"
            )
        yield frame


def _propagate_colours(
    propagator: Propagator, frame: Frame, later_frames: Iterator[Frame], first: np.ndarray
) -> Iterator[np.ndarray]:
    def copy_alpha(colours: np.ndarray, frame: Frame) -> np.ndarray:
        return append_alpha(colours, convert_to_float(split_alpha(frame)[1]))

    colours = split_alpha(first)[0]
    track = start_colour_track(propagator.build_tracker(COLOUR), frame, colours)
    yield copy_alpha(convert_channels(colours, 3).clip(0, 1), frame)
    for frame in later_frames:
        yield copy_alpha(colourise_frame(frame, track.advance(frame)), frame)


def _propagate_mask(
    propagator: Propagator, frame: Frame, later_frames: Iterator[Frame], first: np.ndarray
) -> Iterator[np.ndarray]:
    if propagator.label_count:
        raise InputError("this model propagates its segmenter's labels; pass `first` as integers")
    yield first
    if not (first > 0.5).any():
        yield from (np.zeros_like(first) for _ in later_frames)
        return
    if propagator.use == LABELS:
        track = start_label_track(propagator.build_tracker(LABELS), frame, [first, 1 - first])
    else:
        track = start_object_track(propagator.build_tracker(OBJECTS), frame, first)
    for frame in later_frames:
        values, mask = track.advance(frame)[..., :1], np.zeros_like(first)
        mask[track.window.slices] = resize_array(values, *track.window[2:])[..., 0].clip(0, 1)
        yield mask


def _propagate_labels(
    propagator: Propagator, frame: Frame, later_frames: Iterator[Frame], first: LabelMap
) -> Iterator[LabelMap]:
    use, build_tracker, label_count = propagator
    yield (first := fill_unknown_labels(first))
    ids = np.unique(first)
    if label_count:
        if ids[-1] >= label_count:
            raise InputError(f"`first` holds {ids[-1]}, but the labels are 0 to {label_count - 1}")
        ids = np.arange(label_count, dtype=first.dtype)
    if len(ids) > MAX_LABELS:
        raise InputError(f"`first` holds {len(ids)} labels; the limit is {MAX_LABELS}")

    if infer_label_use(first, use) == OBJECTS or len(ids) == 1:
        ids = ids[np.argsort(ids != find_background_label(first), kind="stable")]
        tracks = [start_object_track(build_tracker(OBJECTS), frame, first == n) for n in ids[1:]]
        for frame in later_frames:
            scores = [(track.advance(frame), track.window) for track in tracks]
            yield _select_labels(scores, ids, first.shape, 0.5)
    else:
        track = start_label_track(build_tracker(LABELS), frame, (first == n for n in ids))
        for frame in later_frames:
            values = track.advance(frame)
            scores = [(values[..., n, None], track.window) for n in range(len(ids))]
            yield _select_labels(scores, np.r_[ids[0], ids], first.shape, 0)


def _select_labels(
    scores: Sequence[tuple[np.ndarray, Window]],
    ids: np.ndarray,
    shape: tuple[int, ...],
    threshold: float,
) -> LabelMap:
    """Return the best-scoring of `ids[1:]` at each pixel, or `ids[0]` below `threshold`."""
    labels, best_scores = np.full(shape, ids[0]), np.full(shape, threshold, np.float32)
    for label, (values, window) in zip(ids[1:], scores, strict=True):
        if values.max() > threshold:
            score, best = resize_array(values, *window[2:])[..., 0], best_scores[window.slices]
            np.copyto(labels[window.slices], label, where=score > best)
            np.maximum(best, score, out=best)
    return labels
