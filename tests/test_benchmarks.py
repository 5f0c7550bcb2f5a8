"""The demo, the config files and the experiments, with few training steps."""

import functools
import os
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import numpy_scenes
import pytest
from conftest import ROOT, parse_scores, run_cli
from PIL import Image
from skimage import measure

import imagine_jax
from imagine_jax import messages, metrics
from imagine_jax.cli import demo
from imagine_jax.data.benchmarks import mnist
from imagine_jax.recipes import configuration
from imagine_jax.recipes.consensus import specs
from imagine_jax.recipes.sample.serialisation import build_scene
from imagine_jax.training import digit_classifier

load_cached_mnist_5k = functools.cache(mnist.load_mnist_5k)


@pytest.fixture
def fast_mnist(monkeypatch, optimised):
    """Parse the demo's digits only once, and train their classifier for fewer steps."""
    monkeypatch.setattr(mnist, "load_mnist_5k", load_cached_mnist_5k)
    monkeypatch.setattr(digit_classifier, "_STEPS", 200)


@pytest.mark.usefixtures("fast_mnist")
def test_the_demo_removes_an_object_and_learns_real_digits(tmp_path):
    flags = "--config.steps=400", "--config.save_every=400", "--config.batch_size=7"
    result = run_cli("demo", f"--workdir={tmp_path}", *flags)
    scores = parse_scores(result)
    assert scores["hole_mse"] < 0.084  # The mean of the ten nearest memories has this error.
    assert scores["accuracy"] > 0.8
    assert scores["intact_accuracy"] > 0.93
    assert f"Report: {tmp_path / 'report.html'}" in result.stdout

    paths = re.search(r"Before: (.+)\nAfter: (.+)\n(?s:.*)Report: ", result.stdout).groups()
    before, after = (np.asarray(Image.open(path), np.float32) / 255 for path in paths)
    x0, y0, x1, y1 = demo.OBJECT_BOX
    hole = np.zeros((*before.shape[:2], 1), bool)
    hole[y0:y1, x0:x1] = True
    np.testing.assert_array_equal(np.where(hole, 0, after), np.where(hole, 0, before))
    red_before, red_after = (
        (x[..., 0] > 4 * x[..., 1] + 0.1)[hole[..., 0]] for x in (before, after)
    )
    assert red_after.mean() < 0.25 * red_before.mean()
    assert metrics.texture_ratio(after, before, hole) > 0.3


def test_the_demo_runs_again_in_its_workdir(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "train_and_print", lambda *_: 0)
    output_path, contents = tmp_path / "object_removal" / "after" / "sumac.png", []
    for _ in range(2):
        result = run_cli("demo", f"--workdir={tmp_path}")
        assert not result.errors
        assert f"After: {output_path}" in result.stdout
        contents.append(output_path.read_bytes())
        output_path.write_bytes(contents[-1][:1000])
    assert contents[0] == contents[1]
    (error,) = run_cli("demo", f"--workdir={output_path}").errors
    assert "--workdir needs a directory" in error


@pytest.mark.usefixtures("fast_mnist")
def test_the_paper_config_uses_only_reconstruction_and_adversarial_losses(tmp_path):
    flags = "--config.benchmark=mnist_5k", "--config.steps=60", "--config.batch_size=15"
    config = ROOT / "configs" / "inpaint_mnist_paper.py"
    result = run_cli("train", config, f"--workdir={tmp_path}", *flags)
    assert parse_scores(result)["hole_mse"] < 0.3
    assert set(re.findall(r"(\w+)=[\d.]+", result.stderr)) == {
        "adversarial",
        "discriminator",
        "reconstruction",
        "validation_hole_psnr",
    }


SIMULATED_BENCHMARKS = ("consensus_circle", "consensus_square", "sample_room", "sample_tiles")


def load_benchmark_config(name):
    return configuration.load_config(str(ROOT / "configs" / f"{name}.py"))


@pytest.mark.parametrize(
    ("name", "render", "parameter_count"),
    [("room", numpy_scenes.render_rooms, 6), ("tiles", numpy_scenes.render_tiles, 24)],
)
def test_a_sampling_benchmark_simulates_the_papers_scene(name, render, parameter_count):
    config = load_benchmark_config(f"sample_{name}")
    configuration.validate_config(config)
    position, image = build_scene(config, None).simulate(jax.random.key(0))
    (expected,) = render(np.asarray(position)[None], 200)
    assert position.shape == (parameter_count,)
    assert np.std(np.moveaxis(image, -1, 0) - expected) == pytest.approx(0.02, rel=0.02)


def simulate_consensus_benchmark(name):
    config = load_benchmark_config(f"consensus_{name}")
    configuration.validate_config(config)
    model = specs.get_spec(config).build_model(config, specs.resolve_options(config), {}, 0)
    return jax.device_get(messages.simulate(model, jax.random.key(0), 100))


