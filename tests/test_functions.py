"""Renderers, losses, metrics, holes and augmentation, against closed forms and other libraries."""

import os
import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from scipy import ndimage
from skimage import measure
from skimage.metrics import peak_signal_noise_ratio

from imagine_jax import imagination, metrics, nets, renderers
from imagine_jax.data.adversarial.holes import create_central_hole, sample_crop_corner, sample_hole
from imagine_jax.data.augmentation import Augmentation, augment_image
from imagine_jax.evaluation.adversarial import inpainting
from imagine_jax.evaluation.evaluator import EvaluationExample
from imagine_jax.image.interpolation import interpolate_holes

A, B, C = np.random.default_rng(0).random((3, 12, 10, 3), np.float32)
VISIBLE = C[..., :1] < 0.6


def test_renderers_support_jit_grad_and_vmap():
    layers = {"albedo": A, "shading": B[..., :1]}
    batch = jax.tree.map(lambda x: x[None], layers)
    np.testing.assert_allclose(jax.jit(jax.vmap(renderers.lambertian))(batch)[0], A * B[..., :1])
    layers = {"alpha": C[..., :1], "foreground": A, "background": B}
    gradient = jax.grad(lambda layers: renderers.composite(layers).sum())(layers)
    np.testing.assert_allclose(gradient["alpha"][..., 0], (A - B).sum(-1), atol=1e-6)
    np.testing.assert_allclose(gradient["background"][..., :1], 1 - C[..., :1])


def test_reconstruction_loss_and_gradient_ignore_invisible_pixels():
    observed = np.where(VISIBLE, B, np.nan)
    loss = jax.jit(jax.value_and_grad(imagination.reconstruction_loss))
    value, gradient = loss(A, observed, VISIBLE)
    np.testing.assert_allclose(value, np.nanmean((A - observed) ** 2), rtol=1e-5)
    np.testing.assert_allclose(gradient, 2 * (A - B) * VISIBLE / (3 * VISIBLE.sum()), rtol=1e-5)
    value, gradient = loss(A, observed, np.zeros_like(VISIBLE))
    assert value == 0
    assert not gradient.any()


def test_adversarial_losses_are_log_probabilities_averaged_over_depths():
    real, fake = [A - 1, B[:2]], [C, A[:2] - 2]

    def compute_mean_log(transform, logits):
        return np.mean([np.log(transform(1 / (1 + np.exp(-x)))).mean() for x in logits])

    fake_log_probability = compute_mean_log(lambda p: p, fake)
    np.testing.assert_allclose(imagination.adversarial_loss(fake), -fake_log_probability, rtol=1e-5)
    expected = -compute_mean_log(lambda p: p, real) - compute_mean_log(lambda p: 1 - p, fake)
    np.testing.assert_allclose(imagination.discriminator_loss(real, fake), expected, rtol=1e-5)


def test_the_generator_loss_does_not_saturate():
    value, gradient = jax.value_and_grad(imagination.adversarial_loss)([jnp.array([-1e30])])
    assert np.isfinite(value)
    assert gradient[0] == -1


@pytest.mark.parametrize("power", [1.0, 1.5, 2.0])
def test_rehearsal_loss_weights_layers_equally(power):
    imagined, memories = {"a": A, "b": B[..., :1]}, {"a": A, "b": C[..., :1]}
    value, gradient = jax.value_and_grad(imagination.rehearsal_loss)(imagined, memories, power)
    np.testing.assert_allclose(value, np.mean(np.abs(B - C)[..., 0] ** power) / 2, rtol=1e-5)
    assert np.isfinite(gradient["a"]).all()


def test_logarithmic_rehearsal_is_psnr_up_to_a_constant():
    loss = imagination.rehearsal_loss({"a": A}, {"a": B}, log_floor=1e-9)
    psnr = peak_signal_noise_ratio(B, A, data_range=1)
    np.testing.assert_allclose(90 - 10 * loss / np.log(10), psnr, rtol=1e-4)


def test_psnr_and_grey_share_match_reference_values():
    inside = VISIBLE[..., 0]
    expected = peak_signal_noise_ratio(B[inside], A[inside], data_range=1)
    np.testing.assert_allclose(metrics.psnr(A, B, VISIBLE), expected, rtol=1e-5)
    ramp = np.float32([0, 0.2, 0.3, 0.7, 0.9, 0.5]).reshape(1, 6, 1)
    assert metrics.grey_share(ramp, ramp != 0.5) == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("hole_box", "scored_box"),
    [
        (np.s_[2:11, 1:8], np.s_[4:9, 3:6]),
        (np.s_[:6, 3:], np.s_[:4, 5:]),
        (np.s_[4:8, 1:9], np.s_[4:8, 1:9]),
    ],
    ids=["eroded", "at_the_border", "too_thin_to_erode"],
)
def test_texture_ratio_matches_scipy(hole_box, scored_box):
    hole = np.zeros_like(VISIBLE)
    hole[hole_box] = True
    laplacians = (ndimage.laplace(x.mean(axis=-1))[scored_box] for x in (A**3, B))
    expected = np.divide(*(np.abs(x).mean() for x in laplacians))
    for compute_ratio in (metrics.texture_ratio, jax.jit(metrics.texture_ratio)):
        assert compute_ratio(A**3, B, hole) == pytest.approx(expected, rel=1e-5)
    assert isinstance(metrics.texture_ratio(A, B, hole), np.floating)


