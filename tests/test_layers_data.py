"""The config, the data and the evaluation of `layers` with a backbone."""

import dataclasses

import cv2
import jax
import numpy as np
import pytest
from conftest import ROOT, load_image, make_image, run_cli, save_image
from scipy.spatial import KDTree

import imagine_jax
from imagine_jax.data.benchmarks.salient_objects import read_trimap
from imagine_jax.errors import InputError
from imagine_jax.evaluation.adversarial.figure_ground import compute_metrics, cut_out_grabcut
from imagine_jax.evaluation.evaluator import EvaluationExample, evaluate_model
from imagine_jax.inference.predictor import Predictor
from imagine_jax.recipes import configuration, layers, runs
from imagine_jax.recipes.export import export
from imagine_jax.recipes.layers import predictor
from imagine_jax.saliency import INPUT_PX
from imagine_jax.storage.backbones import describe_backbone, load_backbone
from imagine_jax.storage.saved_model import SavedModel

HEIGHT, WIDTH, FILE_COUNT = 24, 36, 8
RED = np.uint8([255, 0, 0])
CUTOUTS, SCENES, PHOTOS = (
    {"memory.foreground": "cutouts"},
    {"memory.background": "scenes"},
    {"inputs": "photos"},
)
PAIRS = {"pairs.inputs": "labelled", "pairs.foreground": "masks"}


def make_scene(seed):
    """Return an image with no red."""
    return make_image(seed, HEIGHT, WIDTH) // np.uint8([4, 1, 1])


def make_mask(index):
    """Return a rectangle of 8 rows, whose width and position depend on `index`."""
    mask = np.zeros((HEIGHT, WIDTH, 1), bool)
    mask[index : index + 8, 4 : 20 + index] = True
    return mask


def make_cutout(index):
    colours = make_image(index, HEIGHT, WIDTH) // np.uint8([255, 8, 8]) | RED
    return np.dstack([colours, np.uint8(255 * make_mask(index))])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("figure_ground")
    for index in range(FILE_COUNT):
        category, mask = ("ball", "cup")[index % 2], make_mask(index)
        save_image(root / "cutouts" / category / f"object{index}.png", make_cutout(index))
        save_image(root / "scenes" / f"scene{index}.png", make_scene(10 + index))
        photo, labelled = (np.where(mask, RED, make_scene(x + index)) for x in (20, 30))
        save_image(root / "photos" / ("cup", "other")[index % 2] / f"photo{index}.png", photo)
        save_image(root / "labelled" / f"pair{index}.png", labelled)
        save_image(root / "behind" / f"pair{index}.png", make_scene(30 + index))
        name, truth = [
            ("png", mask),
            ("jpg", np.uint8(255 * mask)),
            ("png", np.uint16(65535 * mask)),
            ("png", np.dstack([labelled, np.uint8(255 * mask)])),
        ][index % 4]
        save_image(root / "masks" / f"pair{index}.{name}", truth)
    return root


@pytest.fixture
def load_dataset(root, tiny_backbone):
    """Return a function from directories in `root`, by config key, to a config and its dataset."""

    def load(paths):
        config = layers.defaults()
        config.backbone = str(tiny_backbone)
        config.update_from_flattened_dict({key: str(root / x) for key, x in paths.items()})
        configuration.validate_config(config)
        return config, layers.RECIPE.load_dataset(config, None)

    return load


def get_index(file):
    return int(file.stem[-1])


