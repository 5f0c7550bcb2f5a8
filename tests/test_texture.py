"""Patch retrieval and voting, against brute force and images whose completion is known."""

import operator

import jax
import numpy as np
import pytest
from scipy import ndimage

from imagine_jax.image.morphology import dilate_mask, erode_mask, reduce_windows
from imagine_jax.inference.adversarial.texture import synthesise_texture
from imagine_jax.inference.adversarial.transparency import fill_transparent_pixels
from imagine_jax.inference.predictor import create_key
from imagine_jax.patches import fill_from_patches, retrieve_memories, synthesis
from imagine_jax.patches.comparison import TEXTURE_ROWS, compute_distances
from imagine_jax.patches.features import pack_bytes
from imagine_jax.patches.field import encode_match
from imagine_jax.patches.pyramid import PATCH_PX, build_pyramid


def make_noise(seed, height, width, sigma=1.0):
    """Return an RGB image of noise with a correlation length of `sigma`, in steps of 1/255."""
    noise = np.random.default_rng(seed).normal(size=(height, width, 3))
    noise = ndimage.gaussian_filter(noise, (sigma, sigma, 0), mode="wrap")
    return np.float32(np.rint((0.5 + 0.15 * noise / noise.std()).clip(0, 1) * 255) / 255)


def make_box(shape, top, left, height, width):
    hole = np.zeros(shape[:2], bool)
    hole[top : top + height, left : left + width] = True
    return hole


def fill_hole(image, hole, seed=0, **options):
    """Return `image` with `hole` erased, smoothly filled and then textured."""
    estimate = fill_transparent_pixels(image * ~hole[..., None], hole)
    result, has_sources = synthesise_texture(estimate, hole, create_key(seed), **options)
    assert has_sources
    np.testing.assert_array_equal(result[~hole], image[~hole])
    return result


def compute_rmse(result, image, hole):
    return np.sqrt(np.mean((result - image)[hole] ** 2))


def measure_laplacian(image, hole):
    return np.abs(ndimage.laplace(image.mean(axis=-1)))[ndimage.binary_erosion(hole)].mean()


@pytest.mark.parametrize("radius", [0, 1, 3, 6])
def test_morphology_matches_scipy(radius):
    mask = np.random.default_rng(radius).random((23, 31)) < 0.01
    square = np.ones((2 * radius + 1,) * 2, bool)
    np.testing.assert_array_equal(dilate_mask(mask, radius), ndimage.binary_dilation(mask, square))
    expected = ndimage.binary_erosion(~mask, square, border_value=1)
    np.testing.assert_array_equal(erode_mask(~mask, radius), expected)


def test_window_sums_match_brute_force():
    values = np.random.default_rng(0).integers(0, 99, (9, 13))
    expected = [
        [values[max(y - 1, 0) : y + 3, max(x - 1, 0) : x + 3].sum() for x in range(13)]
        for y in range(9)
    ]
    np.testing.assert_array_equal(reduce_windows(operator.add, values, 1, 2), expected)


def test_patch_distances_match_brute_force():
    rng, width = np.random.default_rng(0), 20
    colours, textures = rng.integers(0, 256, (2, 4, 24, width))
    colours[3], textures[3] = rng.integers(0, 17, (2, 24, width))
    targets, sources = rng.integers(0, 12, (5, 2)), rng.integers(0, 12, (5, 6, 2))
    is_mirrored = rng.random((5, 6)) < 0.5

    def compute_reference(planes, channel_count, rows, target, source, step):
        a, b = (planes[:, y : y + PATCH_PX, x : x + PATCH_PX][:, rows] for y, x in (target, source))
        squares = ((a - b[..., ::step])[:channel_count] ** 2).sum(axis=0)
        return np.average(squares, weights=a[3])

    expected = np.zeros((5, 6))
    for i, j in np.ndindex(5, 6):
        pair = targets[i], sources[i, j], -1 if is_mirrored[i, j] else 1
        expected[i, j] = compute_reference(colours, 3, np.s_[:], *pair)
        expected[i, j] += compute_reference(textures, 2, list(TEXTURE_ROWS), *pair)
    packed = (pack_bytes(planes).ravel() for planes in (colours, textures))
    matches = encode_match(sources @ [width, 1], is_mirrored)
    distances = jax.jit(compute_distances)(*packed, targets @ [width, 1], matches, width)
    np.testing.assert_allclose(distances, expected, rtol=1e-5)


