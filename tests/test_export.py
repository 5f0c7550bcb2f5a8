"""Exported programs and streamed outputs, compared with the complete outputs of `load`."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from conftest import ROOT, make_image, read_directory, run_cli
from test_modules import write_random_model

import imagine_jax
from imagine_jax import recipes
from imagine_jax.errors import InputError
from imagine_jax.imagination import Layer, Observation, Task
from imagine_jax.imagination.figure_ground import build_figure_ground_task
from imagine_jax.imagination.inpainting import build_inpainting_task
from imagine_jax.imagination.intrinsic import build_intrinsic_task
from imagine_jax.imagination.task import simulate_measurements
from imagine_jax.inference import streaming
from imagine_jax.inference.adversarial.generator import build_generator
from imagine_jax.recipes import configuration, custom, superres
from imagine_jax.recipes.export import export
from imagine_jax.recipes.model import Model
from imagine_jax.storage.saved_model import SavedModel

pytestmark = pytest.mark.usefixtures("full_precision")

TASKS = {
    "inpaint": build_inpainting_task(3),
    "intrinsic": build_intrinsic_task(),
    "layers": build_figure_ground_task(),
    "superres": superres.TASK,
    "custom": Task([Layer("paint", 3), Layer("light", 1)], lambda x: x["paint"] * x["light"]),
}


def build_random_model(name, task=None):
    """Random weights, unlike those of a short run, make every pixel depend on its tile."""
    task = task or TASKS[name]
    config = custom.defaults(task) if name == "custom" else recipes.get_recipe(name).defaults()
    config.update(size=32, crop=16, **({"tile": 0} if "tile" in config else {}))
    if "backbone" in config:
        config.backbone = "none"
    for network in {"generator", "refiner"} & {*config}:
        config[network].update(widths=(8,), blocks=0)
    observation = Observation(np.zeros((1, 16, 16, 3), "f4"), np.ones((1, 16, 16, 1), bool))
    shapes = jax.eval_shape(build_generator(config, task).init, jax.random.key(0), observation)
    rng = np.random.default_rng(0)
    arrays = {
        "/".join(key.key for key in path): np.float32(rng.normal(0, 0.08, leaf.shape))
        for path, leaf in jax.tree.leaves_with_path(shapes)
    }
    metadata = {"channels": 3, **({"size": 32} if name == "inpaint" else {"side": 16})}
    return Model(
        recipes.get_config_recipe(config),
        SavedModel(config=config.to_dict(), metadata=metadata, arrays=arrays),
    )


@pytest.fixture(scope="module")
def models():
    return {name: build_random_model(name) for name in TASKS}


def make_float_image(height, width, channels):
    image = np.float32(make_image(0, height, width, channels) / 255)
    if channels in (2, 4):
        image[: height // 3, : width // 2, -1] = 0
    return image


def assert_outputs_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, layer in expected.items():
        np.testing.assert_allclose(actual[name], layer, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("intrinsic", (37, 53, 3)),
        ("layers", (37, 53, 3)),
        ("superres", (37, 53, 4)),
        ("custom", (5, 41, 1)),
    ],
)
def test_an_export_matches_load(models, name, shape):
    exported = jax.export.deserialize(bytearray(export(models[name], shape[:2], shape[2])))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    for image in (make_float_image(*shape), np.zeros(shape, np.float32)):
        assert_outputs_close(exported.call(image=image), models[name](image=image), 1e-4)


def test_one_export_fills_any_hole(models):
    exported = jax.export.deserialize(bytearray(export(models["inpaint"], (37, 53), channels=4)))
    empty, corner, scattered, deep, full = holes = np.zeros((5, 37, 53), bool)
    corner[-3:, -5:] = scattered[3:5, 9:12] = scattered[30, 44] = deep[2:33, 7:] = full[:] = True
    assert not empty.any()
    for hole in holes:
        image = make_float_image(37, 53, 4)
        image[hole, :3] = np.nan
        actual = exported.call(image=image, hole=hole)
        assert_outputs_close(actual, models["inpaint"](image=image, hole=hole), 1e-4)
        np.testing.assert_array_equal(actual["image"][~hole], image[~hole])
        assert np.isfinite(actual["image"]).all()


def test_an_optional_input_is_exported_on_request(models):
    content = export(models["intrinsic"], optional=["valid"])
    inputs = {"image": make_float_image(32, 32, 3), "valid": np.tri(32, dtype=bool)}
    actual = jax.export.deserialize(bytearray(content)).call(**inputs)
    assert_outputs_close(actual, models["intrinsic"](**inputs), 1e-4)


def test_a_batched_export_of_a_complex_measurement_matches_load(tmp_path):
    config = configuration.load_config(str(ROOT / "configs/mri_bsds.py"))
    config.unroll.steps = 1
    config.generator.update(widths=(4,), blocks=0)
    model = write_random_model(config, tmp_path, channels=1, local=False)
    exported = jax.export.deserialize(bytearray(export(model, batch=True)))
    assert {str(x.shape[0]) for x in (*exported.in_avals, *exported.out_avals)} == {"batch"}
    layers = {"image": np.float32([make_image(seed, channels=1) for seed in range(3)]) / 255}
    simulate = jax.jit(simulate_measurements, static_argnums=0)
    kspace, parameters = jax.device_get(simulate(config.task, jax.random.key(0), layers))
    for batch_size in (1, 3):
        inputs = {name: x[:batch_size] for name, x in {"kspace": kspace, **parameters}.items()}
        assert_outputs_close(exported.call(**inputs), model(**inputs), 1e-4)
    with pytest.raises(InputError, match="leave out --channels"):
        export(model, channels=2)


def test_a_file_neither_grows_with_the_image_nor_holds_source_paths(models):
    small, large = (export(models["superres"], size) for size in ((37, 53), (2000, 3000)))
    assert len(large) < 1.05 * len(small)
    assert str(ROOT).encode() not in small


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (0, 5)}, "5x0"),
        ({"size": (10000, 20000)}, "150 megapixels"),
        ({"size": (8000, 8000)}, "result over the limit"),
        ({"channels": 5}, "5 channels"),
        ({"optional": ["valid"]}, "optional inputs"),
    ],
)
def test_invalid_options_are_rejected(models, options, message):
    with pytest.raises(InputError, match=message):
        export(models["superres"], **options)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--size=53", "WIDTHxHEIGHT"), ("--out={run}/.lock", "no earlier export")],
)
def test_the_command_rejects_an_invalid_size_and_a_user_file(workdir, flag, message):
    before = read_directory(workdir)
    result = run_cli("export", workdir, f"--out={workdir / 'new'}", flag.format(run=workdir))
    assert message in result.errors[0]
    assert read_directory(workdir) == before


def test_adaptation_and_callbacks_are_rejected(workdir):
    def guess(observation):
        return {
            "a": jax.pure_callback(
                np.sqrt, observation.image, observation.image, vmap_method="sequential"
            )
        }

    callback_model = build_random_model("custom", Task([Layer("a", 3)], lambda x: x["a"], guess))
    for model, message in (
        (imagine_jax.load(workdir, 2), "--adapt=0"),
        (callback_model, "callbacks"),
    ):
        with pytest.raises(InputError, match=message) as error_info:
            export(model)
        assert "\n" not in str(error_info.value)


def test_the_example_runs_without_this_package(workdir, tmp_path):
    model = imagine_jax.load(workdir)
    for size in ("8x8", "53x37"):
        result = run_cli("export", workdir, f"--out={tmp_path / 'model.jax'}", f"--size={size}")
        assert result.exit_code == 0
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/how-to/export.md").read_text(), re.DOTALL
    )
    block_imports = "import sys; sys.modules.update(imagine_jax=None, flax=None)"
    save_arrays = "np.savez('arrays', image=image, hole=hole, filled=filled)"
    subprocess.run(
        [sys.executable, "-c", f"{block_imports}\n{code}{save_arrays}"], cwd=tmp_path, check=True
    )
    with np.load(tmp_path / "arrays.npz") as arrays:
        assert_outputs_close(
            {"image": arrays["filled"]}, model(image=arrays["image"], hole=arrays["hole"]), 1e-4
        )


@pytest.mark.parametrize("name", ["intrinsic", "layers", "superres"])
def test_chunks_leave_no_seams(models, monkeypatch, name):
    image = make_float_image(37, 53, 4)
    expected = models[name](image=image)
    monkeypatch.setattr(streaming, "_CHUNK_PIXELS", 300)
    assert max(rows.stop - rows.start for rows, _ in models[name].strips(image=image).parts) < 7
    assert_outputs_close(models[name](image=image), expected, 1e-4)
