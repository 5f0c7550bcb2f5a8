"""Saving and restoring of checkpoints. This is the only module that imports Orbax.

One process reads and writes them, since every process holds the whole state. Orbax's v1 interface
waits for all processes, regardless of its options. Its `CheckpointManager` fails on damage to any
checkpoint's metadata, and skips a checkpoint to which a bucket denies access. So neither is used.
"""

import json
import logging
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from imagine_jax.errors import InputError, get_root_cause
from imagine_jax.evaluation.evaluator import Curves
from imagine_jax.io.atomic import translate_write_errors
from imagine_jax.io.paths import is_local, resolve_path
from imagine_jax.storage.archive import FileFormat
from imagine_jax.storage.integrity import DamagedFileError, format_cause, translate_read_errors
from imagine_jax.storage.workdir import list_checkpoint_steps

CHECKPOINT_FORMAT = FileFormat("checkpoint", 1)
_MAX_TO_KEEP = 2

# What decoding raises for invalid or missing content. Any other exception is a failure to read.
_CONTENT_ERRORS = ValueError, LookupError, TypeError, AttributeError, FileNotFoundError
# TensorStore raises `ValueError` for failed requests too, with one of these statuses.
_REQUEST_FAILURE = re.compile(
    "ABORTED|CANCELLED|DEADLINE_EXCEEDED|INTERNAL|PERMISSION_DENIED|RESOURCE_EXHAUSTED"
    "|UNAUTHENTICATED|UNAVAILABLE|UNKNOWN|http_response_code"
    "|Bad Request"  # From gcsfs.
)

_log = logging.getLogger(__name__)

# Without OCDBT, Orbax warns on the root logger that every valid checkpoint may be malformed.
logging.getLogger().addFilter(lambda record: "TensorStore data files not" not in str(record.msg))


class Checkpoint(NamedTuple):
    """The `state` of a run after `step` steps, and its `curves`, saved together for consistency.

    The state holds NumPy arrays, so any number of processes and devices can restore it.
    """

    step: int
    state: PyTree
    curves: Curves


def _get_process_options() -> ocp.options.MultiprocessingOptions:
    return ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )


def _build_state_handler() -> ocp.PyTreeCheckpointHandler:
    # OCDBT finds its data files by a glob, and silently saves none if the path holds brackets.
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=True, multiprocessing_options=_get_process_options()
    )


def _compute_checksums(state: PyTree) -> dict[str, int]:
    """Return the CRC-32 of each array's bytes, by the array's name in the checkpoint."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): zlib.crc32(np.asarray(x).tobytes())
        for path, x in jax.tree.leaves_with_path(state)
    }


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically to `directory`, and remove all others but the previous one.

    It replaces any checkpoint of the same or a later step, which `restore_checkpoint` has skipped
    as damaged.
    """
    step, state, curves = checkpoint
    header = CHECKPOINT_FORMAT.stamp_header(
        {"curves": curves, "checksums": _compute_checksums(state)}
    )
    options = _get_process_options()
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=options),
        state=_build_state_handler(),
    )
    earlier_steps = [saved for saved in list_checkpoint_steps(directory) if saved < step]
    with _suppress_late_errors(), translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        _remove_other_checkpoints(directory, earlier_steps)
        try:
            with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
                checkpointer.save(
                    # A relative path would fail late, in a background thread.
                    resolve_path(directory) / str(step),
                    args=ocp.args.Composite(state=ocp.args.PyTreeSave(state)),
                    custom_metadata=header,
                )
        except Exception:
            for partial in directory.glob("*.orbax-checkpoint-tmp*") if is_local(directory) else ():
                shutil.rmtree(partial, ignore_errors=True)
            raise
        _remove_other_checkpoints(directory, [*earlier_steps, step][-_MAX_TO_KEEP:])


def _remove_other_checkpoints(directory: Path, kept_steps: list[int]) -> None:
    """Remove every checkpoint, complete or partial, that is not named by one of `kept_steps`."""
    for path in list(directory.iterdir()) if directory.exists() else ():
        is_checkpoint = re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name)
        if is_checkpoint and path.name not in map(str, kept_steps):
            shutil.rmtree(path) if is_local(path) else cast(Any, path).rmtree()


