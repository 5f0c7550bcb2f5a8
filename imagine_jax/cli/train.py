"""`imagine train` and `imagine retrieve`."""

import logging
import re
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from imagine_jax.allocator import keep_freed_memory
from imagine_jax.cli.caching import enable_compilation_cache
from imagine_jax.cli.command_line import CommandLine
from imagine_jax.cli.console import print_scores
from imagine_jax.errors import InputError
from imagine_jax.io.paths import resolve_path
from imagine_jax.recipes import configuration, runs
from imagine_jax.runtime import distributed, signals
from imagine_jax.storage.workdir import Workdir

_log = logging.getLogger(__name__)


def run_train(command_line: CommandLine) -> int:
    """Train or resume the run that `command_line` describes, and print its scores."""
    keep_freed_memory()
    return train_and_print(command_line, *_parse_run(command_line))


def run_retrieve(command_line: CommandLine) -> int:
    """Build the neighbour tables of the run that `command_line` describes, and print the paths."""
    keep_freed_memory()
    config, workdir = _parse_run(command_line)
    enable_compilation_cache()
    for path in runs.retrieve(config, workdir):
        if distributed.is_primary_process():
            print(f"Neighbour table: {resolve_path(path)}")
    return 0


def train_and_print(command_line: CommandLine, config: ConfigDict, workdir: Path) -> int:
    """Train `config`, which `command_line` has overridden, in `workdir`, and print its scores."""
    enable_compilation_cache()
    scores = runs.train(config, workdir, command_line.list_config_keys())
    if distributed.is_primary_process():
        print_scores(scores)
        print(f"Report: {resolve_path(Workdir(workdir).report)}")
    return 0


def _parse_run(command_line: CommandLine) -> tuple[ConfigDict, Path]:
    """Join any other processes, and return the config and the workdir in `command_line`."""
    target = command_line.parse_target("a recipe or a config file")
    # A config file may compute with JAX, after which it would be too late to join.
    _join_cluster(command_line.flags)
    if not distributed.is_primary_process():
        logging.getLogger("imagine_jax").setLevel(logging.WARNING)
    config = command_line.override_config(configuration.load_config(target), target)
    command_line.parse_arguments(max_count=1)
    return config, command_line.get_path("workdir")


def _join_cluster(values: flags.FlagValues) -> None:
    """Wait for the other processes, if the flags in `values` describe any."""
    address, count, index = values.coordinator, values.process_count, values.process_index
    if not values.detect_cluster:
        if (address, count, index) == (None, None, None):
            return
        if None in (address, count, index):
            raise InputError(
                "give all of --coordinator, --process_count and --process_index, or add"
                " --detect_cluster"
            )
    if address is not None and not (
        re.fullmatch(r"[^/\s]+:\d+", address) and 0 < int(address.rpartition(":")[2]) < 2**16
    ):
        raise InputError(f"--coordinator is {address!r}; write HOST:PORT")
    if count is not None and index is not None and index >= count:
        raise InputError(f"--process_index is {index}; it must be from 0 to {count - 1}")

    _log.info("Joining the other processes")
    try:
        with signals.terminate_on_signal():
            distributed.initialise_distributed(address, count, index, values.detect_cluster)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"no cluster was found ({error}); give --coordinator, --process_count and"
            " --process_index"
        ) from error
