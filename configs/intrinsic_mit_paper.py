"""Intrinsic images of the MIT objects with Tung and Fragkiadaki's networks, losses and optimiser.

Needs --config.data_dir. docs/reference/method.md lists our choices where the paper has none.
"""

from ml_collections import ConfigDict

from imagine_jax.recipes import intrinsic
from imagine_jax.recipes.adversarial_config import use_paper_recipe


def get_config() -> ConfigDict:
    config = intrinsic.defaults()
    config.update(benchmark="mit", plain=True, steps=1500, save_every=250, batch_size=4)
    config.update(size=112, crop=112)
    use_paper_recipe(config, widths=(8, 16, 32, 64), learning_rate=1e-4)
    config.retrieval.k = 1
    config.loss.update(reconstruction=0.1 * 112 * 112 * 3, adversarial=1.0)
    return config
