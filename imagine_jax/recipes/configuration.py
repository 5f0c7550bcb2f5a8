"""Configs: the keys that all recipes share, config files, and the stored form of a config."""

import copy
import math
import os
import re
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict, FieldReference

from imagine_jax import recipes
from imagine_jax.config_validation import Ranges, check_ranges, flatten_config, is_same_value
from imagine_jax.errors import InputError, format_error
from imagine_jax.io.paths import resolve_path
from imagine_jax.storage.backbones import (
    BACKBONE_KEY,
    DEFAULT_BACKBONE,
    NO_BACKBONE,
    resolve_backbone_name,
)

_TEXTURE_GROUP = "texture"
_WIDTH_KEYS = ["generator.widths", "network.width"]


class LegacyValue(NamedTuple):
    """The implied value of a config key, for a run whose stored config lacks it.

    Attributes:
        value: The value with which such a run was trained, which differs from the default.
        is_mutable: Whether a resumed run may change the key.
    """

    value: Any
    is_mutable: bool = False


LEGACY_VALUES = {
    # Another split would score files that the run has trained on.
    "group_duplicates": LegacyValue(False),
    f"{_TEXTURE_GROUP}.enabled": LegacyValue(False, is_mutable=True),
    BACKBONE_KEY: LegacyValue(NO_BACKBONE),
}

_COMMON_RANGES: Ranges = {
    "steps": (1, 2**31 - 1),
    "max_minutes": (0, 10**6),
    "batch_size": (1, math.inf),
    "seed": (0, 2**31 - 1),
    "log_every": (1, math.inf),
    "save_every": (1, math.inf),
    "evaluate_every": (1, math.inf),
    "resident_mib": (0, math.inf),
    "optimiser.learning_rate": (0, math.inf),
    "optimiser.b1": (0, 0.999),
    "optimiser.b2": (0, 0.99999),
    "optimiser.weight_decay": (0, math.inf),
    "optimiser.warmup_steps": (0, math.inf),
    "optimiser.average_decay": (0, 1),
}


def get_run_defaults(recipe: str, steps: int, batch_size: int) -> dict[str, Any]:
    """Return the keys of every config, with the values `recipe`, `steps` and `batch_size`."""
    return {
        "recipe": recipe,
        "steps": steps,
        "max_minutes": 0.0,
        "batch_size": batch_size,
        "seed": 0,
    }


def get_training_defaults(recipe: str, steps: int, batch_size: int) -> dict[str, Any]:
    """Return `get_run_defaults` for the same arguments, and the keys of the training loop."""
    return {
        **get_run_defaults(recipe, steps, batch_size),
        "log_every": 50,
        "save_every": 1000,
        "evaluate_every": 500,
        "resident_mib": 512,
        "bfloat16": False,
    }


def _select_default(value: Any, backbone: str, backbone_value: Any) -> Any:
    return value if backbone == NO_BACKBONE else backbone_value


def set_backbone_defaults(config: ConfigDict, defaults: Mapping[str, Any]) -> None:
    """Give the dotted keys of `config` in `defaults` those values whenever it has a backbone.

    With `backbone="none"` a key keeps its present value. An assigned value applies in both cases.
    """
    backbone = config.get_ref(BACKBONE_KEY)
    for key, value in defaults.items():
        group_key, _, name = key.rpartition(".")
        group = config[group_key] if group_key else config
        # A reference computes `fn(its value, *args)` on each read, until it is assigned.
        operation = SimpleNamespace(fn=_select_default, args=[backbone, value])
        reference = FieldReference(group[name], op=operation)
        with group.unlocked():
            del group[name]
            group[name] = reference


def get_defaults(config: Mapping[str, Any]) -> ConfigDict:
    """Return the defaults of the recipe of `config` for its backbone, which is none if absent."""
    defaults = recipes.get_config_recipe(config).defaults()
    if BACKBONE_KEY in defaults:
        defaults[BACKBONE_KEY] = config.get(BACKBONE_KEY, NO_BACKBONE)
    return defaults


def check_unused_with_backbone(config: ConfigDict, keys: Collection[str]) -> None:
    """Raise `InputError` if `config` has a backbone and a non-default value among `keys`.

    `keys` are the dotted keys, or groups of keys, that have no effect with a backbone.
    """
    if config[BACKBONE_KEY] == NO_BACKBONE:
        return
    defaults = flatten_config(get_defaults(config).to_dict())
    for key, value in flatten_config(config.to_dict()).items():
        is_unused = key in keys or key.partition(".")[0] in keys
        if is_unused and not is_same_value(value, defaults[key]):
            raise InputError(
                f"--config.{key} has no effect with a backbone; leave it out, or add"
                f" --config.{BACKBONE_KEY}={NO_BACKBONE}"
            )


def validate_config(config: ConfigDict) -> None:
    """Raise `InputError` if `config` has a value with which its recipe cannot train."""
    keys = flatten_config(config.to_dict())
    check_ranges(config, {key: x for key, x in _COMMON_RANGES.items() if key in keys})
    recipes.get_config_recipe(config).config_rules.validate(config)


