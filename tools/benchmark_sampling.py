"""Compare the likelihood evaluation rate with NumPy's, and the effective sample rate with emcee's.

    python tools/benchmark_sampling.py WORKDIR...

Each WORKDIR is a run of one of the built-in scenes.
"""

import os
import time
from functools import partial

import jax
import numpy as np
import numpy_scenes
from absl import app, flags
from numpy_scenes import LogDensity
from timing import benchmark_calls, time_call

import imagine_jax
from imagine_jax.allocator import keep_freed_memory
from imagine_jax.evaluation.probabilistic.posterior import compute_rendering_rmse
from imagine_jax.recipes.sample.dataset import simulate_example
from imagine_jax.recipes.sample.serialisation import build_inference
from imagine_jax.sampling import Scene, observe
from imagine_jax.sampling.diagnostics import compute_rhat_and_ess, embed_angles
from imagine_jax.sampling.posterior import render_samples
from imagine_jax.sampling.refinement import map_in_batches

SECONDS = flags.DEFINE_float("seconds", 20, "The duration of each emcee run; 0 skips emcee.")
WALKER_COUNT = 64
_TIMED_POSITION_COUNT = 32
# The recipe evaluates its chains in batches of this size.
_BATCH_SIZE = 4


def sample_with_emcee(
    scene: Scene, logdensity: LogDensity, initial_positions: np.ndarray
) -> np.ndarray:
    """Sample `logdensity` within the prior of `scene`, with a walker per `initial_positions` row.

    Return the second half of each walker's draws.
    """
    import emcee

    def compute_bounded_logdensity(positions: np.ndarray) -> np.ndarray:
        is_in_support = numpy_scenes.is_in_support(scene.prior, positions)
        return np.where(is_in_support, logdensity(positions), -np.inf)

    sampler = emcee.EnsembleSampler(
        *initial_positions.shape, compute_bounded_logdensity, vectorize=True
    )
    rng_state = np.random.RandomState(0).get_state()
    initial_state = emcee.State(initial_positions.astype(np.float64), random_state=rng_state)
    start_time, draws = time.perf_counter(), []
    for state in sampler.sample(initial_state, iterations=None, store=False):
        draws.append(state.coords.copy())
        if time.perf_counter() - start_time > SECONDS.value and len(draws) > 16:
            break
    return np.stack(draws[len(draws) // 2 :], axis=1)


def benchmark_scene(workdir: str) -> None:
    """Print both comparisons for the model in `workdir`, on one simulated image."""
    saved = imagine_jax.load(workdir).saved
    inference, name = build_inference(saved), saved.config["scene"]
    scene = inference.scene
    truth, image, key = simulate_example(scene, 0, 0)
    renderers = {"room": numpy_scenes.render_rooms, "tiles": numpy_scenes.render_tiles}
    render = renderers.get(name) or numpy_scenes.build_body_renderer(inference.space)
    numpy_logdensities = [
        numpy_scenes.build_logdensity(scene, render, image, thread_count)
        for thread_count in (1, os.cpu_count() or 1)
    ]
    batched_logdensity = jax.jit(jax.vmap(scene.logdensity, (0, None)))
    observation = observe(scene, image)

    def compute_jax_logdensity(positions: np.ndarray) -> np.ndarray:
        return map_in_batches(lambda x: batched_logdensity(x, observation), positions, _BATCH_SIZE)

    def sample_posterior() -> np.ndarray:
        return inference.infer(image, key).posterior.draws.position

    prior_positions = np.asarray(jax.vmap(scene.prior.sample)(jax.random.split(key, WALKER_COUNT)))
    calls = [
        partial(logdensity, prior_positions[:_TIMED_POSITION_COUNT])
        for logdensity in (*numpy_logdensities, compute_jax_logdensity)
    ]
    values, milliseconds = benchmark_calls(calls, 15)
    np.testing.assert_allclose(values[0], values[-1], rtol=2e-3)
    *numpy_rates, jax_rate = 1000 * _TIMED_POSITION_COUNT / milliseconds
    print(
        f"{name}: evaluations/s, NumPy {max(numpy_rates):.0f}, ours {jax_rate:.0f},"
        f" ratio {jax_rate / max(numpy_rates):.1f}"
    )

    posterior_positions = np.unique(np.vstack(sample_posterior()), axis=0)  # This also compiles.
    methods = {"ours": sample_posterior}
    if SECONDS.value:
        run_emcee = partial(sample_with_emcee, scene)
        numpy_logdensity = numpy_logdensities[np.argmax(numpy_rates)]
        methods["emcee with NumPy"] = partial(run_emcee, numpy_logdensity, prior_positions)
        methods["emcee with our likelihood"] = partial(
            run_emcee, compute_jax_logdensity, prior_positions
        )
        if name == "body":
            positions = np.random.default_rng(0).permutation(posterior_positions)[:WALKER_COUNT]
            methods["emcee from our draws"] = partial(run_emcee, compute_jax_logdensity, positions)
    for label, method in methods.items():
        samples, seconds = time_call(method)
        rhat, ess = compute_rhat_and_ess(embed_angles(scene.prior, samples))
        rmse = compute_rendering_rmse(scene, truth, render_samples(scene, samples).mean(axis=0))
        print(
            f"  {label}: {seconds:.1f} s, R-hat {rhat:.3g}, ESS/s {ess / seconds:.3g},"
            f" RMSE {rmse:.2g}"
        )


def main(arguments: list[str]) -> None:
    keep_freed_memory()
    for workdir in arguments[1:]:
        benchmark_scene(workdir)


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
