"""The `inpaint` recipe around texture synthesis: untrained use, memories, samples and boxes."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from functools import partial

import jax
import numpy as np
import pytest
from conftest import (
    ROOT,
    extract_stored_run,
    load_image,
    parse_scores,
    read_directory,
    run_cli,
    save_image,
    train_inpaint,
    write_photos,
)
from ml_collections import ConfigDict
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

import imagine_jax
from imagine_jax.cli.console import print_log_records
from imagine_jax.data.records import Records
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import EvaluationExample, evaluate_model
from imagine_jax.inference.adversarial.texture import NO_SOURCES_WARNING
from imagine_jax.inference.file_processing import PredictionOptions, apply_to_files
from imagine_jax.inference.jobs import JobContext
from imagine_jax.inference.predictor import Predictor, stream_samples
from imagine_jax.inference.signature import IMAGE_FIELD, Signature
from imagine_jax.recipes import configuration, inpaint, runs
from imagine_jax.recipes.export import export
from imagine_jax.recipes.inpaint import dataset, predictor, training
from imagine_jax.recipes.inpaint.holes import dilate_by_disc
from imagine_jax.recipes.model import untrained
from imagine_jax.storage.saved_model import read_model

# Each new shape may be compiled, so most tests share this photo of noise over a colour gradient.
HEIGHT, WIDTH = 56, 64
NOISE = np.random.default_rng(0).integers(80, size=(HEIGHT, WIDTH, 3))
PIXELS = np.uint8(NOISE + np.linspace([40, 90, 150], [100, 110, 120], WIDTH))
IMAGE = PIXELS / np.float32(255)
BOX, BOX_FLAG = (20, 16, 44, 38), "--box=20,16,44,38"
HOLE = np.zeros((HEIGHT, WIDTH), bool)
HOLE[16:38, 20:44] = True
TEXTURE_FLAGS = "--config.texture.enabled=True", "--config.texture.memory_count=5"


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "a.png", PIXELS)
    save_image(tmp_path / "hole.png", HOLE)


@pytest.fixture(scope="module")
def model():
    return untrained(inpaint.defaults())


@pytest.fixture(scope="module")
def textured_workdir(workdir, photos, tmp_path_factory):
    """The run of `workdir`, resumed with texture and five memories."""
    directory = shutil.copytree(workdir, tmp_path_factory.mktemp("textured") / "run")
    assert "texture_ratio" in parse_scores(
        train_inpaint(photos, directory, *TEXTURE_FLAGS, steps=8)
    )
    return directory


@pytest.fixture
def texture_calls(monkeypatch):
    """The keyword arguments of each call of `synthesise_texture`, which still runs."""
    calls, synthesise_texture = [], predictor.synthesise_texture

    def record_call(*arguments, **keywords):
        calls.append(keywords)
        return synthesise_texture(*arguments, **keywords)

    monkeypatch.setattr(predictor, "synthesise_texture", record_call)
    return calls


def run_apply(*flags, target="inpaint", source="a.png"):
    return run_cli("apply", target, source, "--out=out", *flags)


def compute_texture_ratio(image):
    """Return the mean absolute Laplacian of `image` inside `HOLE`, relative to that of `IMAGE`."""
    interior = ndimage.binary_erosion(HOLE, np.ones((5, 5)))
    actual, expected = (
        np.abs(ndimage.laplace(x.mean(-1)))[interior].mean() for x in (image, IMAGE)
    )
    return actual / expected


def find_changed_pixels(path):
    return (load_image(path) != PIXELS).any(axis=-1)


def test_the_untrained_model_fills_a_hole_with_texture(model, texture_calls):
    result = run_apply("--hole=hole.png")
    assert (result.exit_code, "warning" in result.stderr) == (0, False)
    assert texture_calls == [{"is_guided": False, "memories": None, "ignored": None}]
    filled = load_image("out/a.png")
    assert_array_equal(filled[~HOLE], PIXELS[~HOLE])
    assert 0.5 < compute_texture_ratio(filled / 255) < 1.5
    assert_allclose(filled[HOLE].mean(0), PIXELS[HOLE].mean(0), atol=15)
    damaged = np.where(HOLE[..., None], np.float32(np.nan), IMAGE)
    assert_array_equal(np.rint(255 * model(image=damaged, hole=HOLE)["image"]), filled)
    assert np.isnan(damaged[HOLE]).all()


@pytest.mark.parametrize("flag", ["--notexture", "--config.texture.enabled=False"])
def test_without_texture_the_untrained_fill_is_smooth(flag):
    assert run_apply("--hole=hole.png", flag).exit_code == 0
    assert compute_texture_ratio(load_image("out/a.png") / 255) < 0.1


def test_the_untrained_command_imports_no_network_library():
    script = f"""
