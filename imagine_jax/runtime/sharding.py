"""Data-parallel sharding: the state is replicated, and batches are split across devices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from imagine_jax.errors import InputError
from imagine_jax.runtime import distributed


class Shardings(NamedTuple):
    """The two shardings of a data-parallel step.

    Attributes:
        replicated: Copies an array to every device.
        split: Partitions an array's leading axis across the devices.
    """

    replicated: NamedSharding
    split: NamedSharding


def build_shardings(devices: Sequence[jax.Device]) -> Shardings:
    """Return the shardings of a one-dimensional mesh of `devices`."""
    # `jax.make_mesh` creates explicit axes, which reject gathers from a sharded batch.
    mesh = Mesh(np.array(devices), ("batch",))
    return Shardings(
        NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    )


def select_shardings(batch_size: int) -> Shardings:
    """Return the shardings for batches of `batch_size` examples.

    Several processes use all their devices. A single process uses as many as the greatest common
    divisor of `batch_size` and its device count.
    """
    if distributed.get_process_count() == 1:
        device_count = math.gcd(batch_size, jax.local_device_count())
        return build_shardings(jax.local_devices()[:device_count])
    if batch_size % jax.device_count():
        raise InputError(
            f"--config.batch_size is {batch_size}; make it a multiple of the"
            f" {jax.device_count()} devices of all processes"
        )
    return build_shardings(jax.devices())


def put_on_devices(arrays: PyTree, sharding: NamedSharding) -> PyTree:
    """Transfer `arrays`, which must be equal on all hosts, to the devices of `sharding`.

    Each host reads only the rows of a NumPy or lazy array that its devices hold. JAX arrays are
    returned unchanged.
    """

    def put_array(array: PyTree) -> jax.Array:
        if isinstance(array, jax.Array):
            return array
        return jax.make_array_from_callback(
            array.shape, sharding, lambda index: np.asarray(array[index[0]] if index else array)
        )

    return jax.tree.map(put_array, arrays)
