"""Streamed records, TFDS data sets and buckets."""

import errno
import io
import itertools
import re
import shutil
import signal
import struct

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from conftest import (
    assert_same_model,
    make_hole_mask,
    make_image,
    run_cli,
    save_image,
    train_inpaint,
)
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from imagine_jax import retrieval
from imagine_jax.data import batches, record_cache
from imagine_jax.data.adversarial.readers import build_image_records
from imagine_jax.data.extraction import RecordLayout
from imagine_jax.data.sources import scan_image_directory
from imagine_jax.errors import InputError, Stopped
from imagine_jax.io import atomic, listing
from imagine_jax.io.paths import parse_path
from imagine_jax.io.points import read_points
from imagine_jax.lazy_arrays import LazyArray, map_rows, select_rows
from imagine_jax.runtime import distributed, signals
from imagine_jax.runtime.sharding import select_shardings
from imagine_jax.storage import lock


def make_lazy_array(array, read_sizes=None):
    def read_rows(rows):
        (read_sizes if read_sizes is not None else []).append(len(rows))
        return array[rows]

    return LazyArray(len(array), read_rows, array)


def read_pixels(address):
    records = build_image_records(scan_image_directory(parse_path(address)), RecordLayout(16, 3), 1)
    return {image.tobytes() for image in records["image"]}


@pytest.mark.parametrize("rows", [3, [4, 1, 1], slice(2, None, 3), slice(0), np.arange(9) % 2 == 0])
def test_a_lazy_array_is_indexed_like_an_array(rows):
    array = np.random.default_rng(0).random((12, 2, 3))
    column = map_rows(np.add, select_rows(make_lazy_array(array), slice(3, None)), array[:9])
    np.testing.assert_array_equal(column[rows], (array[3:] + array[:9])[rows], strict=True)


def test_retrieval_reads_a_large_memory_by_blocks(monkeypatch):
    monkeypatch.setattr(retrieval, "_MAX_PRELOAD_BYTES", 0)
    monkeypatch.setattr(retrieval, "_MAX_MEMORY_ROWS", 64)
    rng, read_sizes = np.random.default_rng(0), []
    queries, memory = (rng.integers(256, size=(n, 4, 4, 3), dtype=np.uint8) for n in (7, 500))
    visible = rng.random((7, 4, 4, 1)) > 0.3
    indices, _ = retrieval.nearest(
        make_lazy_array(queries), make_lazy_array(memory, read_sizes), 5, make_lazy_array(visible)
    )
    distances = ((queries[:, None] - memory.astype(int)) ** 2 * visible[:, None]).sum((2, 3, 4))
    np.testing.assert_array_equal(indices, distances.argsort(kind="stable")[:, :5])
    assert max(read_sizes) <= 64


def test_streamed_batches_equal_resident_batches_from_any_step():
    def sample_batch(data, key):
        rows = jax.random.randint(key, (4,), 0, len(data["images"]))
        return data["images"][rows], data["images"][data["neighbours"][rows]] / 2

    data = {
        "images": make_lazy_array(np.arange(300, dtype="f4").reshape(50, 6)),
        "neighbours": np.arange(50)[::-1],
    }
    shardings = select_shardings(4)
    resident, streamed = (
        batches.replicate_data(data, shardings, max_bytes) for max_bytes in (1200, 1199)
    )
    assert (isinstance(resident["images"], jax.Array), streamed["images"]) == (True, data["images"])
    expected = itertools.islice(
        batches.create_batch_stream(resident, sample_batch, 3, shardings)(0), 250, 262
    )
    for expected_batch, batch in zip(
        expected,
        batches.create_batch_stream(streamed, sample_batch, 3, shardings)(250),
        strict=False,
    ):
        np.testing.assert_array_equal(expected_batch, batch)
        np.testing.assert_array_equal(batch[0][:, 0] + 2 * batch[1][:, 0], 294)


def test_a_resident_run_resumes_with_streaming(photos, workdir, tmp_path):
    shutil.copytree(workdir, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "8")
    (tmp_path / "model.npz").unlink()
    assert "Resuming" in train_inpaint(photos, tmp_path, "--config.resident_mib=0", steps=8).stderr
    assert_same_model(tmp_path, workdir)


