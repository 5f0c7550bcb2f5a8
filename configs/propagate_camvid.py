"""Propagating labels through the CamVid clip.

Needs --config.data_dir, and the workdir of a `segment` run as --config.segmenter.
"""

from ml_collections import ConfigDict

from imagine_jax.recipes import propagate


def get_config() -> ConfigDict:
    config = propagate.defaults()
    config.update(benchmark="camvid", use="labels", unknown="11", frames=46, steps=750)
    config.stage.update(steps=250, examples=200, kept=2)
    return config
