"""The Python interface to trained and untrained models."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from imagine_jax import recipes
from imagine_jax.config_validation import flatten_config
from imagine_jax.errors import InputError, format_error
from imagine_jax.inference import batches
from imagine_jax.inference.predictor import (
    Arrays,
    Predictor,
    check_sample_count,
    check_seed,
    create_key,
    stream_prediction,
    stream_samples,
)
from imagine_jax.inference.stage_selection import describe_stage
from imagine_jax.inference.streaming import Auxiliary, ChunkStream
from imagine_jax.io.paths import parse_path
from imagine_jax.recipes import configuration
from imagine_jax.storage.backbones import load_model_backbone
from imagine_jax.storage.saved_model import SavedModel, read_model
from imagine_jax.storage.workdir import Workdir

if TYPE_CHECKING:
    from imagine_jax.evaluation.evaluator import LabelledFiles
    from imagine_jax.inference.signature import Signature

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Model:
    """A saved model and its recipe. Call it with named arrays to get a dict of named arrays."""

    recipe: recipes.Recipe
    saved: SavedModel

    @cached_property
    def signature(self) -> "Signature":
        """The inputs and outputs, with the default value of every option."""
        return self.recipe.get_signature(self.saved)

    @cached_property
    def predictor(self) -> Predictor:
        """The predictor, which is built on first use."""
        return self.recipe.build_predictor(self.saved)

    def __call__(self, **inputs: ArrayLike | None) -> dict[str, np.ndarray]:
        """Return the outputs of one example, or of a batch.

        If the first input has a leading batch axis, so does every output. Each further array
        either has that axis too, or is shared by all examples, as value inputs always are.
        """
        arrays, values = self._validate_inputs(inputs)
        if not batches.is_batch(self.signature.inputs, arrays):
            stream = self._stream_outputs(arrays, values)
            _warn_about_results([stream.auxiliary])
            return stream.concatenate()
        examples = batches.split_batch(self.signature.inputs, arrays)
        results = batches.predict_examples(lambda x: self._stream_outputs(x, values), examples)
        outputs, auxiliaries = batches.stack_results(results, len(examples))
        _warn_about_results(auxiliaries)
        return outputs

    def strips(self, **inputs: ArrayLike | None) -> ChunkStream:
        """Return the outputs for `inputs` as a stream, whose `parts` are computed on demand."""
        stream = self._stream_outputs(*self._validate_example(inputs, "strips"))
        _warn_about_results([stream.auxiliary])
        return stream

    def draw_samples(
        self, sample_count: int, seed: int = 0, **inputs: ArrayLike | None
    ) -> dict[str, np.ndarray]:
        """Return `sample_count` plausible results for `inputs`, stacked along a new first axis.

        A sample depends only on `seed` and its index. With a `seed` of 0, the first is the result
        of calling the model. The model must be `inpaint` with texture, or a prior whose
        `generator_module` is stochastic.
        """
        if self.signature.sampling_error:
            raise InputError(self.signature.sampling_error)
        check_sample_count(sample_count, "`sample_count`")
        check_seed(seed, "`seed`")
        example = self.signature.prepare_inputs(*self._validate_example(inputs, "draw_samples"))
        streams = stream_samples(self.predictor, example, sample_count, seed)
        results = ((stream.concatenate(), stream.auxiliary) for stream in streams)
        samples, auxiliaries = batches.stack_results(results, sample_count)
        _warn_about_results(auxiliaries[:1])
        return samples

    def _stream_outputs(self, arrays: Arrays, values: Mapping[str, Any]) -> ChunkStream:
        inputs = self.signature.prepare_inputs(arrays, values)
        return stream_prediction(self.predictor, inputs, create_key())

    def _validate_example(
        self, keywords: Mapping[str, ArrayLike | None], method_name: str
    ) -> tuple[Arrays, Mapping[str, Any]]:
        """Return `_validate_inputs` of `keywords`, for a method that takes no batch."""
        arrays, values = self._validate_inputs(keywords)
        if batches.is_batch(self.signature.inputs, arrays):
            name = next(iter(self.signature.inputs))
            raise InputError(
                f"`{name}` has shape {arrays[name].shape}, which is a batch; call `{method_name}`"
                " on each example"
            )
        return arrays, values

    def _validate_inputs(
        self, keywords: Mapping[str, ArrayLike | None]
    ) -> tuple[Arrays, Mapping[str, Any]]:
        """Validate the names in `keywords`; return its arrays, and its validated value inputs."""
        signature = self.signature
        inputs = {name: value for name, value in keywords.items() if value is not None}
        if not signature.accepts_inputs(inputs):
            value_names = "".join(
                f", {name} (with or in place of {x.replaces})"
                if x.replaces
                else f", optional {name}"
                for name, x in signature.values.items()
            )
            raise InputError(
                f"this model takes {signature.format_inputs()}{value_names}; it was given"
                f" {list(inputs)}"
            )
        arrays = {
            name: _convert_to_array(name, value) if signature.inputs[name].is_array else value
            for name, value in inputs.items()
            if name in signature.inputs
        }
        return arrays, signature.validate_values(inputs)

    def evaluate(
        self,
        seed: int = 0,
        inputs: str | os.PathLike[str] | None = None,
        truth: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> dict[str, float]:
        """Return the model's scores, followed by each baseline's with its name as a prefix.

        Args:
            seed: Determines any random test inputs.
            inputs: A file or directory of inputs. By default the run's held-out data is scored,
                which must still be at its training paths.
            truth: The file or directory of the expected outputs for `inputs`.
            **keywords: With `inputs`, a path for each further input, such as `hole`; value
                inputs, such as `box`; and options that control how files are read, such as
                `invert_hole`.
        """
        from imagine_jax.evaluation.evaluator import evaluate_model

        if inputs is None and truth is None and not keywords:
            if not (self.saved.arrays or self.saved.metadata):
                raise InputError(
                    "an untrained model has no held-out data; add --inputs and --truth"
                )
            dataset = self.recipe.load_dataset(ConfigDict(self.saved.config), self.saved.metadata)
            evaluator = self.recipe.build_evaluator(self.saved, dataset)
            return evaluate_model(evaluator, evaluator.list_examples("test", seed)).flatten_scores()
        if inputs is None or truth is None:
            raise InputError("to score your own files, give both --inputs=DIR and --truth=DIR")
        evaluator = self.recipe.build_evaluator(self.saved, None)
        files = self._describe_labelled_files(
            inputs, truth, seed, keywords, evaluator.derived_inputs
        )
        return evaluate_model(evaluator, evaluator.list_file_examples(files)).flatten_scores()

    def _describe_labelled_files(
        self,
        inputs: str | os.PathLike[str],
        truth: str | os.PathLike[str],
        seed: int,
        keywords: Mapping[str, Any],
        derived_inputs: Sequence[str],
    ) -> "LabelledFiles":
        from imagine_jax.evaluation.evaluator import LabelledFiles

        option_names = {name for name, x in self.recipe.options.items() if not x.config_key}
        options = {name: x for name, x in keywords.items() if name in option_names}
        values = self.signature.validate_values(keywords) | self.signature.validate_numbers(
            keywords
        )
        paths = {
            n: x
            for n, x in keywords.items()
            if n not in {*options, *values, *self.signature.values}
        }
        for name in derived_inputs:
            if name in paths:
                raise InputError(f"`evaluate` takes `{name}` from --truth; leave out --{name}")
        names = [next(iter(self.signature.inputs)), *paths, *values, *derived_inputs]
        if not self.signature.accepts_inputs(names):
            missing = self.signature.list_missing_inputs(names)
            fix = "".join(f"; {self.signature.format_missing_advice(name)}" for name in missing)
            if self.signature.one_of:
                fix += f"; {self.signature.format_choice_advice()}"
            raise InputError(
                f"this model takes {self.signature.format_inputs()}; beside --inputs, it was given"
                f" {list(paths)}{fix}"
            )
        paired_paths = {name: parse_path(path) for name, path in paths.items()}
        return LabelledFiles(
            parse_path(inputs), parse_path(truth), paired_paths, options, seed, values
        )


def _warn_about_results(auxiliaries: Sequence[Auxiliary]) -> None:
    """Issue a `RuntimeWarning` for each problem in `auxiliaries`, at the caller of the `Model`."""
    for index, auxiliary in enumerate(auxiliaries):
        prefix = f"example {index} of the batch: " if len(auxiliaries) > 1 else ""
        for message in (auxiliary.warning, "" if auxiliary.is_reliable else auxiliary.message):
            if message:
                warnings.warn(prefix + message, RuntimeWarning, stacklevel=3)


def _convert_to_array(name: str, value: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"`{name}` is not an array: {format_error(error)}") from error


def describe_untrained(config: ConfigDict) -> Model:
    """Return the untrained model of `config` without validating it, which may need a download."""
    recipe = recipes.get_config_recipe(config)
    if not recipe.config_rules.untrained_keys:
        raise InputError(
            f"{config.recipe} needs training; run `imagine train`, then name its workdir"
        )
    return Model(recipe, SavedModel(configuration.serialise_config(config), {}, {}))


def untrained(config: ConfigDict) -> Model:
    """Validate `config`, and return the model of its recipe, which must need no training."""
    model = describe_untrained(config)
    keys = tuple(model.recipe.config_rules.untrained_keys)
    defaults = flatten_config(configuration.get_defaults(config).to_dict())
    for key, value in flatten_config(config.to_dict()).items():
        if value != defaults[key] and not key.startswith(keys):
            raise InputError(
                f"--config.{key} is for training; without a workdir, the config keys are"
                f" {', '.join(keys)}"
            )
    _ = model.predictor  # This validates the values.
    return model


def load(
    workdir: str | os.PathLike[str],
    adapt: int | None = None,
    config: str | os.PathLike[str] | ConfigDict | None = None,
    texture: bool | None = None,
    backbone: str | os.PathLike[str] | None = None,
    uncertainty: bool = False,
) -> Model:
    """Return the latest model that `imagine train` saved in `workdir`.

    For an unfinished run it logs a warning with the step, and uses the best completed stage.

    Args:
        workdir: The directory of the run. Nothing in it is executed as code.
        adapt: The number of adaptation steps for each input, in place of the run's `adapt.steps`.
        config: For your own `Task`, `Scene`, `Layered` or Flax module, its config or config file.
        texture: Whether to synthesise texture, in place of the run's `texture.enabled`.
        backbone: A directory or Hub name that has the weights of the run's `backbone`.
        uncertainty: Whether each output NAME of a prior comes with `NAME_uncertainty`, the
            half-width of its 90% interval at each pixel.
    """
    saved = read_model(Workdir(parse_path(workdir)).model)
    stored_config = configuration.complete_config(saved.config)
    if adapt is not None:
        if adapt < 0 or "adapt" not in stored_config:
            raise InputError(f"this model cannot adapt for {adapt} steps; leave out --adapt")
        stored_config["adapt"] = {**stored_config["adapt"], "steps": adapt}
    stored_config = configuration.override_texture(stored_config, texture)
    if isinstance(config, str | os.PathLike):
        config = configuration.load_config(os.fspath(config))
    rules = recipes.get_config_recipe(stored_config).config_rules
    if user_code := rules.restore_code(stored_config, config):
        stored_config |= user_code
    elif config is not None:
        raise InputError(
            f"a model of `{stored_config['recipe']}` stores its whole config; leave out --config"
        )
    saved = _relocate_backbone(saved._replace(config=stored_config), backbone)
    if warning := describe_stage(saved):
        _log.warning("warning: %s: %s", workdir, warning)
    recipe = recipes.get_config_recipe(stored_config)
    if uncertainty:
        from imagine_jax.recipes.uncertainty import add_uncertainty

        recipe = add_uncertainty(recipe, saved)
    return Model(recipe, saved)


def _relocate_backbone(saved: SavedModel, name: str | os.PathLike[str] | None) -> SavedModel:
    """Return `saved` with any `name` as its backbone, which must have the original weights."""
    # A model of `propagate` may contain one of `segment`, whose header is in the metadata.
    if header := saved.metadata.get("segmenter"):
        segmenter = _relocate_backbone(SavedModel(header["config"], header["facts"], {}), name)
        header = {**header, "config": segmenter.config}
        return saved._replace(metadata={**saved.metadata, "segmenter": header})
    config = configuration.override_backbone(saved.config, name)
    load_model_backbone(config, saved.metadata)
    return saved._replace(config=config)
