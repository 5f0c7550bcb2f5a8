"""Cut-outs and their backgrounds. Alpha is premultiplied, so resampling leaks no hidden colour."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, UInt8

from imagine_jax.data.adversarial.readers import IntegerImage, LayerReader, create_stretching_reader
from imagine_jax.data.augmentation import Augmentation, augment_image
from imagine_jax.errors import InputError
from imagine_jax.image.conversion import convert_channels, dequantise_image
from imagine_jax.inference.tiling import compute_bounding_box
from imagine_jax.io.images import resize_image
from imagine_jax.renderers import Layers

# An object's longer extent, as a fraction of the record size. The margin allows for warping.
_OBJECT_FRACTION = 0.75
_MIN_ALPHA = 0.02
# An object touches all four edges of a file that was trimmed to it. Such an edge truncates the
# object only if the object covers more than this fraction of it.
_MIN_TRIMMED_CUT_FRACTION = 0.25


class ObjectPlacement(NamedTuple):
    """The range of an object's size and position. The field names are config keys.

    Attributes:
        smallest: The minimum of its longer extent, as a fraction of the image size.
        largest: The maximum of that fraction.
        overhang: The maximum fraction of its extent that lies outside the image.
    """

    smallest: float
    largest: float
    overhang: float


def _premultiply_alpha(pixels: IntegerImage) -> Float[np.ndarray, "h w 4"]:
    cutout = convert_channels(dequantise_image(pixels), 4)
    if cutout[..., 3].min() == 1:
        raise InputError("it has no transparency; erase all but the object, and save it as PNG")
    cutout[..., :3] *= cutout[..., 3:]
    return cutout


def _centre_object(
    record_size: int, object_fraction: float, pixels: IntegerImage
) -> Float[np.ndarray, "s s 4"]:
    cutout = _premultiply_alpha(pixels)
    object_mask = cutout[..., 3] > _MIN_ALPHA
    if not object_mask.any():
        raise InputError("it is fully transparent; remove it")
    cutout = cutout[compute_bounding_box(object_mask, margin=0)]
    if (ratio := 2 * record_size / max(cutout.shape[:2])) < 1:
        cutout = resize_image(cutout, *(max(round(n * ratio), 1) for n in cutout.shape[:2]))
    size = round(max(cutout.shape[:2]) / object_fraction)
    margins = [((size - n) // 2, (size - n + 1) // 2) for n in cutout.shape[:2]]
    return np.pad(cutout, [*margins, (0, 0)])


def create_cutout_reader(image_size: int) -> LayerReader:
    """Return a reader of one centred object per record, at about twice its size in `image_size`."""
    size = round(2.5 * image_size)
    centre_object = partial(_centre_object, size, _OBJECT_FRACTION)
    return LayerReader("cut-out", size, centre_object, np.asarray, coverage=0)


def create_tight_cutout_reader(size: int) -> LayerReader:
    """Return a reader of one centred object per 8-bit record, whose longer extent is `size`.

    The column `is_cut` holds the result of `_find_cut_edges`.
    """
    reader = create_stretching_reader("cut-out", size, partial(_centre_object, size, 1.0))
    return reader._replace(measure_pixels=lambda pixels: {"is_cut": _find_cut_edges(pixels)})


def _find_cut_edges(pixels: IntegerImage) -> Bool[np.ndarray, " 4"]:
    """Return whether the top, bottom, left and right edge of `pixels` truncates the object."""
    alpha = pixels[..., -1]
    edges = alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]
    coverage = np.array([np.mean(edge > alpha.max() // 2) for edge in edges])
    return coverage > (_MIN_TRIMMED_CUT_FRACTION if coverage.all() else 0)


def pad_tight_cutouts(records: UInt8[np.ndarray, "n s s 4"]) -> UInt8[np.ndarray, "n S S 4"]:
    """Add the margin that `paste_cutout` expects to `records` of `create_tight_cutout_reader`."""
    margin = round(records.shape[1] * (1 / _OBJECT_FRACTION - 1) / 2)
    return np.pad(records, [(0, 0), (margin, margin), (margin, margin), (0, 0)])


def create_aligned_cutout_reader(size: int) -> LayerReader:
    """Return a reader of records of `size` that keeps a cut-out at its position in the file."""
    return LayerReader("placed cut-out", size, _premultiply_alpha, np.asarray)


def paste_cutout(
    key: PRNGKeyArray, record: Float[Array, "H W 4"], image_size: int, placement: ObjectPlacement
) -> Float[Array, "size size 4"]:
    """Paste `record` into a transparent image of `image_size`, at random within `placement`."""
    size_fraction, position = jnp.split(jax.random.uniform(key, (3,)), [1])
    smallest, largest, overhang = placement
    extent = image_size * (smallest + size_fraction * (largest - smallest))
    centre = image_size / 2 + (position - 0.5) * (image_size - extent * (1 - 2 * overhang))
    scale = jnp.repeat(extent / (_OBJECT_FRACTION * len(record)), 2)
    shift = centre - scale * len(record) / 2
    pasted = jax.image.scale_and_translate(
        record, (image_size, image_size, 4), (0, 1), scale, shift, "cubic"
    )
    return _clip_overshoot(pasted)


def augment_cutout(
    key: PRNGKeyArray,
    record: Float[Array, "H W 4"],
    image_size: int,
    placement: ObjectPlacement,
    limits: Augmentation,
) -> Float[Array, "size size 4"]:
    """Apply `paste_cutout` to `record`, with a random warp and tint within `limits`."""
    warp_key, paste_key, colour_key = jax.random.split(key, 3)
    warp_limits = limits._replace(tint=0.0, shift=0.0)
    warped = augment_image(warp_key, record, jnp.zeros(2, int), len(record), warp_limits)
    colours, alpha = jnp.split(paste_cutout(paste_key, warped, image_size, placement), [3], axis=-1)
    # Half of the objects keep their colours. The offset tints black, which a gain cannot.
    uniforms = jax.random.uniform(colour_key, (9,), minval=-1)
    strength = limits.tint * (uniforms[0] > 0)
    gain = jnp.exp(strength * (uniforms[1:4] + uniforms[4]))
    offset = 0.5 * strength * (0.5 * uniforms[5:8] + uniforms[8] + 0.5)
    return _clip_overshoot(jnp.concatenate([gain * colours + offset * alpha, alpha], axis=-1))


def _clip_overshoot(cutout: Float[Array, "h w 4"]) -> Float[Array, "h w 4"]:
    """Clip the overshoot of a cubic kernel without changing the unpremultiplied colours."""
    alpha = jnp.maximum(cutout[..., 3:], 0)
    return jnp.clip(cutout, 0, alpha) / jnp.maximum(alpha, 1)


def crop_centre(images: PyTree, size: int) -> PyTree:
    """Return the central square of `size` of each of the square `images`, in NumPy or JAX."""
    start = (images.shape[-2] - size) // 2
    return images[..., start : start + size, start : start + size, :]


def sample_background(
    key: PRNGKeyArray, record: Float[Array, "H H 3"], size: int, limits: Augmentation
) -> Float[Array, "size size 3"]:
    """Return a random crop of `size` from the scene `record`, augmented within `limits`."""
    corner_key, key = jax.random.split(key)
    corner = jax.random.randint(corner_key, (2,), 0, len(record) - size + 1)
    return augment_image(key, record, corner, size, limits)


def arrange_layers(
    key: PRNGKeyArray, records: Layers, size: int, placement: ObjectPlacement
) -> Layers:
    """Return layers of `size`: the object of `records` within `placement`, and a random crop."""
    object_key, scene_key = jax.random.split(key)
    return {
        "foreground": paste_cutout(object_key, records["foreground"], size, placement),
        "background": sample_background(scene_key, records["background"], size, Augmentation()),
    }
