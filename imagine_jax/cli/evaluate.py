"""`imagine evaluate`."""

import json

from imagine_jax.cli.command_line import CommandLine
from imagine_jax.cli.console import print_scores
from imagine_jax.cli.models import (
    apply_config_options,
    list_paired_inputs,
    parse_value_inputs,
    resolve_model,
)


def run_evaluate(command_line: CommandLine) -> int:
    """Print the scores of the model in `command_line`, on held-out data or on labelled files."""
    model, values = resolve_model(command_line, "a workdir or a recipe"), command_line.flags
    command_line.parse_arguments(max_count=1)
    path_names = "inputs", "truth", *list_paired_inputs(model)
    paths = {name: command_line.get_path(name) for name in path_names if values[name].present}
    options = {name: values[name].value for name in model.recipe.options if values[name].present}
    model, keywords = apply_config_options(model, options)
    keywords |= parse_value_inputs(values, model)
    scores = model.evaluate(**{**paths, **keywords, "seed": values.seed})
    if values.json:
        print(json.dumps(scores))
    else:
        print_scores(scores)
    return 0
