"""The codec of clips. An output is a directory with a PNG for each frame and an overlay video."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import UInt8

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import convert_to_rgb8, quantise_image, split_alpha
from imagine_jax.io import clips, images, videos
from imagine_jax.io.atomic import replace_atomically, write_atomically
from imagine_jax.io.clips import Clip, ClipFrame
from imagine_jax.io.codecs import Codec, Decoded, DecodedInputs, get_primary_input
from imagine_jax.io.interpretations import report_interpretation
from imagine_jax.io.labels import maps
from imagine_jax.runtime.progress import create_progress_bar

_OVERLAY_NAME = "overlay.mp4"
_WRITER_THREAD_COUNT = min(os.cpu_count() or 1, 8)
_MAX_FPS = 1000


class FrameEncoder(Protocol):
    """The template of a clip's paired file, which determines the format of the output frames."""

    def write_frame(self, path: Path, values: np.ndarray, frame: np.ndarray) -> None:
        """Write the `values` that were predicted for `frame` to `path`, atomically."""

    def render_overlay(self, values: np.ndarray, frame: np.ndarray) -> UInt8[np.ndarray, "h w 3"]:
        """Return the frame of the overlay video that shows `values` on `frame`."""


class ColourEncoder(NamedTuple):
    """The `FrameEncoder` of colours, which copies the colour space of `template`."""

    template: images.DecodedImage

    def write_frame(self, path: Path, values: np.ndarray, frame: np.ndarray) -> None:
        image = self.template._replace(pixels=quantise_image(values, frame.dtype))
        write_atomically(path, images.encode_png(image))

    def render_overlay(self, values: np.ndarray, frame: np.ndarray) -> UInt8[np.ndarray, "h w 3"]:
        return quantise_image(split_alpha(values)[0], np.uint8)


class LabelEncoder(NamedTuple):
    """The `FrameEncoder` of labels. The overlay tints every label but `background`."""

    legend: maps.Legend
    background: int = -1

    def write_frame(self, path: Path, values: np.ndarray, frame: np.ndarray) -> None:
        with (
            replace_atomically(path) as partial_path,
            maps.open_label_writer(partial_path, self.legend) as write,
        ):
            write(values)

    def render_overlay(self, values: np.ndarray, frame: np.ndarray) -> UInt8[np.ndarray, "h w 3"]:
        overlay, is_tinted = convert_to_rgb8(frame), values != self.background
        tints = maps.choose_display_colours(self.legend.colours).astype(np.uint8)
        overlay[is_tinted] = overlay[is_tinted] // 2 + tints[values[is_tinted]] // 2
        return overlay


class ClipTemplate(NamedTuple):
    """The template of a decoded clip, whose array is an iterator over the frames' pixels.

    `pending_frames` holds the frames that have been decoded, until the writer takes them.
    `itertools.tee` would instead retain frames in blocks of 57.
    """

    clip: Clip
    first_frame: np.ndarray
    pending_frames: deque[ClipFrame]


def _decode_clip(frame_rate: Fraction, clip: Clip) -> Decoded:
    if files := clip.files:
        order = f"{len(files)} frames run from {files[0].name} to {files[-1].name}"
        report_interpretation(clip.path, order)
    frames = clips.read_clip(clip, frame_rate)
    first = next(frames)
    template = ClipTemplate(clip, first.image.pixels, deque())

    def record_frame(frame: ClipFrame) -> np.ndarray:
        template.pending_frames.append(frame)
        return frame.image.pixels

    return Decoded(map(record_frame, itertools.chain([first], frames)), template)


def list_clip_outputs(clip: Clip, directory: Path) -> list[Path]:
    """Return the output paths of `clip` in `directory`.

    The length of a video is not known in advance, so its paths are the existing numbered files.
    """
    frame_paths = [directory / f"{path.stem}.png" for path in clip.files]
    frame_paths = frame_paths or sorted(directory.glob("[0-9]" * 5 + ".png"))
    return [directory / _OVERLAY_NAME, *frame_paths]


@contextmanager
def _open_clip_writer(
    encoder_input: str, directory: Path, inputs: DecodedInputs, reserve: Callable[[Path], Path]
) -> Iterator[Callable[[np.ndarray], None]]:
    """After an `InputError`, the earlier frames and their overlay video are kept."""
    clip, _, pending_frames = get_primary_input(inputs).template
    encoder: FrameEncoder = inputs[encoder_input].template
    futures: deque[Future[None]] = deque()
    frame_count, input_error = 0, None
    with (
        replace_atomically(reserve(directory / _OVERLAY_NAME)) as overlay_path,
        videos.open_video_writer(overlay_path) as write_overlay_frame,
        ThreadPoolExecutor(_WRITER_THREAD_COUNT) as frame_pool,
        ThreadPoolExecutor(1) as overlay_pool,
        create_progress_bar(clip.stem, "frame", len(clip.files) or None) as progress_bar,
    ):

        def encode_overlay(values: np.ndarray, frame: ClipFrame) -> None:
            write_overlay_frame(encoder.render_overlay(values, frame.image.pixels), frame.metadata)

        def write_chunk(chunk: np.ndarray) -> None:
            nonlocal frame_count
            for values in chunk:
                frame = pending_frames.popleft()
                path = reserve(directory / f"{clip.get_frame_stem(frame_count)}.png")
                pixels = frame.image.pixels
                futures.append(frame_pool.submit(encoder.write_frame, path, values, pixels))
                futures.append(overlay_pool.submit(encode_overlay, values, frame))
                while len(futures) > 2 * _WRITER_THREAD_COUNT:
                    futures.popleft().result()
                frame_count += 1
                progress_bar.update()

        try:
            yield write_chunk
        except InputError as error:
            input_error = error
        for future in futures:
            future.result()
    if input_error:
        raise InputError(
            f"{input_error}. The {frame_count} frames before that are in {directory}"
        ) from input_error


def _is_generated_file(path: Path) -> bool:
    return (videos if path.name == _OVERLAY_NAME else images).is_generated_file(path)


def create_video_codec(fps: float, encoder_input: str) -> Codec:
    """Return the codec of clips.

    Its `open_writer` takes a directory, the decoded inputs, and a function that is called with
    the path of each file before that is written.

    Args:
        fps: The frame rate of a directory of frames.
        encoder_input: The name of the input whose template is a `FrameEncoder`.
    """
    if not 0.01 <= fps <= _MAX_FPS:
        raise InputError(f"--fps is {fps}; it must be from 0.01 to {_MAX_FPS}")
    return Codec(
        images.SUFFIXES | videos.SUFFIXES,
        partial(_decode_clip, Fraction(fps).limit_denominator(1001)),
        partial(_open_clip_writer, encoder_input),
        _is_generated_file,
        is_video=True,
    )
