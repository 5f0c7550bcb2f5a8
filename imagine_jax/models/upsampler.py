"""Joint bilateral upsampling, after Kopf, Cohen, Lischinski and Uyttendaele.

A cell is one low-resolution pixel, modelled as the mean of the high-resolution pixels that it
covers. The result is equivariant to any gain or offset on the values.
"""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float

from imagine_jax.image.resampling import average_pool, get_neighbour_views
from imagine_jax.models.bilateral_network import BilateralNetwork, RefinementInputs
from imagine_jax.models.restoration import (
    Correction,
    FilterPoints,
    RestorationProblem,
    compute_pixel_positions,
    flatten_pixels,
)
from imagine_jax.nets import depth_to_space, space_to_depth
from imagine_jax.runtime.xla import sum_unrolled

# A NumPy or JAX array.
Image = Float[Any, "h w _"]

# Variations of the guide below this magnitude are treated as noise.
_GUIDE_NOISE = 0.02
# The floor on the local contrast of the values, as a fraction of their standard deviation.
_MIN_CONTRAST = 0.01
_CONTEXT_CHANNELS = 4
# The bound on the CNN's input features. Its outputs diverge far outside the training range.
_MAX_FEATURE = 8.0


class UpsamplerInput(NamedTuple):
    """Low-resolution values and their high-resolution guide.

    Attributes:
        values: The values to upsample, with the unknown cells already filled in.
        known: True for the cells that were measured.
        guide: An image whose size is an integer multiple of that of `values`.
    """

    values: Float[Any, "h w c"]
    known: Bool[Any, "h w 1"]
    guide: Float[Any, "H W g"]

    @property
    def factor(self) -> int:
        """The upsampling factor along each axis."""
        return len(self.guide) // len(self.values)


def _upsample_cells(cells: Image, factor: int, method: str = "cubic") -> Image:
    """Resize `cells` by `factor` without a guide."""
    height, width, channels = cells.shape
    return jax.image.resize(cells, (height * factor, width * factor, channels), method)


def build_filter_inputs(inputs: UpsamplerInput) -> tuple[FilterPoints, Correction]:
    """Return the points and the correction of the joint bilateral filter that upsamples `inputs`.

    The two feature groups are position, in cells, and the guide's values. Colour channels correlate
    strongly with their grey guide, so only their residual from a linear fit to it is filtered.
    """
    (values, known, guide), factor = inputs, inputs.factor
    cell_guide, linear_fit = average_pool(guide, factor), 0.0
    if values.shape[-1] > 1:
        (slope,), _ = _fit_slopes(values, cell_guide)
        values, linear_fit = values - slope * cell_guide, slope * guide
    bicubic = _upsample_cells(values, factor)
    cell_features = [compute_pixel_positions(values.shape[:2]), flatten_pixels(cell_guide)]
    pixel_features = [compute_pixel_positions(guide.shape[:2], 1 / factor), flatten_pixels(guide)]
    correction = Correction(bicubic + linear_fit, flatten_pixels(values), flatten_pixels(bicubic))
    return FilterPoints(cell_features, pixel_features, known.ravel()), correction


def _compute_differences(cells: Image, radius: int) -> Float[Array, "h w k _"]:
    """Return each cell's neighbours within `radius`, minus the cell."""
    return jnp.stack(get_neighbour_views(cells, radius), axis=2) - cells[:, :, None]


def _fit_slopes(values: Image, guide: Image) -> tuple[Float[Array, "g c"], Float[Array, "h w g c"]]:
    """Regress the neighbour differences of `values` on those of `guide`, globally and per cell.

    Ridge regularisation shrinks the local slopes towards the global ones where `guide` is flat.
    """
    value_differences = _compute_differences(values, 1)
    guide_differences = _compute_differences(guide, 1)
    # The ridge term is smaller than the rounding error of an accelerator's default precision.
    correlate = partial(jnp.einsum, "hwkg,hwkc->hwgc", guide_differences, precision="highest")
    gram, cross = correlate(guide_differences), correlate(value_differences)
    ridge = value_differences.shape[2] * _GUIDE_NOISE**2 * np.eye(guide.shape[-1], dtype=np.float32)
    global_slopes = _solve_linear(gram.mean(axis=(0, 1)) + ridge / 10, cross.mean(axis=(0, 1)))
    local_slopes = _solve_linear(
        gram + ridge, cross + jnp.matmul(ridge, global_slopes, precision="highest")
    )
    return global_slopes, local_slopes


def _regress_detail(values: Image, cell_guide: Image, guide_detail: Image, factor: int) -> Image:
    """Predict the high frequencies of `values` from `guide_detail`, using the per-cell slopes."""
    _, slopes = _fit_slopes(values, cell_guide)
    return sum_unrolled(
        _upsample_cells(slopes[:, :, index], factor, "linear") * guide_detail[..., index, None]
        for index in range(cell_guide.shape[-1])
    )


