"""Regenerative Metropolis-Hastings, which adapts its global proposal to the chain's history.

The method is from Gilks, Roberts and Sahu. After a regeneration the chain is independent of its
past, so the proposal can change there without bias. The chain restarts from a sample of the new
proposal q that is accepted with probability min(1, w / c), where the importance weight w is the
target density over q, and the threshold c is any constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from blackjax.base import SamplingAlgorithm
from blackjax.mcmc import random_walk
from blackjax.mcmc.random_walk import RWState
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from imagine_jax.sampling.kernels import (
    Info,
    LogDensity,
    apply_move,
    build_independence_move,
    build_random_walk,
    mix_moves,
)
from imagine_jax.sampling.mixtures import DefensiveMixture, Kde
from imagine_jax.sampling.priors import Position, Prior

_RESERVOIR_SIZE = 128
# The threshold c is the second highest weight of this many pilot samples. A restart then takes
# about as many further attempts on average, however poor the proposal is.
_PILOT_SAMPLE_COUNT = 16
# Regenerations within this many steps of a restart are ignored, which is valid for any of them.
_MIN_TOUR_LENGTH = 100
_PRIOR_WEIGHT = 0.2


class RegenerativeState(NamedTuple):
    """The state of a regenerative chain.

    Attributes:
        position: The current position.
        logdensity: The target's log density there.
        reservoir: A uniform sample of the past positions.
        centres: The centres of the proposal's KDE, which are the reservoir at the last restart.
        prior_weight: The weight of the prior in the proposal.
        log_threshold: The log of c.
        step_count: The number of steps so far.
        restart_step: The value of `step_count` at the last restart.
    """

    position: Position
    logdensity: Float[Array, ""]
    reservoir: Float[Array, "k d"]
    centres: Float[Array, "k d"]
    prior_weight: Float[Array, ""]
    log_threshold: Float[Array, ""]
    step_count: Int[Array, ""]
    restart_step: Int[Array, ""]


def regenerative(
    logdensity_fn: LogDensity,
    prior: Prior,
    deviation: ArrayLike,
    bandwidth: ArrayLike,
    local_share: float = 0.7,
) -> SamplingAlgorithm:
    """Build an `informed` kernel for `logdensity_fn` whose proposal adapts at regenerations.

    The proposal starts as `prior`, and becomes a KDE of past samples with `bandwidth`.
    `deviation` and `local_share` are as in `informed`.
    """

    def build_density(state: RegenerativeState) -> DefensiveMixture:
        weights, block = jnp.full(_RESERVOIR_SIZE, 1 / _RESERVOIR_SIZE), jnp.ones(prior.size, bool)
        kde = Kde(state.centres, weights, block * bandwidth, prior.period, block)
        return DefensiveMixture(kde, prior, state.prior_weight)

    def compute_log_weight(state: RegenerativeState) -> Array:
        log_weight = state.logdensity - build_density(state).logdensity(state.position)
        return jnp.where(jnp.isnan(log_weight), -jnp.inf, log_weight)

    def resample_position(key: PRNGKeyArray, state: RegenerativeState) -> RegenerativeState:
        sample = random_walk.init(prior.wrap(build_density(state).sample(key)), logdensity_fn)
        return state._replace(**sample._asdict())

    def init(position: Position, rng_key: PRNGKeyArray | None = None) -> RegenerativeState:
        reservoir = jnp.tile(position, (_RESERVOIR_SIZE, 1))
        return RegenerativeState(
            position=position,
            logdensity=logdensity_fn(position),
            reservoir=reservoir,
            centres=reservoir,
            prior_weight=jnp.float32(1),
            log_threshold=jnp.float32(0),
            step_count=jnp.int32(0),
            restart_step=jnp.int32(0),
        )

    def restart_chain(
        key: PRNGKeyArray, state: RegenerativeState, should_restart: Bool[Array, ""]
    ) -> tuple[RegenerativeState, Array]:
        """Return the new state and the number of attempts, which is 0 unless `should_restart`."""

        def attempt_restart(carry: tuple) -> tuple:
            _, state, attempt_count, top_weights = carry
            sample_key, acceptance_key = jax.random.split(jax.random.fold_in(key, attempt_count))
            state = state._replace(
                centres=state.reservoir,
                prior_weight=jnp.float32(_PRIOR_WEIGHT),
                restart_step=state.step_count,
            )
            state = resample_position(sample_key, state)
            log_weight, is_pilot = compute_log_weight(state), attempt_count < _PILOT_SAMPLE_COUNT
            updated_weights = jnp.sort(jnp.append(top_weights, log_weight))[1:]
            top_weights = jnp.where(is_pilot, updated_weights, top_weights)
            is_accepted = ~is_pilot & (
                jnp.log(jax.random.uniform(acceptance_key)) < log_weight - top_weights[0]
            )
            state = state._replace(log_threshold=top_weights[0])
            return ~is_accepted, state, attempt_count + 1, top_weights

        # The loop also replaces a `cond`, whose branches `vmap` would run at every step.
        initial_carry = should_restart, state, jnp.int32(0), jnp.full(2, -jnp.inf)
        return lax.while_loop(lambda carry: carry[0], attempt_restart, initial_carry)[1:3]

    def step(rng_key: PRNGKeyArray, old: RegenerativeState) -> tuple[RegenerativeState, Info]:
        move_key, regeneration_key, reservoir_key, restart_key = jax.random.split(rng_key, 4)
        global_move = build_independence_move(build_density(old))
        move = mix_moves(build_random_walk(deviation), global_move, local_share)
        moved, info = apply_move(logdensity_fn, prior, move, move_key, RWState(*old[:2]))
        # The n-th position replaces each entry of the reservoir with probability 1 / n.
        uniform = jax.random.uniform(reservoir_key, (_RESERVOIR_SIZE, 1))
        reservoir = jnp.where(uniform * (old.step_count + 1) < 1, old.position, old.reservoir)
        new = old._replace(**moved._asdict(), reservoir=reservoir, step_count=old.step_count + 1)

        excess = jnp.stack([compute_log_weight(old), compute_log_weight(new)]) - old.log_threshold
        log_probability = jnp.where(excess.prod() > 0, -jnp.abs(excess).min(), 0)
        is_global_move = info.is_accepted & ~info.is_local
        is_eligible = is_global_move & (new.step_count - new.restart_step > _MIN_TOUR_LENGTH)
        is_regeneration = jnp.log(jax.random.uniform(regeneration_key)) < log_probability
        new, attempt_count = restart_chain(restart_key, new, is_eligible & is_regeneration)
        info = info._replace(evaluations=1 + attempt_count)
        return new, jax.tree.map(lambda x: x[None], info)

    return SamplingAlgorithm(init, step)
