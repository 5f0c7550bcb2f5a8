"""Calibrated per-pixel intervals: their fit, their streaming, and the commands that use them."""

import json
import shutil
import warnings

import jax
import numpy as np
import pytest
from conftest import (
    extract_stored_run,
    load_image,
    make_hole_mask,
    make_image,
    read_code_blocks,
    read_example_commands,
    run_cli,
    save_image,
    train_inpaint,
    write_photos,
)
from scipy import stats

import imagine_jax
from imagine_jax.evaluation import uncertainty
from imagine_jax.evaluation.evaluator import EvaluationExample, Evaluator, evaluate_model
from imagine_jax.imagination import Layer, Task
from imagine_jax.inference import streaming
from imagine_jax.inference.predictor import Predictor, bind_predictor, create_key, stream_prediction
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.inference.uncertainty.calibration import ErrorSamples, fit_calibration
from imagine_jax.inference.uncertainty.predictor import extend_predictor
from imagine_jax.recipes import inpaint
from imagine_jax.recipes.custom.uncertainty import create_uncertainty_spec
from imagine_jax.recipes.inpaint.dataset import make_evaluation_masks
from imagine_jax.recipes.intrinsic.uncertainty import UNCERTAINTY as INTRINSIC_SPEC
from imagine_jax.recipes.layers.uncertainty import UNCERTAINTY as LAYERS_SPEC
from imagine_jax.storage.saved_model import SavedModel
from imagine_jax.storage.workdir import DatasetIdentity, Workdir

PAGE = "uncertainty.md"
# The half-width of the central 90% interval of a standard normal distribution.
NORMAL_HALF_WIDTH = stats.norm.ppf(0.95)


def sample_normal_errors(seed, count=8000):
    rng = np.random.default_rng(seed)
    log_std = rng.uniform(-5, -2, count)
    features = {"log_std": log_std, "unrelated": rng.random(count), "constant": np.ones(count)}
    errors = np.abs(rng.normal(0, np.exp(log_std))).astype(np.float32)
    return ErrorSamples(features, errors, np.arange(count) % 20)


def sample_errors(spec, predict, examples):
    evaluator = Evaluator(predict, {}, None, None, lambda *_: {})
    evaluator = uncertainty.enable_error_sampling(evaluator, spec)
    result = evaluate_model(evaluator, [lambda x=x: x for x in examples])
    return uncertainty.merge_samples(result.measurements)


def calibrate_predictor(spec, predict, examples):
    predictor = Predictor.without_network(lambda inputs, _: predict(inputs))
    samples = sample_errors(spec, bind_predictor(predictor), examples)
    return {name: fit_calibration(x) for name, x in samples.items()}


def stream_intervals(spec, predict, calibrations, inputs):
    predictor = Predictor.without_network(lambda inputs, _: predict(inputs))
    return stream_prediction(extend_predictor(predictor, spec, calibrations), inputs, create_key())


def test_half_widths_approach_the_true_quantiles():
    calibration, samples = fit_calibration(sample_normal_errors(0)), sample_normal_errors(1)
    half_widths = calibration.compute_half_widths(samples.features.items())
    expected = NORMAL_HALF_WIDTH * np.exp(samples.features["log_std"])
    np.testing.assert_allclose(half_widths, expected, rtol=0.25)
    scores = uncertainty.score_intervals(INTRINSIC_SPEC, "x", samples, half_widths)
    assert scores["x_coverage"] == pytest.approx(0.9, abs=0.015)
    constant_coverage = np.mean(samples.errors <= scores["x_constant_half_width"])
    assert constant_coverage == pytest.approx(scores["x_coverage"], abs=1e-3)
    assert scores["x_half_width"] < 0.9 * scores["x_constant_half_width"]


def test_cross_validation_never_uses_the_errors_of_the_scored_image():
    samples = sample_normal_errors(0, count=1000)
    is_changed = samples.source_ids == 7
    changed = samples._replace(errors=np.where(is_changed, 1, samples.errors))
    before, after = map(uncertainty.cross_validate, (samples, changed))
    np.testing.assert_array_equal(after[is_changed], before[is_changed])
    assert after[~is_changed].mean() > 1.05 * before[~is_changed].mean()


