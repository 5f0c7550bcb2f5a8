"""In-painting MNIST with our best hyperparameters. Needs --config.data_dir."""

from ml_collections import ConfigDict

from imagine_jax.recipes import inpaint


def get_config() -> ConfigDict:
    return inpaint.get_mnist_config("mnist")
