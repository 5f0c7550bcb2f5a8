"""The fully connected CRF of Krähenbühl and Koltun."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from imagine_jax.bilateral import crf_solver, padding, separable, validation
from imagine_jax.bilateral.grid import GridLayout, compute_padded_shape
from imagine_jax.bilateral.indexing import start_indexing, validate_point_count
from imagine_jax.bilateral.kernels import (
    Kernel,
    bilateral_kernel,
    compute_kernel_features,
    spatial_kernel,
    validate_kernel_shapes,
)
from imagine_jax.bilateral.lattice import call_with_capacities
from imagine_jax.bilateral.simplices import MAX_DIMENSIONS
from imagine_jax.bilateral.unaries import convert_probabilities_to_logits, convert_unaries_to_logits
from imagine_jax.errors import InputError
from imagine_jax.runtime.xla import is_cpu_backend, is_traced

DEFAULT_KERNELS = spatial_kernel(), bilateral_kernel()
"""The default kernels of `dense_crf`, which are those of pydensecrf's README."""

# An image with a larger value is taken to be on an integer scale, such as 0 to 255, if all its
# values are integers or if the kernels are the defaults.
_MAX_UNIT_SCALE_VALUE = 8


def _validate_image(image: ArrayLike | None, valid: Any, kernels: Sequence[Kernel]) -> Any:
    """Return `image` with a channel axis, and with uint8 and uint16 values scaled to 0..1."""
    if image is None:
        return None
    image, shape = validation.as_array(image), valid.shape
    if shape not in (image.shape, image.shape[:-1]):
        raise InputError(
            f"`image` has shape {image.shape}, but the scores are for points of shape {shape};"
            " put the channels and the labels on the last axes"
        )
    image = image.reshape(*shape, -1)
    colour_sigmas = [kernel.sigma_colour for kernel in kernels if kernel.sigma_colour is not None]
    if colour_sigmas and len(shape) + image.shape[-1] > MAX_DIMENSIONS:
        raise InputError(
            f"`image` has {len(shape)} axes and {image.shape[-1]} channels, which exceed the limit"
            f" of {MAX_DIMENSIONS} features; a volume's scores need a separate label axis, even for"
            " one channel"
        )
    if image.dtype in (np.uint8, np.uint16):
        return image / np.float32(np.iinfo(image.dtype).max)
    expects_unit_scale = any(
        validation.is_concrete_and(sigma, lambda x: np.max(x) < 0.5) for sigma in colour_sigmas
    )

    def has_integer_scale(pixels: Any) -> Any:
        if validation.compute_min_max(pixels)[1] <= _MAX_UNIT_SCALE_VALUE:
            return False
        if not is_traced(valid):
            pixels = pixels[valid]
        return _MAX_UNIT_SCALE_VALUE < pixels.max(initial=0) < np.inf and (
            kernels is DEFAULT_KERNELS or not (pixels % 1).any()
        )

    if expects_unit_scale and validation.is_concrete_and(image, has_integer_scale):
        raise InputError(
            f"`image` has values above {_MAX_UNIT_SCALE_VALUE}, but the kernels' `sigma_colour` is"
            " for values from 0 to 1; rescale it, or pass it as uint8"
        )
    return image


