"""The registry of recipes, which connect a method to data and files. `MODULES` lists them."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ml_collections import ConfigDict

from imagine_jax.errors import InputError
from imagine_jax.inference.value_inputs import ValueInput
from imagine_jax.storage.saved_model import SavedModel

if TYPE_CHECKING:
    from imagine_jax.data.dataset import DatasetSplits
    from imagine_jax.evaluation.evaluator import Evaluator
    from imagine_jax.inference.predictor import Predictor
    from imagine_jax.inference.signature import Signature
    from imagine_jax.training.run import Run

# Each module has a `RECIPE`, and is imported on first use.
MODULES = {
    "inpaint": "imagine_jax.recipes.inpaint",
    "intrinsic": "imagine_jax.recipes.intrinsic",
    "layers": "imagine_jax.recipes.layers",
    "superres": "imagine_jax.recipes.superres",
    "crf": "imagine_jax.recipes.crf",
    "upsample": "imagine_jax.recipes.upsample",
    "denoise": "imagine_jax.recipes.denoise",
    "denoise_mesh": "imagine_jax.recipes.denoise_mesh",
    "segment": "imagine_jax.recipes.segment",
    "propagate": "imagine_jax.recipes.propagate",
    "sample": "imagine_jax.recipes.sample",
    "consensus": "imagine_jax.recipes.consensus",
}
# The recipe name of a `Task` in a user's config file.
CUSTOM = "custom"
# The module of a recipe's package that defines each function.
_FUNCTION_MODULES = {
    "load_dataset": "dataset",
    "train_model": "training",
    "get_signature": "predictor",
    "build_predictor": "predictor",
    "build_evaluator": "evaluation",
}


def import_lazily(name: str) -> Callable[..., Any]:
    """Return the function `name`, written `module:function`, importing it only when it is called.

    Each command then loads only the libraries that it uses.
    """
    return lambda *args, **kwargs: pkgutil.resolve_name(name)(*args, **kwargs)


def import_functions(package: str) -> dict[str, Any]:
    """Return the required functions of a `Recipe`, imported lazily from modules of `package`."""
    return {name: import_lazily(f"{package}.{x}:{name}") for name, x in _FUNCTION_MODULES.items()}


class Option(NamedTuple):
    """A flag of `apply`.

    Its value is a keyword argument of `get_signature`, unless it has a `config_key` or is named
    `seed`, which seeds the predictor's key.

    Attributes:
        default: Determines the flag's type. None is a boolean that may be unset.
        help: The text for `imagine list`.
        config_key: The dotted key in the model's config that a non-default value overrides.
    """

    default: bool | int | float | str | None
    help: str
    config_key: str = ""


class ConfigRules(NamedTuple):
    """How a recipe's config is validated, stored and changed.

    Attributes:
        validate: Raises `InputError` for a config with which the recipe cannot train.
        path_keys: The keys that name files or directories.
        mutable_keys: The keys or groups that a resumed run may change, beyond those of all recipes.
        untrained_keys: The keys or groups that define a model without training, if any do.
        input_keys: The keys that control how files are read, which `apply` may override.
        describe_code: Returns, for a config, the values to store in place of a user's code.
        restore_code: Returns the user's code, from a stored config and that of any config file.
    """

    validate: Callable[[ConfigDict], None] = lambda _: None
    path_keys: Sequence[str] = ()
    mutable_keys: Sequence[str] = ()
    untrained_keys: Sequence[str] = ()
    input_keys: Sequence[str] = ()
    describe_code: Callable[[ConfigDict], Mapping[str, Any]] = lambda _: {}
    restore_code: Callable[..., Mapping[str, Any]] = lambda stored_config, config: {}


class Recipe(NamedTuple):
    """The functions that train, apply and evaluate one kind of model.

    Attributes:
        summary: The first line for `imagine list`.
        signature_summary: The second line, which names the inputs and outputs. It is separate from
            `get_signature` so that `imagine list` imports no network or codec.
        defaults: Returns the locked default config, with the keys of `get_run_defaults`.
        load_dataset: Returns the splits for a config. The second argument is None for a new run.
            Otherwise it is the metadata of the model to resume or evaluate, or empty if that
            model is lost, so that the data is read as it was when the run began.
        train_model: Trains or resumes, with `train_stages` or `fit_once`.
        get_signature: Returns the inputs and outputs of a model. `options` are optional keywords.
        build_predictor: Returns the predictor of a model.
        build_evaluator: Returns the evaluator of a model. For a user's files the splits are None.
        config_rules: The checks and roles of the config keys.
        options: The recipe's flags of `apply`.
        retrieve_neighbours: Builds the neighbour tables of a run, if the recipe has any.
        has_checkpoints: Whether a run resumes from checkpoints, rather than from its model.
        keeps_freed_memory: Whether `apply` calls `allocator.keep_freed_memory`, which speeds up
            many repeated allocations but raises the peak memory for a large image.
        value_inputs: The `values` of the signature, which `imagine list` shows.
    """

    summary: str
    signature_summary: str
    defaults: Callable[[], ConfigDict]
    load_dataset: Callable[[ConfigDict, Mapping[str, Any] | None], "DatasetSplits"]
    train_model: Callable[["Run", "DatasetSplits"], SavedModel]
    get_signature: Callable[..., "Signature"]
    build_predictor: Callable[[SavedModel], "Predictor"]
    build_evaluator: Callable[[SavedModel, "DatasetSplits | None"], "Evaluator"]
    config_rules: ConfigRules = ConfigRules()
    options: Mapping[str, Option] = {}
    retrieve_neighbours: Callable[["Run", "DatasetSplits"], list[Path]] | None = None
    has_checkpoints: bool = True
    keeps_freed_memory: bool = False
    value_inputs: Mapping[str, ValueInput] = {}


def get_recipe(name: str) -> Recipe:
    """Return the recipe `name`."""
    if name not in MODULES:
        raise InputError(f"there is no recipe {name!r}; choose from: {', '.join(MODULES)}")
    recipe: Recipe = pkgutil.resolve_name(f"{MODULES[name]}:RECIPE")
    return recipe


def get_config_recipe(config: Mapping[str, Any]) -> Recipe:
    """Return the recipe of `config`, which may be a stored config or hold a user's `Task`."""
    if config["recipe"] != CUSTOM:
        return get_recipe(config["recipe"])
    from imagine_jax.recipes.custom import create_config_recipe

    return create_config_recipe(config)
