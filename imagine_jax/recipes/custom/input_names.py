"""The names that a task's inputs cannot have, since each becomes a flag and a keyword."""

from collections.abc import Collection

from imagine_jax.errors import InputError

_FLAGS = "adapt config inputs json out overwrite samples seed texture truth uncertainty"
_PARSER_FLAGS = "flagfile help helpfull helpshort undefok"
_KEYWORDS = "sample_count self"
RESERVED_NAMES = frozenset(f"{_FLAGS} {_PARSER_FLAGS} {_KEYWORDS}".split())


def check_input_names(measurement_name: str, parameter_names: Collection[str]) -> None:
    """Raise `InputError` if `measurement_name` or one of `parameter_names` is reserved or taken."""
    if measurement_name in parameter_names:
        raise InputError(
            f"the parameter {measurement_name!r} has the name of the measurement; rename it in"
            " sample_parameters"
        )
    for name in sorted(RESERVED_NAMES & {measurement_name, *parameter_names}):
        raise InputError(
            f"the task's input {name!r} has the name of a flag or keyword of this package; rename"
            f" it, for example to {f'{name}_value'!r}"
        )