def test_the_defaults_follow_the_backbone():
    config, chairs = layers.defaults(), layers.chairs()
    assert config.steps < chairs.steps == 10000
    assert (chairs.backbone, chairs.batch_size, chairs.optimiser.average_decay) == (
        "none",
        1,
        0.999,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config.crop=32", "--config.crop has no effect with a backbone"),
        ("train --config.loss.adversarial=1", "--config.backbone=none"),
        ("train --config.augment.zoom=1", "--config.augment.zoom has no effect"),
        ("train --config.composites=0", "--config.composites is 0"),
        ("train", "there is no training data"),
        ("train --config.memory.foreground=a", "the cut-outs need backgrounds"),
        ("train --config.inputs=a --config.pairs.inputs=b", "is used only with cut-outs"),
        ("train --config.backbone=none --config.decoder.width=7", "no effect without a backbone"),
        ("train --config.backbone=none --config.benchmark=pets", "needs a backbone"),
        ("train --config.backbone=none --config.memory.foreground=a", "a backbone does not need"),
        ("apply a.png --config.backbone=none", "needs training with --config.backbone=none"),
    ],
)
def test_a_config_that_cannot_work_is_rejected(tmp_path, arguments, message):
    command, *flags = arguments.split()
    directory = f"--{'workdir' if command == 'train' else 'out'}={tmp_path / 'run'}"
    (error,) = run_cli(command, "layers", *flags, directory).errors
    assert message in error
    assert not (tmp_path / "run").exists()


def test_a_model_with_a_backbone_cannot_adapt():
    config = layers.defaults()
    config.adapt.steps = 2
    with pytest.raises(InputError, match="leave out --adapt"):
        layers.RECIPE.build_predictor(SavedModel(config.to_dict(), {}, {}))


def test_retrieve_says_that_training_retrieves(root, tiny_backbone, tmp_path):
    flags = [f"--config.{key}={root / name}" for key, name in PAIRS.items()]
    flags += f"--config.backbone={tiny_backbone}", f"--workdir={tmp_path}"
    result = run_cli("retrieve", "layers", *flags)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "`imagine train` does the retrieval" in result.stderr


def test_records_hold_whole_photos_and_tight_cutouts(load_dataset, tiny_backbone):
    _, dataset = load_dataset(CUTOUTS | SCENES | PHOTOS | PAIRS)
    data, identity, metadata = dataset.load_training_data()
    assert metadata == describe_backbone(load_backbone(str(tiny_backbone)))
    assert data.category_names == ["ball", "cup"]
    assert not identity.train_ids & identity.evaluation_ids

    def stretch(pixels):
        return np.atleast_3d(cv2.resize(pixels, (INPUT_PX, INPUT_PX))).astype(float)

    for kind, records in zip(("background", "photos", "pairs"), data[1:4], strict=True):
        assert records["image"].dtype == np.uint8
        for image, index in zip(records["image"], records["photo"], strict=True):
            assert np.abs(image - stretch(load_image(dataset.train[kind][index].path))).mean() < 1
    for alpha, index in zip(data.pairs["alpha"], data.pairs["photo"], strict=True):
        expected = stretch(np.uint8(255 * make_mask(get_index(dataset.train["pairs"][index]))))
        assert np.abs(alpha - expected).mean() < 2
    photo_indices = [get_index(dataset.train["photos"][x]) for x in data.photos["photo"]]
    assert data.photos["category"].tolist() == [(1, -1)[index % 2] for index in photo_indices]

    for row, image in enumerate(data.cutouts["image"]):
        index = get_index(dataset.train["foreground"][data.cutouts["photo"][row]])
        assert data.cutouts["category"][row] == index % 2
        assert data.cutouts["is_cut"][row].tolist() == [index == 0, False, False, False]
        rows, columns = np.nonzero(image[..., 3] > 127)
        assert np.ptp(columns) + 1 == INPUT_PX
        assert np.ptp(rows) + 1 == pytest.approx(INPUT_PX * 8 / (16 + index), abs=2)
        assert rows.mean() == pytest.approx(INPUT_PX / 2, abs=0.04 * INPUT_PX)
        np.testing.assert_allclose(image[..., 0], image[..., 3], atol=1)  # It is premultiplied.


def test_only_a_straight_edge_truncates_a_trimmed_cutout(load_dataset, tmp_path):
    y, x = np.mgrid[:150, :200]
    for seed in range(4):
        alpha = np.uint8(255 * (np.hypot(y - 99.5, x - 99.5) < 100))
        save_image(tmp_path / f"{seed}.png", np.dstack([make_image(seed, 150, 200), alpha]))
    _, dataset = load_dataset({"memory.foreground": tmp_path} | SCENES)
    is_cut = dataset.load_training_data().arrays.cutouts["is_cut"]
    assert {*map(tuple, is_cut.tolist())} == {(False, True, False, False)}


