"""The `layers` recipe without a backbone, from training directories to output files."""

import jax
import numpy as np
import pytest
from conftest import (
    enable_optimisations,
    load_image,
    make_image,
    parse_scores,
    run_cli,
    save_image,
    train_recipe,
)
from PIL import Image

import imagine_jax
from imagine_jax import metrics, renderers
from imagine_jax.data.adversarial import categories, cutouts
from imagine_jax.data.adversarial.neighbours import build_neighbour_table
from imagine_jax.data.adversarial.readers import build_layer_records
from imagine_jax.data.sources import scan_image_directory
from imagine_jax.errors import InputError
from imagine_jax.image.resampling import resample_image
from imagine_jax.imagination.figure_ground import refine_matte
from imagine_jax.inference import streaming
from imagine_jax.inference.adversarial.matting import replace_background
from imagine_jax.inference.predictor import bind_predictor
from imagine_jax.recipes import layers
from imagine_jax.recipes.export import export
from imagine_jax.recipes.layers import background as background_module
from imagine_jax.recipes.layers import network_estimate, predictor
from imagine_jax.recipes.model import Model

RED = np.array([230, 25, 25])


def make_disc(size, radius):
    distance = np.hypot(*(np.mgrid[:size, :size] - (size - 1) / 2))
    return np.clip(radius - distance + 0.5, 0, 1)[..., None]


def make_cutout(seed, hidden=255):
    """Return an RGBA red disc, with the value `hidden` in its transparent pixels."""
    alpha = make_disc(40, 12 + seed / 2)
    return np.uint8(np.dstack([np.where(alpha > 0, RED, hidden), 255 * alpha]))


def make_scene(seed, size=16):
    return make_image(seed, size, size) // np.uint8([4, 1, 1])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("layers")
    for seed in range(14):
        save_image(root / "objects" / ("Ball", "cup")[seed % 2] / f"{seed}.png", make_cutout(seed))
        save_image(root / "scenes" / f"scene {seed}.png", make_scene(seed))
    for seed, name in enumerate(["ball/a.png", "cup/a.png", "monday/b.jpg", "c.d.png"]):
        save_image(root / "photos" / name, make_image(50 + seed))
    return root


def train_layers(root, workdir, *flags, **overrides):
    memory = {"memory__foreground": root / "objects", "memory__background": root / "scenes"}
    return train_recipe("layers", workdir, *flags, backbone="none", **{**memory, **overrides})


@pytest.fixture(scope="module")
def workdir(root):
    flags = "--config.save_every=300", "--config.log_every=100", "--config.generator.widths=(16,16)"
    with enable_optimisations():
        result = train_layers(root, root / "run", *flags, steps=300)
    assert parse_scores(result)["iou"] > 0.85
    return root / "run"


@pytest.mark.parametrize("size", [16, 400])
def test_a_cutout_is_sharp_and_has_no_halo(workdir, tmp_path, size):
    alpha = make_disc(size, 0.3 * size)
    image = np.uint8(alpha * RED + (1 - alpha) * np.array([20, 200, 120]) + 0.5)
    result = run_cli(
        "apply", workdir, save_image(tmp_path / "a.png", image), f"--out={tmp_path / 'out'}"
    )
    assert result.exit_code == 0
    predicted, foreground, background = (
        load_image(tmp_path / "out" / f"a.{name}.png") / 255
        for name in ("alpha", "foreground", "background")
    )
    np.testing.assert_array_equal(foreground[..., 3:], predicted)
    np.testing.assert_allclose(
        predicted * foreground[..., :3] + (1 - predicted) * background, image / 255, atol=0.01
    )
    assert np.abs(predicted - alpha).mean() < 0.03
    # Over black, the masked input would show the green of the background at its boundary.
    boundary = (predicted[..., 0] > 0.05) & (predicted[..., 0] < 0.95)
    halo, input_halo = (
        (predicted * np.abs(x - RED / 255))[boundary].mean()
        for x in (foreground[..., :3], image / 255)
    )
    assert halo < 0.5 * input_halo
    assert np.abs(background * 255 - [20, 200, 120])[alpha[..., 0] > 0].mean() < 40


