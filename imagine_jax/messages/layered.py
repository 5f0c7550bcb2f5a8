"""The specification of a layered model: its variables, consensus targets and likelihood."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from imagine_jax.errors import InputError
from imagine_jax.messages.families import Bernoulli, Gaussian, Message, Moments, VonMises

Beliefs = Mapping[str, Message]
MomentsByName = Mapping[str, Moments]

_MAX_EP_ELEMENTS = 64


class Context(NamedTuple):
    """The input features of a consensus predictor.

    The leading axes are a prefix of the target's: none for one prediction, or one for each image
    axis for a prediction at each pixel.

    Attributes:
        splits: The features that select a leaf.
        linear: The features of which a leaf's mean is a linear function.
    """

    splits: Float[Array, "*batch s"]
    linear: Float[Array, "*batch l"]


class Layer(NamedTuple):
    """The variables of one layer of a `Layered` model.

    Attributes:
        priors: The prior of each variable.
        contexts: For each target of a consensus message, a function that computes its `Context`
            from the moments and the observation. The moments include the lower layers' consensus.
    """

    priors: Beliefs
    contexts: Mapping[str, Callable[[MomentsByName, Array], Context]] = {}


class Variational(NamedTuple):
    """A likelihood for variational message passing (VMP).

    Attributes:
        log_likelihood: Maps the beliefs' moments and the observation to the expected log
            likelihood. Its gradient with respect to a variable's moments gives the message to it.
    """

    log_likelihood: Callable[[MomentsByName, Array], Float[Array, ""]]


class Propagated(NamedTuple):
    """A likelihood for expectation propagation (EP), with a factor for each pixel or point.

    Attributes:
        log_evidence: Maps the cavities' moments, a pixel or point, and its indices to the log of
            that factor's expectation. It marginalises the variables that only this factor uses.
        damping: The weight of the new message in each update of a factor.
    """

    log_evidence: Callable[
        [MomentsByName, Float[Array, " c"], Float[Array, " axes"]], Float[Array, ""]
    ]
    damping: float = 0.3


@dataclass(frozen=True, eq=False)
class Layered:
    """A layered generative model. Pass it to `jit` as a static argument.

    Attributes:
        layers: The layers, from the observation upward.
        method: The likelihood, as `Variational` or `Propagated`.
        simulate: Maps a key and a value of each variable to a noisy observation of shape
            (height, width, channels) or (points, coordinates).
        derived: Maps the moments and the observation to the moments of further quantities, or to
            improved moments of a variable.
    """

    layers: Sequence[Layer]
    method: Variational | Propagated
    simulate: Callable[[PRNGKeyArray, Mapping[str, Array]], Array]
    derived: Callable[[MomentsByName, Array], MomentsByName] = field(default=lambda *_: {})

    def __post_init__(self) -> None:
        names = [name for layer in self.layers for name in layer.priors]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"more than one layer has a variable {name!r}; rename it")
        for layer in self.layers:
            for name in layer.contexts:
                if isinstance(layer.priors.get(name), VonMises | None):
                    raise InputError(
                        f"the target {name!r} must be a Gaussian or Bernoulli variable of its layer"
                    )
        families = (Gaussian, Bernoulli) if isinstance(self.method, Propagated) else Message
        for name, prior in self.priors.items():
            if not isinstance(prior, families):
                raise InputError(
                    f"the prior of {name!r} is a {type(prior).__name__}; it must be a Message, and"
                    " for EP a Gaussian or a Bernoulli"
                )
        element_count = sum(np.size(jax.tree.leaves(prior)[0]) for prior in self.priors.values())
        if isinstance(self.method, Propagated) and element_count > _MAX_EP_ELEMENTS:
            raise InputError(
                f"the variables have {element_count} elements, but EP allows {_MAX_EP_ELEMENTS},"
                " since each factor sends a message to all of them; marginalise per-pixel variables"
                " in log_evidence"
            )

    @property
    def priors(self) -> dict[str, Message]:
        """The priors of all variables, from the lowest layer upward."""
        return {name: prior for layer in self.layers for name, prior in layer.priors.items()}

    @property
    def targets(self) -> list[str]:
        """The names of the variables that get a consensus message, from the lowest layer upward."""
        return [name for layer in self.layers for name in layer.contexts]


def compute_moments(beliefs: Beliefs) -> dict[str, Moments]:
    """Compute the moments of each of `beliefs`."""
    return {name: belief.moments for name, belief in beliefs.items()}
