"""Inferring a layered model's variables from an image or points, with saved forests."""

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from imagine_jax import messages
from imagine_jax.errors import InputError
from imagine_jax.inference.predictor import Arrays, Predictor
from imagine_jax.inference.probabilistic.faces import create_map_codec
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.inference.streaming import Auxiliary, ChunkStream
from imagine_jax.io.codecs import ARCHIVE, IMAGE_OR_ARRAY, create_point_codec
from imagine_jax.messages import Layered, Moments
from imagine_jax.messages.calibration import Marginals, calibrate_marginals
from imagine_jax.messages.consensus import Forests
from imagine_jax.messages.layered import Beliefs, compute_moments
from imagine_jax.recipes.consensus import serialisation
from imagine_jax.recipes.consensus.codecs import SUMMARY
from imagine_jax.recipes.consensus.specs import ModelOptions, get_spec
from imagine_jax.runtime.xla import with_full_precision
from imagine_jax.storage.saved_model import SavedModel

if TYPE_CHECKING:
    from imagine_jax.recipes.model import Model

# The metadata keys of the `ModelOptions` and the `CalibrationScales`.
OPTIONS_KEY, SCALES_KEY = "chosen", "widenings"


def get_signature(model: SavedModel) -> Signature:
    """Return the signature of `model`, whose input is `image` or `points`."""
    shape = model.metadata["shape"]
    inputs = (
        {"image": IMAGE_OR_ARRAY} if len(shape) == 3 else {"points": create_point_codec(shape[1])}
    )
    outputs = {"beliefs": ARCHIVE, "summary": SUMMARY}
    outputs |= {name: create_map_codec(name) for name in get_spec(model.config).map_names}
    return Signature(
        {name: Field(codec, rank=len(shape)) for name, codec in inputs.items()},
        {name: Field(codec) for name, codec in outputs.items()},
    )


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`.

    A face's maps have the size of the image in the outputs, and that of the model in the auxiliary
    result. They are resized lazily, since `apply` writes only the latter.
    """
    inference = ConsensusInference(model)

    def predict_example(inputs: Arrays, key: PRNGKeyArray) -> ChunkStream:
        (array,) = inputs.values()
        marginals = inference.validate_marginals(inference.infer_example(array))

        def generate_chunks() -> Iterator[tuple[slice, Marginals]]:
            yield np.s_[0:1], inference.spec.resize_maps(marginals, array.shape[:2])

        return ChunkStream(1, generate_chunks(), Auxiliary(marginals))

    return Predictor.without_network(predict_example)


@jax.jit(static_argnums=0)
def _predict_consensus(model: Layered, forests: Forests, observed: Array) -> Beliefs:
    return messages.over_problems(partial(messages.predict, model, forests), observed)


@jax.jit(static_argnums=(0, 1))
def _infer_moments(
    model: Layered, options: ModelOptions, observed: Array, consensus: Beliefs
) -> dict[str, Moments]:
    """Return the marginal moments of each variable and derived quantity."""

    def infer_problem(problem: Array, initial: Beliefs) -> dict[str, Moments]:
        is_kept = options.message == "kept"
        beliefs = messages.infer(model, problem, initial, options.iterations, is_kept)
        marginals = {name: belief.marginals for name, belief in beliefs.items()}
        derived = with_full_precision(model.derived)(compute_moments(beliefs), problem)
        return {**marginals, **derived}

    return messages.over_problems(infer_problem, observed, consensus)


class ConsensusInference:
    """Consensus message passing with the config and forests of a saved model.

    Attributes:
        config: The config of the run.
        spec: The functions that are particular to its layered model.
        options: The config values whose defaults depend on that model.
        forests: The argument of `messages.predict`.
        shape: The shape of one observation.
    """

    def __init__(self, saved: SavedModel) -> None:
        self.config, self.spec = saved.config, get_spec(saved.config)
        self.options = ModelOptions(**saved.metadata[OPTIONS_KEY])
        forests, priors = serialisation.restore_forests(saved.arrays)
        self.forests = jax.device_put(forests)
        self.shape: tuple[int, ...] = tuple(saved.metadata["shape"])
        self._build_model = cache(partial(self.spec.build_model, self.config, self.options, priors))
        self._calibration_scales = saved.metadata[SCALES_KEY]

    @property
    def model(self) -> Layered:
        """The layered model, which is built on first use."""
        return self._build_model(0)

    def batch(self, observed: Float[np.ndarray, "problems ..."]) -> Marginals:
        """Return each quantity's mean and calibrated standard deviation for a batch.

        Each problem in `observed` must have the model's `shape`.
        """
        return self.solve(observed)[0]

    def solve(self, observed: Float[np.ndarray, "problems ..."]) -> tuple[Marginals, Beliefs]:
        """Return the result of `batch` for `observed`, and the consensus that it started from."""
        observed, model = np.asarray(observed, np.float32), self.model
        if not observed.size:
            raise InputError(f"`observed` is empty, with shape {observed.shape}; pass a problem")
        if self.spec.has_any_point_count and observed.shape[2:] == self.shape[1:]:
            model = self._build_model(observed.shape[1])
        elif observed.shape[1:] != self.shape:
            raise InputError(f"a problem has shape {observed.shape[1:]}; pass it as {self.shape}")
        problems = jnp.asarray(observed)
        consensus = _predict_consensus(model, self.forests, problems)
        moments = jax.device_get(_infer_moments(model, self.options, problems, consensus))
        moments |= self.spec.derive_moments(moments)
        return calibrate_marginals(moments, self._calibration_scales), consensus

    def infer_example(self, array: np.ndarray) -> Marginals:
        """Validate a user's `array`, and return its marginals. Maps have the model's size."""
        observed = self.spec.preprocess(array, self.shape, self.config, self.options)
        if np.isnan(observed).all():
            raise InputError(
                f"`{'image' if len(self.shape) == 3 else 'points'}` with shape {array.shape} has no"
                " valid values: all are NaN or transparent"
            )
        marginals = {name: x[0, ...] for name, x in self.batch(observed[None]).items()}
        return self.spec.crop_padding(marginals, array)

    def validate_marginals(self, marginals: Marginals) -> Marginals:
        """Return `marginals`, or raise `InputError` if they show that the model does not apply."""
        self.spec.validate_marginals(marginals)
        for name in (name for name, x in marginals.items() if not np.isfinite(x).all()):
            raise InputError(f"the belief in {name} is not finite; check the units, and for NaN")
        return marginals


def inference_of(model: "Model") -> ConsensusInference:
    """Return the `ConsensusInference` of a loaded `model`, for batches and for its forests."""
    return ConsensusInference(model.saved)
