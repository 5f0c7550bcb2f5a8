"""Test configuration, fixtures and helpers."""

import contextlib
import functools
import gc
import io
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import jax
import numpy as np
import pytest
from PIL import Image
from synthetic_data import write_random_backbone

from imagine_jax import cli
from imagine_jax.errors import InputError
from imagine_jax.storage.backbones import DEFAULT_BACKBONE, load_backbone
from imagine_jax.storage.saved_model import read_model

# Four devices allow data-parallel tests. A run with an odd batch size uses only one.
jax.config.update("jax_num_cpu_devices", 4)
# `make test` sets this for the tests that run with XLA's default settings, as users' programs do.
DEFAULT_COMPILER = bool(os.getenv("IMAGINE_TEST_DEFAULT_COMPILER"))
# Most of the tests' time is spent compiling. Child processes inherit these from the environment.
# JAX 0.11 removed the older code generator, which compiles faster. Splitting a module for parallel
# code generation only adds work, since the tests already use every core.
FAST_XLA_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11) and not DEFAULT_COMPILER:
    os.environ["XLA_FLAGS"] = f"{FAST_XLA_FLAGS} {os.getenv('XLA_FLAGS', '')}"
DISABLE_OPTIMISATIONS_OPTION = "jax_disable_most_optimizations"
jax.config.update(
    DISABLE_OPTIMISATIONS_OPTION, jax.default_backend() == "cpu" and not DEFAULT_COMPILER
)
os.environ[DISABLE_OPTIMISATIONS_OPTION.upper()] = str(
    jax.config.read(DISABLE_OPTIMISATIONS_OPTION)
)
# Lowering records a traceback for each operation. With a limit of 0, the test that an export holds
# no source paths could not fail.
jax.config.update("jax_traceback_in_locations_limit", 1)
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "1"
# Tracing makes many small objects, and each full collection traverses all of JAX's caches.
gc.set_threshold(50_000)

ROOT = Path(__file__).parent.parent
TINY_FLAGS = (
    "--config.size=16",
    "--config.batch_size=3",
    "--config.min_crops=1",
    "--config.log_every=2",
    "--config.save_every=4",
    "--config.rehearsal.per_input=2",
    "--config.generator.widths=(8,8)",
    "--config.generator.patch=2",
    "--config.generator.blocks=0",
    "--config.discriminator.widths=(4,)",
    "--config.discriminator.depths=(1,)",
)


class CommandResult(NamedTuple):
    """The exit code and captured output of an `imagine` command."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def errors(self):
        """The error lines of `stderr`."""
        return [line for line in self.stderr.splitlines() if line.startswith("error: ")]


def run_cli(*arguments):
    """Run `imagine` with `arguments` in this process."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        exit_code = cli.main([str(argument) for argument in arguments])
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())


def build_train_arguments(photos, workdir, *extra_flags, steps=4, command="train"):
    """Return the arguments of a tiny `inpaint` run on `photos` in `workdir`.

    Texture is slow to compile, so it is disabled unless `extra_flags` enable it.
    """
    flags = f"--config.memory.image={photos}", f"--workdir={workdir}", f"--config.steps={steps}"
    return command, "inpaint", *flags, *TINY_FLAGS, "--config.texture.enabled=False", *extra_flags


def train_inpaint(*arguments, **options):
    """Run the command that `build_train_arguments` returns for `arguments` and `options`."""
    return run_cli(*build_train_arguments(*arguments, **options))


def make_image(seed, height=16, width=16, channels=3):
    """Return a uint8 image with one random sinusoid per channel, determined by `seed`."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width][..., None]
    y_frequency, x_frequency, phase = rng.uniform(-0.5, 0.5, (3, channels))
    return (127.5 + 120 * np.sin(y_frequency * y + x_frequency * x + 6 * phase)).astype(np.uint8)


def make_hole_mask(height=16, width=16):
    """Return a `height` by `width` mask that is true in one rectangle."""
    hole = np.zeros((height, width), bool)
    hole[height // 4 : height // 2 + 1, width // 4 : width // 2 + 1] = True
    return hole


def save_image(path, array, **options):
    """Write `array` to `path` with Pillow's `options`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array).save(path, **options)
    return path


def write_video(path, frames, display_rotation=None, timestamps=None, **options):
    """Write `frames` to `path` at 10 fps, and return `path`.

    `display_rotation` is an anticlockwise angle in degrees, and whether to mirror. `timestamps` are
    in tenths of a second, and `options` go to the container.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"crf": "10", "g": "6"})
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        if display_rotation:
            stream.set_display_rotation(*display_rotation)
        for timestamp, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_photos(directory, seeds):
    """Write one PNG for each of `seeds` into `directory`, and return `directory`."""
    for seed in seeds:
        save_image(directory / f"{seed}.png", make_image(seed))
    return directory


def write_file(path, content):
    """Write `content`, text or bytes, to `path`, and return `path`."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_directory(directory):
    """Return the bytes of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """A record cache per xdist worker, and one compilation cache for all processes."""
    os.environ["IMAGINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    base_directory = tmp_path_factory.getbasetemp()
    is_xdist = "PYTEST_XDIST_WORKER" in os.environ
    session = base_directory.parent if is_xdist else base_directory
    for name, value in {
        "jax_compilation_cache_dir": os.getenv("JAX_COMPILATION_CACHE_DIR", f"{session}/compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    # An entry that another process is still writing is compiled again.
    os.environ["PYTHONWARNINGS"] = "ignore:Error reading persistent compilation cache"
    yield
    if _get_worker.cache_info().currsize:
        _get_worker().communicate()


@contextlib.contextmanager
def enable_optimisations():
    """Enable XLA's optimisations in this process, for code that is compute-bound."""
    previous_value = jax.config.read(DISABLE_OPTIMISATIONS_OPTION)
    jax.config.update(DISABLE_OPTIMISATIONS_OPTION, False)
    try:
        yield
    finally:
        jax.config.update(DISABLE_OPTIMISATIONS_OPTION, previous_value)


