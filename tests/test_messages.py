"""Messages, sweeps and forests, against closed forms, brute force and BayesPy."""

import dataclasses
import runpy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT
from scipy import special, stats

from imagine_jax import messages
from imagine_jax.errors import InputError
from imagine_jax.messages import (
    Bernoulli,
    Context,
    Gaussian,
    Growth,
    Layer,
    Layered,
    Moments,
    Propagated,
    Variational,
    VectorGaussian,
    VonMises,
)
from imagine_jax.messages.layered import compute_moments
from imagine_jax.messages.models import circle, face, square

assert_close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)


def infer_moments(model, observed, iterations):
    return jax.jit(lambda x: compute_moments(messages.infer(model, x, iterations=iterations)))(
        observed
    )


def make_face_priors(rng, shape=(6, 5)):
    normals = rng.normal([0, 0, 1], 0.3, (9, *shape, 3))
    surfaces = face.Surface(rng.uniform(0.3, 0.9, (9, *shape)), normals)
    return face.fit_priors(surfaces, rng.normal([0, 0, 0.8], 0.3, (20, 3)))


def test_products_moments_and_divergences_match_closed_forms():
    rng = np.random.default_rng(0)
    factors, mean = rng.normal(size=(2, 4, 4)), rng.normal(size=4)
    other_covariance, covariance = factors @ factors.mT + np.eye(4)

    @jax.jit
    def compute_results():
        vector, von_mises = VectorGaussian.of(mean, covariance), VonMises(jnp.array([1.5, -2.0]))
        product = Gaussian.of(1.0, 4.0) * Gaussian.of(3.0, 1.0)
        beliefs = product, (product / Gaussian.of(3.0, 1.0)) ** 2, vector, von_mises
        beliefs += (Bernoulli.of(0.2) * Bernoulli.of(0.9),)
        divergences = (
            product.compute_kl_divergence(Gaussian.of(0.0, 2.0)),
            vector.compute_kl_divergence(VectorGaussian.of([0, 0, 0, 0], other_covariance)),
            Bernoulli.of(0.2).compute_kl_divergence(Bernoulli.of(0.9)),
            von_mises.compute_kl_divergence(VonMises(jnp.zeros(2))),
        )
        draws = jax.vmap(von_mises.sample)(jax.random.split(jax.random.key(0), 2000))
        return [x.moments for x in beliefs], divergences, draws

    (product, squared, vector, von_mises, bernoulli), divergences, draws = compute_results()
    assert_close([product, squared], [(2.6, 0.8), (1, 2)])
    assert_close(vector.mean, mean)
    assert_close(vector.variance, covariance)
    assert_close(bernoulli.mean, 0.18 / (0.18 + 0.08))
    assert_close(von_mises.mean, np.array([0.6, -0.8]) * special.i1(2.5) / special.i0(2.5))
    assert_close(draws.mean(axis=0), von_mises.mean, atol=0.04)
    ratio = np.linalg.solve(other_covariance, covariance)
    squared_distance = mean @ np.linalg.solve(other_covariance, mean)
    expected = (
        (0.4 - 1 - np.log(0.4) + 2.6**2 / 2) / 2,
        (np.trace(ratio) - 4 - np.log(np.linalg.det(ratio)) + squared_distance) / 2,
        stats.entropy([0.2, 0.8], [0.9, 0.1]),
        np.log(2 * np.pi) - stats.vonmises(2.5).entropy(),
    )
    assert_close(divergences, expected)


def test_vector_gaussian_broadcasts_covariance():
    covariance = [[1, 0.5], [0.5, 1]]
    assert_close(
        jax.jit(lambda: VectorGaussian.of(np.eye(2), covariance).moments.variance)(),
        [covariance] * 2,
    )