def test_half_widths_follow_a_parameter_in_the_unit_of_the_layer():
    task = Task(
        (Layer("depth", 5, value_range=(-1000, 3000)),),
        lambda layers, _: layers["depth"],
        sample_parameters=lambda key, _: {"noise_std": jax.random.uniform(key, (), "f4", 10, 100)},
        measurement="scan",
    )
    spec = create_uncertainty_spec(SavedModel({}, {"size": 16}, {}), task)
    rng = np.random.default_rng(0)

    def create_example(noise_std):
        depth = rng.uniform(0, 2000, (16, 16, 5))
        inputs = {"scan": rng.normal(depth, noise_std), "noise_std": noise_std}
        return EvaluationExample(inputs, {"depth": depth})

    def predict(inputs):
        return {"depth": inputs["scan"]}

    examples = map(create_example, np.linspace(20, 100, 24))
    calibrations = calibrate_predictor(spec, predict, examples)
    for noise_std in (30, 90):
        stream = stream_intervals(spec, predict, calibrations, create_example(noise_std).inputs)
        half_widths = stream.concatenate()["depth_uncertainty"]
        assert half_widths.shape == (16, 16, 1)
        assert half_widths.mean() == pytest.approx(NORMAL_HALF_WIDTH * noise_std, rel=0.15)
        assert not stream.auxiliary.warning
    stream = stream_intervals(spec, predict, calibrations, create_example(140).inputs)
    assert "not calibrated for this `noise_std`" in stream.auxiliary.warning


def separate_layers(inputs):
    image = inputs["image"]
    return {"alpha": (3 * image[..., :1] - 1).clip(0, 1), "foreground": image, "background": image}


@pytest.fixture(scope="module")
def layer_calibrations():
    def create_example(seed):
        inputs, rng = {"image": make_image(seed) / np.float32(255)}, np.random.default_rng(seed)
        truth = {n: rng.normal(x, 0.1 * x) for n, x in separate_layers(inputs).items()}
        return EvaluationExample(inputs, truth)

    return calibrate_predictor(LAYERS_SPEC, separate_layers, map(create_example, range(8)))


@pytest.mark.parametrize("working_size_px", [None, 100])
def test_streamed_half_widths_equal_whole_ones_and_buffer_few_rows(
    layer_calibrations, working_size_px, monkeypatch
):
    spec = LAYERS_SPEC._replace(working_size_px=working_size_px)
    inputs = {"image": np.random.default_rng(0).random((301, 23, 3), np.float32)}
    layers, produced_rows = separate_layers(inputs), []
    expected = stream_intervals(spec, separate_layers, layer_calibrations, inputs).concatenate()

    def generate_chunks():
        for start in range(0, 301, 43):
            produced_rows.append(rows := slice(start, start + 43))
            yield rows, {name: x[rows] for name, x in layers.items()}

    monkeypatch.setattr(streaming, "_CHUNK_PIXELS", 400)
    source, next_row = ChunkStream(301, generate_chunks()), 0
    for rows, chunk in stream_intervals(spec, lambda _: source, layer_calibrations, inputs).parts:
        assert rows.start == next_row > produced_rows[-1].stop - 100
        next_row = rows.stop
        for name, values in expected.items():
            np.testing.assert_allclose(chunk[name], values[rows], rtol=1e-4, err_msg=name)
    assert next_row == 301

    alpha = layers["alpha"]
    assert expected["alpha_uncertainty"].all()
    np.testing.assert_array_equal(expected["background_uncertainty"] > 0, alpha > 0.1)
    is_mixed = (alpha > 0.1) & (alpha < 0.9)
    np.testing.assert_array_equal(expected["foreground_uncertainty"] > 0, is_mixed)


