"""Measure the throughput of the face model, and time plain VMP against BayesPy.

    python tools/benchmark_consensus.py WORKDIR

WORKDIR is a run of configs/consensus_face.py. The inputs are its held-out images.
"""

from functools import partial

import jax
import numpy as np
from absl import app, flags
from bayespy_face import run_vmp
from ml_collections import ConfigDict
from timing import benchmark_calls

import imagine_jax
from imagine_jax import messages
from imagine_jax.allocator import keep_freed_memory
from imagine_jax.recipes import consensus
from imagine_jax.recipes.consensus import serialisation
from imagine_jax.recipes.consensus.dataset import load_dataset, load_held_out_problems

SIMULATED = flags.DEFINE_bool("simulated", False, "Use simulated faces, which need no data set.")
ITERATIONS = 20


def main(arguments: list[str]) -> None:
    keep_freed_memory()
    model = imagine_jax.load(arguments[1])
    inference = consensus.inference_of(model)
    if SIMULATED.value:
        faces = np.array(messages.simulate(inference.model, jax.random.key(0), 540)[0]).clip(0, 1)
    else:
        dataset = load_dataset(ConfigDict(model.saved.config), model.saved.metadata)
        faces = load_held_out_problems(inference, dataset.evaluation, 0).observed
    calls = [partial(inference.batch, faces), partial(model, image=faces[0])]
    _, (batch_ms, single_ms) = benchmark_calls(calls, 5)
    print(f"A batch of {len(faces)}: {1000 * len(faces) / batch_ms:.0f} faces/s")
    print(f"One face: {single_ms:.1f} ms")

    _, priors = serialisation.restore_forests(model.saved.arrays)
    infer_beliefs = jax.jit(partial(messages.infer, inference.model, iterations=ITERATIONS))
    calls = [
        partial(infer_beliefs, faces[1]),
        partial(run_vmp, priors, faces[1], inference.options.sigma, ITERATIONS),
    ]
    (beliefs, (bayespy_means, engine)), (jax_ms, bayespy_ms) = benchmark_calls(calls, 3)
    max_error = max(
        np.abs(beliefs[name].moments.mean - mean).max() for name, mean in bayespy_means.items()
    )
    elbo = messages.elbo(inference.model, faces[1], beliefs)
    print(f"{ITERATIONS} sweeps: {jax_ms:.1f} ms, and {bayespy_ms:.0f} ms in BayesPy")
    print(f"Ratio: {bayespy_ms / jax_ms:.0f}. The means differ by at most {max_error:.1e}")
    print(f"ELBO: {elbo:.1f}, and {engine.compute_lowerbound():.1f} in BayesPy")


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
