"""Single-coil MRI at 4x, trained on photos. Needs --config.data_dir, or --config.memory.image."""

import jax
from ml_collections import ConfigDict

from imagine_jax import noise, renderers
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom


def sample_parameters(key: jax.Array, size: tuple[int, int]) -> dict:
    mask_key, noise_key = jax.random.split(key)
    mask = renderers.sample_cartesian_mask(mask_key, size[1], acceleration=4, centre_fraction=0.08)
    return {"mask": mask, "noise_std": jax.random.uniform(noise_key, maxval=0.02)}


def get_config() -> ConfigDict:
    task = Task(
        layers=(Layer("image", 1),),
        render=lambda layers, x: renderers.sample_kspace(layers["image"][..., 0], x["mask"]),
        sample_parameters=sample_parameters,
        noise=noise.gaussian("noise_std"),
        measurement="kspace",
    )
    config = custom.defaults(task)
    config.benchmark, config.augment.quarter_turns, config.any_size = "bsds", True, True
    config.unroll.guess_iterations = 48
    return config