def test_texture_ratio_is_finite_for_flat_images_and_an_empty_region():
    flat, everywhere = np.full_like(A, 0.3), np.ones_like(VISIBLE)
    assert metrics.texture_ratio(flat, 2 * flat, everywhere) == 1
    assert metrics.texture_ratio(A, B, ~everywhere) == 1
    assert 0 < metrics.texture_ratio(flat, A, everywhere) < 0.001
    assert 1000 < metrics.texture_ratio(A, flat, everywhere) < np.inf


def test_inpainting_scores_the_geometric_mean_of_the_texture_ratios():
    example = EvaluationExample({"image": A, "hole": VISIBLE[..., 0]}, {"image": A})
    rows = [inpainting.compute_metrics({"image": gain * A}, example) for gain in (0.04, 1)]
    assert inpainting.average_texture_ratios(rows) == pytest.approx(0.2, rel=1e-4)


def test_hole_interpolation_preserves_visible_pixels_and_approximates_a_ramp():
    ramp = np.broadcast_to(np.linspace(0, 1, 41, dtype=np.float32)[:, None], (41, 41, 1))
    visible = ~create_central_hole(41, 13)
    fill = jax.jit(interpolate_holes)
    filled = np.asarray(fill(np.where(visible, ramp, np.nan), visible))
    np.testing.assert_array_equal(filled[visible], ramp[visible])
    assert np.abs(filled - ramp).max() < 0.06  # A constant fill would have an error of 0.15.
    np.testing.assert_array_equal(fill(ramp, np.zeros_like(visible)), 0.5)


def test_random_holes_are_boxes_and_strokes_of_moderate_size():
    keys = jax.random.split(jax.random.key(0), 200)
    holes = np.asarray(jax.jit(jax.vmap(lambda key: sample_hole(key, 48, 48)))(keys))[..., 0]
    hole_fractions = holes.mean(axis=(1, 2))
    assert 0 < hole_fractions.min() < hole_fractions.max() < 0.75
    assert holes.mean(axis=0).min() > 0.02
    extents = [
        region.extent for hole in holes for region in measure.regionprops(measure.label(hole))
    ]
    assert min(extents) < 0.3
    assert max(extents) == 1


def test_a_window_is_centred_on_the_hole():
    corner = sample_crop_corner(create_central_hole(128, 32), 64, np.random.default_rng(0))
    assert corner.tolist() == [32, 32]


def test_augmentation_crops_and_mirrors_without_blurring():
    image, corner = jnp.asarray(A), jnp.array([2, 1])

    def sample_crops(augmentation):
        keys = jax.random.split(jax.random.key(0), 8)
        return jax.jit(jax.vmap(lambda key: augment_image(key, image, corner, 6, augmentation)))(
            keys
        )

    window = A[2:8, 1:7]
    distinct_crops = {np.asarray(crop).tobytes() for crop in sample_crops(Augmentation(flip=True))}
    assert distinct_crops == {window.tobytes(), window[:, ::-1].tobytes()}
    assert np.isin(sample_crops(Augmentation(shift=1, zoom=1, turn_degrees=180, shear=1)), A).all()


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        (
            "import imagine_jax as i; i.imagination, i.bilateral, i.retrieval,"
            " i.renderers, i.metrics, i.nets, i.sampling, i.messages",
            "tensorflow_datasets orbax pyvips PIL",
        ),
        ("from imagine_jax import cli; cli.main(['--help'])", "jax numpy"),
    ],
)
def test_imports_do_not_load_heavy_dependencies(code, forbidden_modules):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "imagine_jax" in loaded
    assert not set(forbidden_modules.split()) & set(loaded)


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or os.cpu_count() > 16,
    reason="the allocator is tuned only with glibc and at most 16 cores",
)
def test_thread_reuses_a_large_allocation_without_paging():
    code = """
import resource, threading
from imagine_jax.allocator import keep_freed_memory

def allocate_blocks():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 100_000_000
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

keep_freed_memory()
threading.Thread(target=allocate_blocks).start()
"""
    assert (
        int(subprocess.check_output([sys.executable, "-c", code])) < 40
    )  # The block has 24,000 pages.


def test_max_pool_and_its_gradient_match_flax():
    def apply_flax_max_pool(x):
        return nn.max_pool(x, (2, 2), (2, 2), "SAME")

    x = jnp.stack([A, B])[:, :11]
    actual, actual_vjp = jax.vjp(nets._max_pool, x)
    expected, expected_vjp = jax.vjp(apply_flax_max_pool, x)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(actual_vjp(actual), expected_vjp(actual))
