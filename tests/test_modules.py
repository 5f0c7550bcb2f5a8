"""A user's Flax modules in the priors, and the samples of a stochastic generator."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import (
    TINY_FLAGS,
    assert_same_model,
    load_image,
    make_hole_mask,
    make_image,
    parse_scores,
    read_code_blocks,
    read_example_commands,
    run_cli,
    save_image,
    write_file,
)
from flax import linen as nn
from numpy.testing import assert_allclose, assert_array_equal

import imagine_jax
from imagine_jax import recipes
from imagine_jax.errors import InputError
from imagine_jax.imagination import Layer, Task
from imagine_jax.imagination.task import observe_fully
from imagine_jax.inference import tiling
from imagine_jax.inference.adversarial.generator import build_generator
from imagine_jax.recipes import configuration, custom, inpaint, runs
from imagine_jax.storage.saved_model import SavedModel, flatten_arrays, read_model, write_model

(SOURCE,) = read_code_blocks("networks.md", "python")
IMAGE, HOLE = np.float32(make_image(100) / 255), make_hole_mask()
TRAIN_FLAGS = *TINY_FLAGS, "--config.steps=4", "--config.save_every=2", "--config.task.guess=False"


class Function(nn.Module):
    """A module whose `__call__` is `function(self, x, train)`."""

    function: object

    @nn.compact
    def __call__(self, x, train):
        return self.function(self, x, train)


class ZeroGainNet(nn.Module):
    """Its noise is invisible with the initial parameters, and its list makes it unhashable."""

    channel_counts: list

    @nn.compact
    def __call__(self, x, train):
        gain = self.param("gain", nn.initializers.zeros, (1, 1, 1))
        x += gain * jax.random.normal(self.make_rng("noise"), x.shape)
        return [nn.Dense(count)(x) for count in self.channel_counts]


class WithoutTrain(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x)


def train_example(directory, workdir, command="train"):
    flags = f"--config.memory.image={directory / 'photos'}", f"--workdir={workdir}"
    return run_cli(command, directory / "networks.py", *flags, *TRAIN_FLAGS)


@pytest.fixture(scope="module")
def example(photos, tmp_path_factory):
    """A directory with the files of the manual's example, and its run of four steps."""
    directory = tmp_path_factory.mktemp("networks")
    write_file(directory / "networks.py", SOURCE)
    shutil.copytree(photos, directory / "photos")
    save_image(directory / "damaged.png", make_image(100))
    save_image(directory / "hole.png", HOLE)
    train = read_example_commands("networks.md")[0]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        parse_scores(run_cli(*train, *TRAIN_FLAGS))
    return directory


def test_the_example_trains_its_modules_and_runs_every_command(example, monkeypatch):
    monkeypatch.chdir(example)
    arrays = read_model(example / "run/model.npz").arrays
    assert arrays["params/unet/module/noise_gain"] != 1
    assert arrays["batch_stats/unet/module/BatchNorm_0/mean"].all()
    _, apply, evaluate, export = read_example_commands("networks.md")
    assert run_cli(*apply).exit_code == run_cli(*export).exit_code == 0
    assert "hole_psnr" in parse_scores(run_cli(*evaluate))
    assert "'NoisyNet'" in run_cli("list", "networks.py").stdout

    model = imagine_jax.load("run", config="networks.py")
    samples = model.draw_samples(3, 0, image=IMAGE, hole=HOLE)["image"]
    for index, sample in enumerate(samples):
        assert_allclose(load_image(f"filled/damaged.sample_{index}.png"), 255 * sample, atol=0.501)
        assert np.abs(sample - samples[index - 1])[HOLE].mean() > 0.01
    assert_array_equal(model(image=IMAGE, hole=HOLE)["image"], samples[0])

    exported = jax.export.deserialize(bytearray((example / "model.jax").read_bytes()))
    inputs = {"image": np.stack([IMAGE, 1 - IMAGE]), "hole": np.stack([HOLE, HOLE[::-1]])}
    for batch in (inputs, {name: x[1:] for name, x in inputs.items()}):
        assert_allclose(exported.call(**batch)["image"], model(**batch)["image"], atol=1e-4)

    adapted = imagine_jax.load("run", adapt=2, config="networks.py")(image=IMAGE, hole=HOLE)
    assert 0 < np.abs(adapted["image"] - samples[0]).max() < 0.01


