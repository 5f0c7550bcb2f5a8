"""Training, applying and evaluating `segment` and `crf`."""

import contextlib
import itertools
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import load_image, parse_scores, read_example_commands, run_cli, save_image
from einops import reduce
from PIL import Image
from scipy.special import softmax
from synthetic_data import write_random_backbone

import imagine_jax
from imagine_jax.data.labelling.examples import read_training_classes
from imagine_jax.data.labelling.feature_crops import build_feature_records
from imagine_jax.data.splits import FileSplits
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationResult
from imagine_jax.inference.labelling.segmentation import build_coarse_segmenter, compute_patch_grid
from imagine_jax.recipes import crf, get_config_recipe, runs, segment
from imagine_jax.recipes.pretrained_segmenter import describe_segmenter
from imagine_jax.recipes.propagate.predictor import SEGMENTER_PREFIX, build_segmenter
from imagine_jax.storage.saved_model import SavedModel

COLOURS = np.array([[60, 120, 60], [200, 60, 40], [50, 70, 210]])
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0] + [224, 224, 192] * 253


def make_scene(seed, height=40, width=56):
    rng, (y, x) = np.random.default_rng(seed), np.indices((height, width))
    labels = np.zeros((height, width), np.uint8)
    for label in (1, 2):
        centre = rng.uniform(0.2, 0.8, 2) * (height, width)
        labels[np.hypot(y - centre[0], x - centre[1]) < height / 3.5] = label
    return np.uint8(rng.normal(COLOURS[labels], 8).clip(0, 255)), labels


def format_flags(**overrides):
    overrides["batch_size"] = 3
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in overrides.items()]


def run_training(recipe, workdir, **overrides):
    return run_cli("train", recipe, f"--workdir={workdir}", *format_flags(**overrides))


@pytest.fixture(scope="module")
def voc_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("voc") / "VOC2012"
    (root / "SegmentationClass").mkdir(parents=True)
    for seed in range(21):
        image, labels = make_scene(seed)
        save_image(root / "JPEGImages" / f"{seed}.jpg", image, quality=95, subsampling=0)
        labels[:, :2] = 255
        palette_image = Image.fromarray(labels)
        palette_image.putpalette(PALETTE)
        if seed < 20:
            palette_image.save(root / "SegmentationClass" / f"{seed}.png")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_text("0\r\n1\r\n2\r\n")
    return root


@pytest.fixture(scope="module")
def segment_workdir(voc_directory):
    overrides = {
        "backbone": "none",
        "network__width": 8,
        "network__blocks": 1,
        "min_crops": 100,
        "optimiser__muon": False,
    }
    overrides |= {"optimiser__learning_rate": 0.01, "optimiser__warmup_steps": 10}
    with contextlib.chdir(voc_directory.parent):
        result = run_cli(
            *read_example_commands("segment.md")[1],
            *format_flags(steps=100, spare=0.3, **overrides),
        )
    scores = parse_scores(result)
    assert scores["mean_iou"] > 0.75 > scores["commonest_mean_iou"]
    assert scores["files"] == 3
    return voc_directory.parent / "run"


def test_apply_writes_labels_and_probabilities_at_any_size(segment_workdir, tmp_path):
    image, truth = make_scene(50, 123, 171)
    save_image(tmp_path / "in" / "a.png", image)
    save_image(tmp_path / "in" / "dot.png", image[:1, :1, :1])
    assert (
        run_cli("apply", segment_workdir, tmp_path / "in", f"--out={tmp_path / 'o'}").exit_code == 0
    )
    labels, probabilities = (
        Image.open(tmp_path / "o/a.labels.png"),
        np.load(tmp_path / "o/a.probabilities.npy"),
    )
    assert labels.getpalette()[:9] == PALETTE[:9]
    assert np.mean(np.asarray(labels) == truth) > 0.9
    np.testing.assert_array_equal(probabilities.argmax(axis=-1), labels)
    np.testing.assert_allclose(probabilities.sum(axis=-1), 1, atol=1e-5)
    assert load_image(tmp_path / "o/dot.labels.png").shape[:2] == (1, 1)
    assert (
        "cannot be exported"
        in run_cli("export", segment_workdir, f"--out={tmp_path / 'x'}").errors[0]
    )


