"""The tasks' pure functions, against closed forms and other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image
from skimage import color

from imagine_jax import metrics, renderers
from imagine_jax.data.adversarial import procedural
from imagine_jax.data.augmentation import Augmentation, augment_image
from imagine_jax.imagination import Batch, Generator, LossWeights, Observation, Trainer, intrinsic
from imagine_jax.imagination.figure_ground import build_figure_ground_task
from imagine_jax.io.images import resize_image
from imagine_jax.nets import Discriminator, UNet
from imagine_jax.recipes import superres

KEY = jax.random.key(0)
A, B, C = np.random.default_rng(0).random((3, 44, 52, 3), np.float32)
REGION = C[..., :1] < 0.8
TASKS = {
    "intrinsic": intrinsic.build_intrinsic_task(),
    "plain intrinsic": intrinsic.build_intrinsic_task(plain=True),
    "layers": build_figure_ground_task(),
    "plain layers": build_figure_ground_task(plain=True),
    "superres": superres.TASK,
}


def make_trainer(task, plain=False, **options):
    unet = UNet([layer.channels for layer in task.layers], (4, 4), patch=2, batch_norm=plain)
    discriminator = Discriminator((4,), (1,), batch_norm=plain)
    weights = LossWeights(1.0, 1.0, 1.0, 1.0)
    return Trainer(Generator(task, unet, plain), discriminator, optax.sgd(1.0), weights, **options)


def make_constant_batch(task, value, visible=True):
    size = 4 * task.scale
    layers = {x.name: np.full((2, size, size, x.channels), value, "f4") for x in task.layers}
    observation = Observation(np.full((2, 4, 4, 3), value, "f4"), np.full((2, 4, 4, 1), visible))
    return Batch(observation, layers, layers, observation.visible)


@pytest.mark.parametrize("name", TASKS)
def test_black_white_and_constant_images_give_finite_losses_and_gradients(name):
    task = TASKS[name]
    trainer = make_trainer(task, plain=name.startswith("plain"), noise=0.1)
    state, step = jax.jit(trainer.init)(KEY, make_constant_batch(task, 0)), jax.jit(trainer.step)
    for value, visible in ((0, True), (0, False), (1, True), (0.5, True)):
        step_outputs = step(state, make_constant_batch(task, value, visible), KEY)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(step_outputs))


def test_instance_noise_affects_only_the_gan_losses_and_decays_to_zero():
    task = TASKS["superres"]
    batch, noiseless_trainer = make_constant_batch(task, 0.5), make_trainer(task)
    noisy_step = jax.jit(make_trainer(task, noise=0.5, noise_steps=10).step)
    state = jax.jit(noiseless_trainer.init)(KEY, batch)
    expected = jax.jit(noiseless_trainer.step)(state, batch, KEY)[1]
    early, late = (noisy_step(state._replace(step=jnp.int32(n)), batch, KEY)[1] for n in (0, 10))
    assert {k for k in early if abs(early[k] - expected[k]) > 1e-5} == {
        "adversarial",
        "discriminator",
    }
    np.testing.assert_allclose(list(late.values()), list(expected.values()), atol=1e-5)


def test_log_domain_render_equals_the_linear_product():
    albedo, shading = 0.1 + 0.9 * A, 0.1 + 0.9 * B[..., :1]
    encoded = {
        "albedo": intrinsic.encode_log_light(albedo),
        "shading": intrinsic.encode_log_light(shading),
    }
    np.testing.assert_allclose(
        intrinsic.decode_log_light(intrinsic.render(encoded)), albedo * shading, 1e-4
    )
    for transfer_function in (
        intrinsic.encode_log_light,
        renderers.srgb_to_linear,
        renderers.linear_to_srgb,
    ):
        assert np.isfinite(
            jax.vmap(jax.grad(transfer_function))(jnp.array([0.0, 1e-30, 1.0]))
        ).all()


def test_srgb_agrees_with_scikit_image():
    grey = A[..., :1].repeat(3, axis=-1)
    light = renderers.srgb_to_linear(grey)
    np.testing.assert_allclose(light[..., 0], color.rgb2xyz(grey)[..., 1], atol=1e-5)
    np.testing.assert_allclose(renderers.linear_to_srgb(light), grey, atol=1e-5)


def test_resampling_agrees_with_pillow():
    plane = Image.fromarray(A[..., 0])
    small = renderers.downsample({"image": A})[..., 0]
    np.testing.assert_allclose(small, plane.resize((13, 11), Image.Resampling.BICUBIC), atol=1e-3)
    large = resize_image(np.dstack([A, B[..., 0]]), 101, 130)[..., 0]
    np.testing.assert_allclose(
        large, plane.resize((130, 101), Image.Resampling.BILINEAR), atol=1e-5
    )


def compute_least_squares_error(result, truth):
    return np.linalg.lstsq(result.reshape(-1, 1), truth.ravel())[1][0]


def test_scale_invariant_errors_equal_brute_force():
    expected = compute_least_squares_error(A * REGION, B * REGION) / (3 * REGION.sum())
    np.testing.assert_allclose(metrics.scale_invariant_mse(7 * A, B, REGION), expected, rtol=1e-4)
    result, truth = ((x * REGION).mean(axis=-1) for x in (A, B))
    windows = [np.s_[i : i + 20, j : j + 20] for i in (0, 10, 20) for j in (0, 10, 20, 30)]
    expected = sum(compute_least_squares_error(result[w], truth[w]) for w in windows)
    expected /= sum(np.sum(truth[w] ** 2) for w in windows)
    np.testing.assert_allclose(metrics.local_mse(A, B, REGION), expected, rtol=1e-4)
    np.testing.assert_allclose(metrics.local_mse(0 * A, B, REGION), 1, rtol=1e-5)


def test_iou_matches_its_definition():
    alpha, truth = A[..., :1], B[..., :1]
    expected = np.sum((alpha > 0.5) & (truth > 0.5)) / np.sum((alpha > 0.5) | (truth > 0.5))
    np.testing.assert_allclose(metrics.iou(alpha, truth), expected, rtol=1e-5)
    assert metrics.iou(0 * alpha, 0 * truth) == 1


def test_rotations_and_flips_give_all_eight_symmetries_exactly():
    image, keys = jnp.asarray(A[:6, :6]), jax.random.split(KEY, 100)
    augmentation = Augmentation(flip=True, quarter_turns=True)
    augmented = jax.vmap(lambda key: augment_image(key, image, jnp.zeros(2, int), 6, augmentation))(
        keys
    )
    expected = {np.rot90(x, k).tobytes() for x in (A[:6, :6], A[5::-1, :6]) for k in range(4)}
    assert {image.tobytes() for image in np.asarray(augmented)} == expected


def test_procedural_albedo_has_sharp_edges_and_shading_is_smooth():
    keys = jax.random.split(KEY, 20)
    albedo = jax.jit(jax.vmap(lambda key: procedural.sample_patterns(key, 64, 4)))(keys)
    shading = jax.jit(jax.vmap(lambda key: procedural.sample_shading(key, 64)))(keys)
    assert 0.05 < albedo.mean() < 0.4
    assert np.mean((albedo > 0) & (albedo < 1)) < 0.15
    assert shading.min() > 0
    assert np.abs(np.diff(shading, axis=1)).mean() < 0.5 * shading.std(axis=(1, 2)).mean()
