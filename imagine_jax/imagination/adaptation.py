"""Test-time adaptation: fine-tuning a trained generator on the input to be predicted."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jaxtyping import PyTree

from imagine_jax.imagination import losses
from imagine_jax.imagination.generator import Generator, derive_random_streams
from imagine_jax.imagination.task import NO_PARAMETERS, Observation, Parameters, Size
from imagine_jax.imagination.trainer import LossWeights, apply_discriminator


@dataclass(frozen=True)
class Adapter:
    """An optimiser of the reconstruction and adversarial losses, which need no ground truth.

    The trained discriminators supply the prior, so the memories are not needed. Their parameters
    are passed as `discriminator_params`, a mapping from layer name to parameter tree. The
    methods' `parameters` and `size` are those of `Generator`. A stochastic network uses fixed keys.

    Attributes:
        generator: The trained network, which holds the task.
        discriminator: The architecture of the trained discriminators.
        weights: The loss weights. Only `reconstruction` and `adversarial` are used.
        learning_rate: The learning rate of Adam.
    """

    generator: Generator
    discriminator: nn.Module
    weights: LossWeights
    learning_rate: float

    def compute_loss(
        self,
        variables: PyTree,
        discriminator_params: PyTree,
        observation: Observation,
        parameters: Parameters = NO_PARAMETERS,
        size: Size | None = None,
    ) -> losses.Scalar:
        """Return the weighted loss of the generator's `variables` on a batched `observation`."""
        unconstrained: PyTree = self.generator.apply(
            variables,
            observation,
            train=False,
            parameters=parameters,
            size=size,
            method="predict_unconstrained",
            rngs=derive_random_streams(None),
        )
        layers = self.generator.constrain_layers(unconstrained, observation, parameters)
        task = self.generator.task
        rendered = task.map_function("render", parameters, unconstrained if task.exact else layers)
        reconstruction = jax.vmap(losses.reconstruction_loss)(rendered, *observation)
        loss = self.weights.reconstruction * reconstruction
        normalised = task.normalise_layers(layers)
        for name, params in discriminator_params.items():
            logits = apply_discriminator(self.discriminator, params, normalised[name])
            loss += self.weights.adversarial * jax.vmap(losses.adversarial_loss)(logits)
        return jnp.mean(loss)

    def adapt(
        self,
        variables: PyTree,
        discriminator_params: PyTree,
        observation: Observation,
        steps: int,
        parameters: Parameters = NO_PARAMETERS,
        size: Size | None = None,
    ) -> PyTree:
        """Return the generator's `variables` after `steps` Adam updates on `observation`."""
        optimiser_state = optax.adam(self.learning_rate).init(variables["params"])
        for _ in range(steps):
            variables, optimiser_state = _update_variables(
                self,
                size,
                variables,
                optimiser_state,
                discriminator_params,
                observation,
                parameters,
            )
        return variables


@jax.jit(static_argnums=(0, 1))
def _update_variables(
    adapter: Adapter,
    size: Size | None,
    variables: PyTree,
    optimiser_state: PyTree,
    discriminator_params: PyTree,
    observation: Observation,
    parameters: Parameters,
) -> tuple[PyTree, PyTree]:
    gradients = jax.grad(adapter.compute_loss)(
        variables, discriminator_params, observation, parameters, size
    )
    optimiser = optax.adam(adapter.learning_rate)
    updates, optimiser_state = optimiser.update(gradients["params"], optimiser_state)
    params = optax.apply_updates(variables["params"], updates)
    return {**variables, "params": params}, optimiser_state
