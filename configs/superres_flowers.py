"""4x super-resolution of Oxford Flowers with our best hyperparameters. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import superres


def get_config() -> ConfigDict:
    config = superres.defaults()
    config.benchmark = "flowers"
    return config
