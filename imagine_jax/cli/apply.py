"""`imagine apply`."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from absl import flags

from imagine_jax import __version__
from imagine_jax.allocator import keep_freed_memory
from imagine_jax.cli.command_line import CommandLine
from imagine_jax.cli.console import print_error
from imagine_jax.cli.models import (
    apply_config_options,
    list_paired_inputs,
    parse_value_inputs,
    resolve_model,
)
from imagine_jax.errors import InputError
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.inference.file_processing import PredictionOptions, apply_to_files
from imagine_jax.inference.jobs import JobContext, JobSummary
from imagine_jax.inference.predictor import check_sample_count, check_seed
from imagine_jax.io import images, videos
from imagine_jax.io.paths import parse_path
from imagine_jax.recipes.model import Model
from imagine_jax.storage.backbones import BACKBONE_KEY, load_model_backbone
from imagine_jax.storage.saved_model import get_parameters

_UNRELIABLE_STATUS = 3


def _compute_model_digest(
    model: Model, options: Mapping[str, Any], values: flags.FlagValues
) -> str:
    """Return a digest of `model` and `options`, which with the input files determine a result."""
    config, metadata, arrays = model.saved
    if backbone := load_model_backbone(config, metadata):
        config = {**config, BACKBONE_KEY: backbone.sha256}
    # A user's Task or Scene has no stable repr, so the config file that defines it is hashed.
    text = json.dumps([config, metadata, options], default=lambda value: type(value).__name__)
    code = None
    if "config" in values and isinstance(target := values.config, str):
        stem, _, argument = target.rpartition(".py")
        code = parse_path(f"{stem}.py").read_bytes(), argument
    # `metadata` has the fingerprint of the other arrays.
    parameters = get_parameters(model.saved).values()
    return compute_fingerprint(__version__, text, code, list(arrays), *parameters)


def _get_output_directory(command_line: CommandLine) -> Path:
    path = command_line.get_path("out")
    is_file_name = path.suffix.lower() in images.SUFFIXES | videos.SUFFIXES
    if not path.is_dir() and (path.exists() or is_file_name):
        raise InputError(f"{path} names a file; --out needs a directory")
    return path


def _get_paired_paths(
    command_line: CommandLine, model: Model, value_names: Collection[str]
) -> dict[str, Path]:
    """Return the paired inputs of `model`, and check that with `value_names` none is missing."""
    signature, values = model.signature, command_line.flags
    path_names = (x for x in list_paired_inputs(model) if x not in value_names)
    paths = {x: command_line.get_path(x) for x in path_names if values[x].present}
    names = [next(iter(signature.inputs)), *paths, *value_names]
    for name in signature.list_missing_inputs(names):
        raise InputError(f"--{name} is missing; {signature.format_missing_advice(name)}")
    if not signature.accepts_inputs(names):
        raise InputError(signature.format_choice_advice())
    return paths


def _get_sample_count(values: flags.FlagValues, model: Model) -> int:
    """Return the validated `--samples` of `values` for `model`, or 0 without that flag."""
    if values.samples is None:
        return 0
    if model.signature.sampling_error:
        raise InputError(f"--samples: {model.signature.sampling_error}")
    check_sample_count(values.samples, "--samples")
    return int(values.samples)


def _print_summary(summary: JobSummary, directory: Path) -> None:
    if summary.written:
        print(f"Wrote {summary.written} of {summary.total} results to {directory}")
    if summary.skipped:
        print(
            f"Skipped {summary.skipped} of {summary.total} results that are up to date in"
            f" {directory}; --overwrite redoes them"
        )


def run_apply(command_line: CommandLine) -> int:
    """Run a workdir's model or an untrained recipe on the files in `command_line`.

    Returns:
        The exit status: 1 if an example failed, and otherwise 3 if a result is unreliable.
    """
    model = resolve_model(command_line, "a workdir or a recipe, and the files to run it on")
    target, *arguments = command_line.parse_arguments()
    input_paths, values = [parse_path(argument) for argument in arguments], command_line.flags
    if not input_paths:
        raise InputError(f"name the files or directories to run the model on, after {target}")
    directory = _get_output_directory(command_line)
    value_inputs, sample_count = parse_value_inputs(values, model), _get_sample_count(values, model)
    paired_paths = _get_paired_paths(command_line, model, value_inputs)
    options = {name: values[name].value for name in model.recipe.options}
    output_options = {"samples": sample_count, "uncertainty": values.uncertainty}
    digest = _compute_model_digest(model, options | value_inputs | output_options, values)
    recipe_name = model.saved.config["recipe"]
    context = JobContext(directory, recipe_name, digest, values.overwrite, print_error)
    stored_config = model.saved.config
    model, keywords = apply_config_options(model, options)
    prediction_options = PredictionOptions(keywords.pop("seed", 0), value_inputs, sample_count)
    check_seed(prediction_options.seed, "--seed")
    signature = model.recipe.get_signature(model.saved, **keywords)
    if model.recipe.keeps_freed_memory:
        keep_freed_memory()
    if model.saved.config is not stored_config:
        _ = model.predictor  # This validates the overrides once, before any file is processed.
    summary = apply_to_files(
        lambda: model.predictor, signature, input_paths, paired_paths, context, prediction_options
    )
    _print_summary(summary, directory)
    return 1 if summary.failed else _UNRELIABLE_STATUS if summary.unreliable else 0
