"""Training figure-ground separation: a decoder on a backbone, or the adversarial networks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.data.adversarial.composites import CompositeSettings
from imagine_jax.data.adversarial.cutouts import ObjectPlacement
from imagine_jax.data.adversarial.example_pool import PoolSettings, build_example_pool
from imagine_jax.data.augmentation import Augmentation
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.inference.stage_selection import LEARNED
from imagine_jax.saliency.decoder import Decoder, DecoderInput, compute_mask_loss
from imagine_jax.storage.backbones import load_model_backbone
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.adversarial import train_adversarial
from imagine_jax.training.run import Run
from imagine_jax.training.supervised import Objective, train_supervised

Example = tuple[DecoderInput, Array]


def train_model(run: Run, dataset: DatasetSplits) -> SavedModel:
    """Train or resume `run` on `dataset`, and return its model."""
    config = run.config
    if not (backbone := load_model_backbone(run.stored_config, run.metadata)):
        return train_adversarial(run, dataset)
    limits = CompositeSettings(ObjectPlacement(**config.object), Augmentation(**config.augment))
    neighbour_count = 0 if config.retrieval.random else config.retrieval.k
    settings = PoolSettings(config.composites, config.seed, neighbour_count, limits)
    records = build_example_pool(dataset.load_training_data().arrays, backbone, settings)
    decoder = Decoder(**config.decoder)

    def initialise_params(key: PRNGKeyArray, example: Example) -> dict[str, PyTree]:
        return {LEARNED: decoder.init(key, example[0])["params"]}

    def compute_loss(params: PyTree, example: Example) -> Array:
        logits: PyTree = decoder.apply({"params": params[LEARNED]}, example[0])
        return compute_mask_loss(logits, example[1])

    objective = Objective(compute_loss, records, _convert_record)
    return train_supervised(run, initialise_params, objective)


def _convert_record(record: PyTree, key: PRNGKeyArray) -> Example:
    image, alpha = (record[name].astype(jnp.float32) / 255 for name in ("image", "alpha"))
    # The untrained estimate is more accurate on composites than on photos, so half omit it.
    saliency = record["saliency"] * jax.random.bernoulli(key)
    return DecoderInput(image, record["patches"], saliency), alpha[..., 0]
