"""Fitting the forests of a layered model, and calibrating its standard deviations."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imagine_jax import messages
from imagine_jax.config_validation import Ranges, check_choices, check_ranges
from imagine_jax.data.probabilistic import faces
from imagine_jax.data.probabilistic.problems import (
    CALIBRATION_STREAM,
    TRAINING_STREAM,
    simulate_problems,
)
from imagine_jax.errors import InputError
from imagine_jax.io import arrays
from imagine_jax.messages.calibration import fit_calibration_scales
from imagine_jax.recipes.consensus import defaults
from imagine_jax.recipes.consensus.dataset import PeopleDataset, load_held_out_problems
from imagine_jax.recipes.consensus.predictor import OPTIONS_KEY, SCALES_KEY, ConsensusInference
from imagine_jax.recipes.consensus.specs import SPECS, get_spec, resolve_options
from imagine_jax.runtime.distributed import run_on_primary_process
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.training.fitting import fit_once
from imagine_jax.training.run import Run

_MIN_EXAMPLES, _CALIBRATION_PROBLEMS = 10, 500
_RANGES: Ranges = {
    "sigma": (0, 1e6),
    "circle.points": (3, 1024),
    **{f"circle.{key}": (-1e9, 1e9) for key in ("x", "y")},
    **{f"circle.{key}": (1e-6, 1e6) for key in ("centre_deviation", "radius", "radius_deviation")},
    "forest.trees": (1, 64),
    "forest.depth": (0, 16),
    "forest.leaf": (0, math.inf),
    "forest.ridge": (0, 1e9),
    "forest.rows": (10, 1_000_000),
    "iterations": (0, 1000),
    "test.problems": (1, 100_000),
    "test.iterations": (1, 1000),
}

_log = logging.getLogger(__name__)


def validate_config(config: ConfigDict) -> None:
    """Raise `InputError` if `config` has a value that is invalid for its model."""
    check_ranges(config, _RANGES | ({"size": (8, 192)} if config.size else {}))
    if not isinstance(config.model, messages.Layered):
        check_choices(config, {"model": SPECS})
    spec, values, default_values = get_spec(config), config.to_dict(), defaults().to_dict()
    sources = "auto", "samples", "beliefs", *(["labels"] if "inputs" in spec.config_keys else [])
    check_choices(config, {"source": sources, "message": ("auto", "once", "kept")})
    for key in ("inputs", "size", "sigma", "circle"):
        if key not in spec.config_keys and values[key] != default_values[key]:
            raise InputError(f"--config.{key} does not apply to this model; leave it out")
    spec.validate_options(config, resolve_options(config))
    if config.steps * config.batch_size < _MIN_EXAMPLES:
        raise InputError(f"--config.steps times batch_size must be at least {_MIN_EXAMPLES}")


def train_model(run: Run, dataset: PeopleDataset) -> SavedModel:
    """Fit and calibrate the model of `run` on `dataset`, and write an example problem."""
    config, people = run.config, dataset.train

    def fit_model(step_count: int) -> SavedModel:
        count = step_count * config.batch_size
        model = _fit_forests(run, people, count)
        if people:  # Calibration needs people that the forests have not seen, so they are refitted.
            fold = faces.split_fold(people)
            inference = ConsensusInference(_fit_forests(run, fold.train, count))
            problems = faces.build_face_problems(fold.held_out)
        else:
            inference = ConsensusInference(model)
            problems = simulate_problems(
                inference.model, config.seed, CALIBRATION_STREAM, _CALIBRATION_PROBLEMS
            )
        marginals = inference.batch(problems.observed)
        scales = fit_calibration_scales(inference.model, marginals, problems.truth)
        return model._replace(metadata={**model.metadata, SCALES_KEY: scales})

    def is_reusable(model: SavedModel, step_count: int) -> bool:
        expected = dataset.load_training_data().metadata
        expected = {**expected, **_describe_fit(config, step_count * config.batch_size)}
        return all(model.metadata.get(key) == value for key, value in expected.items())

    def write_example() -> None:
        if dataset.evaluation:  # Their truth is not needed, and takes long to compute.
            observed = np.concatenate([person.images for person in dataset.evaluation])[..., None]
        else:
            inference = ConsensusInference(model._replace(config=config.to_dict()))
            observed = load_held_out_problems(inference, (), 0).observed
        index = np.random.default_rng(0).permutation(len(observed))[0]
        arrays.write_unless_user_file(run.workdir.root / "example.npy", observed[index])

    model = fit_once(run, fit_model, is_reusable, math.ceil(_MIN_EXAMPLES / config.batch_size))
    run_on_primary_process(write_example)
    return model


def _describe_fit(config: ConfigDict, count: int) -> dict[str, Any]:
    return {OPTIONS_KEY: resolve_options(config)._asdict(), "examples": count}


def _fit_forests(run: Run, people: Sequence[faces.Person], count: int) -> SavedModel:
    """Return an uncalibrated model for `count` problems, whose config has any custom model."""
    config, spec, options = run.config, get_spec(run.config), resolve_options(run.config)
    _log.info("Fitting forests to the %s of %d problems", options.source, count)
    priors = faces.fit_face_priors(people) if people else {}
    model = spec.build_model(config, options, priors, 0)
    spec.validate_model(model)
    targets: Mapping[str, Any]
    if people and options.source != "samples":
        observed, targets, *_ = faces.sample_labelled_faces(people, count, config.seed)
    else:
        observed, targets, *_ = simulate_problems(model, config.seed, TRAINING_STREAM, count)
    if options.source == "beliefs":
        targets = messages.converged(model, observed)
    growth = messages.Growth(**config.forest)._replace(leaf=options.leaf, ridge=options.ridge)
    forests = messages.fit_predictors(model, observed, targets, growth, config.seed)
    metadata = {**_describe_fit(config, count), SCALES_KEY: {}}
    saved = run.create_model({"forests": forests, "priors": priors}, **metadata)
    return saved._replace(config=config.to_dict())
