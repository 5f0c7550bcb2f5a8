"""Upsampling the colours of BSDS photos by 8. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import upsample


def get_config() -> ConfigDict:
    config = upsample.defaults()
    config.update(benchmark="colour", steps=2000)
    config.filter.neighbourhood = 2
    return config
