"""In-painting everyday photos: the defaults, on images of DUTS. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import inpaint


def get_config() -> ConfigDict:
    config = inpaint.defaults()
    config.benchmark = "duts"
    return config
