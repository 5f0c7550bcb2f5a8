"""Records for `propagate`: a tracker's candidates on random sequences, and the truth."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt

from imagine_jax.data.labelling import clip_augmentation
from imagine_jax.data.labelling.clip_augmentation import MaskedFrame
from imagine_jax.data.labelling.clip_files import LabelledClip
from imagine_jax.errors import InputError
from imagine_jax.evaluation.labelling.propagation import compute_region_similarity
from imagine_jax.image.chroma import compute_chroma, extract_colours
from imagine_jax.image.conversion import quantise_image
from imagine_jax.image.label_maps import fill_unknown_labels
from imagine_jax.inference.labelling import tracking
from imagine_jax.models.video_propagation import Candidates
from imagine_jax.runtime.progress import track_progress
from imagine_jax.runtime.threads import map_in_threads
from imagine_jax.training.label_loss import compute_label_weights

_DISTRACTOR_COUNTS = 0, 0, 1, 1, 2
# The probabilities that a distractor is an object from a clip, and that it becomes the target.
_REAL_OBJECT_PROBABILITY, _TARGET_PROBABILITY = 0.55, 0.35
# Below this region similarity, the object is lost.
_MIN_SIMILARITY = 0.2
_THREAD_COUNT = min(os.cpu_count() or 1, 8)
_MAX_EMPTY_SEQUENCES = 100

# The network's input and its target, for each frame of a sequence that has a truth.
Targets = Iterator[tuple[Candidates, np.ndarray]]


class Record(NamedTuple):
    """A square crop of one frame's `Candidates`, and of the truth.

    For labels, a candidate is its probability of the true label, and `truth` is the pixel's weight.
    """

    values: Float[np.ndarray, "size size candidates c"]
    features: UInt[np.ndarray, "size size features"]
    truth: Float[np.ndarray, "size size c"]


class RecordSource(NamedTuple):
    """The clips and the tracker from which records are generated.

    Attributes:
        clips: The training clips.
        tracker: The model whose errors the next stage learns to correct.
        track_sequence: Runs `tracker` on one random sequence.
        max_length: The maximum frame count of a sequence.
        record_size: The height and the width of a record.
        feature_dtype: The dtype to which features are quantised.
    """

    clips: Sequence[LabelledClip]
    tracker: tracking.Tracker
    track_sequence: Callable[["RecordSource", np.random.Generator], Targets]
    max_length: int
    record_size: int
    feature_dtype: np.dtype

    def sample_clip(self, rng: np.random.Generator) -> LabelledClip:
        """Return the clip that `rng` selects."""
        return self.clips[int(rng.integers(len(self.clips)))]


def track_colours(source: RecordSource, rng: np.random.Generator) -> Targets:
    """Yield the candidates and the true chroma of a sequence that `rng` samples from `source`."""
    frames, _ = source.sample_clip(rng).sample_sequence(rng, source.max_length)
    track = tracking.start_colour_track(source.tracker, frames[0], frames[0])
    for frame in frames[1:]:
        track.advance(frame)
        colours = extract_colours(track.window.crop_frame(frame, source.tracker.size))
        yield track.get_candidates(), compute_chroma(colours)


def track_labels(source: RecordSource, rng: np.random.Generator) -> Targets:
    """Yield the candidates and the weights of a sequence that `rng` samples from `source`."""
    clip = source.sample_clip(rng)
    frames, labels = clip.sample_sequence(rng, source.max_length)
    if labels[0].max() < 0:
        return
    first, weights = fill_unknown_labels(labels[0]), compute_label_weights(clip.classes)
    masks = (first == label for label in range(len(weights)))
    track = tracking.start_label_track(source.tracker, frames[0], masks)
    centres = (np.arange(source.tracker.size) + 0.5) / source.tracker.size
    rows, columns = ((centres * n).astype(int) for n in first.shape)
    for frame, truth in zip(frames[1:], labels[1:], strict=True):
        track.advance(frame)
        if truth is not None:
            (values, features), truth = track.get_candidates(), truth[rows][:, columns, None]
            likelihoods: Any = np.take_along_axis(np.asarray(values), truth[..., None], axis=-1)
            yield Candidates(likelihoods, features), weights[truth] / weights.max() * (truth >= 0)


def _sample_object(source: RecordSource, rng: np.random.Generator, max_length: int) -> list[Any]:
    """Return the `MaskedFrame`s of an object in a sequence's first frame, if that has any."""
    frames, labels = source.sample_clip(rng).sample_sequence(rng, max_length)
    if labels[0].max() <= 0:
        return []
    label = rng.choice(np.flatnonzero(np.bincount(labels[0][labels[0] > 0])))
    masks = (None if truth is None else truth == label for truth in labels)
    return list(map(MaskedFrame, map(clip_augmentation.convert_to_rgb, frames), masks))


