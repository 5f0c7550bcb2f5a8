"""The generator of an imagination prior as a `Predictor`, with adaptation to each input."""

import threading
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from imagine_jax.imagination import Adapter, Generator, LossWeights, Observation, Task, Unrolling
from imagine_jax.imagination.generator import derive_random_streams
from imagine_jax.imagination.shrinkage import BLOCK_AREA, ShrinkageNet
from imagine_jax.imagination.task import Size, observe_fully
from imagine_jax.imagination.user_modules import UserModule
from imagine_jax.inference.predictor import Arrays, Predictor, RunNetwork, bind_network, create_key
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.nets import Discriminator, UNet
from imagine_jax.renderers import occlude
from imagine_jax.storage.saved_model import SavedModel, get_parameters, unflatten_arrays

Tiles = Float[np.ndarray, "n h w c"]
Visible = Bool[np.ndarray, "n h w 1"]
GenerateLayers = Callable[[Tiles, Visible], dict[str, np.ndarray]]

_ADAPTATION_TILE_COUNT = 4


class GeneratorBatch(NamedTuple):
    """The argument of a generator's `RunNetwork`. A pair of images and masks is also accepted.

    Attributes:
        images: The images or measurements.
        visible: Their visibility masks.
        parameters: The renderer's parameters for each.
        size: The size of the layers, unless it is the task's `scale` times that of `images`.
        margin: The `margin` of the generator.
    """

    images: np.ndarray
    visible: np.ndarray
    parameters: Mapping[str, np.ndarray] = {}
    size: Size | None = None
    margin: int = 0


def build_generator(config: ConfigDict, task: Task, dtype: DTypeLike = jnp.float32) -> Generator:
    """Return the generator of `config` for `task`. A user's module does not follow `dtype`."""
    outputs = tuple(layer.channels for layer in task.layers)
    unrolling = Unrolling(**config.unroll) if config.get("unroll", {}).get("steps") else None
    unet = UNet(outputs=outputs, **config.generator, dtype=dtype)
    network: nn.Module = unet
    if config.generator_module is not None:
        network = UserModule(config.generator_module, outputs)
    elif unrolling:
        network = ShrinkageNet(unet.clone(outputs=(BLOCK_AREA * sum(outputs),) * 3))
    generator = Generator(task, network, config.sigmoid, unrolling=unrolling)
    if not task.refine:
        return generator
    size = config.crop * task.scale
    layers = {layer.name: np.zeros((size, size, layer.channels), "f4") for layer in task.layers}

    def refine_layers(key: PRNGKeyArray) -> PyTree:
        bound = task.bind(task.draw_parameters(key, (size, size)))
        assert bound.refine
        return bound.refine(layers, observe_fully(bound.render(layers)))

    _, guess = jax.eval_shape(refine_layers, create_key())
    outputs = tuple(guess[name].shape[-1] for name in sorted(guess))
    return generator.clone(refiner=UNet(outputs=outputs, **config.refiner, dtype=dtype))


def build_discriminator(config: ConfigDict, dtype: DTypeLike = jnp.float32) -> nn.Module:
    """Return the discriminator of `config`. A user's module does not follow `dtype`."""
    if config.discriminator_module is None:
        return Discriminator(**config.discriminator, dtype=dtype)
    return UserModule(config.discriminator_module)


@jax.jit(static_argnums=(0, 5))
def _apply_generator(
    generator: Generator,
    variables: PyTree,
    images: Array,
    visible: Array,
    parameters: PyTree,
    size: Size | None,
    key: PRNGKeyArray | None,
) -> PyTree:
    def apply_to_batch(observation: Observation, parameters: PyTree) -> PyTree:
        rngs = derive_random_streams(key)
        return generator.apply(variables, observation, parameters, size, rngs=rngs)

    batch = Observation(occlude(images, visible), visible), parameters
    if not isinstance(generator.unet, UserModule):
        return apply_to_batch(*batch)
    # Each example is a batch of its own, so its random numbers do not depend on its position.
    layers = jax.vmap(apply_to_batch)(*jax.tree.map(lambda x: x[:, None], batch))
    return jax.tree.map(lambda x: x[:, 0], layers)