def test_circle_updates_match_closed_form():
    points = np.random.default_rng(0).normal(size=(7, 2))
    centre, radius, tau = np.zeros(2), 1.0, 400
    for _ in range(3):
        shift = tau * radius * (points - centre)
        concentration = np.linalg.norm(shift, axis=1, keepdims=True)
        direction = shift / concentration * special.i1e(concentration) / special.i0e(concentration)
        radius = (1 / 0.09 + tau * np.sum(direction * (points - centre))) / (1 / 0.09 + 7 * tau)
        centre = tau * np.sum(points - radius * direction, axis=0) / (1 + 7 * tau)
    result = infer_moments(circle.model(9), np.r_[points, np.full((2, 2), np.nan)], 3)
    assert_close(result["centre"], [centre, [1 / (1 + 7 * tau)] * 2])
    assert_close(result["radius"].mean, radius)


def test_face_model_matches_bayespy():
    pytest.importorskip("bayespy")
    run_vmp = runpy.run_path(ROOT / "tools" / "bayespy_face.py")["run_vmp"]
    rng = np.random.default_rng(1)
    priors, image = make_face_priors(rng), rng.random((6, 5, 1), np.float32)
    model = face.model(priors, 0.05)
    expected, engine = run_vmp(priors, image, 0.05, 4)
    beliefs = jax.jit(partial(messages.infer, model, iterations=4))(image)
    for name, moments in jax.jit(compute_moments)(beliefs).items():
        assert_close(moments.mean, expected[name])
    assert_close(
        jax.jit(partial(messages.elbo, model))(image, beliefs), engine.compute_lowerbound()
    )


@pytest.mark.parametrize("name", ["circle", "face"])
def test_elbo_is_non_decreasing(name):
    rng = np.random.default_rng(2)
    if name == "face":
        model, observed = face.model(make_face_priors(rng)), rng.random((12, 6, 5, 1))
        observed[0], observed[1], observed[2, :3] = 0, 1, np.nan
    else:
        model, observed = circle.model(), rng.normal(size=(12, 10, 2))

    def trace_elbo(x):
        return messages.trace(
            model, x, initial_beliefs, 30, False, partial(messages.elbo, model, x)
        )[1]

    with jax.enable_x64():
        # With float32 priors, the rounding of the divergence would be as large as the tolerance.
        widen = partial(jax.tree.map, lambda x: np.asarray(x, np.float64))
        layers = [layer._replace(priors=widen(dict(layer.priors))) for layer in model.layers]
        model = dataclasses.replace(model, layers=layers)
        initial_beliefs = {name: model.priors[name] ** 9 for name in model.targets}
        curves = np.array(jax.jit(jax.vmap(trace_elbo))(observed))
    assert np.diff(curves).min() > -1e-3
    assert (curves[:, -1] > curves[:, 0] + 1).all()


def make_single_layer_model(method, **priors):
    return Layered([Layer(priors)], method, lambda *_: None)


def test_bernoulli_message_includes_variance_gradient():
    def log_likelihood(moments, x):
        return -jnp.sum((x - 2 * moments["on"].mean) ** 2 + 4 * moments["on"].variance) / 2

    x = np.linspace(-1, 3, 5)
    result = infer_moments(
        make_single_layer_model(Variational(log_likelihood), on=Bernoulli.of(np.full(5, 0.3))), x, 1
    )
    on, off = 0.3 * stats.norm.pdf(x, 2), 0.7 * stats.norm.pdf(x)
    assert_close(result["on"].mean, on / (on + off))


def test_ep_is_exact_for_conjugate_factors_and_skips_nan():
    def log_evidence(moments, datum, _):
        log_density = jax.scipy.stats.norm.logpdf(
            datum[0], moments["location"].mean, (moments["location"].variance + 1) ** 0.5
        )
        return log_density + jnp.log(1 + moments["on"].mean * datum[1])

    data = np.array([[1.0, 0.5], [2.0, -0.5], [4.0, 2.0], [np.nan, 9.0]])
    model = make_single_layer_model(
        Propagated(log_evidence, 0.5), location=Gaussian.of(0.0, 1.0), on=Bernoulli.of(0.4)
    )
    result = infer_moments(model, data, 30)
    assert_close(result["location"], [7 / 4, 1 / 4])
    assert_close(result["on"].mean, 0.4 * 2.25 / (0.4 * 2.25 + 0.6))


