"""Tests of mean-field inference, against dense matrices and pydensecrf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import make_image
from lattice_reference import (
    ReferenceLattice,
    build_gaussian_matrix,
    build_lattice_matrix,
    estimate_derivative,
    normalise_matrix,
)
from numpy.testing import assert_allclose
from PIL import Image
from scipy import ndimage, special

from imagine_jax import bilateral
from imagine_jax.bilateral import (
    bilateral_kernel,
    crf,
    dense_crf,
    feature_kernel,
    mean_field,
    spatial_kernel,
    validation,
)
from imagine_jax.errors import InputError

COMPATIBILITY_MATRIX = np.float32(np.random.default_rng(0).normal(size=(3, 3)))


def make_inputs(shape=(18, 23), label_count=3, seed=0):
    """Return probabilities and an image, such that the default kernels eliminate no label."""
    rng = np.random.default_rng(seed)
    image = make_image(seed, *shape) / 2550 + 0.05 * rng.random((*shape, 3))
    logits = make_image(seed + 1, *shape, channels=label_count) / 20
    logits = logits + rng.normal(size=(*shape, label_count))
    return np.float32(special.softmax(logits, axis=-1)), np.float32(image)


def compute_positions(shape, sigma_px):
    """Return each pixel's position in units of `sigma_px`, with x first."""
    return (np.indices(shape).reshape(len(shape), -1).T / np.asarray(sigma_px, np.float64))[:, ::-1]


def compute_axis_distances(positions):
    """Return the distance between each pair of `positions` along each axis."""
    return np.abs(positions[:, None] - positions)


def build_bilateral_matrix(shape, image, sigma_px=80, sigma_colour=13 / 255):
    colours = np.reshape(image, (np.prod(shape), -1)) / np.float64(sigma_colour)
    return normalise_matrix(
        build_lattice_matrix(np.c_[compute_positions(shape, sigma_px), colours]), "symmetric"
    )


def build_spatial_matrix(shape, sigma_px=3, radius_px=9):
    in_support = compute_axis_distances(compute_positions(shape, 1)).max(axis=-1) <= radius_px
    return normalise_matrix(
        in_support * build_gaussian_matrix(compute_positions(shape, sigma_px)), "symmetric"
    )


def run_reference_crf(probabilities, terms, steps=5):
    """Run mean field with dense matrices. `terms` has pairs of filter matrix and compatibility."""
    label_count = probabilities.shape[-1]
    logits = np.log(np.clip(probabilities, 1e-5, None).reshape(-1, label_count), dtype=np.float64)
    beliefs, eye = special.softmax(logits, axis=1), np.eye(label_count)
    costs = [[-w * eye, w * eye, (w + np.transpose(w)) / 2][np.ndim(w)] for _, w in terms]
    for _ in range(steps):
        energy = sum(
            matrix @ beliefs @ cost for (matrix, _), cost in zip(terms, costs, strict=True)
        )
        beliefs = special.softmax(logits - energy, axis=1)
    return beliefs.reshape(probabilities.shape)


def build_default_terms(image):
    return [
        (build_spatial_matrix(image.shape[:2]), 3),
        (build_bilateral_matrix(image.shape[:2], image), 10),
    ]


@pytest.mark.parametrize("label_count", [2, 3])
def test_default_kernels_match_the_reference_at_each_size_without_recompiling(label_count):
    dense_crf(*make_inputs(label_count=label_count))
    compilations = []

    def record_compilation(event, *_, **__):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for shape in [(18, 23), (23, 18), (1, 1), (1, 40), (31, 2)]:
            probabilities, image = make_inputs(shape, label_count)
            result = dense_crf(jax.device_put(probabilities), image)
            assert (result.dtype, isinstance(result, jax.Array)) == (np.float32, True)
            assert_allclose(
                result, run_reference_crf(probabilities, build_default_terms(image)), atol=2e-4
            )
        # An accelerator compiles a pad and a crop for each shape. On a CPU, NumPy does both.
        assert len(compilations) <= (0 if jax.default_backend() == "cpu" else 2 * 5)
        compilations.clear()
        jax.jit(lambda x: x + 1)(1)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


def test_logits_computed_on_the_device_match_the_reference(monkeypatch):
    probabilities, image = make_inputs()
    monkeypatch.setattr(crf, "is_cpu_backend", lambda: False)
    expected = run_reference_crf(probabilities, build_default_terms(image))
    assert_allclose(dense_crf(probabilities, image), expected, atol=2e-4)
    for invalid_value in (np.nan, 2):
        probabilities[5, 7, 1] = invalid_value
        with pytest.raises(InputError, match="from 0 to 1"):
            dense_crf(probabilities, image)


