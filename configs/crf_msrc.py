"""A learned CRF on MSRC-21. Needs --config.data_dir, and a `segment` run as --config.network."""

from ml_collections import ConfigDict

from imagine_jax.recipes import crf


def get_config() -> ConfigDict:
    config = crf.defaults()
    config.update(benchmark="msrc", iterations=2)
    return config
