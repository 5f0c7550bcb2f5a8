"""Training the segmenter in one stage, which also learns the widths of its Gaussians."""

import math

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from imagine_jax.config_validation import Ranges, check_ranges
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.data.labelling.crops import augment_crop
from imagine_jax.data.labelling.feature_crops import augment_feature_crop
from imagine_jax.errors import InputError
from imagine_jax.inference.labelling.segmentation import count_max_superpixels
from imagine_jax.inference.stage_selection import LEARNED
from imagine_jax.io.labels.classes import Classes
from imagine_jax.io.labels.unknowns import check_unknown_option
from imagine_jax.models.segmenter import Segmenter, SegmenterInput
from imagine_jax.storage.backbones import NO_BACKBONE
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.label_loss import compute_cross_entropy
from imagine_jax.training.run import Run
from imagine_jax.training.supervised import Objective, train_supervised

_RANGES: Ranges = {
    "spare": (0, 0.9),
    "size": (8, 720),
    "crop": (16, 512),
    "min_crops": (1, math.inf),
    "network.width": (2, math.inf),
    "network.blocks": (0, 64),
    "network.kernels": (1, 16),
}


def validate_config(config: ConfigDict) -> None:
    """Raise `InputError` if `config` has a value with which a segmenter cannot train."""
    check_ranges(config, _RANGES)
    check_unknown_option(config.unknown)
    if len(config.network.kernels) != 2:
        raise InputError(
            f"--config.network.kernels is {config.network.kernels}; give two numbers, one for each"
            " inception module"
        )


def train_model(run: Run, dataset: DatasetSplits) -> SavedModel:
    """Train or resume the segmenter of `run` on `dataset`."""
    records, _, metadata = dataset.load_training_data()
    classes = Classes(**metadata["classes"])
    dtype = jnp.bfloat16 if run.config.bfloat16 else jnp.float32
    network = Segmenter(labels=len(classes.shares), dtype=dtype, **run.config.network)
    max_segments = count_max_superpixels(*records["image"].shape[1:3])

    def initialise_params(key: PRNGKeyArray, example: PyTree) -> dict[str, PyTree]:
        return {LEARNED: network.init(key, example[0], max_segments)["params"]}

    def compute_loss(params: PyTree, example: tuple[SegmenterInput, Array]) -> Array:
        inputs, labels = example
        logits = network.apply({"params": params[LEARNED]}, inputs, max_segments)
        return compute_cross_entropy(logits, labels, classes)  # type: ignore[arg-type]

    augment = augment_crop if run.config.backbone == NO_BACKBONE else augment_feature_crop
    return train_supervised(run, initialise_params, Objective(compute_loss, records, augment))
