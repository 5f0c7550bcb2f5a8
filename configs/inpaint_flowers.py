"""In-painting the central 32x32 pixels of Oxford Flowers photos. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import inpaint


def get_config() -> ConfigDict:
    config = inpaint.defaults()
    config.benchmark = "flowers"
    config.steps = 8500
    config.drawn_hole_share = 0.0
    config.texture.enabled = False
    config.augment.update(turn_degrees=180.0, shift=0.17, zoom=0.25, tint=0.25)
    return config
