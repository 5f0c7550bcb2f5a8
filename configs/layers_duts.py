"""Salient objects, learned without pairs from DUTS and scored on ECSSD. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import layers


def get_config() -> ConfigDict:
    config = layers.defaults()
    config.benchmark = "duts"
    config.composites = 600
    return config
