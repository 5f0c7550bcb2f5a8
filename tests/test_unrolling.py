"""Data consistency, the first guess and the unrolled generator, against dense linear algebra."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.fft
import scipy.ndimage
from numpy.testing import assert_allclose

from imagine_jax import noise, renderers
from imagine_jax.errors import InputError
from imagine_jax.imagination import (
    Batch,
    Generator,
    Layer,
    LossWeights,
    ShrinkageNet,
    Task,
    Trainer,
    Unrolling,
)
from imagine_jax.imagination.consistency import build_problem, enforce_consistency
from imagine_jax.imagination.shrinkage import shrink_blocks, transform_blocks
from imagine_jax.imagination.task import observe_fully
from imagine_jax.inference.adversarial.wrapping import predict_with_wrapping
from imagine_jax.inference.streaming import ChunkStream
from imagine_jax.nets import UNet
from imagine_jax.recipes import configuration, custom

KEY = jax.random.key(0)
GREY = (Layer("a", 1),)
RNG = np.random.default_rng(0)
KERNEL = np.float32([[0, 0.3, 0.1], [0.2, 0.3, 0], [0, 0, 0.1]])
MATRIX = np.complex64(RNG.normal(size=(20, 48)) + 1j * RNG.normal(size=(20, 48)))
MASK = np.float32([0, 1, 0, 0, 1, 1, 0, 0])
# Each renderer, and the iteration count that must reach the minimum.
RENDERERS = {
    "blur": (lambda x: renderers.convolve(x, KERNEL), 1),
    "k-space": (lambda x: renderers.sample_kspace(x[..., 0], MASK), 1),
    "dense": (lambda x: MATRIX @ x.ravel() / 40, 8),
}


def make_rectangles(seed, size):
    rng, image = np.random.default_rng(seed), np.full((size, size, 1), 0.5, np.float32)
    for top, left in rng.integers(0, size - 4, (3, 2)):
        image[top : top + size // 3, left : left + size // 3] = rng.uniform(0.1, 0.9)
    return image


def compute_first_guess(task, measurement, size, margin=0):
    generator = Generator(task, None, unrolling=Unrolling(guess_iterations=16), margin=margin)
    observation = jax.vmap(observe_fully)(measurement[None])
    guess = jax.jit(partial(generator.compute_first_guess, size=(size, size)))(observation)
    return np.asarray(guess["a"][0])


def compute_rmse(image, truth):
    return float(np.sqrt(np.mean((image - truth) ** 2)))


@pytest.mark.parametrize("name", RENDERERS)
def test_a_consistency_step_solves_the_normal_equations(name):
    render, iteration_count = RENDERERS[name]
    task = Task(GREY, lambda x: render(x["a"]), noise=noise.gaussian(0.05), measurement="y")
    truth, estimate = np.random.default_rng(1).random((2, 6, 8, 1), np.float32)

    @jax.jit
    def solve():
        measurement = render(truth)
        problem = build_problem(task, observe_fully(measurement), {}, (6, 8))
        result = enforce_consistency(task, problem, estimate, jnp.float32(40), iteration_count)
        columns = jax.vmap(render)(jnp.eye(48).reshape(48, 6, 8, 1))
        return result, problem.noise_variance, measurement.ravel(), columns.reshape(48, -1).T

    result, variance, measurement, matrix = jax.device_get(solve())
    assert variance == pytest.approx(0.05**2 * (1 + np.iscomplexobj(matrix)), rel=0.5)
    expected = np.linalg.solve(
        (matrix.conj().T @ matrix).real / variance + 40 * np.eye(48),
        (matrix.conj().T @ measurement).real / variance + 40 * estimate.ravel(),
    )
    assert_allclose(result.ravel(), expected, atol=2e-3)
    assert np.abs(expected - estimate.ravel()).max() > 0.1


def test_blocks_have_their_dct_and_the_transform_is_inverted_at_any_size():
    image = np.random.default_rng(0).random((7, 9, 3), np.float32)

    @jax.jit
    def transform(step):
        coefficients, invert = transform_blocks(image, step)
        return coefficients, invert(coefficients), shrink_blocks(image, jnp.float32(100), step)

    for step, (top, left) in enumerate([(1, 1), (2, 2), (1, 2), (2, 1)]):
        coefficients, inverse, shrunk = transform(step)
        expected = scipy.fft.dctn(image[top : top + 4, left : left + 4], norm="ortho")
        assert_allclose(coefficients[2, 2], expected.ravel(), atol=1e-5)
        assert_allclose(inverse, image, atol=1e-5)
        # Only the means of the four blocks that contain a pixel remain.
        corners = [(y, x) for y in (top, top - 2) for x in (left, left + 2)]
        padded = np.pad(image, ((2, 2), (0, 0), (0, 0)), "reflect")
        means = [padded[y + 2 : y + 6, x : x + 4].mean(axis=(0, 1)) for y, x in corners]
        assert_allclose(shrunk[top, left + 2], np.mean(means, axis=0), atol=1e-5)


def test_the_first_guess_inverts_a_non_linear_renderer_in_any_unit():
    def render(layers):
        transmission = jnp.exp(-renderers.radon(layers["a"][..., 0] + 1000, angles) / 30_000)
        return 1e-6 * transmission

    angles, truth = np.arange(0, 180, 15.0), 2000 * make_rectangles(0, 24) - 1000
    task = Task([Layer("a", 1, value_range=(-1000, 1000))], render, measurement="y")
    guess = compute_first_guess(task, jax.jit(render)({"a": truth}), 24)
    assert compute_rmse(guess, truth) < 0.25 * truth.std()


@pytest.mark.parametrize(
    "render",
    [
        # The mask hides both impulses of the frequency response.
        lambda x: x * (np.indices(x.shape).sum(axis=0) % 2),
        # This is NaN below 0.
        lambda x: x**1.5,
    ],
    ids=["mask", "power"],
)
def test_the_first_guess_inverts_a_renderer_that_is_no_convolution(render):
    truth = np.maximum(1.4 * make_rectangles(0, 24) - 0.4, 0)
    guess = compute_first_guess(Task(GREY, lambda x: render(x["a"])), render(truth), 24)
    assert compute_rmse(guess, truth) < 0.5 * compute_rmse(render(truth), truth)


def test_a_constant_image_is_not_shrunk():
    image = np.full((6, 8, 1), 0.7, np.float32)
    assert_allclose(jax.jit(shrink_blocks)(image, jnp.float32(100), 0), image, atol=1e-6)


@pytest.mark.parametrize("is_circular", [False, True])
def test_only_a_periodic_input_is_extended_by_its_opposite_edges(is_circular):
    image = np.float32(np.indices((20, 30)).sum(axis=0)[..., None] / 50)
    image = scipy.ndimage.uniform_filter(image, (5, 5, 1), mode="wrap" if is_circular else "mirror")

    def shift_image(x):
        shifted = np.pad(x, ((2, 0), (0, 0), (0, 0)))[:-2]
        return ChunkStream(len(x), ((np.s_[i : i + 1], shifted[i : i + 1]) for i in range(len(x))))

    expected = np.roll(image, 2, axis=0)
    expected[:2] *= is_circular
    assert_allclose(predict_with_wrapping(shift_image, image, 4, 1).concatenate(), expected)


def test_a_margin_removes_the_ringing_of_a_wrong_boundary_rule():
    kernel, truth = np.eye(7, dtype=np.float32) / 7, make_rectangles(1, 40)
    truth *= np.linspace(0.2, 1, 40, dtype=np.float32)[:, None]
    blurred = scipy.ndimage.convolve(truth, kernel[..., None])[4:-4, 4:-4]
    task = Task(GREY, lambda x: renderers.convolve(x["a"], kernel), noise=noise.gaussian(0.003))
    wrapped, extended = (
        compute_rmse(compute_first_guess(task, blurred, 32, margin), truth[4:-4, 4:-4])
        for margin in (0, 4)
    )
    assert extended < 0.6 * compute_rmse(blurred, truth[4:-4, 4:-4]) < wrapped


def test_training_improves_on_the_first_guess_for_unseen_parameters():
    def sample_parameters(key, size):
        return {"kernel": renderers.sample_motion_kernel(key, 5)}

    def render(layers, parameters):
        return renderers.convolve(layers["a"], parameters["kernel"])

    task = Task(GREY, render, sample_parameters=sample_parameters, noise=noise.gaussian(0.05))
    network = ShrinkageNet(UNet(outputs=(16,) * 3, widths=(8,)))
    generator = Generator(task, network, unrolling=Unrolling(1, 1, 0), margin=2)
    trainer = Trainer(generator, None, optax.adam(0.01), LossWeights(0.0, rehearsal=1.0))
    memories = np.stack([make_rectangles(seed, 16) for seed in range(8)])
    truth = np.stack([make_rectangles(seed, 16) for seed in range(8, 12)])
    parameters = {"kernel": np.stack([np.eye(3, dtype=np.float32) / 3] * 4)}
    blurred = scipy.ndimage.convolve(truth, parameters["kernel"][:1, ..., None])
    noisy = np.float32(blurred + RNG.normal(0, 0.05, blurred.shape))[:, 2:-2, 2:-2]
    truth, inputs = truth[:, 2:-2, 2:-2], jax.vmap(observe_fully)(noisy)
    batch = Batch(inputs, {"a": truth}, {"a": memories}, np.ones((8, 12, 12, 1), bool), parameters)

    state, step = jax.jit(trainer.init)(KEY, batch), jax.jit(trainer.step)
    predict = partial(jax.jit(generator.apply), observation=inputs, parameters=parameters)
    initial_error = compute_rmse(predict(state.variables)["a"], truth)
    for index in range(300):
        memories = np.stack([make_rectangles((index, seed), 16) for seed in range(8)])
        state, _ = step(state, batch._replace(rehearsed={"a": memories}), jax.random.key(index))
    assert compute_rmse(predict(state.variables)["a"], truth) < 0.85 * initial_error


def call_numpy(x):
    return jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"render": lambda x: jnp.round(x["a"])}, "cannot be differentiated .*gradient is 0"),
        ({"render": lambda x: call_numpy(x["a"])}, "cannot be differentiated .*callbacks"),
        ({"render": lambda x: jnp.sqrt(0 * x["a"])}, "cannot be differentiated .*NaN"),
        ({"render": lambda x: x["a"].sum(axis=0)}, 'pass Task\\(..., measurement="NAME"'),
        ({"noise": lambda key, y, _: y[0]}, "noise must give a float32 array"),
        ({"sample_parameters": lambda key, size: [1.0]}, "must give a dict"),
        ({"sample_parameters": lambda key, size: {"a b": 1.0}}, "parameter name 'a b'"),
    ],
)
def test_an_invalid_task_gets_one_line(changes, message):
    fields = {"render": lambda x: x["a"], "noise": lambda key, y, _: y + 0.1, **changes}
    config = custom.defaults(Task(GREY, **fields))
    config.crop = 8

    def check_config():
        configuration.serialise_config(config)
        configuration.validate_config(config)

    with pytest.raises(InputError, match=message) as error:
        check_config()
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("arguments", [{"channels": 0}, {"channels": 1, "value_range": (1, 1)}])
def test_an_empty_layer_is_rejected(arguments):
    with pytest.raises(InputError, match="layer 'a'"):
        Layer("a", **arguments)
