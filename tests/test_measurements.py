"""General tasks between users' files or arrays and the generator."""

import contextlib
import inspect
from pathlib import Path

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tifffile
from conftest import (
    TINY_FLAGS,
    load_image,
    make_image,
    parse_scores,
    read_code_blocks,
    read_directory,
    read_example_commands,
    run_cli,
    save_image,
)

import imagine_jax
from imagine_jax import renderers
from imagine_jax.cli.commands import COMMANDS
from imagine_jax.errors import InputError
from imagine_jax.evaluation.evaluator import evaluate_model
from imagine_jax.imagination import Layer, Task
from imagine_jax.imagination.task import observe_fully
from imagine_jax.inference.adversarial.generator import build_generator
from imagine_jax.io import numeric_files
from imagine_jax.recipes import configuration, custom, get_config_recipe
from imagine_jax.recipes.custom.input_names import RESERVED_NAMES
from imagine_jax.recipes.custom.parameters import list_parameters
from imagine_jax.recipes.custom.predictor import predict_layers
from imagine_jax.recipes.custom.shapes import infer_layer_size
from imagine_jax.recipes.model import Model
from imagine_jax.storage.saved_model import SavedModel, flatten_arrays, write_model

PAGE = "forward_model_tutorial.md"
# The transform is invertible, so data consistency alone recovers the layer.
SPECTRA_CONFIG = """
import jax
import jax.numpy as jnp
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom

def sample_parameters(key, size):
    gain = jax.random.uniform(key, minval=1, maxval=2)
    return {"gain": gain, "phases": gain * jnp.arange(size[0])}

def render(layers, parameters):
    spectra = jnp.fft.fft2(layers["bands"], axes=(0, 1))
    return parameters["gain"] * jnp.exp(1j * parameters["phases"])[:, None, None] * spectra

layer = Layer("bands", 5, value_range=(-1000, 3000))
task = Task((layer,), render, sample_parameters=sample_parameters, measurement="spectra")

def get_config():
    config = custom.defaults(task)
    config.update(size=12, crop=8, min_crops=1)
    config.unroll.update(steps=1, guess_iterations=0)
    config.generator.update(widths=(4,), blocks=0)
    config.memory.bands = "memories"
    return config
"""
PHASES = np.arange(8) / 4
SPECTRA_FLAGS = "--config=spectra.py", "--gain=1.5", f"--phases={','.join(map(str, PHASES))}"


def make_bands(seed, size=8):
    return make_image(seed, size, size, 5) / 255 * 4000 - 1000


def measure_bands(bands, gain=1.5):
    return gain * np.exp(1j * PHASES)[:, None, None] * np.fft.fft2(bands, axes=(0, 1))


def save_array(path, array, **options):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    (np.save if path.suffix == ".npy" else tifffile.imwrite)(path, array, **options)
    return path


def load_splits(config):
    return get_config_recipe(config).load_dataset(config, None)


