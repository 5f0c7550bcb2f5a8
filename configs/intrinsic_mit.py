"""Intrinsic images of the MIT objects with our best hyperparameters. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import intrinsic


def get_config() -> ConfigDict:
    config = intrinsic.defaults()
    config.benchmark = "mit"
    return config