def track_object(source: RecordSource, rng: np.random.Generator) -> Targets:
    """Yield the candidates and the true mask of an augmented sequence from `source` and `rng`."""
    if not (sequence := _sample_object(source, rng, source.max_length)):
        return
    for _ in range(rng.choice(_DISTRACTOR_COUNTS)):
        is_real = rng.random() < _REAL_OBJECT_PROBABILITY
        real_frames = _sample_object(source, rng, len(sequence)) if is_real else []
        distractor = [frame for frame in real_frames if frame.mask is not None]
        distractor = distractor or clip_augmentation.sample_polygon(sequence[0].pixels, rng)
        is_target = rng.random() < _TARGET_PROBABILITY
        composite: Any = [*clip_augmentation.paste_distractor(sequence, distractor, is_target, rng)]
        sequence = composite if composite[0].mask.any() else sequence
    sequence = list(clip_augmentation.jitter_colours(sequence, rng))
    track = tracking.start_object_track(source.tracker, *sequence[0])
    for pixels, mask in sequence[1:]:
        values = track.advance(pixels)
        if mask is not None:
            truth = track.window.crop_mask(mask, source.tracker.size)
            yield track.get_candidates(), truth
            # Frames after the loss of the object would teach the network to guess.
            if (
                mask.any()
                and compute_region_similarity(values > 0.5, truth > 0.5) < _MIN_SIMILARITY
            ):
                return


def generate_records(source: RecordSource, count: int, seed: Sequence[int]) -> Iterator[Record]:
    """Yield `count` records from `source`. They depend on `seed`, but not on the thread count."""

    def crop_sequence(index: int) -> list[Record]:
        rng, size, records = np.random.default_rng([*seed, index]), source.record_size, []
        for candidates, truth in source.track_sequence(source, rng):
            top, left = rng.integers(source.tracker.size - size + 1, size=2)
            window = np.s_[top : top + size, left : left + size]
            values, features = (np.asarray(array)[window] for array in candidates)
            features = quantise_image(features, source.feature_dtype)
            records += [
                Record(values.astype(np.float16), features, truth[window].astype(np.float16))
            ]
        return records

    def chain_records(sequences: Iterator[list[Record]]) -> Iterator[Record]:
        # The first sequence runs alone, since it compiles the tracker and may suffice.
        empty_count = 0
        for records in itertools.chain([crop_sequence(0)], sequences):
            yield from records
            if (empty_count := 0 if records else empty_count + 1) == _MAX_EMPTY_SEQUENCES:
                raise InputError(
                    "the clips give no examples; label frames that are at most --config.frames"
                    " apart, with more than background in them"
                )

    sequences = map_in_threads(crop_sequence, itertools.count(1), _THREAD_COUNT, _THREAD_COUNT - 1)
    with closing(sequences):
        records = itertools.islice(chain_records(sequences), count)
        yield from track_progress(records, "Propagating", "frame", count)