@contextmanager
def _suppress_late_errors() -> Iterator[None]:
    """Suppress the tracebacks of the remaining array transfers after one has failed.

    Those transfers end later, so the filters stay installed after a failure.
    """
    previous_hook, asyncio_logger = sys.unraisablehook, logging.getLogger("asyncio")

    def handle_unraisable(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    def should_log(record: logging.LogRecord) -> bool:
        return "exception was never retrieved" not in str(record.msg)

    sys.unraisablehook = handle_unraisable
    asyncio_logger.addFilter(should_log)
    yield
    sys.unraisablehook = previous_hook
    asyncio_logger.removeFilter(should_log)


def restore_checkpoint(
    directory: Path,
    abstract_state: PyTree,
    verify_without_checksums: Callable[[Checkpoint], None] = lambda _: None,
) -> Checkpoint | None:
    """Return the latest intact checkpoint, or None if none was saved. Nothing is written.

    Only damage makes it fall back to an earlier checkpoint. A failure to read raises `OSError`.

    Args:
        directory: The directory that `save_checkpoint` wrote to.
        abstract_state: The expected structure, shapes and dtypes.
        verify_without_checksums: Raises `ValueError` if a checkpoint that has no checksums, as
            those of the first release, is damaged.
    """
    errors: list[DamagedFileError] = []
    for step in reversed(list_checkpoint_steps(directory)):
        try:
            with _classify_errors(directory / str(step)):
                checkpoint = _read_checkpoint(
                    directory, step, abstract_state, verify_without_checksums
                )
        except DamagedFileError as error:
            errors.append(error)
            continue
        for skipped in errors:
            _log.warning("warning: %s; using the checkpoint of step %d", skipped, step)
        return checkpoint
    if errors:
        raise DamagedFileError(
            f"{errors[0]}. No checkpoint of this run is intact and matches this config and"
            " dataset; restore one from a backup, or use a new --workdir"
        ) from errors[0]
    return None


@contextmanager
def _classify_errors(path: Path) -> Iterator[None]:
    """Raise `DamagedFileError` for invalid content, and `OSError` for any other failure."""
    with translate_read_errors(path):
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = get_root_cause(error)  # Orbax wraps TensorStore's errors in a bare Exception.
            text = str(cause).replace(str(resolve_path(path)), "")
            if isinstance(cause, _CONTENT_ERRORS) and not _REQUEST_FAILURE.search(text):
                raise DamagedFileError(f"{path} is damaged ({format_cause(error)})") from error
            raise


def _read_checkpoint(
    directory: Path,
    step: int,
    abstract_state: PyTree,
    verify_without_checksums: Callable[[Checkpoint], None],
) -> Checkpoint:
    path = directory / str(step)
    # Orbax would return an empty header for one that it cannot read.
    header = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
    CHECKPOINT_FORMAT.check_header(header, path)
    restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), abstract_state)
    with _suppress_late_errors():
        state = _build_state_handler().restore(
            epath.Path(resolve_path(path)) / "state",
            args=ocp.args.PyTreeRestore(abstract_state, restore_args),
        )
    checkpoint = Checkpoint(
        step, jax.tree.map(_validate_array, state, abstract_state), header["curves"]
    )
    if "checksums" not in header:
        verify_without_checksums(checkpoint)
        return checkpoint
    checksums = _compute_checksums(state)
    for name, expected in header["checksums"].items():
        if checksums.get(name) != expected:
            raise ValueError(f"the checksum of {name} does not match")
    return checkpoint


def _validate_array(array: np.ndarray, expected: jax.ShapeDtypeStruct) -> np.ndarray:
    """Return `array` with the dtype of `expected`, or raise `ValueError` if the shapes differ."""
    if np.shape(array) != expected.shape:
        raise ValueError(
            f"an array has shape {np.shape(array)} instead of {expected.shape}, which a different"
            " config or dataset also causes"
        )
    return np.asarray(array, expected.dtype)
