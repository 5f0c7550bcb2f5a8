"""Denoising greyscale BSDS photos at a noise sigma of 25/255. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import denoise


def get_config() -> ConfigDict:
    config = denoise.defaults()
    config.update(benchmark="bsds", grey=True)
    config.noise.update(least_levels=25.0, most_levels=25.0)
    config.filter.neighbourhood = 2
    return config
