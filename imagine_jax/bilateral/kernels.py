"""The pairwise terms of a dense CRF."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from imagine_jax.bilateral import separable
from imagine_jax.bilateral.grid import BLOCK_SIZE, GridLayout
from imagine_jax.bilateral.normalisation import Normalisation, validate_normalisation
from imagine_jax.bilateral.validation import contains_tracer
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kernel:
    """A pairwise term, as a pytree whose leaves are its differentiable parameters.

    Create one with `spatial_kernel`, `bilateral_kernel` or `feature_kernel`.

    Attributes:
        compatibility: The label compatibility, as in `spatial_kernel`.
        sigma_px: The spatial standard deviation, or None if the kernel ignores position.
        sigma_colour: The colour standard deviation, or None if the kernel ignores the image.
        features: The features of a `feature_kernel`, or None.
        normalise: The normalisation, as in `gaussian_filter`.
        support: The static support of a separable blur, or None if the kernel uses a lattice.
    """

    compatibility: ArrayLike
    sigma_px: ArrayLike | None
    sigma_colour: ArrayLike | None
    features: ArrayLike | None
    normalise: Normalisation = field(metadata={"static": True})
    support: separable.Support | None = field(default=None, metadata={"static": True})


def _validate_parameter(name: str, value: ArrayLike, positive: bool = False) -> ArrayLike:
    if contains_tracer(value):
        return jnp.asarray(value, jnp.float32)
    value = np.asarray(value, np.float32)
    if not np.isfinite(value).all() or (positive and value.min(initial=1) <= 0):
        requirement = "finite and positive" if positive else "finite"
        raise InputError(f"`{name}` is {value}; it must be {requirement}")
    return value


def _build_kernel(
    compatibility: ArrayLike,
    normalise: Normalisation,
    features: ArrayLike | None = None,
    **sigmas: ArrayLike,
) -> Kernel:
    validate_normalisation(normalise)
    sigmas = {name: _validate_parameter(name, x, positive=True) for name, x in sigmas.items()}
    compatibility = _validate_parameter("compatibility", compatibility)
    return Kernel(
        compatibility, sigmas.get("sigma_px"), sigmas.get("sigma_colour"), features, normalise
    )


def spatial_kernel(
    sigma_px: ArrayLike = 3.0,
    compatibility: ArrayLike = 3.0,
    normalise: Normalisation = "symmetric",
    radius_px: int | None = None,
) -> Kernel:
    """Return a pairwise term that encourages nearby pixels to have the same label.

    A narrow kernel is a separable Gaussian whose radius follows from the initial `sigma_px`; to
    learn `sigma_px`, pass `radius_px`. Without `radius_px`, the kernel uses a lattice instead if
    `sigma_px` exceeds 16/3 pixels or is traced by `jit`, or if `normalise` is "none".

    Args:
        sigma_px: One standard deviation, or one for each axis in the array's order.
        compatibility: A scalar is the reward for equal labels (the Potts model). A vector is each
            label's cost for equal labels. A matrix is the cost of each pair of labels, and only its
            symmetric part is used.
        normalise: The normalisation, as in `gaussian_filter`.
        radius_px: A radius from 1 to 16 at which to truncate the Gaussian, for any `sigma_px`.
    """
    kernel = _build_kernel(compatibility, normalise, sigma_px=sigma_px)
    if radius_px is not None:
        if radius_px not in range(1, BLOCK_SIZE + 1) or normalise == "none":
            raise InputError(
                f"`radius_px` is {radius_px} and `normalise` is {normalise!r}; pass a radius from 1"
                f" to {BLOCK_SIZE}, with a normalisation other than 'none'"
            )
        return replace(kernel, support=int(radius_px))
    # Under `grad` alone, `stop_gradient` recovers the concrete value.
    sigma = lax.stop_gradient(kernel.sigma_px) if is_traced(kernel.sigma_px) else kernel.sigma_px
    if is_traced(sigma) or normalise == "none":
        return kernel
    sigmas = tuple(np.ravel(np.asarray(sigma)).tolist())
    is_narrow = max(sigmas, default=0) <= separable.MAX_SIGMA_PX
    return replace(kernel, support=sigmas) if is_narrow else kernel


def bilateral_kernel(
    sigma_px: ArrayLike = 80.0,
    sigma_colour: ArrayLike = 13 / 255,
    compatibility: ArrayLike = 10.0,
    normalise: Normalisation = "symmetric",
) -> Kernel:
    """Return a pairwise term that encourages nearby pixels of similar colour to share a label.

    `sigma_colour` is in the image's units: one standard deviation, or one for each channel.
    `sigma_px`, `compatibility` and `normalise` are as in `spatial_kernel`.
    """
    return _build_kernel(compatibility, normalise, sigma_px=sigma_px, sigma_colour=sigma_colour)


def feature_kernel(
    features: Float[ArrayLike, "*points d"],
    compatibility: ArrayLike,
    normalise: Normalisation = "symmetric",
) -> Kernel:
    """Return a pairwise term that encourages points with similar `features` to share a label.

    `features` are in standard deviations, with 1 to 8 dimensions. `compatibility` and `normalise`
    are as in `spatial_kernel`.
    """
    features = features if isinstance(features, jax.Array) else np.asarray(features)
    return _build_kernel(compatibility, normalise, features)


def validate_kernel_shapes(
    kernel: Kernel, point_shape: tuple[int, ...], label_count: int, channels: int | None
) -> None:
    """Raise `InputError` unless `kernel` fits `point_shape`, `label_count` and the image.

    `channels` is the image's channel count, or None if there is no image.
    """
    allowed_shapes: dict[str, list[tuple[int | None, ...]]] = {
        "compatibility": [(), (label_count,), (label_count, label_count)],
        "sigma_px": [(), (len(point_shape),)],
        "sigma_colour": [(), (channels,)],
    }
    if kernel.sigma_colour is not None and channels is None:
        raise InputError("`image` is None, but a bilateral kernel needs an image; pass one")
    for name, shapes in allowed_shapes.items():
        if (value := getattr(kernel, name)) is not None and np.shape(value) not in shapes:
            raise InputError(
                f"a kernel's `{name}` has shape {np.shape(value)}; pass"
                f" {' or '.join(map(str, shapes))}"
            )
    if kernel.features is not None and np.shape(kernel.features)[:-1] != point_shape:
        raise InputError(
            f"a kernel's `features` has shape {np.shape(kernel.features)}; pass {point_shape}"
            " followed by a feature axis"
        )


@jax.jit
def compute_kernel_features(
    kernel: Kernel, layout: GridLayout, image: Float[Array, "n c"] | None
) -> Float[Array, "d n"]:
    """Return the features of `kernel` for the points of `layout`, whose colours are `image`.

    The lattice's approximation error depends on their order, which is pydensecrf's: x, y, colour.
    """
    features = []
    if kernel.sigma_px is not None:
        positions = layout.compute_coordinates() / jnp.reshape(kernel.sigma_px, (-1, 1))
        features.append(positions[::-1])
    if kernel.sigma_colour is not None and image is not None:
        colours = jnp.where(layout.valid, image.T, 0)
        features.append(colours / jnp.reshape(kernel.sigma_colour, (-1, 1)))
    if kernel.features is not None:
        features.append(jnp.transpose(kernel.features))
    return jnp.vstack(features)


def apply_compatibility(
    compatibility: Array, beliefs: Float[Array, "n labels"]
) -> Float[Array, "n labels"]:
    """Return the increase in each label's logit that `beliefs` cause under `compatibility`."""
    if compatibility.ndim == 2:
        return -jnp.matmul(beliefs, (compatibility + compatibility.T) / 2, precision="highest")
    return beliefs * (-compatibility if compatibility.ndim else compatibility)
