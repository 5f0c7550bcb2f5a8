"""The update schedules of VMP and EP for one observation. Use `vmap` for a batch."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from imagine_jax.messages.families import Message
from imagine_jax.messages.layered import (
    Beliefs,
    Layered,
    MomentsByName,
    Variational,
    compute_moments,
)
from imagine_jax.runtime.xla import with_full_precision


class _State(NamedTuple):
    """The inference state. `sites` holds each EP factor's last message, along the first axis."""

    beliefs: Beliefs
    moments: MomentsByName
    sites: Beliefs


# All variables share one trace, and the compiler removes the gradients that are not used.
@partial(jax.jit, static_argnums=0)
def _compute_gradients(model: Layered, moments: MomentsByName, observed: Array) -> MomentsByName:
    assert isinstance(model.method, Variational)
    return jax.grad(with_full_precision(model.method.log_likelihood))(moments, observed)


def _run_vmp_sweep(model: Layered, priors: Beliefs, observed: Array, state: _State) -> _State:
    """Update the targets last, so that the other variables use the consensus before it is lost."""
    beliefs, moments = dict(state.beliefs), dict(state.moments)
    for name in sorted(model.priors, key=model.targets.__contains__):
        gradients = _compute_gradients(model, moments, observed)[name]
        beliefs[name] = priors[name] * priors[name].from_gradients(moments[name], gradients)
        moments[name] = beliefs[name].moments
    return _State(beliefs, moments, {})


def _run_ep_sweep(model: Layered, priors: Beliefs, observed: Array, state: _State) -> _State:
    """Update all factors in parallel, so that the result is independent of their order."""
    assert not isinstance(model.method, Variational)
    log_evidence, damping = model.method

    def update_site(site: Beliefs, datum: Array, index: Array) -> Beliefs:
        cavities: dict[str, Any] = {name: state.beliefs[name] / site[name] for name in site}
        moments = compute_moments(cavities)
        gradients = jax.grad(with_full_precision(log_evidence))(moments, datum, index)
        new_site = {
            name: site[name] ** (1 - damping)
            * (cavity.match_tilted_moments(gradients[name]) / cavity) ** damping
            for name, cavity in cavities.items()
        }
        # A factor keeps its last message if its update is improper or its datum is unobserved.
        leaves = jax.tree.leaves(new_site)
        is_finite = reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in leaves))
        return jax.tree.map(partial(jnp.where, is_finite), new_site, site)

    indices = jnp.indices(observed.shape[:-1], observed.dtype).reshape(observed.ndim - 1, -1).T
    sites = jax.vmap(update_site)(state.sites, observed.reshape(len(indices), -1), indices)
    beliefs = {
        name: priors[name] * jax.tree.map(lambda x: x.sum(axis=0), sites[name]) for name in sites
    }
    return _State(beliefs, compute_moments(beliefs), sites)


def trace(
    model: Layered,
    observed: Array,
    consensus: Beliefs,
    iterations: int,
    keep: bool | Bool[Array, ""],
    watch: Callable[[Beliefs], PyTree],
) -> tuple[dict[str, Message], PyTree]:
    """Run `infer`, and record `watch(beliefs)` after 0 to `iterations` sweeps.

    `model`, `observed`, `consensus` and `keep` are as in `infer`.

    Returns:
        The final beliefs, and the results of `watch`, stacked along the first axis.
    """
    observed, beliefs = jnp.asarray(observed), {**model.priors, **consensus}
    priors = jax.tree.map(partial(jnp.where, keep), beliefs, model.priors)
    run_sweep, sites = _run_vmp_sweep, {}
    if not isinstance(model.method, Variational):
        factor_count = observed[..., 0].size
        run_sweep = _run_ep_sweep
        sites = jax.tree.map(lambda x: jnp.zeros((factor_count, *x.shape)), beliefs)

    def step(state: _State, _: None) -> tuple[_State, PyTree]:
        return run_sweep(model, priors, observed, state), watch(state.beliefs)

    initial_state = _State(beliefs, compute_moments(beliefs), sites)
    state, history = lax.scan(step, initial_state, length=iterations)
    history = jax.tree.map(
        lambda x, last: jnp.concatenate([x, last[None]]), history, watch(state.beliefs)
    )
    return {name: state.beliefs[name] for name in model.priors}, history


def infer(
    model: Layered,
    observed: Array,
    consensus: Mapping[str, Message] = {},
    iterations: int = 10,
    keep: bool = False,
) -> dict[str, Message]:
    """Run message passing, and return each variable's belief.

    Args:
        model: The model, whose `method` selects VMP or EP.
        observed: One image or point set.
        consensus: Initial beliefs for some variables, such as the result of `predict`. The
            consensus message is that belief divided by the prior, which a forest has also learned.
        iterations: The number of sweeps.
        keep: Whether to keep the consensus message. Otherwise it is dropped at its target's first
            update, and the sweeps approach a fixed point of the standard algorithm.
    """
    return trace(model, observed, consensus, iterations, keep, lambda _: None)[0]


def elbo(model: Layered, observed: Array, beliefs: Beliefs) -> Float[Array, ""]:
    """Compute the evidence lower bound of `model` for `observed` under `beliefs`.

    It omits any constant that the log likelihood omits. `model.method` must be `Variational`.
    """
    if not isinstance(model.method, Variational):
        raise TypeError("model.method is Propagated, but only a Variational model has an ELBO")
    divergence = sum(
        beliefs[name].compute_kl_divergence(prior) for name, prior in model.priors.items()
    )
    log_likelihood = with_full_precision(model.method.log_likelihood)
    return log_likelihood(compute_moments(beliefs), observed) - divergence