def test_each_refinement_stage_reduces_the_alpha_error(workdir, monkeypatch):
    truth, saved, errors = (
        np.float32(make_disc(1024, 300) > 0.5),
        imagine_jax.load(workdir, texture=False).saved,
        [],
    )
    image = np.float32(np.where(truth, RED, [20, 200, 120]) / 255)
    # A blurred alpha, and equal colours from which matting can infer nothing.
    grey = np.full((16, 16, 3), 0.5, np.float32)
    estimate = {
        "alpha": 0.1 + 0.8 * resample_image(truth, 16, 16),
        "foreground": grey,
        "background": grey,
    }
    monkeypatch.setattr(network_estimate, "predict_coarse_layers", lambda *_: dict(estimate))
    for crf, upsample in ((False, False), (True, False), (True, True)):
        config = {**saved.config, "edges": {"crf": crf, "upsample": upsample}}
        predicted = bind_predictor(predictor.build_predictor(saved._replace(config=config)))(
            image=image
        )
        errors.append(np.abs(predicted["alpha"] - truth).mean())
    assert errors[0] > 5 * errors[1] > 7 * errors[2]


@pytest.mark.filterwarnings("ignore:the hole leaves too little")
@pytest.mark.parametrize("shape", [(1, 1, 3), (37, 53, 3), (53, 37, 1), (2, 900, 4), (9, 5, 2)])
def test_composite_of_layers_equals_an_image_of_any_shape(workdir, shape):
    image, colour_count = (
        np.random.default_rng(0).random(shape, np.float32),
        1 if shape[-1] < 3 else 3,
    )
    predicted = imagine_jax.load(workdir)(image=image)
    assert predicted["alpha"].shape == (*shape[:2], 1)
    assert all(0 <= layer.min() <= layer.max() <= 1 for layer in predicted.values())
    np.testing.assert_allclose(renderers.composite(predicted), image, atol=1e-4)
    np.testing.assert_array_equal(
        predicted["background"][..., colour_count:], image[..., colour_count:]
    )


