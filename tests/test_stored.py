"""Every stored workdir of a release still opens, and nothing in a workdir is run as code."""

import contextlib
import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import tensorstore
from conftest import ROOT, train_inpaint
from ml_collections import ConfigDict

import imagine_jax
from imagine_jax import sampling
from imagine_jax.data.adversarial.neighbours import TABLE_FORMAT
from imagine_jax.errors import InputError
from imagine_jax.io.meshes import Mesh
from imagine_jax.recipes import MODULES, runs, sample
from imagine_jax.storage.archive import read_archive
from imagine_jax.storage.saved_model import MODEL_FORMAT, write_model
from imagine_jax.storage.workdir import RUN_FORMAT
from imagine_jax.training.checkpoints import CHECKPOINT_FORMAT
from imagine_jax.training.run import Run

STORED = sorted((ROOT / "tests" / "stored").glob("*.tar.xz"))


def test_every_stored_recipe_has_a_fixture_in_the_current_formats():
    versions = (
        file_format.version
        for file_format in (RUN_FORMAT, MODEL_FORMAT, CHECKPOINT_FORMAT, TABLE_FORMAT)
    )
    suffix = "-run{}-model{}-checkpoint{}-table{}.tar.xz".format(*versions)
    stored_recipes = {path.name.partition("-")[0] for path in STORED}
    assert len(stored_recipes) >= 12
    assert stored_recipes <= MODULES.keys()
    assert {name + suffix for name in stored_recipes} <= {path.name for path in STORED}


class ModelWritten(Exception):
    pass


def write_and_stop(path, model):
    write_model(path, model)
    raise ModelWritten


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def model(request, tmp_path, monkeypatch):
    """The model of a stored run, which is extracted with its data into the working directory."""
    with tarfile.open(request.param) as files:
        files.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return imagine_jax.load("run")


def test_stored_run_predicts_and_restores_its_model(model, tmp_path, monkeypatch):
    inputs, expected = np.load("given.npz"), np.load("expected.npz")
    if model.saved.config["recipe"] == "sample":  # Rounding would change the path of a chain.
        sampler = sample.sampler_of(model)
        observation = sampling.observe(sampler.scene, inputs["image"])
        outputs = sampling.build_proposal(sampler.scene, sampler.learned, observation)._asdict()
    else:
        outputs = (
            model(mesh=Mesh(**inputs))["mesh"]._asdict() if "faces" in inputs else model(**inputs)
        )
    assert outputs.keys() == set(expected)
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-3)

    # Without its model file, a finished run must rebuild it from the checkpoint.
    if model.recipe.has_checkpoints:
        (tmp_path / "run" / "model.npz").unlink()
    tables = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/neighbours/*")}
    # Scoring a model that was just rebuilt reads nothing stored, so only one recipe is scored.
    if model.saved.config["recipe"] != "inpaint":
        monkeypatch.setattr("imagine_jax.training.run.write_model", write_and_stop)
    with contextlib.suppress(ModelWritten):
        runs.train(ConfigDict(model.saved.config), "run")
    np.testing.assert_equal(imagine_jax.load("run").saved.arrays, model.saved.arrays)
    assert tables == {path: path.stat().st_mtime_ns for path in tables}


def test_stored_run_has_the_fingerprints_of_its_data(model, tmp_path):
    config = ConfigDict(model.saved.config)
    stored = json.loads((tmp_path / "run" / "run.json").read_text())
    identity = model.recipe.load_dataset(config, model.saved.metadata).load_training_data().identity
    assert identity.fingerprint == stored["fingerprint"]
    assert identity.train_ids == set(map(int, stored["trained_on"].split()))
    if model.recipe.has_checkpoints:
        assert sorted(identity.evaluation_ids) == model.saved.metadata["held_out"]

    stored_paths = sorted(tmp_path.glob("run/neighbours/*"))
    assert bool(stored_paths) == ("retrieval" in config)
    rebuilt_paths = sorted(runs.retrieve(config, "rebuilt")) if stored_paths else []
    for paths in zip(stored_paths, rebuilt_paths, strict=True):
        (header, table), (new_header, new_table) = (read_archive(p, TABLE_FORMAT) for p in paths)
        assert new_header["fingerprint"] == header["fingerprint"]
        np.testing.assert_array_equal(new_table["input_ids"], table["input_ids"])
        np.testing.assert_array_equal(new_table["memory_ids"], table["memory_ids"])
        np.testing.assert_allclose(new_table["distances"], table["distances"], 1e-4, 1e-3)


def read_checkpoint(directory):
    """Return the arrays by dotted name, and the curves, read without Orbax or the product."""
    arrays = {}
    for path in directory.glob("state/*/zarr.json"):
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path.parent)}}
        arrays[path.parent.name] = tensorstore.open(spec).result().read().result()
    metadata = json.loads((directory / "_CHECKPOINT_METADATA").read_text())
    return arrays, metadata["custom_metadata"]["curves"]


