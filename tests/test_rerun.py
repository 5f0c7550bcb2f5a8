"""Running `apply` again: what it skips, replaces and removes, and how it stops."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid

import numpy as np
import pytest
from conftest import (
    extract_stored_run,
    load_image,
    make_hole_mask,
    make_image,
    read_directory,
    run_cli,
    save_image,
    start_process,
    wait_for_processes,
    write_video,
)

from imagine_jax.errors import Stopped
from imagine_jax.inference import file_processing
from imagine_jax.io import atomic, images
from imagine_jax.runtime import signals
from imagine_jax.storage.saved_model import read_model, write_model

SMALL_CLIP_FLAGS = "--config.size.object=48", "--config.size.frame=72"


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, stem in enumerate("abc"):
        save_image(tmp_path / f"in/{stem}.png", make_image(seed))
        save_image(tmp_path / f"holes/{stem}.png", make_hole_mask())


@pytest.fixture
def apply(workdir):
    def run_apply(*extra_flags, model=workdir, source="in"):
        return run_cli("apply", model, source, "--hole=holes", "--out=out", *extra_flags)

    return run_apply


def get_file_versions(directory):
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.glob("*.*g")
    }


def list_rewritten(tmp_path, run_command):
    before = get_file_versions(tmp_path / "out")
    result = run_command()
    assert result.exit_code == 0, result.stderr
    return sorted(
        x[0]
        for x, version in get_file_versions(tmp_path / "out").items()
        if before.get(x) != version
    )


def test_a_result_is_skipped_only_for_the_same_bytes_model_and_options(apply, workdir, tmp_path):
    assert list_rewritten(tmp_path, apply) == ["a", "b", "c"]
    os.utime("in/a.png")
    assert list_rewritten(tmp_path, apply) == []
    assert "Skipped 3 of 3" in apply().stdout

    file_stat = os.stat("in/b.png")
    save_image(tmp_path / "in/b.png", make_image(7))
    os.utime("in/b.png", ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    save_image(tmp_path / "holes/c.png", np.roll(make_hole_mask(), 1))
    assert list_rewritten(tmp_path, apply) == ["b", "c"]
    np.testing.assert_array_equal(
        load_image("out/b.png")[~make_hole_mask()], make_image(7)[~make_hole_mask()]
    )

    copy = shutil.copytree(workdir, tmp_path / "copy")
    shutil.copytree("in", "moved")
    assert list_rewritten(tmp_path, lambda: apply(model=copy, source="moved")) == []
    saved = read_model(copy / "model.npz")
    arrays = {name: 1.01 * array for name, array in saved.arrays.items()}
    write_model(copy / "model.npz", saved._replace(arrays=arrays))
    assert list_rewritten(tmp_path, lambda: apply(model=copy)) == ["a", "b", "c"]
    for flag in ("--noinvert_hole", "--overwrite"):
        flags = "--noinvert_hole", flag
        assert len(list_rewritten(tmp_path, lambda flags=flags: apply(*flags, model=copy))) == 3


def test_a_missing_or_truncated_result_is_recomputed(apply, tmp_path):
    apply()
    expected = read_directory(tmp_path / "out")
    os.remove("out/a.png")
    os.truncate("out/b.png", 20)
    os.truncate("out/c.png", os.path.getsize("out/c.png") - 1)
    assert list_rewritten(tmp_path, apply) == ["a", "b", "c"]
    assert read_directory(tmp_path / "out") == expected


def test_an_edited_result_is_kept(apply, tmp_path):
    apply()
    noise = np.random.default_rng(0).integers(256, size=(17, 16, 3), dtype=np.uint8)
    (tmp_path / "out/a.png").write_bytes(images.encode_png(images.DecodedImage(noise)))
    save_image(tmp_path / "out/b.png", noise)
    os.remove("out/c.png")
    tagged, untagged = apply().errors
    assert "out/a.png was edited" in tagged
    assert "--overwrite" in tagged
    assert "a file of your own" in untagged
    np.testing.assert_array_equal(load_image("out/a.png"), noise)
    assert os.path.exists("out/c.png")
    assert apply("--overwrite").errors == [untagged]
    np.testing.assert_array_equal(
        load_image("out/a.png")[~make_hole_mask()], make_image(0)[~make_hole_mask()]
    )
    np.testing.assert_array_equal(load_image("out/b.png"), noise)


def test_a_shorter_edit_is_not_a_truncation_and_a_damaged_manifest_is_ignored(apply, tmp_path):
    apply()
    content = (result := tmp_path / "out/a.png").read_bytes()
    result.write_bytes(content[:200] + content[210:])
    assert "out/a.png was edited" in apply().errors[0]
    for path in tmp_path.glob("out/.imagine/*.json"):
        path.write_text(path.read_text().replace('"warning": ""', '"warning": "x"'))
    assert len(apply().errors) == 3
    assert apply("--overwrite").exit_code == 0
    assert result.read_bytes() == content


def test_two_lists_of_frames_from_one_directory_are_two_inputs(tmp_path):
    flags = (
        f"--first={save_image(tmp_path / 'mask.png', make_hole_mask(60, 82))}",
        "--out=out",
        *SMALL_CLIP_FLAGS,
    )
    for seed, expected_exit_code in ((0, 0), (1, 1)):
        frames = [
            save_image(tmp_path / f"clips/{seed}_{n}.png", make_image(seed, 60, 82)) for n in (0, 1)
        ]
        assert run_cli("apply", "propagate", *frames, *flags).exit_code == expected_exit_code


def test_the_result_of_another_input_or_recipe_requires_overwrite(apply, tmp_path):
    apply()
    before = read_directory(tmp_path / "out")
    other = save_image(tmp_path / "day2/a.png", make_image(9))
    denoiser = extract_stored_run("denoise", tmp_path / "stored")
    for result in (apply(source=other), run_cli("apply", denoiser, "in/a.png", "--out=out")):
        assert "--overwrite" in result.errors[0]
        assert read_directory(tmp_path / "out") == before
    assert apply("--overwrite", source=other).exit_code == 0
    np.testing.assert_array_equal(
        load_image("out/a.png")[~make_hole_mask()], make_image(9)[~make_hole_mask()]
    )


def test_a_video_removes_only_its_own_earlier_results(tmp_path):
    frames, mask = (
        [make_image(0, 60, 82)] * 4,
        save_image(tmp_path / "mask.png", make_hole_mask(60, 82)),
    )
    result = images.encode_png(images.DecodedImage(make_image(1)))

    def propagate_video(name, frame_count, *extra_flags):
        clip = write_video(tmp_path / name, frames[:frame_count])
        return run_cli(
            "apply",
            "propagate",
            clip,
            f"--first={mask}",
            "--out=out",
            *SMALL_CLIP_FLAGS,
            *extra_flags,
        )

    def list_stems():
        return sorted(path.stem for path in tmp_path.glob("out/*.png"))

    atomic.write_atomically(tmp_path / "out/20240612.png", result)
    assert propagate_video("a.mp4", 4).exit_code == 0
    assert "Skipped 1 of 1" in propagate_video("a.mp4", 4).stdout
    assert "--overwrite" in propagate_video("b.mp4", 2).errors[0]
    assert list_stems() == ["00000", "00001", "00002", "00003", "20240612"]
    assert "Removed 2 earlier results" in propagate_video("a.mp4", 2).stderr
    assert list_stems() == ["00000", "00001", "20240612"]

    (tmp_path / "out/00007.png").write_bytes(result)
    assert "00007.png" in propagate_video("a.mp4", 3).errors[0]
    assert propagate_video("b.mp4", 1, "--overwrite").exit_code == 0
    assert list_stems() == ["00000", "00007", "20240612"]


def test_a_killed_run_is_resumed_and_its_partial_files_are_removed(apply, workdir, tmp_path):
    arguments = "apply", workdir, tmp_path / "in", f"--hole={tmp_path}/holes"
    plan = {"signal": "SIGKILL", "before_rename": r"\.json$"}
    (killed,) = wait_for_processes(start_process(*arguments, f"--out={tmp_path}/out", **plan))
    assert killed.exit_code == -signal.SIGKILL
    assert len([*tmp_path.glob("out/**/.*.partial")]) == 1
    assert "Wrote 3 of 3" in apply().stdout
    assert {path.suffix for path in read_directory(tmp_path / "out")} == {".png", ".json"}


def test_only_the_partial_files_of_dead_processes_are_removed(tmp_path):
    with atomic.create_scratch_file(tmp_path / "a") as scratch:
        host = scratch.name.split(".")[2]
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass

    def create_partial(owner, age_hours=0):
        (path := tmp_path / f".{uuid.uuid4().hex}{owner}.partial").touch()
        os.utime(path, (time.time() - 3600 * age_hours,) * 2)
        return path

    expected = {create_partial(f".{host}.{os.getppid()}"), create_partial(f".1.{dead.pid}")}
    expected.add(shutil.copy(tmp_path / "in/a.png", tmp_path / ".download.partial"))
    for owner, age_hours in ((f".{host}.{dead.pid}", 0), (".1.1", 25), ("", 0)):
        create_partial(owner, age_hours)
    atomic.remove_abandoned_files(tmp_path)
    assert set(tmp_path.glob(".*")) == expected


class SignalInFinaliser:
    """Python discards an exception here, as it does in a callback from libvips."""

    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def patch_second_call(monkeypatch, action):
    original, calls = file_processing.stream_prediction, []

    def stream_prediction(*arguments):
        calls.append(None)
        if len(calls) == 2:
            action()
        return original(*arguments)

    monkeypatch.setattr(file_processing, "stream_prediction", stream_prediction)


def test_a_discarded_signal_still_stops_the_command(apply, monkeypatch, tmp_path):
    patch_second_call(monkeypatch, SignalInFinaliser)
    assert apply().exit_code == 128 + signal.SIGTERM
    assert not os.path.exists("out/c.png")
    assert not [*tmp_path.glob("out/**/.*.partial")]
    assert "a" not in list_rewritten(tmp_path, apply)


def test_a_result_that_appears_after_a_signal_is_recomputed(apply, monkeypatch, tmp_path):
    patch_second_call(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    assert apply().exit_code == 128 + signal.SIGINT
    shutil.copy("out/a.png", "out/b.png")  # As a writer thread may, while the command unwinds.
    assert list_rewritten(tmp_path, apply) == ["b", "c"]


def test_an_interruption_does_not_permit_replacing_a_later_result(apply, monkeypatch, tmp_path):
    patch_second_call(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    assert apply().exit_code == 128 + signal.SIGINT
    denoiser = extract_stored_run("denoise", tmp_path / "stored")
    assert run_cli("apply", denoiser, "in/b.png", "--out=out").exit_code == 0
    expected = (tmp_path / "out/b.png").read_bytes()
    assert "out/b.png" in apply().errors[0]
    assert (tmp_path / "out/b.png").read_bytes() == expected


def test_a_discarded_signal_interrupts_a_long_wait():
    reached_end = []

    def wait_after_signal():
        SignalInFinaliser()
        gc.collect()
        time.sleep(20)
        reached_end.append(True)

    with pytest.raises(Stopped), signals.raise_on_signal():
        wait_after_signal()
    assert not reached_end


@pytest.mark.parametrize("library", ["numpy", "xla"])
def test_a_file_that_exhausts_memory_does_not_abort_the_others(apply, monkeypatch, library):
    def allocate_huge_array():
        import jax.numpy as jnp

        return {"numpy": np, "xla": jnp}[library].ones((2**25, 2**25), np.float32).sum().item()

    patch_second_call(monkeypatch, allocate_huge_array)
    result = apply()
    (error,) = result.errors
    assert error.startswith("error: in/b.png: out of memory")
    assert result.exit_code == 1
    assert sorted(os.listdir("out")) == [".imagine", "a.png", "c.png"]


def test_progress_is_logged_as_separate_lines(apply, monkeypatch):
    monkeypatch.setattr("imagine_jax.inference.jobs._LOG_SECONDS", 0)
    log = apply().stderr
    assert "\r" not in log
    assert all(f" {count}/3 " in log for count in range(4))


def test_a_file_name_is_rejected_as_the_output(apply, workdir):
    assert "needs a directory" in apply("--out=filled.png").errors[0]
    for name in ("m.onnx", "m.PT", "m.json"):
        assert "--out=m.jax" in run_cli("export", workdir, f"--out={name}").errors[0]
    assert sorted(os.listdir()) == ["holes", "in"]
