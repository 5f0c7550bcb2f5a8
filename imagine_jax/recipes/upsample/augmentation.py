"""Random crops and augmentation of the records for guided upsampling."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from imagine_jax.data.augmentation import tint_image
from imagine_jax.data.crops import sample_crop
from imagine_jax.image.conversion import compute_luma

# The channels are the values, the guide, and 1 where the values are known.
Record = Float[Array, "h w 5"]
# The values, the guide, and the mask of the known values.
GuidedCrop = tuple[Array, Array, Array]

_OCCLUSION_PROBABILITY = 0.5
_MAX_DEPTH_OFFSET = 0.3
_HOLE_PROBABILITY, _UNKNOWN_CELL_FRACTION = 0.05, 0.1


def sample_colour_crop(record: Record, size: int, key: PRNGKeyArray) -> GuidedCrop:
    """Sample a tinted square of `size` from the colour `record`, with its luma as the guide."""
    crop_key, tint_key = jax.random.split(key)
    crop = sample_crop(record, size, crop_key)
    colours = tint_image(crop[..., :3], tint_key)
    return colours, compute_luma(colours), crop[..., -1:] > 0.5


def sample_depth_crop(record: Record, size: int, key: PRNGKeyArray) -> GuidedCrop:
    """Sample a square of `size` from the depth `record`, with a tinted colour guide.

    Few crops contain a depth edge, so in some a second crop occludes part of the first.
    """
    back_key, front_key, shape_key, occlusion_key, offset_key, sign_key = jax.random.split(key, 6)

    def sample_layer(layer_key: PRNGKeyArray) -> Record:
        crop_key, tint_key, permutation_key = jax.random.split(layer_key, 3)
        depth, colours, known = jnp.split(sample_crop(record, size, crop_key), [1, 4], axis=-1)
        colours = tint_image(jax.random.permutation(permutation_key, colours, axis=-1), tint_key)
        return jnp.dstack([depth, colours, known])

    level_set = _sample_smooth_noise(shape_key, size)
    slope = jnp.hypot(*jnp.gradient(level_set)) + 1e-6
    is_occluded = jax.random.bernoulli(occlusion_key, _OCCLUSION_PROBABILITY)
    alpha = is_occluded * (0.5 + level_set / slope / 1.5).clip(0, 1)[..., None]
    back, front = sample_layer(back_key), sample_layer(front_key)
    offset = jax.random.uniform(offset_key, minval=-_MAX_DEPTH_OFFSET, maxval=_MAX_DEPTH_OFFSET)
    front = front.at[..., 0].add(offset)
    # A camera blends the colours at an edge over about one pixel, but depth is never blended.
    selected, blended = jnp.where(alpha > 0.5, front, back), back + alpha * (front - back)
    # Users' values may increase or decrease with distance.
    depth = jax.random.rademacher(sign_key, ()) * (selected[..., :1] - 0.5)
    return depth, blended[..., 1:4], selected[..., -1:] > 0.5


def _sample_smooth_noise(key: PRNGKeyArray, size: int) -> Float[Array, "size size"]:
    coarse_key, fine_key, weight_key = jax.random.split(key, 3)

    def sample_octave(octave_key: PRNGKeyArray, grid_size: int) -> Array:
        grid = jax.random.normal(octave_key, (grid_size, grid_size))
        return jax.image.resize(grid, (size, size), "cubic")

    coarse = sample_octave(coarse_key, 2)
    return coarse + jax.random.uniform(weight_key) ** 2 * sample_octave(fine_key, 6)


def sample_known_mask(size: int, key: PRNGKeyArray) -> Bool[Array, "size size 1"]:
    """Sample a mask of `size` that is usually all true, and else has holes like a sensor's."""
    example_key, cell_key = jax.random.split(key)
    has_holes = jax.random.bernoulli(example_key, _HOLE_PROBABILITY)
    return ~(has_holes & jax.random.bernoulli(cell_key, _UNKNOWN_CELL_FRACTION, (size, size, 1)))
