"""The network that maps an observation to the layers of a task."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, PRNGKeyArray, PyTree

from imagine_jax.imagination import consistency
from imagine_jax.imagination.consistency import split_layers
from imagine_jax.imagination.first_guess import solve_with_sparsity
from imagine_jax.imagination.shrinkage import ShrinkageNet, StepInputs
from imagine_jax.imagination.task import NO_PARAMETERS, Observation, Parameters, Size, Task
from imagine_jax.imagination.unrolling import Unrolling, run_unrolled
from imagine_jax.renderers import Layers

RANDOM_STREAMS = "dropout", "noise"


def derive_random_streams(key: PRNGKeyArray | None) -> dict[str, PRNGKeyArray]:
    """Return a key for each of a module's `RANDOM_STREAMS`, from `key` or else from a fixed one."""
    key = jax.random.key(0) if key is None else key
    return {name: jax.random.fold_in(key, 2**16 + i) for i, name in enumerate(RANDOM_STREAMS)}


def crop_margin(images: PyTree, margin: int) -> PyTree:
    """Remove `margin` pixels from each side of each batch in `images`."""
    inner = slice(margin, -margin)
    return jax.tree.map(lambda x: x[:, inner, inner], images) if margin else images


@jax.custom_gradient
def _clip_with_inward_gradient(x: Array) -> tuple[Array, object]:
    """Clip `x` to 0..1, but keep the gradient wherever descent moves `x` back into that range.

    With a sigmoid or a plain clip, a network whose output saturates at black never recovers.
    """
    clipped = jnp.clip(x, 0, 1)
    return clipped, lambda gradient: jnp.where(gradient * (x - clipped) >= 0, gradient, 0)


def _upsample_nearest(images: Array, factor: int) -> Array:
    return images.repeat(factor, axis=1).repeat(factor, axis=2)