def test_extraction_resumes_from_complete_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGINE_CACHE", str(tmp_path))
    extracted = []

    def generate_examples(items, invalid=()):
        extracted.extend(items)
        yield from (
            {"image": make_image(i), "source": np.asarray(i)} for i in items if i not in invalid
        )
        if errors := [f"{i} is invalid" for i in items if i in invalid]:
            raise InputError("\n".join(errors))

    with pytest.raises(InputError, match=r"^4 is invalid\n9 is invalid$"):
        record_cache.load_cached_records(
            "x", 10, lambda items: generate_examples(items, invalid=(4, 9)), min_items_per_shard=3
        )
    extracted.clear()
    records = record_cache.load_cached_records("x", 10, generate_examples, min_items_per_shard=3)
    assert extracted == [3, 4, 5, 9]
    np.testing.assert_array_equal(
        records["image"][[9, 0, 4]], [make_image(9), make_image(0), make_image(4)]
    )
    (info_path,) = tmp_path.rglob("dataset_info.json")
    tfds_example = tfds.builder_from_directory(info_path.parent).as_data_source("train")[7]
    np.testing.assert_equal(tfds_example, {"image": make_image(7), "source": 7})


def write_tfds_dataset(root, name, file_format, features, splits):
    """Write two shards per split, independently of the code under test."""
    directory = root / name / "1.0.0"
    directory.mkdir(parents=True)
    features = tfds.features.FeaturesDict(features)
    for split, examples in splits.items():
        for shard in range(2):
            path = str(directory / f"{name}-{split}.{file_format}-{shard:05}-of-00002")
            writer = (
                RecordWriter(path)
                if file_format == "tfrecord"
                else ArrayRecordWriter(path, "group_size:1")
            )
            for example in examples[shard::2]:
                writer.write(features.serialize_example(example))
            writer.close()
    infos = [tfds.core.SplitInfo(s, [len(x[::2]), len(x[1::2])], 0) for s, x in splits.items()]
    tfds.folder_dataset.write_metadata(
        data_dir=directory, features=features, split_infos=infos, check_data=False
    )
    return directory


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_prepared_tfds_dataset_is_read_like_a_directory(tmp_path, monkeypatch, file_format):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(num_classes=2),
        "nested": {
            "packed": tfds.features.Tensor(shape=(None, None, 3), dtype=np.uint8, encoding="zlib"),
            "plain": tfds.features.Tensor(shape=(16, 16, 3), dtype=np.uint8),
        },
    }

    def make_example(seed):
        nested = {"packed": make_image(seed + 100), "plain": make_image(seed + 200)}
        return {"image": Image.fromarray(make_image(seed)), "label": 0, "nested": nested}

    splits = {"train": [*map(make_example, range(7))], "test": [*map(make_example, range(7, 10))]}
    directory = write_tfds_dataset(tmp_path, "patterns", file_format, features, splits)
    for address, seeds in {
        "tfds:patterns": range(7),
        "tfds:patterns:1.*.*,split=test": range(7, 10),
        "tfds:patterns,feature=nested/packed": range(100, 107),
        "tfds:patterns,feature=nested/plain,split=test": range(207, 210),
    }.items():
        assert read_pixels(address) == {make_image(seed).tobytes() for seed in seeds}
    result = train_inpaint("tfds:patterns", tmp_path / "run", command="retrieve")
    assert re.search(r"for ([4-6]) inputs among \1", result.stderr)

    shard = next(directory.glob("*test*00001-of*"))
    shard.write_bytes(shard.read_bytes()[:40])
    for address, message in {
        "tfds:mnist": "no prepared 'mnist'.*TFDS_DATA_DIR",
        "tfds:patterns,split=dev": "no split 'dev'.*'train'",
        "tfds:patterns,feature=label": "no feature 'label'.*'nested/plain'",
        "tfds:patterns,shuffle": "use tfds:NAME",
        "tfds:patterns,split=test": "patterns-test-2: .*damaged",
    }.items():
        assert re.search(message, train_inpaint(address, tmp_path / "other").errors[0])


class FakeBucket(MemoryFileSystem):
    """An in-memory fake of gcsfs, whose names have no scheme and no leading slash."""

    root_marker = ""

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("gs://").strip("/")


@pytest.fixture
def bucket(monkeypatch):
    files = FakeBucket(skip_instance_cache=True)
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda _: files)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)
    yield parse_path("gs://bucket")
    files.store.clear()
    files.pseudo_dirs[:] = [""]  # All instances share both.