def test_equivalent_input_formats_give_the_same_result():
    probabilities, _ = make_inputs(label_count=2)
    image = make_image(0, 18, 23)
    expected = dense_crf(probabilities, image / 255)
    assert_allclose(dense_crf(probabilities[..., 1], image), expected, atol=1e-4)
    assert_allclose(dense_crf(probabilities[..., 1:], image * np.uint16(257)), expected, atol=1e-4)
    log_odds = special.logit(probabilities[..., 1:])
    for unaries in (
        bilateral.unaries_from_logits(log_odds),
        bilateral.unaries_from_probabilities(probabilities),
    ):
        assert_allclose(mean_field(unaries, bilateral.DEFAULT_KERNELS, image), expected, atol=1e-3)


def test_jit_can_close_over_float64_device_arrays(monkeypatch):
    probabilities, image = make_inputs()
    expected = dense_crf(probabilities, image)
    monkeypatch.setattr(validation, "is_on_host", lambda _: False)
    with jax.enable_x64():
        device_arrays = jnp.asarray(probabilities, jnp.float64), jnp.asarray(image)
        result = jax.jit(lambda: dense_crf(*device_arrays, capacity=500))()
    assert result.dtype == np.float64
    assert_allclose(result, expected, atol=1e-3)


def test_kernel_with_a_radius_has_the_same_tree_structure_for_any_sigma():
    probabilities, _ = make_inputs()
    kernels = [spatial_kernel(sigma_px, radius_px=7) for sigma_px in (1, 4)]
    assert jax.tree.structure(kernels[0]) == jax.tree.structure(kernels[1])
    result = dense_crf(probabilities, None, kernels=iter(kernels[1:]))
    assert_allclose(
        result,
        run_reference_crf(probabilities, [(build_spatial_matrix((18, 23), 4, 7), 3)]),
        atol=1e-4,
    )


def test_hard_labels_divide_the_remaining_probability_equally():
    expected = [[0.8, 0.1, 0.1], [1 / 3] * 3, [0.1, 0.1, 0.8]]
    assert_allclose(bilateral.probabilities_from_labels([0, -1, 2], 3, 0.8), expected, rtol=1e-6)
    compute_unaries = jax.jit(
        lambda labels: bilateral.unaries_from_labels(labels, 3, 0.8, unknown=255)
    )
    assert_allclose(compute_unaries(np.uint8([0, 255, 2])), -np.log(expected), rtol=1e-5)
    assert np.isnan(compute_unaries(np.uint8([0, 3, 2]))[1]).all()
    with pytest.raises(InputError, match="label 3 is neither"):
        bilateral.unaries_from_labels([0, 3], 3)
    with pytest.raises(InputError, match="above 1/2"):
        bilateral.unaries_from_labels([0, 1], 2, confidence=0.4)


def test_volume_with_matrix_and_vector_compatibilities_matches_the_reference():
    shape, rng = (5, 6, 7), np.random.default_rng(0)
    probabilities, guide = np.float32(rng.dirichlet(np.ones(3), shape)), rng.random(shape)
    vector = np.float32([-1, -2, 0.5])
    kernels = [
        spatial_kernel((1, 2, 2), COMPATIBILITY_MATRIX),
        bilateral_kernel((3.1, 4.3, 5.2), 0.3, vector),
    ]
    in_support = compute_axis_distances(compute_positions(shape, 1))[..., 2] <= 3
    spatial_matrix = normalise_matrix(
        build_gaussian_matrix(compute_positions(shape, (1, 2, 2))) * in_support, "symmetric"
    )
    terms = [
        (spatial_matrix, COMPATIBILITY_MATRIX),
        (build_bilateral_matrix(shape, guide, (3.1, 4.3, 5.2), 0.3), vector),
    ]
    assert_allclose(
        dense_crf(probabilities, guide, 3, kernels=kernels),
        run_reference_crf(probabilities, terms, 3),
        atol=1e-4,
    )


@pytest.mark.parametrize(("label_count", "normalise"), [(2, "before"), (3, "after")])
def test_several_kernels_on_a_padded_image_match_the_reference(label_count, normalise):
    (probabilities, image), shape = make_inputs(label_count=label_count), (18, 23)
    valid = np.random.default_rng(0).random(shape) > 0.3
    positions = compute_positions(shape, 1)[valid.ravel()]
    distances = compute_axis_distances(positions).max(axis=-1)
    features = np.c_[positions / 7.3, image[valid] / 0.04]
    terms = [
        (normalise_matrix((distances <= 3) * build_gaussian_matrix(positions), normalise), 2),
        (normalise_matrix((distances <= 6) * build_gaussian_matrix(positions / 2), "symmetric"), 1),
        (normalise_matrix(build_lattice_matrix(features), "after"), 3),
    ]
    expected = run_reference_crf(probabilities[valid], terms)
    probabilities[~valid], image[~valid] = np.nan, np.nan
    kernels = [
        bilateral_kernel(7.3, 0.04, 3, "after"),
        spatial_kernel(1, 2, normalise),
        spatial_kernel(2, 1),
    ]
    result = np.asarray(dense_crf(probabilities, image, kernels=kernels, valid=valid))
    assert_allclose(result[valid], expected, atol=2e-4)
    assert not result[~valid].any()


