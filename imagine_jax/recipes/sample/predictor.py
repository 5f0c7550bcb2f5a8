"""Predicting the posterior of a scene's parameters from an image."""

import threading
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import PRNGKeyArray

from imagine_jax.inference.predictor import Arrays, Predictor
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.inference.streaming import Auxiliary, ChunkStream
from imagine_jax.recipes.sample import codecs, serialisation
from imagine_jax.sampling import Sampler
from imagine_jax.sampling.summary import format_diagnostics
from imagine_jax.storage.saved_model import SavedModel

if TYPE_CHECKING:
    from imagine_jax.recipes.model import Model


def get_signature(model: SavedModel) -> Signature:
    """Return the signature of `model`, whose files are a trace, its plots and its intervals."""
    scene = serialisation.build_scene(model.config, serialisation.restore_proposal(model.arrays)[1])
    outputs = {"samples": codecs.TRACE, "plots": codecs.PLOTS, "intervals": codecs.INTERVALS}
    return Signature(
        {"image": Field(codecs.create_observation_codec(scene), rank=3)},
        {name: Field(codec) for name, codec in outputs.items()},
        sampling_error=(
            "each result of `sample` already holds posterior samples; to change their number, run"
            " `imagine train` again with --config.sampler.draws"
        ),
    )


def build_predictor(model: SavedModel) -> Predictor:
    """Return the predictor of `model`, whose outputs are the named draws and their diagnostics."""
    inference = serialisation.build_inference(model)
    lock = threading.Lock()  # The chains of one example already occupy all devices.

    def predict_example(inputs: Arrays, key: PRNGKeyArray) -> ChunkStream:
        with lock:
            result = inference.infer(inputs["image"], key)
        draws, diagnostics, _ = result.posterior
        is_converged = not diagnostics.problems
        outputs = {"samples": draws.position, "logdensity": draws.logdensity, **result.named_draws}
        outputs |= {"rendering": result.rendering, **result.surface}
        outputs |= {"converged": np.array(is_converged), **diagnostics._asdict()}
        stream = ChunkStream.from_arrays({name: np.asarray(x) for name, x in outputs.items()})
        auxiliary = Auxiliary((inference, result), format_diagnostics(diagnostics), is_converged)
        return stream._replace(auxiliary=auxiliary)

    return Predictor.without_network(predict_example)


def sampler_of(model: "Model") -> Sampler:
    """Return the `Sampler` of a loaded `model`, with its scene and proposal."""
    return serialisation.build_inference(model.saved).sampler
