"""Propagating colour through 25 frames of each DAVIS clip, with one fold of three held out.

Needs --config.data_dir.
"""

from ml_collections import ConfigDict

from imagine_jax.recipes import propagate


def get_config() -> ConfigDict:
    config = propagate.defaults()
    config.update(benchmark="davis", use="colour", frames=25, fold=0, steps=750)
    config.stage.update(steps=250, examples=300, kept=2)
    return config
