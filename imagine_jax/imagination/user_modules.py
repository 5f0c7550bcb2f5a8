"""A user's Flax module as the generator or the discriminator: its checks and its signature."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from imagine_jax.errors import InputError, format_error
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.imagination.generator import Generator, derive_random_streams
from imagine_jax.imagination.task import observe_fully
from imagine_jax.imagination.trainer import apply_discriminator
from imagine_jax.runtime.probes import compute_projections
from imagine_jax.runtime.xla import with_full_precision

_COLLECTIONS = {"params", "batch_stats"}
_PROBE_BATCH_SIZE = 2
# With the relative tolerance of `is_same_value`, this accepts outputs that differ by about 2%, as
# those of a bfloat16 module do between devices.
_PROBE_OFFSET = 1000.0


class UserModule(nn.Module):
    """Calls a user's module, and raises `InputError` if it fails or returns the wrong shapes.

    Attributes:
        module: Maps a batch of images and `train` to an array or a list of arrays.
        output_channels: For a generator, the channel count of each output. Empty for a
            discriminator.
    """

    module: nn.Module
    output_channels: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return id(self.module)  # `jit` hashes this, and `module` may have a list as an attribute.

    @property
    def label(self) -> str:
        """The config key of `module`, for messages."""
        return f"config.{'generator' if self.output_channels else 'discriminator'}_module"

    def __call__(self, x: Float[Array, "b h w c"], train: bool) -> list[Array]:
        """Return the outputs of `module` for `x` and `train`, as a list of float32 arrays."""
        try:
            result = self.module(x, train=train)
        except Exception as error:
            cause = f"{type(error).__name__}: {format_error(error)[:300]}"
            raise InputError(
                f"{self.label} fails for x of shape {x.shape} and train={train} ({cause}); its"
                " `__call__(self, x, train)` must accept both"
            ) from error
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        shapes = [getattr(output, "shape", type(output).__name__) for output in outputs]
        if not self.output_channels:
            if not shapes or any(shape[:1] != x.shape[:1] for shape in shapes):
                raise InputError(
                    f"{self.label} returns {shapes} for x of shape {x.shape}; return an array of"
                    f" logits of shape ({len(x)}, ...), or a list of them"
                )
            return [output.astype(jnp.float32) for output in outputs]
        stops = np.cumsum(self.output_channels).tolist()
        joined_shape = (*x.shape[:-1], stops[-1])
        separate_shapes = [(*x.shape[:-1], count) for count in self.output_channels]
        if shapes not in ([joined_shape], separate_shapes):
            alternative = f", or a list of {separate_shapes}" if len(stops) > 1 else ""
            raise InputError(
                f"{self.label} returns {shapes} for x of shape {x.shape}; return an array of shape"
                f" {joined_shape}{alternative}"
            )
        return jnp.split(jnp.concatenate(outputs, -1, jnp.float32), stops[:-1], axis=-1)


def count_feature_channels(generator: Generator, size: int) -> int:
    """Return the input channel count of the `UserModule` of `generator`, for layers of `size`."""
    task, channel_counts = generator.task, []

    def record_input(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        if isinstance(context.module, UserModule) and context.method_name == "__call__":
            channel_counts.append(arguments[0].shape[-1])
        return call(*arguments, **keywords)

    def initialise_generator(key: PRNGKeyArray) -> None:
        layers = {x.name: jnp.zeros((size, size, x.channels)) for x in task.layers}
        parameters = task.draw_parameters(key, (size, size))
        example = observe_fully(task.measure(key, layers, parameters)), parameters
        batch = jax.tree.map(lambda x: jnp.stack([x] * _PROBE_BATCH_SIZE), example)
        generator.init({"params": key, **derive_random_streams(key)}, *batch, (size, size))

    with nn.intercept_methods(record_input):
        jax.eval_shape(initialise_generator, jax.random.key(0))
    return int(channel_counts[0])


def compute_module_signature(
    module: nn.Module, size: int, input_channels: Sequence[int], output_channels: Sequence[int]
) -> dict[str, Any]:
    """Return JSON values that change if `module` is edited, or raise `InputError` if it is invalid.

    The probe sets the variables to fixed random values, since a layer that is initialised to zero
    would hide both an edit and any noise.

    Args:
        module: The user's module.
        size: The height and the width of the probe's inputs.
        input_channels: The channel count of each input on which `module` is probed.
        output_channels: The attribute of `UserModule`.
    """
    network = UserModule(module, tuple(output_channels))

    @with_full_precision
    @jax.jit
    def apply_modes(variables: PyTree, x: Array, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """Return the outputs in inference, which a discriminator lacks, and in training."""
        if not output_channels:
            return [], apply_discriminator(network, variables["params"], x, key)
        rngs = derive_random_streams(key)
        training, _ = network.apply(variables, x, train=True, rngs=rngs, mutable="batch_stats")
        return network.apply(variables, x, train=False, rngs=rngs), training

    rng, shapes, outputs, is_stochastic = np.random.default_rng(0), [], [], False
    for channel_count in input_channels:
        x = rng.uniform(-1, 1, (_PROBE_BATCH_SIZE, size, size, channel_count)).astype(np.float32)
        abstract_variables = _infer_variables(network, x)
        shapes += [(path, leaf.shape) for path, leaf in flatten_dict(abstract_variables).items()]
        variables = jax.tree.map(lambda leaf: _sample_variable(rng, leaf.shape), abstract_variables)
        keys = (jax.random.key(seed, impl="threefry2x32") for seed in (0, 1))
        first, second = (jax.device_get(apply_modes(variables, x, key)) for key in keys)
        is_stochastic |= not np.array_equal(_join_arrays(first[0]), _join_arrays(second[0]))
        outputs.append(first)
    values = _join_arrays(outputs)
    norm = float(np.linalg.norm(values)) or 1.0
    projections = compute_projections(values / norm, _PROBE_OFFSET)
    return {
        "class": type(module).__name__,
        "size": size,
        "input_channels": tuple(input_channels),
        "output_channels": tuple(output_channels),
        "variable_tree": compute_fingerprint(repr(sorted(shapes))),
        "is_stochastic": is_stochastic,
        "probes": {"output": {**projections, "norm": _PROBE_OFFSET + math.log(norm)}},
    }


def _infer_variables(network: UserModule, x: np.ndarray) -> PyTree:
    """Return the abstract variables of `network` for `x`, which must be trainable and storable."""

    def initialise(key: PRNGKeyArray, x: Array) -> PyTree:
        rngs = {"params": key, **derive_random_streams(key)}
        return network.init(rngs, x, train=not network.output_channels)

    variables = jax.eval_shape(initialise, jax.random.key(0), x)
    for collection in sorted(variables.keys() - _COLLECTIONS):
        raise InputError(
            f"{network.label} has the variable collection {collection!r}; use only 'params' and"
            " 'batch_stats'"
        )
    if not jax.tree.leaves(variables.get("params")):
        raise InputError(f"{network.label} has no parameters to train; add a layer with weights")
    for (_, _, *path), leaf in flatten_dict(variables).items():
        if not (isinstance(leaf, jax.ShapeDtypeStruct) and leaf.dtype == np.float32 and leaf.size):
            raise InputError(
                f"the variable {'/'.join(path)} of {network.label} is {format_error(leaf)[:100]};"
                " make it one non-empty float32 array"
            )
    return variables


def _sample_variable(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return a kernel of unit gain, or positive values for what may be a scale or a variance."""
    if len(shape) < 2:
        return np.asarray(rng.uniform(0.2, 1, shape), np.float32)
    return np.asarray(rng.normal(0, math.prod(shape[:-1]) ** -0.5, shape), np.float32)


def _join_arrays(tree: PyTree) -> Float[np.ndarray, " n"]:
    """Return the values of all leaves of `tree`, with 0 for any that are not finite."""
    values = np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(tree))])
    return np.where(np.isfinite(values), values, 0)
