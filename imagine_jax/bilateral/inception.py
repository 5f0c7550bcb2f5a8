"""The bilateral inception module of Gadde, Jampani, Kiefel, Kappler and Gehler.

Its points are superpixels, which are few enough for the kernels to be dense matrices.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from imagine_jax.bilateral.filters import append_ones
from imagine_jax.errors import InputError

# The first two features are for the spatial kernels, and the others for the bilateral kernels.
_SPATIAL_FEATURES, _BILATERAL_FEATURES = np.s_[:, :2], np.s_[:, 2:]
# The logarithm of a weight that is negligible but not denormal, which would slow the arithmetic.
_MIN_LOGIT = -40.0
# An accelerator's default precision would round positions to whole pixels, or worse.
_matmul_float32 = partial(jnp.matmul, precision="highest")


def segment_means(
    values: Float[Array, "*pixels c"], segments: Int[Array, "*pixels"], count: int
) -> tuple[Float[Array, "count c"], Bool[Array, " count"]]:
    """Return the mean of `values` in each of `count` segments, and which segments are non-empty.

    Pixels whose index in `segments` is outside 0 to `count - 1` are ignored.
    """
    rows = append_ones(values.reshape(-1, values.shape[-1]))
    sums = jax.ops.segment_sum(rows, segments.ravel(), count)
    return sums[:, :-1] / jnp.maximum(sums[:, -1:], 1), sums[:, -1] > 0


def inception_features(
    positions_px: Float[Array, "n 2"], colours: Float[Array, "n 3"]
) -> Float[Array, "n 7"]:
    """Return the paper's features for points at `positions_px` with `colours` from 0 to 1.

    They are the position for the spatial kernels, then colour and position for the bilateral ones.
    """
    return jnp.hstack([0.1 * positions_px, 25.5 * colours, 0.01 * positions_px])


def _compute_squared_distances(
    a: Float[Array, "m d"], b: Float[Array, "n d"]
) -> Float[Array, "m n"]:
    products = _matmul_float32(a, b.T)
    return jnp.sum(a**2, axis=1)[:, None] + jnp.sum(b**2, axis=1) - 2 * products


class BilateralInception(nn.Module):
    """A layer that filters each channel with several learned Gaussians and mixes the results.

    Attributes:
        kernels: The number of Gaussians. They alternate between bilateral and spatial, from narrow
            to wide.
    """

    kernels: int = 2

    @nn.compact
    def __call__(
        self,
        values: Float[Array, "n c"],
        features: Float[Array, "n 7"],
        out_features: Float[Array, "m 7"] | None = None,
        valid: Bool[Array, " n"] | None = None,
    ) -> Float[Array, "m c"]:
        """Filter `values` from the input points to the output points.

        Args:
            values: The values at the input points.
            features: The input points' `inception_features`.
            out_features: The output points' features. By default, the outputs are the input points.
            valid: False for input points to ignore.
        """
        out_features = features if out_features is None else out_features
        if self.kernels < 1 or features.shape != (len(values), 7) or out_features.shape[1:] != (7,):
            raise InputError(
                f"`kernels` is {self.kernels}, and `values`, `features` and `out_features` have"
                f" shapes {values.shape}, {features.shape} and {out_features.shape}; pass at least"
                " one kernel, and 7 features for each point"
            )
        # The paper's affine map also has an offset, which no distance depends on.
        transform = np.eye(7) + self.param("transform", nn.initializers.zeros, (49,)).reshape(7, 7)
        initial_thetas = 0.5 * 0.1 ** (np.arange(self.kernels) // 2)
        log_thetas = self.param("log_theta", nn.initializers.zeros, (self.kernels,))
        thetas = initial_thetas * jnp.exp(log_thetas)
        mixing = self.param("mix", nn.initializers.zeros, (self.kernels * values.shape[1],))
        mixing = 1 / self.kernels + mixing.reshape(self.kernels, -1)

        valid = jnp.ones((len(values), 1), bool) if valid is None else valid[:, None]
        values = jnp.where(valid, append_ones(values), 0)
        inputs = _matmul_float32(jnp.where(valid, features, 0), transform)
        outputs = _matmul_float32(out_features, transform)
        result = jnp.zeros((len(outputs), mixing.shape[1]), values.dtype)
        for first_kernel, columns in enumerate((_BILATERAL_FEATURES, _SPATIAL_FEATURES)):
            distances = jnp.where(
                valid.T, _compute_squared_distances(outputs[columns], inputs[columns]), 1e9
            )
            # The nearest point has the maximum logit for every theta, so one shift stabilises all.
            distances -= jax.lax.stop_gradient(distances.min(axis=1, keepdims=True))
            for kernel in range(first_kernel, self.kernels, 2):
                sums = jnp.exp(jnp.maximum(-thetas[kernel] * distances, _MIN_LOGIT)) @ values
                result += mixing[kernel] * sums[:, :-1] / jnp.maximum(sums[:, -1:], 1)
        return result
