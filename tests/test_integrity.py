"""Damaged, temporarily unreadable and half-updated workdirs."""

import errno
import json
import re
import shutil
import signal
import zlib
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from conftest import assert_same_model, extract_stored_run, read_directory, run_cli, train_inpaint
from gcsfs.retry import HttpError
from ml_collections import ConfigDict
from test_streaming import bucket  # noqa: F401

import imagine_jax
from imagine_jax.data.adversarial.neighbours import TABLE_FORMAT
from imagine_jax.errors import InputError, Stopped
from imagine_jax.evaluation.evaluator import EvaluationResult
from imagine_jax.recipes import configuration, runs
from imagine_jax.storage.archive import FileFormat, read_archive
from imagine_jax.storage.integrity import DamagedFileError
from imagine_jax.storage.saved_model import SavedModel, read_model, write_model
from imagine_jax.storage.workdir import DatasetIdentity, ResumeRules, Workdir, list_checkpoint_steps
from imagine_jax.training import checkpoints


def flip_bit(content, index):
    flipped = bytearray(content)
    flipped[index // 8] ^= 1 << index % 8
    return bytes(flipped)


def flip_bits(path, count=None):
    """Yield once for each of `count` random bits of the file, or all, with that bit flipped."""
    content = path.read_bytes()
    for index in np.random.default_rng(0).permutation(8 * len(content))[:count]:
        with path.open("r+b") as file:  # On ext4, truncating to 0 bytes forces a write to disk.
            file.write(flip_bit(content, index))
            file.truncate()
        yield
    path.write_bytes(content)


def assert_equal_or_rejected(read, path, count=None):
    expected, error_count = read(), 0
    for _ in flip_bits(path, count):
        try:
            np.testing.assert_equal(read(), expected)
        except DamagedFileError:
            error_count += 1
    assert error_count


def test_the_header_checksum_keeps_its_definition():
    canonical = b'{"a": [1, 0.5], "b": "\\u00e9", "format": "run", "version": 1}'
    header = FileFormat("run", 1).stamp_header({"b": "é", "a": (1, 0.5)})
    assert header["checksum"] == zlib.crc32(canonical)


def test_no_flipped_bit_changes_a_model(tmp_path):
    path = tmp_path / "model.npz"
    # One bit turns either name into the other.
    arrays = {"w0": np.float32([[1, 2]]), "w1": np.int32(3)}
    write_model(path, SavedModel({"steps": 3}, {}, arrays))
    assert_equal_or_rejected(lambda: tuple(read_model(path)), path, 4000)


def test_a_smaller_shape_in_a_large_array_is_detected(tmp_path):
    path = tmp_path / "model.npz"
    write_model(path, SavedModel({}, {}, {"weights": np.arange(30000.0)}))
    path.write_bytes(path.read_bytes().replace(b"(30000,)", b"(10000,)"))
    with pytest.raises(DamagedFileError, match="CRC"):
        read_model(path)


def test_no_flipped_bit_changes_an_archive_of_the_first_release(tmp_path):
    run = extract_stored_run("inpaint", tmp_path)
    model, table = run / "model.npz", run / "neighbours" / "image.npz"
    assert_equal_or_rejected(lambda: tuple(read_model(model)), model, 300)
    assert_equal_or_rejected(lambda: read_archive(table, TABLE_FORMAT), table, 1000)


def test_a_damaged_model_and_table_are_rewritten(photos, workdir, tmp_path):
    run = shutil.copytree(workdir, tmp_path / "run")
    table = Path("neighbours", "image.npz")
    for path in (run / "model.npz", run / table):
        path.write_bytes(flip_bit(path.read_bytes(), 8 * 200))
    (error,) = run_cli("evaluate", run).errors
    assert re.search("model.npz is damaged.*run `imagine train` again", error)
    assert train_inpaint(photos, run, steps=8).exit_code == 0
    assert_same_model(run, workdir)
    np.testing.assert_equal(*(read_archive(x / table, TABLE_FORMAT) for x in (run, workdir)))


def test_a_run_that_reads_its_model_to_resume_rewrites_a_damaged_one(tmp_path, monkeypatch):
    run = extract_stored_run("segment", tmp_path)
    monkeypatch.chdir(tmp_path)
    model = imagine_jax.load(run)
    config = ConfigDict(model.saved.config)
    (run / "model.npz").write_bytes(flip_bit((run / "model.npz").read_bytes(), 8 * 200))
    runs.train(config, run)
    np.testing.assert_equal(read_model(run / "model.npz").arrays, model.saved.arrays)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_flipped_bit_in_run_json_is_harmless_or_raises_a_one_line_error(tmp_path, has_checksum):
    workdir = Workdir(extract_stored_run("crf", tmp_path))
    stored = json.loads(workdir.run.read_text())
    identity = DatasetIdentity(stored["fingerprint"], workdir.read_record().trained_on, set())
    arguments = (
        configuration.complete_config(stored["config"]),
        ResumeRules((), (), True, configuration.complete_config),
        identity,
    )
    workdir.claim(*arguments)
    expected = workdir.run.read_bytes()
    if not has_checksum:
        workdir.run.write_text(json.dumps(stored))
    messages = []
    for _ in flip_bits(workdir.run, 600):
        try:
            workdir.claim(*arguments)
        except InputError as error:
            messages.append(str(error))
        else:
            assert not has_checksum or workdir.run.read_bytes() == expected
    assert len(messages) > 300
    assert all(("damaged" in text or not has_checksum) and "\n" not in text for text in messages)


def make_checkpoint(step):
    state = {"weights": np.random.default_rng(step).random(9, np.float32), "step": np.int32(step)}
    return checkpoints.Checkpoint(step, state, {"loss": [[step, 0.25]]})


def save_checkpoints(directory, steps=(4, 8)):
    for step in steps:
        checkpoints.save_checkpoint(directory, make_checkpoint(step))


def restore_step(directory):
    """Return the restored step, after asserting that the state and curves equal those saved."""
    restored = checkpoints.restore_checkpoint(directory, make_checkpoint(0).state)
    np.testing.assert_equal(tuple(restored), tuple(make_checkpoint(restored.step)))
    return restored.step


def test_no_flipped_bit_or_missing_file_changes_a_checkpoint(tmp_path):
    save_checkpoints(tmp_path)
    steps = []
    for path, content in read_directory(tmp_path / "8").items():
        steps += [restore_step(tmp_path) for _ in flip_bits(path, 20)]
        path.unlink()
        steps.append(restore_step(tmp_path))
        path.write_bytes(content)
    assert steps.count(4) > len(steps) / 2
    assert restore_step(tmp_path) == 8


@pytest.mark.parametrize(
    ("damaged_step", "next_step", "expected_steps"), [(8, 6, [4, 6]), (4, 9, [8, 9])]
)
def test_a_save_succeeds_despite_a_damaged_checkpoint(
    tmp_path, damaged_step, next_step, expected_steps
):
    save_checkpoints(tmp_path)
    (tmp_path / str(damaged_step) / "_CHECKPOINT_METADATA").write_bytes(b"\xff")
    assert restore_step(tmp_path) == expected_steps[0]
    save_checkpoints(tmp_path, [next_step])
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == expected_steps
    assert restore_step(tmp_path) == next_step


def test_a_checkpoint_in_a_bucket_is_listed_only_with_its_commit_marker(bucket, monkeypatch):  # noqa: F811
    def write_marker(_, path, **options):
        assert not path.exists()
        (path / "commit_success.txt").write_bytes(b"")

    monkeypatch.setattr(ocp.Checkpointer, "save", write_marker)  # TensorStore bypasses the mock.
    directory = bucket / "run" / "checkpoints"
    assert list_checkpoint_steps(directory) == []
    save_checkpoints(directory)
    for step in (10, 12):
        (directory / str(step) / "state" / "_METADATA").write_bytes(b"{}")
    assert list_checkpoint_steps(directory) == [4, 8]
    save_checkpoints(directory, [12])
    assert sorted(int(path.name) for path in directory.iterdir()) == [8, 12]


def test_a_run_without_an_intact_checkpoint_does_not_restart(tmp_path):
    save_checkpoints(tmp_path)
    for path in tmp_path.glob("*/state/weights/c/0"):
        path.write_bytes(flip_bit(path.read_bytes(), 8 * 20))
    with pytest.raises(InputError, match=r"8 is damaged.*checksum of weights.*new --workdir"):
        restore_step(tmp_path)


def test_a_checkpoint_of_the_first_release_is_compared_with_its_model(tmp_path, monkeypatch):
    run = extract_stored_run("inpaint", tmp_path)
    monkeypatch.chdir(tmp_path)
    path = min(run.glob("checkpoints/30/state/average.*bias/c/0"))
    path.write_bytes(flip_bit(path.read_bytes(), 8 * 10))  # After a zstd header of 9 bytes.
    model = (run / "model.npz").read_bytes()
    with pytest.raises(InputError, match=r"30 is damaged \(it differs from model.npz"):
        runs.train(ConfigDict(imagine_jax.load(run).saved.config), run)
    assert (run / "model.npz").read_bytes() == model


def wrap_like_orbax(cause):
    error = Exception("Encountered error while reading array index")
    error.__cause__ = cause
    return error


READ_FAILURES = [
    (OSError("Forbidden: b/bucket/o\nno storage.objects.get access"), "Forbidden"),
    (HttpError({"code": 429, "message": "Too many requests"}), "429"),
    (HttpError({"code": 503, "message": "Backend error"}), "503"),
    (ValueError("PERMISSION_DENIED: Error opening zarr3 driver"), "PERMISSION_DENIED"),
    (wrap_like_orbax(ValueError("ABORTED: All 32 retry attempts failed: 500")), "500"),
    (OSError(errno.ESTALE, "Stale file handle"), "Stale"),
]


@pytest.mark.parametrize(("failure", "cause"), READ_FAILURES)
@pytest.mark.parametrize("method", ["iterdir", "read_bytes", "restore"])
def test_a_failed_read_is_not_reported_as_damage(tmp_path, monkeypatch, method, failure, cause):
    save_checkpoints(tmp_path)
    original_files, failures = read_directory(tmp_path), [failure]
    owner = ocp.PyTreeCheckpointHandler if method == "restore" else Path
    original = getattr(owner, method)

    def fail_once(*arguments, **options):
        if failures:
            raise failures.pop()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, fail_once)
    with pytest.raises(OSError, match=f"{cause}.*run the same command again") as raised:
        restore_step(tmp_path)
    assert not re.search("damaged|remove|delete|\n", raised.value.strerror)
    assert read_directory(tmp_path) == original_files
    assert restore_step(tmp_path) == 8


