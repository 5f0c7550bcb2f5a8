"""Procedural albedo patterns and shadings, which supplement a small memory."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

# The grid size of each octave of the noise, independent of the image size.
_OCTAVE_SIZES = (3, 6, 12, 24)


def _sample_noise(key: PRNGKeyArray, size: int, count: int) -> Float[Array, "count size size"]:
    """Sample `count` smooth fields of unit variance, each with a random dominant octave."""
    noise_key, peak_key = jax.random.split(key)
    total_size, octave_count = sum(_OCTAVE_SIZES), len(_OCTAVE_SIZES)
    # The octaves are the diagonal blocks of one noise matrix, so one basis upsamples them all.
    basis = jnp.vstack([jax.image.resize(jnp.eye(n), (n, size), "cubic") for n in _OCTAVE_SIZES])
    octave = jnp.repeat(
        jnp.arange(octave_count), jnp.array(_OCTAVE_SIZES), total_repeat_length=total_size
    )
    peak = jax.random.uniform(peak_key, (count, 1), minval=-0.5, maxval=octave_count - 1.5)
    gains = jnp.exp(-1.6 * jnp.abs(octave - peak))[:, :, None] * (octave[:, None] == octave)
    noise = jax.random.uniform(noise_key, (count, total_size, total_size), minval=-1)
    fields = basis.T @ (noise * gains) @ basis
    return fields / jnp.sqrt(jnp.mean(fields**2, axis=(1, 2), keepdims=True))


def sample_patterns(key: PRNGKeyArray, size: int, count: int) -> Float[Array, "count size size 1"]:
    """Sample `count` alpha masks of `size`, each made of either blobs or thin lines."""
    field_key, key = jax.random.split(key)
    fields = _sample_noise(field_key, size, count)
    threshold, line_selector, width, softness = jax.random.uniform(key, (4, count, 1, 1))
    # The signed distance to a level set, which is positive inside the mask.
    distance_px = (fields - 1.8 * threshold) / (
        jnp.hypot(*jnp.gradient(fields, axis=(1, 2))) + 1e-3
    )
    line_distance_px = 0.15 + 2 * width**2 - jnp.abs(distance_px)
    distance_px = jnp.where(line_selector < 0.35, line_distance_px, distance_px)
    return jnp.clip(0.5 + distance_px / (1 + 3 * softness**6), 0, 1)[..., None]


def sample_shading(key: PRNGKeyArray, size: int) -> Float[Array, "size size 1"]:
    """Sample the linear shading of a creased surface under directional and ambient light."""
    field_key, light_key, key = jax.random.split(key, 3)
    fields = _sample_noise(field_key, size, 3)
    amplitude, ambient = jax.random.uniform(key, (2,))
    dy, dx = jnp.gradient(fields[0] + jnp.abs(fields[1]) - jnp.abs(fields[2]))
    slope_scale = (0.1 + amplitude) / jnp.sqrt(jnp.mean(dy**2 + dx**2))
    light = jax.random.normal(light_key, (2,))
    cosine = (1 - slope_scale * (light[0] * dy + light[1] * dx)) / jnp.sqrt(
        (1 + slope_scale**2 * (dy**2 + dx**2)) * (1 + light @ light)
    )
    return (jax.nn.softplus(12 * cosine) / 12 + 0.03 + 0.3 * ambient**2)[..., None]
