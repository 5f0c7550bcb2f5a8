"""Serialising a layered model and its forests. Only a custom one's signature is stored."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from imagine_jax import messages
from imagine_jax.errors import InputError
from imagine_jax.messages import Forest, Layered, Moments
from imagine_jax.messages.consensus import Forests, compute_contexts, get_observation_shape
from imagine_jax.messages.layered import MomentsByName, compute_moments
from imagine_jax.recipes.consensus import defaults
from imagine_jax.recipes.consensus.specs import get_spec
from imagine_jax.runtime.probes import compute_projections, probe_function
from imagine_jax.storage.code_signature import restore_user_code


def restore_forests(arrays: Mapping[str, np.ndarray]) -> tuple[Forests, MomentsByName]:
    """Return the forests in a saved model's `arrays`, and any fitted priors."""

    def read_group(group: str, tuple_type: Any) -> dict[str, Any]:
        names = dict.fromkeys(key.split("/")[1] for key in arrays if key.startswith(group))
        return {
            name: tuple_type(*(arrays[f"{group}/{name}/{field}"] for field in tuple_type._fields))
            for name in names
        }

    return read_group("forests", Forest), read_group("priors", Moments)


@lru_cache(maxsize=1)
def _compute_signature(model: Layered) -> dict[str, Any]:
    """Return the signature of `model`. Probing also finds its errors before any work is done."""
    # Tracing finds the errors in `simulate`, so only zeros of its shape are compiled.
    shape = probe_function(
        "the model's simulate", lambda: np.zeros(get_observation_shape(model), bool)
    ).shape
    if len(shape) not in (2, 3) or not 0 < np.prod(shape) <= 1 << 20:
        raise InputError(
            f"the model's simulate returns shape {shape}; it must return (height, width, channels)"
            " or (points, coordinates), of up to a million elements"
        )

    def run_probes(observed: jax.Array) -> dict[str, Any]:
        beliefs = messages.infer(model, observed, iterations=1)
        return {
            "priors": compute_moments(model.priors),
            "method": compute_moments(beliefs),
            "contexts": [compute_contexts(model, layer, {}, observed) for layer in model.layers],
            "derived": dict(model.derived(compute_moments(beliefs), observed)),
        }

    # A simulation would depend on JAX's random numbers, which a later version may change.
    observed = np.random.default_rng(0).random(shape, np.float32)
    probes = probe_function("the model", run_probes, observed)
    derived = probes.pop("derived")
    for name in [*model.priors, *derived]:
        if not str(name).isidentifier() or name.endswith("_deviation"):
            raise InputError(f"the model's name {name!r} is taken or not an identifier; rename it")
    for name, x in derived.items():
        if not isinstance(x, Moments) or np.shape(x.mean) != np.shape(x.variance):
            raise InputError(f"the derived {name!r} must be Moments(mean, variance) of one shape")
    flat = {
        name: np.concatenate([[], *map(np.ravel, jax.tree.leaves(x))]) for name, x in probes.items()
    }
    for name in (name for name, values in flat.items() if not np.isfinite(values).all()):
        raise InputError(f"there is NaN or infinity in the model's {name}, for inputs from 0 to 1")
    return {
        "variables": ", ".join(model.priors),
        "targets": ", ".join(model.targets),
        "shape": "x".join(map(str, shape)),
        "probes": {name: compute_projections(values) for name, values in flat.items()},
    }


def describe_code(config: ConfigDict) -> dict[str, Any]:
    """Return the values to store for `config`, with a signature in place of a custom model.

    An option that equals its model's default is stored as unset, so that it is the same run.
    """
    values, unset_values = config.to_dict(), defaults().to_dict()
    for key, default in get_spec(config).defaults._asdict().items():
        group, unset_group = (x if key in x else x["forest"] for x in (values, unset_values))
        if group[key] == default:
            group[key] = unset_group[key]
    if isinstance(config.model, Layered):
        values["model"] = _compute_signature(config.model)
    return values


restore_code = partial(restore_user_code, "model", Layered, _compute_signature)
