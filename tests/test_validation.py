"""Validation during training, the report of a stopped run, `max_minutes`, and labelled files."""

import base64
import json
import re
import signal
import struct
import time

import cv2
import example_recipe
import numpy as np
import pytest
from conftest import (
    assert_same_model,
    extract_stored_run,
    make_hole_mask,
    make_image,
    parse_scores,
    read_directory,
    run_cli,
    run_two_processes,
    save_image,
    train_inpaint,
)
from scipy import ndimage
from tensorboardX.proto.event_pb2 import Event
from tqdm import tqdm

import imagine_jax
from imagine_jax import cli, recipes
from imagine_jax.image.interpolation import interpolate_holes
from imagine_jax.recipes import runs
from imagine_jax.storage.saved_model import read_model, write_model
from imagine_jax.training.stages import train_stages
from imagine_jax.training.time_budget import TimeBudget

# With this much dimming, the gain is far from converged after 40 steps.
DIMMING = 0.1
HELD_OUT = np.random.default_rng(0).random((10, 8, 8, 3), np.float32)[8:]
# A fake step is so long that the real time of a test is negligible.
STEP_MINUTES = 60


@pytest.fixture(autouse=True)
def _register_example_recipe(monkeypatch):
    monkeypatch.setitem(recipes.MODULES, "brighten", "example_recipe")


@pytest.fixture
def advance_clock(monkeypatch):
    """A function that advances `time.monotonic` by some minutes. Each training step calls it."""
    monotonic, offsets = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 60 * sum(offsets))
    # The default start time would come from the real clock.
    monkeypatch.setattr(runs, "TimeBudget", lambda minutes: TimeBudget(minutes, time.monotonic()))
    call_after_steps(monkeypatch, lambda _: offsets.append(STEP_MINUTES))
    return offsets.append


def call_after_steps(monkeypatch, callback):
    """Call `callback` with the step count after each training step."""
    update = tqdm.update

    def update_and_call(bar, count=1):
        update(bar, count)
        if bar.desc.startswith("Training"):
            callback(bar.n)

    monkeypatch.setattr(tqdm, "update", update_and_call)


def build_arguments(workdir, **overrides):
    flags = (f"--config.{key}={x}" for key, x in {"dimming": DIMMING, **overrides}.items())
    return "train", "brighten", f"--workdir={workdir}", *flags


def train_example(workdir, **overrides):
    return run_cli(*build_arguments(workdir, **overrides))


def read_step(workdir):
    return read_model(workdir / "model.npz").metadata["step"]


def compute_expected_error(workdir):
    gain = read_model(workdir / "model.npz").arrays["gain"].item()
    return float(np.abs(gain * DIMMING * HELD_OUT - HELD_OUT).mean())


def read_report(workdir):
    """Return the report's status sentence, the model's `error` and the SVG of the curves."""
    page = (workdir / "report.html").read_text()
    error = re.search(r">error</th>.*<td>(.*?)</td></tr>", page)[1]
    curves = re.search(r'svg\+xml;base64,(.*?)"', page)[1]
    return re.search("<p>(.*)</p>", page)[1], float(error), base64.b64decode(curves).decode()


def read_scalars(workdir, tag):
    """Return the step and value of each TensorBoard event of `tag`."""
    scalars = []
    for _, content in sorted(read_directory(workdir / "tensorboard").items()):
        while content:
            (length,) = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            scalars += [(event.step, x.simple_value) for x in event.summary.value if x.tag == tag]
    return scalars


