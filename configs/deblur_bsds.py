"""Motion deblurring with a known kernel. Needs --config.data_dir, or --config.memory.image."""

import jax
from ml_collections import ConfigDict

from imagine_jax import noise, renderers
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom


def sample_parameters(key: jax.Array, size: tuple[int, int]) -> dict:
    kernel_key, noise_key = jax.random.split(key)
    kernel = renderers.sample_motion_kernel(kernel_key, 15)
    return {"kernel": kernel, "noise_std": jax.random.uniform(noise_key, maxval=0.04)}


def render(layers: renderers.Layers, parameters: dict) -> jax.Array:
    return renderers.convolve(layers["image"], parameters["kernel"] / parameters["kernel"].sum())


def get_config() -> ConfigDict:
    task = Task(
        layers=(Layer("image", 3),),
        render=render,
        sample_parameters=sample_parameters,
        noise=noise.gaussian("noise_std"),
    )
    config = custom.defaults(task)
    config.benchmark, config.augment.quarter_turns = "bsds", True
    config.unroll.update(guess_iterations=6, steps=3)
    return config
