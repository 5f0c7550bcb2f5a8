"""Fitting a circle to ten noisy points. Needs no data."""

from ml_collections import ConfigDict

from imagine_jax.recipes import consensus


def get_config() -> ConfigDict:
    return consensus.defaults("circle")