def make_occluded_scene(monkeypatch):
    """Return a green and blue grid, and that scene behind a red disc with a soft edge.

    The network is replaced by a stub, whose alpha misses the disc's outermost pixels.
    """
    y, x = np.mgrid[:96, :128]
    scene = np.float32(np.dstack([0 * x, 0.3 + 0.4 * (x // 3 % 2), 0.3 + 0.4 * (y // 4 % 2)]))
    alpha, estimated_alpha = (
        np.pad(make_disc(48, r), [(40, 8), (70, 10), (0, 0)]) for r in (17, 16)
    )
    estimate = {
        "alpha": np.float32(estimated_alpha),
        "foreground": np.float32(np.broadcast_to(RED / 255, scene.shape)),
        "background": np.float32(np.broadcast_to([0, 0.5, 0.5], scene.shape)),
    }

    def predict_layers(_run_network, image, _uses_flip):  # The layers are traced if `image` is.
        return {name: layer + 0 * image[0, 0, 0] for name, layer in estimate.items()}

    monkeypatch.setattr(network_estimate, "predict_coarse_layers", predict_layers)
    return scene, np.float32(alpha * RED / 255 + (1 - alpha) * scene), estimate


def load_without_crf(workdir, texture, **overrides):
    """Return the model of `workdir`, which then keeps the alpha of `make_occluded_scene`."""
    model = imagine_jax.load(workdir, texture=texture)
    config = {**model.saved.config, "edges": {"crf": False, "upsample": False}, **overrides}
    return Model(model.recipe, model.saved._replace(config=config))


@pytest.mark.parametrize("case", ["whole", "window", "transparent"])
def test_the_background_has_the_scenes_texture_and_no_trace_of_the_object(
    workdir, monkeypatch, case
):
    scene, image, _ = make_occluded_scene(monkeypatch)
    if case == "window":
        monkeypatch.setattr(background_module, "MIN_WINDOW_PX", 0)
        monkeypatch.setattr(streaming, "_CHUNK_PIXELS", 1000)
    if case == "transparent":  # These pixels overlap the disc, and their red must not be copied.
        image = np.dstack([image, np.ones_like(image[..., 0])])
        image[20:50, 60:] = 1, 0.5, 0.5, 0
    original = image.copy()
    smooth, textured = (load_without_crf(workdir, x)(image=image) for x in (False, True))
    np.testing.assert_array_equal(image, original)
    np.testing.assert_array_equal(textured["alpha"], smooth["alpha"])
    np.testing.assert_allclose(textured["foreground"], smooth["foreground"], atol=0.0501)
    np.testing.assert_allclose(renderers.composite(textured), image, atol=1e-4)
    is_visible = textured["alpha"][..., 0] == 0
    np.testing.assert_array_equal(textured["background"][is_visible], image[is_visible])

    is_hidden = (textured["alpha"] == 1) & (image[..., 3:] > 0).all(axis=-1, keepdims=True)
    background = textured["background"][..., :3]
    assert is_hidden.sum() > 600
    assert metrics.texture_ratio(smooth["background"][..., :3], scene, is_hidden) < 0.05
    assert 0.7 < metrics.texture_ratio(background, scene, is_hidden) < 1.3
    assert np.abs(background - scene)[is_hidden[..., 0]].mean() < 0.04  # The guide's is 0.13.
    assert background[..., :1][is_hidden].max() < 0.02  # Only the object has red.


def test_an_export_has_the_texture_of_load_for_the_same_guide(workdir, monkeypatch):
    scene, image, _ = make_occluded_scene(monkeypatch)
    model = load_without_crf(workdir, True)
    actual = jax.export.deserialize(bytearray(export(model, (96, 128), 3))).call(image=image)
    assert (
        metrics.texture_ratio(np.asarray(actual["background"]), scene, actual["alpha"] == 1) > 0.7
    )
    for name, expected in model(image=image).items():
        np.testing.assert_allclose(actual[name], expected, atol=2e-3, err_msg=name)


def test_an_object_that_fills_the_image_keeps_the_networks_background(workdir, monkeypatch):
    _, image, estimate = make_occluded_scene(monkeypatch)
    estimate["alpha"][2:] = 1
    with pytest.warns(RuntimeWarning, match="too little to copy"):
        actual = load_without_crf(workdir, True)(image=image)
    np.testing.assert_equal(actual, load_without_crf(workdir, False)(image=image))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_image_without_an_object_is_its_own_background(workdir, monkeypatch):
    scene, _, estimate = make_occluded_scene(monkeypatch)
    estimate["alpha"][:] = 0
    np.testing.assert_array_equal(load_without_crf(workdir, True)(image=scene)["background"], scene)


def test_the_plain_task_and_the_benchmark_have_no_texture(workdir, monkeypatch):
    _, image, estimate = make_occluded_scene(monkeypatch)
    background = load_without_crf(workdir, True, plain=True)(image=image)["background"]
    np.testing.assert_allclose(background, estimate["background"], atol=1e-6)
    assert (layers.defaults().texture.enabled, layers.chairs().texture.enabled) == (True, False)


def test_replacing_the_background_keeps_the_composite_for_any_alpha():
    rng = np.random.default_rng(0)
    foreground, background, target = np.float32(rng.uniform(-0.2, 1.2, (3, 4096, 3)).clip(0, 1))
    alpha = np.float32(rng.choice([0, 1e-7, 0.02, 0.5, 0.97, 1 - 1e-6, 1], (4096, 1)))
    before = {"alpha": alpha, "foreground": foreground, "background": background}
    where = rng.random((4096, 1)) < 0.8
    after = jax.device_get(replace_background(before, target, where))
    np.testing.assert_allclose(renderers.composite(after), renderers.composite(before), atol=1e-6)
    np.testing.assert_allclose(after["foreground"], foreground, atol=0.0501)
    is_replaced, is_kept = (where & (alpha == 1))[:, 0], (~where | (alpha == 0))[:, 0]
    np.testing.assert_allclose(after["background"][is_replaced], target[is_replaced], atol=1e-6)
    np.testing.assert_array_equal(after["background"][is_kept], background[is_kept])
    is_soft = (where & (alpha == 0.5)) & (abs(foreground - 0.5) < 0.4)
    expected = background + np.clip(target - background, -0.05, 0.05)
    np.testing.assert_allclose(after["background"][is_soft], expected[is_soft], atol=1e-6)


def test_evaluate_accepts_masks_mattes_cutouts_and_named_layers(workdir, tmp_path):
    model, alpha = imagine_jax.load(workdir), np.roll(make_disc(16, 5), 2, axis=1)
    image = np.uint8(alpha * RED + (1 - alpha) * make_scene(0) + 0.5)
    inputs, is_object = save_image(tmp_path / "in" / "a.png", image).parent, alpha > 0.5
    predicted = model(image=image / np.float32(255))
    cutout = np.uint8(np.dstack([np.broadcast_to(RED, image.shape), 255 * alpha + 0.5]))
    truths = {
        "matte/a.png": np.uint16(65535 * alpha),
        "class_ids/a.png": np.uint8(is_object),
        "colour/a_mask.png": is_object * np.uint8([128, 0, 0]),
        "cutout/a.png": cutout,
        "named/a.foreground.png": cutout,
    }
    save_image(tmp_path / "named" / "a.background.png", make_scene(0))
    masks = {"iou": predicted["alpha"] > 0.5, "ellipse_iou": make_disc(16, 0.65 * 8) > 0.5}
    for name, truth in truths.items():
        scores = model.evaluate(inputs=inputs, truth=save_image(tmp_path / name, truth).parent)
        for score, mask in masks.items():
            assert scores[score] == pytest.approx(
                (mask & is_object).sum() / (mask | is_object).sum()
            )
        assert ("rim_error" in scores) == ("background_psnr" in scores) == name.startswith("named")
    errors = (predicted["background"] - make_scene(0) / 255)[is_object[..., 0]]
    assert scores["background_psnr"] == pytest.approx(-10 * np.log10(np.mean(errors**2)), abs=1e-3)

    save_image(tmp_path / "named" / "a.foreground.png", image)
    with pytest.raises(InputError, match=r"a\.png: its truth has no alpha"):
        model.evaluate(inputs=inputs, truth=tmp_path / "named")


def test_a_model_without_a_backbone_rejects_prompts(workdir):
    with pytest.raises(InputError, match="takes no prompts"):
        imagine_jax.load(workdir)(image=np.zeros((16, 16, 3), np.float32), points=[(8, 8)])


def test_matting_recovers_alpha_between_known_colours():
    rng = np.random.default_rng(0)
    alpha, foreground, background = (
        rng.random((50, 1)),
        np.full((50, 3), 0.9),
        rng.random((50, 3)) / 2,
    )
    estimate = {"alpha": np.full((50, 1), 0.5), "foreground": foreground, "background": background}
    predicted = refine_matte(alpha * foreground + (1 - alpha) * background, estimate)
    np.testing.assert_allclose(predicted["alpha"], alpha, atol=0.04)


def read_cutout_record(path, cutout, min_crops):
    """Save `cutout` at `path`, and return the only record that is extracted from it."""
    files = scan_image_directory(save_image(path, cutout))
    readers = {"image": cutouts.create_cutout_reader(16)}
    (record,) = build_layer_records(files, readers, min_crops)["image"]
    return record


def test_colours_of_transparent_pixels_do_not_affect_a_memory(tmp_path):
    placement, pasted = cutouts.ObjectPlacement(0.5, 0.5, 0), []
    for hidden in (0, 255):
        record = read_cutout_record(tmp_path / f"{hidden}.png", make_cutout(3, hidden), 1)
        pasted.append(cutouts.paste_cutout(jax.random.key(0), record / 255, 16, placement))
    np.testing.assert_array_equal(*pasted)
    np.testing.assert_allclose(pasted[0][..., :3], pasted[0][..., 3:] * RED / 255, atol=0.01)
    np.testing.assert_allclose(pasted[0][..., 3].sum(), np.pi * 4**2, rtol=0.1)


def test_objects_are_retrieved_by_category(root, tmp_path):
    (tmp_path / "detections.csv").write_text("file,category\nmonday/b.jpg,cup\n")
    config = layers.defaults()
    config.memory.update(foreground=str(root / "objects"), background=str(root / "scenes"))
    config.update(inputs=str(root / "photos"), detections=str(tmp_path / "detections.csv"))
    config.update(size=16, crop=16, backbone="none")
    problem = layers.RECIPE.load_dataset(config, None).load_training_data().arrays
    memory, files = problem.memory["foreground"], scan_image_directory(root / "photos")
    names = [file.path.parent.name for file in scan_image_directory(root / "objects")]
    rows = build_neighbour_table(problem.inputs, memory, None, k=10).get_memory_indices(memory)
    retrieved = {
        files[file_index].stem: {names[index] for index in memory["photo"][neighbours]}
        for file_index, neighbours in zip(problem.inputs["photo"], rows, strict=True)
    }
    assert retrieved == {
        "ball/a": {"Ball"},
        "cup/a": {"cup"},
        "monday/b": {"cup"},
        "c.d": {"Ball", "cup"},
    }


def categorise_inputs(root, path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    files = scan_image_directory(root / "photos")
    indices = categories.categorise_by_detections(files, {"ball": 0, "cup": 1}, path)
    return {file.stem: int(index) for file, index in zip(files, indices, strict=True)}


@pytest.mark.parametrize(
    "content",
    [
        "file,category,score\nb.jpg,ball,0.5\nb.jpg,cup,0.75\nb.jpg,person,1\nc.d.png,ball,0.1",
        "\ufeffFile;Score;Category\r\nb;0,5;ball\r\nb;0,75;Cup\r\n\r\nc.d;;ball\r\n;;\r\n",
        'x, file, category, score\n1, "D:\\my, photos\\Monday\\B.JPG", cup, 9%\n1,c.d,ball,2\n',
        "file\tcategory\n/data/monday/b.jpg\tcup\n./c.d.png\tball\nelse/b.jpg\tball\n",
    ],
)
def test_detections_are_independent_of_the_csv_dialect(root, tmp_path, content):
    actual = categorise_inputs(root, tmp_path / "a.csv", content)
    assert actual == {"ball/a": 0, "cup/a": 1, "monday/b": 1, "c.d": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs one `file`"),
        ("name,label\nb.jpg,cup", "needs one `file`"),
        ("file,category\né.jpg,cup".encode("cp1252"), "not UTF-8"),
        ("file,category,score\nb.jpg,cup,high", "line 2: the score 'high'"),
        ("file,category,score\nb.jpg,cup,0,5", "line 2: more cells"),
        ("file,category\na.png,cup", "could be"),
        ("file,category\nb.jpg,62", "none of the cut-outs' subdirectories"),
        ("file,category\nz.jpg,cup", "names no input"),
    ],
)
def test_invalid_detections_are_rejected(root, tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        categorise_inputs(root, tmp_path / "a.csv", content)


def test_a_large_cutout_becomes_one_complete_record(tmp_path):
    record = read_cutout_record(
        tmp_path / "a.png", make_cutout(3).repeat(20, 0).repeat(20, 1), 2000
    )
    np.testing.assert_allclose(record[..., 3].sum() / 255, np.pi * 15**2, rtol=0.1)


def test_repeated_retrieval_and_adaptation_run(root, tmp_path):
    result = train_layers(root, tmp_path / "run", "--config.retrieval.again_every=1", steps=2)
    assert result.exit_code == 0, result.stderr
    image = np.float32(make_image(0, 20, 30) / 255)
    unadapted, adapted = (imagine_jax.load(tmp_path / "run", n)(image=image) for n in (0, 2))
    assert 0 < np.abs(adapted["alpha"] - unadapted["alpha"]).mean() < 0.1


def test_opaque_and_empty_cutouts_are_reported(root, tmp_path):
    save_image(
        tmp_path / "objects" / "opaque.png",
        np.asarray(Image.fromarray(make_image(0)).convert("RGBA")),
    )
    save_image(tmp_path / "objects" / "plain.jpg", make_image(1))
    save_image(tmp_path / "objects" / "empty.png", np.zeros((4, 4, 4), np.uint8))
    errors = train_layers(root, tmp_path / "run", memory__foreground=tmp_path / "objects").errors
    assert sorted("no transparency" in error for error in errors) == [False, True, True]
    assert not (tmp_path / "run").exists()


def test_chairs_are_split_by_model_and_inputs_have_no_truth(data_dir):
    config = layers.chairs()
    config.data_dir = str(data_dir)
    dataset = layers.RECIPE.load_dataset(config, None)
    problem, identity, _ = dataset.load_training_data()
    names = [file.path.name[:4] for file in scan_image_directory(data_dir / "chairs" / "images")]
    train_names, evaluation_names = (
        {names[index] for index in split["foreground"]["photo"]}
        for split in (dataset.train, dataset.evaluation)
    )
    assert not train_names & evaluation_names
    assert len(train_names | evaluation_names) == 404
    assert not identity.train_ids & identity.evaluation_ids
    assert not any(name.startswith("truth") for name in problem.inputs.columns)
