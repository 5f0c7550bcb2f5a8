"""Data consistency for any differentiable renderer, with derivatives from JAX.

A step moves an estimate `z` of the layers towards the minimum over `x` of

    |measurement - render(x)|^2 / noise_variance + (x - z) . precision (x - z),

in which `precision` is diagonal in the Fourier domain. It takes conjugate-gradient iterations on
the linearised renderer. Their preconditioner is the renderer's own frequency response, measured
with impulses, so one iteration solves a blur or a Fourier mask exactly.

Every function takes one example. An estimate holds the channels of all layers, in 0..1.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from imagine_jax.imagination.task import Measurement, Observation, Parameters, Size, Task
from imagine_jax.renderers import Layers, occlude

Estimate = Float[Array, "h w c"]
# One value for each frequency of `rfft2`, and for each channel or for all.
Spectrum = Float[Array, "h w//2+1 _"]

# The mean squared difference of adjacent pixels in a typical photo.
_GRADIENT_VARIANCE = 0.01
# The noise variance is at least this fraction of the peak response, which bounds the gain.
_MIN_RELATIVE_VARIANCE = 1e-6
# A renderer is evaluated at least this far inside 0..1, where a power or a logarithm is finite.
_RANGE_MARGIN = 1e-4
# Keeps the derivative of the step length finite once the residual is 0.
_MIN_CURVATURE = 1e-12
_TINY = 1e-30


class Problem(NamedTuple):
    """One observation, with what the renderer and the noise model imply about it.

    Attributes:
        observation: The measurement, extended by any margin.
        parameters: The renderer's parameters.
        noise_variance: The mean squared noise of the measurement.
        response: The squared frequency response of the renderer, over `noise_variance`.
        start: The task's `guess`, or else the middle of each layer's range.
        expected_error: The RMS error that the Wiener estimate of a typical photo would have.
    """

    observation: Observation
    parameters: Parameters
    noise_variance: Float[Array, ""]
    response: Spectrum
    start: Estimate
    expected_error: Float[Array, ""]


def split_layers(task: Task, channels: Float[Array, "... c"]) -> Layers:
    """Return the layers of `task` whose concatenation is `channels`."""
    stops = list(itertools.accumulate(layer.channels for layer in task.layers))
    return {
        layer.name: channels[..., stop - layer.channels : stop]
        for layer, stop in zip(task.layers, stops, strict=True)
    }


def compute_smoothness_precision(size: Sequence[int]) -> Spectrum:
    """Return the inverse of the power spectrum of a typical photo of `size`."""
    rows, columns = jnp.fft.fftfreq(size[0])[:, None], jnp.fft.rfftfreq(size[1])
    laplacian = 4 * (jnp.sin(jnp.pi * rows) ** 2 + jnp.sin(jnp.pi * columns) ** 2)
    return (laplacian[..., None] + 0.01) / _GRADIENT_VARIANCE


def build_problem(
    task: Task, observation: Observation, parameters: Parameters, size: Size, margin: int = 0
) -> Problem:
    """Return the problem of `observation` and `parameters`, for layers of `task` of `size`.

    The observation is extended by `margin` invisible pixels on each side, which `size` includes.
    """
    bound = task.bind(parameters)
    noise_variance = _estimate_noise_variance(bound, observation.image)
    if margin:
        visible = jnp.broadcast_to(observation.visible, (*observation.image.shape[:2], 1))
        visible = jnp.pad(visible, ((margin, margin), (margin, margin), (0, 0)))
        observation = Observation(_pad_periodically(observation.image, margin), visible)

    shape = (*size, sum(layer.channels for layer in task.layers))
    # At a constant image, the derivative of a magnitude is 0 or NaN.
    start = jax.random.uniform(jax.random.key(0), shape, minval=0.499, maxval=0.501)
    if bound.guess:
        guess, middle = task.normalise_layers(bound.guess(observation)), split_layers(task, start)
        start = jnp.concatenate([guess.get(name, x) for name, x in middle.items()], axis=-1)
    response = _measure_response(build_renderer(bound, jnp.array(True)), _clip_to_range(start))
    noise_variance += _MIN_RELATIVE_VARIANCE * response.max() + _TINY
    response /= noise_variance
    expected_error = jnp.sqrt(jnp.mean(1 / (response + compute_smoothness_precision(size))))
    return Problem(observation, parameters, noise_variance, response, start, expected_error)


def enforce_consistency(
    task: Task,
    problem: Problem,
    estimate: Estimate,
    precision: Spectrum | Float[Array, ""],
    iteration_count: int,
) -> Estimate:
    """Return `estimate`, which has `precision`, after `iteration_count` steps on `problem`."""
    estimate = _clip_to_range(estimate)
    measurement, visible = problem.observation
    render = build_renderer(task.bind(problem.parameters), visible)
    rendered, apply_jacobian, apply_adjoint = _linearise_renderer(render, estimate)
    residual = apply_adjoint(occlude(measurement, visible) - rendered) / problem.noise_variance
    direction, previous_norm = jnp.zeros_like(estimate), jnp.ones(())
    for iteration in range(iteration_count):
        preconditioned = filter_channels(residual, 1 / (problem.response + precision))
        norm = jnp.vdot(residual, preconditioned)
        conjugacy = jax.lax.stop_gradient(norm / previous_norm)
        direction = preconditioned + conjugacy * direction if iteration else preconditioned
        change, penalty = apply_jacobian(direction), filter_channels(direction, precision)
        curvature = jnp.vdot(change, change).real / problem.noise_variance
        step = norm / (curvature + jnp.vdot(direction, penalty) + _MIN_CURVATURE)
        estimate += step * direction
        residual -= step * (apply_adjoint(change) / problem.noise_variance + penalty)
        previous_norm = norm + _TINY
    return estimate


def _clip_to_range(estimate: Estimate) -> Estimate:
    return estimate.clip(_RANGE_MARGIN, 1 - _RANGE_MARGIN)


def build_renderer(task: Task, visible: Array) -> Callable[[Estimate], Measurement]:
    """Return the function from an estimate to the `visible` measurement of the bound `task`."""
    return lambda x: occlude(task.render(task.denormalise_layers(split_layers(task, x))), visible)


def _linearise_renderer(
    render: Callable[[Estimate], Measurement], estimate: Estimate
) -> tuple[Measurement, Callable[[Estimate], Measurement], Callable[[Measurement], Estimate]]:
    """Return `render(estimate)`, the product with its Jacobian, and that with the adjoint."""
    rendered, apply_jacobian = jax.linearize(render, estimate)
    transpose = jax.linear_transpose(apply_jacobian, estimate)
    return rendered, apply_jacobian, lambda x: transpose(x.conj())[0]


def filter_channels(image: Estimate, gain: Spectrum | Float[Array, ""]) -> Estimate:
    """Multiply the spectrum of each channel of `image` by `gain`."""
    if not gain.ndim:
        return gain * image
    spectrum = jnp.fft.rfft2(image, axes=(0, 1))
    return jnp.fft.irfft2(gain * spectrum, image.shape[:2], axes=(0, 1))


def _measure_response(render: Callable[[Estimate], Measurement], estimate: Estimate) -> Spectrum:
    """Return the spectrum of a convolution that approximates the adjoint times the Jacobian."""
    _, apply_jacobian, apply_adjoint = _linearise_renderer(render, estimate)
    height, width, _ = estimate.shape
    positions = [(height * i // 4, width * i // 4) for i in (1, 3)]
    impulses = [jnp.zeros_like(estimate).at[position].set(1) for position in positions]
    signs = jax.random.rademacher(jax.random.key(0), estimate.shape, estimate.dtype)
    *kernels, product = jax.vmap(lambda x: apply_adjoint(apply_jacobian(x)))(
        jnp.stack([*impulses, signs])
    )
    kernels = [
        jnp.roll(x, (-top, -left), (0, 1))
        for x, (top, left) in zip(kernels, positions, strict=True)
    ]
    spectra = jnp.fft.rfft2(jnp.stack(kernels), axes=(1, 2))
    # Unless the renderer is a convolution, the spectra differ. A bound on them keeps steps stable.
    spread = jnp.abs(spectra - spectra.mean(axis=0)).max(axis=0)
    spread = nn.avg_pool(jnp.pad(spread, ((3, 3), (3, 3), (0, 0)), "edge"), (7, 7))
    bound = jnp.abs(spectra).max(axis=0) + 3 * spread
    # The impulses may all hit masked pixels, or cancel between channels. Random signs do neither.
    is_missed = bound.max(axis=(0, 1)) < jnp.mean(signs * product, axis=(0, 1)) / 2
    return jnp.where(is_missed, jnp.abs(product).max(axis=(0, 1)), bound)


def _estimate_noise_variance(task: Task, measurement: Measurement) -> Float[Array, ""]:
    if not task.noise:
        return jnp.zeros(())
    # The measurement replaces the clean one. It is shifted, since JPEG would not change it twice.
    clean = jnp.roll(measurement, 3, axis=tuple(range(measurement.ndim))[:2])
    squared_noise = jnp.abs(task.noise(jax.random.key(0), clean, {}) - clean) ** 2
    is_measured = measurement != 0  # A noise model may apply the sampling mask too.
    return jnp.sum(squared_noise * is_measured) / jnp.maximum(is_measured.sum(), 1)


def _pad_periodically(image: Measurement, margin: int) -> Measurement:
    """Extend `image` by `margin` on each side, with a ramp between its opposite edges."""
    ramp = (np.arange(2 * margin, dtype=np.float32)[:, None, None] + 1) / (2 * margin + 1)
    for _ in range(2):
        interpolated = image[-1] + ramp * (image[0] - image[-1])
        image = jnp.concatenate([interpolated[margin:], image, interpolated[:margin]]).swapaxes(
            0, 1
        )
    return image
