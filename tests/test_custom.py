"""Custom tasks, `superres`, and paired training, repeated retrieval and adaptation."""

import contextlib
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import (
    TINY_FLAGS,
    load_image,
    make_image,
    parse_scores,
    read_example_commands,
    run_cli,
    save_image,
    train_inpaint,
    train_recipe,
)
from PIL import Image

import imagine_jax
from imagine_jax.data.adversarial.batches import sample_paired_batch
from imagine_jax.data.adversarial.neighbours import TABLE_FORMAT
from imagine_jax.errors import InputError
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import configuration, custom, inpaint, runs, superres
from imagine_jax.recipes.inpaint.dataset import load_splits
from imagine_jax.retrieval import Distance
from imagine_jax.storage.archive import read_archive

CONFIG = """
from imagine_jax.imagination import Layer, Task
from imagine_jax.recipes import custom

def get_config():
    return custom.defaults(Task([Layer({name!r}, 3)], lambda layers: {render}, {keywords}))
"""


def write_config(path, render="layers['bright'] / 2", name="bright", keywords=""):
    path.write_text(CONFIG.format(render=render, name=name, keywords=keywords))
    return path


@pytest.fixture(scope="module")
def superres_workdir(photos, tmp_path_factory):
    """The run of docs/recipes/superres.md, with fewer steps."""
    directory = tmp_path_factory.mktemp("superres")
    shutil.copytree(photos, directory / "photos")
    flags = "--config.generator.patch=4", "--config.generator.widths=(32,)", "--config.tile=64"
    flags += "--config.crop=16", "--config.save_every=300", "--config.log_every=100"
    with contextlib.chdir(directory):
        scores = parse_scores(
            run_cli(
                *read_example_commands("superres.md")[0], *TINY_FLAGS, *flags, "--config.steps=300"
            )
        )
    assert scores["image_psnr"] > scores["guess_image_psnr"] + 1
    return directory / "run"


def test_the_documented_superres_commands_run(superres_workdir, monkeypatch):
    monkeypatch.chdir(superres_workdir.parent)
    save_image(Path("small.png"), make_image(0, 12, 12))
    _, apply = read_example_commands("superres.md")
    assert run_cli(*apply).exit_code == 0
    assert load_image("large/small.png").shape == (48, 48, 3)


@pytest.mark.parametrize("shape", [(1, 1, 3), (37, 53, 1), (5, 70, 4), (9, 5, 2)])
def test_superres_upsamples_any_image_and_keeps_its_channels(superres_workdir, shape):
    image = np.float32(make_image(0, *shape) / 255) / 2 + 0.25
    result = imagine_jax.load(superres_workdir)(image=image)["image"]
    height, width, channels = shape
    assert result.shape == (4 * height, 4 * width, channels)
    blocks = result.reshape(height, 4, width, 4, channels).mean(axis=(1, 3))
    assert np.abs(blocks - image).mean() < 0.02


def test_superres_ignores_hidden_colours_and_rejects_an_oversized_result(
    superres_workdir, tmp_path
):
    alpha = 255 * np.tri(12, dtype=np.uint8)[..., None]
    for hidden in (0, 255):
        save_image(
            tmp_path / f"{hidden}.png",
            np.dstack([np.where(alpha, make_image(0, 12, 12), hidden), alpha]),
        )
    Image.new("L", (8000, 7900)).save(tmp_path / "large.png")
    (error,) = run_cli("apply", superres_workdir, tmp_path, f"--out={tmp_path / 'out'}").errors
    assert "large.png: 8000x7900 would give a result over the limit of 1000" in error
    np.testing.assert_array_equal(*(load_image(tmp_path / "out" / f"{n}.png") for n in (0, 255)))


