"""The cache: its size limit, eviction order and command."""

import os
import re
import time

import jax
import pytest
from conftest import make_hole_mask, make_image, run_cli, save_image

from imagine_jax.storage import cache

MIB = 2**20


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGINE_CACHE", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    cache.release_entries()


@pytest.fixture
def compilation_cache_unset():
    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    yield previous_directory
    jax.config.update("jax_compilation_cache_dir", previous_directory)


def create_entry(root, category, digit, age_hours):
    """Create an entry of 1 MiB that was last used `age_hours` ago, and return its path."""
    is_file = category == "compiled"
    entry = root / category / (f"jit_f-{digit * 64}-cache" if is_file else digit * 32)
    file = entry if is_file else entry / "2.0.0/records"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(MIB))
    os.utime(entry, (time.time() - 3600 * age_hours,) * 2)
    return entry


def test_the_least_recently_used_entries_are_evicted_first(root, monkeypatch):
    categories = "data", "compiled", "data", "compiled", "classifiers"
    entries = [create_entry(root, x, str(n), 9 - n) for n, x in enumerate(categories)]
    cache.open_entry("data", "0" * 32)
    cache.release_entries()
    os.utime(entries[1], (time.time() - 60, entries[1].stat().st_mtime))  # Simulate a read.
    for limit_mib, expected in ((5, [0, 1, 2, 3, 4]), (3.5, [0, 1, 4]), (2, [0, 1]), (1, [0])):
        monkeypatch.setenv(cache.LIMIT_VARIABLE, str(limit_mib / 1024))
        assert run_cli("list", "crf").exit_code == 0
        assert [index for index, entry in enumerate(entries) if entry.exists()] == expected


def test_only_a_new_entry_evicts_others_while_a_command_runs(root, monkeypatch):
    entries = [create_entry(root, "data", digit, 1) for digit in "01"]
    monkeypatch.setenv(cache.LIMIT_VARIABLE, str(0.5 / 1024))
    cache.open_entry("data", "0" * 32)
    assert [entry.exists() for entry in entries] == [True, True]
    cache.open_entry("data", "2" * 32)
    assert [entry.exists() for entry in entries] == [True, False]


def test_the_command_shows_and_clears_all_but_open_entries_and_other_files(root):
    entries = [create_entry(root, x, str(n), 1) for n, x in enumerate(["data", "data", "compiled"])]
    user_file = save_image(root / "data/holiday/a.png", make_image(0))
    table = run_cli("cache").stdout
    assert str(root) in table
    assert re.search(r"data +2.0 MiB in 2 entries\n.*total +3.0 MiB in 3 entries", table, re.DOTALL)
    cache.open_entry("data", "0" * 32)
    result = run_cli("cache", "--clear")
    assert "Removed 2.0 MiB in 2 entries" in result.stdout
    assert "1.0 MiB in 1 entry remain" in result.errors[0]
    assert [entry.exists() for entry in entries] == [True, False, False]
    assert run_cli("cache", "--clear").exit_code == 0
    assert not entries[0].exists()
    assert user_file.exists()


@pytest.mark.parametrize("value", ["10GB", "-1", "nan"])
def test_an_invalid_limit_is_reported(monkeypatch, value):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, value)
    assert f"{cache.LIMIT_VARIABLE} is '{value}'" in run_cli("cache").errors[0]


def test_compiled_programs_use_the_cache_unless_jax_has_a_cache_directory(
    root, compilation_cache_unset
):
    for previous_directory, expected in (
        (compilation_cache_unset,) * 2,
        (None, str(root / "compiled")),
    ):
        jax.config.update("jax_compilation_cache_dir", previous_directory)
        run_cli("evaluate", root)
        assert jax.config.values["jax_compilation_cache_dir"] == expected


@pytest.mark.usefixtures("compilation_cache_unset")
def test_commands_run_without_a_writable_cache(root, workdir, tmp_path):
    root.write_text("a file, which not even root can use as a directory")
    image, hole = (
        save_image(tmp_path / "a.png", make_image(0)),
        save_image(tmp_path / "hole.png", make_hole_mask()),
    )
    result = run_cli("apply", workdir, image, f"--hole={hole}", f"--out={tmp_path}/out")
    assert result.exit_code == 0
    assert "is not writable" in result.stderr
    assert "hole_psnr" in run_cli("evaluate", workdir).stdout
