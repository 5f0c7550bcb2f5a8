"""Noise models, against closed-form distributions and Pillow's JPEG codec."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import stats
from skimage import data

from imagine_jax import noise
from imagine_jax.errors import InputError

KEY = jax.random.key(0)
SAMPLE_COUNT = 20_000
ZEROS = np.zeros((2, SAMPLE_COUNT), np.float32)


def test_gaussian_noise_has_a_constant_or_named_std():
    stds = np.array([[0.5], [30]], np.float32)
    named = jax.jit(noise.gaussian("std"))(KEY, ZEROS + 3, {"std": stds})
    for samples, std in zip(named, stds[:, 0], strict=True):
        assert stats.kstest(np.array(samples), stats.norm(3, std).cdf).pvalue > 1e-3
    constant = jax.jit(noise.gaussian(0.5))(KEY, ZEROS + 3, {})
    np.testing.assert_allclose(constant[0], named[0], rtol=1e-5)


def test_complex_gaussian_noise_has_the_std_in_each_independent_part():
    noisy = np.array(jax.jit(noise.gaussian(2))(KEY, ZEROS[0].astype(np.complex64), {}))
    assert noisy.dtype == np.complex64
    np.testing.assert_allclose(np.cov(noisy.real, noisy.imag), 4 * np.eye(2), atol=0.15)


def test_poisson_noise_has_variance_gain_times_mean_at_every_rate():
    gain, rates = 0.25, np.array([-1, 0, 0.7, 30, 9e3, 1e6, 1e10], np.float32)
    clean = gain * rates[:, None] + ZEROS[0]
    counts = np.array(jax.jit(noise.poisson("gain"))(KEY, clean, {"gain": gain}), float) / gain
    np.testing.assert_array_equal(counts, counts.round())
    assert not counts[:2].any()
    np.testing.assert_allclose(counts[2:].mean(1), rates[2:], rtol=0.03)
    np.testing.assert_allclose(counts[2:].var(1), rates[2:], rtol=0.05)
    frequencies = np.bincount(counts[2].astype(int))[:4] / SAMPLE_COUNT
    np.testing.assert_allclose(frequencies, stats.poisson(0.7).pmf(range(4)), atol=0.012)


@pytest.mark.parametrize("shape", [(37, 50, 3), (46, 21, 1)])
def test_jpeg_matches_pillow(shape):
    height, width, channels = shape
    pixels = data.astronaut()[::5, ::5][:height, :width, :channels]
    compress = jax.jit(noise.jpeg("quality"))
    for quality in 1, 10, 35, 75, 95:
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze()).save(file, "JPEG", quality=quality)
        expected = np.atleast_3d(Image.open(file)).astype(float)
        actual = 255 * np.array(compress(KEY, pixels / 255, {"quality": quality}))
        assert np.mean((actual - expected) ** 2) < 0.04 * np.mean((pixels - expected) ** 2)


def test_chain_applies_models_in_order_with_independent_keys():
    def double(key, measurement, parameters):
        return 2 * measurement

    model = noise.chain(noise.gaussian(1), double, noise.gaussian("std"))
    # The reverse order would give 37, and a shared key 25.
    assert np.var(jax.jit(model)(KEY, ZEROS, {"std": 3.0})) == pytest.approx(4 + 9, rel=0.03)


@pytest.mark.parametrize(
    ("create_model", "measurement", "message"),
    [
        (lambda: noise.gaussian("sigma"), ZEROS, r"parameter 'sigma'.* \['kernel'\]"),
        (lambda: noise.gaussian(-0.1), ZEROS, "std=-0.1; pass a number that is 0 or more"),
        (lambda: noise.gaussian((0, 0.1)), ZEROS, "or the name of a parameter"),
        (lambda: noise.poisson(0), ZEROS, "gain=0; pass a number that is above 0"),
        (lambda: noise.poisson(1), ZEROS + 1j, "complex measurement"),
        (lambda: noise.jpeg(0.75), ZEROS, "quality=0.75; pass a number that is from 1 to 100"),
        (lambda: noise.jpeg(75), np.zeros((8, 8, 4)), r"shape \(8, 8, 4\)"),
        (lambda: noise.chain([noise.gaussian(1)]), ZEROS, "type list; pass each model separately"),
    ],
)
def test_invalid_arguments_raise_one_line(create_model, measurement, message):
    with pytest.raises(InputError, match=message) as error:
        jax.eval_shape(create_model(), KEY, measurement, {"kernel": jnp.ones(1)})
    assert "\n" not in str(error.value)
