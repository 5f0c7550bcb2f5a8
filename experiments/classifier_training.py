"""Training a pixel or image classifier with the shared training loop, without a workdir."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
from common import get_output_path
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.evaluation.evaluator import Curves, EvaluationResult, Scores
from imagine_jax.evaluation.gallery import build_gallery
from imagine_jax.evaluation.report import render_report
from imagine_jax.io.atomic import write_atomically
from imagine_jax.runtime.progress import create_progress_bar
from imagine_jax.training import loop
from imagine_jax.training.parameter_groups import GroupState, GroupTrainer

# The name of the only parameter group, which is also the name of its loss.
_GROUP = "classifier"
_SEED = 0


def train_classifier(
    network: nn.Module,
    sample_example: Callable[[PyTree, PRNGKeyArray], tuple[PyTree, Array]],
    arrays: PyTree,
    optimiser: optax.GradientTransformation,
    batch_size: int,
    step_count: int,
    output_period: int,
) -> Iterator[tuple[int, PyTree]]:
    """Minimise the cross-entropy of `network`, and yield the step and the variables periodically.

    Args:
        network: Maps one input to logits.
        sample_example: Returns a random input and its integer labels, given `arrays` and a key.
        arrays: The training data.
        optimiser: Updates the variables.
        batch_size: The number of examples in each step.
        step_count: The number of steps.
        output_period: The number of steps between outputs. An output also follows the last step.
    """
    trainer = GroupTrainer({_GROUP: optimiser}, average_decay=0)

    def sample_batch(arrays: PyTree, key: PRNGKeyArray) -> PyTree:
        return jax.vmap(sample_example, (None, 0))(arrays, jax.random.split(key, batch_size))

    def initialise_state(key: PRNGKeyArray, batch: PyTree) -> GroupState:
        return trainer.init({_GROUP: network.init(key, jax.tree.map(lambda x: x[0], batch[0]))})

    def compute_loss(params: PyTree, example: tuple[PyTree, Array]) -> Array:
        inputs, labels = example
        logits = network.apply(params[_GROUP], inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    train_step = partial(trainer.step, _GROUP, compute_loss)
    stage = loop.TrainingStage(step_count, arrays, sample_batch, train_step)
    pipeline = loop.build_pipeline(stage, _SEED, batch_size)
    state, steps = loop.create_state(initialise_state, pipeline), range(step_count)
    with create_progress_bar(type(network).__name__, "step", step_count) as bar:
        for output in loop.run_steps(train_step, pipeline, state, steps, bar, [output_period]):
            yield output.step, output.state.params[_GROUP]


def predict_labels(
    network: nn.Module, variables: PyTree, inputs: PyTree, batch_size: int
) -> np.ndarray:
    """Return the argmax of `network` with `variables` for `inputs`, `batch_size` at a time."""
    starts = range(0, len(jax.tree.leaves(inputs)[0]), batch_size)
    batches = (jax.tree.map(lambda x, i=i: x[i : i + batch_size], inputs) for i in starts)
    return np.concatenate([_predict_batch(network, variables, batch) for batch in batches])


@partial(jax.jit, static_argnums=0)
def _predict_batch(network: nn.Module, variables: PyTree, batch: PyTree) -> Array:
    return jax.vmap(partial(network.apply, variables))(batch).argmax(axis=-1)


def save_report(
    name: str, table: Mapping[str, Scores], curves: Curves, image_rows: Mapping[str, np.ndarray]
) -> None:
    """Write the scores in `table`, `curves` and `image_rows` to `name`.html below --out."""
    columns = [
        dict(zip(image_rows, x, strict=True)) for x in zip(*image_rows.values(), strict=True)
    ]
    *baselines, (model_label, scores) = table.items()
    gallery = build_gallery("Held-out examples", columns)
    result = EvaluationResult(scores, dict(baselines), [gallery], curves=curves)
    page = render_report({"recipe": name}, result, f'The column "model" is "{model_label}".')
    write_atomically(get_output_path(f"{name}.html"), page)
