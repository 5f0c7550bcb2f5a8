"""Reflectance, normals and light of the Yale B faces. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import consensus


def get_config() -> ConfigDict:
    return consensus.defaults("face")
