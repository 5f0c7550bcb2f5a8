"""The commands, with their flags and help. Each one's code is imported only when it runs."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from absl import flags
from absl.flags import argparse_flags

from imagine_jax.errors import InputError

_EXAMPLES = """\
`imagine COMMAND --help` describes a command.

examples:
  imagine apply inpaint photo.jpg --box=120,80,260,300 --out=filled
  imagine train inpaint --config.memory.image=photos/ --workdir=run
  imagine apply run damaged.jpg --hole=hole.png --out=filled
  imagine apply crf photo.jpg --labels=rough.png --out=refined"""
_RUN_USAGE = "RECIPE|CONFIG.py --workdir=DIR [--config.KEY=VALUE ...]"
_RUN_DETAILS = """\
`imagine list RECIPE` shows the config keys. On several hosts, run the command on each, with
--detect_cluster or else with --coordinator, --process_count and --process_index."""
_MODEL_DETAILS = """\
--NAME=PATH is a further input, such as --hole; `imagine list` shows each recipe's inputs and
options. A recipe that needs no training, such as inpaint or crf, may be named in place of a
workdir, and takes --config.KEY=VALUE."""


def _define_demo_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", "imagine_demo", "The directory of the run.", values)


def _define_run_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The directory of the run.", values)
    flags.DEFINE_bool("detect_cluster", False, "Let JAX find the other processes.", values)
    flags.DEFINE_string("coordinator", None, "The HOST:PORT of process 0.", values)
    flags.DEFINE_integer("process_count", None, "The number of processes.", 1, None, values)
    flags.DEFINE_integer("process_index", None, "The index of this process.", 0, None, values)


def _define_model_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("adapt", None, "The steps of test-time adaptation.", 0, None, values)
    flags.DEFINE_bool("texture", None, "Synthesise texture, whatever the config says.", values)
    flags.DEFINE_bool("uncertainty", False, "Add each pixel's calibrated 90% interval.", values)
    flags.DEFINE_string("config", None, "The config file that holds your code.", values)
    flags.DEFINE_string("config.backbone", None, "The backbone's directory or Hub name.", values)


def _define_apply_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", None, "The directory for the results.", values)
    flags.DEFINE_bool("overwrite", False, "Replace results, even if they are up to date.", values)
    flags.DEFINE_integer(
        "samples", None, "Write this many results, and their deviation.", flag_values=values
    )
    _define_model_flags(values)


def _define_evaluate_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("inputs", None, "Your files to score, in place of held-out data.", values)
    flags.DEFINE_string("truth", None, "Their expected results, matched by file stem.", values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)
    flags.DEFINE_integer("seed", 0, "The seed of random test data.", 0, 2**31 - 1, values)
    _define_model_flags(values)


def _define_export_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", None, "The file to write, such as model.jax.", values)
    flags.DEFINE_string("size", None, "The WIDTHxHEIGHT of the inputs.", values)
    flags.DEFINE_integer("channels", None, "The channel count of the image.", flag_values=values)
    flags.DEFINE_bool("batch", False, "Add a batch axis of any length to all arrays.", values)
    flags.DEFINE_list("optional", [], "The optional inputs to include, with commas.", values)
    _define_model_flags(values)


def _define_cache_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("clear", False, "Remove all entries that are not in use.", values)


class Command(NamedTuple):
    """A subcommand of `imagine`.

    Attributes:
        function: The `module:function` in this package, from a `CommandLine` to an exit status.
        usage: The arguments after the command's name.
        summary: The line in `imagine --help`.
        details: The further text in the command's own help.
        define_flags: Defines the flags that do not depend on the config or the model.
    """

    function: str
    usage: str
    summary: str
    details: str = ""
    define_flags: Callable[[flags.FlagValues], None] = lambda _: None

    def create_flags(self) -> flags.FlagValues:
        """Return a new registry with the flags of `define_flags`."""
        values = flags.FlagValues()
        self.define_flags(values)
        for name in values:  # The help omits any flag that is not a key flag of the main module.
            values.register_key_flag_for_module(sys.argv[0], values[name])
        return values


COMMANDS = {
    "demo": Command(
        "demo:run_demo",
        "[--workdir=DIR] [--config.KEY=VALUE ...]",
        "Remove an object from a packaged photo, then train on 5,000 digits for about a minute.",
        define_flags=_define_demo_flags,
    ),
    "list": Command(
        "list_recipes:run_list",
        "[RECIPE|CONFIG.py]",
        "Show the recipes, or the config keys of one.",
    ),
    "retrieve": Command(
        "train:run_retrieve",
        _RUN_USAGE,
        "Build the neighbour tables ahead of training.",
        _RUN_DETAILS,
        _define_run_flags,
    ),
    "train": Command(
        "train:run_train",
        _RUN_USAGE,
        "Train, or resume if run again, and write DIR/report.html.",
        f"--config.max_minutes=N limits the time of one command.\n{_RUN_DETAILS}",
        _define_run_flags,
    ),
    "apply": Command(
        "apply:run_apply",
        "WORKDIR|RECIPE INPUT... --out=DIR [--NAME=PATH ...]",
        "Run a model on files or directories.",
        f"A rerun skips the results that are up to date.\n{_MODEL_DETAILS}",
        _define_apply_flags,
    ),
    "evaluate": Command(
        "evaluate:run_evaluate",
        "WORKDIR|RECIPE [--inputs=DIR --truth=DIR [--NAME=PATH ...]]",
        "Score a model and its baselines on held-out data or on your labelled files.",
        _MODEL_DETAILS,
        _define_evaluate_flags,
    ),
    "export": Command(
        "export:run_export",
        "WORKDIR --out=FILE [--size=WIDTHxHEIGHT] [--batch]",
        "Write a model as a jax.export file, which runs without this package.",
        define_flags=_define_export_flags,
    ),
    "cache": Command(
        "caching:run_cache",
        "[--clear]",
        "Show the cache of decoded data and compiled programs, or clear it.",
        define_flags=_define_cache_flags,
    ),
}


class _ArgumentParser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `imagine --help`")


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the parser of `imagine`, and the subparser of each command."""
    parser = _ArgumentParser(
        prog="imagine",
        description="Inverse problems in vision without paired labels.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        inherited_absl_flags=None,
    )
    subparsers = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparsers.add_parser(
            name,
            usage=f"%(prog)s {command.usage}",
            help=command.summary,
            description=f"{command.summary} {command.details}",
            inherited_absl_flags=command.create_flags(),
        )
    return parser, dict(subparsers.choices)


def print_help(arguments: Sequence[str]) -> None:
    """Print the help of the first command in `arguments`, or else that of `imagine`."""
    parser, subparsers = _build_parsers()
    next((subparsers[name] for name in arguments if name in subparsers), parser).print_help()


def parse_command(name: str) -> Command:
    """Return the command `name`. Its arguments are left to `CommandLine`."""
    parser, _ = _build_parsers()
    return COMMANDS[parser.parse_args([name]).name]
