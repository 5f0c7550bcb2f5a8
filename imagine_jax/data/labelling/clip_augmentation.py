"""Augmentation of frame sequences in which one object is annotated.

If the annotated object is always the only one that moves, a network learns to segment any motion.
Pasted distractors therefore occlude it, resemble it, leave the frame, or become the target.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Shaped

from imagine_jax.image.chroma import convert_to_float, extract_colours
from imagine_jax.image.conversion import LUMA_WEIGHTS, convert_channels, convert_to_rgb8

_MIN_SATURATION, _MIN_CONTRAST = 0.3, 0.5
# The range of a distractor's size, as a fraction of the frame's shorter edge.
_SIZE_RANGE = 0.15, 1.0
# The standard deviations of its motion per frame: the displacement as a fraction of its size, the
# rotation in radians, and the change of its log scale.
_VELOCITY_SIGMA, _ROTATION_SIGMA, _LOG_SCALE_SIGMA = 0.06, 0.02, 0.015
_MOTION_PROBABILITY = 0.8
_VERTEX_COUNT_RANGE = 3, 12
_SOLID_COLOUR_PROBABILITY = 0.5
# The standard deviation of the change in log brightness per frame.
_LOG_GAIN_SIGMA = 0.015


class MaskedFrame(NamedTuple):
    """The result of `convert_to_rgb` for a frame, and an object's mask if the frame has labels."""

    pixels: Shaped[np.ndarray, "h w 3"]
    mask: Bool[np.ndarray, "h w"] | None


def convert_to_rgb(frame: np.ndarray) -> Shaped[np.ndarray, "h w 3"]:
    """Return 8-bit RGB, or for a 16-bit `frame` float32 in 0..1, which OpenCV can blend too."""
    if frame.dtype == np.uint8:
        return convert_to_rgb8(frame)
    return np.ascontiguousarray(convert_channels(extract_colours(frame), 3))


def _sample_gains(rng: np.random.Generator) -> Iterator[float]:
    """Return a brightness for each frame. In half of all sequences it changes exponentially."""
    rate = _LOG_GAIN_SIGMA * rng.normal() * rng.integers(2)
    return (float(np.exp(rate * index)) for index in itertools.count())


def jitter_colours(
    sequence: Iterable[MaskedFrame], rng: np.random.Generator
) -> Iterator[MaskedFrame]:
    """Yield `sequence` with a gain from `rng`, and sometimes with less saturation and contrast."""
    saturation, contrast = np.minimum(rng.uniform([_MIN_SATURATION, _MIN_CONTRAST], 1.5), 1)
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS)
    for (pixels, mask), gain in zip(sequence, _sample_gains(rng), strict=False):
        pixels = cv2.transform(pixels, gain * matrix)
        yield MaskedFrame(pixels if pixels.dtype == np.uint8 else np.minimum(pixels, 1), mask)


def sample_polygon(pixels: np.ndarray, rng: np.random.Generator) -> list[MaskedFrame]:
    """Return one frame with a polygon from `rng`, textured from `pixels` or of a solid colour."""
    vertex_count, size = rng.integers(*_VERTEX_COUNT_RANGE), min(pixels.shape[:2])
    positions = np.arange(vertex_count) + rng.uniform(0, 0.6, vertex_count)
    angles = 2 * np.pi * positions / vertex_count
    radii = size / 2 * rng.uniform(0.4, 1, vertex_count) * rng.uniform(0.3, 1, (2, 1))
    vertices = size / 2 + radii * [np.cos(angles), np.sin(angles)]
    mask = cv2.fillPoly(np.zeros((size, size), np.uint8), [vertices.T.astype(np.int32)], [1])
    left = rng.integers(pixels.shape[1] - size + 1)
    texture = pixels[:size, left : left + size, rng.permutation(3)]
    if rng.random() < _SOLID_COLOUR_PROBABILITY:
        texture = np.full(texture.shape, rng.integers(256, size=3), np.uint8)
    return [MaskedFrame(np.ascontiguousarray(texture), mask > 0)]


def _measure_bounding_box(mask: Any) -> tuple[np.ndarray, float]:
    """Return the (x, y) centre and the longer edge of the bounding box of `mask`."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return np.array([x + width / 2, y + height / 2]), max(width, height, 1)


def paste_distractor(
    sequence: Sequence[MaskedFrame],
    distractor: Sequence[MaskedFrame],
    is_target: bool,
    rng: np.random.Generator,
) -> Iterator[MaskedFrame]:
    """Yield `sequence` with `distractor` in front, on a path from `rng` that starts at the object.

    If `is_target`, the masks become those of `distractor`. Its frames play forwards and backwards.
    """
    object_centre, object_size = _measure_bounding_box(sequence[0].mask)
    source_centre, source_size = _measure_bounding_box(distractor[0].mask)
    height, width, _ = sequence[0].pixels.shape
    size = min(height, width) * np.exp(rng.uniform(*np.log(_SIZE_RANGE)))
    heading, angle = rng.uniform(0, 2 * np.pi, 2)
    distance = rng.uniform(0.2, 0.7) * (size + object_size)
    position = object_centre + distance * np.array([np.cos(heading), np.sin(heading)])
    position, scale = position.clip(0, [width, height]), size / source_size
    velocity = rng.normal(size=2) * _VELOCITY_SIGMA * size
    rotation_rate, log_scale_rate = rng.normal(size=2) * [_ROTATION_SIGMA, _LOG_SCALE_SIGMA]
    velocity *= rng.random() < _MOTION_PROBABILITY
    sources, gains = itertools.cycle([*distractor, *distractor[-2:0:-1]]), _sample_gains(rng)
    for (pixels, mask), source in zip(sequence, sources, strict=False):
        linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix = np.c_[linear, position - linear @ source_centre]
        foreground = cv2.warpAffine(source.pixels, matrix, (width, height))
        alpha = cv2.warpAffine(np.asarray(source.mask, np.float32), matrix, (width, height))
        if is_target:
            mask = alpha > 0.5
        elif mask is not None:
            mask = mask & (alpha <= 0.5)
        if foreground.dtype == pixels.dtype == np.uint8:
            foreground = cv2.convertScaleAbs(foreground, alpha=next(gains))
        else:
            foreground = np.minimum(convert_to_float(foreground) * next(gains), 1)
            pixels = convert_to_float(pixels)
        yield MaskedFrame(cv2.blendLinear(foreground, pixels, alpha, 1 - alpha), mask)
        velocity = 0.95 * velocity + 0.3 * rng.normal(size=2) * np.linalg.norm(velocity)
        position, angle = position + velocity, angle + rotation_rate
        scale *= np.exp(log_scale_rate)
