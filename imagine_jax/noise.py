"""Noise models for `Task.noise`: a clean measurement in, a noisy one out.

Each function here returns a `NoiseModel`, which takes one example and works under `jit` and `vmap`.
Its argument is a number, or the name of a parameter that `Task.sample_parameters` returns.
"""

import math
import numbers
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from imagine_jax.errors import InputError
from imagine_jax.image.jpeg import simulate_jpeg

Measurement = Inexact[Array, "..."]
# Maps a random key, a clean measurement and the example's parameters to a noisy measurement.
NoiseModel = Callable[[PRNGKeyArray, Measurement, Mapping[str, Array]], Measurement]


def gaussian(std: float | str) -> NoiseModel:
    """Return a model that adds white Gaussian noise with standard deviation `std`.

    A complex measurement gets that standard deviation in its real part and in its imaginary part.
    """
    _validate_level("gaussian", "std", std, "0 or more", lambda x: 0 <= x < math.inf)

    def add_noise(key: PRNGKeyArray, measurement: Array, parameters: Mapping[str, Array]) -> Array:
        noise = jax.random.normal(key, measurement.shape, measurement.dtype)
        if jnp.iscomplexobj(noise):
            noise *= math.sqrt(2)  # Each part of JAX's complex normal has variance 1/2.
        return measurement + _get_level("gaussian", std, parameters) * noise

    return add_noise


def poisson(gain: float | str) -> NoiseModel:
    """Return a model of shot noise: `gain` times a Poisson draw with mean `measurement / gain`.

    `gain` is the measured value of one photon, so the variance is `gain * measurement`. Negative
    values of the measurement give 0.
    """
    _validate_level("poisson", "gain", gain, "above 0", lambda x: 0 < x < math.inf)

    def add_noise(key: PRNGKeyArray, measurement: Array, parameters: Mapping[str, Array]) -> Array:
        if jnp.iscomplexobj(measurement):
            raise InputError("noise.poisson got a complex measurement; use noise.gaussian")
        level = _get_level("poisson", gain, parameters)
        rate = jnp.maximum(measurement, 0) / level
        count_key, normal_key = jax.random.split(key)
        # JAX's sampler evaluates log-probabilities in float32, which distorts its variance at
        # high rates. The normal approximation has a skewness error below 0.01 there.
        is_high = rate > 1e4
        counts = jnp.where(
            is_high,
            jnp.round(rate + jnp.sqrt(rate) * jax.random.normal(normal_key, rate.shape)),
            jax.random.poisson(count_key, jnp.where(is_high, 0, rate)),
        )
        return level * counts

    return add_noise


def jpeg(quality: int | str) -> NoiseModel:
    """Return a model that compresses a grey or RGB image in 0..1 as Pillow does at `quality`.

    `quality` is from 1 to 100. Chroma is subsampled 4:2:0, and the result is clipped to 0..1.
    """
    _validate_level("jpeg", "quality", quality, "from 1 to 100", lambda x: 1 <= x <= 100)

    def add_noise(key: PRNGKeyArray, measurement: Array, parameters: Mapping[str, Array]) -> Array:
        if measurement.shape[2:] not in ((1,), (3,)) or jnp.iscomplexobj(measurement):
            raise InputError(
                f"noise.jpeg got a {measurement.dtype} measurement of shape {measurement.shape};"
                " render a real image of shape (height, width, 1 or 3)"
            )
        return simulate_jpeg(measurement, _get_level("jpeg", quality, parameters))

    return add_noise


def chain(*models: NoiseModel) -> NoiseModel:
    """Return a model that applies `models` in order, each with an independent random key."""
    for model in models:
        if not callable(model):
            raise InputError(
                f"noise.chain got an argument of type {type(model).__name__}; pass each model"
                " separately, as in chain(gaussian(0.01), jpeg(75))"
            )

    def add_noise(key: PRNGKeyArray, measurement: Array, parameters: Mapping[str, Array]) -> Array:
        for index, model in enumerate(models):
            measurement = model(jax.random.fold_in(key, index), measurement, parameters)
        return measurement

    return add_noise


def _validate_level(
    model: str, argument: str, level: object, valid_range: str, is_valid: Callable[[float], bool]
) -> None:
    """Raise unless `level` is a parameter's name, or a number that satisfies `is_valid`."""
    if not (isinstance(level, str) or (isinstance(level, numbers.Real) and is_valid(float(level)))):
        raise InputError(
            f"noise.{model} got {argument}={level!r}; pass a number that is {valid_range}, or the"
            " name of a parameter"
        )


def _get_level(
    model: str, level: float | str, parameters: Mapping[str, Array]
) -> Float[Array, "..."] | float:
    """Return `level` if it is a number, or else the entry of `parameters` that it names."""
    if not isinstance(level, str):
        return level
    if level not in parameters:
        raise InputError(
            f"noise.{model} uses the parameter {level!r}, but the task's parameters are"
            f" {sorted(parameters)}; return it from sample_parameters, or pass a number"
        )
    return parameters[level]
