"""Checks and comparisons of config values."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from imagine_jax.errors import InputError

# Maps a dotted config key to the inclusive minimum and maximum of its value or of its elements.
Ranges = dict[str, tuple[float, float]]


def check_ranges(config: ConfigDict, ranges: Ranges) -> None:
    """Raise `InputError` for the first value in `config` that is outside its entry in `ranges`."""
    for key, (minimum, maximum) in ranges.items():
        value = config[key]
        elements = value if isinstance(value, tuple) else (value,)
        # `ConfigDict` does not check the types of a tuple's elements. All of ours are integers.
        if isinstance(value, tuple) and not (value and all(isinstance(x, int) for x in value)):
            raise InputError(f"--config.{key} is {value}; it must hold integers")
        if not all(minimum <= element <= maximum for element in elements):
            is_bounded = maximum < math.inf
            allowed = f"from {minimum} to {maximum}" if is_bounded else f"at least {minimum}"
            raise InputError(f"--config.{key} is {value}; it must be {allowed}")


def check_choices(config: ConfigDict, choices: Mapping[str, Collection[Any]]) -> None:
    """Raise `InputError` for the first value in `config` that is not in its entry in `choices`."""
    for key, allowed in choices.items():
        if config[key] not in allowed:
            raise InputError(
                f"--config.{key} is {config[key]!r}; choose from: {', '.join(allowed)}"
            )


def is_same_value(first: Any, second: Any) -> bool:
    """Return whether `first` equals `second`, allowing for float rounding on another machine."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=2e-5)
    return bool(first == second)


def flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the nested `config` under their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{subkey}": leaf for subkey, leaf in flatten_config(value).items()}
        else:
            flat[key] = value
    return flat
