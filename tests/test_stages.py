"""Stage selection for the model of an unfinished run, and the warning that reports it."""

import logging

import numpy as np
import pytest
from conftest import extract_stored_run
from ml_collections import ConfigDict

import imagine_jax
from imagine_jax.inference.stage_selection import select_stage
from imagine_jax.recipes import get_recipe
from imagine_jax.recipes.model import Model
from imagine_jax.storage.saved_model import SavedModel, read_model, write_model


@pytest.fixture
def log_capture(caplog, monkeypatch):
    """`caplog`, with log propagation restored, since the command line disables it."""
    monkeypatch.setattr(logging.getLogger("imagine_jax"), "propagate", True)
    return caplog


def load_unfinished(run, overrides=()):
    """Load a stored model of step 30 as if its run had been interrupted at that step."""
    saved = read_model(run / "model.npz")
    config = ConfigDict(saved.config)
    config.update_from_flattened_dict({"steps": 700, **dict(overrides)})
    write_model(run / "model.npz", saved._replace(config=config.to_dict()))
    return imagine_jax.load(run)


def predict_first_output(model, inputs):
    return next(iter(model(**inputs).values()))


@pytest.mark.parametrize("recipe", ["crf", "propagate"])
def test_an_unfinished_stage_does_not_affect_the_result(recipe, tmp_path, log_capture):
    """test_restoring.py covers the predictor that the other recipes with stages share."""
    is_video = recipe == "propagate"
    model = load_unfinished(
        extract_stored_run(recipe, tmp_path), {"stage.steps": 31} if is_video else {}
    )
    (message,) = log_capture.messages
    stage = "untrained filter" if is_video else "tuned Gaussian"
    assert f"at step 30 of 700; using the {stage}" in message

    # The model at the end of the previous stage, with NaN in every parameter learned after it.
    config, metadata, arrays = model.saved
    arrays = {k: x * np.nan if k.startswith("learned/") else x for k, x in arrays.items()}
    previous_stage_model = SavedModel(config, {**metadata, "step": 10}, {} if is_video else arrays)
    inputs, finished_outputs = (np.load(tmp_path / f"{name}.npz") for name in ("given", "expected"))
    result = predict_first_output(model, inputs)
    assert np.isfinite(result).all()
    np.testing.assert_array_equal(
        result, predict_first_output(Model(model.recipe, previous_stage_model), inputs)
    )
    assert not np.allclose(result, finished_outputs[finished_outputs.files[0]], atol=1e-3)


@pytest.mark.parametrize("recipe", ["inpaint", "segment", "propagate", "upsample", "denoise_mesh"])
def test_only_an_unfinished_run_logs_a_warning_with_its_step(recipe, tmp_path, log_capture):
    run = extract_stored_run(recipe, tmp_path)
    imagine_jax.load(run)
    assert not log_capture.messages
    load_unfinished(run)
    (message,) = log_capture.messages
    stage = "tuned Gaussian" if recipe in ("upsample", "denoise_mesh") else "latest weights"
    assert f"at step 30 of 700; using the {stage}" in message


@pytest.mark.parametrize(
    ("recipe", "step", "expected"),
    [
        ("denoise", 20, "gaussian"),
        ("denoise", 1149, "gaussian"),
        ("denoise", 1150, "learned"),
        ("crf", 499, "gaussian"),
        ("crf", 500, "learned"),
        ("propagate", 299, "untrained"),
        ("propagate", 300, "learned"),
    ],
)
def test_the_stage_of_a_default_run_changes_at_the_documented_step(recipe, step, expected):
    assert (
        select_stage(SavedModel(get_recipe(recipe).defaults().to_dict(), {"step": step}, {}))
        == expected
    )
