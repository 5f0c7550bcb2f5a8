"""Tests of the lattice and its filters, against a reference lattice and exact Gaussians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lattice_reference import (
    ReferenceLattice,
    build_gaussian_matrix,
    build_lattice_matrix,
    estimate_derivative,
    find_simplex,
    normalise_matrix,
)
from numpy.testing import assert_allclose

from imagine_jax import bilateral
from imagine_jax.bilateral import gaussian_filter, hash_table
from imagine_jax.errors import InputError
from imagine_jax.runtime import xla

pytestmark = pytest.mark.usefixtures("optimised")
POINT_COUNT = 300


def make_points(d=3, scale=1.5, n=POINT_COUNT, seed=0):
    """Return random values and features for `n` points."""
    rng = np.random.default_rng(seed)
    return rng.random((n, 2), np.float32), scale * rng.standard_normal((n, d), np.float32)


def test_reference_simplex_matches_the_worked_example():
    vertices, weights = find_simplex(np.array([1.0, 2.0]))
    assert vertices == [(3, 0, -3), (4, 1, -5), (5, -1, -4)]
    assert_allclose(weights, [0.4226, 0.4226, 0.1547], atol=1e-4)


@pytest.mark.parametrize("d", [1, 2, 3, 5, 8])
def test_gaussian_filter_matches_the_reference_and_approximates_an_exact_gaussian(d):
    _, features = make_points(d, scale=2.5 / d)
    values = np.c_[np.sin(features[:, 0]), np.cos(features.sum(axis=1))]
    result = gaussian_filter(values, features)
    assert_allclose(
        result, normalise_matrix(build_lattice_matrix(features), "after") @ values, atol=2e-5
    )
    exact = normalise_matrix(build_gaussian_matrix(features), "after") @ values
    assert np.abs(result - exact).mean() < 0.1 * np.abs(values - exact).mean() + 0.01


@pytest.mark.parametrize("normalise", ["after", "before", "symmetric", "none"])
def test_separate_output_points_match_the_reference(normalise):
    (values, features), (_, out_features) = make_points(), make_points(n=40, seed=1)
    matrix = build_lattice_matrix(np.vstack([features, out_features]))
    inputs, outputs = np.s_[:POINT_COUNT], np.s_[POINT_COUNT:]
    cross_matrix = matrix[outputs, inputs]
    input_response, output_response = matrix[inputs, inputs].sum(1), matrix[outputs, outputs].sum(1)
    divisors = {
        "after": cross_matrix.sum(1)[:, None] + 1e-20,
        "before": input_response,
        "symmetric": np.outer(output_response, input_response) ** 0.5,
        "none": 1,
    }
    expected = cross_matrix / divisors[normalise] @ values
    lattice = bilateral.build_lattice(features, out_features)
    result = bilateral.lattice_filter(lattice, values, normalise)
    assert_allclose(result, expected, rtol=1e-3, atol=1e-5)


def test_output_point_outside_the_filter_support_gets_zeros_and_finite_gradients():
    values, features = make_points()
    out_features = np.vstack([features[:39], [[99, 0, 0]]], dtype=np.float32)
    result, vjp = jax.vjp(gaussian_filter, values, features, out_features)
    assert not result[-1].any()
    assert_allclose(result[:39], gaussian_filter(values, features)[:39], atol=1e-5)
    assert all(np.isfinite(gradient).all() for gradient in vjp(jnp.ones_like(result)))


def test_splat_and_slice_are_adjoint_and_compose_to_the_filter():
    values, features = make_points()
    lattice = bilateral.build_lattice(features)
    assert lattice.vertex_count == ReferenceLattice(features).vertex_count <= lattice.capacity
    sums, vertex_values = bilateral.splat(lattice, values), make_points(n=lattice.capacity + 1)[0]
    sliced = bilateral.slice_out(lattice, vertex_values)
    assert_allclose(np.vdot(sums, vertex_values), np.vdot(values, sliced), rtol=1e-5)
    filtered = bilateral.slice_out(lattice, bilateral.blur(lattice, sums))
    assert_allclose(filtered, build_lattice_matrix(features) @ values, rtol=1e-4)


def test_nan_in_padding_does_not_affect_the_result():
    values, features = make_points()
    valid = np.arange(POINT_COUNT) % 3 > 0
    expected = gaussian_filter(values[valid], features[valid])
    values[~valid], features[~valid] = np.nan, np.nan
    result = np.asarray(gaussian_filter(values, features, valid=valid))
    assert_allclose(result[valid], expected, atol=1e-6)
    assert not result[~valid].any()
    assert not gaussian_filter(values, features, valid=np.zeros(POINT_COUNT, bool)).any()


def test_points_on_simplex_faces_have_valid_barycentric_weights():
    features = np.indices((9, 9, 3)).reshape(3, -1).T.astype(np.float32) * np.float32(3**0.5 / 2)
    weights = bilateral.build_lattice(np.resize(features, (POINT_COUNT, 3))).inputs.weights
    assert weights.min() == 0
    assert_allclose(weights.sum(axis=1), 1, atol=1e-6)


def test_hash_collisions_do_not_merge_vertices(monkeypatch):
    monkeypatch.setattr(
        hash_table,
        "_hash_keys",
        lambda keys: np.uint32([0, 2**25 + 1])[:, None, None] + 0 * keys[0].astype("uint32"),
    )
    values, features = make_points(2, n=23)
    result = bilateral.lattice_filter(bilateral.build_lattice(features), values, "none")
    assert_allclose(result, build_lattice_matrix(features) @ values, rtol=1e-4)


def test_accelerator_code_path_matches_the_reference(monkeypatch):
    monkeypatch.setattr(xla, "is_cpu_backend", lambda: False)
    values, features = make_points(2, scale=0.7, n=207)
    lattice = bilateral.build_lattice(features, capacity=40)
    assert lattice.inputs.groups.points.shape[1] > 1
    assert_allclose(
        bilateral.lattice_filter(lattice, values, "none"),
        build_lattice_matrix(features) @ values,
        rtol=1e-4,
    )


def test_infinite_value_does_not_affect_distant_points():
    values, features = make_points()
    values[-1], features[-1] = np.inf, 50
    assert np.isfinite(gaussian_filter(values, features)[:-1]).all()


def test_overlapping_chunks_count_each_point_once(monkeypatch):
    monkeypatch.setattr(xla, "_CPU_CHUNK_ELEMENTS", 512)
    values, features = make_points(2, n=211)
    lattice = bilateral.build_lattice(features, neighbourhood=1, capacity=333)
    reference = ReferenceLattice(features)
    taps = np.float32(np.random.default_rng(0).random((7, 2, 2)))
    assert_allclose(
        bilateral.lattice_filter(lattice, values, "none"),
        reference.build_filter_matrix() @ values,
        rtol=1e-4,
    )
    gradient = jax.grad(lambda w: bilateral.learned_filter(lattice, values, w, "none").sum())(taps)
    assert_allclose(
        np.vdot(gradient, taps), reference.apply_learned_filter(values, taps, 1).sum(), rtol=1e-4
    )


@pytest.mark.parametrize("separation", [1e3, 1e5, 3e7, 1e8, 1e12, 3e37])
def test_large_feature_separates_groups_without_losing_precision_in_other_features(separation):
    values, features = make_points()
    group = np.arange(POINT_COUNT) % 3 - 1
    features[:, 1] = group * separation
    result = np.asarray(gaussian_filter(values, features))
    for in_group in (group == g for g in (-1, 0, 1)):
        assert_allclose(
            result[in_group], gaussian_filter(values[in_group], features[in_group]), atol=1e-5
        )
        exact = (
            normalise_matrix(build_gaussian_matrix(features[in_group]), "after") @ values[in_group]
        )
        assert np.abs(result[in_group] - exact).mean() < 0.015


def test_64_bit_features_keep_their_precision_with_a_large_offset():
    values, features = make_points()
    integer_features = 2**60 + 10 * np.arange(POINT_COUNT)[:, None] + [0, 0, 0]
    assert_allclose(gaussian_filter(values, integer_features), values, atol=1e-5)
    features = features + np.array([5e8, -2e10, 0])
    assert_allclose(
        gaussian_filter(values, features),
        normalise_matrix(build_lattice_matrix(features), "after") @ values,
        atol=1e-4,
    )


def test_default_capacity_under_jit_and_vmap_suffices_when_no_vertex_is_shared():
    (values, dense_features), (_, sparse_features) = (
        make_points(n=1500),
        make_points(n=1500, scale=1000),
    )
    assert ReferenceLattice(sparse_features).vertex_count == 6000
    filter_batch = jax.jit(jax.vmap(gaussian_filter, (None, 0)))
    expected = gaussian_filter(values, dense_features)
    assert_allclose(
        filter_batch(values, np.stack([dense_features, dense_features])),
        [expected, expected],
        atol=1e-5,
    )
    assert_allclose(
        filter_batch(values, np.stack([dense_features, sparse_features])),
        [expected, values],
        atol=1e-5,
    )
    assert_allclose(gaussian_filter(values, sparse_features), values, atol=1e-5)
    dense_features[7, 0] = np.nan
    invalid_result, valid_result = filter_batch(values, np.stack([dense_features, sparse_features]))
    assert np.isnan(invalid_result).all()
    assert_allclose(valid_result, values, atol=1e-5)


def test_insufficient_capacity_raises_an_error_or_gives_nan_under_jit():
    values, features = make_points()
    vertex_count = ReferenceLattice(features).vertex_count
    with pytest.raises(
        InputError, match=f"`capacity` of {vertex_count - 1} is too low for {vertex_count} vertices"
    ):
        gaussian_filter(values, features, capacity=vertex_count - 1)
    jitted_filter = jax.jit(lambda x: gaussian_filter(values, x, capacity=vertex_count))
    assert_allclose(jitted_filter(features), gaussian_filter(values, features), atol=1e-5)
    assert np.isnan(jitted_filter(2 * features)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": np.full((POINT_COUNT, 3), np.nan)}, "NaN or infinity"),
        ({"features": np.full((POINT_COUNT, 3), np.inf)}, "NaN or infinity"),
        ({"features": np.zeros((POINT_COUNT, 9))}, "9 features per point"),
        ({"features": np.zeros(POINT_COUNT)}, r"`features` has shape \(300,\)"),
        ({"features": np.zeros((0, 3))}, "at least one"),
        ({"values": np.zeros((POINT_COUNT - 1, 2))}, r"\(299, 2\), for 300 input points"),
        ({"values": np.zeros(POINT_COUNT)}, r"pass \(300, channels\)"),
        ({"out_features": np.zeros((4, 2))}, "3 dimensions but `out_features` has 2"),
        ({"valid": np.ones(POINT_COUNT)}, "pass bool"),
        ({"out_valid": np.ones(POINT_COUNT, bool)}, "needs `out_features`"),
        ({"normalise": "both"}, "choose from"),
    ],
)
def test_invalid_arguments_raise_specific_errors(arguments, message):
    values, features = make_points()
    with pytest.raises(InputError, match=message):
        gaussian_filter(**{"values": values, "features": features, **arguments})


def test_gaussian_filter_gradients_match_finite_differences():
    (values, features), (cotangent, direction) = make_points(n=80), make_points(n=80, seed=1)

    def compute_reference_loss(values, features):
        matrix = normalise_matrix(build_lattice_matrix(features), "symmetric")
        return np.vdot(cotangent, matrix @ values)

    def compute_loss(values, features):
        return jnp.vdot(cotangent, gaussian_filter(values, features, normalise="symmetric"))

    values_gradient, features_gradient = jax.jit(jax.grad(compute_loss, (0, 1)))(values, features)
    expected = estimate_derivative(compute_reference_loss, (values, features), 0, cotangent)
    assert_allclose(np.vdot(values_gradient, cotangent), expected, rtol=1e-4)
    expected = estimate_derivative(compute_reference_loss, (values, features), 1, direction)
    assert_allclose(np.vdot(features_gradient, direction), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("d", "neighbourhood", "tap_count"), [(2, 1, 7), (2, 2, 19), (3, 2, 65), (5, 2, 665), (8, 0, 1)]
)
def test_gaussian_taps_equal_the_impulse_response_of_the_blur(d, neighbourhood, tap_count):
    offsets, taps = bilateral.offsets(d, neighbourhood), bilateral.gaussian_taps(d, neighbourhood)
    assert (len(offsets), taps[0], offsets[0].any()) == (tap_count, 1, False)
    if neighbourhood == 2:
        # A tap sums over all paths to its vertex, and one step along every axis is the zero vector.
        response = sum(
            np.prod(np.maximum(1 - abs(offsets - shift) / 2, 0), axis=1) for shift in range(-1, 4)
        )
        assert_allclose(taps, response / response[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("neighbourhood", "tap_shape"), [(0, (4, 3)), (1, (2, 6)), (2, (4, 3)), (2, ())]
)
def test_learned_filter_and_its_gradients_match_the_reference(neighbourhood, tap_shape):
    rng = np.random.default_rng(0)
    (_, features), (_, features_direction) = make_points(2, n=80), make_points(2, n=80, seed=1)
    gaussian_taps = bilateral.gaussian_taps(2, neighbourhood)
    values, taps = rng.random((80, 4)), rng.random((len(gaussian_taps), *tap_shape))

    def apply_reference(values, taps, features):
        dense_taps = np.multiply.outer(taps, np.eye(4)) if not tap_shape else taps
        if tap_shape == (2, 6):
            dense_taps = np.tile(taps, (1, 2, 1)) * np.kron(np.eye(2), np.ones((2, 3)))
        reference = ReferenceLattice(features)
        response = reference.apply_learned_filter(
            np.ones((80, 1)), gaussian_taps[:, None, None], neighbourhood
        )
        return reference.apply_learned_filter(values, dense_taps, neighbourhood) / response

    @jax.jit
    def apply_filter(values, taps, features):
        lattice = bilateral.build_lattice(features, neighbourhood=2)
        return bilateral.learned_filter(lattice, values, taps)

    arguments = [values, taps, features]
    result, vjp = jax.vjp(apply_filter, *map(np.float32, arguments))
    assert_allclose(result, apply_reference(*arguments), rtol=1e-4)
    cotangent = rng.random(result.shape, np.float32)

    def compute_reference_loss(*arguments):
        return np.vdot(cotangent, apply_reference(*arguments))

    directions = [values - 0.5, taps**2, features_direction]
    for index, (gradient, direction) in enumerate(zip(vjp(cotangent), directions, strict=True)):
        expected = estimate_derivative(compute_reference_loss, arguments, index, direction)
        assert_allclose(np.vdot(gradient, direction), expected, rtol=2e-3)


def test_bilateral_conv_is_initially_gaussian_and_adds_its_bias_after_normalisation():
    # Where no vertex is absent, the Gaussian taps and the blur are the same filter.
    values, features = make_points(2, scale=4, n=4000)
    is_interior, valid = np.abs(features).max(axis=1) < 1.5, np.arange(4000) > 0
    lattice = bilateral.build_lattice(features, valid=valid, neighbourhood=2)
    layer = bilateral.BilateralConv(2, 2)
    params = jax.jit(layer.init)(jax.random.key(0), lattice, values)["params"]
    result = layer.apply({"params": {**params, "bias": np.float32([1, 2])}}, lattice, values)
    expected = bilateral.lattice_filter(lattice, values) + np.array([1, 2])
    assert_allclose(result[is_interior & valid], expected[is_interior & valid], atol=1e-5)
    assert not result[0].any()
    shapes = jax.eval_shape(
        bilateral.BilateralConv(6, 1, groups=2).init, jax.random.key(0), lattice, values
    )
    assert shapes["params"]["kernel"].shape == (7, 1, 6)


def test_invalid_taps_and_oversized_neighbour_tables_raise_errors():
    values, features = make_points()
    lattice = bilateral.build_lattice(features)
    for shape, message in [
        ((15,), "build it with neighbourhood=1"),
        ((14,), "14 taps"),
        ((1, 3, 2), "groups"),
    ]:
        with pytest.raises(InputError, match=message):
            bilateral.learned_filter(lattice, values, np.ones(shape))
    with pytest.raises(InputError, match="under `jit` pass a `capacity`"):
        jax.eval_shape(
            lambda x: bilateral.build_lattice(x, neighbourhood=2),
            np.zeros((200_000, 5), np.float32),
        )