import sys
from imagine_jax.cli import main
assert main(["apply", "inpaint", "a.png", "{BOX_FLAG}", "--out=out"]) == 0
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"flax", "optax", "orbax", "scipy.ndimage", "imagine_jax.evaluation"} & {*modules}
    assert find_changed_pixels("out/a.png").any()


def test_transparent_pixels_are_neither_copied_nor_changed(model):
    image = np.dstack([IMAGE, np.ones_like(IMAGE[..., :1])])
    image[:, :20] = 1, 0, 1, 0
    filled = model(image=image, hole=HOLE)["image"]
    assert_array_equal(filled[~HOLE], image[~HOLE])
    assert filled[HOLE][:, 0].max() < 0.75
    assert compute_texture_ratio(filled[..., :3]) > 0.4
    image[:, :20] = 0
    assert_array_equal(model(image=image, hole=HOLE)["image"][HOLE], filled[HOLE])


def test_samples_of_a_16_bit_grey_image_keep_its_format():
    pixels = 256 * PIXELS[..., :1].astype(np.uint16) + PIXELS[..., 1:2]
    Image.fromarray(pixels[..., 0]).save("grey.png")
    assert run_apply(BOX_FLAG, "--samples=2", source="grey.png").exit_code == 0
    samples = np.stack([load_image(f"out/grey.sample_{index}.png") for index in range(2)])
    assert_array_equal(samples[1][~HOLE], pixels[~HOLE], strict=True)
    assert samples[1][HOLE].std() > 0.5 * pixels[HOLE].std()
    assert_allclose(load_image("out/grey.deviation.png"), samples.std(axis=0), atol=1.01)


def test_a_hole_without_sources_is_filled_smoothly_with_a_warning(model):
    box = 1, 1, WIDTH - 1, HEIGHT - 1
    with pytest.warns(RuntimeWarning, match="too little to copy") as records:
        filled = model(image=IMAGE, box=box)["image"]
    assert [record.filename for record in records] == [__file__]
    config = inpaint.defaults()
    config.texture.enabled = False
    assert_array_equal(filled, untrained(config)(image=IMAGE, box=box)["image"])
    for flags in ([], ["--samples=2"]):
        result = run_apply(f"--box={','.join(map(str, box))}", *flags)
        (warning,) = (line for line in result.stderr.splitlines() if "warning" in line)
        assert (result.exit_code, warning.startswith("warning: a.png: ")) == (0, True)
    assert_array_equal(load_image("out/a.png"), np.rint(255 * filled))


def test_evaluate_warns_about_a_hole_without_sources():
    def list_warnings(*arguments):
        result = run_cli("evaluate", *arguments)
        assert result.exit_code == 0
        return [line for line in result.stderr.splitlines() if "warning" in line]

    shutil.copy("a.png", "damaged.png")
    arguments = "inpaint", "--inputs=damaged.png", "--truth=a.png"
    box_flag = f"--box=1,1,{WIDTH - 1},{HEIGHT - 1}"
    assert list_warnings(*arguments, box_flag) == [f"warning: damaged.png: {NO_SOURCES_WARNING}"]
    assert not list_warnings(*arguments, box_flag, "--notexture")
    assert not list_warnings(*arguments, BOX_FLAG)


