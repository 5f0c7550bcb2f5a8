"""Messages and beliefs in natural parameters, so that a product of densities is a sum of arrays."""

import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import i0e, i1e, logit
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled

# Bernoulli probabilities are clipped to this distance from 0 and 1, so the log odds stay finite.
_MIN_PROBABILITY = 1e-4
_MAX_UNROLLED_LENGTH = 32


class Moments(NamedTuple):
    """The mean and variance of a belief. For a `VectorGaussian`, `variance` is the covariance."""

    mean: Array
    variance: Array


class Message(ABC):
    """A pytree that represents an array of independent, possibly improper distributions.

    The operators `*`, `/` and `**` act on the densities.
    """

    def __mul__(self, other: Self) -> Self:
        return jax.tree.map(operator.add, self, other)

    def __truediv__(self, other: Self) -> Self:
        return jax.tree.map(operator.sub, self, other)

    def __pow__(self, power: ArrayLike) -> Self:
        return jax.tree.map(lambda x: x * power, self)

    @property
    @abstractmethod
    def moments(self) -> Moments:
        """The mean and the variance."""

    @property
    def marginals(self) -> Moments:
        """The mean and the variance of each scalar element, without covariances."""
        return self.moments

    @classmethod
    def from_marginals(cls, marginals: Moments) -> Self:
        """Return the fully factorised belief with `marginals`, such as a predictor's output."""
        raise TypeError(f"a {cls.__name__} cannot be the target of a consensus message")

    @classmethod
    @abstractmethod
    def from_gradients(cls, moments: Moments, gradients: Moments) -> Self:
        """Return the VMP message, from the `gradients` of an expected log density at `moments`."""

    @abstractmethod
    def compute_kl_divergence(self, other: Self) -> Float[Array, ""]:
        """Compute KL(self || `other`), summed over the array."""

    @abstractmethod
    def sample(self, key: PRNGKeyArray) -> Array:
        """Sample the whole array once with `key`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gaussian(Message):
    """Scalars x with a density proportional to exp(shift x - precision x² / 2)."""

    precision: Array
    shift: Array

    @classmethod
    def of(cls, mean: ArrayLike, variance: ArrayLike) -> Self:
        """Return the Gaussian with `mean` and `variance`, which are broadcast together."""
        mean, variance = jnp.broadcast_arrays(jnp.asarray(mean), jnp.asarray(variance))
        return cls(1 / variance, mean / variance)

    @classmethod
    def from_marginals(cls, marginals: Moments) -> Self:
        return cls.of(*marginals)

    @property
    def moments(self) -> Moments:
        return Moments(self.shift / self.precision, 1 / self.precision)

    @classmethod
    def from_gradients(cls, moments: Moments, gradients: Moments) -> Self:
        precision = -2 * gradients.variance
        return cls(precision, gradients.mean + precision * moments.mean)

    def match_tilted_moments(self, gradients: Moments) -> Self:
        """Return EP's updated belief, from the `gradients` of a log evidence at this cavity.

        The variance never exceeds the cavity's, so the resulting message is never improper.
        """
        mean, variance = self.moments
        curvature = jnp.maximum(gradients.mean**2 - 2 * gradients.variance, 0)
        variance_ratio = 1 - variance * curvature
        return self.of(
            mean + variance * gradients.mean,
            jnp.where(variance_ratio > 0, variance * variance_ratio, jnp.nan),
        )

    def compute_kl_divergence(self, other: Self) -> Float[Array, ""]:
        ratio = other.precision / self.precision
        squared_distance = other.precision * (self.moments.mean - other.moments.mean) ** 2
        return jnp.sum(ratio - 1 - jnp.log(ratio) + squared_distance) / 2

    def sample(self, key: PRNGKeyArray) -> Array:
        mean, variance = self.moments
        return mean + jnp.sqrt(variance) * jax.random.normal(key, mean.shape)


@jax.custom_jvp
@jax.jit
def dot_product(x: Float[Array, "*n d"], y: Float[Array, "*n d"]) -> Float[Array, "*n"]:
    """Contract the last axes of `x` and `y` at full precision. Short sums are unrolled."""
    if x.shape[-1] > _MAX_UNROLLED_LENGTH:
        return jnp.vecdot(x, y, precision="highest")
    return sum_unrolled(x[..., index] * y[..., index] for index in range(x.shape[-1]))


# Automatic differentiation of the slices gives a sum of padded arrays, which is many times slower.
dot_product.defjvps(
    lambda x_tangent, _, __, y: jnp.vecdot(x_tangent, y, precision="highest"),
    lambda y_tangent, _, x, __: jnp.vecdot(x, y_tangent, precision="highest"),
)


def _apply_matrix(
    matrix: Float[Array, "*n d d"], vector: Float[Array, "*n d"]
) -> Float[Array, "*n d"]:
    return dot_product(matrix, vector[..., None, :])


@jax.jit
def _invert_matrix(
    matrix: Float[Array, "*n d d"],
) -> tuple[Float[Array, "*n d d"], Float[Array, "*n"]]:
    """Return the inverse and the log determinant of each positive definite `matrix`.

    This unrolled sweep operator vectorises over the batch, where LAPACK would loop over it.
    """
    size = matrix.shape[-1]
    entries = {(i, j): matrix[..., i, j] for i in range(size) for j in range(i, size)}
    pivots = []
    for k in range(size):
        pivots.append(entries[k, k])
        pivot_row = [-1 if i == k else entries[min(i, k), max(i, k)] for i in range(size)]
        scale = 1 / pivots[-1]
        entries = {
            (i, j): (0 if k in (i, j) else entry) - pivot_row[i] * pivot_row[j] * scale
            for (i, j), entry in entries.items()
        }
    flat = jnp.stack([-entries[min(i, j), max(i, j)] for i, j in np.ndindex(size, size)], axis=-1)
    return prevent_fusion(flat.reshape(matrix.shape)), sum_unrolled(map(jnp.log, pivots))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VectorGaussian(Message):
    """Short Gaussian vectors along the last axis, each with a full precision matrix."""

    precision: Float[Array, "*n d d"]
    shift: Float[Array, "*n d"]

    @classmethod
    def of(cls, mean: ArrayLike, covariance: ArrayLike) -> Self:
        """Return the Gaussian with `mean` and `covariance`, whose leading axes are broadcast."""
        precision, _ = _invert_matrix(jnp.asarray(covariance, float))
        shift = _apply_matrix(precision, jnp.asarray(mean))
        return cls(jnp.broadcast_to(precision, shift.shape + shift.shape[-1:]), shift)

    @classmethod
    def from_marginals(cls, marginals: Moments) -> Self:
        mean, variance = marginals
        return cls(jnp.eye(mean.shape[-1]) / variance[..., None], mean / variance)

    @property
    def moments(self) -> Moments:
        covariance, _ = _invert_matrix(self.precision)
        return Moments(prevent_fusion(_apply_matrix(covariance, self.shift)), covariance)

    @property
    def marginals(self) -> Moments:
        mean, covariance = self.moments
        return Moments(mean, jnp.diagonal(covariance, axis1=-2, axis2=-1))

    @classmethod
    def from_gradients(cls, moments: Moments, gradients: Moments) -> Self:
        precision = -gradients.variance - gradients.variance.mT
        return cls(precision, gradients.mean + _apply_matrix(precision, moments.mean))

    def compute_kl_divergence(self, other: Self) -> Float[Array, ""]:
        mean, covariance = self.moments
        offset = mean - other.moments.mean
        log_ratio = _invert_matrix(self.precision)[1] - _invert_matrix(other.precision)[1]
        trace_term = dot_product(other.precision, covariance).sum(axis=-1) - mean.shape[-1]
        squared_distance = dot_product(offset, _apply_matrix(other.precision, offset))
        return jnp.sum(trace_term + log_ratio + squared_distance) / 2

    def sample(self, key: PRNGKeyArray) -> Array:
        return jax.random.multivariate_normal(key, *self.moments)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bernoulli(Message):
    """Binary variables. The mean is the probability of 1."""

    log_odds: Array

    @classmethod
    def of(cls, probability: ArrayLike) -> Self:
        """Return the Bernoulli with `probability`, clipped to [1e-4, 1 - 1e-4]."""
        clipped = jnp.clip(jnp.asarray(probability), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return cls(logit(clipped))

    @classmethod
    def from_marginals(cls, marginals: Moments) -> Self:
        return cls.of(marginals.mean)

    @property
    def moments(self) -> Moments:
        mean = jax.nn.sigmoid(self.log_odds)
        return Moments(mean, mean * jax.nn.sigmoid(-self.log_odds))

    @classmethod
    def from_gradients(cls, moments: Moments, gradients: Moments) -> Self:
        return cls(gradients.mean + (1 - 2 * moments.mean) * gradients.variance)

    def match_tilted_moments(self, gradients: Moments) -> Self:
        """Return EP's updated belief, from the `gradients` of a log evidence at this cavity.

        The update saturates if the evidence is too strong for the gradient to resolve.
        """
        mean, slope = self.moments.mean, self.from_gradients(self.moments, gradients).log_odds
        log_one, log_zero = (jnp.log1p(jnp.maximum(x * slope, 1e-6 - 1)) for x in (1 - mean, -mean))
        return self * type(self)(log_one - log_zero)

    def compute_kl_divergence(self, other: Self) -> Float[Array, ""]:
        log_normaliser_ratio = jax.nn.softplus(other.log_odds) - jax.nn.softplus(self.log_odds)
        return jnp.sum(self.moments.mean * (self / other).log_odds + log_normaliser_ratio)

    def sample(self, key: PRNGKeyArray) -> Array:
        return jax.random.bernoulli(key, self.moments.mean).astype(self.log_odds.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VonMises(Message):
    """Unit vectors u in the plane, with a density proportional to exp(shift · u).

    The `variance` is the expected squared distance from the mean, with a last axis of size 1.
    """

    shift: Float[Array, "*n 2"]

    @property
    def _concentration(self) -> Float[Array, "*n 1"]:
        return jnp.sqrt(dot_product(self.shift, self.shift) + 1e-20)[..., None]

    @property
    def moments(self) -> Moments:
        concentration = self._concentration
        mean_length = i1e(concentration) / i0e(concentration)
        return Moments(self.shift * mean_length / concentration, jnp.maximum(1 - mean_length**2, 0))

    @classmethod
    def from_gradients(cls, moments: Moments, gradients: Moments) -> Self:
        return cls(gradients.mean - 2 * moments.mean * gradients.variance)

    def compute_kl_divergence(self, other: Self) -> Float[Array, ""]:
        other_log_normaliser, log_normaliser = (
            jnp.log(i0e(kappa)) + kappa for kappa in (other._concentration, self._concentration)
        )
        linear_term = dot_product((self / other).shift, self.moments.mean)
        return jnp.sum(linear_term + (other_log_normaliser - log_normaliser)[..., 0])

    def sample(self, key: PRNGKeyArray) -> Array:
        """Sample with `key` by Best and Fisher's rejection method.

        Each of the 16 attempts succeeds with a probability of about 2/3 or more.
        """
        kappa = self._concentration
        tau = 1 + jnp.sqrt(1 + 4 * kappa**2)
        scale = tau + jnp.sqrt(2 * tau)
        rho = 2 * kappa / scale
        quantile, threshold = jax.random.uniform(key, (2, *kappa.shape[:-1], 16))
        half_angles = jnp.arctan((1 - rho) / (1 + rho) * jnp.tan(jnp.pi * (quantile - 0.5)))
        ratio = (1 - rho) ** 2 * scale / 4 + 2 * kappa * jnp.sin(half_angles) ** 2
        first_accepted = jnp.argmax(threshold < ratio * jnp.exp(1 - ratio), axis=-1, keepdims=True)
        angle = 2 * jnp.take_along_axis(half_angles, first_accepted, axis=-1)[..., 0]
        angle += jnp.arctan2(self.shift[..., 1], self.shift[..., 0])
        return jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=-1)