def test_documented_commands_find_their_files(
    segment_workdir, voc_directory, tmp_path, monkeypatch
):
    def count_training_files(config, *_):
        dataset = get_config_recipe(config).load_dataset(config, None)
        return EvaluationResult({"files": len(dataset.train)})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs, "train_and_evaluate", count_training_files)
    for name, path in {
        "run": segment_workdir,
        "SEGMENT_RUN": segment_workdir,
        "labels": voc_directory / "SegmentationClass",
    }.items():
        shutil.copytree(path, name)
    shutil.copytree(voc_directory / "JPEGImages", "photos")
    shutil.move("photos/20.jpg", "photo.jpg")
    train_from_directories, _, apply, _ = read_example_commands("segment.md")
    assert parse_scores(run_cli(*train_from_directories))["files"] > 10
    assert parse_scores(run_cli(*read_example_commands("crf.md")[2]))["files"] == 6
    assert run_cli(*apply).exit_code == 0
    assert np.mean(np.asarray(Image.open("labelled/photo.labels.png")) == make_scene(20)[1]) > 0.9


def test_evaluate_scores_label_files_in_any_encoding(segment_workdir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(segment_workdir, "run")
    model, truths, predictions = imagine_jax.load("run"), [], []
    colours = np.uint8(PALETTE).reshape(-1, 3)
    for seed, encode in enumerate([np.uint8, np.uint16, colours.__getitem__], start=60):
        image, truth = make_scene(seed)
        image = np.dstack([image, np.full(truth.shape, 255, np.uint8)])
        image[:3, :, 3], truth[:, :2] = 0, 255
        save_image(tmp_path / f"test_photos/{seed}.png", image)
        save_image(tmp_path / f"test_labels/{seed}.png", encode(truth))
        truths.append(truth[3:, 2:])
        predictions.append(model(image=image / 255)["labels"][3:, 2:])
    truth, prediction = np.array(truths), np.array(predictions)
    ious = [
        np.sum((truth == k) & (prediction == k)) / np.sum((truth == k) | (prediction == k))
        for k in range(3)
    ]
    scores = model.evaluate(inputs="test_photos", truth="test_labels")
    assert scores["mean_iou"] == pytest.approx(np.mean(ious))
    assert scores["accuracy"] == pytest.approx(np.mean(truth == prediction))
    assert scores["commonest_accuracy"] == pytest.approx(np.mean(truth == 0))
    assert scores["files"] == 3

    command = read_example_commands("segment.md")[-1]
    for labels, message in [
        (np.zeros((40, 50), np.uint8), "60.png is 50x40"),
        (np.full((40, 56), 255, np.uint8), "60.png is unknown"),
        (np.uint8(7 * (make_scene(60)[1] > 0)), "60.png contains 7"),
    ]:
        save_image(tmp_path / "test_labels/60.png", labels)
        (error,) = run_cli(*command).errors
        assert message in error
    assert run_cli(*command, "--config.unknown=7").exit_code == 0


@pytest.mark.parametrize("fixture_name", ["segment_workdir", "backbone_workdir"])
def test_a_crf_trains_on_files_that_its_network_did_not(fixture_name, request):
    config, workdir = crf.defaults(), request.getfixturevalue(fixture_name)
    config.network = str(workdir)
    dataset = crf.RECIPE.load_dataset(config, None)
    identity = dataset.load_training_data().identity
    metadata = imagine_jax.load(workdir).saved.metadata
    assert identity.evaluation_ids == {*metadata["held_out"]}
    unused_ids = identity.train_ids - {*metadata["trained_on"], *metadata["held_out"]}
    assert len(unused_ids) == len(dataset.train) == 6
    with pytest.raises(InputError, match="has changed since this CRF was fitted"):
        crf.RECIPE.load_dataset(config, {"network": "the digest of other weights"})


@pytest.mark.parametrize("validate", [False, True])
def test_a_crf_never_trains_on_the_test_split_of_its_network(segment_workdir, validate):
    config = crf.defaults()
    config.update(network=str(segment_workdir), validate=validate)
    dataset = crf.RECIPE.load_dataset(config, None)
    stems = [{file.stem for file in split} for split in (dataset.train, dataset.evaluation)]
    assert not stems[0] & {"0", "1", "2", *stems[1]}
    assert stems[1] & {"0", "1", "2"} == (set() if validate else {"0", "1", "2"})


@pytest.fixture(scope="module")
def backbone_workdir(voc_directory, tiny_backbone):
    workdir = voc_directory.parent / "backbone_run"
    overrides = {"size": 42, "crop": 28, "min_crops": 20, "steps": 100, "spare": 0.3}
    overrides |= {"network__width": 8, "network__kernels": (1, 1), "optimiser__muon": False}
    overrides |= {"optimiser__learning_rate": 0.01, "optimiser__warmup_steps": 10}
    result = run_training(
        "segment", workdir, inputs=voc_directory, backbone=tiny_backbone, **overrides
    )
    assert parse_scores(result)["mean_iou"] > 0.7
    return workdir


def test_a_backbone_model_labels_any_image(backbone_workdir):
    model, (image, truth) = imagine_jax.load(backbone_workdir), make_scene(50, 123, 171)
    image = np.float32(image / 255)
    outputs = model(image=image)
    assert np.mean(outputs["labels"] == truth) > 0.9
    np.testing.assert_allclose(outputs["probabilities"].sum(axis=-1), 1, atol=1e-5)

    grey, alpha = image[..., :1], np.indices((*truth.shape, 1))[0] > 20
    for variant, equivalent in [
        (grey, grey.repeat(3, -1)),
        (np.dstack([image, alpha]), image * alpha),
    ]:
        np.testing.assert_allclose(
            *(model(image=x)["probabilities"] for x in (variant, equivalent)), atol=1e-5
        )
    assert model(image=image[:2, :3])["probabilities"].shape == (2, 3, 3)


def test_a_backbone_model_depends_on_its_weights_and_rejects_others(backbone_workdir, tmp_path):
    other_backbone = write_random_backbone(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="SHA-256"):
        imagine_jax.load(backbone_workdir, backbone=other_backbone)

    model, image = imagine_jax.load(backbone_workdir), make_scene(50)[0] / 255
    expected = build_coarse_segmenter(model.saved)(image)
    # A model of `propagate` stores a copy of its segmenter.
    header = describe_segmenter(model)
    arrays = {SEGMENTER_PREFIX + name: x for name, x in model.saved.arrays.items()}
    propagator = SavedModel({}, {"segmenter": header}, arrays)
    np.testing.assert_array_equal(build_segmenter(propagator)(image), expected)
    header["config"]["backbone"] = str(other_backbone)
    with pytest.raises(InputError, match="SHA-256"):
        build_segmenter(propagator)
    del header["facts"]["backbone_sha256"]
    assert np.abs(build_segmenter(propagator)(image) - expected).max() > 0.1


def test_images_of_any_size_have_few_patch_grids():
    sizes = [(h, w) for h in (1, 2, 37, 53, 480, 4000) for w in (1, 37, 53, 100, 640, 6000)]
    grids = {size: compute_patch_grid(np.broadcast_to(0, size), 224) for size in sizes}
    assert len(set(grids.values())) == 7
    assert grids[480, 640] == grids[4000, 6000] == (16, 23)
    for (height, width), (rows, columns) in grids.items():
        assert min(rows, columns) == 16
        if 1 / 3 < height / width < 3:
            assert rows / columns == pytest.approx(height / width, rel=0.2)


class MeanColourBackbone:
    """A test double whose features are the mean colour of each patch. It records its inputs."""

    def __init__(self, sha256):
        self.sha256, self.images = sha256, []

    def __call__(self, image):
        self.images.append(image)
        means = reduce(image, "(r y) (q x) c -> r q 1 c", "mean", y=14, x=14)
        return SimpleNamespace(patches=means.repeat(4, axis=2))


def test_feature_records_are_aligned_with_their_pixels_and_labels_and_cached(voc_directory):
    config = segment.defaults()
    config.inputs = str(voc_directory)
    files = segment.RECIPE.load_dataset(config, None).train[:2]
    classes = read_training_classes(FileSplits(files, []), "auto", None)
    build_records = partial(
        build_feature_records,
        files,
        metadata={"classes": classes._asdict(), "size": 56},
        crop_size=42,
        min_views=8,
    )
    backbone = MeanColourBackbone("first")
    records = {name: np.asarray(x) for name, x in build_records(backbone).items()}
    # Each view has 4 by 6 patches, which 4 crops of 3 by 3 cover.
    assert records["patches"].shape == (8 * 4, 3, 3, 6)
    assert len({image.tobytes() for image in backbone.images}) == 8
    mirrored = backbone.images[0][:, ::-1]
    assert min(np.abs(image - mirrored).max() for image in backbone.images) < 1e-5

    pool = partial(reduce, records["image"] / 255, "n (h y) (w x) c -> n h w c", "mean")
    np.testing.assert_allclose(records["patches"][..., :3], pool(y=16, x=16), atol=0.01)
    nearest_labels = np.abs(pool(y=2, x=2)[..., None, :] - COLOURS / 255).sum(-1).argmin(-1)
    labels = records["labels"][..., 0].astype(int) - 1
    assert np.mean((labels == nearest_labels)[labels >= 0]) > 0.98
    np.testing.assert_allclose(records["span"][:4], [[0, 0.75]] * 2 + [[0.25, 1]] * 2)

    for sha256, expected_count in [("first", 0), ("second", 8)]:
        build_records(backbone := MeanColourBackbone(sha256))
        assert len(backbone.images) == expected_count


@pytest.mark.parametrize(("backbone", "spare_count"), [("none", 1), ("facebook/dinov2-small", 0)])
def test_a_backbone_reserves_none_of_a_few_photos(tmp_path, backbone, spare_count):
    for seed in range(6):
        for name, pixels in zip(("inputs", "labels"), make_scene(seed), strict=True):
            save_image(tmp_path / name / f"{seed}.png", pixels)
    config = segment.defaults()
    config.update({name: str(tmp_path / name) for name in ("inputs", "labels")}, backbone=backbone)
    dataset = segment.RECIPE.load_dataset(config, None)
    assert len(dataset.calibration) == spare_count
    assert len(dataset.train) + len(dataset.evaluation) == 6 - spare_count


def test_the_pretrained_backbone_learns_from_a_few_photos(pretrained_backbone, data_dir, tmp_path):
    # Groups 5 and 9 of MSRC show cows and sheep on grass, which colours hardly distinguish.
    def list_paths(numbers):
        stems = [f"{group}_{number}_s" for group in (5, 9) for number in numbers]
        root = data_dir / "msrc"
        return [(root / f"JPEGImages/{x}.jpg", root / f"SegmentationClass/{x}.png") for x in stems]

    for path in itertools.chain(*list_paths(range(1, 5))):
        (directory := tmp_path / "train" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    overrides = {"size": 112, "min_crops": 1, "steps": 100, "network__inception": False}
    result = run_training(
        "segment", tmp_path / "run", inputs=tmp_path / "train", optimiser__muon=False, **overrides
    )
    assert result.exit_code == 0
    model, truths, predictions = imagine_jax.load(tmp_path / "run"), [], []
    for paths in list_paths(range(9, 14)):
        image, labels = (np.asarray(Image.open(path)) for path in paths)
        truths.append(labels[labels < 255])
        predictions.append(model(image=image / 255)["labels"][labels < 255])
    truth, prediction = np.concatenate(truths), np.concatenate(predictions)
    # These are grass, cow and sheep. The photos also show water, which no training photo does.
    for label in (1, 3, 4):
        union = (truth == label) | (prediction == label)
        assert np.mean(prediction[union] == truth[union]) > 0.6


def make_biased_probabilities(seed, labels):
    """Return noisy probabilities of `labels`, in which label 2 is often confused with label 1."""
    logits = 1.5 * np.array([[1, 0, 0], [0, 1, -1], [0, 0.8, 0.6]])[labels]
    return softmax(np.random.default_rng(seed).normal(logits), axis=-1).astype(np.float32)


def test_a_crf_learns_from_probability_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scores").mkdir()
    for seed in range(12):
        image, labels = make_scene(seed)
        save_image(tmp_path / "photos" / f"{seed}.png", image)
        save_image(tmp_path / "truth" / f"{seed}_mask.png", labels)
        np.save(f"scores/{seed}.npy", make_biased_probabilities(seed, labels).transpose(2, 0, 1))
    train, apply, evaluate = read_example_commands("crf.md")[3:6]
    # For so few points, a lattice is compiled at one capacity and not at two.
    train += format_flags(points=130, iterations=2, loose=True, tuning__steps=10, steps=150)
    scores = parse_scores(run_cli(*train))
    assert scores["mean_iou"] > max(scores["gaussian_mean_iou"], scores["unaries_mean_iou"]) + 0.1
    assert scores["tuned_bilateral_weight"] != 10

    model, (image, truth) = imagine_jax.load("fitted"), make_scene(50)
    first, second = model.saved.arrays["learned/bilateral/rewards"]
    assert np.abs(first - second).max() > 0.01
    outputs = model(image=image / 255, probabilities=make_biased_probabilities(50, truth))
    assert np.mean(outputs["labels"] == truth) > 0.95
    with pytest.raises(InputError, match="of 4 labels, but this CRF is for 3"):
        model(image=image / 255, probabilities=np.full((40, 56, 4), 0.25))
    assert np.mean(model(image=image / 255, labels=np.roll(truth, 2, 0))["labels"] == truth) > 0.98
    save_image(tmp_path / "photo.jpg", image, quality=100, subsampling=0)
    np.save("photo.npy", make_biased_probabilities(50, truth))
    assert run_cli(*apply).exit_code == 0
    assert np.mean(load_image(tmp_path / "refined/photo.labels.png")[..., 0] == truth) > 0.95

    # Scoring other files does not need the training data.
    save_image(tmp_path / "test_photos/a.png", image)
    save_image(tmp_path / "test_labels/a.png", truth)
    (tmp_path / "test_scores").mkdir()
    shutil.copy("photo.npy", "test_scores/a.npy")
    shutil.move("photos", "moved")
    scores = parse_scores(run_cli(*evaluate))
    shutil.move("moved", "photos")
    assert scores["accuracy"] == pytest.approx(np.mean(outputs["labels"] == truth), abs=1e-3)
    unrefined = np.load("photo.npy").argmax(axis=-1)
    assert scores["unaries_accuracy"] == pytest.approx(np.mean(unrefined == truth), abs=1e-4)
    assert scores["gaussian_accuracy"] < scores["accuracy"]

    np.save("scores/3.npy", np.ones((5, 5, 3)))
    assert "3.npy does not fit" in run_cli(*train, "--workdir=other").errors[0]


@pytest.mark.parametrize("has_backbone", [False, True])
def test_an_invalid_label_file_is_reported_before_the_workdir_is_created(
    voc_directory, tmp_path, tiny_backbone, has_backbone
):
    backbone = tiny_backbone if has_backbone else "none"
    root = shutil.copytree(voc_directory, tmp_path / "voc")
    Image.open(root / "SegmentationClass/7.png").crop((0, 0, 30, 30)).save(
        root / "SegmentationClass/7.png"
    )
    train = partial(run_training, "segment", tmp_path / "run", backbone=backbone)
    (error,) = train(inputs=root, spare=0, min_crops=1, size=28).errors
    assert "7.png is 30x30" in error
    assert not (tmp_path / "run").exists()
    assert "--config.labels" in train(inputs=root / "JPEGImages").errors[0]


@pytest.mark.parametrize(("benchmark", "label_count"), [("camvid", 11), ("msrc", 21)])
def test_benchmark_splits_are_disjoint(benchmark, label_count, data_dir):
    config = segment.defaults()
    config.update(
        benchmark=benchmark,
        data_dir=str(data_dir),
        unknown="11" if benchmark == "camvid" else "auto",
    )
    dataset = segment.RECIPE.load_dataset(config, None)
    splits = FileSplits(dataset.train, dataset.evaluation, dataset.calibration)
    config.validate = True
    files = [x for split in splits for x in split]
    files += segment.RECIPE.load_dataset(config, None).evaluation
    assert len({file.stem for file in files}) == len(files)
    assert len(read_training_classes(splits, config.unknown, None).shares) == label_count
