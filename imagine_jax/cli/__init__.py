"""The `imagine` command."""

import atexit
import gc
import pkgutil
import sys
from collections.abc import Sequence

from imagine_jax.cli import commands
from imagine_jax.errors import InputError, Stopped, describe_memory_error, is_memory_error
from imagine_jax.runtime import signals

_HELP_FLAGS = frozenset({"-h", "--help", "--helpshort", "--helpfull"})


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default this process's arguments, and return its exit status.

    Invalid input prints an `error:` line on stderr, and has status 1.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] == "help" or _HELP_FLAGS.intersection(arguments):
        commands.print_help(arguments)
        return 0
    if argv is None:
        # Importing and tracing create many long-lived objects, which each collection would visit.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    try:
        with signals.raise_on_signal():
            return _run_command(arguments[0], arguments[1:])
    except Stopped as interrupt:
        print(interrupt, file=sys.stderr)
        return 128 + interrupt.signal


def _run_command(name: str, arguments: Sequence[str]) -> int:
    from imagine_jax.cli.caching import enforce_cache_limit
    from imagine_jax.cli.command_line import CommandLine
    from imagine_jax.cli.console import print_error, print_log_records
    from imagine_jax.io.atomic import NO_SPACE_ERRNOS

    try:
        command = commands.parse_command(name)
        run_command = pkgutil.resolve_name(f"{__name__}.{command.function}")
        signals.raise_pending_signal()  # An import may have discarded the exception.
        with print_log_records(), enforce_cache_limit():
            exit_status: int = run_command(CommandLine(name, arguments, command.create_flags()))
            return exit_status
    except InputError as error:
        print_error(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if error.errno in NO_SPACE_ERRNOS:
            message += "; saved files are kept, so make room and run the command again"
        print_error(message)
    except Exception as error:
        if not is_memory_error(error):
            raise
        print_error(describe_memory_error(error))
    return 1
