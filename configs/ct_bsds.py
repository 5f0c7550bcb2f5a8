"""Sparse-view CT, trained on photos. Needs --config.data_dir, or --config.memory.image."""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from imagine_jax import noise, renderers
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom


def sample_parameters(key: jax.Array, size: tuple[int, int]) -> dict:
    offset, noise_std = jax.random.uniform(key, (2,))
    view_count = size[0] // 4  # A sixth of what the resolution needs.
    return {
        "angles": (jnp.arange(view_count) + offset) * 180 / view_count,
        "noise_std": 0.4 * noise_std,
    }


def get_config() -> ConfigDict:
    task = Task(
        layers=(Layer("image", 1),),
        render=lambda layers, x: renderers.radon(layers["image"][..., 0], x["angles"]),
        sample_parameters=sample_parameters,
        noise=noise.gaussian("noise_std"),
        measurement="sinogram",
    )
    config = custom.defaults(task)
    config.benchmark, config.augment.quarter_turns, config.any_size = "bsds", True, True
    config.unroll.update(steps=6, training_guess_iterations=8)
    config.crop, config.rehearsal.per_input = 48, 1
    return config
