"""Multi-process runs: initialisation, sharding of work, and exchange of results and errors.

Inside `collective_scope`, every process must make the same calls in the same order. Outside it,
each process works alone, so a program can use a model on one host without waiting for the others.
"""

import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import numpy as np

from imagine_jax.errors import InputError, Stopped
from imagine_jax.runtime import signals

# Nested dicts, lists and tuples of NumPy arrays, strings and numbers. Between processes, dicts keep
# their order and tuples arrive as lists. Nothing is pickled.
Serialisable = TypeVar("Serialisable")
Result = TypeVar("Result")

_LOOPBACK_PREFIXES = ("127.", "localhost:", "[::1]:")
# How long a process that has failed alone waits for the others before it terminates them.
_SHUTDOWN_TIMEOUT_SECONDS = 30
# The other processes wait in a collective while the primary one decodes, fits or scores. XLA's
# default for CPUs is 30 minutes. A dead process is detected by its missing heartbeat instead.
_COLLECTIVE_TIMEOUT_FLAG = "--xla_cpu_collective_timeout_seconds"
_COLLECTIVE_TIMEOUT_SECONDS = 7 * 24 * 3600

_is_collective = ContextVar("is_collective", default=False)


def initialise_distributed(
    coordinator: str | None,
    process_count: int | None,
    process_index: int | None,
    detect_cluster: bool,
) -> None:
    """Connect this process to the others. Call it before JAX computes anything.

    Args:
        coordinator: The `HOST:PORT` on which process 0 listens.
        process_count: The number of processes in the run.
        process_index: The index of this process.
        detect_cluster: Whether JAX infers the arguments that are None from the cluster. On Cloud
            TPU, that queries the metadata server.
    """
    # By default JAX listens on every interface, even for a run on one machine.
    bind_address = coordinator if (coordinator or "").startswith(_LOOPBACK_PREFIXES) else None
    if coordinator and process_index == 0:
        _check_port_available(int(coordinator.rpartition(":")[2]))
    _extend_collective_timeout()
    # The preemption service would replace this package's SIGTERM handler.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_index,
        cluster_detection_method=None if detect_cluster else "deactivate",
        coordinator_bind_address=bind_address,
        shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    device_counts = list(Counter(device.process_index for device in jax.devices()).values())
    if len(set(device_counts)) > 1:
        raise InputError(
            f"the processes have different device counts, {device_counts}; use the same number of"
            " devices in each"
        )
    with collective_scope():
        # On CPUs, all processes must enter their first collective within 30 s of each other.
        run_on_all_processes(lambda: None)


def _extend_collective_timeout() -> None:
    """Add the timeout to `XLA_FLAGS`, unless the user has set it or names a file of flags there."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if _COLLECTIVE_TIMEOUT_FLAG not in flags and (not flags or flags.startswith("-")):
        timeout = f"{_COLLECTIVE_TIMEOUT_FLAG}={_COLLECTIVE_TIMEOUT_SECONDS}"
        os.environ["XLA_FLAGS"] = f"{flags} {timeout}".strip()


def _check_port_available(port: int) -> None:
    """Raise `InputError` if `port` cannot be bound, since JAX would crash."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(f"port {port} is in use; pass another port in --coordinator") from error


@contextmanager
def _set_collective(is_collective: bool) -> Iterator[None]:
    token = _is_collective.set(is_collective)
    try:
        yield
    finally:
        _is_collective.reset(token)


@contextmanager
def collective_scope() -> Iterator[None]:
    """Distribute the enclosed work over all JAX processes.

    With several processes, signals are deferred, so that all processes stop at the same point.
    """
    with (
        _set_collective(True),
        signals.defer_signals() if get_process_count() > 1 else nullcontext(),
    ):
        yield


def is_primary_process() -> bool:
    """Return whether this is process 0, which alone prints and opens the workdir."""
    return jax.process_index() == 0


