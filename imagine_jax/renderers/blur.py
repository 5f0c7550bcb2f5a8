"""Convolution with a given kernel, and random kernels of camera shake."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

_PATH_POINT_COUNT = 64


def convolve(image: Float[Array, "h w c"], kernel: Float[Array, "kh kw"]) -> Float[Array, "h w c"]:
    """Convolve each channel of `image` with `kernel`, as `scipy.ndimage.convolve` does with "wrap".

    The centre of the kernel is at index `(kh // 2, kw // 2)`. The cost is independent of its size.
    """
    height, width, _ = image.shape
    rows, columns = (
        (np.arange(k) - k // 2) % n for k, n in zip(kernel.shape, (height, width), strict=True)
    )
    wrapped = jnp.zeros((height, width)).at[rows[:, None], columns].add(kernel)
    spectrum = jnp.fft.rfft2(image, axes=(0, 1)) * jnp.fft.rfft2(wrapped)[..., None]
    return jnp.fft.irfft2(spectrum, (height, width), axes=(0, 1))


def sample_motion_kernel(key: PRNGKeyArray, size: int = 15) -> Float[Array, "size size"]:
    """Return a kernel of camera shake from `key`: a smooth random path, with a sum of 1.

    Its centre of mass is the centre of the kernel. It reaches 30% to 100% of the way to the edge.
    """
    velocity_key, acceleration_key, extent_key = jax.random.split(key, 3)
    acceleration = 0.3 * jax.random.normal(acceleration_key, (_PATH_POINT_COUNT, 2))
    velocity = jax.random.normal(velocity_key, (2,)) + acceleration.cumsum(axis=0)
    path = velocity.cumsum(axis=0)
    path -= path.mean(axis=0)
    extent = (size - 1) // 2 * jax.random.uniform(extent_key, minval=0.3)
    path = size // 2 + extent * path / jnp.abs(path).max()
    # Each point is spread bilinearly.
    rows, columns = jnp.maximum(1 - jnp.abs(path.T[..., None] - jnp.arange(size)), 0)
    return (rows[:, :, None] * columns[:, None]).mean(axis=0)
