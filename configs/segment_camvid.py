"""Segmenting CamVid. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import configuration, segment


def get_config() -> ConfigDict:
    config = segment.defaults()
    config.update(
        benchmark="camvid", unknown="11", size=360, crop=288, batch_size=2, min_crops=1000
    )
    # Poles, signs and pedestrians are narrower than a patch of the frame, so it is enlarged.
    configuration.set_backbone_defaults(
        config, {"size": 448, "crop": 112, "batch_size": 8, "min_crops": 132}
    )
    return config
