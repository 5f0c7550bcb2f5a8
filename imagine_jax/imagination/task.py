"""The definition of an inverse problem: its layers, renderer and retrieval distances."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from imagine_jax.errors import InputError
from imagine_jax.renderers import Layers
from imagine_jax.retrieval import Distance, colour_distance

# The known quantities of one measurement, such as a blur kernel. Batches add a leading axis.
Parameters = Mapping[str, Array]
Measurement = Inexact[Array, "..."]
# The height and the width of the layers.
Size = tuple[int, int]

NO_PARAMETERS: Parameters = {}
_UNIT_RANGE = (0.0, 1.0)
# The functions whose last argument is the parameters, if the task has any.
_PARAMETERISED_FUNCTIONS = "render", "guess", "constrain", "features", "refine"


class Observation(NamedTuple):
    """An input, 0 wherever it is not visible, and its mask. Batches add a leading axis.

    Attributes:
        image: An image of shape (height, width, channels), or the task's named measurement.
        visible: Of shape (height, width, 1) for an image. It broadcasts to `image`.
    """

    image: Measurement
    visible: Bool[Array, "..."]


def check_name(kind: str, name: str) -> None:
    """Raise `InputError` unless `name`, of a `kind` such as "layer", can be part of a flag."""
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise InputError(f"{kind} name {name!r} is invalid; use only letters, digits and _")


@dataclass(frozen=True)
class Layer:
    """One latent image of a task.

    Attributes:
        name: An ASCII identifier, which becomes part of flags and file names.
        channels: The number of channels.
        distance: The distance for retrieving the layer's memories. If None, memories are sampled
            at random from the input's category.
        value_range: The lowest and the highest value, in the unit that the renderer expects.
    """

    name: str
    channels: int
    distance: Distance | None = colour_distance
    value_range: tuple[float, float] = _UNIT_RANGE

    def __post_init__(self) -> None:
        check_name("layer", self.name)
        if not (isinstance(self.channels, numbers.Integral) and self.channels > 0):
            raise InputError(f"layer {self.name!r} has {self.channels!r} channels; give 1 or more")
        low, high = map(float, self.value_range)
        if not -math.inf < low < high < math.inf:
            raise InputError(
                f"the value_range of layer {self.name!r} is {self.value_range}; pass (low, high),"
                " finite and in increasing order"
            )
        object.__setattr__(self, "value_range", (low, high))
        if not isinstance(self.distance, Distance | None):
            raise InputError(
                f"the distance of layer {self.name!r} has type {type(self.distance).__name__};"
                " pass a retrieval.Distance(name, features) or None"
            )

    @property
    def is_image(self) -> bool:
        """Whether an image file can hold the layer: it has 1 to 4 channels in 0..1."""
        return self.channels <= 4 and self.value_range == _UNIT_RANGE


@dataclass(frozen=True)
class Task:
    """An inverse problem. Its functions are pure and take one example.

    Attributes:
        layers: The layers to predict. Each has separate memories and a separate discriminator.
        render: Reconstructs the input from the layers.
        guess: Computes a cheap initial estimate of some layers, which the generator corrects.
        constrain: Overwrites the parts of the layers that the input determines.
        exact: Whether constrained layers always render to the input. If true, the reconstruction
            loss uses the layers before `constrain`. All other losses use them after it.
        scale: The size of the layers as a multiple of the input's size.
        features: Computes the network's input, at the layers' size. The default is the input image,
            scaled to -1..1 and upsampled by `scale`.
        loss: Compares predicted layers with target layers, instead of the default mean error.
        refine: Maps the first network's layers to the input of a second network and to a new
            estimate of some layers, which that network corrects. It runs before `constrain`, and
            no gradient flows through it.
        sample_parameters: Maps a key and the layers' (height, width) to a dict of arrays, such as a
            blur kernel. `render`, `guess`, `constrain`, `features` and `refine` then take such a
            dict as their last argument, and each entry is an input of the model.
        noise: Maps a key, a result of `render` and the parameters to a noisy measurement.
        measurement: The name of the input, such as "sinogram", unless it is an image in 0..1. A
            named measurement has any shape and any unit, and may be complex.
    """

    layers: tuple[Layer, ...]
    render: Callable[..., Measurement]
    guess: Callable[..., Layers] | None = None
    constrain: Callable[..., Layers] | None = None
    exact: bool = True
    scale: int = 1
    features: Callable[..., Float[Array, "h w _"]] | None = None
    loss: Callable[[Layers, Layers], Float[Array, ""]] | None = None
    refine: Callable[..., tuple[Float[Array, "h w _"], Layers]] | None = None
    sample_parameters: Callable[[PRNGKeyArray, Size], Mapping[str, Any]] | None = None
    noise: Callable[[PRNGKeyArray, Measurement, Parameters], Measurement] | None = None
    measurement: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))  # `jit` needs a task to be hashable.
        check_name("measurement", self.input_name)

    @property
    def input_name(self) -> str:
        """The name of the model's first input."""
        return self.measurement or "image"

    @property
    def is_general(self) -> bool:
        """Whether the task is more than a fixed, noiseless map from images to an image."""
        has_image_layers = all(layer.is_image for layer in self.layers)
        return (
            bool(self.sample_parameters or self.noise or self.measurement) or not has_image_layers
        )

    def draw_parameters(self, key: PRNGKeyArray, size: Size) -> Parameters:
        """Return the parameters of one example with layers of `size`, as arrays, from `key`."""
        parameters = self.sample_parameters(key, size) if self.sample_parameters else {}
        return {name: jnp.asarray(value) for name, value in parameters.items()}

    def bind(self, parameters: Parameters) -> "Task":
        """Return the task of one example, whose functions have its `parameters` bound."""
        if not self.sample_parameters:
            return self

        def bind_function(function: Callable[..., Any] | None) -> Any:
            return function and (lambda *arguments: function(*arguments, parameters))

        functions = {name: bind_function(getattr(self, name)) for name in _PARAMETERISED_FUNCTIONS}
        noise = self.noise
        functions["noise"] = noise and (lambda key, clean, _: noise(key, clean, parameters))
        return dataclasses.replace(self, sample_parameters=None, **functions)

    def map_function(self, name: str, parameters: Parameters, *arguments: Any) -> Any:
        """Apply the function `name` to each example of batched `arguments` and `parameters`."""
        return jax.vmap(lambda x, *rest: getattr(self.bind(x), name)(*rest))(parameters, *arguments)

    def measure(self, key: PRNGKeyArray, layers: Layers, parameters: Parameters) -> Measurement:
        """Return the input that `layers` and `parameters` give, with noise drawn from `key`."""
        clean = self.bind(parameters).render(layers)
        if self.noise:
            return self.noise(key, clean, parameters)
        # An image file holds no value outside 0..1.
        return clean if self.is_general else clean.clip(0, 1)

    def normalise_layers(self, layers: Layers) -> Layers:
        """Map some or all `layers` from their `value_range` to 0..1."""
        return self._convert_units(layers, lambda x, low, high: (x - low) / (high - low))

    def denormalise_layers(self, layers: Layers) -> Layers:
        """Map some or all `layers` from 0..1 to their `value_range`."""
        return self._convert_units(layers, lambda x, low, high: low + (high - low) * x)

    def _convert_units(self, layers: Layers, convert: Callable[..., Array]) -> Layers:
        ranges = {x.name: x.value_range for x in self.layers if x.value_range != _UNIT_RANGE}
        return {n: convert(x, *ranges[n]) if n in ranges else x for n, x in layers.items()}


def simulate_measurements(
    task: Task, key: PRNGKeyArray, layers: Layers
) -> tuple[Measurement, Parameters]:
    """Return an input of `task` for each example of batched `layers`, and its drawn parameters."""
    count, height, width, _ = next(iter(layers.values())).shape
    parameter_keys, noise_keys = jax.random.split(key, (2, count))
    parameters = jax.vmap(lambda key: task.draw_parameters(key, (height, width)))(parameter_keys)
    return jax.vmap(task.measure)(noise_keys, layers, parameters), parameters


def observe_fully(measurement: Measurement) -> Observation:
    """Return the observation of one `measurement`, all of which is visible."""
    return Observation(measurement, jnp.ones((*measurement.shape[:-1], 1), bool))