def test_padded_point_set_with_asymmetric_or_no_normalisation_matches_the_reference():
    rng = np.random.default_rng(0)
    probabilities, features = rng.dirichlet(np.ones(2), 200), rng.normal(size=(200, 2))
    valid = np.arange(200) % 5 > 2
    narrow_matrix, wide_matrix = (
        build_lattice_matrix(features[valid] * scale) for scale in (2, 0.5)
    )
    terms = [
        (narrow_matrix / (1 + 2**-2), 0.1),
        (normalise_matrix(wide_matrix, "before"), COMPATIBILITY_MATRIX[:2, :2]),
    ]
    unaries = bilateral.unaries_from_probabilities(probabilities)
    unaries[~valid], features[~valid] = np.nan, 1e9
    kernels = [
        feature_kernel(2 * features, 0.1, "none"),
        feature_kernel(features / 2, COMPATIBILITY_MATRIX[:2, :2], "before"),
    ]
    result = np.asarray(mean_field(unaries, kernels, valid=valid))
    assert_allclose(result[valid], run_reference_crf(probabilities[valid], terms), atol=1e-4)
    assert not result[~valid].any()


@pytest.mark.parametrize(
    ("shape", "sigma_px"), [((61, 37), 3), ((107, 5), (5.3, 1)), ((58, 57, 3), 3)]
)
def test_downsampled_separable_blur_matches_a_gaussian(shape, sigma_px):
    unaries = np.clip(np.float32(9 * np.random.default_rng(0).normal(size=(*shape, 3))), -9, 9)
    kernel = spatial_kernel(sigma_px, 1, "after")
    message = np.log(mean_field(unaries, [kernel], steps=1)) + unaries

    def apply_gaussian(x):
        return ndimage.gaussian_filter(
            x, sigma_px, mode="constant", truncate=6, axes=range(len(shape))
        )

    beliefs = special.softmax(-unaries, axis=-1)
    expected = apply_gaussian(beliefs) / apply_gaussian(np.ones((*shape, 1)))
    assert_allclose(np.diff(message), np.diff(expected), atol=4e-3)


def test_batch_with_a_noise_image_matches_the_reference_under_jit_and_vmap():
    (probabilities, image), shape = make_inputs((30, 31)), (30, 31, 3)
    images = np.stack([image, np.random.default_rng(0).random(shape, np.float32)])
    noise_features = np.c_[compute_positions(shape[:2], 80), images[1].reshape(-1, 3) * 255 / 13]
    assert ReferenceLattice(noise_features).vertex_count > 3000
    results = jax.jit(jax.vmap(dense_crf, (None, 0)))(probabilities, images)
    for result, guide in zip(results, images, strict=True):
        assert_allclose(
            result, run_reference_crf(probabilities, build_default_terms(guide)), atol=5e-4
        )


@pytest.mark.parametrize(
    ("label_count", "compatibility"), [(2, np.float32(1.5)), (3, COMPATIBILITY_MATRIX)]
)
def test_gradients_of_all_parameters_match_finite_differences(label_count, compatibility):
    shape = 7, 9
    probabilities, image = make_inputs(shape, label_count)
    cotangent = np.random.default_rng(1).normal(size=probabilities.shape)
    spatial_parameters = np.float32([2, 2.5]), compatibility
    bilateral_parameters = np.float32(5.3), np.float32([0.03, 0.04, 0.05]), compatibility
    arguments = probabilities, image, *spatial_parameters, *bilateral_parameters

    def compute_reference_loss(
        probabilities,
        image,
        spatial_sigma,
        spatial_compatibility,
        bilateral_sigma,
        colour_sigma,
        bilateral_compatibility,
    ):
        terms = [
            (build_spatial_matrix(shape, spatial_sigma), spatial_compatibility),
            (
                build_bilateral_matrix(shape, image, bilateral_sigma, colour_sigma),
                bilateral_compatibility,
            ),
        ]
        return np.vdot(cotangent, run_reference_crf(probabilities, terms, 2))

    def compute_loss(probabilities, image, kernels):
        return jnp.vdot(cotangent, dense_crf(probabilities, image, 2, kernels=kernels))

    kernels = spatial_kernel(*spatial_parameters), bilateral_kernel(*bilateral_parameters)
    *input_gradients, (spatial_gradient, bilateral_gradient) = jax.jit(
        jax.grad(compute_loss, (0, 1, 2))
    )(probabilities, image, kernels)
    gradients = [
        *input_gradients,
        spatial_gradient.sigma_px,
        spatial_gradient.compatibility,
        bilateral_gradient.sigma_px,
        bilateral_gradient.sigma_colour,
        bilateral_gradient.compatibility,
    ]
    for index, (argument, gradient) in enumerate(zip(arguments, gradients, strict=True)):
        direction = argument * np.random.default_rng(index).normal(size=np.shape(argument))
        expected = estimate_derivative(compute_reference_loss, arguments, index, direction)
        assert_allclose(
            np.vdot(gradient, direction),
            expected,
            rtol=5e-3,
            atol=1e-5,
            err_msg=f"argument {index}",
        )


