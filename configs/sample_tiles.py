"""The poses of six tiles that occlude each other. Needs no data."""

from ml_collections import ConfigDict

from imagine_jax.recipes import sample


def get_config() -> ConfigDict:
    config = sample.defaults("tiles")
    config.sampler.update(draws=500, local_share=0.8)
    config.test.images = 10
    return config