def _run_inference(
    scores: Any,
    convert_to_logits: Callable[[Any], Any],
    kernels: Sequence[Kernel],
    image: ArrayLike | None,
    steps: int,
    valid: ArrayLike | None,
    capacity: int | None,
) -> Array:
    """Implement `mean_field` for any `scores` that `convert_to_logits` accepts."""
    shape, label_count = scores.shape[:-1], max(scores.shape[-1], 2)
    kernels = (kernels,) if isinstance(kernels, Kernel) else tuple(kernels)
    if not isinstance(steps, Integral) or steps < 0:
        raise InputError(
            f"`steps` is {steps!r}; pass a non-negative integer, which must be static under `jit`"
        )
    valid_mask = validation.validate_mask("valid", valid, shape)
    guide = _validate_image(image, valid_mask, kernels)
    channels = None if guide is None else guide.shape[-1]
    for kernel in kernels:
        validate_kernel_shapes(kernel, shape, label_count, channels)

    separable_kernels = [kernel for kernel in kernels if kernel.support]
    plans = tuple(separable.plan_blur(shape, kernel.support or 0) for kernel in separable_kernels)
    padded_shape = compute_padded_shape(shape, max((plan[-1].radius for plan in plans), default=0))
    validate_point_count(math.prod(padded_shape))
    arguments = scores, kernels, guide, valid_mask
    row_count = padding.choose_row_count(math.prod(padded_shape), arguments)
    result_row_count = math.prod(shape) if validation.contains_tracer(arguments) else row_count

    def flatten_points(array: Any) -> Any:
        return None if array is None else padding.pad_rows(array, row_count, padded_shape)

    def flatten_features(kernel: Kernel) -> Kernel:
        if kernel.features is None:
            return kernel
        features = validation.centre_features(validation.as_array(kernel.features), valid_mask)
        return replace(kernel, features=flatten_points(features))

    lattice_kernels = [flatten_features(kernel) for kernel in kernels if not kernel.support]
    layout_arrays = (
        np.array(padded_shape, np.int32),
        np.int32(shape[-1]),
        flatten_points(valid_mask),
    )
    layout = GridLayout(*jax.device_put(layout_arrays))
    colours = flatten_points(guide)
    # The logits are computed while indexing runs asynchronously.
    pending = [
        start_indexing(compute_kernel_features(kernel, layout, colours), layout.valid)
        for kernel in lattice_kernels
    ]
    if valid is not None:
        xp = validation.get_array_module(scores, valid_mask)
        scores = xp.where(valid_mask[..., None], scores, 0)
    if is_cpu_backend():
        logits = flatten_points(convert_to_logits(scores))
    else:
        logits = convert_to_logits(jax.device_put(flatten_points(scores)))
    indices = [wait_for_index() for wait_for_index in pending]

    def infer_marginals(capacities: tuple[int, ...]) -> Array:
        # `plans` replaces `support`, whose static sigmas would recompile for each new value.
        dynamic_kernels = [replace(kernel, support=None) for kernel in separable_kernels]
        filter_bank = crf_solver.build_filter_bank(
            dynamic_kernels, plans, lattice_kernels, indices, capacities, layout
        )
        compatibilities = [kernel.compatibility for kernel in separable_kernels + lattice_kernels]
        return crf_solver.infer_marginals(
            logits, filter_bank, plans, compatibilities, layout, int(steps), result_row_count
        )

    return padding.unpad_rows(call_with_capacities(infer_marginals, indices, capacity), shape)


def mean_field(
    unaries: Float[ArrayLike, "*points labels"],
    kernels: Sequence[Kernel],
    image: Float[ArrayLike, "*points channels"] | None = None,
    steps: int = 5,
    *,
    valid: Bool[ArrayLike, "*points"] | None = None,
    capacity: int | None = None,
) -> Float[Array, "*points labels"]:
    """Infer the label probabilities of each point of an image, a volume or a point set.

    All points are updated in parallel, and a point's message to itself is not subtracted.

    Args:
        unaries: The cost of each label, from one of the `unaries_from_` functions.
        kernels: The pairwise terms.
        image: The colours, for bilateral kernels. A greyscale image needs no channel axis, and
            uint8 and uint16 values are scaled to 0..1.
        steps: The number of updates.
        valid: False for padding, which may have any value, affects nothing and gets zero results.
        capacity: The maximum vertex count of each kernel's lattice, as in `build_lattice`.
    """
    costs = validation.validate_scores("unaries", unaries)
    if costs.shape[-1] < 2:
        raise InputError(
            f"`unaries` has shape {costs.shape}; pass at least two labels, on the last axis"
        )
    return _run_inference(costs, convert_unaries_to_logits, kernels, image, steps, valid, capacity)


def dense_crf(
    probabilities: Float[ArrayLike, "*pixels labels"],
    image: Float[ArrayLike, "*pixels channels"],
    steps: int = 5,
    *,
    kernels: Sequence[Kernel] = DEFAULT_KERNELS,
    valid: Bool[ArrayLike, "*pixels"] | None = None,
    capacity: int | None = None,
) -> Float[Array, "*pixels labels"]:
    """Refine label `probabilities` so that their boundaries follow the edges of `image`.

    Args:
        probabilities: The probability of each label. A single channel, or an array of shape
            (height, width), is the probability of the second of two labels.
        image: The colours, from 0 to 1 or as uint8 or uint16.
        steps: The number of mean-field updates.
        kernels: The pairwise terms. The defaults are those of pydensecrf's README.
        valid: False for padding, as in `mean_field`.
        capacity: The maximum vertex count of each kernel's lattice, as in `build_lattice`.
    """
    scores = validation.as_array(probabilities)
    scores = scores[..., None] if scores.ndim == 2 else scores
    scores = validation.validate_scores("probabilities", scores)
    return _run_inference(
        scores, convert_probabilities_to_logits, kernels, image, steps, valid, capacity
    )
