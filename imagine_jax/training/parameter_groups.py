"""Gradient descent on one named group of parameters at a time."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.optimisers import update_moving_average
from imagine_jax.training.loop import Metrics


class GroupState(NamedTuple):
    """A training state with one entry for each group. Checkpoints store the field names.

    Attributes:
        steps: The number of updates so far.
        params: The parameters.
        average: Their moving average, which is saved as the model.
        moments: The optimiser state.
    """

    steps: dict[str, Array]
    params: dict[str, PyTree]
    average: dict[str, PyTree]
    moments: dict[str, PyTree]


class GroupTrainer(NamedTuple):
    """An optimiser for each group of parameters, and the decay of their moving average."""

    optimisers: Mapping[str, optax.GradientTransformation]
    average_decay: float

    def init(self, params: dict[str, PyTree]) -> GroupState:
        """Return the initial state for `params`, which maps each group to its parameters."""
        optimiser_states = {name: self.optimisers[name].init(x) for name, x in params.items()}
        return GroupState({name: jnp.int32(0) for name in params}, params, params, optimiser_states)

    def step(
        self,
        group: str,
        compute_loss: Callable[[PyTree, PyTree], Array],
        state: GroupState,
        batch: PyTree,
        key: PRNGKeyArray,
    ) -> tuple[GroupState, Metrics]:
        """Update `group` in `state` to lower the mean of `compute_loss(params, example)`.

        The loss receives the moving averages of the other groups. `key` is unused.
        """

        def compute_batch_loss(params: PyTree) -> Array:
            return jax.vmap(compute_loss, (None, 0))({**state.average, group: params}, batch).mean()

        step, params, average, optimiser_state = (field[group] for field in state)
        loss, gradients = jax.value_and_grad(compute_batch_loss)(params)
        updates, optimiser_state = self.optimisers[group].update(gradients, optimiser_state, params)
        params = optax.apply_updates(params, updates)
        average = update_moving_average(average, params, step, self.average_decay)
        entries = zip(state, (step + 1, params, average, optimiser_state), strict=True)
        return GroupState(*({**field, group: entry} for field, entry in entries)), {group: loss}
