"""The joint training step of the generator and the per-layer discriminators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from imagine_jax.imagination import losses
from imagine_jax.imagination.generator import Generator, crop_margin, derive_random_streams
from imagine_jax.imagination.losses import Scalar
from imagine_jax.imagination.task import (
    NO_PARAMETERS,
    Observation,
    Parameters,
    Size,
    simulate_measurements,
)
from imagine_jax.optimisers import update_moving_average
from imagine_jax.renderers import Layers, occlude

_MAX_GRADIENT_NORM = 1.0


class Batch(NamedTuple):
    """The data for one step. It contains the inputs' ground truth only in paired training.

    Attributes:
        inputs: Real observations.
        retrieved: One memory per layer for each input.
        rehearsed: Memories, sampled independently per layer, that are rendered to synthetic inputs.
            Their count is a multiple of the number of inputs. They exceed the synthetic inputs
            by the generator's `margin`.
        rehearsed_visible: The visibility mask of each synthetic input.
        parameters: The renderer's parameters for each of `inputs`, if the task has any. Those of
            the synthetic inputs are drawn in the step.
    """

    inputs: Observation
    retrieved: Layers
    rehearsed: Layers | None = None
    rehearsed_visible: Array | None = None
    parameters: Parameters = NO_PARAMETERS

    @property
    def layer_size(self) -> Size:
        """The height and the width of the layers of `inputs`."""
        _, height, width, _ = next(iter(self.retrieved.values())).shape
        return height, width


class State(NamedTuple):
    """The training state. Checkpoints store these field names.

    Attributes:
        step: The number of completed steps.
        params: The parameters of the `generator` and the `discriminators`.
        batch_stats: The generator's batch normalisation statistics.
        average: The exponential moving average of the generator's parameters.
        optimiser: The optimiser state.
    """

    step: Int[Array, ""]
    params: PyTree
    batch_stats: PyTree
    average: PyTree
    optimiser: optax.OptState

    @property
    def variables(self) -> PyTree:
        """The variables to pass to `Generator.apply` for inference."""
        return {"params": self.average, "batch_stats": self.batch_stats}


class LossWeights(NamedTuple):
    """The weights of the generator's loss terms. A term of weight 0 is not computed.

    Attributes:
        reconstruction: Weights the error of the rendered layers against the real input.
        adversarial: Weights the discriminators' score of the layers.
        rehearsal: Weights the error of the layers that are predicted from rendered memories.
        imitation: Weights the error against the retrieved memories, which is the paper's baseline.
            If `Batch.retrieved` holds the ground truth, it is supervised training.
    """

    reconstruction: float = 1.0
    adversarial: float = 0.0
    rehearsal: float = 0.0
    imitation: float = 0.0


def _interleave_batches(real: Array, synthetic: Array) -> Array:
    """Merge two batches so that every example stays on its device when the batch axis is sharded.

    Each example of `real` is followed by an equal number of examples of `synthetic`.
    """
    groups = [x.reshape(len(real), -1, *x.shape[1:]) for x in (real, synthetic)]
    return jax.lax.collapse(jnp.concatenate(groups, axis=1), 0, 2)


def _deinterleave_layers(layers: Layers, real_count: int) -> tuple[Layers, Layers]:
    """Invert `_interleave_batches`, returning the `real_count` real examples and the others."""
    if not real_count:
        return {}, layers
    groups = {name: x.reshape(real_count, -1, *x.shape[1:]) for name, x in layers.items()}
    return (
        {name: x[:, 0] for name, x in groups.items()},
        {name: jax.lax.collapse(x[:, 1:], 0, 2) for name, x in groups.items()},
    )


def apply_discriminator(
    discriminator: nn.Module, params: PyTree, layer: Array, key: PRNGKeyArray | None = None
) -> losses.PatchLogits:
    """Return the logits of `discriminator` with `params` for a batched `layer` in 0..1.

    It runs in training mode, since it has no running statistics. `key` seeds any dropout.
    """
    logits, _ = discriminator.apply(
        {"params": params},
        2 * layer - 1,
        train=True,
        mutable="batch_stats",
        rngs=derive_random_streams(key),
    )
    return jax.tree.leaves(logits)


@dataclass(frozen=True)
class Trainer:
    """The pure `init` and `step` of an adversarial imagination prior.

    Attributes:
        generator: The network to train, which holds the task.
        discriminator: Maps a batch of one layer, in -1..1, and `train` to an array of logits or a
            list of them. Each layer has separate parameters.
        optimiser: Updates all networks together, each with the gradient of its loss.
        weights: The weights of the generator's loss terms.
        average_decay: The decay of the generator's moving average; 0 keeps the latest parameters.
        rehearsal_loss: Compares one example's predicted layers with its memories, unless the task
            defines `loss`.
        noise: The initial standard deviation of the noise added to all discriminator inputs.
        noise_steps: The number of steps over which that noise decays linearly to 0.
        axis_name: Set it, here and on both networks, to run `step` under `jax.pmap`. Leave it unset
            under `jit` with a sharded batch.
    """

    generator: Generator
    discriminator: nn.Module
    optimiser: optax.GradientTransformation
    weights: LossWeights
    average_decay: float = 0.0
    rehearsal_loss: Callable[[Layers, Layers], Scalar] = losses.rehearsal_loss
    noise: float = 0.0
    noise_steps: int = 1
    axis_name: str | None = None

    def init(self, key: PRNGKeyArray, batch: Batch) -> State:
        """Initialise the training state from `key`, for batches with the shapes of `batch`."""
        generator_key, *keys = jax.random.split(key, 1 + len(batch.retrieved))

        def initialise(
            module: nn.Module, key: Array, *arguments: PyTree, **keywords: PyTree
        ) -> PyTree:
            return module.init(
                {"params": key, **derive_random_streams(key)}, *arguments, **keywords
            )

        variables = initialise(
            self.generator, generator_key, batch.inputs, batch.parameters, batch.layer_size
        )
        real_layers = batch.retrieved if self.weights.adversarial else {}
        params = {
            "generator": variables.get("params", {}),
            "discriminators": {
                name: initialise(self.discriminator, key, real_layers[name], train=True)["params"]
                for name, key in zip(sorted(real_layers), keys, strict=False)
            },
        }
        return State(
            step=jnp.zeros((), jnp.int32),
            params=params,
            batch_stats=variables.get("batch_stats", {}),
            average=jax.tree.map(jnp.copy, params["generator"]),
            optimiser=self.optimiser.init(params),
        )

    def step(
        self, state: State, batch: Batch, key: PRNGKeyArray
    ) -> tuple[State, Mapping[str, Scalar]]:
        """Update `state` on `batch`, and return the new state and the unweighted loss terms.

        `key` seeds the synthetic inputs, the networks, and the noise on the discriminator inputs.
        """
        if self.axis_name:
            key = jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))
        gradients, (terms, batch_stats) = jax.grad(self._compute_objective, has_aux=True)(
            state.params, state, batch, key
        )
        if self.axis_name:
            averaged = jax.lax.pmean((gradients, terms, batch_stats), self.axis_name)
            gradients, terms, batch_stats = averaged
        if self.generator.unrolling:
            # One ill-conditioned example would otherwise dominate the momentum for many steps.
            gradients = optax.projections.projection_l2_ball(gradients, _MAX_GRADIENT_NORM)
        updates, optimiser_state = self.optimiser.update(gradients, state.optimiser, state.params)
        params: PyTree = optax.apply_updates(state.params, updates)
        average = update_moving_average(
            state.average, params["generator"], state.step, self.average_decay
        )
        return State(state.step + 1, params, batch_stats, average, optimiser_state), terms

    def _compute_objective(
        self, params: PyTree, state: State, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[dict[str, Scalar], PyTree]]:
        """Return a sum whose gradient with respect to each network is that of its loss."""
        task, weights = self.generator.task, self.weights
        rehearsal_key, generator_key, discriminator_key = (
            jax.random.fold_in(key, index) for index in range(2**16, 2**16 + 3)
        )
        examples, real_count = (batch.inputs, batch.parameters), len(batch.inputs.image)
        if weights.rehearsal:
            if not (weights.reconstruction or weights.adversarial or weights.imitation):
                real_count = 0
            synthetic, memories = self._rehearse_memories(batch, rehearsal_key)
            examples = (
                jax.tree.map(_interleave_batches, examples, synthetic) if real_count else synthetic
            )
        unconstrained, updated_variables = self.generator.apply(
            {"params": params["generator"], "batch_stats": state.batch_stats},
            examples[0],
            train=True,
            parameters=examples[1],
            size=batch.layer_size,
            method="predict_unconstrained",
            mutable="batch_stats",
            rngs=derive_random_streams(generator_key),
        )
        constrained = self.generator.constrain_layers(unconstrained, *examples)
        from_inputs, from_memories = _deinterleave_layers(constrained, real_count)

        def compare_layers(default_loss: Callable[..., Scalar], *pair: Layers) -> Array:
            if task.loss:
                return jax.vmap(task.loss)(*pair)
            return jax.vmap(default_loss)(*map(task.normalise_layers, pair))

        terms = {}
        if weights.reconstruction:
            layers = (
                _deinterleave_layers(unconstrained, real_count)[0] if task.exact else from_inputs
            )
            rendered = task.map_function("render", batch.parameters, layers)
            # Within the margin, a rendering depends on layers beyond the edge.
            margin = min(self.generator.margin, (min(batch.layer_size) // task.scale - 1) // 2)
            compared = crop_margin((rendered, *batch.inputs), margin)
            terms["reconstruction"] = jax.vmap(losses.reconstruction_loss)(*compared)
        if weights.rehearsal:
            terms["rehearsal"] = compare_layers(self.rehearsal_loss, from_memories, memories)
        if weights.imitation:
            terms["imitation"] = compare_layers(losses.rehearsal_loss, from_inputs, batch.retrieved)
        if weights.adversarial:
            pair = task.normalise_layers(from_inputs), task.normalise_layers(batch.retrieved)
            noisy = self._add_instance_noise(pair, state.step, key)
            terms |= self._compute_gan_losses(
                params["discriminators"], *noisy, key=discriminator_key
            )
        terms = {name: jnp.mean(term) for name, term in terms.items()}
        factors = {**weights._asdict(), "discriminator": 1.0}
        objective = jnp.sum(jnp.stack([factors[name] * term for name, term in terms.items()]))
        return objective, (terms, updated_variables.get("batch_stats", {}))

    def _rehearse_memories(
        self, batch: Batch, key: PRNGKeyArray
    ) -> tuple[tuple[Observation, Parameters], Layers]:
        """Return the synthetic inputs of `batch` with their parameters, and their true layers."""
        memories, visible = batch.rehearsed, batch.rehearsed_visible
        if memories is None or visible is None:
            raise ValueError(
                f"weights.rehearsal is {self.weights.rehearsal}, so the batch must have"
                " `rehearsed` and `rehearsed_visible`"
            )
        task, margin = self.generator.task, self.generator.margin
        measurements, parameters = simulate_measurements(task, key, memories)
        observations = Observation(occlude(crop_margin(measurements, margin), visible), visible)
        return (observations, parameters), crop_margin(memories, margin * task.scale)

    def _add_instance_noise(self, layers: PyTree, step: Array, key: PRNGKeyArray) -> PyTree:
        """Add Gaussian noise to `layers`, which holds both predictions and memories.

        If only the memories were noisy, the generator would learn to reproduce the noise.
        """
        if not self.noise:
            return layers
        std = self.noise * jnp.maximum(1 - step / self.noise_steps, 0)
        return optax.tree.add_scale(layers, std, optax.tree.random_like(key, layers))

    def _compute_gan_losses(
        self, params: PyTree, predicted: Layers, retrieved: Layers, *, key: PRNGKeyArray
    ) -> dict[str, Array]:
        """Return the generator's and the discriminators' losses, each summed over the layers."""
        compute_logits = partial(apply_discriminator, self.discriminator, key=key)
        generator_loss = discriminator_loss = jnp.zeros(())
        for name, layer in predicted.items():
            # XLA merges the two forward passes over the predicted layer into one.
            generator_loss += jax.vmap(losses.adversarial_loss)(
                compute_logits(jax.lax.stop_gradient(params[name]), layer)
            )
            discriminator_loss += jax.vmap(losses.discriminator_loss)(
                compute_logits(params[name], retrieved[name]),
                compute_logits(params[name], jax.lax.stop_gradient(layer)),
            )
        return {"adversarial": generator_loss, "discriminator": discriminator_loss}