def generate_layers(
    generator: Generator,
    variables: PyTree,
    images: Tiles,
    visible: Visible,
    parameters: Mapping[str, np.ndarray] = {},
    size: Size | None = None,
    key: PRNGKeyArray | None = None,
) -> PyTree:
    """Apply `generator` with `variables` to the `visible` pixels of a batch of `images`.

    `GeneratorBatch` describes `parameters` and `size`, and `key` seeds a stochastic network. The
    layers are NumPy arrays, unless `images` is traced.
    """
    layers = _apply_generator(generator, variables, images, visible, dict(parameters), size, key)
    return jax.device_get(layers)


def build_generator_predictor(
    model: SavedModel,
    task: Task,
    predict_example: Callable[[RunNetwork, Arrays], Arrays | ChunkStream],
) -> Predictor:
    """Return the predictor of a generator, which adapts to each input if `adapt.steps` is set.

    Args:
        model: Holds the generator and its discriminators.
        task: The task that `model` was trained on.
        predict_example: Computes the outputs from a `RunNetwork` and the inputs. The network maps
            a pair of `Tiles` and `Visible` to a dict of layers.
    """
    config = ConfigDict(model.config)
    generator, variables = build_generator(config, task), unflatten_arrays(get_parameters(model))
    discriminator_variables = variables.pop("discriminators", {})

    def apply_network(params: PyTree, batch: tuple[PyTree, ...], key: PRNGKeyArray) -> PyTree:
        images, visible, parameters, size, margin = GeneratorBatch(*batch)
        extended = generator.clone(margin=margin)
        return generate_layers(extended, params, images, visible, parameters, size, key)

    predictor = Predictor(
        variables,
        apply_network,
        lambda run_network, inputs, key: predict_example(run_network, inputs),
        is_stochastic=config.get("is_stochastic", False),
    )
    if not config.adapt.steps:
        return predictor
    adapter = Adapter(
        generator,
        build_discriminator(config),
        LossWeights(**config.loss),
        config.adapt.learning_rate,
    )

    def predict_adapted(
        run_network: RunNetwork, inputs: Arrays, key: PRNGKeyArray
    ) -> Arrays | ChunkStream:
        if tiles := _select_tiles(lambda network: predict_example(network, inputs), run_network):
            images, visible, parameters = jax.tree.map(
                lambda *arrays: np.concatenate(arrays), *(tile[:3] for tile in tiles)
            )
            params = adapter.adapt(
                variables,
                discriminator_variables,
                Observation(images, visible),
                config.adapt.steps,
                parameters,
                tiles[0].size,
            )
            run_network = bind_network(predictor._replace(params=params), key)
        return predict_example(run_network, inputs)

    return predictor._replace(predict_example=predict_adapted)


def _select_tiles(
    predict: Callable[[RunNetwork], Arrays | ChunkStream], run_network: RunNetwork
) -> list[GeneratorBatch]:
    """Run `predict` once, and return a few of the tiles that it passes to the network, singly."""
    tiles_by_checksum: dict[int, GeneratorBatch] = {}
    lock = threading.Lock()

    def record_tiles(batch: tuple[PyTree, ...]) -> PyTree:
        images, visible, parameters, size, _ = GeneratorBatch(*batch)
        arrays = np.where(visible, images, 0), visible, dict(parameters)
        # Select tiles by lowest CRC32, so the selection is independent of thread order.
        with lock:
            for index in range(len(images)):
                tile = GeneratorBatch(*jax.tree.map(itemgetter([index]), arrays))
                tiles_by_checksum[zlib.crc32(tile.images.tobytes())] = tile._replace(size=size)
            for checksum in sorted(tiles_by_checksum)[_ADAPTATION_TILE_COUNT:]:
                del tiles_by_checksum[checksum]
        return run_network(batch)

    outputs = predict(record_tiles)
    # A recipe runs its network either before it returns a stream, or only while that is consumed.
    if isinstance(outputs, ChunkStream) and not tiles_by_checksum:
        deque(outputs.parts, maxlen=0)
    return [tiles_by_checksum[checksum] for checksum in sorted(tiles_by_checksum)]