def test_no_copy_of_a_held_out_pair_is_trained_on(load_dataset, root, tmp_path):
    for index in range(FILE_COUNT):
        photo = load_image(root / "labelled" / f"pair{index}.png")
        cutout = np.dstack([make_image(70 + index, HEIGHT, WIDTH), make_cutout(index)[..., 3:]])
        save_image(tmp_path / "masks" / f"pair{index}.png", cutout)
        save_image(tmp_path / "cutouts" / f"object{index}.png", cutout)
        save_image(tmp_path / "photos" / f"copy{index}.jpg", photo.repeat(2, 0).repeat(2, 1))
    paths = {"memory.foreground": "cutouts", "inputs": "photos", "pairs.foreground": "masks"}
    _, dataset = load_dataset(PAIRS | {key: tmp_path / name for key, name in paths.items()})
    data, (records, pair_files) = dataset.load_training_data().arrays, dataset.evaluation
    held_out = {get_index(pair_files[index]) for index in records["pairs"]["photo"]}
    assert held_out
    for kind, train in {
        "foreground": data.cutouts,
        "photos": data.photos,
        "pairs": data.pairs,
    }.items():
        indices = {get_index(dataset.train[kind][index]) for index in train["photo"]}
        assert indices == set(range(FILE_COUNT)) - held_out, kind


@pytest.fixture
def texture_requests(monkeypatch):
    """Replace the predictor by one whose object is red, and record whether it adds texture."""
    requests = []

    def build_predictor(model):
        def finish_example(inputs, _estimate, _key):
            requests.append(model.config["texture"]["enabled"])
            alpha = np.float32(inputs["image"][..., :1] > 0.6)
            background = inputs["image"] * (1 - alpha)
            return {"alpha": alpha, "foreground": inputs["image"], "background": background}

        return Predictor(None, None, lambda *_: {}, finish_example)

    monkeypatch.setattr(predictor, "build_predictor", build_predictor)
    return requests


def build_evaluator(config, dataset):
    _, identity, metadata = dataset.load_training_data()
    metadata = {**metadata, "held_out": sorted(identity.evaluation_ids)}
    return layers.RECIPE.build_evaluator(SavedModel(config.to_dict(), metadata, {}), dataset)


@pytest.mark.parametrize(
    ("paths", "shape", "layer_names"),
    [
        (PAIRS, (HEIGHT, WIDTH), {"alpha"}),
        (PAIRS | {"pairs.background": "behind"}, (HEIGHT, WIDTH), {"alpha", "background"}),
        (PAIRS | CUTOUTS | SCENES, (HEIGHT, WIDTH), {"alpha"}),
        (CUTOUTS | SCENES, (INPUT_PX, INPUT_PX), {"alpha", "foreground", "background"}),
        (CUTOUTS | PHOTOS, (INPUT_PX, INPUT_PX), {"alpha"}),
    ],
)
def test_held_out_pairs_are_scored_or_else_composites(
    load_dataset, texture_requests, paths, shape, layer_names
):
    evaluator = build_evaluator(*load_dataset(paths))
    assert list(evaluator.baselines) == ["grabcut"]
    examples = evaluator.list_examples("report", 0)
    assert examples[0]().inputs["image"].shape[:2] == shape
    assert examples[0]().truth.keys() == layer_names
    texture_requests.clear()
    result = evaluate_model(evaluator._replace(baselines={}), examples[:3], "report")
    # The red object of a held-out photo would count as an error, had it not been removed.
    assert min(result.scores["iou"], result.scores["boundary_f"]) > 0.95
    assert set(texture_requests) == {len(layer_names) > 1}
    assert len(result.galleries) == 1 + ("inputs" in paths)


