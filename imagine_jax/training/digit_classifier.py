"""Training the small CNN that scores whether an in-painted digit keeps its class."""

from collections.abc import Callable

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from imagine_jax.data.benchmarks import mnist
from imagine_jax.data.records import Records
from imagine_jax.errors import InputError
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.nets import Classifier
from imagine_jax.runtime.progress import create_progress_bar
from imagine_jax.storage.archive import FileFormat, read_archive, write_archive
from imagine_jax.storage.cache import open_entry
from imagine_jax.storage.saved_model import flatten_arrays, unflatten_arrays
from imagine_jax.training import loop

_NETWORK = Classifier(mnist.CLASS_COUNT)
_STEPS = 800
_BATCH_SIZE = 64
# Raise the version when the network or its training changes.
_FORMAT = FileFormat("digit classifier", 1)


def load_digit_classifier(
    memory: Records,
) -> Callable[[Float[np.ndarray, "n h w 1"]], Int[np.ndarray, " n"]]:
    """Return a classifier trained on the digits in `memory`. It is cached, so runs share it."""
    path = open_entry("classifiers", memory.fingerprint) / f"{_FORMAT.version}.npz"
    try:
        arrays = read_archive(path, _FORMAT)[1]
    except (FileNotFoundError, InputError):
        write_archive(path, _FORMAT, {}, arrays := flatten_arrays(_train_classifier(memory)))
    variables, compute_logits = unflatten_arrays(arrays), jax.jit(_NETWORK.apply)
    return lambda images: np.argmax(compute_logits(variables, images), axis=-1)


def _train_classifier(memory: Records) -> PyTree:
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, _STEPS))

    def sample_batch(arrays: PyTree, key: PRNGKeyArray) -> PyTree:
        indices = jax.random.randint(key, (_BATCH_SIZE,), 0, len(memory))
        return [array[indices] for array in arrays]

    def initialise_state(key: PRNGKeyArray, batch: PyTree) -> TrainState:
        return TrainState.create(apply_fn=None, params=_NETWORK.init(key, batch[0]), tx=optimiser)

    def compute_loss(variables: PyTree, images: Array, labels: Array) -> Array:
        logits: PyTree = _NETWORK.apply(variables, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def train_step(
        state: TrainState, batch: PyTree, _: PRNGKeyArray
    ) -> tuple[PyTree, loop.Metrics]:
        loss, gradients = jax.value_and_grad(compute_loss)(state.params, *batch)
        return state.apply_gradients(grads=gradients), {"classifier": loss}

    arrays = [dequantise_image(memory["image"]), memory["label"]]
    stage = loop.TrainingStage(_STEPS, arrays, sample_batch, train_step)
    # A batch size of 1 selects one device, so the classifier does not depend on the device count.
    pipeline = loop.build_pipeline(stage, seed=0, batch_size=1)
    state = loop.create_state(initialise_state, pipeline)
    with create_progress_bar("Digit classifier", "step", _STEPS) as bar:
        (output,) = loop.run_steps(train_step, pipeline, state, range(_STEPS), bar)
    return output.state.params
