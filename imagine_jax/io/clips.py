"""Discovery and reading of clips, which are video files or directories of frames."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from imagine_jax.errors import InputError
from imagine_jax.io import codecs, images, listing, videos
from imagine_jax.io.paths import resolve_path

_STILL_SUFFIXES = images.SUFFIXES - {".gif"}
# A minus sign cannot follow a letter or a digit, and `1.2.3` contains no decimal.
_NUMBER_PATTERN = r"((?:(?<![^\W_])-)?(?:(?<![\d.])\d+\.\d+(?!\.?\d)|\d+))"
_INTEGER_PATTERN = r"(\d+)"


class Clip(NamedTuple):
    """A video file, or a directory of frames.

    Attributes:
        path: The video file or the directory.
        stem: The path without its suffix, relative to the directory that was listed.
        files: The frame files in order. Empty for a video file.
    """

    path: Path
    stem: str
    files: tuple[Path, ...] = ()

    def get_frame_stem(self, index: int) -> str:
        """Return the stem of the output file and of the label file for frame `index`."""
        return self.files[index].stem if self.files else f"{index:05d}"


class ClipFrame(NamedTuple):
    """A decoded frame and its display metadata."""

    image: images.DecodedImage
    metadata: videos.FrameMetadata


def _compute_sort_key(path: Path, number_pattern: str) -> tuple[str | Decimal, ...]:
    """Return the numbers in the stem, and the letters between them."""
    parts = enumerate(re.split(number_pattern, listing.normalise_name(path.stem)))
    return tuple(Decimal(x) if index % 2 else re.sub(r"[\W_]", "", x) for index, x in parts)


def sort_frames(files: Collection[Path]) -> tuple[Path, ...]:
    """Return `files` in the order of the numbers in their stems: -1, 0.25, 0.5, 2, 10."""
    integer_keys, decimal_keys = (
        {path: _compute_sort_key(path, pattern) for path in files}
        for pattern in (_INTEGER_PATTERN, _NUMBER_PATTERN)
    )
    counters = sorted(Decimal(key[-2]) for key in integer_keys.values() if len(key) > 1)
    steps = {after - before for before, after in itertools.pairwise(counters)}
    # A dot or a hyphen is only a separator if it precedes an evenly spaced counter, if 1.10 would
    # equal 1.1, or if every stem would contain a negative number.
    has_separators = (
        (len(counters) > 2 and len(steps) == 1 and 0 not in steps)
        or len(set(decimal_keys.values())) < len(decimal_keys)
        or all(any(Decimal(x).is_signed() for x in key[1::2]) for key in decimal_keys.values())
    )
    keys = integer_keys if has_separators else decimal_keys
    return tuple(sorted(files, key=lambda path: (keys[path], path.name)))


def is_alphabetical(files: Sequence[Path]) -> bool:
    """Return whether `files` are in the order in which a shell expands `*`.

    That is by code point in the C locale. Other locales compare punctuation before digits, or not
    at all, and ignore case.
    """
    names = [str(path) for path in files]
    lowercase_names = [name.casefold() for name in names]
    variants = (
        [re.sub(r"[\W_]", filler, name) for name in lowercase_names] for filler in ("", " ")
    )
    return any(variant == sorted(variant) for variant in (names, *variants))


def create_clip(frames: Sequence[Path], stem: str = "") -> Clip:
    """Return the clip that has the files `frames`, in that order."""
    paths_by_stem: dict[str, Path] = {}
    for path in frames:
        if duplicate := paths_by_stem.get(listing.normalise_name(path.stem)):
            raise InputError(
                f"{duplicate} and {path} are frames with the same stem; keep one of them"
            )
        paths_by_stem[listing.normalise_name(path.stem)] = path
    directory = frames[0].parent
    return Clip(directory, stem or resolve_path(directory).name, tuple(frames))


def find_clips(root: Path, excluded_paths: Collection[Path] = ()) -> list[Clip]:
    """Return the clip at `root`, or else all clips below it that are not in `excluded_paths`.

    A directory is a clip if it has several images, and more images than videos. An image without a
    number in its stem is ignored if most images are numbered or the directory has a video.
    """
    listed_files = listing.list_files(root, images.SUFFIXES | videos.SUFFIXES, excluded_paths)
    if not listed_files[0].is_in_directory:
        return [create_clip([root]) if is_still_image(root) else Clip(root, root.stem)]
    files_by_directory = defaultdict(list)
    for file in listed_files:
        files_by_directory[file.stem.rpartition("/")[0]].append(file)
    clips = []
    for stem, files in files_by_directory.items():
        video_clips = [
            Clip(*file[:2]) for file in files if file.path.suffix.lower() in videos.SUFFIXES
        ]
        frames = [file.path for file in files if file.path.suffix.lower() in images.SUFFIXES]
        numbered_frames = [path for path in frames if re.search("[0-9]", path.stem)]
        if video_clips or 2 * len(numbered_frames) > len(frames):
            frames = numbered_frames
        if len(frames) <= max(len(video_clips), len(listed_files) > 1):
            clips += video_clips
        elif stem:
            clips.append(create_clip(sort_frames(frames), stem))
        else:
            clips = [create_clip(sort_frames(frames))]
            break
    if not clips:
        raise InputError(
            f"{root} contains no video and no directory of several frames; name a clip"
        )
    used_paths = {path for clip in clips for path in (clip.path, *clip.files)}
    listing.report_unused_files(
        [file.path for file in listed_files], used_paths, "no clip has them as frames"
    )
    return clips


def is_still_image(path: Path) -> bool:
    """Return whether `path` has the suffix of a single-frame image and is not a directory."""
    return path.suffix.lower() in _STILL_SUFFIXES and not path.is_dir()


def read_clip(clip: Clip, frame_rate: Fraction = Fraction(24)) -> Iterator[ClipFrame]:
    """Yield the frames of `clip` lazily. `frame_rate` applies only to a directory of frames."""
    if clip.files:
        frames = (
            ClipFrame(images.read_image(path), videos.FrameMetadata(index / frame_rate, frame_rate))
            for index, path in enumerate(clip.files)
        )
    else:
        frames = (
            ClipFrame(images.DecodedImage(pixels), metadata)
            for pixels, metadata in videos.read_video(clip.path)
        )
    for index, frame in enumerate(frames):
        if not index:
            first_pixels = frame.image.pixels
        codecs.check_same_size(
            describe_frame(clip, 0), first_pixels, describe_frame(clip, index), frame.image.pixels
        )
        yield frame


def describe_frame(clip: Clip, index: int) -> Path | str:
    """Return the name of frame `index` of `clip` for use in a message."""
    return clip.files[index] if clip.files else f"frame {index} of {clip.path}"


class FrameAnnotations:
    """An index of the annotation files below `root`, such as masks, for the frames of `clips`."""

    def __init__(
        self, root: Path, clips: Sequence[Clip], excluded_paths: Collection[Path] = ()
    ) -> None:
        self._root, self._has_single_clip = root, len(clips) == 1
        self.files = listing.list_files(root, images.SUFFIXES, excluded_paths)
        self._paths_by_stem = defaultdict(list)
        for file in self.files:
            self._paths_by_stem[listing.normalise_name(file.stem)].append(file.path)

    def _find_by_stem(self, *stems: str) -> Path | None:
        """Return the file with the first of `stems` that any file has, or None."""
        candidates = (self._paths_by_stem.get(listing.normalise_name(stem)) for stem in stems)
        matches = next(filter(None, candidates), [None])
        if len(matches) > 1:
            raise InputError(f"both {matches[0]} and {matches[1]} match one frame; keep one")
        return matches[0]

    def find_match(self, clip: Clip, index: int) -> Path | None:
        """Return the annotation file for frame `index` of `clip`, or None.

        Its stem is `<clip>/<frame>`, or `<frame>` if there is only one clip.
        """
        frame_stem = clip.get_frame_stem(index)
        fallback_stems = [frame_stem] if self._has_single_clip else []
        return self._find_by_stem(f"{clip.stem}/{frame_stem}", *fallback_stems)

    def find_first_match(self, clip: Clip) -> Path:
        """Return the annotation file for the first frame of `clip`.

        That is `root` if it is a file, or else the file with stem `<clip>`, or else the result of
        `find_match`.
        """
        if not self.files[0].is_in_directory:
            return self._root
        if not (path := self._find_by_stem(clip.stem) or self.find_match(clip, 0)):
            raise InputError(
                f"{clip.path}: {self._root} has neither {clip.stem}.* nor"
                f" {clip.stem}/{clip.get_frame_stem(0)}.*; add one"
            )
        return path
