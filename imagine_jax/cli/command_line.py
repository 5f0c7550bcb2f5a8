"""The arguments of one command, parsed by absl's flags and ml-collections' config overrides.

argparse cannot parse them. It rejects `--flag=false`, reads `-hole` as `-h`, and needs all flags in
advance, whereas the first positional argument decides which `--config.KEY` and `--NAME` exist.
"""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from imagine_jax.config_validation import flatten_config
from imagine_jax.errors import InputError, format_error
from imagine_jax.io.paths import parse_path
from imagine_jax.storage.workdir import Workdir


def has_model(argument: str) -> bool:
    """Return whether `argument` names a workdir that contains a model."""
    with suppress(OSError):
        return Workdir(parse_path(argument)).model.exists()
    return False


class CommandLine:
    """The arguments after a command's name.

    Attributes:
        flags: The command's flags. More may be defined once the target is known.
    """

    def __init__(self, name: str, arguments: Sequence[str], values: flags.FlagValues) -> None:
        self.flags = values
        self._help_hint = f"see `imagine {name} --help`"
        with self._convert_errors():
            self._argv = ["imagine", *values.read_flags_from_files(list(arguments))]

    def parse_target(self, description: str) -> str:
        """Parse the flags defined so far, and return the first positional argument.

        An argument after an undefined flag counts as that flag's value, unless it is a workdir.
        `description` says in the error what is missing.
        """
        with self._convert_errors():
            remaining = self.flags(self._argv, known_only=True)[1:]
        for previous, argument in itertools.pairwise(["", *remaining]):
            is_value = previous.startswith("--") and previous != "--" and "=" not in previous
            if not argument.startswith("-") and (not is_value or has_model(argument)):
                return argument
        raise InputError(f"name {description}, directly after the command; {self._help_hint}")

    def parse_arguments(self, max_count: int | None = None) -> list[str]:
        """Return the positional arguments, of which there may be at most `max_count`.

        The first call parses all flags, so every flag must be defined by then.
        """
        arguments = self._positional_arguments
        if max_count is not None and len(arguments) > max_count:
            raise InputError(f"unexpected argument {arguments[max_count]!r}; {self._help_hint}")
        return arguments

    def get_path(self, name: str) -> Path:
        """Return the value of the required flag `name` as a path."""
        if not (value := self.flags[name].value):
            raise InputError(f"--{name} is missing; add --{name}=PATH")
        return parse_path(value)

    def list_config_keys(self) -> list[str]:
        """Return the KEY of each `--config.KEY` argument, and "" for a bare `--config`."""
        names = (argument.partition("=")[0].partition(".") for argument in self._argv)
        return [key for prefix, _, key in names if re.fullmatch("--?(no)?config", prefix)]

    def override_config(self, config: ConfigDict, target: str) -> ConfigDict:
        """Parse all flags, and return `config`, that of `target`, with each `--config.KEY`."""
        known_keys = flatten_config(config.to_dict())
        for key in self.list_config_keys():
            if not key:
                raise InputError("name a config file in place of the recipe, without --config=")
            if key not in known_keys:
                fix = f"see `imagine list {target}`"
                if matches := difflib.get_close_matches(key, known_keys, n=1):
                    fix = f"did you mean --config.{matches[0]}?"
                raise InputError(f"there is no config key --config.{key}; {fix}")
        config_flags.DEFINE_config_dict(
            "config", config, flag_values=self.flags, sys_argv=self._argv
        )
        self.parse_arguments()
        return self.flags["config"].value

    # Parsing again would append each tuple override to itself.
    @cached_property
    def _positional_arguments(self) -> list[str]:
        with self._convert_errors():
            return self.flags(self._argv)[1:]

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (flags.Error, TypeError, ValueError, SyntaxError) as error:
            raise InputError(f"{format_error(error)}; {self._help_hint}") from error
