"""Records, the held-out split, neighbour tables and batches."""

import itertools
import re
import runpy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow_datasets as tfds
from conftest import (
    ROOT,
    TINY_FLAGS,
    make_hole_mask,
    make_image,
    save_image,
    train_inpaint,
    write_photos,
)

from imagine_jax import renderers
from imagine_jax.data.adversarial.neighbours import TABLE_FORMAT, build_neighbour_table
from imagine_jax.data.adversarial.problem import AdversarialProblem
from imagine_jax.data.adversarial.readers import build_image_records
from imagine_jax.data.benchmarks import mnist
from imagine_jax.data.extraction import RecordLayout
from imagine_jax.data.record_cache import build_records_from_arrays
from imagine_jax.data.sources import scan_image_directory
from imagine_jax.data.splits import split_records
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import inpaint
from imagine_jax.recipes.inpaint import dataset
from imagine_jax.retrieval import colour_distance, luminance_distance
from imagine_jax.storage.archive import read_archive
from imagine_jax.storage.workdir import Workdir
from imagine_jax.training import adversarial, loop
from imagine_jax.training.neighbour_tables import update_neighbour_tables


def load_records(directory, holes=None, min_crops=1):
    return build_image_records(
        scan_image_directory(directory, holes), RecordLayout(16, 3), min_crops
    )


def read_table(workdir):
    return read_archive(workdir / "neighbours" / "image.npz", TABLE_FORMAT)[1]


def test_records_are_independent_of_file_names_and_copies(photos, tmp_path):
    records = load_records(photos)
    assert {x.tobytes() for x in records["image"]} == {make_image(s).tobytes() for s in range(24)}
    for path in photos.iterdir():
        for copy in ("x", "y"):
            shutil.copy(path, tmp_path / f"{copy} {path.name[::-1]}.png")
    assert load_records(tmp_path).fingerprint == records.fingerprint


def test_one_image_in_two_formats_is_one_record(tmp_path):
    for seed in range(4):
        for suffix in ("png", "tif"):
            save_image(tmp_path / f"{seed}.{suffix}", make_image(seed))
    assert len(load_records(tmp_path)) == 4


def test_a_damaged_copy_joins_its_originals_group_but_not_the_memory(photos, tmp_path):
    directory = shutil.copytree(photos, tmp_path / "photos")
    for seed in range(24):
        save_image(
            directory / "damaged" / f"{seed}.png", make_image(seed) * ~make_hole_mask()[..., None]
        )
    config = inpaint.defaults()
    config.update(
        inputs=str(directory / "damaged"),
        holes=str(save_image(directory / "hole.png", make_hole_mask())),
    )
    config.memory.image, config.validate = str(directory), True
    splits = dataset.load_splits(config)
    assert len(splits.memory) + len(splits.held_out_ids) == 24
    assert sorted(dataset.load_inputs(config, splits)["source"]) == sorted(splits.memory["source"])


