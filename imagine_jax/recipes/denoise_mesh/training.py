"""Training a denoiser on clean meshes with Gaussian noise added to each coordinate."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.models.mesh_denoiser import MESH_DENOISING, Surface
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.restoration import TrainingPair, train_restoration
from imagine_jax.training.run import Run

# Noise of standard deviation s changes a mean edge length of 1 to about sqrt(1 + this * s^2).
_EDGE_GROWTH = 4.4


def train_model(run: Run, dataset: DatasetSplits) -> SavedModel:
    """Train or resume `run` on noisy patches of `dataset`."""
    std_range = run.config.noise.least_edges, run.config.noise.most_edges

    def make_pair(record: Surface, key: PRNGKeyArray) -> TrainingPair:
        rotation_key, stretch_key, scale_key, std_key, noise_key = jax.random.split(key, 5)
        valid = record.valid > 0
        # Random scaling, of each axis and of all, lets a model generalise from few meshes.
        gains = jnp.exp(jax.random.uniform(stretch_key, (3,), minval=-0.3, maxval=0.3))
        gains *= jnp.exp(jax.random.uniform(scale_key, minval=-0.8, maxval=0.6))
        clean = (record.vertices * gains) @ jax.random.orthogonal(rotation_key, 3)
        std = jax.random.uniform(std_key, (), jnp.float32, *std_range)
        noisy = clean + std * jax.random.normal(noise_key, clean.shape) * valid[:, None]
        # At inference, the unit is the mean edge length of the noisy mesh.
        unit = jnp.sqrt(1 + _EDGE_GROWTH * std**2)
        inputs = Surface(noisy / unit, record.faces, valid)
        return TrainingPair(inputs, clean / unit, valid[:, None])

    records = dataset.load_training_data().arrays
    return train_restoration(run, MESH_DENOISING, (2.0, 0.5), records, make_pair)