def get_process_count() -> int:
    """Return the process count, or 1 outside `collective_scope`."""
    return jax.process_count() if _is_collective.get() else 1


def get_process_index() -> int:
    """Return the index of this process, or 0 outside `collective_scope`."""
    return jax.process_index() if _is_collective.get() else 0


def get_process_shard(item_count: int) -> slice:
    """Return this process's slice of `item_count` items. The slices are in process order."""
    index, count = get_process_index(), get_process_count()
    return slice(item_count * index // count, item_count * (index + 1) // count)


def run_on_all_processes(function: Callable[[], Serialisable]) -> list[Serialisable]:
    """Call `function` on every process, and return all the results in process order.

    An `InputError`, `OSError` or signal on one process is raised on all of them.
    """
    if get_process_count() == 1:
        return [function()]
    from jax.experimental.multihost_utils import process_allgather

    message = _call_and_encode(function, signals.raise_on_signal())
    lengths = process_allgather(np.int32(len(message)))
    messages = process_allgather(_pad_message(message, lengths.max()))
    return [_decode_or_raise(row[:length]) for row, length in zip(messages, lengths, strict=True)]


def run_with_shared_errors(function: Callable[[], Result]) -> Result:
    """Call `function` on every process, and return the local result, which may have any type.

    Errors propagate to all processes, as in `run_on_all_processes`.
    """
    results = []
    run_on_all_processes(lambda: results.append(function()))
    return results[0]


def run_on_primary_process(function: Callable[[], Serialisable]) -> Serialisable:
    """Call `function` on process 0, and return its result or raise its error on every process."""
    if get_process_count() == 1:
        return function()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    message = b"" if get_process_index() else _call_and_encode(function, nullcontext())
    length = broadcast_one_to_all(np.int32(len(message)))
    # The broadcast is a sum, which widens small dtypes, so four bytes are packed into each word.
    words = broadcast_one_to_all(_pad_message(message, length).view(np.uint32))
    result: Serialisable = _decode_or_raise(words.view(np.uint8)[:length])
    return result


def _pad_message(message: bytes, length: int) -> np.ndarray:
    """Pad `message` to a power of two above `length`, since each size is compiled separately."""
    return np.frombuffer(message.ljust(1 << max(int(length), 255).bit_length(), b"\0"), np.uint8)


def _copy_containers(value: Any) -> Any:
    """Return `value` with new dicts in the same order, and with lists for tuples."""
    if isinstance(value, dict):
        return {key: _copy_containers(child) for key, child in value.items()}
    return list(map(_copy_containers, value)) if isinstance(value, list | tuple) else value


def _call_and_encode(function: Callable[[], Any], context: AbstractContextManager[None]) -> bytes:
    """Call `function` as a single process inside `context`, and serialise its result or error."""
    from flax.serialization import msgpack_serialize

    try:
        with _set_collective(False), context:
            # Without `in_place`, Flax makes its own copy, which sorts the keys of dicts.
            return msgpack_serialize({"value": _copy_containers(function())}, in_place=True)
    except Stopped as interrupt:
        return msgpack_serialize({"signal": int(interrupt.signal)})
    except InputError as error:
        return msgpack_serialize({"input_error": os.fsencode(str(error))})
    except OSError as error:
        details = error.strerror or error, error.filename or ""
        return msgpack_serialize(
            {"errno": error.errno, "details": [os.fsencode(str(detail)) for detail in details]}
        )


def _decode_or_raise(message: np.ndarray) -> Any:
    """Return the result, or raise the error, that `_call_and_encode` has put in `message`."""
    from flax.serialization import msgpack_restore

    payload = msgpack_restore(message.tobytes())
    if "signal" in payload:
        raise Stopped(payload["signal"])
    if "input_error" in payload:
        raise InputError(os.fsdecode(payload["input_error"]))
    if "errno" in payload:
        raise OSError(payload["errno"], *map(os.fsdecode, payload["details"]))
    return payload["value"]