def assert_one_optimiser_step(config, checkpoint, next_checkpoint):
    (before, curves), (after, next_curves) = checkpoint, next_checkpoint
    assert after.keys() == before.keys()
    assert all(next_curves[name][: len(points)] == points for name, points in curves.items())
    assert all(np.isfinite(array).all() for array in after.values())
    changes = {name: np.abs(after[name] - before[name]).max() for name in before}
    counter_changes = {int(after[k] - before[k]) for k in before if before[k].dtype.kind == "i"}
    assert counter_changes - {0} == {1}
    largest_update = max(x for name, x in changes.items() if name.startswith("params."))
    assert 0.1 < largest_update / config.optimiser.learning_rate < 3
    # Adam's second moment decays by `b2` at most, which one that restarted from zero would not.
    second_moments = [name for name in before if ".nu." in name]
    assert any(changes[name] for name in second_moments)
    for name in second_moments:
        assert (after[name] >= 0.999 * config.optimiser.b2 * before[name]).all(), name


def test_stored_run_trains_one_step_further(model, tmp_path, monkeypatch):
    config, step = ConfigDict(model.saved.config), model.saved.config["steps"]
    config.steps = step + 1
    # Scoring would compile every predictor, and reads nothing stored.
    monkeypatch.setattr(Run, "validate_model", lambda *_: None)
    monkeypatch.setattr("imagine_jax.training.run.write_model", write_and_stop)
    with pytest.raises(ModelWritten):
        runs.train(config, "run")

    before, after = model.saved, imagine_jax.load("run").saved
    assert after.config["steps"] == step + 1
    assert after.arrays.keys() == before.arrays.keys()
    assert any(not np.array_equal(x, before.arrays[name]) for name, x in after.arrays.items())
    if config.recipe == "sample":  # The same simulations, and one more batch.
        assert len(after.arrays["positions"]) == (step + 1) * config.batch_size
        first_positions = after.arrays["positions"][: step * config.batch_size]
        np.testing.assert_allclose(first_positions, before.arrays["positions"], atol=1e-5)
    elif config.recipe == "consensus":  # The same people, and one more batch of their photos.
        assert after.metadata["examples"] == before.metadata["examples"] + config.batch_size
        priors = [name for name in before.arrays if name.startswith("priors/")]
        assert priors
        for name in priors:
            np.testing.assert_allclose(after.arrays[name], before.arrays[name], atol=1e-4)
    else:
        assert after.metadata["step"] == step + 1
        directories = (tmp_path / "run" / "checkpoints" / str(n) for n in (step, step + 1))
        assert_one_optimiser_step(config, *map(read_checkpoint, directories))
        for name, array in after.arrays.items():
            np.testing.assert_allclose(array, before.arrays[name], atol=0.02, err_msg=name)


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("is_embedded", [True, False])
def test_pickle_in_a_workdir_is_never_loaded(photos, workdir, tmp_path, is_embedded):
    run, payload = (
        shutil.copytree(workdir, tmp_path / "run"),
        FileCreatingPickle(tmp_path / "created"),
    )
    for path in (run / "model.npz", run / "neighbours" / "image.npz"):
        if is_embedded:
            np.savez(path, **dict(np.load(path)), extra=np.array([payload]))
        else:
            path.write_bytes(pickle.dumps(payload))
    with pytest.raises(InputError, match="damaged"):
        imagine_jax.load(run)
    assert "rebuilt" in train_inpaint(photos, run, steps=8, command="retrieve").stderr
    assert not payload.path.exists()
