"""Cutting out pets, from cut-outs and unlabelled photos. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import layers


def get_config() -> ConfigDict:
    config = layers.defaults()
    config.benchmark = "pets"
    config.decoder.saliency = False
    return config
