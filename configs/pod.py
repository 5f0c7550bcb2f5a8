"""A recipe scaled for 8 to 256 chips: `imagine train configs/pod.py:RECIPE`. Run only on CPUs.

docs/how-to/pods.md derives the batch size of 8 per chip.
"""

import jax
from ml_collections import ConfigDict

from imagine_jax import recipes
from imagine_jax.recipes import configuration


def get_config(recipe: str = "inpaint") -> ConfigDict:
    overrides = {
        "steps": 50000,
        "batch_size": 8 * jax.device_count(),
        "bfloat16": True,
        "resident_mib": 8192,
        "log_every": 200,
        "save_every": 5000,
        "optimiser.learning_rate": 1e-3,
        "optimiser.warmup_steps": 1000,
    }
    return configuration.scale_config(recipes.get_recipe(recipe).defaults(), 4, overrides)
