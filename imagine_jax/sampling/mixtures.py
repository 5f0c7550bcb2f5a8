"""Proposal densities: Gaussian mixtures on positions whose coordinates may be periodic.

Each Gaussian is truncated at half a period from its mean. A sample beyond that is NaN, which every
kernel rejects. The density is then exactly that of the wrapped offset, with no sum over periods.
Each density covers only the coordinates in its `block` mask, and samples 0 for the others.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from imagine_jax.runtime.xla import prevent_fusion, sum_unrolled
from imagine_jax.sampling.priors import Position, wrap_offset

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Density(Protocol):
    """The distribution of an independence proposal. `Prior` implements it."""

    def sample(self, key: PRNGKeyArray) -> Position:
        """Sample one position with `key`."""

    def logdensity(self, position: Position) -> Float[Array, ""]:
        """Return the exact log density with which `sample` produces `position`."""


def stack_pytrees(pytrees: Iterable[PyTree]) -> PyTree:
    """Stack the corresponding leaves of `pytrees` along a new first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *pytrees)


def _truncate_offset(offset: Position, period: Position) -> Position:
    """Return `offset`, or NaN if any coordinate exceeds half of its `period`."""
    return jnp.where(jnp.any((period > 0) & (2 * jnp.abs(offset) > period)), jnp.nan, offset)


def _sample_component(key: PRNGKeyArray, weights: Float[Array, " k"]) -> Array:
    return jax.random.choice(key, len(weights), p=weights)


class Kde(NamedTuple):
    """A kernel density estimate with axis-aligned Gaussian kernels.

    Attributes:
        centres: The mean of each kernel.
        weights: The kernels' weights, which sum to 1.
        bandwidth: The standard deviation of every kernel in each coordinate.
        period: The period of each coordinate, or 0.
        block: The mask of the coordinates that the density covers.
    """

    centres: Float[Array, "k d"]
    weights: Float[Array, " k"]
    bandwidth: Float[Array, " d"]
    period: Float[Array, " d"]
    block: Bool[Array, " d"]

    def sample(self, key: PRNGKeyArray) -> Position:
        """Sample one position with `key`."""
        component_key, noise_key = jax.random.split(key)
        offset = self.block * self.bandwidth * jax.random.normal(noise_key, self.block.shape)
        centre = jnp.asarray(self.centres)[_sample_component(component_key, self.weights)]
        return self.block * centre + _truncate_offset(offset, self.period)

    def logdensity(self, position: Position) -> Float[Array, ""]:
        """Return the log density of the block's coordinates of `position`."""
        offsets = wrap_offset(
            prevent_fusion(position)[:, None] - self.centres.T, self.period[:, None]
        )
        squares = prevent_fusion(
            sum_unrolled((offsets * (self.block / self.bandwidth)[:, None]) ** 2)
        )
        log_normaliser = jnp.sum(self.block * (jnp.log(self.bandwidth) + _LOG_SQRT_2PI))
        return logsumexp(jnp.log(self.weights) - 0.5 * squares) - log_normaliser


class GaussianMixture(NamedTuple):
    """A mixture with full covariances. The component axis is last, so that a CPU vectorises it.

    Attributes:
        means: The mean of each component.
        weights: The components' weights, which sum to 1.
        cholesky_factors: The Cholesky factor of each covariance, within the block.
        whitening_matrices: The inverse of each factor, within the block.
        log_determinants: The log determinant of each factor, within the block.
        period: The period of each coordinate, or 0.
        block: The mask of the coordinates that the density covers.
    """

    means: Float[Array, "d k"]
    weights: Float[Array, " k"]
    cholesky_factors: Float[Array, "d d k"]
    whitening_matrices: Float[Array, "d d k"]
    log_determinants: Float[Array, " k"]
    period: Float[Array, " d"]
    block: Bool[Array, " d"]

    def sample(self, key: PRNGKeyArray) -> Position:
        """Sample one position with `key`."""
        component_key, noise_key = jax.random.split(key)
        component = _sample_component(component_key, self.weights)
        mean = self.block * jnp.asarray(self.means)[:, component]
        return mean + self.sample_offset(noise_key, component)

    def logdensity(self, position: Position) -> Float[Array, ""]:
        """Return the log density of the block's coordinates of `position`."""
        return logsumexp(self.compute_component_logdensities(position))

    def compute_component_logdensities(self, position: Position) -> Float[Array, " k"]:
        """Compute the log of each component's weight times its density at `position`."""
        offsets = wrap_offset(position[:, None] - self.means, self.period[:, None])
        return jnp.log(self.weights) + self._compute_normal_logdensity(
            offsets, self.whitening_matrices, self.log_determinants
        )

    def sample_offset(
        self, key: PRNGKeyArray, component: Array, scale: Array | float = 1.0
    ) -> Position:
        """Sample an offset from the mean of `component`, multiplied by `scale`."""
        noise = scale * jax.random.normal(key, self.block.shape)
        factor = jnp.asarray(self.cholesky_factors)[..., component]
        return _truncate_offset(jnp.sum(factor * noise, axis=1), self.period)

    def compute_offset_logdensity(self, offset: Position, component: Array) -> Float[Array, ""]:
        """Compute the log density of `offset` from the mean of `component`, at a scale of 1."""
        whitening_matrix = jnp.asarray(self.whitening_matrices)[..., component]
        log_determinant = jnp.asarray(self.log_determinants)[component]
        return self._compute_normal_logdensity(offset, whitening_matrix, log_determinant)

    def _compute_normal_logdensity(
        self, offsets: Array, whitening: Array, log_determinants: Array
    ) -> Array:
        # An accelerator would compute a matrix product at reduced precision.
        whitened = sum_unrolled(
            whitening[:, column] * offset for column, offset in enumerate(offsets)
        )
        return (
            -0.5 * sum_unrolled(whitened**2) - log_determinants - self.block.sum() * _LOG_SQRT_2PI
        )


class DefensiveMixture(NamedTuple):
    """A mixture that samples `defensive` with probability `defensive_weight`, else `primary`."""

    primary: Density
    defensive: Density
    defensive_weight: Float[Array, ""] | float

    def sample(self, key: PRNGKeyArray) -> Position:
        """Sample one position with `key`."""
        component_key, sample_key = jax.random.split(key)
        is_defensive = jax.random.bernoulli(component_key, self.defensive_weight)
        return jnp.where(
            is_defensive, self.defensive.sample(sample_key), self.primary.sample(sample_key)
        )

    def logdensity(self, position: Position) -> Float[Array, ""]:
        """Return the mixture's log density at `position`."""
        return jnp.logaddexp(
            jnp.log1p(-self.defensive_weight) + self.primary.logdensity(position),
            jnp.log(self.defensive_weight) + self.defensive.logdensity(position),
        )


class Product(NamedTuple):
    """The product of `block_densities`: KDEs of disjoint blocks, stacked along the first axis."""

    block_densities: Kde

    def sample(self, key: PRNGKeyArray) -> Position:
        """Sample one position with `key`."""
        keys = jax.random.split(key, len(self.block_densities.block))
        return jax.vmap(Kde.sample)(self.block_densities, keys).sum(axis=0)

    def logdensity(self, position: Position) -> Float[Array, ""]:
        """Return the joint log density of all blocks at `position`."""
        return jax.vmap(Kde.logdensity, (0, None))(self.block_densities, position).sum()
