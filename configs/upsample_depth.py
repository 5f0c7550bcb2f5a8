"""Upsampling Middlebury disparities by 8. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import upsample


def get_config() -> ConfigDict:
    config = upsample.defaults()
    config.benchmark = "depth"
    return config
