"""Locating a coloured square in a 16x16 image. Needs no data."""

from ml_collections import ConfigDict

from imagine_jax.recipes import consensus


def get_config() -> ConfigDict:
    return consensus.defaults("square")