@pytest.mark.parametrize("corruption", ["removed", "emptied", "truncated", "flipped"])
@pytest.mark.parametrize("name", ["*array_record*", "index*", "dataset_info.json", "features.json"])
def test_a_corrupt_cache_file_is_rebuilt(photos, tmp_path, monkeypatch, name, corruption):
    monkeypatch.setenv("IMAGINE_CACHE", str(tmp_path))
    expected = load_records(photos)
    expected_images, (path,) = expected["image"][:], tmp_path.rglob(name)
    content = bytearray(path.read_bytes())
    content[min(len(content) // 2, 1000)] ^= 1
    path.write_bytes({"emptied": b"", "truncated": content[:50]}.get(corruption, content))
    if corruption == "removed":
        path.unlink()
    rebuilt = load_records(photos)
    np.testing.assert_array_equal(rebuilt["image"][:], expected_images)
    np.testing.assert_array_equal(rebuilt["source"], expected["source"])
    tfds_source = tfds.builder_from_directory(path.parent).as_data_source("train")
    np.testing.assert_array_equal(tfds_source[3]["image"], expected_images[3])


@pytest.mark.parametrize("role", ["memory", "image in the memory", "workdir", "below"])
def test_a_symlink_loop_is_reported_in_one_line(photos, tmp_path, role):
    memory = shutil.copytree(photos, tmp_path / "photos")
    loop = memory / "loop.png" if role == "image in the memory" else tmp_path / "loop"
    loop.symlink_to(loop)
    memory = {"memory": loop, "below": loop / "photos"}.get(role, memory)
    (error,) = train_inpaint(memory, loop if role == "workdir" else tmp_path / "run").errors
    assert str(loop) in error
    assert re.search("symlink loop|levels of symbolic links", error)


def test_hole_pixels_do_not_leak_into_resized_records(tmp_path):
    hole = make_hole_mask(50, 70)
    save_image(tmp_path / "in" / "a.png", np.where(hole, 255, 40).astype(np.uint8))
    records = load_records(tmp_path / "in", save_image(tmp_path / "hole.png", hole), min_crops=8)
    assert len(records) == 8
    images, visible = records["image"][:], records["visible"][:]
    assert not visible.all(axis=(1, 2, 3)).any()
    np.testing.assert_array_equal(images[..., :1], 40 * visible)


@pytest.mark.parametrize("count", [4, 5, 200])
def test_training_validation_and_test_share_no_group(count):
    group_ids = np.random.default_rng(count).integers(2**63, size=count).repeat(2)
    records = build_records_from_arrays(source=group_ids)
    (_, test), (train, validation) = (
        split_records(records, validate) for validate in (False, True)
    )
    splits = [set(split["source"]) for split in (test, validation, train)]
    assert all(splits)
    assert sum(map(len, splits)) == len(set.union(*splits)) == count
    assert len(splits[2]) >= count // 2


def test_the_table_has_the_ids_of_the_nearest_records_of_other_groups(photos):
    memory = load_records(photos)
    memory = memory.where(memory["id"] % 3 > 0)
    inputs = memory.apply_visibility(~make_hole_mask()[..., None])
    table = build_neighbour_table(inputs, memory, colour_distance, k=3)
    pixels = memory["image"][:][:, ~make_hole_mask()] / 255
    distances = ((pixels[:, None] - pixels) ** 2).sum(axis=(2, 3))
    np.testing.assert_array_equal(table.memory_ids, memory["id"][distances.argsort()[:, 1:4]])
    np.testing.assert_allclose(table.distances, np.sort(distances)[:, 1:4], rtol=1e-5)


def test_a_table_is_reused_until_its_data_changes(tmp_path):
    directory, run = write_photos(tmp_path / "photos", range(12)), tmp_path / "run"

    def run_retrieve(workdir=run):
        result = train_inpaint(directory, workdir, command="retrieve")
        assert result.exit_code == 0
        return result.stderr

    assert "Retrieving" in run_retrieve()
    assert "Retrieving" not in run_retrieve()
    save_image(directory / "0.png", make_image(77))
    assert "no longer matches" in run_retrieve()
    run_retrieve(tmp_path / "fresh")
    np.testing.assert_equal(read_table(run), read_table(tmp_path / "fresh"))
    (run / "neighbours" / "image.npz").write_bytes(b"PK")
    assert "rebuilt" in run_retrieve()


def test_the_script_builds_the_table_that_training_uses(photos, workdir, tmp_path, monkeypatch):
    flags = f"--workdir={tmp_path}", f"--config.memory.image={photos}", *TINY_FLAGS
    monkeypatch.setattr("sys.argv", ["retrieve.py", "inpaint", *flags])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "tools" / "retrieve.py"), run_name="__main__")
    np.testing.assert_equal(read_table(tmp_path), read_table(workdir))


def test_batches_pair_inputs_with_neighbours_and_rehearse_layers_independently(tmp_path):
    def make_constant_records(channels, first_id):
        pixels = np.broadcast_to(np.uint8(5 * np.arange(50))[:, None, None, None], (50, 4, 4, 3))
        return build_records_from_arrays(
            image=pixels[..., :channels], source=first_id + np.arange(50)
        )

    layers = Layer("shading", 1, luminance_distance), Layer("albedo", 3)
    problem = AdversarialProblem(
        Task(layers, renderers.lambertian),
        make_constant_records(3, 0).apply_visibility(np.True_),
        {"albedo": make_constant_records(3, 0), "shading": make_constant_records(1, 100)},
    )
    config = inpaint.defaults()
    config.batch_size, config.retrieval.k, config.rehearsal.retrieved_share = 16, 1, 1.0
    run = SimpleNamespace(config=config, workdir=Workdir(tmp_path))
    trainer = adversarial.build_trainer(config, problem.task)
    build_stage = adversarial.create_unpaired_stage_builder(config, problem, trainer)
    stage = build_stage(update_neighbour_tables(run, problem).values(), config.steps)
    batches = loop.build_pipeline(stage, config.seed, config.batch_size).iterate_batches
    batch, next_batch = itertools.islice(batches(7), 2)
    np.testing.assert_array_equal(batch.retrieved["shading"], batch.inputs.image[..., :1])
    difference = np.abs(batch.retrieved["albedo"] - batch.inputs.image)  # Its group is excluded.
    np.testing.assert_allclose(difference, 5 / 255, rtol=1e-4)
    pairs = [np.asarray(layer)[:, 0, 0, 0] for layer in batch.rehearsed.values()]
    assert abs(np.corrcoef(pairs)[0, 1]) < 0.3
    assert not np.array_equal(next_batch.inputs.image, batch.inputs.image)
    np.testing.assert_array_equal(
        next(batches(8)).rehearsed["albedo"], next_batch.rehearsed["albedo"]
    )


def test_mnist_follows_the_protocol(data_dir):
    inputs, memory, test = mnist.load_mnist(data_dir / "mnist", validate=False)
    validation = mnist.load_mnist(data_dir / "mnist", validate=True).evaluation
    assert len(inputs) == 2500
    assert np.bincount(memory["label"]).tolist() == [1000] * 10
    assert np.bincount(test["label"]).tolist() == [980, 1135, 1032, 1010]
    assert set(inputs["label"]) == {0, 1, 2, 3}
    group_ids = np.concatenate([split["source"] for split in (inputs, memory, test, validation)])
    assert len(np.unique(group_ids)) == len(group_ids)