@pytest.fixture(scope="module")
def spectra_directory(tmp_path_factory):
    """A config, its memories, and a model whose network is 0, which saves compiling a training."""
    directory = tmp_path_factory.mktemp("spectra")
    with contextlib.chdir(directory):
        Path("spectra.py").write_text(SPECTRA_CONFIG)
        for seed in range(12):
            save_array(f"memories/{seed}{('.npy', '.tif')[seed % 2]}", make_bands(seed, 12))
        config = configuration.load_config("spectra.py")
        data = load_splits(config).load_training_data()
        observation = jax.vmap(observe_fully)(np.zeros((1, 8, 8, 5), np.complex64))
        parameters = {"gain": np.ones(1, "f4"), "phases": np.zeros((1, 8), "f4")}
        initialise = build_generator(config, config.task).init
        shapes = jax.eval_shape(initialise, jax.random.key(0), observation, parameters)
        arrays = flatten_arrays(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
        metadata = {**data.metadata, "held_out": sorted(data.identity.evaluation_ids)}
        Path("run").mkdir()
        model = SavedModel(configuration.serialise_config(config), metadata, arrays)
        write_model(Path("run/model.npz"), model)
    return directory


@pytest.fixture(scope="module")
def spectra_model(spectra_directory):
    return imagine_jax.load(spectra_directory / "run", config=spectra_directory / "spectra.py")


@pytest.fixture
def run_spectra(spectra_directory, spectra_model, monkeypatch):
    """Run a command on that model. Its config is loaded once, so its programs are traced once."""
    monkeypatch.chdir(spectra_directory)
    monkeypatch.setattr("imagine_jax.cli.models.load", lambda *_: spectra_model)
    return lambda command, *arguments: run_cli(command, "run", *SPECTRA_FLAGS, *arguments)


def test_measurements_as_users_save_them_give_the_layer_in_its_unit(run_spectra, tmp_path):
    bands = make_bands(100)
    spectra = measure_bands(bands)
    for name, array in {
        "double.npy": spectra,
        "swapped.npy": np.asfortranarray(spectra.astype(">c8")),
        "trailing.npy": spectra[..., None],
        "stack.tiff": spectra,
    }.items():
        save_array(tmp_path / "inputs" / name, array)
    command = "apply", tmp_path / "inputs", f"--out={tmp_path / 'out'}"
    assert "Wrote 4 of 4" in run_spectra(*command).stdout
    results = [np.load(tmp_path / "out" / f"{x}.npy") for x in ("double", "swapped", "trailing")]
    for result in [*results, tifffile.imread(tmp_path / "out" / "stack.tif")]:
        np.testing.assert_allclose(result, bands, atol=1)

    assert "Skipped 4 of 4" in run_spectra(*command).stdout
    assert "Wrote 4 of 4" in run_spectra(*command, "--gain=2").stdout
    np.testing.assert_allclose(np.load(tmp_path / "out" / "double.npy"), 0.75 * bands, atol=1)
    inputs = read_directory(tmp_path / "inputs")
    (error,) = run_spectra("apply", tmp_path / "inputs", f"--out={tmp_path / 'inputs'}").errors
    assert "would overwrite" in error
    assert read_directory(tmp_path / "inputs") == inputs


def test_parameters_pair_by_stem_and_truth_files_are_scored_over_the_range(run_spectra, tmp_path):
    for stem, gain in {"a": 1, "b": 2}.items():
        bands = make_bands(gain) / 2
        save_array(tmp_path / "inputs" / f"{stem}.npy", measure_bands(bands, gain))
        save_array(tmp_path / "gains" / f"{stem}.npy", np.array([gain]))
        # An error of 1% of the range, with the channels first as in ImageJ.
        save_array(tmp_path / "truth" / f"{stem}.tif", np.moveaxis(bands + 40, -1, 0))
    flags = [f"--{x}={tmp_path / x}" for x in ("inputs", "truth")] + [f"--gain={tmp_path}/gains"]
    scores = parse_scores(run_spectra("evaluate", *flags))
    assert scores == pytest.approx({"bands_psnr": 40, "guess_bands_psnr": 40, "images": 2}, abs=0.1)
    save_array(tmp_path / "truth" / "b.tif", make_bands(0, 9))
    (error,) = run_spectra("evaluate", *flags).errors
    assert "b.npy: its true bands is 9x9, but the result is 8x8" in error


@pytest.mark.parametrize(
    ("flag", "array", "expected"),
    [
        ("--gain=5", None, "`gain` is 5, but the model was trained on 1"),
        ("--gain=nan", None, "`gain` has NaN or infinity"),
        ("--gain=1,5", None, "`gain` has shape (2,); pass one number"),
        ("--gain=2%", None, "--gain is '2%', which is neither numbers"),
        ("--phases=1,2,3", None, "x.npy: `spectra` has shape (8, 8, 5), which the task's render"),
        ("--phases=p.npy", np.ones((8, 8)), "p.npy: `phases` has shape (8, 8); pass a shape with"),
        ("--phases=p.npy", np.ones(8) * 1j, "p.npy: `phases` is complex"),
        ("--gain=1", np.full((8, 8, 5), 1e300), "x.npy: `spectra` has NaN or infinity"),
        ("--gain=1", np.ones((8, 8, 4)), "pass `spectra` of shape (8, 8, 5) and `phases` of"),
        (
            "--gain=1",
            np.ones((8, 20, 5)),
            "implies 20x8 layers, but the task's render is not local",
        ),
    ],
)
def test_an_invalid_input_gets_one_line(run_spectra, tmp_path, flag, array, expected):
    save_array(tmp_path / "x.npy", np.ones((8, 8, 5)))
    if array is not None:
        save_array(tmp_path / ("p.npy" if "p.npy" in flag else "x.npy"), array)
    flag = flag.replace("p.npy", str(tmp_path / "p.npy"))
    (error,) = run_spectra("apply", tmp_path / "x.npy", flag, f"--out={tmp_path / 'out'}").errors
    assert expected in error


def test_a_missing_parameter_is_named(spectra_directory, monkeypatch):
    monkeypatch.chdir(spectra_directory)
    (error,) = run_cli("apply", "run", "x.npy", "--config=spectra.py", "--out=out").errors
    assert error == "error: --gain is missing; add --gain=NUMBER or --gain=PATH"


def test_any_size_has_a_limit_that_is_checked_before_the_values_are_read(spectra_model):
    saved = spectra_model.saved
    model = Model(spectra_model.recipe, saved._replace(config={**saved.config, "any_size": True}))
    spectra = np.broadcast_to(np.nan, (8, 10**9, 5))
    with pytest.raises(InputError, match="cannot be tiled; pass a measurement of at most 2048x"):
        model(spectra=spectra, gain=1, phases=PHASES)
    bands = make_image(0, 8, 6, 5) * 10.0
    result = model(spectra=measure_bands(bands), gain=1.5, phases=list(PHASES))["bands"]
    np.testing.assert_allclose(result, bands, atol=1)


def test_held_out_memories_are_measured_from_the_seed(spectra_directory, spectra_model):
    with contextlib.chdir(spectra_directory):
        dataset = load_splits(configuration.load_config("spectra.py"))
    evaluator = spectra_model.recipe.build_evaluator(spectra_model.saved, dataset)
    first, repeated, other = (evaluator.list_examples("test", seed)[0]() for seed in (0, 0, 1))
    assert first.inputs["gain"] == repeated.inputs["gain"] != other.inputs["gain"]
    crops = [make_bands(seed, 12)[2:10, 2:10] for seed in range(12)]
    assert min(np.abs(first.truth["bands"] - crop).max() for crop in crops) < 0.04
    result = evaluate_model(evaluator, evaluator.list_examples("validation", 0), "validation")
    assert result.scores["bands_psnr"] > 55
    rows = result.galleries[0].rows
    assert list(rows) == ["first guess of bands", "imagined bands", "true bands"]
    np.testing.assert_allclose(rows["first guess of bands"], rows["true bands"], atol=0.01)
    assert rows["true bands"].std() > 0.1


@pytest.mark.parametrize(
    ("name", "array", "expected"),
    [
        ("a.npy", np.full((8, 8, 5), 4000), "a.npy: `bands` has values from 4000 to 4000, but"),
        ("a.tif", np.full((8, 8, 5), np.nan), "a.tif: `bands` has NaN"),
        (
            "a.npy",
            np.ones((8, 8, 6)),
            "a.npy: `bands` has shape (8, 8, 6); save (height, width, 5)",
        ),
        ("a.png", make_image(0), "a.png: an image file cannot hold the 5 channels of `bands`"),
    ],
)
def test_an_invalid_memory_gets_one_line(spectra_model, tmp_path, name, array, expected):
    (save_image if name == "a.png" else save_array)(tmp_path / name, array)
    config = custom.defaults(spectra_model.saved.config["task"])
    config.memory.bands = str(tmp_path)
    with pytest.raises(InputError) as error:
        load_splits(config)
    assert expected in str(error.value)
    assert "\n" not in str(error.value)


def test_an_image_file_spans_the_range_and_an_integer_tiff_is_in_the_unit(tmp_path):
    pixels = make_image(0, channels=1)
    save_image(tmp_path / "a.png", pixels)
    cv2.imwrite(tmp_path / "lzw.tif", pixels.astype(np.uint16) * 10)
    codec = numeric_files.create_layer_codec("density", 1, (-100, 2550), False, True)
    decoded = codec.decode(tmp_path / "a.png").array
    np.testing.assert_allclose(decoded, pixels / 255 * 2650 - 100, atol=1e-3)
    np.testing.assert_array_equal(codec.decode(tmp_path / "lzw.tif").array, pixels * 10.0)
    assert codec.get_output_suffix(tmp_path / "a.png") == ".npy"
    truncated = save_array(tmp_path / "b.tif", np.ones((64, 64)), tile=(16, 16))
    truncated.write_bytes(truncated.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"b\.tif: the TIFF cannot be read as one array"):
        codec.decode(truncated)


@pytest.mark.parametrize(
    ("shape", "template", "expected"),
    [
        ((), (4,), (1,)),
        ((1, 1), (), ()),
        ((7,), (1, 4, 1), (1, 7, 1)),
        ((1, 1, 7, 9), (5, 5), (7, 9)),
        ((1, 9, 1), (5, 5), (1, 9)),
        ((9,), (5, 5), (9,)),  # A row or a column.
        ((7, 9, 3), (5, 5), (7, 9, 3)),
    ],
)
def test_axes_of_length_one_are_matched_only_if_unambiguous(shape, template, expected):
    assert numeric_files.match_rank(np.ones(shape), template).shape == expected


def project(image, parameters):
    return renderers.radon(image, parameters["angles"])


@pytest.mark.parametrize(
    ("render", "shape", "expected"),
    [
        (project, (142, 50), (100, 100)),
        (project, (10, 50), (7, 7)),
        (project, (50, 142), None),
        (lambda x, _: jnp.fft.rfft2(x[4:, 2:])[None], (1, 33, 26), (37, 52)),
        (lambda x, _: x.reshape(-1, 4).sum(axis=1), (169,), (26, 26)),
        (lambda x, _: x[:3, :3], (3, 3), (16, 16)),
    ],
)
def test_the_size_of_the_layers_follows_from_the_shapes(render, shape, expected):
    task = Task(
        [Layer("x", 1)],
        lambda layers, parameters: render(layers["x"][..., 0], parameters),
        sample_parameters=lambda key, size: {"angles": jnp.zeros(size[0] // 4)},
        measurement="y",
    )
    with contextlib.nullcontext() if expected else pytest.raises(InputError, match=r"\(23, 50\)"):
        assert infer_layer_size(task, 16, shape, {"angles": np.zeros(50, "f4")}) == expected


def test_kernels_and_masks_are_read_as_the_sampler_draws_them(tmp_path):
    def sample_parameters(key, size):
        weights = jax.random.uniform(key, (2, 2))
        return {"mask": weights > 0.5, **dict.fromkeys(["kernel", "raw"], weights / weights.sum())}

    def render(layers, x):
        return layers["x"] * x["kernel"][0, 0] * x["raw"][0, 0] / x["raw"].sum()

    task = Task([Layer("x", 1)], render, sample_parameters=sample_parameters)
    kernel, mask, raw = list_parameters(task, 4)
    pixels = np.uint8([[0, 255, 0], [51, 204, 0]])
    path = save_image(tmp_path / "kernel.png", np.dstack([pixels] * 3))
    np.testing.assert_allclose(kernel.decode_file(path).array, pixels / 510, atol=1e-6)
    np.testing.assert_array_equal(raw.validate(pixels), pixels)
    with pytest.raises(InputError, match="`kernel` sums to 510"):
        kernel.validate(pixels)
    for value in (1, 255):
        path = save_image(tmp_path / "mask.png", np.uint8(value * (pixels > 0)))
        np.testing.assert_array_equal(mask.decode_file(path).array, pixels > 0)
        np.testing.assert_array_equal(mask.validate(value * (pixels > 0)), pixels > 0)
    with pytest.raises(InputError, match="in training it is a mask"):
        mask.validate(pixels)


def test_every_flag_and_keyword_is_reserved():
    names = {name for x in ("apply", "evaluate") for name in COMMANDS[x].create_flags()}
    for method in (Model.evaluate, Model.draw_samples):
        parameters = inspect.signature(method).parameters.values()
        names |= {x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD}
    assert set(filter(str.isidentifier, names)) <= RESERVED_NAMES
    task = Task(
        [Layer("x", 1)], lambda x, _: x["x"], sample_parameters=lambda key, size: {"seed": 1.0}
    )
    with pytest.raises(InputError, match="'seed' has the name of a flag"):
        configuration.validate_config(custom.defaults(task))


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The directory, the Python variables and the last scores of the tutorial, at a tiny size."""
    directory, namespace = tmp_path_factory.mktemp("tutorial"), {}
    *config_blocks, blur_photo, load_model, run_export = read_code_blocks(PAGE, "python")
    train, apply, evaluate, apply_with_intervals, export = read_example_commands(PAGE)
    flags = "--config.size=32", "--config.crop=32", "--config.steps=2", "--config.unroll.steps=1"
    flags += "--config.generator.widths=(4,)", "--config.tile=64"
    with contextlib.chdir(directory):
        Path("deblur.py").write_text("\n\n".join(config_blocks))
        for seed in range(80):
            save_image(Path(f"photos/{seed}.png"), make_image(seed, 32, 32))
        save_image(Path("sharp.png"), make_image(100, 24, 28))
        assert "guess_image_psnr" in parse_scores(run_cli(*train, *TINY_FLAGS, *flags))
        exec(blur_photo, namespace)
        for command in (apply, apply_with_intervals, export):
            result = run_cli(*command)
            assert result.exit_code == 0, result.stderr
        exec(load_model + run_export, namespace)
        return directory, namespace, parse_scores(run_cli(*evaluate))


def test_the_tutorial_deblurs_a_photo(tutorial):
    directory, namespace, scores = tutorial
    result, sharp = load_image(directory / "restored/blurred.png") / 255, namespace["sharp"]
    error, input_error = (np.mean((x - sharp) ** 2) for x in (result, namespace["blurred"]))
    assert error < input_error / 2
    assert scores["image_psnr"] == pytest.approx(-10 * np.log10(error), abs=0.1)
    assert np.abs(namespace["restored"] - result).mean() < 0.01
    np.testing.assert_allclose(namespace["exported"], namespace["restored"], atol=1e-4)
    assert (namespace["half_width"] > 0).all()


def test_tiles_have_few_shapes_and_a_margin_that_matches_the_kernel(tutorial):
    saved, batches = tutorial[1]["model"].saved, []

    def record_batch(batch):
        batches.append(batch)
        return {"image": batch.images[..., ::-1] / 2 + 0.25}

    def predict(image, kernel_size):
        batches.clear()
        inputs = {"image": image, "kernel": np.eye(kernel_size) / kernel_size, "noise_std": 0}
        layers = predict_layers(saved, saved.config["task"], True, record_batch, inputs)
        return layers.concatenate()["image"]

    for shape, tile_shape in {(5, 40): (5, 32), (63, 90): (32, 32), (70, 150): (64, 64)}.items():
        # Values outside 0..1 reach the network.
        image = make_image(0, *shape) / 255 * 1.6 - 0.3
        np.testing.assert_allclose(predict(image, 7), image[..., ::-1] / 2 + 0.25, atol=1e-6)
        assert {(x.images.shape[1:3], x.margin) for x in batches} == {(tile_shape, 8)}
    assert predict(make_image(0, 9, 9, 2), 21).shape == (9, 9, 2)
    assert batches[0].margin == 16
    with pytest.raises(InputError, match=r"`image` has a mean of \d\d"):
        predict(make_image(0) * 1.0, 7)