def test_sources_are_exactly_the_visible_patches():
    visible = np.random.default_rng(0).random((37, 53)) > 0.01
    pyramid, width = build_pyramid(np.zeros((37, 53, 3), np.uint16), visible, ~visible, 5)
    is_source = np.asarray(pyramid.contrasts)[: pyramid.get_level(0).stop].reshape(-1, width) > 0
    windows = np.lib.stride_tricks.sliding_window_view(visible, (PATCH_PX, PATCH_PX))
    expected = np.argwhere(windows.all(axis=(2, 3))) + PATCH_PX
    np.testing.assert_array_equal(np.argwhere(is_source), expected)
    assert set(pyramid.sampled_sources[0].tolist()) == set(expected @ [width, 1])


@pytest.mark.parametrize(
    ("top", "left"), [(30, 37), (0, 0), (63, 71)], ids=["centre", "first", "last"]
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_periodic_texture_is_restored(top, left, channel_count):
    image = np.tile(make_noise(0, 20, 24, sigma=2), (5, 5, 1))[:93, :101, :channel_count]
    hole = make_box(image.shape, top, left, 30, 30)
    assert compute_rmse(fill_transparent_pixels(image, hole), image, hole) > 0.1
    assert compute_rmse(fill_hole(image, hole), image, hole) < 0.02


def test_symmetric_image_is_restored_from_mirrored_patches():
    half = make_noise(1, 64, 48, sigma=2)
    image = np.hstack([half, half[:, ::-1]])
    hole = make_box(image.shape, 20, 12, 22, 22)
    assert compute_rmse(fill_hole(image, hole), image, hole) < 0.01


def test_brightness_is_adapted_to_a_gradient():
    pattern = np.tile(make_noise(2, 16, 16, sigma=2), (6, 6, 1))
    image = 0.6 * pattern + np.linspace(0, 0.3, 96, dtype=np.float32)[:, None, None]
    # The nearest repetition of these rows differs in brightness by 0.05.
    hole = make_box(image.shape, 40, 0, 16, 96)
    assert compute_rmse(fill_hole(image, hole), image, hole) < 0.025


def test_random_texture_keeps_its_statistics_and_follows_the_seed():
    image = make_noise(3, 96, 96)
    hole = make_box(image.shape, 28, 28, 40, 40)
    first, repeated, other = (fill_hole(image, hole, seed) for seed in (0, 0, 1))
    assert 0.8 < measure_laplacian(first, hole) / measure_laplacian(image, hole) < 1.2
    np.testing.assert_array_equal(first, repeated)
    assert compute_rmse(first, other, hole) > 0.05


def test_dark_16_bit_image_is_filled_like_a_bright_one():
    image = make_noise(3, 64, 64)
    image /= image.max()
    hole = make_box(image.shape, 20, 20, 24, 24)
    np.testing.assert_allclose(32 * fill_hole(image / 32, hole), fill_hole(image, hole), atol=1e-4)


@pytest.mark.parametrize("grain", [0.0, 0.01])
def test_repeated_object_on_a_plain_background_is_not_recreated(grain):
    tile = np.where(make_box((32, 32), 5, 5, 22, 22), 0.1, 0.9)[..., None]
    noise = grain * np.random.default_rng(0).normal(size=(96, 96, 3))
    image = np.float32(np.tile(tile, (3, 3, 1)) + noise)
    hole = make_box(image.shape, 34, 34, 28, 28)
    assert np.abs(fill_hole(image, hole)[hole] - 0.9).max() <= 0.002 + 8 * grain


def test_ignored_pixels_are_not_copied():
    image = make_noise(4, 80, 80) * np.float32([0, 1, 1])
    hole, ignored = make_box(image.shape, 25, 25, 30, 30), make_box(image.shape, 0, 0, 80, 25)
    estimate = fill_transparent_pixels(image, hole)
    estimate[ignored] = 1, 0, 0
    result, _ = synthesise_texture(estimate.copy(), hole, create_key(), ignored=ignored)
    np.testing.assert_array_equal(result[~hole], estimate[~hole])
    assert result[hole][:, 0].mean() < 0.02
    assert measure_laplacian(result, hole) > 0.7 * measure_laplacian(image, hole)


def test_guide_supplies_the_structure():
    is_bright = make_box((96, 96), 8, 20, 20, 20) | make_box((96, 96), 52, 38, 20, 20)
    image = 0.3 * make_noise(5, 96, 96) + np.float32(0.6) * is_bright[..., None]
    hole = make_box(image.shape, 42, 28, 40, 40)
    estimate = np.where(hole[..., None], ndimage.gaussian_filter(image, (2, 2, 0)), image)
    result, _ = synthesise_texture(estimate, hole, create_key(), is_guided=True)
    assert compute_rmse(result, image, hole) < 0.6 * compute_rmse(
        fill_hole(image, hole), image, hole
    )
    assert result[58:66, 44:52].mean() > 0.6


def test_memory_supplies_what_the_image_lacks():
    image = make_noise(6, 48, 48, sigma=2)
    others = [make_noise(seed, 48, 48) * np.float32([0.2, 1, 0.2]) for seed in range(11)]
    memories = np.rint(255 * np.stack([*others[:9], image, *others[9:]])).astype(np.uint8)
    hole = make_box(image.shape, 14, 14, 20, 20)
    np.testing.assert_allclose(retrieve_memories(memories, image, hole, 2)[0], image, atol=1e-6)
    assert compute_rmse(fill_hole(image, hole), image, hole) > 0.1
    assert compute_rmse(fill_hole(image, hole, memories=memories), image, hole) < 0.01


def test_scratches_keep_their_estimate():
    image = make_noise(7, 64, 64)
    scratch, box = make_box(image.shape, 8, 0, 4, 64), make_box(image.shape, 30, 20, 20, 20)
    result, _ = synthesise_texture(image.copy(), scratch | box, create_key())
    np.testing.assert_array_equal(result[~box], image[~box])
    assert compute_rmse(result, image, box) > 0.05


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (40, 40), (200, 200)])
def test_hole_with_too_few_sources_keeps_its_estimate(shape):
    image = make_noise(8, *shape)
    hole = np.ones(shape, bool)
    hole[:25, : shape[1] // 8] = False
    result, has_sources = synthesise_texture(image.copy(), hole, create_key())
    assert not has_sources
    np.testing.assert_array_equal(result, image)


def test_distant_holes_of_a_large_image_are_filled_in_small_windows(monkeypatch):
    image = np.tile(make_noise(9, 20, 24, sigma=2), (60, 70, 1))
    hole = make_box(image.shape, 5, 5, 24, 24) | make_box(image.shape, 1100, 1500, 24, 30)
    pixel_counts, synthesise_pixels = [], synthesis._synthesise_pixels

    def record_size(pyramid, *arguments):
        pixel_counts.append(pyramid.get_level(0).stop)
        return synthesise_pixels(pyramid, *arguments)

    monkeypatch.setattr(synthesis, "_synthesise_pixels", record_size)
    assert compute_rmse(fill_hole(image, hole), image, hole) < 0.01
    assert len(pixel_counts) == 2
    assert max(pixel_counts) < hole.size / 20


def test_mixed_sizes_share_one_program():
    synthesis_counts = []
    for height, width, channel_count in [(40, 40, 3), (37, 153, 1), (200, 61, 3)]:
        image = make_noise(10, height, width)[..., :channel_count]
        fill_hole(image, make_box(image.shape, 10, 10, 12, 12))
        synthesis_counts.append(synthesis._synthesise_pixels._cache_size())
    assert len(set(synthesis_counts)) == 1


def test_jitted_function_matches_the_eager_one():
    image, memories = make_noise(11, 45, 51), make_noise(12, 40, 20).reshape(2, 20, 20, 3)
    hole = make_box(image.shape, 8, 9, 23, 21)
    arguments = image, hole, create_key(3), None, memories
    (expected, _), (result, has_sources) = (
        function(*arguments) for function in (fill_from_patches, jax.jit(fill_from_patches))
    )
    assert has_sources
    assert compute_rmse(expected, image, hole) > 0.05
    np.testing.assert_allclose(np.asarray(result)[hole], expected[hole], atol=1e-4)
