"""`imagine train` and `evaluate`: a run's outputs, resuming, and conflicts in a workdir."""

import json
import re
import shutil

import filelock
import numpy as np
import pytest
from conftest import (
    ROOT,
    TINY_FLAGS,
    assert_same_model,
    load_image,
    make_hole_mask,
    make_image,
    read_code_blocks,
    read_directory,
    read_example_commands,
    run_cli,
    save_image,
    train_inpaint,
    write_photos,
)

import imagine_jax
from imagine_jax.data.adversarial.readers import build_image_records
from imagine_jax.data.extraction import RecordLayout
from imagine_jax.data.sources import scan_image_directory
from imagine_jax.errors import InputError
from imagine_jax.storage.archive import FileFormat, write_archive
from imagine_jax.storage.saved_model import read_model, write_model


def test_a_run_writes_a_self_contained_report_and_tensorboard_logs(workdir):
    page = (workdir / "report.html").read_text()
    for label in ("input", "result", "retrieved memory", "truth", "hole_psnr"):
        assert f">{label}</th>" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    events = b"".join(read_directory(workdir / "tensorboard").values())
    for tag in (b"loss/rehearsal", b"loss/adversarial", b"held_out/hole_mse", b"\x89PNG"):
        assert tag in events


def test_a_resumed_run_equals_an_uninterrupted_run(photos, workdir, tmp_path, caplog):
    run = tmp_path / "Phötos [2024]" / "run"
    assert train_inpaint(photos, run, steps=3).exit_code == 0
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert "Resuming from step 3" in train_inpaint(moved, run, steps=8).stderr
    assert_same_model(run, workdir)
    assert "malformed" not in caplog.text


def test_a_run_accepts_changed_files_but_never_scores_its_training_images(tmp_path):
    directory, run = write_photos(tmp_path / "photos", range(24)), tmp_path / "run"
    assert train_inpaint(directory, run).exit_code == 0
    write_photos(directory, range(30, 36))
    result = train_inpaint(directory, run, steps=5)
    assert re.search(
        r"[1-6] new, 0 removed.*rebuilt.*Resuming from step 4", result.stderr, re.DOTALL
    )

    original_files, held_out = read_directory(run), imagine_jax.load(run).saved.metadata["held_out"]
    for path in list(directory.iterdir()):
        records = build_image_records(scan_image_directory(path), RecordLayout(16, 3), 1)
        if records["source"] in held_out:
            path.unlink()
    assert re.search("none of .* held-out images", run_cli("evaluate", run).errors[0])
    assert "would now be held out" in train_inpaint(directory, run, steps=6).errors[0]
    shutil.rmtree(directory)
    write_photos(directory, range(50, 60))
    assert "trained on other images" in train_inpaint(directory, run, steps=6).stderr
    assert read_directory(run) == original_files


