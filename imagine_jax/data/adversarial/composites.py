"""Labelled photos made from unpaired ones: cut-outs pasted where a photo's own object was."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from imagine_jax.data.adversarial.cutouts import ObjectPlacement
from imagine_jax.data.augmentation import Augmentation
from imagine_jax.image.conversion import split_alpha
from imagine_jax.image.morphology import Mask, dilate_mask
from imagine_jax.image.resampling import Image, fill_from_pyramid
from imagine_jax.inference.tiling import compute_bounding_box

# Lengths are fractions of the side of the square image.
_ERASURE_MARGIN, _CENTRE_SIGMA = 0.025, 0.06
_RIM_SIGMAS, _SHADOW_SIGMAS = (0.0015, 0.009), (0.009, 0.036)
# The least and the greatest offset (x, y) of a shadow.
_SHADOW_OFFSETS = (-0.045, -0.015), (0.045, 0.06)
_MAX_SHADOW_OPACITY = 0.6
_SECOND_OBJECT_PROBABILITY = 0.2
# The log ratio of an object's height to its width changes by this, as it does in a stretched photo.
_MEAN_STRETCH, _MAX_STRETCH = 0.16, 0.4
# The most that an object grows in order to reach two opposite edges at which it is truncated.
_MAX_SPAN_FACTOR = 1.6


class CompositeSettings(NamedTuple):
    """The ranges of the objects' sizes and positions, and of their flip, rotation and tint."""

    placement: ObjectPlacement
    augmentation: Augmentation


class Cutout(NamedTuple):
    """Premultiplied RGBA `pixels`, and whether the top, bottom, left and right truncate them."""

    pixels: Image
    is_cut: Bool[np.ndarray, " 4"]


def erase_object(image: Image, mask: Mask) -> Image:
    """Return `image` with `mask` and a margin filled by reflecting the rest about the outline.

    Unlike a smooth fill, this gives the background texture right up to a pasted object.
    """
    hole = dilate_mask(mask, round(_ERASURE_MARGIN * len(image)))
    if hole.all():
        hole = np.pad(hole[1:-1, 1:-1], 1)
    nearest = ndimage.distance_transform_edt(hole, return_distances=False, return_indices=True)
    last_index = len(image) - 1
    sources = tuple(last_index - abs(last_index - abs(2 * nearest - np.indices(hole.shape))))
    return fill_from_pyramid(image[sources], ~hole[sources][..., None])


def position_cutout(
    rng: np.random.Generator,
    cutout: Cutout,
    size: int,
    settings: CompositeSettings,
    centre: Float[np.ndarray, " 2"] | None = None,
) -> Float[np.ndarray, "size size 4"]:
    """Return `cutout` in a transparent square of `size`, near `centre` (y, x) in 0..1 if given.

    An edge at which the object is truncated lies on the same edge of the square.
    """
    (smallest, largest, overhang), limits = settings
    pixels = cutout.pixels[compute_bounding_box(cutout.pixels[..., 3] > 0, margin=0)]
    is_cut_at_start, is_cut_at_end = cutout.is_cut.reshape(2, 2).T.copy()
    if limits.flip and rng.random() < 0.5:
        pixels = pixels[:, ::-1]
        is_cut_at_start[1], is_cut_at_end[1] = is_cut_at_end[1], is_cut_at_start[1]
    extent = np.multiply(
        pixels.shape[:2], [np.exp(_MEAN_STRETCH + _sample_offset(rng, _MAX_STRETCH)), 1]
    )
    extent *= rng.uniform(smallest, largest) / extent.max()
    for axis in np.flatnonzero(is_cut_at_start & is_cut_at_end):
        extent *= min(1 / extent[axis], _MAX_SPAN_FACTOR)
    bounds = np.sort([-overhang * extent, 1 - (1 - overhang) * extent], axis=0)
    start = rng.uniform(*bounds) if centre is None else np.clip(centre - extent / 2, *bounds)
    start = np.where(
        is_cut_at_end, 1 - extent + 1 / size, np.where(is_cut_at_start, -1 / size, start)
    )

    angle = 0 if cutout.is_cut.any() else np.radians(_sample_offset(rng, limits.turn_degrees))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    width, height = np.maximum(np.rint(size * extent[::-1]), 1).astype(int)
    pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    shift = size * (start + extent / 2)[::-1] - rotation @ [width / 2, height / 2]
    placed = cv2.warpAffine(pixels, np.column_stack([rotation, shift]), (size, size))
    colours, alpha = split_alpha(placed)
    return np.dstack([np.minimum(_tint_colours(rng, colours, limits.tint), alpha), alpha])