@pytest.fixture
def optimised():
    """Enable XLA's optimisations, for tests that are compute-bound or test optimised code."""
    with enable_optimisations():
        yield


@pytest.fixture
def full_precision(monkeypatch):
    """Use float32 matrix products, whose operands an accelerator rounds by default."""
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), range(24))


@pytest.fixture(scope="session")
def workdir(photos, tmp_path_factory):
    """An `inpaint` run of eight steps. Tests must copy it before modifying it."""
    directory = tmp_path_factory.mktemp("run")
    result = train_inpaint(photos, directory, steps=8)
    assert result.exit_code == 0, result.stderr
    return directory


@pytest.fixture(scope="session")
def data_dir():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the research data sets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """The directory of a small DINOv2 with random weights."""
    return write_random_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def pretrained_backbone():
    """The default `Backbone`, which is downloaded unless it is cached."""
    try:
        return load_backbone(DEFAULT_BACKBONE)
    except InputError as error:
        pytest.skip(str(error))


def extract_stored_run(recipe, directory):
    """Return the workdir of the release's run of `recipe`, extracted into `directory`."""
    with tarfile.open(min((ROOT / "tests" / "stored").glob(f"{recipe}-*"))) as files:
        files.extractall(directory, filter="data")
    return directory / "run"


def load_image(path):
    """Return the integer pixels of `path`, decoded by OpenCV as an independent reference."""
    pixels = np.atleast_3d(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))
    return pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]] if pixels.shape[-1] > 2 else pixels


def train_recipe(recipe, workdir, *extra_flags, steps=4, command="train", **overrides):
    """Run a tiny training of `recipe`. `overrides` are config keys, with `__` for each dot."""
    config_flags = [f"--config.{key.replace('__', '.')}={x}" for key, x in overrides.items()]
    flags = f"--workdir={workdir}", f"--config.steps={steps}", "--config.crop=16"
    return run_cli(command, recipe, *flags, *TINY_FLAGS, *config_flags, *extra_flags)


def read_page(name):
    """Return the text of the documentation page with the file name `name`, outside `results`."""
    (path,) = (path for path in (ROOT / "docs").rglob(name) if path.parent.name != "results")
    return path.read_text()


def read_code_blocks(page, language):
    """Return the fenced code blocks of `page` that are in `language`."""
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def read_example_commands(page):
    """Return the arguments of each `imagine` command in the shell examples of `page`."""
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines]


def parse_scores(result):
    """Assert that the command of `result` succeeded, and return its printed scores by name."""
    assert result.exit_code == 0, result.stderr
    return {k: float(x) for k, x in re.findall(r"^(\w+) +([\d.e-]+)$", result.stdout, re.MULTILINE)}


@functools.cache
def _get_worker():
    command = [sys.executable, ROOT / "tests" / "worker.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, "JAX_PLATFORMS": "cpu"}, **pipes)


def _send_request(request):
    print(json.dumps(request), file=_get_worker().stdin, flush=True)
    return json.loads(_get_worker().stdout.readline())


def start_process(*arguments, device_count=4, **plan):
    """Run `imagine` in a new process, and return its PID. worker.py lists the keys of `plan`."""
    job = {"arguments": list(map(str, arguments)), "plan": plan, "device_count": device_count}
    return _send_request({**job, "cache": os.environ["IMAGINE_CACHE"]})


def wait_for_processes(*pids):
    """Wait for the processes `pids` from `start_process`, and return their results."""
    return [CommandResult(*_send_request(pid)) for pid in pids]


def run_two_processes(*commands, plans=({}, {})):
    """Run two `commands` with their `plans` as one loopback cluster, and return the results."""
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's CPU collectives use this host's name, which is not on loopback")
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster_flags = f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--process_count=2"
    return wait_for_processes(
        *(
            start_process(
                *command, *cluster_flags, f"--process_index={index}", device_count=2, **plan
            )
            for index, (command, plan) in enumerate(zip(commands, plans, strict=True))
        )
    )


def assert_same_model(first, second, atol=0):
    """Assert that the models in the workdirs `first` and `second` agree to within `atol`."""
    actual, expected = (read_model(directory / "model.npz").arrays for directory in (first, second))
    assert actual.keys() == expected.keys()
    if jax.default_backend() != "cpu":
        atol = max(atol, 1e-5)  # The order of summation is not deterministic.
    for name, array in actual.items():
        np.testing.assert_allclose(array, expected[name], rtol=0, atol=atol, err_msg=name)
