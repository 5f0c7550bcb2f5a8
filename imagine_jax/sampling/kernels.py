"""Metropolis-Hastings kernels, each a BlackJAX `SamplingAlgorithm` with `init` and `step`.

A kernel advances one chain, whose position is a flat vector; use `vmap` or `Chains` for many. The
target density is `logdensity_fn` alone: `prior` only identifies the periodic coordinates. A step
is a sweep of one or more moves, and `Info` has an entry for each. `deviation` is always the
standard deviation of a random-walk proposal.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.base import SamplingAlgorithm
from blackjax.mcmc import random_walk
from blackjax.mcmc.proposal import safe_energy_diff, static_binomial_sampling
from blackjax.mcmc.random_walk import RWState
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from imagine_jax.sampling.mixtures import DefensiveMixture, Density, GaussianMixture
from imagine_jax.sampling.priors import Position, Prior

LogDensity = Callable[[Position], Float[Array, ""]]


class Info(NamedTuple):
    """The outcome of each move in a step, and its number of target density evaluations."""

    acceptance_rate: Float[Array, " moves"]
    is_accepted: Bool[Array, " moves"]
    is_local: Bool[Array, " moves"]
    evaluations: Int[Array, " moves"]


class Proposal(NamedTuple):
    """A proposed position. `log_ratio` is log q(current | proposed) - log q(proposed | current)."""

    position: Position
    log_ratio: Float[Array, ""]
    is_local: Bool[Array, ""]


Move = Callable[[PRNGKeyArray, Position], Proposal]


def build_random_walk(deviation: ArrayLike) -> Move:
    """Build a Gaussian random-walk move. Coordinates whose `deviation` is 0 stay fixed."""

    def propose(key: PRNGKeyArray, position: Position) -> Proposal:
        step = deviation * jax.random.normal(key, position.shape)
        return Proposal(position + step, jnp.float32(0), jnp.bool_(True))

    return propose


def _build_preconditioned_walk(mixture: GaussianMixture, scale: Array) -> Move:
    """Build a random walk with the covariance of the most probable component, to follow ridges."""

    def propose(key: PRNGKeyArray, position: Position) -> Proposal:
        old_component = mixture.compute_component_logdensities(position).argmax()
        step = mixture.sample_offset(key, old_component, scale)
        new_component = mixture.compute_component_logdensities(position + step).argmax()
        log_reverse = mixture.compute_offset_logdensity(step / scale, new_component)
        log_forward = mixture.compute_offset_logdensity(step / scale, old_component)
        return Proposal(position + step, log_reverse - log_forward, jnp.bool_(True))

    return propose


def build_independence_move(density: Density, block: ArrayLike = True) -> Move:
    """Build a move that resamples the coordinates in the mask `block` from `density`."""

    def propose(key: PRNGKeyArray, position: Position) -> Proposal:
        new_position = jnp.where(block, density.sample(key), position)
        log_ratio = density.logdensity(position) - density.logdensity(new_position)
        return Proposal(new_position, log_ratio, jnp.bool_(False))

    return propose


def mix_moves(local_move: Move, global_move: Move, local_probability: float) -> Move:
    """Build a move that is `local_move` with `local_probability`, and otherwise `global_move`.

    Each is reversible, so only the chosen move's ratio enters the acceptance test.
    """
    if local_probability in (0, 1):
        return local_move if local_probability else global_move

    def propose(key: PRNGKeyArray, position: Position) -> Proposal:
        choice_key, move_key = jax.random.split(key)
        is_local = jax.random.bernoulli(choice_key, local_probability)
        return lax.cond(is_local, local_move, global_move, move_key, position)

    return propose


def _accept_or_reject(
    key: PRNGKeyArray, log_ratio: Array, current: PyTree, proposed: PyTree
) -> tuple[Any, ...]:
    """Return the next state, whether it is `proposed`, and that probability. NaN is rejected."""
    state, (is_accepted, probability, _) = static_binomial_sampling(
        key, safe_energy_diff(log_ratio, 0.0), current, proposed
    )
    return state, is_accepted, probability


def apply_move(
    logdensity_fn: LogDensity,
    prior: Prior,
    move: Move,
    key: PRNGKeyArray,
    state: RWState,
    temperature: ArrayLike = 1.0,
) -> tuple[RWState, Info]:
    """Propose `move` from `state`, and accept or reject it for `logdensity_fn / temperature`."""
    move_key, acceptance_key = jax.random.split(key)
    position, log_proposal_ratio, is_local = move(move_key, state.position)
    proposed = random_walk.init(prior.wrap(position), logdensity_fn)
    log_target_ratio = (proposed.logdensity - state.logdensity) / temperature
    state, is_accepted, probability = _accept_or_reject(
        acceptance_key, log_target_ratio + log_proposal_ratio, state, proposed
    )
    return state, Info(probability, is_accepted, is_local, jnp.int32(1))


def _build_sweep(
    logdensity_fn: LogDensity, prior: Prior, build_move: Callable[..., Move], *move_args: PyTree
) -> SamplingAlgorithm:
    """Build a kernel that applies one move for each entry along the first axis of `move_args`."""

    def init(position: Position, rng_key: PRNGKeyArray | None = None) -> RWState:
        return random_walk.init(position, logdensity_fn)

    def run_move(state: RWState, inputs: tuple[PRNGKeyArray, PyTree]) -> tuple[RWState, Info]:
        key, args = inputs
        return apply_move(logdensity_fn, prior, build_move(*args), key, state)

    def step(rng_key: PRNGKeyArray, state: RWState) -> tuple[RWState, Info]:
        keys = jax.random.split(rng_key, len(move_args[0]))
        if len(keys) > 1:
            return lax.scan(run_move, state, (keys, move_args))
        # Avoid the scan, since `vmap` traces a loop body several times.
        state, info = run_move(state, jax.tree.map(lambda x: x[0], (keys, move_args)))
        return state, jax.tree.map(lambda x: x[None], info)

    return SamplingAlgorithm(init, step)


def metropolis(logdensity_fn: LogDensity, prior: Prior, deviation: ArrayLike) -> SamplingAlgorithm:
    """Build random-walk Metropolis for `logdensity_fn`, with Gaussian steps of `deviation`.

    `prior` only identifies the periodic coordinates; it is not added to `logdensity_fn`.
    """
    return gibbs(logdensity_fn, prior, deviation, np.ones((1, prior.size), bool))


def gibbs(
    logdensity_fn: LogDensity,
    prior: Prior,
    deviation: ArrayLike,
    blocks: Bool[ArrayLike, "blocks d"] | None = None,
) -> SamplingAlgorithm:
    """Build Metropolis within Gibbs for `logdensity_fn`, with Gaussian steps of `deviation`.

    A step updates each coordinate mask in `blocks` in sequence, by default each coordinate.
    `prior` is as in `metropolis`.
    """
    blocks = np.eye(prior.size, dtype=bool) if blocks is None else blocks
    return _build_sweep(logdensity_fn, prior, build_random_walk, jnp.asarray(blocks) * deviation)


def informed(
    logdensity_fn: LogDensity,
    prior: Prior,
    deviation: ArrayLike,
    proposal: Density,
    local_share: float = 0.7,
) -> SamplingAlgorithm:
    """Build the informed sampler for `logdensity_fn`.

    A move is a random walk of `deviation` with probability `local_share`, and otherwise a sample
    from `proposal`. With `local_share=0` it is an independence sampler. `prior` is as in
    `metropolis`.
    """

    def build_move(deviation: Array) -> Move:
        global_move = build_independence_move(proposal)
        return mix_moves(build_random_walk(deviation), global_move, local_share)

    return _build_sweep(logdensity_fn, prior, build_move, jnp.ones((1, prior.size)) * deviation)


def informed_blocks(
    logdensity_fn: LogDensity,
    prior: Prior,
    deviation: ArrayLike,
    proposals: Density,
    blocks: Bool[ArrayLike, "blocks d"],
    local_share: float = 0.7,
) -> SamplingAlgorithm:
    """Build a kernel that applies `informed` to each coordinate mask in `blocks` in sequence.

    `proposals` holds a density for each block, stacked along the first axis. `logdensity_fn`,
    `prior`, `deviation` and `local_share` are as in `informed`.
    """

    def build_move(block: Array, deviation: Array, proposal: Density) -> Move:
        global_move = build_independence_move(proposal, block)
        return mix_moves(build_random_walk(deviation), global_move, local_share)

    blocks = jnp.asarray(blocks)
    return _build_sweep(logdensity_fn, prior, build_move, blocks, blocks * deviation, proposals)


def refined(
    logdensity_fn: LogDensity,
    prior: Prior,
    scale: ArrayLike,
    modes: GaussianMixture,
    learned: Density,
    local_share: float = 0.2,
    defensive_share: float = 0.1,
) -> SamplingAlgorithm:
    """Build a kernel that proposes from a mixture of Laplace approximations.

    Args:
        logdensity_fn: The target's log density.
        prior: Identifies the periodic coordinates.
        scale: Multiplies the steps of the local moves, which have the covariance of the most
            probable component.
        modes: A mixture for each move, stacked along the first axis.
        learned: A learned proposal for each move, stacked likewise.
        local_share: The probability of a local move.
        defensive_share: The probability that a global move samples `learned` instead of `modes`.
    """

    def build_move(scale: Array, mixture: GaussianMixture, learned: Density) -> Move:
        density = DefensiveMixture(mixture, learned, defensive_share)
        global_move = build_independence_move(density, mixture.block)
        return mix_moves(_build_preconditioned_walk(mixture, scale), global_move, local_share)

    scales = jnp.ones(len(modes.block)) * scale
    return _build_sweep(logdensity_fn, prior, build_move, scales, modes, learned)


class TemperedState(NamedTuple):
    """A replica for each temperature. `position` and `logdensity` are those at temperature 1."""

    replicas: RWState

    @property
    def position(self) -> Position:
        return self.replicas.position[..., 0, :]

    @property
    def logdensity(self) -> Float[Array, ""]:
        return self.replicas.logdensity[..., 0]


def parallel_tempering(
    logdensity_fn: LogDensity,
    prior: Prior,
    deviation: Float[ArrayLike, "#temperatures #d"],
    temperatures: Sequence[float] = (1.0, 3.0, 27.0),
) -> SamplingAlgorithm:
    """Build parallel tempering for `logdensity_fn`. The first of `temperatures` must be 1.

    A step is a random walk of `deviation` in each replica, then a proposed swap of a random pair.
    `prior` is as in `metropolis`.
    """
    temperature_array, replica_count = jnp.asarray(temperatures, jnp.float32), len(temperatures)
    deviations = jnp.ones((replica_count, prior.size)) * deviation

    def init(position: Position, rng_key: PRNGKeyArray | None = None) -> TemperedState:
        state = random_walk.init(position, logdensity_fn)
        return TemperedState(jax.tree.map(lambda x: jnp.stack([x] * replica_count), state))

    def move_replica(deviation: Array, *args: Any) -> tuple[RWState, Info]:
        return apply_move(logdensity_fn, prior, build_random_walk(deviation), *args)

    def step(rng_key: PRNGKeyArray, state: TemperedState) -> tuple[TemperedState, Info]:
        keys = jax.random.split(rng_key, replica_count + 2)
        replicas, info = jax.vmap(move_replica)(
            deviations, keys[2:], state.replicas, temperature_array
        )
        pair = jax.random.choice(keys[0], replica_count, (2,), replace=False)
        beta_difference = -jnp.diff(1 / temperature_array[pair])[0]
        log_ratio = beta_difference * jnp.diff(replicas.logdensity[pair])[0]
        order = jnp.arange(replica_count)
        order, *_ = _accept_or_reject(keys[1], log_ratio, order, order.at[pair].set(pair[::-1]))
        return TemperedState(jax.tree.map(partial(jnp.take, indices=order, axis=0), replicas)), info

    return SamplingAlgorithm(init, step)