def test_a_resumed_run_equals_an_uninterrupted_one(example, tmp_path):
    shutil.copytree(example / "run", tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints/4")
    (tmp_path / "model.npz").unlink()
    assert "Neighbour table" in train_example(example, tmp_path, "retrieve").stdout
    assert "Resuming from step 2" in train_example(example, tmp_path).stderr
    assert_same_model(tmp_path, example / "run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nn.relu(", "nn.tanh(", "generator_module's output is not what"),
        ("NoisyNet()", "NoisyNet(8)", "generator_module's variable_tree is not what"),
        ("= NoisyNet()", "= None", "needs your Module in config.generator_module"),
    ],
)
def test_a_changed_module_is_rejected(example, tmp_path, old, new, message):
    path = write_file(tmp_path / "networks.py", SOURCE.replace(old, new))
    (error,) = run_cli("evaluate", example / "run", f"--config={path}").errors
    assert message in error
    (tmp_path / "photos").symlink_to(example / "photos")
    (error,) = train_example(tmp_path, example / "run").errors
    assert "holds a different run (generator_module." in error


def test_a_missing_or_added_module_is_rejected(example, workdir):
    with pytest.raises(InputError, match=r"config\.generator_module.*add --config=FILE\.py"):
        imagine_jax.load(example / "run")
    with pytest.raises(InputError, match=r"trained without config\.generator_module"):
        imagine_jax.load(workdir, config=example / "networks.py")


def test_a_discriminator_is_needed_only_for_adaptation(example, workdir, tmp_path):
    saved = read_model(workdir / "model.npz")
    signature = read_model(example / "run/model.npz").config["discriminator_module"]
    config = {**saved.config, "discriminator_module": signature}
    write_model(tmp_path / "model.npz", saved._replace(config=config))
    actual, expected = (imagine_jax.load(x)(image=IMAGE, hole=HOLE) for x in (tmp_path, workdir))
    assert_array_equal(actual["image"], expected["image"])
    with pytest.raises(InputError, match=r"config\.discriminator_module.*add --config"):
        imagine_jax.load(tmp_path, adapt=1)


def apply_dense(module, x, train):
    return nn.Dense(3)(x)


def count_calls(module, x, train):
    return nn.Dense(3)(x) + module.variable("counts", "calls", jnp.zeros, ()).value


@pytest.mark.parametrize(
    ("key", "module", "message"),
    [
        ("generator", WithoutTrain, "is the class WithoutTrain; assign an instance"),
        ("generator", apply_dense, "has type function"),
        ("generator", WithoutTrain(), "unexpected keyword argument 'train'"),
        ("generator", Function(lambda _, x, __: nn.Dense(2)(x)), r"shape \(2, 64, 64, 3\)"),
        ("generator", Function(lambda _, x, __: {"image": x}), r"returns \['dict'\]"),
        ("generator", Function(lambda _, x, __: x[..., :3]), "no parameters"),
        ("generator", Function(count_calls), "collection 'counts'"),
        ("generator", Function(lambda _, x, __: nn.Dense(3, param_dtype="f2")(x)), "float32"),
        ("discriminator", Function(lambda _, x, __: nn.Dense(1)(x).mean()), r"\(2, \.\.\.\)"),
    ],
)
def test_an_invalid_module_is_rejected_before_the_data_is_read(key, module, message, tmp_path):
    config = inpaint.defaults()
    config.task.guess = False
    config[f"{key}_module"] = module
    with pytest.raises(InputError, match=f"config.{key}_module .*{message}") as error_info:
        runs.train(config, tmp_path / "run")
    assert "\n" not in str(error_info.value)
    assert not (tmp_path / "run").exists()


