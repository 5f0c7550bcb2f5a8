"""Priors on named parameters, and their flattening into the position vector of a sampler."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import get_array_namespace

Position = Float[Array, " d"]
Positions = Float[np.ndarray, "n d"]
Parameters = Mapping[str, Array]
# Gauss-Newton and the Laplace mixture store a d x d matrix for each candidate.
MAX_DIMENSIONS = 128
# The largest spacing of float32 values, as a fraction of a prior's width.
_MAX_RELATIVE_SPACING = 5e-5


class Uniform(NamedTuple):
    """A uniform distribution between `low` and `high`, which broadcast with `shape`."""

    low: ArrayLike
    high: ArrayLike
    shape: tuple[int, ...] = ()


class Wrapped(NamedTuple):
    """A uniform distribution on a circle: `low` and `high` coincide, as for an angle."""

    low: ArrayLike = -math.pi
    high: ArrayLike = math.pi
    shape: tuple[int, ...] = ()


class Normal(NamedTuple):
    """Independent Gaussians with `mean` and the standard deviation `deviation`."""

    mean: ArrayLike = 0.0
    deviation: ArrayLike = 1.0
    shape: tuple[int, ...] = ()


Distribution = Uniform | Wrapped | Normal


def wrap_offset(offset: Float[Any, "... d"], period: Float[Any, " d"]) -> Float[Any, "... d"]:
    """Reduce `offset` to at most half of `period`, in each coordinate whose period is not 0."""
    xp = get_array_namespace(offset, period)
    return offset - period * xp.round(offset / xp.where(period > 0, period, 1))


def _tabulate_distribution(name: str, distribution: Distribution) -> Float[np.ndarray, "5 ..."]:
    """Return each element's lower bound, upper bound, mean, standard deviation and period."""
    error_prefix = f"the prior of {name} is {distribution!r}"
    if not isinstance(distribution, Distribution):
        raise InputError(f"{error_prefix}; use Uniform, Wrapped or Normal")
    first, second, zeros = np.broadcast_arrays(*distribution[:2], np.zeros(distribution.shape))
    width = second if isinstance(distribution, Normal) else second - first
    if not (width.size and np.isfinite(first + width).all() and (width > 0).all()):
        raise InputError(f"{error_prefix}; it needs a finite width above zero")
    if (np.spacing(np.abs(first).astype(np.float32)) > _MAX_RELATIVE_SPACING * width).any():
        raise InputError(
            f"{error_prefix}, which is too narrow for float32 at that magnitude; subtract an"
            " offset, in the prior and in the renderer"
        )
    if isinstance(distribution, Normal):
        return np.stack([zeros - np.inf, zeros + np.inf, first, second, zeros])
    period = width * isinstance(distribution, Wrapped)
    return np.stack([first, second, first + width / 2, width / math.sqrt(12), period])


class Prior:
    """Independent priors on named parameters: `Prior(size=Uniform(1, 2), angle=Wrapped())`.

    A position is the concatenation of all flattened parameters, in the order of the arguments.

    Attributes:
        shapes: The shape of each parameter.
        size: The length of a position.
        low: The lower bound of each coordinate, or minus infinity.
        high: The upper bound of each coordinate, or infinity.
        mean: The mean of each coordinate.
        deviation: The standard deviation of each coordinate.
        period: The period of each `Wrapped` coordinate, and 0 for the others.
        is_normal: True for the `Normal` coordinates.
        is_bounded: True for the `Uniform` coordinates.
    """

    def __init__(self, **distributions: Distribution) -> None:
        tables = {name: _tabulate_distribution(name, x) for name, x in distributions.items()}
        self.shapes = {name: table.shape[1:] for name, table in tables.items()}
        self.size = sum(map(math.prod, self.shapes.values()))
        if not 0 < self.size <= MAX_DIMENSIONS:
            raise InputError(
                f"the prior has {self.size} dimensions; it must have from 1 to {MAX_DIMENSIONS}"
            )
        flat = np.hstack([table.reshape(5, -1) for table in tables.values()], dtype=np.float32)
        self.low, self.high, self.mean, self.deviation, self.period = flat
        self.is_normal = np.isinf(self.low)
        self.is_bounded = ~self.is_normal & (self.period == 0)

    def named(self, position: Float[Any, "... d"]) -> dict[str, Any]:
        """Split the last axis of `position` into a dict of named parameters."""
        parameters, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            parameters[name] = position[..., start:stop].reshape(position.shape[:-1] + shape)
            start = stop
        return parameters

    def build_block_masks(self, blocks: Sequence[Sequence[str]]) -> Bool[np.ndarray, "blocks d"]:
        """Return a coordinate mask for each list of names in `blocks`.

        If `blocks` is empty, the result is one mask of all coordinates.
        """
        names = list(self.shapes)
        if sorted(name for block in blocks for name in block) not in ([], sorted(names)):
            raise InputError(f"blocks is {blocks!r}; it must name each of {names} exactly once")
        coordinate_names = np.repeat(names, list(map(math.prod, self.shapes.values())))
        return np.array([np.isin(coordinate_names, list(block)) for block in blocks or [names]])

    def sample(self, key: PRNGKeyArray) -> Position:
        """Sample one position with `key`."""
        normal = jax.random.normal(key, (self.size,))
        uniform = math.sqrt(3) * jax.scipy.special.erf(normal / math.sqrt(2))
        position = self.mean + self.deviation * jnp.where(self.is_normal, normal, uniform)
        return jnp.clip(position, self.low, self.high)

    def logdensity(self, position: Position) -> Float[Array, ""]:
        """Return the normalised log density at `position`, or -inf if NaN or out of bounds."""
        standardised = jnp.where(self.is_normal, (position - self.mean) / self.deviation, 0)
        widths = self.deviation * np.sqrt(np.where(self.is_normal, 2 * np.pi, 12))
        is_inside = (self.period > 0) | ((self.low <= position) & (position <= self.high))
        value = -0.5 * jnp.sum(standardised**2) - float(np.log(widths).sum())
        return jnp.where(jnp.all(is_inside & jnp.isfinite(position)), value, -jnp.inf)

    def wrap(self, position: Float[Any, "... d"]) -> Float[Any, "... d"]:
        """Wrap each angle in `position` into its range. Angles within it are exactly unchanged."""
        xp, is_periodic = get_array_namespace(position), self.period > 0
        offset = position - np.where(is_periodic, self.low, 0)
        return position - self.period * xp.floor(offset / (self.period + ~is_periodic))
