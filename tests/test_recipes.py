"""The registry: a new recipe needs only its module and its name."""

import json
import re

import example_recipe
import jax
import numpy as np
import pytest
from conftest import ROOT, load_image, make_image, parse_scores, run_cli, save_image

import imagine_jax
from imagine_jax import recipes
from imagine_jax.config_validation import flatten_config
from imagine_jax.recipes import configuration

WIDTH_FACTORS = {"gpu": 2, "pod": 4}


def test_the_documented_example_recipe_supports_every_command(tmp_path, monkeypatch):
    monkeypatch.setitem(recipes.MODULES, "brighten", "example_recipe")
    monkeypatch.chdir(tmp_path)
    assert "brighten: Undo a dimming." in run_cli("list").stdout
    assert "--config.dimming" in run_cli("list", "brighten").stdout

    assert parse_scores(run_cli("train", "brighten", "--workdir=run", "--config.steps=2"))
    assert 1.5 < imagine_jax.load("run").saved.arrays["gain"] < 1.95
    result = run_cli("train", "brighten", "--workdir=run")
    assert "Resuming from step 2" in result.stderr
    held_out = np.random.default_rng(0).random((10, 8, 8, 3), np.float32)[8:]
    expected = {"error": 0, "files": 2, "input_error": held_out.mean() / 2}
    assert parse_scores(result) == pytest.approx(expected, abs=1e-4)
    for name in WIDTH_FACTORS:
        target = f"{ROOT / 'configs' / name}.py:brighten"
        assert run_cli("train", target, "--workdir=run").stdout == result.stdout
    assert "Curves" in (tmp_path / "run" / "report.html").read_text()
    scores = json.loads(run_cli("evaluate", "run", "--json").stdout)
    assert scores == pytest.approx(expected, abs=1e-6)

    dimmed = make_image(0) // 2
    save_image(tmp_path / "dimmed" / "a.png", dimmed)
    assert run_cli("apply", "run", "dimmed", "--out=out").exit_code == 0
    np.testing.assert_array_equal(load_image("out/a.png"), 2 * dimmed)
    output = imagine_jax.load("run")(image=np.full((1, 1, 3), 0.25))["image"]
    np.testing.assert_allclose(output, [[[0.5] * 3]], atol=1e-6)

    save_image(tmp_path / "truth" / "a.png", 2 * dimmed + 5)
    scores = parse_scores(run_cli("evaluate", "run", "--inputs=dimmed", "--truth=truth"))
    expected = {"error": 5 / 255, "files": 1, "input_error": (dimmed.mean() + 5) / 255}
    assert scores == pytest.approx(expected, abs=1e-4)

    export = "export", "run", "--out=model.jax"
    assert "add --size" in run_cli(*export).errors[0]
    assert run_cli(*export, "--size=4x2").exit_code == 0
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    output = exported.call(image=np.full((2, 4, 3), 0.25, np.float32))["image"]
    np.testing.assert_allclose(output, np.full((2, 4, 3), 0.5), atol=1e-6)

    def build_numpy_predictor(model):
        predictor = example_recipe.build_predictor(model)
        return predictor._replace(predict_example=lambda _, x, key: {"image": np.array(x["image"])})

    recipe = example_recipe.RECIPE._replace(build_predictor=build_numpy_predictor)
    monkeypatch.setattr(example_recipe, "RECIPE", recipe)
    assert "must be plain JAX" in run_cli(*export, "--size=4x4").errors[0]


@pytest.mark.parametrize("name", recipes.MODULES)
@pytest.mark.parametrize("config_name", WIDTH_FACTORS)
def test_the_accelerator_configs_accept_every_recipe(config_name, name, tmp_path):
    target = f"{ROOT / 'configs' / config_name}.py:{name}"
    config = configuration.load_config(target)
    assert config.is_locked
    scaled = flatten_config(config.to_dict())
    default = flatten_config(recipes.get_recipe(name).defaults().to_dict())
    # A decoder is used in place of the generator.
    width_keys = default.keys() & {"decoder.width"}
    if width_keys := width_keys or default.keys() & {"generator.widths", "network.width"}:
        assert config.get("bfloat16", True)
        for key in width_keys:
            expected = np.multiply(WIDTH_FACTORS[config_name], default[key])
            np.testing.assert_array_equal(scaled[key], expected)
    else:
        assert scaled == default
    if "benchmark" in config:  # With neither a benchmark nor directories, it cannot start.
        (error,) = run_cli("train", target, f"--workdir={tmp_path}").errors
        assert re.search("no training data|a CRF learns from", error)
