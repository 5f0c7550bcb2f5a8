"""Signatures of a user's functions: their outputs on fixed inputs. No code is ever stored."""

from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from imagine_jax.config_validation import flatten_config, is_same_value
from imagine_jax.errors import InputError
from imagine_jax.storage.saved_model import restore_tuples


def restore_user_code(
    key: str,
    expected_type: type,
    compute_signature: Callable[[Any], Mapping[str, Any]],
    stored_config: Mapping[str, Any],
    config: ConfigDict | None,
) -> dict[str, Any]:
    """Return the user's code under its config key, after checking that it has not changed.

    Args:
        key: The config key of the code. If it names a built-in, the result is empty.
        expected_type: The type of the code, such as `Scene`.
        compute_signature: Returns the signature of such code.
        stored_config: A saved model's config, which has the signature under `key`.
        config: The user's config, if one was supplied.
    """
    if isinstance(stored_config[key], str):
        return {}
    if config is None or not isinstance(config.get(key), expected_type):
        raise InputError(
            f"this model needs your {expected_type.__name__} in config.{key}, since models store no"
            " code; add --config=FILE.py, the file that it was trained with"
        )
    _check_signature(key, stored_config[key], compute_signature(config[key]))
    return {key: config[key]}


def _check_signature(
    name: str, stored_signature: Mapping[str, Any], current_signature: Mapping[str, Any]
) -> None:
    """Raise an `InputError` citing `name` if `current_signature` is not `stored_signature`."""
    stored = flatten_config(stored_signature)
    current = flatten_config(restore_tuples(current_signature))  # As `read_model` returns it.
    for key in {**stored, **current}:
        if not is_same_value(stored.get(key), current.get(key)):
            attribute = key.split(".")[1] if key.startswith("probes.") else key
            raise InputError(
                f"the {name}'s {attribute} is not what this model was trained with; undo the"
                " change, or train again in a new --workdir"
            )