def _solve_linear(matrix: Float[Array, "*b g g"], rhs: Float[Array, "*b g c"]) -> Array:
    """Solve tiny positive definite systems by Gauss-Jordan elimination.

    `jnp.linalg.solve` would call LAPACK, which an exported model cannot do.
    """
    size, augmented = matrix.shape[-1], jnp.concatenate([matrix, rhs], axis=-1)
    for index, one_hot in enumerate(np.eye(size, dtype=np.float32)):
        pivot_row = augmented[..., index, None, :] / augmented[..., index, index, None, None]
        augmented -= (augmented[..., index, None] - one_hot[:, None]) * pivot_row
    return augmented[..., size:]


class Upsampler(BilateralNetwork):
    """A network that filters along the edges of the guide and of its estimate.

    Every layer also receives the residual between the known cells and the estimate's cell means.
    """

    @nn.compact
    def __call__(self, inputs: UpsamplerInput) -> Image:
        (values, known, guide), factor = inputs, inputs.factor
        upsample = partial(_upsample_cells, factor=factor)
        # Standardise, so that the filters' sums keep their precision at any offset and scale.
        mean, std = values.mean(), values.std() + 1e-6 * jnp.abs(values).max() + 1e-30
        values = (values - mean) / std
        differences = _compute_differences(values, 2)
        near_contrast = _compute_contrast(_compute_differences(values, 1))
        cell_scale = jnp.maximum(near_contrast, _compute_contrast(differences) / 4) + _MIN_CONTRAST
        scale = upsample(cell_scale, method="linear")

        cell_guide = average_pool(guide, factor)
        guide_detail = guide - upsample(cell_guide)
        guide_differences = _compute_differences(cell_guide, 1)
        guide_contrast = _compute_contrast(guide_differences) + _GUIDE_NOISE
        normalised_detail = guide_detail / upsample(guide_contrast, method="linear")

        initial_estimate, blurred = upsample(values), upsample(values + differences.mean(axis=2))
        regressed_detail = _regress_detail(values, cell_guide, guide_detail, factor)
        # Colour correlates with its grey guide everywhere, but depth does so only at some edges.
        initial_estimate += regressed_detail * (values.shape[-1] > 1)

        def compute_residual(estimate: Image) -> Image:
            return upsample(known * (values - average_pool(estimate, factor)))

        def compute_range_features(estimate: Image) -> list[Image]:
            return [guide, ((estimate - blurred) / scale)[..., :1]]

        neighbours = [
            differences / cell_scale[..., None],
            guide_differences / guide_contrast[..., None],
        ]
        context = [*(rearrange(x, "h w k c -> h w (k c)") for x in neighbours), ~known]
        features = [
            (initial_estimate - blurred) / scale,
            regressed_detail / scale,
            compute_residual(initial_estimate) / scale,
            normalised_detail,
            guide_detail * 8,
            self._encode_context(
                jnp.dstack([*context, jnp.log(cell_scale) / 2]), normalised_detail, factor
            ),
        ]
        estimate = self.refine_estimate(
            RefinementInputs(
                initial_estimate,
                scale,
                _soft_clip(jnp.dstack(features)),
                compute_residual,
                compute_range_features,
                sigmas=(0.6 * factor, 0.06, 1.0),
            )
        )
        if values.shape[-1] == 1:
            # A thin structure can lie outside the range of the nearby cells, so widen that range.
            low, high = differences.min(axis=2), differences.max(axis=2)
            bounds = values + 2 * low - high, values + 2 * high - low
            estimate = estimate.clip(*(upsample(bound, method="linear") for bound in bounds))
        return mean + std * estimate

    def _encode_context(self, cell_features: Image, detail: Image, factor: int) -> Image:
        """Return per-pixel features of the nearby cells and of the pixel's position in its cell."""
        width = 2 * self.width
        hidden = self._apply_dense(cell_features, width)
        hidden += self._apply_dense(space_to_depth(detail, factor), width, 0.3)
        hidden = self._apply_residual_block(hidden)
        return depth_to_space(self._apply_dense(hidden, _CONTEXT_CHANNELS * factor**2), factor)


def _soft_clip(features: Image) -> Image:
    return features * jax.lax.rsqrt(1 + (features / _MAX_FEATURE) ** 2)


def _compute_contrast(differences: Float[Array, "h w k _"]) -> Image:
    return jnp.sqrt(jnp.mean(differences**2, axis=(2, 3)))[..., None]


UPSAMPLING = RestorationProblem(build_filter_inputs, Upsampler)