def test_an_unused_module_is_rejected():
    config = inpaint.defaults()
    config.discriminator_module, config.loss.adversarial = Function(apply_dense), 0.0
    with pytest.raises(InputError, match=r"unused, since --config\.loss\.adversarial is 0"):
        configuration.validate_config(config)
    config = recipes.get_recipe("layers").defaults()
    config.generator_module = Function(apply_dense)
    with pytest.raises(InputError, match="generator_module has no effect with a backbone"):
        configuration.serialise_config(config)


@pytest.mark.parametrize(
    ("recipe", "channel_count"), [("inpaint", 1), ("intrinsic", 4), ("layers", 7), ("superres", 3)]
)
def test_every_prior_takes_a_module_whose_training_dropout_is_not_stochastic(recipe, channel_count):
    def apply_dropout(module, x, train):
        return nn.Dropout(0.5, deterministic=not train)(nn.Dense(channel_count)(x))

    config = recipes.get_recipe(recipe).defaults()
    config.update(crop=8, generator_module=Function(apply_dropout))
    config.update({"backbone": "none"} if recipe == "layers" else {})
    scaled = configuration.scale_config(config, 2, {"bfloat16": True})
    assert scaled.generator_module is config.generator_module
    signature = configuration.serialise_config(scaled)["generator_module"]
    assert (sum(signature["output_channels"]), signature["is_stochastic"]) == (channel_count, False)


def test_a_deterministic_model_says_how_to_draw_samples(workdir):
    with pytest.raises(InputError, match=r'config\.generator_module that draws from .*"noise"'):
        imagine_jax.load(workdir).draw_samples(2, 0, image=IMAGE, hole=HOLE)


def write_random_model(config, directory, **metadata):
    """Save a model of the custom `config` with random weights, and return its loaded form."""
    config.update(size=16, crop=16, tile=0)
    task, key, rng = config.task, jax.random.key(0), np.random.default_rng(0)

    def initialise_generator():
        layers = {x.name: jnp.zeros((16, 16, x.channels)) for x in task.layers}
        parameters = task.draw_parameters(key, (16, 16))
        example = observe_fully(task.measure(key, layers, parameters)), parameters
        batch = jax.tree.map(lambda x: x[None], example)
        return build_generator(config, task).init(key, *batch, (16, 16))

    shapes = jax.eval_shape(initialise_generator)
    arrays = flatten_arrays(
        jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("f4"), shapes)
    )
    metadata = {"channels": 3, "side": 16, "size": 16, "local": True, "margin": 0, **metadata}
    saved = SavedModel(configuration.serialise_config(config), metadata, arrays)
    write_model(directory / "model.npz", saved)
    return imagine_jax.load(directory, config=config)


def get_config():
    """Return the config of a stochastic model with an image layer and a layer in another unit."""

    def render(layers, parameters):
        return parameters["gain"] * layers["paint"] + layers["flow"][..., :3] / 100

    def sample_parameters(key, size):
        return {"gain": jax.random.uniform(key, minval=0.5, maxval=1.0)}

    def guess(observation, parameters):
        return {"paint": observation.image / parameters["gain"]}

    layers = Layer("paint", 3), Layer("flow", 5, value_range=(-10, 10))
    config = custom.defaults(Task(layers, render, guess, sample_parameters=sample_parameters))
    config.unroll.steps, config.loss.reconstruction = 0, 1.0
    config.adapt.learning_rate = 0.01
    config.generator_module = ZeroGainNet([3, 5])
    return config


@pytest.fixture(scope="module")
def stochastic_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stochastic")
    config = get_config()
    return directory, config, write_random_model(config, directory)


def test_a_sample_depends_only_on_its_seed_and_index(stochastic_run, monkeypatch):
    *_, model = stochastic_run
    inputs = {"image": np.float32(make_image(0, 16, 40) / 255), "gain": 0.7}
    samples = model.draw_samples(3, 5, **inputs)["flow"]
    assert np.abs(samples[1] - samples[2]).mean() > 0.1
    assert np.abs(samples[0] - model.draw_samples(1, 6, **inputs)["flow"]).mean() > 0.1
    monkeypatch.setattr(tiling, "_MAX_BATCH_SIZE", 2)
    assert_allclose(model.draw_samples(2, 5, **inputs)["flow"], samples[:2], atol=1e-4)