def copy_config(config: ConfigDict) -> ConfigDict:
    """Return a copy of `config` whose defaults still follow its backbone.

    Its values, which may be a user's objects, are shared.
    """
    return copy.deepcopy(config, {id(x): x for x in flatten_config(config.to_dict()).values()})


def scale_config(config: ConfigDict, factor: int, overrides: Mapping[str, Any]) -> ConfigDict:
    """Return a copy of `config` whose network is `factor` times as wide.

    The dotted keys in `overrides` are set where they exist. A config with neither
    `generator.widths` nor `network.width` has no network, and is copied unchanged. With a
    backbone, any `decoder.width` is scaled in their place.
    """
    config = copy_config(config)
    keys = flatten_config(config.to_dict())
    width_keys = [key for key in _WIDTH_KEYS if key in keys][:1]
    if not width_keys:
        return config

    def scale_width(backbone: str, scaled_key: str) -> dict[str, Any]:
        """Return the widths that `config` has for `backbone`, with `scaled_key` scaled."""
        variant = copy_config(config)
        variant.update({BACKBONE_KEY: backbone} if BACKBONE_KEY in keys else {})
        widths = {key: variant[key] for key in width_keys}
        return widths | {scaled_key: jax.tree.map(lambda x: factor * x, widths[scaled_key])}

    width_keys += keys.keys() & {"decoder.width"}
    backbone_widths = scale_width(DEFAULT_BACKBONE, width_keys[-1])
    config.update_from_flattened_dict(scale_width(NO_BACKBONE, width_keys[0]))
    if BACKBONE_KEY in keys:
        set_backbone_defaults(config, backbone_widths)
    config.update_from_flattened_dict({key: x for key, x in overrides.items() if key in keys})
    return config


def load_config(target: str) -> ConfigDict:
    """Return the defaults of the recipe `target`, or run that `.py` file's `get_config()`.

    As in ml-collections, `FILE.py:TEXT` calls `get_config(TEXT)`.
    """
    if not (match := re.fullmatch(r"(.*\.py)(?::([^/\\]*))?", target, re.DOTALL)):
        return recipes.get_recipe(target).defaults()
    path, arguments = Path(os.path.expanduser(match[1])), filter(None, [match[2]])
    if not path.is_file():
        raise InputError(f"{path} does not exist; name a config file or a recipe")
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda *_: None)(*arguments)
    except Exception as error:
        raise InputError(f"{path}: {type(error).__name__}: {format_error(error)}") from error
    if not isinstance(config, ConfigDict) or "recipe" not in config:
        raise InputError(f"{path} needs a get_config() that returns a recipe's modified defaults")
    return config


def serialise_config(config: ConfigDict) -> dict[str, Any]:
    """Return `config` as JSON values, with a signature in place of any of the user's code."""
    return {
        **config.to_dict(),
        **recipes.get_config_recipe(config).config_rules.describe_code(config),
    }


def complete_config(stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_config` with the default of each key that its recipe has gained since."""

    def merge(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        groups = (key for key in values if isinstance(defaults.get(key), Mapping))
        return {**defaults, **values, **{key: merge(defaults[key], values[key]) for key in groups}}

    defaults = get_defaults(stored_config)
    new_keys = flatten_config(defaults.to_dict()).keys() - flatten_config(stored_config).keys()
    keys = LEGACY_VALUES.keys() & new_keys
    defaults.update_from_flattened_dict({key: LEGACY_VALUES[key].value for key in keys})
    return merge(defaults.to_dict(), stored_config)


def override_texture(config: Mapping[str, Any], is_enabled: bool | None) -> dict[str, Any]:
    """Return `config` with `is_enabled` as its `texture.enabled`, unless that is None."""
    if is_enabled is None:
        return dict(config)
    if _TEXTURE_GROUP not in config:
        raise InputError(
            f"a model of `{config['recipe']}` synthesises no texture; leave out"
            f" --{'' if is_enabled else 'no'}texture"
        )
    return {**config, _TEXTURE_GROUP: {**config[_TEXTURE_GROUP], "enabled": bool(is_enabled)}}


def override_backbone(
    config: Mapping[str, Any], name: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """Return a trained model's `config` with `name` as its backbone, unless that is None."""
    if name is None:
        return dict(config)
    name, stored_name = resolve_backbone_name(name), config.get(BACKBONE_KEY, NO_BACKBONE)
    if (name == NO_BACKBONE) != (stored_name == NO_BACKBONE):
        trained_with = "no backbone" if stored_name == NO_BACKBONE else stored_name
        raise InputError(
            f"this model was trained with {trained_with}; leave out --config.{BACKBONE_KEY}={name}"
        )
    return dict(config) if name == NO_BACKBONE else {**config, BACKBONE_KEY: name}


def resolve_paths(config: ConfigDict) -> ConfigDict:
    """Return a copy of `config` whose paths are absolute."""
    config = config.copy_and_resolve_references()
    keys = [key for key in recipes.get_config_recipe(config).config_rules.path_keys if config[key]]
    config.update_from_flattened_dict({key: str(resolve_path(config[key])) for key in keys})
    if BACKBONE_KEY in config:
        config[BACKBONE_KEY] = resolve_backbone_name(config[BACKBONE_KEY])
    return config
