"""Blur, CT and MRI renderers against SciPy, scikit-image and NumPy, and their samplers."""

import jax
import numpy as np
import pytest
from scipy import ndimage
from skimage import transform

from imagine_jax import renderers
from imagine_jax.renderers import tomography

KEYS = jax.random.split(jax.random.key(0), 200)


def make_array(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


@pytest.mark.parametrize(
    ("size", "kernel_size"),
    [((12, 12), (5, 5)), ((9, 14), (4, 3)), ((14, 9), (1, 6)), ((5, 4), (7, 9))],
)
def test_convolve_matches_scipy(size, kernel_size):
    image, kernel = make_array(*size, 2), make_array(*kernel_size)
    expected = ndimage.convolve(image, kernel[..., None], mode="wrap")
    np.testing.assert_allclose(jax.jit(renderers.convolve)(image, kernel), expected, rtol=1e-5)


@pytest.mark.parametrize("circle", [False, True])
@pytest.mark.parametrize("side", [15, 16])
def test_radon_matches_scikit_image(side, circle):
    image, angles = make_array(side, side), np.float32([0, 17, 45, 90, 133.3, 180, -30, 400])
    if circle:
        image *= np.hypot(*(np.indices(image.shape) - side // 2)) <= side // 2
    actual = jax.jit(renderers.radon, static_argnums=2)(image, angles, circle)
    np.testing.assert_allclose(actual, transform.radon(image, angles, circle), atol=1e-4)


def test_radon_in_chunks_of_views_has_the_same_values_and_adjoint(monkeypatch):
    image, angles = make_array(8, 8), np.arange(0, 180, 36.0)
    monkeypatch.setattr(tomography, "_MAX_FOOTPRINT_COUNT", 2 * image.size)

    @jax.jit
    def project_and_back_project(image):
        sinogram, apply_jacobian = jax.linearize(lambda x: renderers.radon(x, angles), image)
        return sinogram, *jax.linear_transpose(apply_jacobian, image)(sinogram)

    sinogram, back_projection = project_and_back_project(image)
    np.testing.assert_allclose(sinogram, transform.radon(image, angles, False), atol=1e-4)
    assert np.vdot(back_projection, image) == pytest.approx(np.vdot(sinogram, sinogram), rel=1e-5)


def test_radon_rejects_an_image_that_is_not_square():
    with pytest.raises(ValueError, match=r"square image.*\(8, 9\)"):
        renderers.radon(make_array(8, 9), np.zeros(1))


@pytest.mark.parametrize("size", [(8, 8), (7, 7), (6, 9)])
def test_sample_kspace_matches_the_centred_dft_matrix(size):
    image, mask = make_array(*size), np.arange(size[1]) % 3 != 1
    offsets = (np.arange(n) - n // 2 for n in size)
    rows, columns = (np.exp(-2j * np.pi * np.outer(x, x) / len(x)) / len(x) ** 0.5 for x in offsets)
    actual = jax.jit(renderers.sample_kspace)(image, mask)
    np.testing.assert_allclose(actual, mask * (rows @ image @ columns), atol=1e-5)


@pytest.mark.parametrize("size", [8, 15])
def test_motion_kernels_are_varied_connected_paths_that_do_not_shift_the_image(size):
    kernels = np.array(jax.jit(jax.vmap(lambda x: renderers.sample_motion_kernel(x, size)))(KEYS))
    assert kernels.shape == (len(KEYS), size, size)
    assert kernels.min() >= 0
    np.testing.assert_allclose(kernels.sum(axis=(1, 2)), 1, atol=1e-5)
    np.testing.assert_allclose(list(map(ndimage.center_of_mass, kernels)), size // 2, atol=1e-3)
    assert {ndimage.label(x > 0, np.ones((3, 3)))[1] for x in kernels} == {1}
    assert len(np.unique(kernels, axis=0)) == len(kernels)
    assert kernels.max() < 0.7  # None is an impulse.
    assert (kernels > 0).mean() < 0.3
    assert kernels[:, -1].any()
    assert kernels[:, :, -1].any()


@pytest.mark.parametrize(
    ("width", "acceleration", "line_count", "centre"),
    [(128, 4, 32, slice(59, 69)), (37, 3, 12, slice(17, 20)), (64, 32, 5, slice(30, 35))],
)
def test_cartesian_masks_have_the_centre_and_uniform_other_lines(
    width, acceleration, line_count, centre
):
    sample_mask = jax.vmap(lambda x: renderers.sample_cartesian_mask(x, width, acceleration, 0.08))
    masks = np.array(jax.jit(sample_mask)(KEYS))
    assert set(np.unique(masks)) == {0, 1}
    assert set(masks.sum(axis=1)) == {line_count}
    assert masks[:, centre].all()
    frequencies = np.delete(masks, centre, axis=1).mean(axis=0)
    np.testing.assert_allclose(frequencies, frequencies.mean(), atol=0.12)
