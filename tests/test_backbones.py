"""Obtaining a backbone from a directory or a mock Hub, and binding a run to its weights."""

import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT, extract_stored_run, make_image, run_cli, run_two_processes, write_file
from huggingface_hub import constants
from ml_collections import ConfigDict
from safetensors.numpy import load_file, save_file
from synthetic_data import write_random_backbone

import imagine_jax
from imagine_jax import load_backbone, recipes
from imagine_jax.cli.console import print_log_records
from imagine_jax.config_validation import flatten_config
from imagine_jax.errors import InputError
from imagine_jax.recipes import configuration
from imagine_jax.recipes.export import export
from imagine_jax.storage.backbones import describe_backbone, load_model_backbone
from imagine_jax.storage.hub import download_file
from imagine_jax.storage.saved_model import SavedModel, read_model, write_model

HUB_NAME = "someone/tiny"
WEIGHTS = "model.safetensors"


def compute_digest(directory):
    return hashlib.sha256((directory / WEIGHTS).read_bytes()).hexdigest()


def get_error(function, *arguments, **keywords):
    """Return the message of the `InputError` that `function` raises, which must be one line."""
    with pytest.raises(InputError) as error:
        function(*arguments, **keywords)
    (line,) = str(error.value).splitlines()
    return line


@pytest.fixture(scope="module")
def other_backbone(tmp_path_factory):
    return write_random_backbone(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def directory(tiny_backbone, tmp_path):
    return shutil.copytree(tiny_backbone, tmp_path / "copy")


def edit_config(directory, **entries):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.commits`, a list of directories of which the last is the main branch."""

    def do_HEAD(self):
        self.server.requests.append((self.command, self.path, constants.HF_HUB_DISABLE_TELEMETRY))
        name, _, location = self.path[1:].partition("/resolve/")
        revision, _, file_name = location.partition("/")
        index = len(self.server.commits) - 1 if revision in ("main", "") else int(revision)
        path = self.server.commits[index] / file_name
        error = "RepoNotFound" if name != HUB_NAME else "" if path.is_file() else "EntryNotFound"
        content = b"" if error else path.read_bytes()
        self.send_response(404 if error else self.server.status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", f"{index:040}")
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def set_endpoint(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@pytest.fixture
def hub(directory, tmp_path, monkeypatch):
    """A Hub on loopback whose only model is `directory`, and an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.commits, server.requests, server.status = [directory], [], 200
        set_endpoint(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_first_use_is_announced_and_later_ones_send_no_request(
    hub, directory, tmp_path, capsys
):
    with print_log_records():
        backbone = load_backbone(HUB_NAME)
    assert (backbone.name, backbone.sha256) == (HUB_NAME, compute_digest(directory))
    announcement, *progress = capsys.readouterr().err.splitlines()
    size = f"{(directory / WEIGHTS).stat().st_size / 1e6:.1f} MB"
    assert announcement.startswith(f"Downloading {HUB_NAME}/{WEIGHTS} ({size}) from http://127.")
    assert f"to {tmp_path / 'hub' / 'models--someone--tiny'};" in announcement
    assert "100%" in progress[-1]
    assert all("/resolve/" in path and is_disabled for _, path, is_disabled in hub.requests)
    assert not constants.HF_HUB_DISABLE_TELEMETRY

    hub.requests.clear()
    assert load_backbone(HUB_NAME) is backbone
    assert load_model_backbone({"backbone": HUB_NAME}, describe_backbone(backbone)) is backbone
    assert (hub.requests, capsys.readouterr().err) == ([], "")


def test_a_model_gets_its_weights_after_the_main_branch_moves(
    hub, directory, other_backbone, tmp_path
):
    config, metadata = {"backbone": HUB_NAME}, describe_backbone(load_backbone(HUB_NAME))
    for main_directory, needs_download in (directory, False), (other_backbone, True):
        hub.commits.append(main_directory)
        shutil.rmtree(tmp_path / "hub")
        assert load_backbone(HUB_NAME).sha256 == compute_digest(main_directory)
        hub.requests.clear()
        assert load_model_backbone(config, metadata).sha256 == compute_digest(directory)
        assert bool(hub.requests) == needs_download


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "Connection refused", "HTTP status 503"])
def test_an_unreachable_hub_gives_one_line_with_three_remedies(hub, cause, monkeypatch):
    hub.status = 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "HF_HUB_OFFLINE")
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("the request was retried"))
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        if cause == "Connection refused":
            set_endpoint(monkeypatch, closed_socket.getsockname()[1])
        result = run_cli("apply", "layers", "a.png", f"--config.backbone={HUB_NAME}", "--out=x")
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.errors) == (1, [line])
    for text in cause, f"hf download {HUB_NAME}", "backbone=DIR", "train a model with --config":
        assert text in line
    assert line.endswith("--config.backbone=none")


def test_an_unusable_hub_model_is_rejected_without_downloading_weights(hub, directory):
    assert "neither a directory nor" in get_error(load_backbone, "someone/tniy")
    assert "neither a directory nor" in get_error(load_backbone, "some--one/tiny")
    edit_config(directory, use_swiglu_ffn=True)
    assert "its use_swiglu_ffn is True" in get_error(load_backbone, HUB_NAME)
    assert not any(WEIGHTS in path for _, path, _ in hub.requests)


def test_a_hub_model_without_safetensors_is_rejected(hub, directory):
    (directory / WEIGHTS).rename(directory / "pytorch_model.bin")
    assert f"no {WEIGHTS} on the Hugging Face Hub" in get_error(load_backbone, HUB_NAME)


def test_a_damaged_cached_file_is_replaced_as_its_error_says(hub, directory):
    path = download_file(HUB_NAME, WEIGHTS, None, is_announced=False)
    with open(path, "r+b") as file:
        file.truncate(1000)
    blob = get_error(load_backbone, HUB_NAME).partition("delete ")[2].split()[0]
    os.unlink(blob)
    assert load_backbone(HUB_NAME).sha256 == compute_digest(directory)


def test_a_directory_is_stored_absolute(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setenv("HOME", str(tmp_path))
    config = recipes.get_recipe("layers").defaults()
    for name in "~/copy", f"{tmp_path.name}/copy", f"./{tmp_path.name}/copy/":
        config.backbone = name
        assert configuration.resolve_paths(config).backbone == str(directory)
        assert load_backbone(name) is load_backbone(directory)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "dinov2_with_registers"}, "its model_type is 'dinov2_with_registers'"),
        ({"model_type": "vit"}, "its model_type is 'vit', and only 'dinov2' is supported"),
        ({"patch_size": 16}, "its patch_size is 16"),
        ({"hidden_size": None}, "its hidden_size is None"),
        ({"num_attention_heads": 3}, "not a multiple of num_attention_heads"),
        ({"hidden_size": 32}, "position_embeddings of shape (1, 26, 32)"),
        ({"num_hidden_layers": 3}, "no floating-point tensor encoder.layer.2."),
    ],
)
def test_an_unsupported_config_is_rejected(directory, entries, message):
    edit_config(directory, **entries)
    assert message in get_error(load_backbone, directory)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (shutil.rmtree, "no such directory"),
        (lambda x: (x / "config.json").unlink(), "no config.json"),
        (lambda x: (x / WEIGHTS).rename(x / "pytorch_model.bin"), "the only format of weights"),
        (lambda x: write_file(x / "config.json", "<html>"), "config.json is damaged"),
        (lambda x: write_file(x / WEIGHTS, (x / WEIGHTS).read_bytes()[:-9]), "or incomplete"),
        (lambda x: write_file(x / WEIGHTS, "version https://git-lfs"), "or incomplete"),
    ],
)
def test_an_incomplete_directory_is_rejected(directory, modify, message):
    modify(directory)
    assert message in get_error(load_backbone, directory)


def test_a_name_that_is_no_model_is_rejected(tiny_backbone):
    assert "it is a file" in get_error(load_backbone, tiny_backbone / WEIGHTS)
    assert "such as facebook/dinov2-small" in get_error(load_backbone, "dinov2-small")
    assert "a directory, or none" in get_error(load_backbone, "")


@pytest.mark.parametrize(("dtype", "prefix"), [(np.float16, ""), (jnp.bfloat16, "dinov2.")])
def test_half_precision_weights_load_as_float32(tiny_backbone, directory, dtype, prefix):
    tensors = load_file(tiny_backbone / WEIGHTS)
    save_file({prefix + name: x.astype(dtype) for name, x in tensors.items()}, directory / WEIGHTS)
    actual, expected = (
        jax.tree.leaves(load_backbone(x).params) for x in (directory, tiny_backbone)
    )
    for array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(array, expected_array, rtol=0.005, atol=0.005, strict=True)


@pytest.mark.parametrize("recipe", ["layers", "segment"])
@pytest.mark.parametrize("backbone", ["none", "a/b"])
def test_a_scaled_config_follows_a_later_choice_of_backbone(recipe, backbone):
    config = configuration.load_config(f"{ROOT}/configs/gpu.py:{recipe}")
    defaults = recipes.get_recipe(recipe).defaults()
    config.backbone = defaults.backbone = backbone
    values, default_values = (flatten_config(x.to_dict()) for x in (config, defaults))
    (key,) = (key for key in values if "width" in key and values[key] != default_values[key])
    np.testing.assert_array_equal(values[key], 2 * np.array(default_values[key]))
    config.update({"benchmark": {"layers": "chairs", "segment": "msrc"}[recipe], "data_dir": "."})
    configuration.validate_config(config)


def test_defaults_follow_the_backbone_until_they_are_assigned():
    config = ConfigDict({"backbone": "a/b", "steps": 1, "network": {"widths": (2,)}}).lock()
    configuration.set_backbone_defaults(config, {"steps": 10, "network.widths": (20,)})
    copy = configuration.copy_config(config)
    copy.backbone = "none"
    assert (config.steps, config.network.widths) == (10, (20,))
    assert (copy.steps, copy.network.widths) == (1, (2,))
    config.update(steps=10, backbone="none")
    assert (config.steps, config.network.widths) == (10, (2,))


class TrainingStarted(Exception):
    pass


@pytest.fixture
def claim_run(monkeypatch):
    """Runs `imagine train` up to the point where it has claimed its workdir; returns the `Run`."""

    def stop(run, _):
        raise TrainingStarted(run)

    def claim(recipe, *flags):
        stopped_recipe = recipes.get_recipe(recipe)._replace(train_model=stop)
        monkeypatch.setattr(f"imagine_jax.recipes.{recipe}.RECIPE", stopped_recipe)
        try:
            return run_cli("train", recipe, *flags)
        except TrainingStarted as started:
            return started.args[0]

    return claim


@pytest.mark.parametrize("recipe", ["layers", "segment"])
def test_a_released_command_resumes_without_a_backbone(
    recipe, claim_run, tiny_backbone, tmp_path, monkeypatch
):
    run = extract_stored_run(recipe, tmp_path)
    monkeypatch.chdir(tmp_path)
    stored_values = flatten_config(read_model(run / "model.npz").config)
    assert "backbone" not in stored_values
    defaults = flatten_config(configuration.get_defaults({"recipe": recipe}).to_dict())
    flags = [f"--config.{key}={x}" for key, x in stored_values.items() if x != defaults[key]]
    expected = imagine_jax.load(run).saved.config
    for _ in range(2):  # The first command rewrites `run.json`.
        config = claim_run(recipe, *flags, "--workdir=run").config
        assert (config.backbone, config.optimiser.to_dict()) == ("none", expected["optimiser"])
    data_flags = [
        flag for flag in flags if "=photos" in flag or "=labels" in flag or "=cut" in flag
    ]
    result = claim_run(recipe, *data_flags, f"--config.backbone={tiny_backbone}", "--workdir=run")
    assert "holds a different run (backbone was 'none', now" in result.errors[0]
    assert "trained with no backbone" in get_error(imagine_jax.load, run, backbone=tiny_backbone)


def test_a_run_accepts_only_a_copy_of_its_backbone(claim_run, directory, other_backbone, tmp_path):
    extract_stored_run("layers", tmp_path)
    workdir = tmp_path / "new"
    flags = f"--config.memory.foreground={tmp_path}/cutouts", f"--config.inputs={tmp_path}/photos"

    def claim(backbone):
        return claim_run("layers", *flags, f"--config.backbone={backbone}", f"--workdir={workdir}")

    run = claim(directory)
    write_model(workdir / "model.npz", SavedModel(run.stored_config, run.metadata, {}))
    (workdir / "checkpoints" / "1").mkdir(parents=True)
    moved = directory.rename(tmp_path / "moved")
    assert claim(moved).config.backbone == str(moved)
    assert imagine_jax.load(workdir, backbone=moved).saved.config["backbone"] == str(moved)

    message = f"have SHA-256 {compute_digest(other_backbone)[:12]}, but"
    assert message in claim(other_backbone).errors[0]
    assert message in get_error(imagine_jax.load, workdir, backbone=other_backbone)
    for command in ["apply", "a.png", "--out=x"], ["evaluate"], ["export", "--out=x.jax"]:
        result = run_cli(command[0], workdir, *command[1:], f"--config.backbone={other_backbone}")
        assert message in result.errors[0]
    assert "leave out" in get_error(imagine_jax.load, workdir, backbone="none")
    (workdir / "model.npz").unlink()
    assert f"backbone_sha256 was '{compute_digest(moved)}'" in claim(other_backbone).errors[0]


def test_processes_with_different_weights_are_rejected(tiny_backbone, other_backbone, tmp_path):
    extract_stored_run("segment", tmp_path)
    flags = f"--config.inputs={tmp_path}/photos", f"--config.labels={tmp_path}/labels"
    command = "train", "segment", *flags
    results = run_two_processes(
        *(
            (*command, f"--workdir={tmp_path}/new", f"--config.backbone={backbone}")
            for backbone in (tiny_backbone, other_backbone)
        )
    )
    assert [result.exit_code for result in results] == [1, 1]
    assert "differ in their backbone" in results[0].errors[0]


def test_a_segmenter_inside_another_model_accepts_a_moved_backbone(
    directory, other_backbone, tmp_path
):
    path = extract_stored_run("propagate", tmp_path) / "model.npz"
    saved, metadata = read_model(path), describe_backbone(load_backbone(directory))
    header = {"config": {"backbone": str(directory)}, "facts": metadata}
    write_model(path, saved._replace(metadata={**saved.metadata, "segmenter": header}))
    moved = directory.rename(tmp_path / "moved")
    model = imagine_jax.load(path.parent, backbone=moved)
    assert model.saved.metadata["segmenter"]["config"] == {"backbone": str(moved)}
    assert "have SHA-256" in get_error(imagine_jax.load, path.parent, backbone=other_backbone)


def test_an_export_runs_without_the_backbone_directory(directory, full_precision):
    config = recipes.get_recipe("layers").defaults()
    config.update_from_flattened_dict({"backbone": str(directory), "texture.enabled": False})
    model, image = imagine_jax.untrained(config), np.float32(make_image(0, 30, 40) / 255)
    expected, content = model(image=image)["alpha"], export(model, (30, 40), 3)
    shutil.rmtree(directory)
    assert str(directory).encode() not in content
    actual = jax.export.deserialize(bytearray(content)).call(image=image)["alpha"]
    assert np.ptp(expected) > 0.5
    np.testing.assert_allclose(actual, expected, atol=5e-3)
