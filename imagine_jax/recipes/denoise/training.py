"""Training a denoiser on clean photos with added Gaussian noise."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from imagine_jax.data.augmentation import tint_image
from imagine_jax.data.crops import sample_crop
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.models.denoiser import DENOISING
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.restoration import TrainingPair, train_restoration
from imagine_jax.training.run import Run

# This fraction of a colour model's examples is grey, so that it also denoises grey photos.
_GREY_PROBABILITY = 0.125


def train_model(run: Run, dataset: DatasetSplits) -> SavedModel:
    """Train or resume `run` on noisy crops of `dataset`, clipped to 0..1 as in a file."""
    std_range = run.config.noise.least_levels / 255, run.config.noise.most_levels / 255

    def make_pair(record: Array, key: PRNGKeyArray) -> TrainingPair:
        crop_key, tint_key, std_key, noise_key, grey_key = jax.random.split(key, 5)
        image = record / np.iinfo(record.dtype).max
        clean = tint_image(sample_crop(image, run.config.crop, crop_key), tint_key)
        std = jax.random.uniform(std_key, (), jnp.float32, *std_range)
        noise = std * jax.random.normal(noise_key, clean.shape)
        is_grey = jax.random.bernoulli(grey_key, _GREY_PROBABILITY)
        clean, noise = (jnp.where(is_grey, x[..., -1:], x) for x in (clean, noise))
        return TrainingPair((clean + noise).clip(0, 1), clean, jnp.ones_like(clean[..., :1], bool))

    sigmas, records = (2.0, sum(std_range) + 1 / 255), dataset.load_training_data().arrays
    return train_restoration(run, DENOISING, sigmas, records, make_pair)
