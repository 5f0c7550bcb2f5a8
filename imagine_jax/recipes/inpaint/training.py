"""Training an in-painting prior, whose model also stores memories as sources of texture."""

import numpy as np
from jaxtyping import UInt8

from imagine_jax.data.adversarial.problem import AdversarialProblem
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.records import Records
from imagine_jax.recipes.inpaint.predictor import MEMORIES_KEY
from imagine_jax.runtime.distributed import run_on_primary_process
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.adversarial import train_adversarial
from imagine_jax.training.run import Run

# Every save writes the memories, and every `apply` reads them.
_MAX_MEMORY_BYTES = 32 * 2**20


def train_model(run: Run, dataset: DatasetSplits[Records, AdversarialProblem]) -> SavedModel:
    """Train or resume `run` on `dataset`, and return its model."""
    texture = run.config.texture
    if texture.enabled and texture.memory_count:
        run_on_primary_process(
            lambda: run.set_data_arrays(
                {MEMORIES_KEY: _select_memories(dataset.train, texture.memory_count)}
            )
        )
    return train_adversarial(run, dataset)


def _select_memories(records: Records, max_count: int) -> UInt8[np.ndarray, "n size size c"]:
    """Return the 8-bit images of at most `max_count` evenly spaced `records`."""
    _, height, width, channel_count = records["image"].shape
    max_pixels = min(max_count * height * width, _MAX_MEMORY_BYTES // channel_count)
    images = records.subsample(max_pixels)["image"][:]
    return (images >> 8 * (images.itemsize - 1)).astype(np.uint8)