def test_a_file_is_written_in_chunks_with_bounded_memory(superres_workdir, tmp_path):
    pixels = make_image(0, 1600, 48)
    expected = imagine_jax.load(superres_workdir)(image=pixels / np.float32(255))["image"]
    command = (
        "apply",
        superres_workdir,
        save_image(tmp_path / "a.png", pixels),
        f"--out={tmp_path / 'out'}",
    )
    assert run_cli(*command).exit_code == 0  # Exclude imports and compilation from the peak.
    tracemalloc.start()
    result, (_, peak) = run_cli(*command), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.exit_code == 0
    assert peak < expected.nbytes / 2
    np.testing.assert_array_equal(load_image(tmp_path / "out" / "a.png"), np.rint(255 * expected))


def test_adaptation_reduces_the_reconstruction_error_and_keeps_no_state(superres_workdir):
    image, other = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
    unadapted, adapted = (
        imagine_jax.load(superres_workdir),
        imagine_jax.load(superres_workdir, adapt=30),
    )
    first = adapted(image=image)
    errors = [
        np.mean((imagine_jax.renderers.downsample(layers) - image) ** 2)
        for layers in (first, unadapted(image=image))
    ]
    assert errors[0] < 0.99 * errors[1]
    adapted(image=other)
    np.testing.assert_array_equal(adapted(image=image)["image"], first["image"])


def test_evaluate_scores_labelled_files_on_their_opaque_pixels(superres_workdir, tmp_path):
    model, is_opaque = imagine_jax.load(superres_workdir), np.tri(16, dtype=bool)
    truth, pixels = make_image(0), make_image(0)[1::4, 1::4]
    inputs = save_image(tmp_path / "inputs" / "a.png", pixels).parent
    path = save_image(tmp_path / "truth" / "a.png", np.dstack([truth, 255 * np.uint8(is_opaque)]))
    scores, image = model.evaluate(inputs=inputs, truth=path.parent), pixels / np.float32(255)
    bicubic = np.dstack([Image.fromarray(x).resize((16, 16)) for x in np.moveaxis(image, -1, 0)])
    for prefix, layer in (("", model(image=image)["image"]), ("guess_", bicubic.clip(0, 1))):
        expected = -10 * np.log10(np.mean((layer - truth / 255)[is_opaque] ** 2))
        assert scores[f"{prefix}image_psnr"] == pytest.approx(expected, abs=1e-3)

    save_image(path, pixels)
    with pytest.raises(InputError, match=r"a\.png is 4x4, but the result of .* is 16x16"):
        model.evaluate(inputs=inputs, truth=path.parent)


def test_a_model_runs_no_code_until_its_config_is_named(photos, tmp_path):
    path = write_config(
        tmp_path / "dim.py", keywords="guess=lambda observation: {'bright': 2 * observation.image}"
    )
    training_scores = parse_scores(
        train_recipe(path, tmp_path / "run", steps=1, memory__bright=photos)
    )
    dim = save_image(tmp_path / "dim.png", make_image(99) // 2)
    command = "apply", tmp_path / "run", dim, f"--out={tmp_path / 'out'}"
    for arguments in (command, ("evaluate", tmp_path / "run")):
        (error,) = run_cli(*arguments).errors
        assert "add --config=FILE.py" in error
    assert run_cli(*command, f"--config={path}").exit_code == 0
    np.testing.assert_allclose(load_image(tmp_path / "out" / "dim.png"), make_image(99), atol=8)
    assert parse_scores(run_cli("evaluate", tmp_path / "run", "--config", path)) == training_scores

    path.write_text(path.read_text().replace("/ 2", "/ 2.01"))
    assert "render is not what" in run_cli(*command, f"--config={path}").errors[0]
    resumed = train_recipe(path, tmp_path / "run", steps=1, memory__bright=photos)
    assert "different run (task.probes" in resumed.errors[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"render": "layers['brite']"}, "render fails under jax.jit (KeyError: brite)"),
        ({"render": "layers['bright'][::2, ::2]"}, "set the task's scale"),
        ({"render": "layers['bright'][..., 0]"}, "it must give (48, 48, 1 to 4 channels)"),
        ({"render": "(layers['bright'] - 1) ** 0.5"}, "NaN"),
        ({"render": "255 * layers['bright']"}, "values from 0 to 1"),
        ({"keywords": "guess=lambda observation: observation.image"}, "guess must give"),
        (
            {"keywords": "features=lambda observation: observation.image[..., 0]"},
            "features must be one array",
        ),
        ({"keywords": "refine=lambda layers, observation: layers"}, "refine must give two things"),
        ({"name": "values"}, "rename values"),
        ({"name": "../bright"}, "letters, digits"),
    ],
)
def test_an_invalid_task_prints_a_one_line_error(photos, tmp_path, overrides, message):
    path = write_config(tmp_path / "task.py", **overrides)
    (error,) = train_recipe(path, tmp_path / "run", memory__bright=photos).errors
    assert message in error