def test_the_circle_benchmark_simulates_ten_noisy_points():
    points, values = simulate_consensus_benchmark("circle")
    distances = np.linalg.norm(points - values["centre"][:, None], axis=-1)
    assert points.shape == (100, 10, 2)
    assert np.std(distances - np.abs(values["radius"])[:, None]) == pytest.approx(0.05, rel=0.1)


def test_the_square_benchmark_simulates_two_noisy_colours():
    images, values = simulate_consensus_benchmark("square")
    residuals = [images - values[name][:, None, None] for name in ("foreground", "background")]
    is_foreground = np.less(*(np.linalg.norm(x, axis=-1, keepdims=True) for x in residuals))
    assert images.shape == (100, 16, 16, 3)
    assert 0.1 < is_foreground.mean() < 0.6
    assert np.std(np.where(is_foreground, *residuals)) == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(
    "name",
    sorted({path.stem for path in (ROOT / "configs").glob("*_*.py")} - {*SIMULATED_BENCHMARKS}),
)
def test_a_benchmark_requires_data_dir(name, tmp_path):
    config, path = load_benchmark_config(name), ROOT / "configs" / f"{name}.py"
    if "generator" in config:
        configuration.validate_config(config)
    extra_flags = [f"--config.probabilities={tmp_path}"] * ("probabilities" in config)
    (error,) = run_cli("train", path, f"--workdir={tmp_path}", *extra_flags).errors
    assert "--config.data_dir" in error


def run_experiment(name, data_dir, output_directory, step_count):
    """Run `experiments/<name>.py` on the validation split, and return each method's PSNR."""
    script = ROOT / "experiments" / f"{name}.py"
    flags = f"--data_dir={data_dir}", f"--out={output_directory}", f"--steps={step_count}"
    # The experiments are compute-bound. LLVM's level 1 compiles faster than the default.
    xla_flags = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
    environment = os.environ | {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "False",
        "XLA_FLAGS": f"{xla_flags} {os.getenv('XLA_FLAGS', '')}",
    }
    command = [sys.executable, script, *flags, "--validate"]
    table = subprocess.check_output(command, env=environment, text=True)
    return {method: float(x) for method, x in re.findall(r"\| (\w+) \| ([\d.]+)", table)}


def test_the_inpainting_experiment_beats_its_baselines(data_dir, tmp_path):
    psnr = run_experiment("inpaint_flowers", data_dir, tmp_path, step_count=50)
    scores = imagine_jax.load(tmp_path / "inpaint_flowers_validate-True").evaluate()
    assert psnr["Ours"] == pytest.approx(scores["hole_psnr"], abs=0.01)
    # An untrained network returns the smooth fill, which already beats the biharmonic baseline.
    assert 15 < psnr["Biharmonic"] < scores["smooth_fill_hole_psnr"] < scores["hole_psnr"] - 0.02
    assert (tmp_path / "flowers.png").exists()


def test_the_superres_experiment_beats_bicubic(data_dir, tmp_path):
    psnr = run_experiment("superres_flowers", data_dir, tmp_path, step_count=60)
    assert 20 < psnr["Bicubic"] < psnr["Ours"]
    assert (tmp_path / "superres.png").exists()


def test_the_inpainting_protocol_draws_reproducible_ellipses_of_the_stated_size():
    sample_holes = runpy.run_path(ROOT / "experiments" / "hole_masks.py")["sample_holes"]
    holes = sample_holes("ellipses", 30)
    np.testing.assert_array_equal(sample_holes("ellipses", 3), holes[:3])
    regions = [measure.regionprops(np.uint8(hole))[0] for hole in holes]
    centres = np.array([x.centroid for x in regions])
    semi_axes = np.array([(x.axis_minor_length, x.axis_major_length) for x in regions]) / 2
    assert (centres.min(), centres.max()) == pytest.approx((70, 185), abs=5)
    assert (semi_axes.min(), semi_axes.max()) == pytest.approx((20, 43), abs=1.5)
    assert np.mean(sample_holes("ellipses", 30, 128)) == pytest.approx(np.mean(holes), rel=0.01)


def test_retinex_recovers_smooth_shading_from_piecewise_constant_albedo():
    retinex = runpy.run_path(ROOT / "experiments" / "retinex.py")["Retinex"]
    albedo = np.kron(np.random.default_rng(0).uniform(0.2, 1, (3, 3, 3)), np.ones((20, 20, 1)))
    shading = 0.3 + np.indices((60, 60, 1)).sum(axis=0) / 200
    layers = retinex(albedo * shading, np.ones((60, 60), bool))(brightness=1.0, colour=0.01)
    assert np.std(np.log(layers["shading"] / shading)) < 0.1 * np.std(np.log(shading))
