"""Super-resolution. Apart from `RECIPE`, this is an ordinary config file for a custom `Task`."""

from functools import partial

from ml_collections import ConfigDict

from imagine_jax import renderers
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom

FACTOR = 4
TASK = Task((Layer("image", 3),), partial(renderers.downsample, factor=FACTOR), scale=FACTOR)


def get_config() -> ConfigDict:
    """Return the default config, for a directory of sharp photos."""
    config = custom.defaults(TASK)
    config.update(steps=4000, crop=24 * FACTOR, tile=128 * FACTOR)
    config.augment.quarter_turns = True
    # A single U-Net level, at the resolution of the input.
    config.generator.update(widths=(48,), patch=FACTOR, blocks=4)
    config.loss.adversarial = 1e-4
    return config


RECIPE = custom.create_recipe(
    "superres", "Enlarge images four times, having learned from sharp ones.", get_config
)
defaults = RECIPE.defaults
