"""Reading and writing of video files with PyAV."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from jaxtyping import UInt8

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.io import images
from imagine_jax.io.atomic import translate_write_errors
from imagine_jax.io.interpretations import report_interpretation

SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
# 8K fits, and so does H.264's largest level.
MAX_MEGAPIXELS = 36
# An intact file's packets may end before its declared duration by a few frames or an audio delay.
_TOLERANCE_FRAMES, _TOLERANCE_SECONDS = 2.5, 0.15
_TIME_BASE = Fraction(1, 90_000)
# Code points of ITU-T H.273.
_BT709, _UNSPECIFIED = 1, 2
# A frame is HD if its longer side reaches the first size, or its shorter side exceeds the second.
_HD_LONG_SIDE_PX, _SD_SHORT_SIDE_PX = 1280, 576


class FrameMetadata(NamedTuple):
    """The information that a player needs to display a frame.

    Attributes:
        seconds: The presentation time, relative to the first frame.
        frame_rate: The clip's frames per second.
        pixel_aspect_ratio: A pixel's width divided by its height.
        primaries: The H.273 code of the colour primaries.
        transfer: The H.273 code of the transfer function.
    """

    seconds: Fraction
    frame_rate: Fraction
    pixel_aspect_ratio: Fraction = Fraction(1)
    primaries: int = _UNSPECIFIED
    transfer: int = _UNSPECIFIED


@contextmanager
def _open_container(path: Path) -> Iterator[Any]:
    """Open the video at `path`. A decoding error in the block is an `InputError` naming `path`."""
    # A playlist could otherwise make FFmpeg read other files, or the network.
    options = {"protocol_whitelist": ""}
    with add_error_context(path):
        try:
            with path.open("rb") as file, av.open(file, options=options) as container:
                if not container.streams.video:
                    raise InputError(
                        "it has no video stream; name a video or a directory of frames"
                    )
                yield container
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror or error
            # In an empty file, FFmpeg seeks to before the start.
            if isinstance(error, av.FFmpegError) or error.errno == errno.EINVAL:
                cause = f"truncated, damaged or not a video ({cause}); copy or export it again"
                if path.suffix and path.suffix.lower() not in SUFFIXES | images.SUFFIXES:
                    cause = f"the format {path.suffix} is unsupported; convert it to MP4"
            raise InputError(cause) from error


def _choose_matrix(frame: Any) -> str | None:
    """Return the matrix that players assume for an untagged YUV frame, or None for any other."""
    if frame.colorspace != _UNSPECIFIED or not frame.format.name.startswith(("yu", "uy", "nv")):
        return None
    min_size, max_size = sorted((frame.width, frame.height))
    is_hd = max_size >= _HD_LONG_SIDE_PX or min_size > _SD_SHORT_SIDE_PX
    return "ITU709" if is_hd else "ITU601"


def _orient_frame(frame: Any) -> tuple[UInt8[np.ndarray, "h w 3"], bool]:
    """Return the RGB pixels after the display matrix, and whether it transposes them."""
    pixels = frame.to_ndarray(format="rgb24", src_colorspace=_choose_matrix(frame))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels, False
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5]
    if is_transposed := bool(abs(b) > abs(a)):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]), is_transposed


def _decode_frames(container: Any, stream: Any, frame_rate: Fraction) -> Iterator[Any]:
    """Yield the frames of `stream`, checking the duration since FFmpeg reports no truncation."""
    # FFmpeg scales an AVI's duration to its remaining size, but not its frame count, in ticks.
    duration = max((container.duration or 0) / av.time_base, stream.frames * stream.time_base)
    end_time = 0
    for packet in container.demux():
        if packet.pts is not None:
            end_time = max(end_time, (packet.pts + (packet.duration or 0)) * packet.time_base)
        if packet.stream.index == stream.index and packet.size:
            if packet.is_corrupt:
                raise InputError("it is truncated or damaged; copy or export it again")
            yield from packet.decode()
    if 0 < end_time < duration - max(_TOLERANCE_FRAMES / frame_rate, _TOLERANCE_SECONDS):
        raise InputError(
            f"it is truncated, at {float(end_time):.2f} of its {float(duration):.2f} seconds;"
            " copy or export it again"
        )
    # Flush only after the check: in a truncated file, the buffered frames may follow a gap.
    yield from stream.decode(None)


def read_video(path: Path) -> Iterator[tuple[UInt8[np.ndarray, "h w 3"], FrameMetadata]]:
    """Yield each upright RGB frame at `path` lazily, with its metadata.

    Damage raises `InputError` only after the frames that precede it.
    """
    with _open_container(path) as container:
        stream, start, seconds = container.streams.best("video"), None, None
        images.check_size(stream.codec_context.width, stream.codec_context.height, MAX_MEGAPIXELS)
        frame_rate = Fraction(stream.guessed_rate or stream.average_rate or 25)
        aspect_ratio = Fraction(stream.sample_aspect_ratio or 1)
        for frame in _decode_frames(container, stream, frame_rate):
            timestamp = Fraction((frame.pts or 0) * stream.time_base)
            if start is None and (matrix := _choose_matrix(frame)):
                report_interpretation(
                    path, f"the video has no colour matrix tag and is decoded as BT.{matrix[3:]}"
                )
            start = timestamp if start is None else start
            # Phones vary their frame rate. Some files have missing or unordered timestamps.
            is_ordered = seconds is None or timestamp - start >= seconds + _TIME_BASE
            seconds = timestamp - start if is_ordered else seconds + 1 / frame_rate  # type: ignore[operator]
            pixels, is_transposed = _orient_frame(frame)
            colour_space = frame.color_primaries, frame.color_trc
            upright_ratio = 1 / aspect_ratio if is_transposed else aspect_ratio
            yield pixels, FrameMetadata(seconds, frame_rate, upright_ratio, *colour_space)
        if start is None:
            raise InputError("it has no frames; copy or export it again")


@contextmanager
def open_video_writer(
    path: Path,
) -> Iterator[Callable[[UInt8[np.ndarray, "h w 3"], FrameMetadata], None]]:
    """Yield a function that appends a frame to an H.264 MP4 at `path`.

    An odd height or width is padded by one pixel, which the widely supported yuv420p requires.
    """

    def write_frame(pixels: np.ndarray, metadata: FrameMetadata) -> None:
        height, width, _ = pixels.shape
        pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        frame.pts, frame.time_base = round(metadata.seconds / _TIME_BASE), _TIME_BASE
        frame.duration = round(1 / metadata.frame_rate / _TIME_BASE)
        with translate_write_errors(path):
            if not container.streams:
                options = {"preset": "superfast", "crf": "20"}
                codec = container.add_stream("libx264", metadata.frame_rate, options).codec_context
                codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, "yuv420p"
                codec.time_base, codec.sample_aspect_ratio = _TIME_BASE, metadata.pixel_aspect_ratio
                codec.colorspace, codec.max_b_frames = _BT709, 0
                codec.color_primaries, codec.color_trc = metadata.primaries, metadata.transfer
            container.mux(container.streams.video[0].encode(frame))

    with path.open("wb") as file:
        container = av.open(file, "w", "mp4")
        container.metadata["comment"] = images.SOFTWARE
        try:
            yield write_frame
            with translate_write_errors(path):
                container.mux([p for stream in container.streams.video for p in stream.encode()])
        finally:
            with translate_write_errors(path):
                container.close()


def is_generated_file(path: Path) -> bool:
    """Return whether `open_video_writer` wrote the file at `path`."""
    with suppress(InputError), _open_container(path) as container:
        return bool(container.metadata.get("comment") == images.SOFTWARE)
    return False