def test_ep_saturates_on_extreme_evidence():
    def log_evidence(moments, x, _):
        return jnp.logaddexp(jnp.log(moments["on"].mean) + x[0], jnp.log1p(-moments["on"].mean))

    model = make_single_layer_model(Propagated(log_evidence), on=Bernoulli.of(0.5))
    assert_close(
        jax.vmap(partial(infer_moments, model, iterations=9))(np.array([[[60.0]], [[-60.0]]]))[
            "on"
        ].mean,
        [1, 0],
    )


def test_ep_beliefs_stay_proper_on_clutter_problem():
    def log_evidence(moments, x, _):
        pdf = jax.scipy.stats.norm.pdf
        return jnp.log(
            pdf(x[0], moments["location"].mean, (moments["location"].variance + 1) ** 0.5)
            + pdf(x[0], 0, 10**0.5)
        )

    rng = np.random.default_rng(0)
    data = np.where(rng.random((8, 30)) < 0.5, 2, 0) + 0.0
    data += rng.normal(size=data.shape) * np.where(data, 1, 10**0.5)
    data[0] = np.repeat([-6, 6], 15)
    model = make_single_layer_model(Propagated(log_evidence), location=Gaussian.of(0.0, 100.0))
    mean, variance = jax.vmap(partial(infer_moments, model, iterations=60))(data[..., None])[
        "location"
    ]
    assert np.isfinite(mean).all()
    assert ((variance > 0) & (variance <= 100.01)).all()
    grid = np.linspace(-10, 10, 2001)
    factors = stats.norm.pdf(data[1:, :, None], grid) + stats.norm.pdf(
        data[1:, :, None], 0, 10**0.5
    )
    posterior = factors.prod(axis=1) * stats.norm.pdf(grid, 0, 10)
    assert_close(mean[1:], posterior @ grid / posterior.sum(axis=1), atol=0.1)


def test_square_inference_is_invariant_to_pixel_order():
    model, rng = square.model(), np.random.default_rng(0)
    image = np.full((16, 16, 3), [0.2, 0.3, 0.8])
    image[3:9, 6:12] = 0.9, 0.5, 0.1
    image += rng.normal(0, 0.1, image.shape)
    rows = rng.permutation(np.dstack([image, *np.indices((16, 16))]).reshape(-1, 5))
    method = model.method._replace(
        log_evidence=lambda moments, row, _: model.method.log_evidence(moments, row[:3], row[3:])
    )
    result = infer_moments(model, image, 40)
    shuffled = infer_moments(dataclasses.replace(model, method=method), rows, 40)
    assert_close(result["centre"].mean, [8.5, 5.5], atol=0.2)
    assert_close(result["side"].mean, 6, atol=0.3)
    jax.tree.map(partial(assert_close, atol=1e-3), result, shuffled)


def test_consensus_message_replaces_prior_only_with_keep():
    def log_likelihood(moments, x):
        return (
            -(
                (x - moments["a"].mean - moments["b"].mean) ** 2
                + moments["a"].variance
                + moments["b"].variance
            )
            / 2
        )

    standard_normal = Gaussian.of(0.0, 1.0)
    layers = [Layer({"a": standard_normal}, {"a": lambda *_: None}), Layer({"b": standard_normal})]
    model = Layered(layers, Variational(log_likelihood), lambda *_: None)

    def get_means(beliefs):
        return jnp.stack([beliefs[name].moments.mean for name in "ab"])

    @jax.jit
    def trace_means(keep):
        return messages.trace(model, 3.0, {"a": Gaussian.of(6.0, 1.0)}, 20, keep, get_means)[1]

    once, kept = np.array(trace_means(False)), np.array(trace_means(True))
    assert_close(once[[0, 1, -1]], [[6, 0], [2.25, -1.5], [1, 1]])
    assert_close(kept[-1], [5, -1])