def test_pretraining_learns_from_pairs_rather_than_the_renderer(photos, tmp_path):
    for seed in range(100, 108):
        save_image(tmp_path / "inputs" / f"{seed}.png", make_image(seed))
        save_image(tmp_path / "truth" / f"{seed}.png", 255 - make_image(seed))
    pairs = {"pairs__inputs": tmp_path / "inputs", "pairs__bright": tmp_path / "truth"}
    flags = "--config.save_every=800", "--config.log_every=100", "--config.generator.widths=(16,)"
    path, workdir = write_config(tmp_path / "task.py"), tmp_path / "run"
    result = train_recipe(
        path, workdir, *flags, steps=800, pretrain_steps=800, memory__bright=photos, **pairs
    )
    assert "imitation=" in result.stderr
    assert "rehearsal=" not in result.stderr
    image = np.float32(make_image(500) / 255)
    assert np.abs(imagine_jax.load(workdir)(image=image)["bright"] - (1 - image)).mean() < 0.08

    save_image(tmp_path / "truth" / "100.png", make_image(0, 8, 8))
    (error,) = train_recipe(path, tmp_path / "other", memory__bright=photos, **pairs).errors
    assert "100.png is 16x16 but" in error
    (error,) = train_recipe(path, workdir, memory__bright=photos, pairs__inputs=photos).errors
    assert "add --config.pairs.bright" in error


def test_a_run_resumes_exactly_through_pretraining_and_repeated_retrieval(photos, tmp_path):
    for seed in range(100, 103):
        save_image(tmp_path / "inputs" / f"{seed}.png", make_image(seed))
        save_image(tmp_path / "truth" / f"{seed}.png", make_image(seed))
    hole = save_image(tmp_path / "hole.png", np.tri(16, k=-9, dtype=bool))
    flags = [
        f"--config.pairs.{k}={v}" for k, v in (("inputs", tmp_path / "inputs"), ("holes", hole))
    ]
    flags += [f"--config.pairs.image={tmp_path / 'truth'}", "--config.pretrain_steps=2"]
    flags += ["--config.retrieval.again_every=3", "--config.noise.deviation=0.1"]
    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"
    assert train_inpaint(photos, uninterrupted, *flags, steps=5).exit_code == 0
    shutil.copytree(uninterrupted, interrupted)
    shutil.rmtree(interrupted / "checkpoints" / "5")
    (interrupted / "model.npz").unlink()
    resumed = train_inpaint(photos, interrupted, *flags, steps=5)
    assert resumed.exit_code == 0
    assert "Resuming from step 4" in resumed.stderr
    np.testing.assert_equal(
        *(imagine_jax.load(x).saved.arrays for x in (uninterrupted, interrupted))
    )
    first, second = (
        read_archive(uninterrupted / "neighbours" / name, TABLE_FORMAT)[1]["distances"]
        for name in ("image.npz", "image.3.npz")
    )
    assert (second > first).all()  # The imagined pixels count too.


def test_a_held_out_memory_is_excluded_from_inputs_and_pairs(photos, tmp_path):
    small = shutil.copytree(photos, tmp_path / "small")
    for path in small.iterdir():
        Image.open(path).resize((4, 4)).save(path)
    config = configuration.load_config("superres")
    config.update(inputs=str(small), pairs={"inputs": str(small), "image": str(photos)})
    config.memory.image = str(photos)
    problem, identity, _ = load_dataset(config).load_training_data()
    assert len(problem.pairs) == len(problem.inputs) == len(problem.memory["image"]) < 24
    assert not identity.train_ids & identity.evaluation_ids

    config.pairs.inputs = str(shutil.copytree(photos, tmp_path / "large"))
    with pytest.raises(InputError, match="at 4 times"):
        runs.retrieve(config, tmp_path / "run")