class Generator(nn.Module):
    """A network that predicts the layers of a batch of observations.

    Its methods take the batched `parameters` of a task that has any. They need the `size` of the
    layers unless that is the task's `scale` times the size of the observations.

    Attributes:
        task: The task, which defines the layers.
        unet: Maps a batch of features and `train` to a correction of the layers, in 0..1 units:
            a list with an array for each layer, or one array with the channels of all. With
            `unrolling`, it may be a `ShrinkageNet`, and its unit is the expected error.
        sigmoid: If true, bound the layers with a sigmoid instead of clipping. It needs batch norm.
        refiner: The second network, for a task with `refine`. It has one output for each layer that
            `refine` returns, in alphabetical order.
        unrolling: If set, `unet` alternates with data-consistency steps. Otherwise it runs once, on
            the input image, and corrects the task's `guess` or the middle of each layer's range.
        margin: With `unrolling` and a local renderer, the number of pixels beyond each side of an
            observation that affect it. They are estimated too, so no boundary rule is assumed.
    """

    task: Task
    unet: nn.Module
    sigmoid: bool = False
    refiner: nn.Module | None = None
    unrolling: Unrolling | None = None
    margin: int = 0

    @nn.compact
    def predict_unconstrained(
        self,
        observation: Observation,
        train: bool,
        parameters: Parameters = NO_PARAMETERS,
        size: Size | None = None,
    ) -> Layers:
        """Return the layers of `observation` before `Task.constrain`; `train` selects the mode."""
        task = self.task
        if self.unrolling:
            problems, estimate = self._solve_first_guess(observation, parameters, size, train)
            estimate = run_unrolled(
                task,
                partial(self._correct_estimate, train=train),
                self.param("step_weights", nn.initializers.zeros, (self.unrolling.steps, 3)),
                problems,
                estimate,
                task.features and task.map_function("features", parameters, problems.observation),
                self.unrolling.iterations,
            )
            layers = self._convert_to_layers(self._bound_values(estimate))
        else:
            guess = task.map_function("guess", parameters, observation) if task.guess else {}
            residuals = self.unet(self._compute_features(observation, parameters), train=train)
            layers = self._add_residuals([x.name for x in task.layers], guess, residuals)
        if task.refine and self.refiner:
            frozen = jax.lax.stop_gradient(layers)
            features, guess = task.map_function("refine", parameters, frozen, observation)
            residuals = self.refiner(features, train=train)
            layers = {**layers, **self._add_residuals(sorted(guess), guess, residuals)}
        return layers

    @nn.nowrap
    def compute_first_guess(
        self,
        observation: Observation,
        parameters: Parameters = NO_PARAMETERS,
        size: Size | None = None,
    ) -> Layers:
        """Return the layers of `observation` that the network corrects. It uses no network."""
        if not (self.unrolling and self.unrolling.steps):
            task = self.task
            height, width = size or (task.scale * n for n in observation.image.shape[1:3])
            shape = len(observation.image), height, width
            middle = {x.name: jnp.full((*shape, x.channels), 0.5) for x in task.layers}
            guess = task.map_function("guess", parameters, observation) if task.guess else {}
            return {**task.denormalise_layers(middle), **guess}
        _, estimate = self._solve_first_guess(observation, parameters, size, train=False)
        return self._convert_to_layers(estimate.clip(0, 1))

    @nn.nowrap
    def _convert_to_layers(self, estimate: Array) -> Layers:
        estimate = crop_margin(estimate, self.margin * self.task.scale)
        return self.task.denormalise_layers(split_layers(self.task, estimate))

    @nn.nowrap
    def _correct_estimate(self, inputs: StepInputs, train: bool) -> Array:
        if isinstance(self.unet, ShrinkageNet):
            return self.unet(inputs, train)
        return jnp.concatenate(jax.tree.leaves(self.unet(inputs.concatenate(), train=train)), -1)

    @nn.nowrap
    def _solve_first_guess(
        self, observation: Observation, parameters: Parameters, size: Size | None, train: bool
    ) -> tuple[consistency.Problem, Array]:
        """Return the problem and the first guess of each example, both extended by `margin`."""
        scale = self.task.scale
        size = size or (scale * observation.image.shape[1], scale * observation.image.shape[2])
        size = size[0] + 2 * scale * self.margin, size[1] + 2 * scale * self.margin
        build = partial(consistency.build_problem, self.task, size=size, margin=self.margin)
        problems = jax.vmap(build)(observation, parameters)
        assert self.unrolling
        iteration_count = self.unrolling.guess_iterations
        if train:
            iteration_count = min(iteration_count, self.unrolling.training_guess_iterations)
        solve = partial(solve_with_sparsity, self.task, iteration_count=iteration_count)
        return jax.vmap(solve)(problems)

    @nn.nowrap
    def _compute_features(self, observation: Observation, parameters: Parameters) -> Array:
        task = self.task
        features = (
            task.map_function("features", parameters, observation)
            if task.features
            else _upsample_nearest(2 * observation.image - 1, task.scale)
        )
        if task.measurement:
            return features
        hole = _upsample_nearest(~observation.visible, task.scale)
        return jnp.concatenate([features, hole], axis=-1)

    @nn.nowrap
    def _bound_values(self, x: Array) -> Array:
        return nn.sigmoid(x - 0.5) if self.sigmoid else _clip_with_inward_gradient(x)

    @nn.nowrap
    def _add_residuals(
        self, names: list[str], guess: Layers, residuals: list[Array] | Array
    ) -> Layers:
        if not isinstance(residuals, list | tuple):
            residuals = list(split_layers(self.task, residuals).values())
        guess = self.task.normalise_layers(guess)
        pairs = zip(names, residuals, strict=True)
        layers = {name: self._bound_values(guess.get(name, 0.5) + x) for name, x in pairs}
        return self.task.denormalise_layers(layers)

    @nn.nowrap
    def constrain_layers(
        self, layers: Layers, observation: Observation, parameters: Parameters = NO_PARAMETERS
    ) -> Layers:
        """Apply any `Task.constrain` to batched `layers`, their `observation` and `parameters`."""
        if not self.task.constrain:
            return layers
        constrained: Layers = self.task.map_function("constrain", parameters, layers, observation)
        return constrained

    def __call__(
        self,
        observation: Observation,
        parameters: Parameters = NO_PARAMETERS,
        size: Size | None = None,
    ) -> Layers:
        """Return the layers of `observation` in inference mode, independently for each example."""
        layers = self.predict_unconstrained(observation, False, parameters, size)
        return self.constrain_layers(layers, observation, parameters)
