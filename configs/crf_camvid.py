"""A learned CRF on CamVid. Needs --config.data_dir, and a `segment` run as --config.network."""

from ml_collections import ConfigDict

from imagine_jax.recipes import crf


def get_config() -> ConfigDict:
    config = crf.defaults()
    config.update(benchmark="camvid", iterations=2, unknown="11")
    return config