def test_apply_writes_the_samples_and_the_deviation_of_each_output(stochastic_run, tmp_path):
    directory, _, model = stochastic_run
    flags = f"--config={__file__}", "--gain=0.7", "--samples=3", "--seed=5", f"--out={tmp_path}/out"
    result = run_cli("apply", directory, save_image(tmp_path / "a.png", make_image(100)), *flags)
    assert result.exit_code == 0, result.stderr
    samples = model.draw_samples(3, 5, image=IMAGE, gain=0.7)
    paint, flow = samples["paint"], samples["flow"]
    assert_allclose(load_image(tmp_path / "out/a.paint.sample_2.png"), 255 * paint[2], atol=0.501)
    assert_allclose(np.load(tmp_path / "out/a.flow.sample_1.npy"), flow[1], atol=1e-5)
    deviation = np.sqrt(paint.var(axis=0).mean(axis=-1, keepdims=True))
    assert_allclose(load_image(tmp_path / "out/a.paint.deviation.png"), 255 * deviation, atol=0.501)
    assert_allclose(np.load(tmp_path / "out/a.flow.deviation.npy"), flow.std(axis=0), atol=1e-4)


def test_adaptation_fits_the_input_with_its_parameters(stochastic_run):
    directory, config, model = stochastic_run

    def compute_error(model):
        layers = model(image=IMAGE, gain=0.6)
        return np.mean((config.task.render(layers, {"gain": 0.6}) - IMAGE) ** 2)

    assert compute_error(imagine_jax.load(directory, 20, config)) < 0.7 * compute_error(model)


def test_an_unrolled_generator_rejects_adaptation():
    config = get_config()
    config.unroll.steps = config.adapt.steps = 1
    with pytest.raises(InputError, match="an unrolled generator cannot adapt"):
        configuration.validate_config(config)


def test_a_batch_equals_single_calls_with_batched_or_shared_parameters(stochastic_run):
    *_, model = stochastic_run
    images, gains = np.stack([IMAGE, 1 - IMAGE, IMAGE[::-1]]), np.array([0.5, 0.7, 0.9])
    batched, shared = (model(image=images, gain=gain) for gain in (gains, gains[1]))
    for index, image in enumerate(images):
        for name, expected in model(image=image, gain=gains[index]).items():
            assert_array_equal(batched[name][index], expected, strict=True)
        assert_array_equal(shared["paint"][index], model(image=image, gain=gains[1])["paint"])
    assert not np.array_equal(batched["paint"], shared["paint"])


def test_an_untrained_model_takes_a_batch_with_masks_or_a_shared_box():
    config = inpaint.defaults()
    config.texture.enabled = False
    model, images = imagine_jax.untrained(config), np.stack([IMAGE, 1 - IMAGE])
    holes, box = np.stack([HOLE, HOLE[::-1]]), (1, 2, 7, 9)
    for batch, single in (({"hole": holes}, {"hole": holes[1]}), ({"box": box}, {"box": box})):
        expected = model(image=images[1], **single)["image"]
        assert_array_equal(model(image=images, **batch)["image"][1], expected)
        assert not np.array_equal(expected, images[1])


@pytest.mark.parametrize(
    ("method", "images", "holes", "message"),
    [
        ("__call__", [IMAGE] * 2, [HOLE] * 3, r"a batch of 2, but `hole` has shape \(3, 16, 16\)"),
        ("__call__", np.zeros((0, 16, 16, 3)), HOLE, "empty batch"),
        ("__call__", [255 * IMAGE], HOLE, "example 0 of the batch: the image has the range"),
        ("strips", [IMAGE], HOLE, "call `strips` on each example"),
    ],
)
def test_an_invalid_batch_is_rejected(method, images, holes, message):
    with pytest.raises(InputError, match=message):
        getattr(imagine_jax.untrained(inpaint.defaults()), method)(image=images, hole=holes)
