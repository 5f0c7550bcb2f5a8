"""Multi-process runs on loopback with simulated devices, and the cluster launcher."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from conftest import (
    ROOT,
    assert_same_model,
    build_train_arguments,
    run_two_processes,
    start_process,
    train_inpaint,
    wait_for_processes,
)

from imagine_jax.runtime import distributed
from imagine_jax.storage.saved_model import read_model

BATCH_SIZE_FLAG = "--config.batch_size=4"


@pytest.fixture(scope="module")
def four_device_run(photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("four")
    assert "on 4 of 4 devices" in train_inpaint(photos, directory, BATCH_SIZE_FLAG, steps=8).stderr
    return directory


@pytest.fixture(scope="module")
def two_host_run(photos, four_device_run, tmp_path_factory):
    """A streamed run of 2 processes with 2 devices each, whose records are cached already."""
    directory = tmp_path_factory.mktemp("hosts")
    command = build_train_arguments(
        photos, directory / "run", BATCH_SIZE_FLAG, "--config.resident_mib=0", steps=8
    )
    reports = [directory / f"{index}.json" for index in range(2)]
    results = run_two_processes(command, command, plans=[{"report": str(path)} for path in reports])
    assert [result.exit_code for result in results] == [0, 0], results
    return directory / "run", results, [json.loads(path.read_text()) for path in reports]


def test_one_device_four_devices_and_two_hosts_agree(
    photos, four_device_run, two_host_run, tmp_path
):
    (result,) = wait_for_processes(
        start_process(
            *build_train_arguments(photos, tmp_path, BATCH_SIZE_FLAG, steps=8), device_count=1
        )
    )
    assert result.exit_code == 0, result.stderr
    assert_same_model(tmp_path, four_device_run, atol=1e-5)
    assert_same_model(tmp_path, two_host_run[0], atol=1e-5)
    tables = [np.load(run / "neighbours" / "image.npz") for run in (tmp_path, two_host_run[0])]
    np.testing.assert_equal(*map(dict, tables))


def test_a_run_of_two_hosts_resumes_on_one(photos, four_device_run, two_host_run, tmp_path):
    copy = shutil.copytree(two_host_run[0], tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "8")
    assert "Resuming from step 4" in train_inpaint(photos, copy, BATCH_SIZE_FLAG, steps=8).stderr
    assert_same_model(copy, four_device_run, atol=1e-5)


def test_two_hosts_store_the_memories_of_one(photos, four_device_run, tmp_path):
    one, two = (shutil.copytree(four_device_run, tmp_path / name) for name in ("one", "two"))
    flags = BATCH_SIZE_FLAG, "--config.texture.enabled=True", "--config.texture.memory_count=5"
    assert train_inpaint(photos, one, *flags, steps=8).exit_code == 0
    command = build_train_arguments(photos, two, *flags, steps=8)
    results = run_two_processes(command, command)
    assert [result.exit_code for result in results] == [0, 0], results
    assert len(read_model(two / "model.npz").arrays["data/memories"]) == 5
    assert_same_model(one, two)


def test_only_the_primary_process_prints_and_opens_the_workdir(two_host_run):
    run, results, reports = two_host_run
    assert "Report:" in results[0].stdout
    assert not any(
        word in results[1].stdout + results[1].stderr for word in ("Report", "Retrieving", "step")
    )
    opened_workdir = [
        any(path.startswith(str(run)) for path in report["opened"]) for report in reports
    ]
    assert opened_workdir == [True, False]


def test_each_host_reads_only_its_shard(photos, two_host_run):
    first, second = reports = two_host_run[2]
    for name, expected in [
        ("retrieval", [[20, 21, 18], [0, 1, 2]]),
        ("decoding", [[row // 2] for row in range(8)]),
        ("single_row", [[0]]),
        ("resident", [[row // 2] for row in range(41)]),
        ("batch", [[row // 2] for row in range(0, 40, 5)]),
    ]:
        assert first[name]["result"] == second[name]["result"] == expected
    assert [report["retrieval"]["rows"] for report in reports] == [[*range(20)], [*range(20, 41)]]
    assert [report["batch"]["rows"] for report in reports] == [[0, 5, 10, 15], [20, 25, 30, 35]]
    assert [report["decoding"]["rows"] for report in reports] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    opened_images = [
        {path for path in report["opened"] if path.startswith(str(photos))} for report in reports
    ]
    assert [len(paths) for paths in opened_images] == [12, 12]
    assert len(set.union(*opened_images)) == 24
    assert first["resident"]["rows"] == [*range(22)]
    assert second["resident"]["rows"] == [0, 1, 2, *range(22, 41)]  # Three rows are padding.


def test_sigterm_to_one_host_saves_and_stops_both(photos, four_device_run, tmp_path):
    copy = shutil.copytree(four_device_run, tmp_path / "copy")
    command = build_train_arguments(photos, copy, BATCH_SIZE_FLAG, steps=10**6)
    results = run_two_processes(command, command, plans=[{}, {"signal": "SIGTERM", "step": 10}])
    assert [result.exit_code for result in results] == [143, 143], results
    step = read_model(copy / "model.npz").metadata["step"]
    assert 10 <= step <= 12
    assert all(f"saved at step {step}" in result.stderr for result in results)
    page = (copy / "report.html").read_text()
    assert f"stopped at step {step} of 1000000" in page
    assert ">hole_psnr</th>" in page


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config.seed=1", "differ in their seed"), ("--config.memory.image=gone", "does not exist")],
)
def test_an_input_error_on_one_host_is_reported_by_both(photos, tmp_path, flag, message):
    command = build_train_arguments(photos, tmp_path, BATCH_SIZE_FLAG)
    for result in run_two_processes(command, (*command, flag)):
        assert result.exit_code == 1
        assert message in result.errors[0]


def test_a_signal_before_training_stops_both_hosts(photos, tmp_path):
    command = build_train_arguments(photos, tmp_path, BATCH_SIZE_FLAG)
    plans = [{"signal": "SIGINT", "before_rename": r"run\.json$"}, {}]
    results = run_two_processes(command, command, plans=plans)
    assert [result.exit_code for result in results] == [130, 130]
    page = (tmp_path / "report.html").read_text()
    assert "stopped before a model was saved" in page
    assert "Curves" not in page


def test_a_port_in_use_is_reported(photos, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster_flags = f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--process_count=2"
        result = train_inpaint(photos, tmp_path, *cluster_flags, "--process_index=0")
    assert "is in use" in result.errors[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--process_count=2", "give all of"),
        ("--coordinator=localhost --process_count=2 --process_index=0", "HOST:PORT"),
        ("--coordinator=localhost:1 --process_count=2 --process_index=2", "from 0 to 1"),
    ],
)
def test_invalid_cluster_flags_print_one_error(photos, tmp_path, flags, message):
    (error,) = train_inpaint(photos, tmp_path, *flags.split()).errors
    assert message in error


def test_bfloat16_keeps_float32_weights_and_approximates_float32_training(
    photos, workdir, tmp_path
):
    assert train_inpaint(photos, tmp_path, "--config.bfloat16", steps=8).exit_code == 0
    approximate, exact = (read_model(run / "model.npz").arrays for run in (tmp_path, workdir))
    assert {array.dtype for array in approximate.values()} == {np.dtype(np.float32)}
    assert 0 < max(np.abs(approximate[name] - exact[name]).max() for name in exact) < 5e-3


@pytest.mark.parametrize(
    ("target", "flag"),
    [(["tpu", "my-pod", "--zone=z"], "--command="), (["slurm", "--nodes=2"], "--wrap=")],
)
def test_the_launcher_quotes_through_both_shells(target, flag, tmp_path):
    arguments = [
        "train",
        "inpaint",
        "--workdir=a b",
        '--config.inputs=it\'s $(touch x); `y` "z"\n*',
    ]
    directory = tmp_path / "my $HOME"
    directory.mkdir()
    for name, text in {
        "srun": 'shift; "$@"',
        "py": '[ "$1" = -c ] || printf "%s\\0" "$PWD" "$IMAGINE_CACHE" "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    options = [f"--directory=~/{directory.name}", "--python=py", "--cache=gs://b/c d", "--dry-run"]
    command = [sys.executable, ROOT / "tools" / "launch.py", *target, *options, "--", *arguments]
    *_, remote_command = shlex.split(subprocess.check_output(command, text=True))
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path)}
    script = f"{remote_command.removeprefix(flag)}; wait; cat imagine.log"
    output = subprocess.check_output(["/bin/sh", "-c", script], env=environment)
    expected = [
        str(directory),
        "gs://b/c d",
        "-m",
        "imagine_jax",
        *arguments,
        "--detect_cluster",
        "",
    ]
    assert output.decode().split("\0") == expected


def run_launcher(directory, executables, *options):
    """Run tools/launch.py with the shell scripts in `executables` as mock cluster programs."""
    for name, script in executables.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    command = [sys.executable, ROOT / "tools" / "launch.py", *options, "--", "train", "inpaint"]
    environment = {"PATH": f"{directory}:{os.defpath}", "SLURM_JOB_ID": "7"}
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=30
    )


def test_a_tpu_launch_fails_if_the_package_cannot_be_imported(tmp_path):
    executables = {
        "gcloud": 'for last; do :; done; exec sh -c "${last#--command=}"',
        "python3": f'exec {shlex.quote(sys.executable)} -S "$@"',  # Without site-packages.
    }
    result = run_launcher(tmp_path, executables, "tpu", "pod", "--zone=z")
    assert result.returncode == 1
    assert "cannot import imagine_jax (No module named" in result.stderr
    assert not (tmp_path / "imagine.log").exists()


@pytest.mark.parametrize(
    ("task", "exit_code", "calls"),
    [
        ("exit 0", 0, []),
        ("exit 143", 143, []),
        (
            "trap 'sleep 0.1; echo saved >>calls; exit 143' TERM; echo $$ >pid; sleep 0.1;"
            " kill -USR1 $PPID; for i in $(seq 100); do sleep 0.05; done",
            143,
            ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"],
        ),
    ],
    ids=["finished", "cancelled", "time limit"],
)
def test_a_slurm_job_is_requeued_only_at_its_time_limit(tmp_path, task, exit_code, calls):
    executables = {
        "sbatch": 'for last; do :; done; : >calls; exec sh -c "${last#--wrap=}"',
        "srun": task,
        "scancel": 'echo scancel "$@" >>calls; kill -TERM $(cat pid)',
        "scontrol": 'echo scontrol "$@" >>calls',
    }
    result = run_launcher(tmp_path, executables, "slurm")
    assert "--signal=B:USR1@120" in result.stdout
    assert result.returncode == exit_code
    assert (tmp_path / "calls").read_text().splitlines() == calls


@pytest.mark.parametrize(
    ("initial_flags", "added_flags"),
    [
        ("--xla_dump_to=x", " --xla_cpu_collective_timeout_seconds=604800"),
        ("--xla_cpu_collective_timeout_seconds=5", ""),
        ("flags.txt", ""),
    ],
)
def test_initialisation_extends_the_collective_timeout(monkeypatch, initial_flags, added_flags):
    """The two-process tests show that jaxlib accepts the flag, as it aborts on an unknown one."""
    monkeypatch.setenv("XLA_FLAGS", initial_flags)
    observed_flags = []
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    monkeypatch.setattr(
        "jax.distributed.initialize",
        lambda *_, **__: observed_flags.append(os.environ["XLA_FLAGS"]),
    )
    distributed.initialise_distributed(None, 1, 0, detect_cluster=False)
    assert observed_flags == [initial_flags + added_flags]


def test_messages_keep_the_order_of_dicts_and_accept_tuples():
    value = {"b": (1, {"z": np.arange(3), "y": "text"}), "a": None}
    message = distributed._call_and_encode(lambda: value, nullcontext())
    decoded = distributed._decode_or_raise(np.frombuffer(message, np.uint8))
    np.testing.assert_equal(decoded, value)
    assert (list(decoded), list(decoded["b"][1])) == (["b", "a"], ["z", "y"])
    assert isinstance(decoded["b"], list)