def test_boundary_f_matches_contours_within_the_tolerance():
    y, x = np.mgrid[:300, :400][..., None]
    truth, predicted = np.hypot(y - 150, x - 200) < 90, np.hypot(y - 150, x - 208) < 90
    first, second = (
        cv2.findContours(np.uint8(mask), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0][0][:, 0]
        for mask in (truth, predicted)
    )
    expected = np.mean(KDTree(first).query(second)[0] <= 0.008 * 500)
    example = EvaluationExample({}, {"alpha": np.float32(truth)})
    actual = compute_metrics({"alpha": np.float32(predicted)}, example)["boundary_f"]
    assert 0.2 < expected < 0.5
    assert actual == pytest.approx(expected, abs=0.05)


def test_grabcut_follows_its_prompts():
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:60, :600]
    left, right = (np.hypot(y - 30, x - centre) < 18 for centre in (100, 400))
    image = np.float32(0.2 * rng.random((60, 600, 3)) + (left | right)[..., None] * [0.8, 0, 0])
    for prompts, expected in (
        (([], [], None), left | right),
        (([(0, 0, 600, 60)], [], None), left | right),
        (([(350, 5, 450, 55)], [], None), right),
        (([], [(100, 30, True)], np.int8(x > 300) * np.int8(-1)), left),
    ):
        mask = cut_out_grabcut(image, *prompts)["alpha"][..., 0] > 0.5
        assert (mask & expected).sum() / (mask | expected).sum() > 0.85
    assert cut_out_grabcut(image[:1, :1, :1], [], [], None)["alpha"].shape == (1, 1, 1)


def test_an_unclassified_pixel_takes_the_nearer_class(tmp_path):
    trimap = np.uint8([[0, 128, 128, 128, 128, 255, 128]] * 2)
    alpha = read_trimap(save_image(tmp_path / "a.png", trimap))
    np.testing.assert_array_equal(alpha[..., 0], [[0, 0, 0, 1, 1, 1, 1]] * 2)


@pytest.mark.parametrize(
    ("name", "counts", "scored"), [("pets", (110, 90), "pets"), ("duts", (300, 300), "ecssd")]
)
def test_a_benchmark_is_unpaired_and_validates_on_val(
    data_dir, tiny_backbone, texture_requests, name, counts, scored
):
    config = configuration.load_config(str(ROOT / "configs" / f"layers_{name}.py"))
    config.update(data_dir=str(data_dir), backbone=str(tiny_backbone))
    dataset = layers.RECIPE.load_dataset(config, None)
    assert dataset.train.keys() == {"foreground", "photos"}
    cutouts, photos = dataset.train.values()
    assert (len(cutouts), len(photos)) == counts
    assert not {file.stem for file in cutouts} & {file.stem for file in photos}
    assert not any(file.paired_paths for file in photos)
    assert {file.path.parts[-4:-2] for file in dataset.evaluation.test} == {(scored, "test")}
    evaluator = layers.RECIPE.build_evaluator(SavedModel(config.to_dict(), {}, {}), dataset)
    examples = evaluator.list_examples("validation", 0)
    assert {load().path.parts[-4:-2] for load in examples} == {(scored, "val")}
    config.validate = True
    assert layers.RECIPE.load_dataset(config, None).evaluation.test == dataset.evaluation.validation


def test_a_decoder_learns_the_objects_and_exports(load_dataset, tmp_path):
    config, _ = load_dataset(CUTOUTS | PHOTOS | PAIRS)
    config.update(composites=8, steps=100, batch_size=2, decoder={"width": 8})
    config.optimiser.update(learning_rate=0.02, warmup_steps=5)
    runs.train(config, tmp_path)
    model, mask = imagine_jax.load(tmp_path, texture=False), make_mask(3)
    assert sum(x.size for x in model.saved.arrays.values()) < 2000
    image = np.float32(np.where(mask, RED, make_scene(99)) / 255)
    alpha = model(image=image)["alpha"]
    untrained = dataclasses.replace(model, saved=model.saved._replace(arrays={}))
    errors = [((x > 0.5) != mask).sum() for x in (alpha, untrained(image=image)["alpha"])]
    assert errors[0] < 0.1 * mask.sum() < errors[1]
    exported = jax.export.deserialize(bytearray(export(model, image.shape[:2])))
    np.testing.assert_allclose(exported.call(image=image)["alpha"], alpha, atol=0.01)
