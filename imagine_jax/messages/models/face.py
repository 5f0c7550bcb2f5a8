"""A VMP model of a Lambertian face under a distant light: reflectance * (normal · light) + noise.

Directions have x to the image's right, y up and z towards the camera. NaN pixels are unobserved.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from imagine_jax.messages.families import Gaussian, Moments, VectorGaussian, dot_product
from imagine_jax.messages.layered import Context, Layer, Layered, MomentsByName, Variational
from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled

Plane = Float[Array, "h w"]

ANGLE_NAMES = "azimuth", "elevation"
# Added to the priors' variances, since a few subjects underestimate the variation of a pixel.
_MIN_VARIANCE = 1e-3
# Added to a brightness before dividing by it.
_EPSILON = 0.03


class Surface(NamedTuple):
    """The reflectance and normal maps of a face, with optional leading batch axes."""

    reflectance: Float[np.ndarray, "*n h w"]
    normals: Float[np.ndarray, "*n h w 3"]


class _LocalMeans(NamedTuple):
    """Blurred copies of the image, its log, the prior mean reflectance and the mean face."""

    image: Plane
    log_image: Plane
    prior: Plane
    rendered: Plane


def compute_light_vector(
    azimuth: Float[np.ndarray, "*n"], elevation: Float[np.ndarray, "*n"]
) -> np.ndarray:
    """Convert `azimuth` and `elevation`, in degrees, to a unit vector.

    As in Yale B, a positive azimuth lights the image's left.
    """
    phi, theta = np.radians(azimuth), np.radians(elevation)
    return np.stack([-np.sin(phi) * np.cos(theta), np.sin(theta), np.cos(phi) * np.cos(theta)], -1)


def compute_light_angles(light: Float[np.ndarray, "*n 3"]) -> Float[np.ndarray, "2 ..."]:
    """Convert `light`, a vector of any length, to its azimuth and elevation in degrees."""
    x, y, z = np.moveaxis(light, -1, 0)
    return np.degrees([np.arctan2(-x, z), np.arctan2(y, np.hypot(x, z))])


def compute_angle_moments(light: Moments) -> dict[str, Moments]:
    """Return the moments of the azimuth and elevation of `light`, a batch of NumPy marginals.

    The variance of each axis is propagated separately.
    """
    mean, variance = map(np.asarray, light)
    angles = compute_light_angles(mean)
    offsets = np.eye(3, dtype=np.float32)[:, None] * np.sqrt(variance)
    perturbed = compute_light_angles(mean + offsets)
    variances = np.sum(((perturbed - angles[:, None] + 180) % 360 - 180) ** 2, axis=1)
    return dict(zip(ANGLE_NAMES, map(Moments, angles, variances), strict=True))


def solve_photometric_stereo(
    images: Float[np.ndarray, "n h w"], lights: Float[np.ndarray, "n 3"]
) -> Surface:
    """Return the least-squares surface of one face, from its `images` under `lights`."""
    scaled_normals = np.tensordot(images, np.linalg.pinv(lights).astype(np.float32), (0, 1))
    reflectance = np.linalg.norm(scaled_normals, axis=-1)
    return Surface(reflectance, scaled_normals / np.maximum(reflectance, 1e-6)[..., None])


def fit_priors(surfaces: Surface, lights: Float[np.ndarray, "_ 3"]) -> dict[str, Moments]:
    """Fit Gaussian priors to each pixel of the aligned `surfaces`, and to `lights`.

    The priors resolve the ambiguities of scale and rotation that images alone leave.
    """

    def fit_vector_prior(vectors: np.ndarray) -> Moments:
        centred = vectors - vectors.mean(axis=0)
        covariance = np.einsum("n...i,n...j->...ij", centred, centred) / len(vectors)
        return Moments(vectors.mean(axis=0), covariance + _MIN_VARIANCE * np.eye(3))

    reflectance = surfaces.reflectance
    priors = {
        "reflectance": Moments(reflectance.mean(axis=0), reflectance.var(axis=0) + _MIN_VARIANCE),
        "normals": fit_vector_prior(surfaces.normals),
        "light": fit_vector_prior(lights),
    }
    return jax.tree.map(np.float32, priors)


@jax.jit
def _compute_shading(moments: MomentsByName) -> Moments:
    """Compute the mean and variance of normal · light at each pixel."""
    normal, normal_covariance = moments["normals"]
    light, light_covariance = moments["light"]
    light_second_moment = light_covariance + light[:, None] * light
    flat_covariance = normal_covariance.reshape(*normal.shape[:-1], 9)
    variance = dot_product(flat_covariance, light_second_moment.ravel())
    planes = jnp.unstack(prevent_fusion(jnp.moveaxis(normal, -1, 0)))
    variance += sum_unrolled(
        light_covariance[i, j] * planes[i] * planes[j] for i, j in np.ndindex(3, 3)
    )
    return Moments(dot_product(normal, light), variance)


def _build_blur_matrix(
    input_size: int, output_size: int, sigma: float
) -> Float[np.ndarray, "output_size input_size"]:
    """Return a normalised Gaussian window for each output. `sigma` is relative to the size."""
    centres = (np.arange(output_size) + 0.5) / output_size
    offsets = (np.arange(input_size) + 0.5) / input_size - centres[:, None]
    weights = np.exp(-((offsets / max(sigma, 0.5 / input_size)) ** 2) / 2)
    return np.where(weights < 1e-6, 0, weights / weights.sum(axis=1, keepdims=True)).astype("f4")


def _blur_planes(
    planes: Float[Array, "*n h w"], sigma: float, output_size: int | None = None
) -> Array:
    """Blur `planes` with a Gaussian, optionally resampling to `output_size` x `output_size`."""
    vertical, horizontal = (
        _build_blur_matrix(size, output_size or size, sigma) for size in planes.shape[-2:]
    )
    return jnp.einsum("ah,...hw,bw->...ab", vertical, planes, horizontal, precision="highest")


@jax.jit
def _fit_mean_face(
    moments: MomentsByName, image: Float[Array, "h w 1"]
) -> tuple[Plane, Float[Array, "3"], Plane]:
    """Fit a light to `image` by least squares, assuming the mean face.

    Returns:
        The image with unobserved pixels filled from the rendering, the light, and the rendering.
    """
    scaled_normals = jnp.moveaxis(moments["normals"].mean, -1, 0) * moments["reflectance"].mean
    is_valid = ~jnp.isnan(image[..., 0])
    plane = jnp.where(is_valid, jnp.maximum(image[..., 0], 0), 0)
    products = scaled_normals[:, None] * jnp.vstack([scaled_normals * is_valid, plane[None]])
    gram = prevent_fusion(products).sum(axis=(2, 3))
    light = VectorGaussian(gram[:, :3] + 1e-3 * jnp.eye(3), gram[:, 3]).moments.mean
    rendered = jnp.maximum(sum_unrolled(scaled_normals * light[:, None, None]), 0)
    return jnp.where(is_valid, plane, rendered), light, rendered


def _normalise_light(light: Float[Array, "3"]) -> Float[Array, "3"]:
    return light / (jnp.linalg.norm(light) + 1e-6)


def _add_mirror(plane: Plane) -> Plane:
    return plane + jnp.fliplr(plane)


def _compute_reflectance_context(moments: MomentsByName, image: Float[Array, "h w 1"]) -> Context:
    """Compare each pixel with local means at three scales, at its position and the mirrored one."""
    plane, light, rendered = _fit_mean_face(moments, image)
    prior, deviation = moments["reflectance"].mean, jnp.sqrt(moments["reflectance"].variance)
    direction, intensity = _normalise_light(light), jnp.linalg.norm(light)
    log_plane = jnp.log(plane + 0.02)
    fine, medium, coarse = (
        _LocalMeans(*_blur_planes(jnp.stack([plane, log_plane, prior, rendered]), sigma))
        for sigma in (0.015, 0.04, 0.12)
    )
    # Each estimates the reflectance, or its detail, by dividing out some of the shading.
    estimates = [
        *(x * medium.prior / (medium.image + _EPSILON) for x in (plane, fine.image)),
        *(x * coarse.prior / (coarse.image + _EPSILON) for x in (plane, medium.image)),
        prior * (log_plane - medium.log_image),
        prior * (fine.log_image - coarse.log_image),
        prior * plane * intensity / (rendered + 0.05),
    ]
    linear = [*estimates, *map(jnp.fliplr, estimates)]
    linear += [coarse.prior * _add_mirror(plane) / (_add_mirror(coarse.image) + _EPSILON)]
    linear += [prior * _add_mirror(medium.image) / (_add_mirror(medium.rendered) + 0.05)]
    linear += [rendered / (intensity + 0.01), prior, fine.prior, medium.prior, coarse.prior]
    linear += [deviation, intensity * prior, intensity * coarse.prior]
    linear += [plane, medium.image, coarse.image]

    rows, columns = jnp.indices(plane.shape, plane.dtype)
    x_offset = columns - (plane.shape[1] - 1) / 2
    splits = [plane, fine.image, medium.image, jnp.fliplr(medium.image), prior, deviation]
    splits += [medium.image / (_add_mirror(medium.image) + _EPSILON)]
    splits += [fine.image / (coarse.image + _EPSILON)]
    splits += [estimates[0] - prior, jnp.fliplr(estimates[0]) - prior, rows, jnp.abs(x_offset)]
    splits += [dot_product(moments["normals"].mean, direction), direction[0] * jnp.sign(x_offset)]
    splits += [direction[1], direction[2], intensity]
    return Context(
        *(prevent_fusion(jnp.stack(jnp.broadcast_arrays(*x), axis=-1)) for x in (splits, linear))
    )


def _compute_light_context(moments: MomentsByName, image: Float[Array, "h w 1"]) -> Context:
    """Compute local means of the messages to the shading, and of shadow edge orientations."""
    plane, light, _ = _fit_mean_face(moments, image)
    plane, (mean, variance) = plane / (plane.mean() + 1e-4), moments["reflectance"]
    shift, precision = _blur_planes(jnp.stack([plane * mean, mean**2 + variance]), 0.05, 8)
    shading = jnp.maximum(shift / precision, 0)
    gradients = jnp.stack(jnp.gradient(_blur_planes(jnp.log(plane + 0.1), 0.014, 42)))
    gradients = gradients / (jnp.hypot(*gradients) + 0.05)
    edges = _blur_planes(jnp.maximum(jnp.stack([gradients, -gradients]), 0), 0.08, 6)
    direction = _normalise_light(light)
    log_shading = jnp.log(shading / (shading.mean() + 1e-4) + 0.1)
    return Context(direction, jnp.concatenate([direction, log_shading.ravel(), edges.ravel()]))


def model(priors: MomentsByName, sigma: float = 0.02) -> Layered:
    """Build the model from the `priors` of `fit_priors`, with noise of deviation `sigma`.

    `shading` is a derived quantity. Shadows are not modelled.
    """

    def log_likelihood(moments: MomentsByName, image: Float[Array, "h w 1"]) -> Float[Array, ""]:
        (mean, variance), shading = moments["reflectance"], _compute_shading(moments)
        is_valid = ~jnp.isnan(image[..., 0])
        residual = jnp.where(is_valid, image[..., 0], 0) - mean * shading.mean
        squares = residual**2 + variance * shading.mean**2 + (mean**2 + variance) * shading.variance
        return -jnp.sum(squares / sigma**2 + math.log(2 * math.pi * sigma**2), where=is_valid) / 2

    def simulate(key: PRNGKeyArray, values: Mapping[str, Array]) -> Float[Array, "h w 1"]:
        clean = values["reflectance"] * dot_product(values["normals"], values["light"])
        return (clean + sigma * jax.random.normal(key, clean.shape))[..., None]

    def derive_shading(moments: MomentsByName, _: Array) -> MomentsByName:
        return {"shading": _compute_shading(moments)}

    reflectance_priors = {"reflectance": Gaussian.of(*priors["reflectance"])}
    shading_priors = {name: VectorGaussian.of(*priors[name]) for name in ("normals", "light")}
    layers = (
        Layer(reflectance_priors, {"reflectance": _compute_reflectance_context}),
        Layer(shading_priors, {"light": _compute_light_context}),
    )
    return Layered(layers, Variational(log_likelihood), simulate, derive_shading)
