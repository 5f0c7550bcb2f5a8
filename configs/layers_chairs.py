"""Separating chairs from scenes with our best hyperparameters. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import layers


def get_config() -> ConfigDict:
    return layers.chairs()
