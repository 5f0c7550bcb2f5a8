"""The measurements of parallel-beam CT and of single-coil MRI."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, Int, PRNGKeyArray, Shaped

# The most pairs of a pixel and a view that are in memory at once.
_MAX_FOOTPRINT_COUNT = 2**21


def radon(
    image: Float[Array, "n n"], angles: Float[Array, " views"], circle: bool = False
) -> Float[Array, "detectors views"]:
    """Return the sinogram of a square `image`, as `skimage.transform.radon` does.

    Args:
        image: The attenuation of each pixel.
        angles: The direction of each view, in degrees.
        circle: If true, there are `n` detectors, and `image` must be 0 outside its inscribed
            circle. Otherwise there are `ceil(sqrt(2) * n)`, which cover all of it.
    """
    size, width = image.shape
    if size != width:
        raise ValueError(f"radon needs a square image, but its shape is {image.shape}")
    detector_count = size if circle else math.ceil(math.sqrt(2) * size)
    chunk_size = max(_MAX_FOOTPRINT_COUNT // size**2, 1)
    if len(angles) <= chunk_size:
        return _project_views(image, angles, detector_count).T

    @jax.checkpoint  # A derivative would otherwise keep the footprints of all views.
    def project_view(angle: Array) -> Array:
        return _project_views(image, angle[None], detector_count)[0]

    sinogram: Array = jax.lax.map(project_view, jnp.asarray(angles), batch_size=chunk_size)
    return sinogram.T


def _project_views(
    image: Float[Array, "n n"], angles: Float[Array, " views"], detector_count: int
) -> Float[Array, "views detectors"]:
    size = len(image)
    detectors, weights = _compute_footprints(size, angles, detector_count)
    # Each view has `size` further detectors on each side, for the pixels that miss the real ones.
    row_length = detector_count + 2 * size
    indices = detectors + size + row_length * jnp.arange(len(angles))[:, None, None]
    # Without the barrier, XLA recomputes the weights for each use.
    indices, weights = jax.lax.optimization_barrier((indices, weights))
    contributions = jnp.stack([weight * image for weight in weights], axis=-1)
    sums = (
        jnp.zeros((len(angles) * row_length, 3))
        .at[indices]
        .add(contributions, mode="promise_in_bounds")
    )
    sums = sums.reshape(-1, row_length, 3)[:, size - 1 : size + detector_count + 1]
    return sums[:, 2:, 0] + sums[:, 1:-1, 1] + sums[:, :-2, 2]


def _compute_footprints(
    size: int, angles: Float[Array, " views"], detector_count: int
) -> tuple[Int[Array, "views size size"], list[Float[Array, "views size size"]]]:
    """Return each pixel's nearest detector, and its weights in the previous, that and the next one.

    A ray sums `detector_count` bilinear samples of the image, of which three can touch a pixel.
    """
    radians = jnp.radians(angles)[:, None, None]
    sine, cosine = jax.lax.optimization_barrier((jnp.sin(radians), jnp.cos(radians)))
    columns = jnp.arange(size, dtype=jnp.float32) - size // 2
    across = cosine * columns - sine * columns[:, None] + detector_count // 2
    along = sine * columns + cosine * columns[:, None] + detector_count // 2

    def compute_weight(detector: Array, sample: Array) -> Array:
        u, v = detector - across, sample - along
        x, y = cosine * u + sine * v, cosine * v - sine * u
        weight = jnp.maximum(1 - jnp.abs(x), 0) * jnp.maximum(1 - jnp.abs(y), 0)
        return jnp.where((sample >= 0) & (sample < detector_count), weight, 0)

    detector, sample = jnp.round(across), jnp.round(along)
    weights = [
        functools.reduce(jnp.add, (compute_weight(detector + i, sample + j) for j in (-1, 0, 1)))
        for i in (-1, 0, 1)
    ]
    return detector.astype(jnp.int32), weights


def sample_kspace(image: Shaped[Array, "h w"], mask: Shaped[Array, "..."]) -> Complex[Array, "h w"]:
    """Return the orthonormal Fourier transform of `image`, times a `mask` that broadcasts to it.

    The origin of both domains is at index `(h // 2, w // 2)`, as in fastMRI.
    """
    return mask * jnp.fft.fftshift(jnp.fft.fft2(jnp.fft.ifftshift(image), norm="ortho"))


def sample_cartesian_mask(
    key: PRNGKeyArray, width: int, acceleration: float = 4, centre_fraction: float = 0.08
) -> Float[Array, " width"]:
    """Return 1 for each acquired column of a k-space of `width`, and otherwise 0.

    One column in `acceleration` is acquired: the central `centre_fraction` of all columns, and
    others drawn uniformly from `key`.
    """
    centre_count = max(round(width * centre_fraction), 1)
    start = width // 2 - centre_count // 2
    priority = jax.random.uniform(key, (width,)).at[start : start + centre_count].set(-1)
    return (
        priority.argsort().argsort() < jnp.maximum(jnp.round(width / acceleration), centre_count)
    ).astype(jnp.float32)
