"""Body shape and measurements from a depth image. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import sample


def get_config() -> ConfigDict:
    config = sample.defaults("body")
    config.steps = 100
    config.sampler.update(draws=500, local_share=0.8)
    return config