def test_sigma_gradient_of_a_downsampled_blur_matches_finite_differences():
    unaries = np.float32(np.random.default_rng(0).normal(size=(60, 7, 2)))

    def compute_loss(sigma_px):
        return (mean_field(unaries, [spatial_kernel(sigma_px)], steps=1) * unaries).sum()

    assert_allclose(
        jax.grad(compute_loss)(2.8), (compute_loss(2.85) - compute_loss(2.75)) / 0.1, rtol=0.02
    )


@pytest.mark.parametrize(
    ("corrupt_arguments", "message"),
    [
        (lambda p, x: (p.transpose(2, 0, 1), x), "on the last axes"),
        (lambda p, x: (p, x[1:]), r"`image` has shape \(17, 23, 3\)"),
        (lambda p, x: (p, x * 255), "from 0 to 1"),
        (lambda p, x: (np.log(p), x), "if they are logits"),
        (lambda p, x: (p * np.nan, x), "no NaN"),
        (lambda p, x: (p, x * np.nan), "NaN or infinity"),
        (lambda p, x: (p, None), "needs an image"),
        (lambda p, x: (p, x, -1), "`steps` is -1"),
    ],
)
def test_invalid_arguments_raise_specific_errors(corrupt_arguments, message):
    with pytest.raises(InputError, match=message):
        dense_crf(*corrupt_arguments(*make_inputs()))


def test_large_values_in_padding_do_not_fail_the_image_range_check():
    probabilities, image = make_inputs()
    valid = np.indices((18, 23))[1] < 20
    result = dense_crf(probabilities, np.where(valid[..., None], image, 999), valid=valid)
    assert_allclose(result[:, :20], dense_crf(probabilities[:, :20], image[:, :20]), atol=1e-4)


def test_invalid_kernels_raise_specific_errors():
    with pytest.raises(InputError, match="`image` has values above 8"):
        dense_crf(make_inputs()[0], make_image(0, 18, 23).astype(int), kernels=bilateral_kernel(5))
    with pytest.raises(InputError, match="finite and positive"):
        spatial_kernel(0)
    for kernel in (
        spatial_kernel((1, 2, 3)),
        bilateral_kernel(compatibility=np.ones(4)),
        feature_kernel(np.ones((5, 2)), 1),
    ):
        with pytest.raises(InputError, match="a kernel's"):
            dense_crf(*make_inputs(), kernels=[kernel])


@pytest.mark.parametrize("name", ["1", "2"])
def test_labels_agree_with_pydensecrf(data_dir, name):
    densecrf = pytest.importorskip(
        "pydensecrf.densecrf", reason="needs pydensecrf2, of the bench extra"
    )
    image, annotation = (
        np.array(Image.open(data_dir / "densecrf_examples" / f"{prefix}{name}.png").convert("RGB"))
        for prefix in ("im", "anno")
    )
    _, labels = np.unique(annotation.reshape(-1, 3), axis=0, return_inverse=True)
    probabilities = bilateral.probabilities_from_labels(labels.reshape(image.shape[:2]) - 1, 2)
    reference_crf = densecrf.DenseCRF2D(*image.shape[1::-1], 2)
    reference_crf.setUnaryEnergy(
        np.ascontiguousarray(-np.log(probabilities.reshape(-1, 2).T), np.float32)
    )
    reference_crf.addPairwiseGaussian(sxy=3, compat=3)
    reference_crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=image, compat=10)
    predicted_labels = np.argmax(dense_crf(probabilities, image), axis=-1).ravel()
    assert np.mean(predicted_labels == np.argmax(reference_crf.inference(5), axis=0)) > 0.99
