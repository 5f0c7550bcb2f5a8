"""A single bilateral filter that corrects an initial estimate, as in upsampling and denoising."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from imagine_jax.bilateral import filters, learned
from imagine_jax.bilateral.lattice import Lattice, build_lattice

# Added to the normaliser. A point with a lower filter response has too few inputs nearby, and keeps
# its initial estimate.
_MIN_RESPONSE = 1e-3

# Groups of features, such as position and colour. Each group has one standard deviation.
FeatureGroups = Sequence[Float[Any, "n _"]]


def scale_features(groups: FeatureGroups, sigmas: Float[Array, " groups"]) -> Float[Array, "n d"]:
    """Divide each of `groups` by its standard deviation in `sigmas`, and concatenate them."""
    return jnp.hstack([group / sigmas[index] for index, group in enumerate(groups)])


class FilterPoints(NamedTuple):
    """The input and output points of a bilateral filter, with unscaled features.

    Attributes:
        features: The features of the input points.
        out_features: The features of the output points, or None if they are the input points.
        valid: False for input points that the filter ignores.
    """

    features: FeatureGroups
    out_features: FeatureGroups | None = None
    valid: Bool[Array, " n"] | None = None

    def build_lattice(
        self, sigmas: Float[Array, " groups"], neighbourhood: int, capacity: int | None = None
    ) -> Lattice:
        """Build the lattice for a Gaussian with the standard deviations `sigmas`.

        `neighbourhood` and `capacity` are passed to `bilateral.build_lattice`.
        """
        out_features = scale_features(self.out_features, sigmas) if self.out_features else None
        features = scale_features(self.features, sigmas)
        return build_lattice(
            features, out_features, valid=self.valid, neighbourhood=neighbourhood, capacity=capacity
        )


@jax.jit
def filter_residual(
    lattice: Lattice,
    values: Float[Array, "n c"],
    references: Float[Array, "m c"],
    taps: Float[Array, " taps"],
) -> Float[Array, "m c"]:
    """Filter the differences between `values` and each output point's row of `references`.

    With Gaussian `taps`, the result is the local mean on `lattice` minus the reference. For any
    `taps`, it is invariant to adding one constant to both `values` and `references`. As in
    `learned_filter`, it is normalised by the response of the Gaussian.
    """
    sums = filters.splat(lattice, filters.append_ones(values))
    channel_taps = jnp.stack(
        [taps] * sums.shape[1] + [learned.get_matching_gaussian_taps(lattice, taps)], axis=1
    )
    sums = learned.convolve(lattice, jnp.hstack([sums, sums[:, -1:]]), channel_taps[:, None])
    return _normalise_residual(filters.slice_out(lattice, sums), references)


def splat_and_slice_residual(
    features: Float[Array, "n d"], values: Float[Array, "n c"], valid: Bool[Array, " n"] | None
) -> Float[Array, "n c"]:
    """Return the local mean of the `valid` rows of `values`, minus `values`.

    This is `filter_residual` without the blur, on a single-use lattice of the scaled `features`.
    """
    sums = filters.splat_and_slice(features.T, filters.append_ones(values), valid)
    return _normalise_residual(sums, values)


def _normalise_residual(sums: Array, references: Array) -> Array:
    """Subtract the weighted `references` from `sums`, and divide by its last column.

    The columns of `sums` are the filtered values, the filtered column of ones and, if it differs
    from that, the response of the Gaussian.
    """
    channels = references.shape[1]
    residual = sums[:, :channels] - references * sums[:, channels, None]
    return residual / (sums[:, -1:] + _MIN_RESPONSE)


class Correction(NamedTuple):
    """An initial estimate, and the arguments of the `filter_residual` that is added to it."""

    initial_estimate: Float[Array, "*points c"]
    values: Float[Array, "n c"]
    references: Float[Array, "m c"]

    def apply(self, lattice: Lattice, taps: Float[Array, " taps"]) -> Float[Array, "*points c"]:
        """Return the initial estimate plus the residual, filtered with `taps` on `lattice`."""
        residual = filter_residual(lattice, self.values, self.references, taps)
        return self.initial_estimate + residual.reshape(self.initial_estimate.shape)


class RestorationProblem(NamedTuple):
    """The two solvers of a restoration problem: a single filter and a network.

    Attributes:
        build_filter_inputs: Maps the problem's inputs to the filter's points and its correction.
        network: Constructs a Flax module that maps the problem's inputs to the estimate.
    """

    build_filter_inputs: Callable[[PyTree], tuple[FilterPoints, Correction]]
    network: Callable[..., Any]


def compute_pixel_positions(size: Sequence[int], step: float = 1.0) -> Float[np.ndarray, "n 2"]:
    """Return the (x, y) pixel centres, `step` apart, of an image whose `size` is (height, width).

    The origin is the image centre, because features near zero have less noisy gradients.
    """
    y, x = ((np.arange(n, dtype=np.float32) - (n - 1) / 2) * step for n in size)
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def flatten_pixels(image: Float[Array, "h w c"]) -> Float[Array, "n c"]:
    """Reshape `image` to one row per pixel."""
    return image.reshape(-1, image.shape[-1])
