"""Separating chairs with Tung and Fragkiadaki's networks, losses, optimiser and pre-training.

Needs --config.data_dir. docs/reference/method.md lists our choices where the paper has none.
"""

from ml_collections import ConfigDict

from imagine_jax.recipes import layers
from imagine_jax.recipes.adversarial_config import use_paper_recipe


def get_config() -> ConfigDict:
    config = layers.chairs()
    config.update(plain=True, steps=3000, batch_size=8, rendered_pairs=200, pretrain_steps=2000)
    use_paper_recipe(config, widths=(16, 32, 64, 64), learning_rate=1e-4)
    config.loss.update(reconstruction=5.0, adversarial=1.0)
    return config
