"""In-painting MNIST with Tung and Fragkiadaki's networks, losses and optimiser.

Needs --config.data_dir. docs/reference/method.md lists our choices where the paper has none.
"""

from ml_collections import ConfigDict

from imagine_jax.recipes import inpaint
from imagine_jax.recipes.adversarial_config import use_paper_recipe


def get_config() -> ConfigDict:
    config = inpaint.get_mnist_config("mnist")
    config.steps = 8000
    config.batch_size = 16
    config.task.update(guess=False, constrain=False)
    use_paper_recipe(config, widths=(16, 32, 64), learning_rate=2e-4)
    config.generator.leak = 0.0
    config.discriminator.update(widths=(32,), depths=(1,), whole_image=True)
    config.loss.update(reconstruction=1.0, adversarial=0.02)
    return config
