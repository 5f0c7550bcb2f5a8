"""What the commands that take a model share: loading it, and the flags that depend on it."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from absl import flags

from imagine_jax import recipes
from imagine_jax.cli.caching import enable_compilation_cache
from imagine_jax.cli.command_line import CommandLine, has_model
from imagine_jax.errors import InputError
from imagine_jax.io.paths import parse_path
from imagine_jax.recipes.configuration import override_texture
from imagine_jax.recipes.model import Model, describe_untrained, load, untrained
from imagine_jax.storage.backbones import BACKBONE_KEY

_BACKBONE_FLAG = f"config.{BACKBONE_KEY}"
_DEFINE_FLAG: dict[type, Any] = {
    type(None): flags.DEFINE_bool,
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


def load_model(command_line: CommandLine, workdir: str) -> Model:
    """Return the model in `workdir`, with the flags in `command_line` that every model has."""
    enable_compilation_cache()
    values = command_line.flags
    backbone = values[_BACKBONE_FLAG].value
    return load(workdir, values.adapt, values.config, values.texture, backbone, values.uncertainty)


def resolve_model(command_line: CommandLine, description: str) -> Model:
    """Return the model of the workdir or untrained recipe in `command_line`, and parse its flags.

    `description` says in the error what is missing.
    """
    target = command_line.parse_target(description)
    if target in recipes.MODULES and not has_model(target):
        enable_compilation_cache()
        command_line.flags.remove_flag_values(["adapt", "config", _BACKBONE_FLAG])
        config = recipes.get_recipe(target).defaults()
        _define_model_flags(command_line.flags, describe_untrained(config))
        model = untrained(command_line.override_config(config, target))
        if command_line.flags.uncertainty:
            raise InputError(
                "an untrained model has no intervals; run `imagine train`, then name its workdir"
            )
        is_textured = command_line.flags.texture
        return _replace_config(model, override_texture(model.saved.config, is_textured))
    model = load_model(command_line, target)
    _define_model_flags(command_line.flags, model)
    return _override_input_keys(command_line, model)


def list_paired_inputs(model: Model) -> list[str]:
    """Return the names of the inputs of `model` after the first, each of which is a flag."""
    return [*model.signature.inputs][1:]


def parse_value_inputs(values: flags.FlagValues, model: Model) -> dict[str, Any]:
    """Return the validated value inputs of `model` in `values`, and numbers that replace files."""
    inputs = model.signature.values.items()
    parsed = {name: x.parse(texts) for name, x in inputs if (texts := values[name].value)}
    numbers = {
        name: _parse_numbers(name, text)
        for name, field in model.signature.inputs.items()
        if field.validate_numbers and (text := values[name].value)
    }
    # The numbers stay JSON values, since they are part of the digest of a result.
    numbers = {name: numbers[name] for name in model.signature.validate_numbers(numbers)}
    return model.signature.validate_values(parsed) | numbers


def _parse_numbers(name: str, text: str) -> list[float] | str:
    """Return the numbers in `text`, the value of the flag `name`, or `text` if it is a path."""
    with suppress(ValueError):
        return [float(number) for number in text.split(",")]
    if not parse_path(text).exists():
        raise InputError(
            f"--{name} is {text!r}, which is neither numbers with commas nor an existing path"
        )
    return text


def _define_model_flags(values: flags.FlagValues, model: Model) -> None:
    """Define a flag in `values` for each further input of `model` and each option of its recipe."""
    for name in list_paired_inputs(model):
        flags.DEFINE_string(name, None, "A file or directory.", values)
    for name, value_input in model.signature.values.items():
        flags.DEFINE_multi_string(name, None, value_input.help, values)
    for name, (default, help_text, _) in model.recipe.options.items():
        if name not in values:  # `evaluate` has a `--seed` for every recipe.
            _DEFINE_FLAG[type(default)](name, default, help_text, flag_values=values)


def _override_input_keys(command_line: CommandLine, model: Model) -> Model:
    """Return the trained `model` with the `--config.KEY` flags that say how files are read."""
    config, keys = model.saved.config, model.recipe.config_rules.input_keys
    for key in command_line.list_config_keys():
        if key and key not in (*keys, BACKBONE_KEY):
            allowed = "".join(f", or give --config.{other}" for other in keys)
            raise InputError(f"a trained model keeps its --config.{key}; leave it out{allowed}")
    for key in keys:
        define_flag = _DEFINE_FLAG[type(config[key])]
        define_flag(f"config.{key}", config[key], "", flag_values=command_line.flags)
    command_line.parse_arguments()
    overrides = {key: command_line.flags[f"config.{key}"].value for key in keys}
    return _replace_config(model, {**config, **overrides})


def _replace_config(model: Model, config: Mapping[str, Any]) -> Model:
    return dataclasses.replace(model, saved=model.saved._replace(config=config))


def apply_config_options(model: Model, options: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """Return `model` with each of `options` that has a `config_key`, and the other options."""
    config, keywords = model.saved.config, {}
    for name, value in options.items():
        default, _, config_key = model.recipe.options[name]
        if not config_key:
            keywords[name] = value
        elif value != default:
            group, key = config_key.split(".")
            config = {**config, group: {**config[group], key: value}}
    return _replace_config(model, config), keywords
