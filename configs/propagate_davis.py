"""Propagating object masks through the DAVIS clips.

Needs --config.data_dir. All clips are training data, unless --config.fold selects a held-out fold.
"""

from ml_collections import ConfigDict

from imagine_jax.recipes import propagate


def get_config() -> ConfigDict:
    config = propagate.defaults()
    config.update(benchmark="davis", use="objects")
    return config
