"""The networks and the training step, on a task with two layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from imagine_jax import imagination, renderers
from imagine_jax.imagination import Batch, Generator, Layer, LossWeights, Observation, Task, Trainer
from imagine_jax.nets import Discriminator, UNet
from imagine_jax.runtime.sharding import select_shardings

TASK = Task((Layer("shading", 1), Layer("albedo", 3)), renderers.lambertian)
KEY = jax.random.key(0)
WEIGHTS = LossWeights(reconstruction=0.7, adversarial=0.3, rehearsal=2.0)


def make_trainer(optimiser, weights=WEIGHTS, **network_options):
    unet = UNet(outputs=(1, 3), widths=(8, 8), **network_options)
    discriminator = Discriminator(widths=(4, 4), depths=(1, 2), **network_options)
    return Trainer(
        Generator(TASK, unet), discriminator, optimiser, weights, axis_name=unet.axis_name
    )


def make_batch(seed):
    """Return a batch and its ground truth, which the input determines uniquely.

    Each albedo is a constant colour whose largest channel is 1, and each shading is striped.
    """
    rng = np.random.default_rng(seed)

    def sample_layers(count):
        colour = rng.uniform(0.2, 1, (count, 1, 1, 3))
        albedo = np.broadcast_to(colour / colour.max(-1, keepdims=True), (count, 6, 6, 3))
        shading = np.broadcast_to(rng.uniform(0.3, 1, (count, 1, 6, 1)), (count, 6, 6, 1))
        return {"albedo": np.float32(albedo), "shading": np.float32(shading)}

    truth, visible = sample_layers(4), np.ones((8, 6, 6, 1), bool)
    observation = Observation(renderers.lambertian(truth), visible[:4])
    return Batch(observation, sample_layers(4), sample_layers(8), visible), truth


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("size", [(1, 1), (37, 53)])
def test_unet_preserves_any_input_size(residual, size):
    unet = UNet(outputs=(1, 3), widths=(4, 4, 4), patch=2, blocks=1, residual=residual)
    outputs, _ = jax.eval_shape(
        lambda x: unet.init_with_output(KEY, x, False), np.ones((2, *size, 3))
    )
    assert [output.shape for output in outputs] == [(2, *size, 1), (2, *size, 3)]


def test_discriminator_matches_a_strided_convolution():
    images = np.random.default_rng(0).random((2, 8, 12, 3), np.float32)
    discriminator = Discriminator(widths=(5, 4), depths=(1, 2))
    logits, variables = jax.jit(discriminator.init_with_output)(KEY, images)
    assert [depth.shape for depth in logits] == [(2, 4 * 6), (2, 2 * 3)]
    space_to_depth_kernel = variables["params"]["Conv_0"]["kernel"].reshape(2, 2, 2, 2, 3, 5)
    kernel = space_to_depth_kernel.transpose(0, 2, 1, 3, 4, 5).reshape(4, 4, 3, 5)
    layout = ("NHWC", "HWIO", "NHWC")
    feature_maps = jax.lax.conv_general_dilated(
        images, kernel, (2, 2), "SAME", dimension_numbers=layout
    )
    expected = jax.nn.leaky_relu(feature_maps, 0.2) @ variables["params"]["Dense_0"]["kernel"]
    assert_close(logits[0], expected.reshape(2, -1))


def test_each_network_is_updated_with_the_gradient_of_its_loss():
    trainer, (batch, _) = make_trainer(optax.sgd(1.0)), make_batch(0)

    def predict_layers(params, observation):
        return trainer.generator.apply({"params": params}, observation)

    def discriminate(params, layer):
        return trainer.discriminator.apply({"params": params}, 2 * layer - 1)

    def compute_generator_loss(params, discriminator_params):
        layers = predict_layers(params, batch.inputs)
        synthetic = Observation(renderers.lambertian(batch.rehearsed), batch.rehearsed_visible)
        return (
            0.7 * jnp.mean((renderers.lambertian(layers) - batch.inputs.image) ** 2)
            + 0.3
            * sum(
                imagination.adversarial_loss(discriminate(discriminator_params[n], layers[n]))
                for n in layers
            )
            + 2.0 * imagination.rehearsal_loss(predict_layers(params, synthetic), batch.rehearsed)
        )

    def compute_discriminator_loss(discriminator_params, params):
        return sum(
            imagination.discriminator_loss(
                discriminate(discriminator_params[name], batch.retrieved[name]),
                discriminate(discriminator_params[name], layer),
            )
            for name, layer in predict_layers(params, batch.inputs).items()
        )

    state = jax.jit(trainer.init)(KEY, batch)
    params, discriminator_params = state.params["generator"], state.params["discriminators"]
    expected = {
        "generator": jax.jit(jax.grad(compute_generator_loss))(params, discriminator_params),
        "discriminators": jax.jit(jax.grad(compute_discriminator_loss))(
            discriminator_params, params
        ),
    }
    next_state, _ = jax.jit(trainer.step)(state, batch, KEY)
    assert_close(jax.tree.map(np.subtract, state.params, next_state.params), expected)


def test_single_device_sharded_and_pmap_training_agree():
    def run_steps(step, state, shard_batch=lambda batch: batch):
        for seed in range(5):
            state, terms = step(state, shard_batch(make_batch(seed)[0]), KEY)
        return state, terms

    optimiser = optax.sgd(0.05, momentum=0.9)
    trainer = make_trainer(optimiser, batch_norm=True)
    state = jax.jit(trainer.init)(KEY, make_batch(0)[0])
    expected = run_steps(jax.jit(trainer.step), state)

    shardings = select_shardings(4)
    device_count = shardings.split.num_devices
    assert device_count == min(jax.device_count(), 4)
    step = jax.jit(trainer.step, out_shardings=shardings.replicated)
    replicated_state = jax.device_put(state, shardings.replicated)
    assert_close(
        run_steps(step, replicated_state, lambda batch: jax.device_put(batch, shardings.split)),
        expected,
    )

    pmap_trainer = make_trainer(optimiser, batch_norm=True, axis_name="i")
    actual = run_steps(
        jax.pmap(pmap_trainer.step, "i", in_axes=(0, 0, None)),
        jax.tree.map(lambda x: np.stack([x] * device_count), state),
        lambda batch: jax.tree.map(lambda x: x.reshape(device_count, -1, *x.shape[1:]), batch),
    )
    assert_close(jax.tree.map(lambda x: np.asarray(x)[-1], actual), expected)


def test_two_layers_are_learned_without_pairs():
    trainer = make_trainer(optax.adam(5e-3), WEIGHTS._replace(adversarial=0.001))
    held_out, truth = make_batch(1000)
    state, step = jax.jit(trainer.init)(KEY, held_out), jax.jit(trainer.step)
    for seed in range(400):
        state, _ = step(state, make_batch(seed)[0], KEY)
    actual = jax.jit(trainer.generator.apply)(state.variables, held_out.inputs)
    for name, layer in truth.items():
        assert np.mean((actual[name] - layer) ** 2) < layer.var() / 10