def test_photos_tables_models_and_results_may_be_in_a_bucket(bucket, photos, workdir, tmp_path):
    for index, path in enumerate(photos.iterdir()):
        (bucket / "my photos" / f"{index % 2}" / path.name).write_bytes(path.read_bytes())
    assert train_inpaint(bucket / "my photos", bucket / "run", command="retrieve").exit_code == 0
    tables = [run / "neighbours" / "image.npz" for run in (bucket / "run", workdir)]
    np.testing.assert_equal(*(dict(np.load(io.BytesIO(path.read_bytes()))) for path in tables))

    (bucket / "run" / "model.npz").write_bytes((workdir / "model.npz").read_bytes())
    hole = save_image(tmp_path / "hole.png", make_hole_mask())
    photo = next((bucket / "my photos" / "0").iterdir())
    for run, out in ((bucket / "run", bucket / "out"), (workdir, tmp_path)):
        assert run_cli("apply", run, photo, f"--hole={hole}", f"--out={out}").exit_code == 0
    assert (bucket / "out" / photo.name).read_bytes() == (tmp_path / photo.name).read_bytes()


def test_points_may_be_in_a_bucket(bucket):
    (bucket / "points.csv").write_bytes(b"x,y\n1,2")
    np.testing.assert_array_equal(read_points(bucket / "points.csv"), [[1, 2]])


def test_a_signal_leaves_no_partial_object(bucket, monkeypatch):
    def copy_with_signal(file, target):
        target.write(file.read(2))
        signal.raise_signal(signal.SIGTERM)
        target.write(file.read())

    monkeypatch.setattr(atomic.shutil, "copyfileobj", copy_with_signal)
    with pytest.raises(Stopped), signals.raise_on_signal():
        atomic.write_atomically(bucket / "file", b"whole")
    assert (bucket / "file").read_bytes() == b"whole"


def test_a_bucket_lock_excludes_other_runs_until_its_lease_expires(bucket):
    with (
        lock.lock_directory(bucket),
        pytest.raises(InputError, match="in use"),
        lock.lock_directory(bucket),
    ):
        pass
    assert not (bucket / ".lock").exists()
    (bucket / ".lock").write_bytes(b"killed")
    with lock.lock_directory(bucket):
        assert (bucket / ".lock").read_bytes() != b"killed"


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_flock_uses_the_lease(tmp_path, monkeypatch, error_number):
    def reject_flock(*_):
        raise OSError(error_number, "no flock")

    monkeypatch.setattr("fcntl.flock", reject_flock)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    (tmp_path / ".lock").write_bytes(b"killed on another host")
    with (
        lock.lock_directory(tmp_path),
        pytest.raises(InputError, match="in use"),
        lock.lock_directory(tmp_path),
    ):
        pass
    assert not (tmp_path / ".lock").exists()


def test_listing_a_bucket_invalidates_the_cached_listing(bucket, monkeypatch):
    (bucket / "a" / "b.png").write_bytes(b"x")
    calls, list_directory = [], FakeBucket.ls
    monkeypatch.setattr(
        FakeBucket, "ls", lambda *a, **k: calls.append("ls") or list_directory(*a, **k)
    )
    monkeypatch.setattr(FakeBucket, "invalidate_cache", lambda _: calls.append("invalidate"))
    assert [file.stem for file in listing.list_files(bucket, [".png"])] == ["a/b"]
    assert calls[-2:] == ["ls", "invalidate"]


def test_a_secondary_host_reads_a_separate_cache_without_writing_metadata(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGINE_CACHE", str(tmp_path))
    monkeypatch.setattr(distributed, "run_on_primary_process", lambda _: None)
    images = np.stack([make_image(0), make_image(1)])
    np.testing.assert_array_equal(
        record_cache.build_records_from_arrays(image=images)["image"][:], images
    )
    assert not [*tmp_path.rglob("dataset_info.json"), *tmp_path.rglob("features.json")]


def test_other_url_schemes_are_rejected(photos):
    result = train_inpaint(photos, "s3://bucket/run")
    assert "name a local path, or one in gs://" in result.errors[0]


def test_the_logs_are_tfrecords_of_events(workdir, tmp_path):
    steps = []
    for path in sorted((workdir / "tensorboard").iterdir()):
        content, writer = io.BytesIO(path.read_bytes()), RecordWriter(str(tmp_path / "again"))
        while header := content.read(12):
            record = content.read(struct.unpack("<QI", header)[0] + 4)[:-4]
            writer.write(record)
            event = Event.FromString(record)
            steps += [event.step for value in event.summary.value if value.tag == "loss/rehearsal"]
        writer.close()
        assert (tmp_path / "again").read_bytes() == content.getvalue()
    assert steps == [2, 4, 6, 8]
