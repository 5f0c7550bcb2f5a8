"""`imagine list`."""

from imagine_jax import recipes
from imagine_jax.cli.command_line import CommandLine
from imagine_jax.cli.console import print_table
from imagine_jax.config_validation import flatten_config
from imagine_jax.recipes import configuration


def run_list(command_line: CommandLine) -> int:
    """Print the config of the recipe or file in `command_line`, or else summarise each recipe."""
    if targets := command_line.parse_arguments(max_count=1):
        config = configuration.serialise_config(configuration.load_config(targets[0]))
        print_table({f"--config.{key}": repr(x) for key, x in flatten_config(config).items()})
        return 0
    for name in recipes.MODULES:
        recipe = recipes.get_recipe(name)
        print(f"{name}: {recipe.summary}")
        print(f"  {recipe.signature_summary}")
        if recipe.config_rules.untrained_keys:
            print(f"  needs no training: imagine apply {name} INPUT...")
        for flag, value_input in recipe.value_inputs.items():
            print(f"  apply --{flag}={value_input.syntax}: {value_input.help}")
        for flag, option in recipe.options.items():
            print(f"  apply --{flag}: {option.help}")
    return 0
