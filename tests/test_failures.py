"""Signals, kills, a full disk and divergence: each leaves a run that resumes exactly."""

import re
import shutil
import signal

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import (
    assert_same_model,
    build_train_arguments,
    read_directory,
    start_process,
    train_inpaint,
    wait_for_processes,
)
from ml_collections import ConfigDict

from imagine_jax.data.adversarial.neighbours import TABLE_FORMAT
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationResult
from imagine_jax.recipes.configuration import get_training_defaults
from imagine_jax.runtime.progress import create_progress_bar
from imagine_jax.storage.archive import read_archive, write_archive
from imagine_jax.storage.saved_model import SavedModel, read_model
from imagine_jax.storage.workdir import Workdir
from imagine_jax.training import checkpoints, loop
from imagine_jax.training.run import Run
from imagine_jax.training.stages import train_stages
from imagine_jax.training.time_budget import TimeBudget


def list_saved_steps(run):
    return sorted(int(p.name) for p in (run / "checkpoints").iterdir() if p.name.isdigit())


def resumes_from_step(step, photos, run):
    result = train_inpaint(photos, run, steps=8)
    assert result.exit_code == 0, result.stderr
    return f"Resuming from step {step}" in result.stderr


def test_only_a_save_removes_a_partial_checkpoint(tmp_path):
    state = {"weights": np.ones(3, np.float32)}
    checkpoints.save_checkpoint(tmp_path, checkpoints.Checkpoint(4, state, {}))
    partial_checkpoint = shutil.copytree(tmp_path / "4", tmp_path / "6.orbax-checkpoint-tmp")
    original_files = read_directory(partial_checkpoint)
    assert checkpoints.restore_checkpoint(tmp_path, state).step == 4
    assert read_directory(partial_checkpoint) == original_files
    checkpoints.save_checkpoint(tmp_path, checkpoints.Checkpoint(8, state, {}))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["4", "8"]


def test_a_run_resumes_exactly_after_sigkill_in_decoding_retrieval_and_saving(
    photos, workdir, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    monkeypatch.setenv("IMAGINE_CACHE", str(tmp_path / "cache"))
    for pattern in (r"index-0\.npz$", r"image\.npz$", "checkpoints/8$"):
        (result,) = wait_for_processes(
            start_process(
                *build_train_arguments(photos, run, steps=8),
                signal="SIGKILL",
                before_rename=pattern,
            )
        )
        assert result.exit_code == -signal.SIGKILL, result.stderr
    assert resumes_from_step(4, photos, run)
    assert_same_model(run, workdir)
    assert not [path for path in run.rglob("*") if re.search("partial|tmp", path.name)]


def test_sigint_saves_between_checkpoints_and_resumes_exactly(photos, workdir, tmp_path):
    (result,) = wait_for_processes(
        start_process(*build_train_arguments(photos, tmp_path, steps=8), signal="SIGINT", step=5)
    )
    step = read_model(tmp_path / "model.npz").metadata["step"]
    assert (result.exit_code, list_saved_steps(tmp_path)) == (130, [4, step])
    assert f"saved at step {step}" in result.stderr
    assert "Traceback" not in result.stderr
    assert resumes_from_step(step, photos, tmp_path)
    assert_same_model(tmp_path, workdir)


def test_sigterm_outside_the_loop_leaves_no_partial_file(photos, tmp_path):
    command = build_train_arguments(photos, tmp_path, command="retrieve")
    (result,) = wait_for_processes(
        start_process(*command, signal="SIGTERM", before_rename=r"run\.json$")
    )
    assert (result.exit_code, result.stderr) == (143, "stopped; completed work is kept\n")
    assert not list(tmp_path.glob("*.partial"))


def test_neighbour_tables_newer_than_the_checkpoint_are_recomputed(photos, tmp_path):
    def train_and_read_table(run):
        assert train_inpaint(photos, run, "--config.retrieval.again_every=2").exit_code == 0
        return dict(np.load(run / "neighbours" / "image.2.npz"))

    expected = train_and_read_table(tmp_path)
    assert list_saved_steps(tmp_path) == [2, 4]
    header, _ = read_archive(tmp_path / "neighbours" / "image.2.npz", TABLE_FORMAT)
    stale_table = {**expected, "memory_ids": expected["memory_ids"][::-1]}
    write_archive(tmp_path / "neighbours" / "image.2.npz", TABLE_FORMAT, header, stale_table)
    shutil.rmtree(tmp_path / "checkpoints" / "4")
    np.testing.assert_equal(train_and_read_table(tmp_path), expected)


def test_a_full_disk_is_reported_and_the_earlier_checkpoint_is_kept(photos, workdir, tmp_path):
    run = shutil.copytree(workdir, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "8")
    original_files = read_directory(run / "checkpoints" / "4")
    # A limit on the size of files fails a write as a full disk does, and needs no privileges.
    command = build_train_arguments(photos, run, steps=8)
    (result,) = wait_for_processes(
        start_process(*command, max_file_bytes=500, before_mkdir="checkpoints/8")
    )
    (error,) = result.errors
    assert re.search("checkpoints: File too large.*make room", error)
    assert "Traceback" not in result.stderr
    assert list_saved_steps(run) == [4]
    assert read_directory(run / "checkpoints" / "4") == original_files
    assert resumes_from_step(4, photos, run)
    assert_same_model(run, workdir)


def build_counter_stage(train_step, end_step):
    return loop.TrainingStage(end_step, np.zeros(1), lambda arrays, _: arrays, train_step)


def initialise_counter(*_):
    return {"count": jnp.zeros(())}


@pytest.mark.parametrize(
    ("is_terminal", "min_count", "max_count"), [(True, 100, 400), (False, 3, 12)]
)
def test_progress_is_printed_less_often_to_a_log_than_to_a_terminal(
    monkeypatch, capsys, is_terminal, min_count, max_count
):
    stage = build_counter_stage(lambda state, *_: (state, {"only": state["count"]}), 300)
    pipeline, seconds = loop.build_pipeline(stage, seed=0, batch_size=1), [0]
    state = loop.create_state(initialise_counter, pipeline)
    monkeypatch.setattr("tqdm.std.time", lambda: seconds[0])
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    with create_progress_bar("Training", "step", 300) as bar:
        for output in loop.run_steps(stage.train_step, pipeline, state, range(300), bar, [1]):
            seconds[0] = output.step
    _, stderr = capsys.readouterr()
    assert min_count <= stderr.count("Training") <= max_count


@pytest.mark.parametrize(
    ("nan_step", "message"), [(5, "the second loss is nan at step 6"), (8, "gradient .* at step 8")]
)
def test_divergence_reports_its_step_and_keeps_the_last_finite_checkpoint(
    tmp_path, nan_step, message
):
    def train_step(state, *_):
        count = state["count"]
        new_count = jnp.where(count + 1 == nan_step, jnp.nan, count + 1)
        return {"count": new_count}, {"first": jnp.ones(()), "second": count}

    def extract_model(state):
        return SavedModel({}, {}, {"count": np.array(state["count"])})

    stage = build_counter_stage(train_step, 1000)
    config = ConfigDict(get_training_defaults("counter", steps=1000, batch_size=1))
    config.update(log_every=500, save_every=4)
    run = Run(config, {}, Workdir(tmp_path), {}, lambda _: EvaluationResult({}), TimeBudget())
    with pytest.raises(InputError, match=message):
        train_stages(run, stage, initialise_counter, lambda *_: stage, extract_model)
    assert list_saved_steps(tmp_path) == [4]
    assert read_model(tmp_path / "model.npz").arrays["count"] == 4
