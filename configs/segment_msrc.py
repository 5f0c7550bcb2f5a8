"""Segmenting MSRC-21. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import segment


def get_config() -> ConfigDict:
    config = segment.defaults()
    config.benchmark = "msrc"
    return config