def test_a_finished_run_trains_no_further_and_restores_its_model(photos, workdir, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    (copy / "model.npz").unlink()
    assert "already trained" in train_inpaint(photos, copy, steps=8).stderr
    assert_same_model(copy, workdir)


def test_a_corrupt_checkpoint_is_reported_and_the_previous_one_is_restored(
    photos, workdir, tmp_path
):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    for path in read_directory(copy / "checkpoints" / "8"):
        path.write_bytes(path.read_bytes()[:10])
    result = train_inpaint(photos, copy, steps=8)
    assert re.search("8 is damaged.*Resuming from step 4", result.stderr, re.DOTALL)
    assert_same_model(copy, workdir)
    assert "already trained" in train_inpaint(photos, copy, steps=8).stderr


def test_evaluate_is_deterministic_for_a_seed(workdir):
    first, repeated, other = (
        json.loads(run_cli("evaluate", workdir, "--json", f"--seed={seed}").stdout)
        for seed in (0, 0, 1)
    )
    assert first == repeated == imagine_jax.load(workdir).evaluate()
    assert first["hole_mse"] != other["hole_mse"]
    assert f"<td>{first['hole_psnr']:.4g}</td>" in (workdir / "report.html").read_text()


def test_the_examples_of_the_inpainting_page_and_the_readme_run(photos, tmp_path, monkeypatch):
    directory = shutil.copytree(photos, tmp_path / "<b>black" / "photos").parent
    monkeypatch.chdir(directory)
    for seed in range(100, 105):
        hole = np.roll(make_hole_mask(), seed - 100, axis=1)
        save_image(directory / "damaged" / f"{seed}.png", make_image(seed) * ~hole[..., None])
        save_image(directory / "holes" / f"{seed}.png", hole)
    for name in ("damaged.jpg", "photo.jpg"):
        save_image(directory / name, make_image(99))
    save_image(directory / "street.jpg", make_image(98, 56, 64))
    save_image(directory / "hole.png", make_hole_mask())
    for command in read_example_commands("inpaint.md"):
        result = run_cli(*command, *(*TINY_FLAGS, "--config.steps=1") * (command[0] == "train"))
        assert result.exit_code == 0, result.stderr
    np.testing.assert_array_equal(
        load_image("filled/damaged.png")[~make_hole_mask()],
        load_image("damaged.jpg")[~make_hole_mask()],
    )
    assert load_image("filled/100.png")[make_hole_mask()].any()
    assert load_image("filled/photo.sample_3.png").shape == (16, 16, 3)
    page = (directory / "fitted" / "report.html").read_text()
    assert "Your damaged inputs" in page
    assert "&lt;b&gt;black" in page
    assert "<b>" not in page

    (code,) = read_code_blocks("inpaint.md", "python")
    exec(code, namespace := {})
    assert namespace["filled"].shape == namespace["image"].shape
    assert namespace["samples"].shape == (4, *namespace["image"].shape)
    truth, hole = make_image(3) / 255, make_hole_mask()
    filled = imagine_jax.load("run")(image=truth * ~hole[..., None], hole=hole)["image"]
    np.testing.assert_allclose(filled[~hole], truth[~hole], atol=1e-6)
    # No constant fill has a smaller error than the hole's mean colour.
    assert np.mean((filled - truth)[hole] ** 2) < 0.5 * truth[hole].var(axis=0).mean()

    readme = (ROOT / "README.md").read_text()
    for command in read_example_commands("inpaint.md")[:2]:
        assert " ".join(["imagine", *command]) in readme
    assert code.splitlines()[-1].removeprefix("filled = ") in readme


def test_a_loss_that_is_not_finite_stops_the_run(photos, tmp_path):
    (error,) = train_inpaint(photos, tmp_path, "--config.optimiser.learning_rate=1e30").errors
    assert re.search(r"loss is (nan|inf) at step \d", error)
    assert not (tmp_path / "model.npz").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config.seed=1", "seed was 0, now 1"), ("--config.steps=2", "past steps=2")],
)
def test_a_different_run_is_not_modified(photos, workdir, flag, message):
    original_files = read_directory(workdir)
    (error,) = train_inpaint(photos, workdir, flag, steps=8).errors
    assert "holds a different run" in error
    assert message in error
    assert read_directory(workdir) == original_files


def test_a_locked_workdir_and_unrelated_files_are_rejected(photos, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert "in use by another run" in train_inpaint(photos, tmp_path).stderr
    (tmp_path / "report.html").write_text("mine")
    assert "belongs to something else" in train_inpaint(photos, tmp_path).stderr
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_model_with_a_newer_format_or_a_corrupt_file_is_rejected(tmp_path):
    write_archive(tmp_path / "model.npz", FileFormat("model", 99), {}, {})
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        imagine_jax.load(tmp_path)
    (tmp_path / "model.npz").write_bytes((tmp_path / "model.npz").read_bytes()[:50])
    with pytest.raises(InputError, match="damaged"):
        imagine_jax.load(tmp_path)


def test_a_model_stored_before_a_config_key_existed_still_loads(workdir, tmp_path):
    saved = read_model(workdir / "model.npz")
    config = {key: value for key, value in saved.config.items() if key not in ("adapt", "pairs")}
    config["retrieval"] = {"k": 10, "random": False}
    write_model(tmp_path / "model.npz", saved._replace(config=config))
    assert imagine_jax.load(tmp_path).evaluate() == imagine_jax.load(workdir).evaluate()
