"""Training an upsampler to invert the average pooling of depth maps or photos."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.image.resampling import fill_from_pyramid
from imagine_jax.inference.upsampling.masked_values import downsample_known
from imagine_jax.models.upsampler import UPSAMPLING, UpsamplerInput
from imagine_jax.recipes.upsample import augmentation as augmentation
from imagine_jax.recipes.upsample.dataset import is_depth_config
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.restoration import TrainingPair, train_restoration
from imagine_jax.training.run import Run


def train_model(run: Run, dataset: DatasetSplits) -> SavedModel:
    """Train or resume `run` on downsampled crops of `dataset`."""
    factor, is_depth = run.config.factor, is_depth_config(run.config)
    sample_crop = augmentation.sample_depth_crop if is_depth else augmentation.sample_colour_crop

    def make_pair(record: Array, key: PRNGKeyArray) -> TrainingPair:
        crop_key, hole_key = jax.random.split(key)
        truth, guide, region = sample_crop(record / 65535, run.config.crop * factor, crop_key)
        values, known = downsample_known(truth, region, factor)
        known &= augmentation.sample_known_mask(len(known), hole_key)
        inputs = UpsamplerInput(fill_from_pyramid(values, known), known, guide)
        return TrainingPair(inputs, truth, region & jnp.any(known))

    sigmas = (0.65, 22 / 255) if is_depth else (0.5, 12 / 255)
    records = dataset.load_training_data().arrays
    return train_restoration(run, UPSAMPLING, sigmas, records, make_pair)
