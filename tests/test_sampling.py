"""The kernels, proposals and diagnostics, against closed forms and quadrature."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lower_programs import get_product_precisions
from scipy import stats
from sklearn.ensemble import RandomForestRegressor

from imagine_jax import sampling
from imagine_jax.errors import InputError
from imagine_jax.sampling import (
    Chains,
    Kde,
    Kernel,
    Normal,
    Prior,
    Sampler,
    Scene,
    Uniform,
    Wrapped,
    coverage,
    diagnostics,
    laplace,
    learning,
)
from imagine_jax.sampling.chains import Draws
from imagine_jax.sampling.priors import wrap_offset
from imagine_jax.sampling.scene import is_differentiable
from imagine_jax.sampling.search import SearchResult

# Three modes: one straddles the angle's wrap-around, and a bound truncates another.
PRIOR = Prior(x=Uniform(-3, 3), angle=Wrapped())
MEANS = np.float32([[-1.5, 3.0], [-1.3, -0.3], [2.8, -0.1]])
SIGMAS, WEIGHTS = np.float32([[0.3, 0.4], [0.25, 0.3], [0.4, 0.25]]), np.float32([0.2, 0.3, 0.5])
JOINT_BLOCK, COORDINATE_BLOCKS = np.ones((1, 2), bool), np.eye(2, dtype=bool)
GRID = np.stack(np.meshgrid(*np.linspace(PRIOR.low, PRIOR.high, 601)[1::2].T), -1).reshape(-1, 2)


def compute_component_logdensities(position):
    scaled = wrap_offset(position[..., None, :] - MEANS, PRIOR.period) / SIGMAS
    return np.log(WEIGHTS / SIGMAS.prod(axis=1)) - 0.5 * (scaled**2).sum(axis=-1)


def toy_logdensity(position):
    return jax.nn.logsumexp(compute_component_logdensities(position)) + PRIOR.logdensity(position)


def compute_statistics(position):
    x, angle = position.T
    mode_indicators = np.eye(3)[compute_component_logdensities(position).argmax(axis=-1)]
    return np.c_[
        mode_indicators, x / 3, x**2 / 9, np.cos(angle), np.sin(angle), x * np.sin(angle) / 3
    ]


def make_poor_kde(blocks):
    """Return a KDE that favours the lightest mode, with much mass out of bounds or truncated."""
    fields = np.float32([[-2, 2.5], [1.5, 0]]), np.float32([0.8, 0.2]), np.float32([1.3, 2.0])
    return Kde(*(np.stack([x] * len(blocks)) for x in (*fields, PRIOR.period)), blocks)


def make_poor_mixture(blocks):
    """Return a mixture with wrong means, covariances and weights, which lacks one mode."""
    covariances = np.array([[[0.01, 0.008], [0.008, 0.02]], [[0.3, -0.2], [-0.2, 0.5]]])
    modes = laplace.Modes(MEANS[:2] + 0.3, np.zeros(2), covariances)
    return laplace.build_mixture(PRIOR, modes, np.array([0.7, 0.3]), blocks)


ALL_BLOCKS = np.vstack([JOINT_BLOCK, COORDINATE_BLOCKS])
POOR_PROPOSAL = sampling.Product(make_poor_kde(JOINT_BLOCK))
KERNELS = {
    "metropolis": (1, lambda: sampling.metropolis(toy_logdensity, PRIOR, 2.0)),
    "gibbs": (2, lambda: sampling.gibbs(toy_logdensity, PRIOR, 2.0)),
    "tempering": (
        3,
        lambda: sampling.parallel_tempering(toy_logdensity, PRIOR, np.c_[[0.3, 0.6, 2]]),
    ),
    "regenerative": (1, lambda: sampling.regenerative(toy_logdensity, PRIOR, 0.3, 0.2, 0.5)),
    "informed": (1, lambda: sampling.informed(toy_logdensity, PRIOR, 0.3, POOR_PROPOSAL, 0.5)),
    "independent": (1, lambda: sampling.informed(toy_logdensity, PRIOR, 0.3, POOR_PROPOSAL, 0)),
    "blocks": (
        2,
        lambda: sampling.informed_blocks(
            toy_logdensity, PRIOR, 1.5, make_poor_kde(COORDINATE_BLOCKS), COORDINATE_BLOCKS, 0.5
        ),
    ),
    "refined": (
        3,
        lambda: sampling.refined(
            toy_logdensity,
            PRIOR,
            1,
            make_poor_mixture(ALL_BLOCKS),
            make_poor_kde(ALL_BLOCKS),
            0.5,
            0.4,
        ),
    ),
}


def make_keys(*shape):
    return jax.random.split(jax.random.key(0), shape)


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_recovers_weights_and_moments_of_three_modes(name):
    move_count, build_algorithm = KERNELS[name]
    chain_count = 31 if name in ("regenerative", "refined") else 191
    chains = Chains(
        Kernel(lambda *_: build_algorithm(), move_count),
        PRIOR,
        np.zeros(1),
        make_keys(1, chain_count),
    )
    warm_up, draws = chains.run(400), chains.run(1500, thin=3)
    density = np.exp(compute_component_logdensities(GRID)).sum(axis=1)
    chain_means = np.array([compute_statistics(chain).mean(axis=0) for chain in draws.position[0]])
    standard_error = chain_means.std(axis=0) / np.sqrt(chain_count)
    assert standard_error.max() < 0.03
    assert (
        abs(chain_means.mean(axis=0) - density @ compute_statistics(GRID) / density.sum())
        < 4 * standard_error
    ).all()
    assert (np.abs(draws.position) <= PRIOR.high).all()
    assert (warm_up.evaluations.max() > move_count) == (name == "regenerative")


@pytest.mark.parametrize(
    "density", [make_poor_kde(JOINT_BLOCK), make_poor_mixture(JOINT_BLOCK)], ids=["kde", "laplace"]
)
def test_proposal_logdensity_matches_histogram_of_samples(density):
    density = jax.tree.map(lambda x: x[0], density)
    draws = PRIOR.wrap(np.asarray(jax.jit(jax.vmap(density.sample))(make_keys(40_000))))
    masses = np.exp(jax.jit(jax.vmap(density.logdensity))(GRID)) * 12 * np.pi / len(GRID)
    histogram_options = {"bins": 5, "range": np.c_[PRIOR.low, PRIOR.high]}
    expected = np.histogram2d(*GRID.T, weights=masses, **histogram_options)[0]
    actual = np.histogram2d(*np.nan_to_num(draws, nan=99).T, **histogram_options)[0] / len(draws)
    np.testing.assert_allclose(actual, expected, atol=0.006)


def test_chain_is_independent_of_batch_and_sharding():
    prior = Prior(x=Normal())

    def build_algorithm(centre, step_size, _):
        return sampling.metropolis(lambda x: -5000 * jnp.sum((x - centre) ** 2), prior, step_size)

    kernel, centres = Kernel(build_algorithm), np.float32([1, -2])
    batched = Chains(kernel, prior, centres, make_keys(2, 2))
    single = Chains(kernel, prior, centres[1:], make_keys(2, 2)[1:, :1])
    assert len(batched._state.log_step_sizes.devices()) == min(jax.device_count(), 4)
    np.testing.assert_allclose(batched.run(30).position[1:, :1], single.run(30).position, atol=1e-5)
    batched.run(400, tune=True)
    draws = batched.run(2000)
    np.testing.assert_allclose(draws.position.mean(axis=(1, 2, 3)), centres, atol=0.003)
    np.testing.assert_allclose(draws.position.std(axis=(1, 2, 3)), 0.01, rtol=0.15)
    assert abs(draws.acceptance.mean() - 0.25) < 0.07


def test_prior_matches_scipy():
    prior = Prior(a=Uniform([0, 10], [1, 14]), b=Normal(2, 3, (1,)), c=Wrapped(0, 5))
    references = stats.uniform(0, 1), stats.uniform(10, 4), stats.norm(2, 3), stats.uniform(0, 5)
    draws = np.asarray(jax.jit(jax.vmap(prior.sample))(make_keys(4000)))
    assert (
        min(
            stats.kstest(x, reference.cdf).pvalue
            for x, reference in zip(draws.T, references, strict=True)
        )
        > 1e-3
    )
    expected = sum(reference.logpdf(x) for x, reference in zip(draws[0], references, strict=True))
    assert prior.logdensity(draws[0]) == pytest.approx(expected, abs=1e-4)
    assert prior.logdensity(draws[0] + 1) == -np.inf
    np.testing.assert_allclose(prior.wrap(np.array([7, 7, 7, -1.0])), [7, 7, 7, 4])
    assert {k: x.shape for k, x in prior.named(draws[:3]).items()} == {
        "a": (3, 2),
        "b": (3, 1),
        "c": (3,),
    }


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Prior(x=Uniform(1, 1)), "width above zero"),
        (lambda: Prior(x=Normal(0, np.inf)), "finite width"),
        (lambda: Prior(day=Uniform(2459000, 2459008)), "subtract an offset"),
        (lambda: sampling.observe(Scene(PRIOR, abs, 1.0), np.full((2, 2), np.nan)), "no pixel"),
        (lambda: Prior(x=(0, 1)), "use Uniform"),
        (lambda: Prior(x=Normal(shape=(129,))), "129 dimensions"),
        (lambda: Scene(PRIOR, abs, 0.0), "above zero"),
        (lambda: Scene(PRIOR, abs, 1.0, blocks=[["x"]]), "exactly once"),
        (lambda: Sampler(Scene(PRIOR, abs, 1.0)), "needs a proposal"),
        (lambda: Sampler(Scene(PRIOR, abs, 1.0), name="gibbs", chains=1), "chains=1"),
    ],
)
def test_invalid_arguments_raise_input_error(construct, message):
    with pytest.raises(InputError, match=message):
        construct()


def fit_refined_sampler(scene, **options):
    examples = sampling.simulate(scene, jax.random.key(0), 1000)
    return Sampler(scene, sampling.fit_proposal(scene, examples), "refined", chains=3, **options)


def test_linear_gaussian_posterior_matches_closed_form():
    rng = np.random.default_rng(0)
    basis = np.float32(rng.normal(size=(6, 7, 2, 3)) * [0.02, 1, 1] + rng.normal(size=(6, 7, 2, 1)))
    prior = Prior(a=Normal(1, 0.5), b=Normal(shape=(2,)))
    scene = Scene(
        prior,
        lambda parameters: (basis * jnp.append(parameters["a"], parameters["b"])).sum(axis=-1),
        sigma=0.7,
        blocks=[["a"], ["b"]],
        candidates=4,
    )
    image = np.float32(rng.normal(basis @ [1.3, 0.2, -1], 0.7))
    image[0] = np.nan
    draws, run_diagnostics, _ = fit_refined_sampler(scene)(
        jax.random.key(0), sampling.observe(scene, image)
    )
    design, observed = basis[1:].reshape(-1, 3) / 0.7, image[1:].ravel() / 0.7
    covariance = np.linalg.inv(design.T @ design + np.diag([4, 1, 1]))
    mean = covariance @ (design.T @ observed + [4, 0, 0])
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (np.vstack(draws.position) - mean).T)
    assert not run_diagnostics.problems
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(whitened), np.eye(3), atol=0.12)


def test_ring_shaped_modes_get_correct_weights():
    """The image encodes the distance from the origin or, for large x, from a second point."""

    def render(parameters):
        x, y = parameters["point"]
        return jnp.full((2, 2), jnp.minimum(jnp.hypot(x, y), 2 * jnp.hypot(x - 2.5, y)))

    scene = Scene(Prior(point=Uniform([-1.2, -1.2], [3.2, 1.2])), render, 0.01, candidates=32)
    sampler = fit_refined_sampler(scene)
    draws, run_diagnostics, _ = sampler(
        jax.random.key(0), sampling.observe(scene, np.full((2, 2), 1.001))
    )
    x, y = np.vstack(draws.position).T
    is_large_ring = x < 1.5
    assert not run_diagnostics.problems
    assert is_large_ring.mean() == pytest.approx(0.8, abs=0.05)  # It has four times the area.
    assert np.hypot(x, y)[is_large_ring].std() == pytest.approx(0.005, rel=0.1)
    assert (
        stats.kstest(np.arctan2(y, x)[is_large_ring], "uniform", (-np.pi, 2 * np.pi)).statistic
        < 0.06
    )

    _, run_diagnostics, _ = sampler(jax.random.key(0), sampling.observe(scene, np.eye(2) / 5 + 0.4))
    assert "do not explain the image" in run_diagnostics.problems[-1]


def test_search_agreement_reports_missed_modes():
    """There are 40 equal modes, and each search has four candidates."""
    scene = Scene(
        Prior(x=Uniform(0, 20)),
        lambda parameters: jnp.sin(2 * np.pi * parameters["x"])[None, None],
        0.01,
    )
    sampler = fit_refined_sampler(dataclasses.replace(scene, candidates=4), rounds=1)
    observation = sampling.observe(scene, np.full((1, 1), 0.31))
    assert sampler.prepare(jax.random.key(0), observation)[1].agreement < 0.6
    _, result = dataclasses.replace(sampler, rounds=8).prepare(jax.random.key(0), observation)
    assert result.agreement > 0.99
    np.testing.assert_allclose(result.weights, np.full(40, 1 / 40), rtol=0.1)


def test_discontinuous_renderer_finds_all_modes_or_reports_low_agreement():
    """The image determines a bar's position only up to a period, so there are 30 modes."""
    scene = Scene(
        Prior(x=Uniform(0, 30)),
        lambda parameters: (np.arange(8) / 8 < parameters["x"] % 1)[None],
        0.1,
    )
    observation = sampling.observe(scene, (np.arange(8) < 3)[None] + 0.01)
    learned = sampling.fit_proposal(scene, sampling.simulate(scene, jax.random.key(0), 20_000))
    sampler = Sampler(scene, learned, chains=3, bandwidth=0.004, local_share=0.2)
    draws, run_diagnostics, _ = sampler(jax.random.key(0), observation)
    assert sampler.name == "informed"
    assert (len(np.unique(draws.position // 1)), run_diagnostics.problems) == (30, [])
    one_cluster_sampler = dataclasses.replace(sampler, clusters=1, doublings=0)
    assert one_cluster_sampler(jax.random.key(0), observation).diagnostics.agreement < 0.9


# An image of 1.001 has equal modes at x = -1 and 1. One of 0.001 has one mode, at x = 0.
SYMMETRIC_SCENE = Scene(
    Prior(x=Uniform(-2, 2)),
    lambda parameters: jnp.full((2, 2), jnp.abs(parameters["x"])),
    sigma=0.01,
)


@pytest.mark.parametrize("name", ["metropolis", "informed"])
def test_chains_that_agree_on_one_of_two_modes_have_not_converged(name):
    examples = sampling.simulate(SYMMETRIC_SCENE, jax.random.key(0), 1000)
    learned = sampling.fit_proposal(SYMMETRIC_SCENE, examples)
    # The wide bandwidth makes jumps between modes rare, as in a scene of many parameters.
    sampler = Sampler(SYMMETRIC_SCENE, learned, name, draws=2000, bandwidth=2.0, local_share=0.98)
    observation, single_mode_count = sampling.observe(SYMMETRIC_SCENE, np.full((2, 2), 1.001)), 0
    for seed in range(16):
        draws, run_diagnostics, _ = dataclasses.replace(sampler, doublings=0)(
            jax.random.key(seed), observation
        )
        if len(np.unique(draws.position > 0)) == 1 and run_diagnostics.has_mixed:
            single_mode_count += 1
            assert run_diagnostics.agreement == pytest.approx(0.5, abs=0.2)
            assert "modes may be missing" in run_diagnostics.problems[0]
    assert single_mode_count

    _, run_diagnostics, _ = sampler(
        jax.random.key(0), sampling.observe(SYMMETRIC_SCENE, np.full((2, 2), 1e-3))
    )
    assert (run_diagnostics.problems, run_diagnostics.agreement) == ([], 1)


def test_mode_coverage_excludes_modes_that_chains_missed():
    observation = sampling.observe(SYMMETRIC_SCENE, np.full((2, 2), 1.001))
    modes = laplace.Modes(np.array([[-1.001], [1.001]]), np.zeros(2), np.ones((2, 1, 1)))
    search_result = SearchResult(modes, np.array([0.3, 0.7]), agreement=1.0)
    positive_draws = np.random.default_rng(0).normal(1.001, 0.005, (2, 100, 1))
    for signs, expected in (([1, 1], 0.7), ([-1, -1], 0.3), ([1, -1], 1)):
        draws = Draws(positive_draws * np.reshape(signs, (2, 1, 1)), None, None, None)
        actual = coverage.compute_mode_coverage(SYMMETRIC_SCENE, observation, draws, search_result)
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("field", diagnostics.Diagnostics._fields)
def test_nan_diagnostic_fails_its_check(field):
    run_diagnostics = diagnostics.Diagnostics(rhat=1.0, ess=1000.0, agreement=1.0, misfit=0.0)
    assert (
        len(run_diagnostics.problems),
        len(run_diagnostics._replace(**{field: np.nan}).problems),
    ) == (0, 1)


def test_scene_functions_use_highest_matmul_precision():
    """A CPU never rounds the operands, so the lowered programs are inspected."""

    def render(parameters, _factor=1):
        return jnp.ones((6, 8)) @ jnp.tile(parameters["x"][:, None], 4)

    scene = Scene(Prior(x=Normal(shape=(8,))), render, 0.01, lambda x: x[0].T @ x[1], coarse=render)
    position, image = scene.prior.mean, np.ones((6, 4, 1), np.float32)
    assert get_product_precisions(render, {"x": position}) == {"DEFAULT"}
    assert get_product_precisions(scene.image, position) == {"HIGHEST"}
    assert get_product_precisions(lambda x: scene.image(x, 2), position) == {"HIGHEST"}
    assert get_product_precisions(scene.compute_features, image) == {"HIGHEST"}


def test_noise_model_handles_tiny_units_and_clipped_black_background():
    noise, scene = np.random.default_rng(0).normal(size=(256, 256, 3)), Scene(PRIOR, abs, 2e-8)
    np.testing.assert_allclose(sampling.observe(scene, 1e-6 + 2e-8 * noise).weight, 5e7)
    observation = sampling.observe(Scene(PRIOR, abs, 0.02), np.round(5.1 * noise.clip(0)) / 255)
    assert diagnostics.compute_misfit(0 * noise, observation) < 3


def test_chains_in_different_modes_pass_rhat_but_fail_overlap():
    rng = np.random.default_rng(0)
    points = rng.choice([-1, 1], (4, 1000, 1)) + rng.normal(0, 0.01, (4, 1000, 2))
    assert diagnostics.compute_chain_overlap(points) == 1
    points[2:, :, 1] *= -1
    assert diagnostics.compute_rhat_and_ess(points)[0] < 1.01
    assert diagnostics.compute_chain_overlap(points) < 0.2
    assert diagnostics.compute_rhat_and_ess(np.zeros((4, 100, 1)))[0] == np.inf


def test_likelihood_of_clipped_and_quantised_pixels_matches_scipy():
    ramp = np.linspace(-0.5, 1.5, 400, dtype=np.float32).reshape(20, 20)
    scene = Scene(
        Prior(shift=Uniform(-1, 1)), lambda parameters: ramp + parameters["shift"], sigma=0.05
    )
    image = np.round(255 * np.random.default_rng(0).normal(ramp, 0.05).clip(0, 1)) / 255
    observation, shifts = sampling.observe(scene, image), np.float32([[-0.03], [0], [0.02], [0.2]])
    low = np.where(image == 0, -np.inf, image - 0.5 / 255)
    high = np.where(image == 1, np.inf, image + 0.5 / 255)
    references = [stats.norm(np.float64(ramp) + shift, 0.05) for shift in shifts]
    expected = [np.log(reference.cdf(high) - reference.cdf(low)).sum() for reference in references]
    actual = jax.jit(jax.vmap(scene.logdensity, (0, None)))(shifts, observation)
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), rtol=2e-3, atol=0.03)
    assert (
        diagnostics.compute_misfit(ramp[..., None], observation)
        < 3
        < diagnostics.compute_misfit(ramp[..., None] + 0.05, observation)
    )


@pytest.mark.parametrize(("edge", "expected"), [(jax.nn.sigmoid, True), (lambda x: x > 0, False)])
def test_hard_edges_are_not_differentiable(edge, expected):
    def render(parameters):
        distance = jnp.linalg.norm(
            np.indices((30, 30)) - parameters["centre"][:, None, None], axis=0
        )
        return edge(6 - distance) * distance / 10

    assert is_differentiable(Scene(Prior(centre=Uniform(8, 22, (2,))), render, 0.1)) == expected


@pytest.mark.parametrize("method", learning.PROPOSAL_METHODS)
def test_proposal_selects_same_groups_as_scikit_learn(method):
    prior = Prior(x=Uniform(0.1, 0.9, (3,)))
    scene = Scene(prior, lambda parameters: parameters["x"][None], 0.01)
    examples = sampling.simulate(scene, jax.random.key(0), 1000)
    learned = sampling.fit_proposal(scene, examples, method, members=20)
    image = np.float32([[0.31, 0.62, 0.47]])
    kde = jax.jit(sampling.build_proposal, static_argnums=0)(
        scene, learned, sampling.observe(scene, image)
    )
    origin, basis, centres = (learned.groups[i][0] for i in (0, 1, 4))
    points = (np.vstack([image, examples.features[0]]) - origin) @ basis
    if method == "forest":
        forest = RandomForestRegressor(10, max_depth=15, min_samples_leaf=20, random_state=0)
        groups = forest.fit(points[1:], (examples.positions - prior.mean) / prior.deviation).apply(
            points
        )
    else:
        groups = np.linalg.norm(points[:, None] - centres, axis=-1).argmin(axis=1, keepdims=True)
    weights = (groups[1:] == groups[0]) / np.sum(groups[1:] == groups[0], axis=0)
    mean = np.asarray(kde.weights[0]) @ np.asarray(kde.centres[0])
    np.testing.assert_allclose(mean, weights.mean(axis=1) @ examples.positions, atol=2e-3)
    np.testing.assert_allclose(mean, image[0], atol=0.12)