@pytest.mark.parametrize("is_terminal", [True, False])
def test_validation_scores_reach_the_progress_bar_and_tensorboard(
    tmp_path, monkeypatch, capsys, is_terminal
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    assert cli.main(build_arguments(tmp_path, evaluate_every=15, save_every=25)) == 0
    scalars = dict(read_scalars(tmp_path, "held_out/error"))
    assert [*scalars] == [15, 25, 30, 40]
    assert (np.diff([*scalars.values()]) < 0).all()
    assert scalars[40] == pytest.approx(compute_expected_error(tmp_path), rel=1e-5)
    stderr = capsys.readouterr().err
    assert ("\r" in stderr) == is_terminal
    displayed = dict(re.findall(r" (\d+)/40 [^\r\n]*validation_error=([\d.]+)", stderr))
    for step, score in scalars.items():
        assert float(displayed[str(step)]) == pytest.approx(score, abs=1e-3)


@pytest.mark.usefixtures("advance_clock")
def test_the_report_is_refreshed_during_training(tmp_path, monkeypatch):
    reports = []
    call_after_steps(monkeypatch, lambda step: step == 30 and reports.append(read_report(tmp_path)))
    assert train_example(tmp_path, evaluate_every=25).exit_code == 0
    scalars = dict(read_scalars(tmp_path, "held_out/error"))
    ((status, error, curves),) = reports
    assert status == "Training is in progress, at step 25 of 40."
    assert error == pytest.approx(scalars[25], rel=1e-3)
    assert "held_out/error" in curves
    status, error, _ = read_report(tmp_path)
    assert status == "Training finished after 40 steps."
    assert error == pytest.approx(scalars[40], rel=1e-3)


def test_a_run_stopped_by_a_signal_reports_the_scores_of_its_saved_model(tmp_path, monkeypatch):
    call_after_steps(monkeypatch, lambda step: step == 7 and signal.raise_signal(signal.SIGTERM))
    result = train_example(tmp_path)
    assert (result.exit_code, result.stdout, read_step(tmp_path)) == (143, "", 9)
    status, error, curves = read_report(tmp_path)
    assert "stopped at step 9 of 40" in status
    assert error == pytest.approx(compute_expected_error(tmp_path), rel=1e-3)
    assert "loss/mse" in curves


@pytest.mark.usefixtures("advance_clock")
def test_a_time_limited_run_ends_cleanly_and_continues_to_the_same_weights(tmp_path):
    run, start_time = tmp_path / "limited", time.monotonic()
    result = train_example(run, max_minutes=30 * STEP_MINUTES)
    assert 0.9 < (time.monotonic() - start_time) / (60 * 30 * STEP_MINUTES) < 1
    step = read_step(run)
    assert (run / "checkpoints" / str(step)).is_dir()
    assert parse_scores(result)["error"] == pytest.approx(compute_expected_error(run), abs=1e-4)
    status, error, _ = read_report(run)
    assert f"reached max_minutes=1800 at step {step} of 40" in status
    assert status in result.stderr
    assert error == pytest.approx(compute_expected_error(run), rel=1e-3)

    result = train_example(run, max_minutes=30 * STEP_MINUTES)
    assert f"Resuming from step {step}" in result.stderr
    assert read_report(run)[0] == "Training finished after 40 steps."
    assert [x for x, _ in read_scalars(run, "held_out/error")] == [0, step, 40]
    assert parse_scores(result) == parse_scores(train_example(tmp_path / "unlimited"))
    assert_same_model(run, tmp_path / "unlimited")


def test_a_tiny_time_limit_still_trains_two_steps_and_scores_one_example(tmp_path):
    for expected_step in (2, 4):
        result = train_example(tmp_path, max_minutes=1e-9)
        assert (parse_scores(result)["files"], read_step(tmp_path)) == (1, expected_step)
        assert "1 of 2 examples were scored in time" in result.stderr
    assert parse_scores(train_example(tmp_path, max_minutes=0))["files"] == 2
    assert read_step(tmp_path) == 40


@pytest.mark.parametrize("value", ["nan", "-1", "inf", "soon"])
def test_an_invalid_time_limit_prints_one_error(tmp_path, value):
    result = train_example(tmp_path / "run", max_minutes=value)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert re.match(f"error: .*max_minutes.*{value}", line)
    assert not (tmp_path / "run").exists()


def test_a_stage_is_not_started_if_its_setup_would_exceed_the_time_limit(
    tmp_path, monkeypatch, advance_clock
):
    def train_in_short_stages(run, initial_stage, build_stage, **functions):
        def build_slow_stage(step, state):
            advance_clock(10 * STEP_MINUTES)
            return initial_stage._replace(end_step=step + 2)

        return train_stages(run, initial_stage, build_stage=build_slow_stage, **functions)

    monkeypatch.setattr(example_recipe, "train_stages", train_in_short_stages)
    assert train_example(tmp_path, max_minutes=35 * STEP_MINUTES).exit_code == 0
    assert "at step 4 of 40" in read_report(tmp_path)[0]


def test_all_processes_follow_the_clock_of_the_primary_process(tmp_path):
    arguments = build_arguments(tmp_path, batch_size=4, max_minutes=60)
    plans = [{"clock_jump": 3300, "step": 20}, {"clock_jump": 7200, "step": 5}]
    primary, secondary = run_two_processes(arguments, arguments, plans=plans)
    assert (secondary.exit_code, read_step(tmp_path)) == (0, 22), secondary.stderr
    expected_error = compute_expected_error(tmp_path)
    assert parse_scores(primary)["error"] == pytest.approx(expected_error, abs=1e-4)
    assert "reached max_minutes=60 at step 22 of 40" in read_report(tmp_path)[0]


def test_all_processes_name_a_nan_time_limit_as_invalid(tmp_path):
    arguments = build_arguments(tmp_path, batch_size=4, max_minutes="nan")
    for result in run_two_processes(arguments, arguments):
        (error,) = result.errors
        assert "--config.max_minutes is nan; it must be from 0 to" in error


@pytest.fixture
def labelled_files(tmp_path, monkeypatch):
    """The originals and holes by stem, whose files are written to the working directory."""
    monkeypatch.chdir(tmp_path)
    examples = {f"{i}": (make_image(100 + i), np.roll(make_hole_mask(), i, 1)) for i in range(3)}
    for stem, (original, hole) in examples.items():
        save_image(tmp_path / "damaged" / f"{stem}.png", original * ~hole[..., None])
        save_image(tmp_path / "holes" / f"{stem}.png", hole)
        save_image(tmp_path / "inverted" / f"{stem}.png", ~hole)
        save_image(tmp_path / "originals" / f"{stem}.png", original)
    return examples


def test_scores_on_labelled_files_match_numpy_without_the_training_data(
    workdir, tmp_path, labelled_files
):
    saved = read_model(workdir / "model.npz")
    config = {**saved.config, "memory": {"image": str(tmp_path / "deleted")}}
    write_model(tmp_path / "run" / "model.npz", saved._replace(config=config))
    model, errors = imagine_jax.load("run"), {"": [], "smooth_fill_": []}
    log_ratios = {prefix: [] for prefix in errors}
    for original, hole in labelled_files.values():
        interior = ndimage.binary_erosion(hole, np.ones((5, 5)), border_value=1)
        truth, visible = np.float32(original / 255), ~hole[..., None]
        filled = model(image=truth * visible, hole=hole)["image"]
        for prefix, image in zip(errors, (filled, interpolate_holes(truth, visible)), strict=True):
            errors[prefix].append(np.mean((np.asarray(image) - truth)[hole] ** 2))
            laplacians = (ndimage.laplace(np.mean(x, -1))[interior] for x in (image, truth))
            log_ratios[prefix].append(np.subtract(*(np.log(abs(x).mean()) for x in laplacians)))
    expected = {"images": 3}
    for prefix, values in errors.items():
        expected[f"{prefix}hole_mse"] = np.mean(values)
        expected[f"{prefix}hole_psnr"] = np.mean(-10 * np.log10(values))
        expected[f"{prefix}texture_ratio"] = np.exp(np.mean(log_ratios[prefix]))

    command = "evaluate", "run", "--inputs=damaged", "--truth=originals"
    scores = json.loads(run_cli(*command, "--hole=holes", "--json").stdout)
    assert scores == pytest.approx(expected, rel=1e-4)
    assert model.evaluate(inputs="damaged", truth="originals", hole="holes") == scores
    inverted_scores = parse_scores(run_cli(*command, "--hole=inverted", "--invert_hole"))
    assert inverted_scores == pytest.approx(scores, abs=1e-4)

    # The truth may have 16 bits and an alpha channel.
    rgba = np.dstack([labelled_files["0"][0], np.full((16, 16), 255, np.uint8)])
    cv2.imwrite("deep.png", 257 * rgba[..., [2, 1, 0, 3]].astype(np.uint16))
    scores = model.evaluate(inputs="damaged/0.png", truth="deep.png", hole="holes/0.png")
    assert scores["hole_mse"] == pytest.approx(errors[""][0], rel=1e-4)


@pytest.mark.usefixtures("labelled_files")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--inputs=damaged --hole=holes", "both --inputs=DIR and --truth=DIR"),
        ("--truth=originals", "both --inputs=DIR and --truth=DIR"),
        ("--invert_hole", "both --inputs=DIR and --truth=DIR"),
        ("--inputs=damaged --truth=originals", "add --hole=PATH"),
        ("--inputs=damaged --truth= --hole=holes", "--truth is missing"),
        ("--inputs=damaged --truth=originals --guide=holes", "flag 'guide'"),
        ("--inputs=damaged --truth=missing --hole=holes", "missing does not exist"),
        ("--inputs=damaged --truth=originals/0.png --hole=holes", "one file for 3 inputs"),
        ("--inputs=damaged --truth=incomplete --hole=holes", "damaged/1.png"),
        ("--inputs=damaged/0.png --truth=wide.png --hole=holes/0.png", "wide.png is 20x16, but"),
        ("--inputs=damaged/0.png --truth=corrupt.png --hole=holes/0.png", "corrupt.png"),
        ("--inputs=damaged --truth=originals --hole=empty.png", "0.png: its hole is empty"),
        ("--inputs=damaged --truth=originals --hole=inverted", "add --invert_hole"),
    ],
)
def test_invalid_labelled_files_print_one_error(workdir, tmp_path, flags, message):
    save_image(tmp_path / "incomplete" / "0.png", make_image(0))
    save_image(tmp_path / "wide.png", make_image(0, 16, 20))
    save_image(tmp_path / "empty.png", np.zeros((16, 16), bool))
    (tmp_path / "corrupt.png").write_bytes((tmp_path / "wide.png").read_bytes()[:100])
    result = run_cli("evaluate", workdir, *flags.split())
    assert (result.exit_code, result.stdout) == (1, "")
    (error,) = result.errors
    assert message in error


@pytest.mark.usefixtures("labelled_files")
def test_a_resumed_run_checks_added_hole_masks_unless_it_predates_the_check(photos, tmp_path):
    run, flags = tmp_path / "run", ("--config.inputs=damaged", "--config.holes=holes")
    assert train_inpaint(photos, run, *flags, steps=1).exit_code == 0
    save_image(tmp_path / "damaged" / "added.png", make_image(110))
    save_image(tmp_path / "holes" / "added.png", ~make_hole_mask())
    (error,) = train_inpaint(photos, run, *flags, steps=2).errors
    assert re.search("added.png: the hole would cover 90%.*hole_background=white", error)

    saved = read_model(run / "model.npz")
    release = read_model(extract_stored_run("inpaint", tmp_path / "release") / "model.npz")
    metadata = {key: saved.metadata[key] for key in release.metadata}
    write_model(run / "model.npz", saved._replace(metadata=metadata))
    assert "Resuming from step 1" in train_inpaint(photos, run, *flags, steps=2).stderr
    assert train_inpaint(photos, run, *flags, steps=2, command="retrieve").exit_code == 0