def test_evaluation_counts_the_held_out_examples_without_sources(model, capsys):
    evaluator = model.recipe.build_evaluator(model.saved, None)._replace(baselines={})
    large_hole = np.pad(np.ones((HEIGHT - 2, WIDTH - 2), bool), 1)
    examples = [
        partial(EvaluationExample, {"image": IMAGE, "hole": hole}, {"image": IMAGE})
        for hole in (large_hole, HOLE, large_hole)
    ]
    with print_log_records():
        for purpose in ("validation", "test"):
            evaluate_model(evaluator, examples, purpose)
    messages = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert messages == [f"warning: 2 of 3 examples: {NO_SOURCES_WARNING}"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_empty_hole_returns_the_image_without_a_warning(model):
    assert_array_equal(model(image=IMAGE, box=[], dilate=3)["image"], IMAGE)


def test_a_model_stores_evenly_spaced_training_records(textured_workdir):
    model = imagine_jax.load(textured_workdir)
    splits = dataset.load_splits(ConfigDict(model.saved.config))
    training_images, memories = splits.memory["image"][:], model.saved.arrays["data/memories"]
    indices = np.linspace(0, len(training_images) - 1, 5).round().astype(int)
    assert_array_equal(memories, training_images[indices], strict=True)
    assert not {x.tobytes() for x in memories} & {x.tobytes() for x in splits.evaluation["image"]}
    assert "data" not in model.predictor.params


def test_memories_have_8_bits_and_a_bounded_size(monkeypatch):
    images = np.arange(10, dtype=np.uint16).repeat(4 * 4 * 3).reshape(10, 4, 4, 3) * 257
    records = Records("", {"id": np.arange(10), "image": images})
    assert_array_equal(training._select_memories(records, 99), np.uint8(images // 257), strict=True)
    monkeypatch.setattr(training, "_MAX_MEMORY_BYTES", 4 * 48 + 47)
    assert training._select_memories(records, 99)[:, 0, 0, 0].tolist() == [0, 3, 6, 9]


def test_resuming_changes_the_memories_and_outdates_the_results(textured_workdir, photos, tmp_path):
    run = shutil.copytree(textured_workdir, tmp_path / "run")
    assert "Wrote 1" in run_apply(BOX_FLAG, target=run).stdout
    for count in (4, 0):
        flag = f"--config.texture.memory_count={count}"
        assert train_inpaint(photos, run, *TEXTURE_FLAGS, flag, steps=8).exit_code == 0
        assert len(read_model(run / "model.npz").arrays.get("data/memories", ())) == count
        assert "Wrote 1" in run_apply(BOX_FLAG, target=run).stdout


def test_a_trained_model_guides_the_texture_unless_it_is_disabled(
    workdir, textured_workdir, texture_calls
):
    mean = imagine_jax.load(workdir)(image=IMAGE, hole=HOLE)["image"]
    assert "data/memories" not in read_model(workdir / "model.npz").arrays
    assert_array_equal(
        imagine_jax.load(textured_workdir, texture=False)(image=IMAGE, hole=HOLE)["image"], mean
    )
    assert run_apply(BOX_FLAG, "--notexture", target=textured_workdir).exit_code == 0
    assert_array_equal(load_image("out/a.png"), np.rint(255 * mean))
    assert not texture_calls
    for target, flags in ((textured_workdir, []), (workdir, ["--texture"])):
        assert "Wrote 1" in run_apply(BOX_FLAG, *flags, target=target).stdout
        assert (
            compute_texture_ratio(load_image("out/a.png") / 255) > 0.4 > compute_texture_ratio(mean)
        )
    with_memories, without_memories = texture_calls
    assert with_memories["is_guided"] is without_memories["is_guided"] is True
    assert (len(with_memories["memories"]), without_memories["memories"]) == (5, None)


def test_a_grey_image_takes_texture_from_a_colour_model(textured_workdir):
    filled = imagine_jax.load(textured_workdir)(image=IMAGE[..., 0], hole=HOLE)["image"]
    assert_array_equal(filled[~HOLE], IMAGE[~HOLE][:, 0])
    assert compute_texture_ratio(filled[..., None]) > 0.5


def test_validation_with_texture_scores_few_images(textured_workdir):
    model = imagine_jax.load(textured_workdir)
    splits = model.recipe.load_dataset(ConfigDict(model.saved.config), model.saved.metadata)
    columns = {name: x[np.zeros(100, int)] for name, x in splits.evaluation.columns.items()}
    evaluator = model.recipe.build_evaluator(
        model.saved, splits._replace(evaluation=Records("", columns))
    )
    assert [len(evaluator.list_examples(x, 0)) for x in ("validation", "report")] == [32, 100]


def test_adaptation_synthesises_texture_once(textured_workdir, texture_calls):
    imagine_jax.load(textured_workdir, adapt=1)(image=IMAGE, hole=HOLE)
    assert len(texture_calls) == 1


@pytest.mark.usefixtures("full_precision")
def test_an_export_with_memories_matches_load(textured_workdir):
    model = imagine_jax.load(textured_workdir)
    content = export(model, (HEIGHT, WIDTH))
    assert model.saved.arrays["data/memories"][0].tobytes() in content
    exported = jax.export.deserialize(bytearray(content))
    expected = model(image=IMAGE, hole=HOLE)["image"]
    assert_allclose(exported.call(image=IMAGE, hole=HOLE)["image"], expected, atol=1e-4)


def test_an_export_without_texture_holds_no_memories(textured_workdir, tmp_path):
    assert run_cli("export", textured_workdir, "--notexture", "--out=a.jax").exit_code == 0
    memory = read_model(textured_workdir / "model.npz").arrays["data/memories"][0]
    assert memory.tobytes() not in (tmp_path / "a.jax").read_bytes()


def test_a_released_run_gains_texture_only_on_request(tmp_path, monkeypatch):
    run = extract_stored_run("inpaint", tmp_path)
    config = ConfigDict(imagine_jax.load(run).saved.config)
    config.texture = inpaint.defaults().texture
    (tmp_path / "config.py").write_text(
        f"import ml_collections\nget_config = lambda: ml_collections.ConfigDict({config.to_dict()})"
    )
    # The scores are not the subject, and would compile the predictors of this run.
    monkeypatch.setattr(runs, "evaluate_model", lambda *_: runs.EvaluationResult({"score": 0}))

    def resume_run(*flags):
        result = run_cli("train", "config.py", f"--workdir={run}", *flags)
        assert (result.exit_code, "has already trained" in result.stderr) == (0, True)
        saved = imagine_jax.load(run).saved
        return saved.config["texture"]["enabled"], len(saved.arrays.get("data/memories", ()))

    assert resume_run() == resume_run() == (False, 0)
    assert resume_run(*TEXTURE_FLAGS) == (True, 5)
    # The release's checkpoint is verified against the model, whose memories now differ.
    assert resume_run("--config.texture.memory_count=3") == (True, 3)
    assert resume_run("--config.texture.enabled=False") == (False, 0)


def test_only_the_photo_config_enables_texture(tmp_path):
    configs = {
        path.stem: configuration.load_config(str(path))
        for path in ROOT.glob("configs/inpaint_*.py")
    }
    assert [name for name, x in configs.items() if x.texture.enabled] == ["inpaint_photos"]
    write_photos(tmp_path / "duts" / "images", range(24))
    config = configs["inpaint_photos"]
    config.update(data_dir=str(tmp_path), size=16, min_crops=1)
    splits = dataset.load_splits(config)
    assert len(splits.memory) + len(splits.evaluation) == 24
    masks = dataset.load_inputs(config, splits)["visible"]
    assert len({mask.tobytes() for mask in masks}) > len(masks) / 2


def test_a_sample_depends_only_on_the_seed_and_its_index(model):
    samples = model.draw_samples(3, 0, image=IMAGE, hole=HOLE)["image"]
    assert samples.shape == (3, *IMAGE.shape)
    assert_array_equal(samples[0], model(image=IMAGE, hole=HOLE)["image"])
    assert_array_equal(model.draw_samples(2, 0, image=IMAGE, box=BOX)["image"], samples[:2])
    samples = [*samples, *model.draw_samples(2, 1, image=IMAGE, hole=HOLE)["image"]]
    for index, sample in enumerate(samples):
        assert_array_equal(sample[~HOLE], IMAGE[~HOLE])
        assert all(np.abs(sample - other)[HOLE].mean() > 0.01 for other in samples[:index])


def test_samples_share_one_estimate_that_each_may_modify():
    estimates = []

    def add_key(inputs, estimate, key):
        estimate["image"] += jax.random.key_data(key)
        return estimate

    def estimate_image(inputs, key):
        estimates.append({"image": np.ones(2)})
        return estimates[-1]

    sampler = Predictor.without_network(estimate_image)._replace(finish_example=add_key)
    samples = [x.concatenate()["image"].tolist() for x in stream_samples(sampler, {}, 3, seed=7)]
    assert (samples, len(estimates)) == ([[1, 8], [2, 8], [3, 8]], 1)


def test_apply_writes_samples_and_their_deviation(model, tmp_path):
    assert run_apply(BOX_FLAG, "--seed=5").exit_code == 0
    assert "Wrote 1" in run_apply(BOX_FLAG, "--samples=3", "--seed=5").stdout
    samples = model.draw_samples(3, 5, image=IMAGE, hole=HOLE)["image"]
    for index, sample in enumerate(samples):
        assert_array_equal(load_image(f"out/a.sample_{index}.png"), np.rint(255 * sample))
    assert_array_equal(load_image("out/a.png"), load_image("out/a.sample_0.png"))
    deviation = np.sqrt(samples.var(axis=0, dtype=float).mean(axis=-1, keepdims=True))
    assert_allclose(load_image("out/a.deviation.png"), 255 * deviation, atol=0.501)

    files = read_directory(tmp_path / "out")
    assert "Skipped 1" in run_apply(BOX_FLAG, "--samples=3", "--seed=5").stdout
    os.remove("out/a.sample_2.png")
    assert "Wrote 1" in run_apply(BOX_FLAG, "--samples=3", "--seed=5").stdout
    assert read_directory(tmp_path / "out") == files
    for flags in (["--seed=5"], ["--seed=6"], ["--seed=6", "--dilate=1"], ["--box=0,0,2,2"]):
        assert "Wrote 1" in run_apply(BOX_FLAG, "--samples=2", *flags).stdout
    expected_names = [".imagine", "a.deviation.png", "a.png", "a.sample_0.png", "a.sample_1.png"]
    assert sorted(os.listdir("out")) == expected_names


def test_a_surplus_sample_is_not_removed_if_it_is_an_input(tmp_path):
    assert run_apply(BOX_FLAG, "--samples=3").exit_code == 0
    content = (path := tmp_path / "out" / "a.sample_2.png").read_bytes()
    result = run_apply(path, BOX_FLAG, "--samples=1")
    assert (result.exit_code, path.read_bytes()) == (0, content), result.stderr
    assert not os.path.exists("out/a.sample_1.png")


def test_apply_holds_one_sample_at_a_time(tmp_path):
    references = []

    def finish_example(inputs, estimate, key):
        assert all(reference() is None for reference in references)
        references.append(weakref.ref(estimate["image"]))
        return estimate

    sampler = Predictor.without_network(lambda x, _: x)._replace(finish_example=finish_example)
    signature = Signature({"image": IMAGE_FIELD}, {"image": IMAGE_FIELD}, sampling_error="")
    context, options = JobContext(tmp_path / "out", "test", ""), PredictionOptions(sample_count=4)
    summary = apply_to_files(lambda: sampler, signature, [tmp_path / "a.png"], {}, context, options)
    assert (summary.written, len(references)) == (1, 4)


@pytest.mark.parametrize(
    ("recipe", "flag", "message"),
    [
        ("inpaint", "--samples=2", "cannot draw samples; add --texture"),
        ("superres", "--samples=2", "cannot draw samples"),
        ("sample", "--samples=2", "--config.sampler.draws"),
        ("superres", "--texture", "no texture; leave out --texture"),
    ],
)
def test_a_model_without_texture_rejects_samples_and_texture(recipe, flag, message, tmp_path):
    run = extract_stored_run(recipe, tmp_path)
    (error,) = run_apply(flag, target=run).errors
    assert message in error
    with pytest.raises(InputError, match=message):
        imagine_jax.load(run, texture=flag == "--texture" or None).draw_samples(2, 0, image=IMAGE)


def test_boxes_and_a_mask_are_united_and_then_dilated(workdir):
    expected = HOLE.copy()
    expected[0:3, 1:6] = expected[50:56, 60:64] = True
    flags = "--hole=hole.png", "--box=1,0,6,3", "--box", "60, 50, 64, 56", "--dilate=3"
    expected = ndimage.distance_transform_edt(~expected) <= 3
    assert run_apply(*flags, target=workdir).exit_code == 0
    assert_array_equal(find_changed_pixels("out/a.png"), expected)
    model, boxes = imagine_jax.load(workdir), [(1, 0, 6, 3), (60.0, 50.0, 64.0, 56.0)]
    filled = model(image=IMAGE, hole=HOLE, box=boxes, dilate=3)["image"]
    assert_array_equal(filled, model(image=IMAGE, hole=expected)["image"])
    assert_array_equal(np.rint(255 * filled), load_image("out/a.png"))


def test_a_box_is_in_the_pixels_of_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "a.png", np.rot90(PIXELS), exif=exif)
    assert run_apply(BOX_FLAG, "--notexture").exit_code == 0
    assert_array_equal(find_changed_pixels("out/a.png"), HOLE)


@pytest.mark.parametrize("radius", [0, 1, 5, 13, 25, 300, 2**31 - 1])
def test_dilation_matches_scipy(radius):
    mask = np.zeros((400, 5000), bool)
    mask[[0, 200, 390], [30, 700, 4990]] = True
    expected = ndimage.distance_transform_edt(~mask) <= radius
    assert_array_equal(dilate_by_disc(mask, radius), expected)


def test_evaluate_scores_the_dilated_box(model, tmp_path):
    hole = ndimage.distance_transform_edt(~HOLE) <= 2
    save_image(tmp_path / "damaged.png", PIXELS * ~hole[..., None])
    command = "evaluate", "inpaint", "--inputs=damaged.png", "--truth=a.png", "--json"
    scores = json.loads(run_cli(*command, BOX_FLAG, "--dilate=2").stdout)
    error = (model(image=IMAGE, hole=hole)["image"] - IMAGE)[hole]
    assert scores["hole_mse"] == pytest.approx(np.mean(error**2), rel=1e-4)
    assert scores["texture_ratio"] > 0.5 > 0.1 > scores["smooth_fill_texture_ratio"]
    assert model.evaluate(inputs="damaged.png", truth="a.png", hole="hole.png", dilate=2) == scores
    smooth_scores = json.loads(run_cli(*command, BOX_FLAG, "--dilate=2", "--notexture").stdout)
    assert smooth_scores["texture_ratio"] < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--hole is missing; add --hole=PATH or --box=X0,Y0,X1,Y1"),
        ("--dilate=2", "--hole is missing"),
        ("--box=1,2,3", "--box is '1,2,3'; write four integers"),
        ("--box=1,2,3.5,4", "four integers"),
        ("--box=", "four integers"),
        ("--box=5,2,5,9", "the box 5,2,5,9 is empty"),
        ("--box=1,9,5,2", "is empty"),
        ("--box=1,2,65,9", "a.png: the box 1,2,65,9 extends outside the 64x56 image"),
        ("--box=1,2,9,57", "outside"),
        ("--box=-1,2,9,9", "outside"),
        ("--box=0,0,64,56", "covers the whole image"),
        ("--hole=hole.png --dilate=999999", "covers the whole image"),
        ("--hole=hole.png --dilate=-1", "--dilate is '-1'"),
        ("--hole=hole.png --samples=0", "--samples is 0; it must be from 1 to 1000"),
        ("--hole=hole.png --samples=2 --notexture", "add --texture"),
        ("--hole=hole.png --seed=-1", "--seed is -1"),
        ("--hole=hole.png --config.texture.memory_count=1", "is for training"),
    ],
)
def test_invalid_flags_print_one_error(flags, message, tmp_path):
    result = run_apply(*flags.split())
    (error,) = result.errors
    assert (result.exit_code, message in error) == (1, True), error
    assert not [*tmp_path.glob("out/*.png")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dilate": 1}, r"box \(with or in place of hole\)"),
        ({"box": (1, 2, 3)}, "four integers"),
        ({"box": [(1, 2, 3, 4), (1, 2)]}, "four integers"),
        ({"box": (1, 2, 3.5, 4)}, "four integers"),
        ({"box": (1, 2, np.nan, 4)}, "four integers"),
        ({"box": "1,2,3,4"}, "four integers"),
        ({"box": BOX, "dilate": -1}, "non-negative integer"),
        ({"box": BOX, "dilate": True}, "non-negative integer"),
        ({"box": BOX, "image": IMAGE[0, 0]}, "the image has shape"),
        ({"box": BOX, "hole": HOLE[1:]}, "the hole is 64x55"),
        ({"box": BOX, "sample_count": 1.5}, "`sample_count` is 1.5"),
        ({"box": BOX, "seed": 2**31}, "`seed` is 2147483648"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.draw_samples(**{"sample_count": 2, "image": IMAGE, **arguments})
