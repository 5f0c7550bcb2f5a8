"""Vectorised MCMC chains for a batch of images, sharded over this process's devices."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.base import SamplingAlgorithm
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from imagine_jax.sampling.priors import Prior

# During tuning, a local move adds this times its acceptance error to its log step size.
_ADAPTATION_RATE = 0.25
_MAX_STEP_SIZE = 2.0
# With a bounded number of steps per call, runs of any length share one compiled program, and can
# be interrupted.
_STEPS_PER_CALL = 50


class Kernel(NamedTuple):
    """A factory of sampling algorithms, with its settings for step-size tuning.

    Attributes:
        build: Maps one image's data, each move's step size and the chain's index to an algorithm.
        moves: The number of moves in a step.
        acceptance: The target acceptance rate of local moves.
        first_step: The step size before tuning.
    """

    build: Callable[[PyTree, Float[Array, " moves"], Int[Array, ""]], SamplingAlgorithm]
    moves: int = 1
    acceptance: float = 0.25
    first_step: float = 0.3


class ChainState(NamedTuple):
    """The state that a chain carries between steps."""

    chain_index: Int[Array, ""]
    key: PRNGKeyArray
    kernel_state: PyTree
    log_step_sizes: Float[Array, " moves"]


class Draws(NamedTuple):
    """The record of a chain, with an entry for each step.

    Attributes:
        position: The position after the step.
        logdensity: The target's log density there.
        acceptance: The fraction of the step's moves that were accepted.
        evaluations: The number of evaluations of the target density.
    """

    position: Float[np.ndarray, "... steps d"]
    logdensity: Float[np.ndarray, "... steps"]
    acceptance: Float[np.ndarray, "... steps"]
    evaluations: Int[np.ndarray, "... steps"]


def _map_over_chains(
    function: Callable[[PyTree, PyTree], PyTree], data: PyTree, chains: PyTree
) -> PyTree:
    """Vectorise `function(image_data, chain)` over all images and their chains."""
    map_image = jax.vmap(function, (None, 0))
    if len(jax.tree.leaves(chains)[0]) > 1:
        return jax.vmap(map_image)(data, chains)
    # For a single image, avoid the second `vmap`, which traces every loop and branch again.
    return jax.tree.map(lambda x: x[None], map_image(*jax.tree.map(lambda x: x[0], (data, chains))))


@partial(jax.jit, static_argnums=(0, 1))
def _initialise_chains(
    kernel: Kernel, prior: Prior, data: PyTree, keys: PRNGKeyArray, starts: Array | None
) -> ChainState:
    def init(data: PyTree, inputs: tuple[Array, PRNGKeyArray, Array | None]) -> ChainState:
        chain_index, key, position = inputs
        position_key, chain_key = jax.random.split(key)
        log_step_sizes = jnp.full(kernel.moves, math.log(kernel.first_step), jnp.float32)
        algorithm = kernel.build(data, jnp.exp(log_step_sizes), chain_index)
        kernel_state = algorithm.init(prior.sample(position_key) if position is None else position)
        return ChainState(chain_index, chain_key, kernel_state, log_step_sizes)

    return _map_over_chains(init, data, (jnp.indices(keys.shape)[1], keys, starts))


@partial(jax.jit, static_argnums=0)
def _advance_chains(
    kernel: Kernel, data: PyTree, chains: ChainState, step_count: Array, adaptation_rate: Array
) -> tuple[ChainState, Draws]:
    """Run `step_count` steps. The returned draws are zero-padded to `_STEPS_PER_CALL`."""

    def step(data: PyTree, chain: ChainState) -> tuple[ChainState, Draws]:
        next_key, step_key = jax.random.split(chain.key)
        algorithm = kernel.build(data, jnp.exp(chain.log_step_sizes), chain.chain_index)
        state, info = algorithm.step(step_key, chain.kernel_state)
        update = adaptation_rate * info.is_local * (info.acceptance_rate - kernel.acceptance)
        log_step_sizes = jnp.minimum(chain.log_step_sizes + update, math.log(_MAX_STEP_SIZE))
        record = state.position, state.logdensity, info.is_accepted.mean(), info.evaluations.sum()
        return ChainState(chain.chain_index, next_key, state, log_step_sizes), Draws(*record)

    def record_step(index: Array, carry: tuple[ChainState, Draws]) -> tuple[ChainState, Draws]:
        chains, draws = carry
        chains, draw = _map_over_chains(step, data, chains)
        return chains, jax.tree.map(lambda buffer, x: buffer.at[:, :, index].set(x), draws, draw)

    zeros = jnp.zeros((*chains.log_step_sizes.shape[:2], _STEPS_PER_CALL))
    positions = jnp.zeros((*zeros.shape, chains.kernel_state.position.shape[-1]))
    buffers = positions, zeros, zeros, zeros.astype(jnp.int32)
    return lax.fori_loop(0, step_count, record_step, (chains, Draws(*buffers)))  # type: ignore[arg-type]


class Chains:
    """A stateful batch of chains, whose results have the axes (images, chains, steps, ...).

    Args:
        kernel: The algorithm's factory. Reuse the object, since each new one is compiled.
        prior: The distribution of the initial positions, if `starts` is None.
        data: The first argument of `kernel.build`, with a leading image axis.
        keys: A key for each image and chain. Each chain depends only on its key.
        starts: An initial position for each image and chain.
    """

    def __init__(
        self,
        kernel: Kernel,
        prior: Prior,
        data: PyTree,
        keys: PRNGKeyArray,
        starts: Float[np.ndarray, "images chains d"] | None = None,
    ) -> None:
        devices = np.array(jax.local_devices())
        image_shards = math.gcd(keys.shape[0], len(devices))
        chain_shards = math.gcd(keys.shape[1], len(devices) // image_shards)
        device_grid = devices[: image_shards * chain_shards].reshape(image_shards, chain_shards)
        mesh = Mesh(device_grid, ("images", "chains"))
        self._kernel, self._sharding = kernel, NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
        self.set_data(data)
        keys, starts = jax.device_put((keys, starts), self._sharding)
        self._state = _initialise_chains(kernel, prior, self._data, keys, starts)

    def set_data(self, data: PyTree) -> None:
        """Replace the kernel's `data`, such as its proposal. The target must not change."""
        sharding = NamedSharding(self._sharding.mesh, PartitionSpec("images"))
        self._data = jax.device_put(data, sharding)

    def run(self, steps: int, tune: bool = False, thin: int = 1) -> Draws:
        """Advance the chains by `steps` steps, and return every `thin`-th draw.

        With `tune`, the step sizes adapt, so the draws are valid only as a warm-up.
        """
        segments = []
        for start in range(0, steps, _STEPS_PER_CALL):
            step_count = min(steps - start, _STEPS_PER_CALL)
            state = jax.device_put(self._state, self._sharding)
            self._state, draws = _advance_chains(
                self._kernel, self._data, state, step_count, _ADAPTATION_RATE * tune
            )
            kept_steps = slice(-start % thin, step_count, thin)
            segments.append([np.asarray(x)[:, :, kept_steps].copy() for x in draws])
        return Draws(*(np.concatenate(field, axis=2) for field in zip(*segments, strict=True)))