def paste_object(rng: np.random.Generator, image: Image, placed: Image) -> Image:
    """Composite the premultiplied `placed` over `image`, with a soft rim and a shadow.

    A real object fades out beyond its mask and darkens its surroundings. A decoder that has seen
    neither includes both in the object.
    """
    size, (colours, alpha) = len(image), split_alpha(placed)
    shift = np.column_stack([np.eye(2), size * rng.uniform(*_SHADOW_OFFSETS)])
    shadow = cv2.warpAffine(alpha, shift, (size, size))
    shadow = cv2.GaussianBlur(shadow, (0, 0), size * rng.uniform(*_SHADOW_SIGMAS))
    image = image * (1 - rng.uniform(0, _MAX_SHADOW_OPACITY) * shadow[..., None])
    rim, rim_alpha = split_alpha(cv2.GaussianBlur(placed, (0, 0), size * rng.uniform(*_RIM_SIGMAS)))
    colours = colours + (1 - alpha) * rim / (rim_alpha + 1e-4)
    opacity = np.minimum(rng.uniform(1, 2) * rim_alpha, 1)
    return image + opacity * (colours - image)


def compose_photo(
    rng: np.random.Generator,
    image: Image,
    centre: Float[np.ndarray, " 2"] | None,
    cutouts: Sequence[Cutout],
    settings: CompositeSettings,
) -> Float[np.ndarray, "s s 4"]:
    """Return a composite with the alpha of its objects.

    Args:
        rng: The source of randomness.
        image: The background.
        centre: The position (y, x) in 0..1 near which the first object is pasted, or None.
        cutouts: The first object, and a second that is sometimes added.
        settings: The ranges of the random choices.
    """
    (first, second), size = cutouts, len(image)
    smallest, largest, overhang = settings.placement
    centre = None if centre is None else rng.normal(centre, _CENTRE_SIGMA)
    objects = [position_cutout(rng, first, size, settings, centre)]
    if rng.random() < _SECOND_OBJECT_PROBABILITY:
        placement = ObjectPlacement(smallest / 2, 2 * largest / 3, overhang)
        objects.append(position_cutout(rng, second, size, settings._replace(placement=placement)))
    alpha = np.zeros((size, size, 1), np.float32)
    for placed in objects:
        image = paste_object(rng, image, placed)
        alpha += (1 - alpha) * placed[..., 3:]
    return np.dstack([image.clip(0, 1), alpha])


def select_view(rng: np.random.Generator, pixels: Image, limits: Augmentation) -> Image:
    """Return a random crop of the square RGBA `pixels` at the same size, flipped and tinted."""
    size = len(pixels)
    height, width = np.rint(size * rng.uniform(0.7, 1, 2)).astype(int)
    top, left = rng.integers([size - height + 1, size - width + 1])
    crop = pixels[top : top + height, left : left + width]
    view = cv2.resize(crop[:, ::-1] if limits.flip and rng.random() < 0.5 else crop, (size, size))
    colours, alpha = split_alpha(view)
    return np.dstack([_tint_colours(rng, colours, limits.tint).clip(0, 1), alpha])


def _sample_offset(rng: np.random.Generator, limit: float) -> float:
    return rng.uniform(-limit, limit)


def _tint_colours(rng: np.random.Generator, colours: Image, limit: float) -> Image:
    """Scale the brightness of `colours`, and less so each channel, by a log gain within `limit`."""
    log_gains = limit * (0.6 * _sample_offset(rng, 1) + 0.2 * rng.uniform(-1, 1, 3))
    return colours * np.exp(log_gains, dtype=np.float32)
