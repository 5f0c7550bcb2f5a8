"""A recipe scaled for one GPU: `imagine train configs/gpu.py:RECIPE`. It is untuned."""

from ml_collections import ConfigDict

from imagine_jax import recipes
from imagine_jax.recipes import configuration


def get_config(recipe: str = "inpaint") -> ConfigDict:
    overrides = {
        "steps": 20000,
        "batch_size": 16,
        "bfloat16": True,
        "resident_mib": 4096,
        "log_every": 100,
        "save_every": 5000,
        "optimiser.learning_rate": 1e-3,
        "optimiser.warmup_steps": 200,
    }
    return configuration.scale_config(recipes.get_recipe(recipe).defaults(), 2, overrides)