def test_a_copy_of_superres_trains_with_another_factor(photos, tmp_path):
    path = tmp_path / "double.py"
    path.write_text(Path(superres.__file__).read_text().replace("FACTOR = 4", "FACTOR = 2"))
    assert train_recipe(path, tmp_path / "run", steps=1, memory__image=photos).exit_code == 0
    model = imagine_jax.load(tmp_path / "run")
    assert model(image=np.zeros((5, 7, 3)))["image"].shape == (10, 14, 3)


def make_config(task, **paths):
    config = custom.defaults(task)
    config.update_from_flattened_dict({k.replace("__", "."): str(v) for k, v in paths.items()})
    return config


def load_dataset(config):
    return imagine_jax.recipes.get_config_recipe(config).load_dataset(config, None)


def test_stub_tasks_compare_equal_so_they_compile_once():
    stored_config = configuration.serialise_config(custom.defaults(superres.TASK))
    first, second = (
        imagine_jax.recipes.get_config_recipe(stored_config).build_predictor.keywords
        for _ in range(2)
    )
    assert first["task"] == second["task"]


def test_equal_pixels_share_a_group_regardless_of_file_names(photos, tmp_path):
    for seed in range(24):
        save_image(tmp_path / "b" / f"{seed}.png", make_image(100 + seed))
        save_image(tmp_path / "inputs" / f"{(seed + 5) % 24}.png", make_image(100 + seed))
    mean_colour = Distance("mean", lambda images: images.mean(axis=(1, 2)))
    task = Task([Layer("a", 3), Layer("b", 3, mean_colour)], lambda x: (x["a"] + x["b"]) / 2)
    config = make_config(
        task, memory__a=photos, memory__b=tmp_path / "b", inputs=tmp_path / "inputs"
    )
    dataset = load_dataset(config)
    inputs = dataset.load_training_data().arrays.inputs
    held_out = {image.tobytes() for image in dataset.evaluation["b"]["image"]}
    assert not held_out & {image.tobytes() for image in inputs["image"]}
    _, path = runs.retrieve(config, tmp_path / "run")
    assert read_archive(path, TABLE_FORMAT)[1]["distances"].min() > 0


def test_pairs_of_an_asymmetric_renderer_are_not_flipped(photos, tmp_path):
    for seed in range(100, 104):
        save_image(tmp_path / "truth" / f"{seed}.png", make_image(seed))
        save_image(tmp_path / "inputs" / f"{seed}.png", np.roll(make_image(seed), 3, axis=1))
    task = Task([Layer("a", 3)], lambda x: jax.numpy.roll(x["a"], 3, axis=1))
    pairs = {"pairs__inputs": tmp_path / "inputs", "pairs__a": tmp_path / "truth"}
    config = make_config(task, memory__a=photos, **pairs)
    problem = load_dataset(config).load_training_data().arrays
    arrays = {name: problem.pairs[name][:] for name in ("image", "visible", "truth_a")}
    batch = jax.jit(partial(sample_paired_batch, problem, config))(arrays, jax.random.key(0))
    assert not problem.is_symmetric
    np.testing.assert_array_equal(jax.vmap(task.render)(batch.retrieved), batch.inputs.image)


def test_colours_under_transparency_are_not_learned(tmp_path):
    alpha = 255 * np.tri(16, dtype=np.uint8)[..., None]
    for seed in range(4):
        colours = np.where(alpha, make_image(seed) // 2, 255)
        save_image(tmp_path / f"{seed}.png", np.dstack([colours, alpha]))
    dataset = load_dataset(make_config(superres.TASK, memory__image=tmp_path))
    config = inpaint.defaults()
    config.memory.image = str(tmp_path)
    for memory in (dataset.train["image"], load_splits(config).memory):
        assert np.max(memory["image"]) < 128
