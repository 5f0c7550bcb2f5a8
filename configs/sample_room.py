"""The camera pose in a cubic room, whose posterior has 24 modes. Needs no data."""

from ml_collections import ConfigDict

from imagine_jax.recipes import sample


def get_config() -> ConfigDict:
    config = sample.defaults("room")
    config.steps = 400
    return config
