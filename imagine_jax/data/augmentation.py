"""Random geometric and colour augmentation of images."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


class Augmentation(NamedTuple):
    """The maximum magnitude of each augmentation. The field names are config keys.

    Attributes:
        flip: Flip horizontally with probability 0.5.
        shift: The translation, as a fraction of the crop size.
        zoom: The natural logarithm of the scale factor of each axis.
        turn_degrees: The rotation angle.
        shear: The horizontal shift per unit of height.
        tint: The natural logarithm of the gain of each channel.
        quarter_turns: Also rotate by a random multiple of 90 degrees, which is lossless.
    """

    flip: bool = False
    shift: float = 0.0
    zoom: float = 0.0
    turn_degrees: float = 0.0
    shear: float = 0.0
    tint: float = 0.0
    quarter_turns: bool = False


def augment_image(
    key: PRNGKeyArray,
    image: Float[Array, "h w c"],
    corner: Int[Array, " 2"],
    size: int,
    limits: Augmentation,
    interpolate: bool = False,
) -> Float[Array, "size size c"]:
    """Return a square crop, after a random affine warp about its centre and a random tint.

    Args:
        key: The random key.
        image: Values in 0..1. It is extended by reflection.
        corner: The top left corner of the crop.
        size: The height and width of the crop.
        limits: The range of each augmentation.
        interpolate: Sample bilinearly, for layers in which aliasing is worse than blur. The default
            is the nearest pixel, since blur would teach a network that memories are blurred.
    """
    height, width, channels = image.shape
    uniforms = jax.random.uniform(key, (7 + channels,), minval=-1, maxval=1)
    x_sign = jnp.where(limits.flip & (uniforms[0] < 0), -1, 1)
    angle = jnp.radians(limits.turn_degrees) * uniforms[1]
    if limits.quarter_turns:
        angle += jnp.pi / 2 * jax.random.randint(jax.random.fold_in(key, 1), (), 0, 4)
    radius = (size - 1) / 2
    offsets = jnp.arange(size) - radius
    y = offsets[:, None] * jnp.exp(limits.zoom * uniforms[2])
    x = offsets[None, :] * jnp.exp(limits.zoom * uniforms[3]) * x_sign
    x += limits.shear * uniforms[4] * y
    centre = corner + radius + limits.shift * size * uniforms[5:7]
    rows = centre[0] + jnp.cos(angle) * y - jnp.sin(angle) * x
    columns = centre[1] + jnp.sin(angle) * y + jnp.cos(angle) * x

    # `jax.scipy.ndimage.map_coordinates` would change seeded results: it rounds ties away from
    # zero, not to even, and adds the bilinear terms in another order.
    def gather_pixels(rows: Array, columns: Array) -> Array:
        return image[_reflect_index(rows, height), _reflect_index(columns, width)]

    if interpolate:
        top, left = jnp.floor(rows), jnp.floor(columns)
        y_weight, x_weight = (rows - top)[..., None], (columns - left)[..., None]
        upper, lower = (
            (1 - x_weight) * gather_pixels(row, left) + x_weight * gather_pixels(row, left + 1)
            for row in (top, top + 1)
        )
        warped = (1 - y_weight) * upper + y_weight * lower
    else:
        warped = gather_pixels(rows, columns)
    return jnp.minimum(warped * jnp.exp(limits.tint * uniforms[7:]), 1)


def tint_image(
    image: Float[Array, "h w c"], key: PRNGKeyArray, max_log_gain: float = 0.2
) -> Float[Array, "h w c"]:
    """Scale each channel of `image` by a random gain whose logarithm is within `max_log_gain`."""
    log_gains = jax.random.uniform(key, image.shape[-1:], minval=-max_log_gain, maxval=max_log_gain)
    return jnp.minimum(image * jnp.exp(log_gains), 1)


def _reflect_index(position: Float[Array, "..."], extent: int) -> Int[Array, "..."]:
    index = jnp.round(position).astype(jnp.int32) % (2 * extent)
    return jnp.minimum(index, 2 * extent - 1 - index)