def test_errors_are_sampled_uniformly_from_all_blocks(monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_PIXELS", 500)
    monkeypatch.setattr(uncertainty, "_SAMPLE_COUNT", 1000)
    ramp = np.linspace(0, 1, 4000, dtype=np.float32).reshape(200, 20, 1)
    example = EvaluationExample({"image": ramp}, {"alpha": np.zeros_like(ramp)})
    outputs = dict.fromkeys(("alpha", "foreground", "background"), ramp)
    samples = sample_errors(LAYERS_SPEC, lambda **_: outputs, [example])["alpha"]
    assert len(samples.errors) == 1000
    assert stats.kstest(samples.errors, "uniform").pvalue > 0.01
    np.testing.assert_array_equal(samples.features["image/intensity"], samples.errors)


def test_intrinsic_errors_ignore_the_gain_and_invalid_pixels():
    albedo, shading = (make_image(0, channels=n) / np.float32(255) for n in (3, 1))
    valid = ~make_hole_mask()
    truth = {"albedo": 0.5 * albedo * valid[..., None], "shading": shading**2, "valid": valid}
    example = EvaluationExample({"image": albedo * shading}, truth)
    outputs = {"albedo": albedo, "shading": shading}
    samples = sample_errors(INTRINSIC_SPEC, lambda **_: outputs, [example])
    assert len(samples["albedo"].errors) == valid.sum()
    assert samples["albedo"].errors.max() < 1e-5 < 0.01 < samples["shading"].errors.mean()


@pytest.fixture(scope="module")
def calibrated_run(workdir, tmp_path_factory):
    """The finished `workdir`, whose command is run again with enough images to hold out."""
    directory = tmp_path_factory.mktemp("calibrated")
    photos = write_photos(directory / "photos", range(160))
    # Moving the run to the new photos saves compiling a training step.
    run = Workdir(shutil.copytree(workdir, directory / "run"))
    config = {**run.read_record().config, "memory": {"image": str(photos)}}
    run.record_refit(config, DatasetIdentity("", set(), set()))
    result = train_inpaint(photos, run.root, steps=8)
    assert result.exit_code == 0, result.stderr
    return run.root


def test_documented_commands_give_intervals_that_cover_new_images(
    calibrated_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(calibrated_run, "run")
    originals = [make_image(seed) for seed in range(1000, 1030)]
    holes = ~make_evaluation_masks(inpaint.defaults(), 16, len(originals), seed=1)[..., 0]
    for index, (original, hole) in enumerate(zip(originals, holes, strict=True)):
        save_image(tmp_path / "holes" / f"{index}.png", hole)
        save_image(tmp_path / "originals" / f"{index}.png", original)
        save_image(tmp_path / "damaged" / f"{index}.png", original * ~hole[..., None])
    apply, evaluate, evaluate_files = read_example_commands(PAGE)
    apply, evaluate_files = ([*x, "--noinvert_hole"] for x in (apply, evaluate_files))

    assert run_cli(*(x for x in apply if x != "--uncertainty")).exit_code == 0
    plain_image = load_image("filled/0.png")
    assert run_cli(*apply).exit_code == 0
    filled, half_widths = (
        np.stack([load_image(f"filled/{index}{name}.png") for index in range(30)])
        for name in ("", ".image_uncertainty")
    )
    np.testing.assert_array_equal(filled[0], plain_image)
    assert half_widths.dtype == np.uint16
    assert half_widths[holes].all()
    assert not half_widths[~holes].any()
    half_widths, errors = half_widths / 65535, np.abs(filled / 255 - np.stack(originals) / 255)
    coverage = np.mean((errors <= half_widths)[holes])
    assert coverage == pytest.approx(0.9, abs=0.06)

    scores = json.loads(run_cli(*evaluate_files, "--json").stdout)
    assert scores["image_coverage"] == pytest.approx(coverage, abs=0.03)
    assert scores["image_half_width"] == pytest.approx(half_widths[holes].mean(), rel=1e-3)
    scores = json.loads(run_cli(*evaluate, "--json").stdout)
    assert scores["image_coverage"] == pytest.approx(0.9, abs=0.04)
    assert f"{scores['image_coverage']:.4g}" in (calibrated_run / "report.html").read_text()

    # The hole holds the truth here, and black in the file.
    namespace = {"image": originals[0] / np.float32(255), "hole": holes[0]}
    with warnings.catch_warnings(action="error"):
        exec(*read_code_blocks(PAGE, "python"), namespace)
    interval = namespace["upper"] - namespace["lower"]
    np.testing.assert_allclose(interval[..., :1] / 2, half_widths[0], atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "hole_shape"), [((16, 16), (16, 16)), ((16, 16, 4), (16, 16, 1))]
)
def test_grey_and_alpha_images_get_one_channel_of_half_widths(calibrated_run, shape, hole_shape):
    image, hole = np.random.default_rng(0).random(shape, np.float32), make_hole_mask()
    model = imagine_jax.load(calibrated_run, uncertainty=True)
    half_widths = model(image=image, hole=hole.reshape(hole_shape))["image_uncertainty"]
    np.testing.assert_array_equal(half_widths > 0, hole[..., None])


def test_unavailable_intervals_get_one_line_with_the_fix(calibrated_run, workdir, tmp_path):
    image = save_image(tmp_path / "photo.png", make_image(0))
    apply = "apply", image, f"--out={tmp_path / 'out'}"
    released = {
        name: extract_stored_run(name, tmp_path / name) for name in ("intrinsic", "denoise")
    }
    for target, (command, *arguments), expected in [
        (calibrated_run, (*apply, "--texture"), "--config.texture.enabled=True"),
        (calibrated_run, (*apply, "--adapt=2"), "leave out --adapt"),
        (calibrated_run, (*apply, "--box=1,1,5,5", "--samples=2"), "--uncertainty"),
        (calibrated_run, ("export", f"--out={tmp_path / 'm.jax'}"), "export without --uncertainty"),
        (workdir, apply, "fewer than 4 held-out images"),
        (released["intrinsic"], apply, "run its `imagine train` command again"),
        (released["denoise"], apply, "`denoise` has no per-pixel intervals"),
        ("inpaint", apply, "run `imagine train`"),
    ]:
        (error,) = run_cli(command, target, *arguments, "--uncertainty").errors
        assert expected in error
    assert not (tmp_path / "out").exists()
