"""The learnable lattice filter as a Flax layer."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from imagine_jax.bilateral.lattice import Lattice
from imagine_jax.bilateral.learned import learned_filter
from imagine_jax.bilateral.neighbourhoods import gaussian_taps
from imagine_jax.bilateral.normalisation import Normalisation
from imagine_jax.errors import InputError


class BilateralConv(nn.Module):
    """A bilateral convolution layer.

    It is initialised as a Gaussian filter of each channel or, if it changes the channel count, of a
    random linear combination of the channels.

    Attributes:
        channels: The number of output channels.
        neighbourhood: The filter's size: 0, 1 or 2, and at most that of the lattice.
        groups: The number of channel groups, as in a grouped convolution.
        normalise: The normalisation, as in `learned_filter`.
        use_bias: Whether to add a bias after normalisation.
    """

    channels: int
    neighbourhood: int = 1
    groups: int = 1
    normalise: Normalisation = "after"
    use_bias: bool = True

    @nn.compact
    def __call__(self, lattice: Lattice, values: Float[Array, "n c"]) -> Float[Array, "m channels"]:
        """Filter `values`, which are at the input points of `lattice`."""
        in_channels = values.shape[-1]
        if self.groups < 1 or in_channels % self.groups or self.channels % self.groups:
            raise InputError(
                f"`groups` is {self.groups}; it must divide both the {in_channels} input channels"
                f" and the {self.channels} output channels"
            )
        group_size = in_channels // self.groups

        def initialise_taps(key: PRNGKeyArray) -> Array:
            if in_channels == self.channels:
                mixing = jnp.tile(jnp.eye(group_size), self.groups)
            else:
                mixing = nn.initializers.lecun_normal()(key, (group_size, self.channels))
            return gaussian_taps(lattice.dimensions, self.neighbourhood)[:, None, None] * mixing

        taps = self.param("kernel", initialise_taps)
        result = learned_filter(lattice, values, taps, self.normalise)
        if self.use_bias:
            valid = lattice.slice_points.valid[:, None]
            result += valid * self.param("bias", nn.initializers.zeros, (self.channels,))
        return result