@pytest.mark.parametrize("name", ["run.json", "image.npz", "_CHECKPOINT_METADATA"])
def test_a_failed_request_prints_one_error(photos, workdir, tmp_path, monkeypatch, name):
    run, read_bytes = shutil.copytree(workdir, tmp_path / "run"), Path.read_bytes

    def read_or_fail(path):
        if path.name == name:
            raise HttpError({"code": 503, "message": "Backend error"})
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_or_fail)
    (error,) = train_inpaint(photos, run, steps=9).errors
    assert re.search("Backend error, 503.*run the same command again", error)


@pytest.mark.parametrize(
    ("recipe", "simulator"),
    [
        ("sample", "sampling.simulate"),
        ("consensus", "data.probabilistic.faces.sample_labelled_faces"),
    ],
)
def test_the_original_command_runs_after_an_interrupted_refit(
    recipe, simulator, tmp_path, monkeypatch
):
    run = extract_stored_run(recipe, tmp_path)
    monkeypatch.chdir(tmp_path)
    model = imagine_jax.load(run)
    original = ConfigDict(model.saved.config)
    larger = ConfigDict({**model.saved.config, "steps": 2})

    def raise_interrupt(*_, **__):
        raise Stopped(signal.SIGINT)

    original_files = read_directory(run)
    with monkeypatch.context() as patch:
        patch.setattr(f"imagine_jax.{simulator}", raise_interrupt)
        with pytest.raises(Stopped):
            runs.train(larger, run)
    (run / "report.html").unlink()  # The stored run has none, so the stopped run wrote one.
    assert read_directory(run) == original_files

    # The first release recorded the refit at its start.
    stored = json.loads((run / "run.json").read_text())
    stored["config"]["steps"] = 2
    (run / "run.json").write_text(json.dumps(stored))
    # Fitting and scoring are slow.
    monkeypatch.setattr(
        f"imagine_jax.recipes.{recipe}.training.train_model", lambda *_: model.saved
    )
    monkeypatch.setattr(runs, "evaluate_model", lambda *_: EvaluationResult({}))
    for config in (original, larger):
        runs.train(config, run)
        assert json.loads((run / "run.json").read_text())["config"]["steps"] == config.steps