def test_forest_recovers_piecewise_linear_mean_and_variance():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 3))
    is_high = x[:, :1] > 0.2
    clean = np.where(is_high, 3 * x[:, 1:] + 100, x[:, :0:-1] + 99)
    noisy = clean + rng.normal(size=clean.shape) * np.where(is_high, 0.1, 0.02)
    linear = np.c_[x[:, 1:] + 50, np.ones(4000)]
    targets = Moments(noisy, np.broadcast_to([0, 0.01], noisy.shape))
    forest = messages.fit_forest(Context(x, linear), targets, Growth(4, 3, 100))
    mean, variance = jax.device_get(jax.jit(messages.forest_moments)(forest, Context(x, linear)))
    assert np.median(np.abs(mean - clean)) < 0.01
    for region, noise in ((x[:, 0] > 0.5, 0.1), (x[:, 0] < -0.2, 0.02)):
        assert_close(np.median(variance[region], axis=0), np.array([0, 0.01]) + noise**2, rtol=0.2)

    forest, leaves = jax.device_get(forest), []
    for columns, thresholds, children, weights, variances in zip(
        *forest[:3], *forest[5:], strict=True
    ):
        node = 0
        while children[node, 0] != node:
            node = children[node, int(x[0, columns[node]] > thresholds[node])]
        leaves.append((weights[node] @ np.r_[linear[0] - forest.origin, 1], variances[node]))
    means, variances = np.moveaxis(leaves, 1, 0)
    assert_close(mean[0], means.mean(axis=0))
    assert_close(
        variance[0], (variances + means**2).mean(axis=0) - means.mean(axis=0) ** 2, rtol=0.01
    )


def test_upper_predictor_trains_on_lower_predictions():
    def log_likelihood(moments, x):
        squares = (x - moments["low"].mean) ** 2 + moments["low"].variance
        return -jnp.sum(squares + (x[0] - moments["high"].mean) ** 2 + moments["high"].variance) / 2

    def compute_upper_context(moments, _):
        return Context(moments["low"].mean[0], moments["low"].mean[0])

    layers = (
        Layer({"low": Gaussian.of(np.zeros((4, 1)), 1.0)}, {"low": lambda _, x: Context(x, x)}),
        Layer({"high": Gaussian.of(0.0, 1.0)}, {"high": compute_upper_context}),
    )
    model = Layered(layers, Variational(log_likelihood), lambda *_: None)
    observed = np.random.default_rng(0).normal(size=(200, 4, 1))
    targets = messages.converged(model, observed, 1)
    forests = messages.fit_predictors(model, observed, targets, Growth(2, 0, ridge=1e-3, rows=150))
    result = jax.jit(lambda x: compute_moments(messages.predict(model, forests, x)))(observed[0])
    assert_close(result["low"], [observed[0] / 2, np.full((4, 1), 1 / 2)])
    assert_close(result["high"], [0.8 * observed[0, 0, 0], 1 / 5])


@pytest.mark.parametrize(
    ("layers", "method", "message"),
    [
        ([Layer({"a": Bernoulli(0.0)})] * 2, Variational, "more than one layer has a variable 'a'"),
        ([Layer({"a": Bernoulli(0.0)}, {"b": print})], Variational, "target 'b'"),
        ([Layer({"a": 0.5})], Variational, "is a float"),
        ([Layer({"a": VonMises(np.zeros(2))})], Propagated, "for EP"),
        ([Layer({"a": Bernoulli(np.zeros(65))})], Propagated, "marginalise per-pixel variables"),
    ],
)
def test_invalid_model_raises_input_error(layers, method, message):
    with pytest.raises(InputError, match=message):
        Layered(layers, method(print), print)
