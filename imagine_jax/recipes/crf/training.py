"""Tuning a Gaussian CRF on frozen unaries, and then learning its filters on fixed lattices.

Mean-field marginals are overconfident, so both losses learn a temperature, which changes no label.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from imagine_jax import bilateral
from imagine_jax.config_validation import Ranges, check_ranges
from imagine_jax.data.dataset import DatasetSplits
from imagine_jax.errors import InputError
from imagine_jax.inference.stage_selection import GAUSSIAN, LEARNED
from imagine_jax.io.labels.classes import Classes
from imagine_jax.io.labels.unknowns import check_unknown_option
from imagine_jax.models import crf
from imagine_jax.recipes.crf.dataset import COLUMNS, MAX_UNARY
from imagine_jax.recipes.crf.predictor import PREDICTION_RANGES
from imagine_jax.recipes.supervised_config import TUNING_RANGES
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.fixed_lattices import precompute_lattices
from imagine_jax.training.label_loss import compute_cross_entropy
from imagine_jax.training.run import Run
from imagine_jax.training.supervised import Objective, train_supervised

_RANGES: Ranges = {
    **PREDICTION_RANGES,
    **TUNING_RANGES,
    **dict.fromkeys(("spatial.weight", "bilateral.weight"), (0.001, 1e6)),
    "iterations": (1, 10),
    "points": (16, 2**22),
}


class _Points(NamedTuple):
    """A grid of an image's pixels. `positions_px` are scaled to an image of the median size."""

    positions_px: Float[Array, "n 2"]
    colours: Float[Array, "n 3"]
    unaries: Float[Array, "n labels"]
    labels: Int[Array, " n"]
    valid: Bool[Array, " n"]


def validate_config(config: ConfigDict) -> None:
    """Raise `InputError` if `config` has a value with which a CRF cannot train."""
    check_ranges(config, _RANGES)
    check_unknown_option(config.unknown)
    if bool(config.network) == bool(config.probabilities):
        raise InputError(
            "a CRF learns from one network's probabilities; set either --config.network=WORKDIR,"
            " of a `segment` run, or --config.probabilities=DIR. `imagine apply crf` needs no"
            " training"
        )


def train_model(run: Run, dataset: DatasetSplits) -> SavedModel:
    """Train or resume the CRF of `run` on `dataset`."""
    records, _, metadata = dataset.load_training_data()
    config, classes = run.config, Classes(**metadata["classes"])

    def initialise_params(key: PRNGKeyArray, example: _Points) -> dict[str, PyTree]:
        log_values = jnp.log(jnp.array(crf.GaussianParams.from_config(config)))
        offsets = crf.create_zero_offsets(config, len(classes.shares))
        return {
            GAUSSIAN: {"logs": log_values, "log_sharpness": jnp.full(1, -1, jnp.float32)},
            LEARNED: {**offsets, "log_sharpness": jnp.zeros(1)},
        }

    def compute_tuning_loss(params: PyTree, points: _Points) -> Array:
        gaussian = crf.GaussianParams.from_params(params)
        features = gaussian.compute_features(points.positions_px, points.colours)
        kernels = list(map(bilateral.feature_kernel, features, gaussian.weights))
        marginals = bilateral.mean_field(
            points.unaries, kernels, None, config.iterations, valid=points.valid
        )
        sharpness = jnp.exp(params[GAUSSIAN]["log_sharpness"])
        return compute_cross_entropy(sharpness * jnp.log(marginals + 1e-30), points.labels, classes)

    def compute_learned_loss(params: PyTree, example: PyTree) -> Array:
        lattices, (unaries, labels) = example
        terms = crf.build_learned_terms(config, params)
        logits = bilateral.learned_mean_field(unaries, lattices, terms)
        sharpness = jnp.exp(sum(group["log_sharpness"] for group in params.values()))
        return compute_cross_entropy(sharpness * logits, labels, classes)

    def build_learned_objective(params: PyTree) -> Objective:
        gaussian = crf.GaussianParams.from_params(params)

        def build_lattices(points: _Points, capacities: Sequence[int | None]) -> PyTree:
            features = gaussian.compute_features(points.positions_px, points.colours)
            lattices = crf.build_term_lattices(config, features, points.valid, capacities)
            return lattices, (points.unaries, points.labels)

        example_count = min(config.filter.examples, len(records["valid"]))
        examples = precompute_lattices(
            tuning, build_lattices, len(crf.TERMS), example_count, config
        )
        return Objective(compute_learned_loss, examples)

    tuning = Objective(compute_tuning_loss, records, _decode_points)
    return train_supervised(run, initialise_params, tuning, build_learned_objective)


def _decode_points(record: PyTree, _: PRNGKeyArray) -> _Points:
    positions, colours, unaries, labels, valid = (record[name] for name in COLUMNS)
    colours, unaries = colours / np.iinfo(colours.dtype).max, unaries * (MAX_UNARY / 255)
    return _Points(positions, colours, unaries, labels.astype(int) - 1, valid > 0)
