"""Time `dense_crf` against pydensecrf on photos, including the construction of the lattices.

Both receive the same smooth random probabilities with noise, and their calls are interleaved.
pydensecrf's time excludes the conversion to unaries, while ours includes it and all copies.
"""

import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from baselines import prepare_pydensecrf
from synthetic_data import make_probabilities
from timing import benchmark_calls, time_rounds

from imagine_jax import bilateral
from imagine_jax.image.conversion import dequantise_image
from imagine_jax.io.images import read_image, resize_image

DATA_DIR = flags.DEFINE_string(
    "data_dir", None, "The directory that holds davis/ and msrc/.", required=True
)
REPORTS = flags.DEFINE_list(
    "reports", "baseline,transforms,mixed_sizes,scaling,accuracy", "The measurements to make."
)

# Prints the seconds of the first call and the peak memory in GB. It avoids `ru_maxrss`, which would
# report the peak of the parent process.
_FIRST_CALL_SCRIPT = """
import re, sys, time, numpy as np
from imagine_jax.bilateral import dense_crf
with np.load(sys.argv[1]) as arrays:
    inputs = [*arrays.values()]
start_time = time.perf_counter()
dense_crf(*inputs).block_until_ready()
seconds = time.perf_counter() - start_time
print(seconds, int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) * 1024e-9)
"""


class CrfInputs(NamedTuple):
    """Class probabilities, and the 8-bit pixels of an image or a volume."""

    probabilities: np.ndarray
    pixels: np.ndarray

    def prepare_call(self) -> partial[jax.Array]:
        """Return a call of `dense_crf` on these inputs."""
        return partial(bilateral.dense_crf, self.probabilities, dequantise_image(self.pixels))


def _list_first_frames() -> list[Path]:
    return sorted(Path(DATA_DIR.value, "davis").rglob("00000.jpg"))


def load_photos(size: tuple[int, int], count: int, label_count: int) -> list[CrfInputs]:
    """Return the first frames of `count` DAVIS clips at `size`, with `label_count` classes."""
    photos = (resize_image(read_image(x).pixels, *size) for x in _list_first_frames()[:count])
    return [
        CrfInputs(make_probabilities(size, label_count, seed), np.array(pixels))
        for seed, pixels in enumerate(photos)
    ]


def load_volume(size: int, label_count: int) -> list[CrfInputs]:
    """Return a cube of `size` with `label_count` classes, from a clip that loops back and forth."""
    paths = sorted(_list_first_frames()[0].parent.iterdir())
    frames = [resize_image(read_image(path).pixels, size, size)[..., 1:2] for path in paths]
    volume = np.stack([*itertools.islice(itertools.cycle(frames + frames[::-1]), size)])
    return [CrfInputs(make_probabilities([size] * 3, label_count, 0), volume)]


def make_noise_image(size: tuple[int, int], label_count: int) -> list[CrfInputs]:
    """Return an image of uniform noise of `size`, with `label_count` classes."""
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    return [CrfInputs(make_probabilities(size, label_count, 0), pixels)]


def measure_first_call(inputs: CrfInputs) -> tuple[float, float]:
    """Return the seconds and the peak memory in GB of `dense_crf` on `inputs` in a new process."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "inputs.npz"), *inputs.prepare_call().args)
        output = subprocess.check_output([sys.executable, "-c", _FIRST_CALL_SCRIPT, path])
    seconds, peak_gb = map(float, output.split())
    return seconds, peak_gb


def report_baseline() -> None:
    """Print the time and the label agreement of both implementations on each type of input."""
    loaders = {
        "375x500": partial(load_photos, (375, 500), 12),
        "100x100": partial(load_photos, (100, 100), 12),
        "1080x1920": partial(load_photos, (1080, 1920), 2),
        "128x128x128": partial(load_volume, 128),
        "375x500 noise": partial(make_noise_image, (375, 500)),
    }
    print(
        "| Input | Labels | pydensecrf (ms) | Ours (ms) | Speed-up | Minimum speed-up |"
        " Minimum agreement | First call (s) |"
    )
    for (name, load_inputs), label_count in itertools.product(loaders.items(), (21, 2)):
        cases, timings, agreements = load_inputs(label_count), [], []
        for inputs in cases:
            calls = [prepare_pydensecrf(*inputs), inputs.prepare_call()]
            (expected, actual), milliseconds = benchmark_calls(calls, 3)
            labels = np.asarray(actual).argmax(axis=-1).ravel()
            agreements.append(np.mean(expected.argmax(axis=0) == labels))
            timings.append(milliseconds)
        baseline_ms, jax_ms = np.mean(timings, axis=0)
        print(
            f"| {name} | {label_count} | {baseline_ms:.1f} | {jax_ms:.1f}"
            f" | {baseline_ms / jax_ms:.1f}x | {min(a / b for a, b in timings):.1f}x"
            f" | {min(agreements):.2%} | {measure_first_call(cases[0])[0]:.1f} |",
            flush=True,
        )


def report_transforms() -> None:
    """Print the time of `dense_crf` under `jit`, `vmap` and `grad`."""

    def compute_loss(probabilities: jax.Array, kernels: Any, image: jax.Array) -> jax.Array:
        return jnp.vdot(bilateral.dense_crf(probabilities, image, kernels=kernels), probabilities)

    def compute_weights_loss(probabilities: jax.Array, weights: Any, image: jax.Array) -> jax.Array:
        spatial = bilateral.spatial_kernel(3, weights[0])
        kernels = spatial, bilateral.bilateral_kernel(compatibility=weights[1])
        return compute_loss(probabilities, kernels, image)

    print("| Labels | Call | ms | Relative to `jit` |")
    for label_count in (21, 2):
        cases = (inputs.prepare_call().args for inputs in load_photos((375, 500), 4, label_count))
        batch = jax.device_put([np.stack(arrays) for arrays in zip(*cases, strict=True)])
        probabilities, image = (array[0] for array in batch)
        loss_arguments = probabilities, bilateral.DEFAULT_KERNELS, image
        calls = {
            "`jit`": partial(jax.jit(bilateral.dense_crf), probabilities, image),
            "no `jit`": partial(bilateral.dense_crf, probabilities, image),
            "`jit(vmap)` of 4": partial(jax.jit(jax.vmap(bilateral.dense_crf)), *batch),
            "forward and backward, probabilities": partial(
                jax.jit(jax.value_and_grad(compute_loss)), *loss_arguments
            ),
            "forward and backward, also weights": partial(
                jax.jit(jax.value_and_grad(compute_weights_loss, (0, 1))),
                *(probabilities, (3.0, 10.0), image),
            ),
            "forward and backward, also weights and sigmas": partial(
                jax.jit(jax.value_and_grad(compute_loss, (0, 1))), *loss_arguments
            ),
        }
        _, timings = benchmark_calls([*calls.values()], 7)
        for name, ms in zip(calls, timings, strict=True):
            print(f"| {label_count} | {name} | {ms:.0f} | {ms / timings[0]:.1f}x |", flush=True)


def report_mixed_sizes() -> None:
    """Print the total time, including compilation, for photos that are cropped to random sizes."""
    rng, calls = np.random.default_rng(0), []
    for path in sorted(Path(DATA_DIR.value, "msrc", "JPEGImages").iterdir())[::5]:
        pixels = np.array(read_image(path).pixels[rng.integers(40) :, rng.integers(60) :])
        inputs = CrfInputs(make_probabilities(pixels.shape[:2], 21, 0), pixels)
        calls += [prepare_pydensecrf(*inputs), inputs.prepare_call()]
    baseline_seconds, jax_seconds = time_rounds(calls, 1).reshape(-1, 2).T
    compilation_count = np.sum(jax_seconds > 5 * np.median(jax_seconds))
    print(
        f"{len(jax_seconds)} photos of mixed sizes: pydensecrf {baseline_seconds.sum():.1f} s;"
        f" ours {jax_seconds.sum():.1f} s, of which {compilation_count} calls compiled"
    )


def report_scaling() -> None:
    """Print the time and the peak memory as functions of the image size."""
    print("| Megapixels | Labels | ms per megapixel | Peak memory (GB) |")
    for label_count, size in itertools.product((21, 2), (500, 1000, 2000, 3000)):
        (inputs,) = load_photos((size, size), 1, label_count)
        _, (milliseconds,) = benchmark_calls([inputs.prepare_call()], 3)
        megapixels = size**2 / 1e6
        print(
            f"| {megapixels:g} | {label_count} | {milliseconds / megapixels:.0f}"
            f" | {measure_first_call(inputs)[1]:.1f} |",
            flush=True,
        )


def report_accuracy() -> None:
    """Print the lattice's error in filtering photos with the default bilateral kernel."""
    errors = []
    for _, pixels in load_photos((375, 500), 12, 2):
        colours, (y, x) = pixels.astype(np.float32).reshape(-1, 3), np.indices(pixels.shape[:2])
        features = np.c_[x.ravel() / 80, y.ravel() / 80, colours / 13].astype(np.float32)
        filtered = np.asarray(bilateral.gaussian_filter(colours, features))
        for index in np.random.default_rng(0).choice(len(colours), 200):
            weights = np.exp(-np.sum((features - features[index]) ** 2, axis=1) / 2)
            errors.append(np.abs(filtered[index] - np.average(colours, 0, weights)))
    print(
        f"Error against brute force, in 8-bit units: mean {np.mean(errors):.2f},"
        f" maximum {np.max(errors):.1f}"
    )


def main(_: list[str]) -> None:
    report_functions = {
        "baseline": report_baseline,
        "transforms": report_transforms,
        "mixed_sizes": report_mixed_sizes,
        "scaling": report_scaling,
        "accuracy": report_accuracy,
    }
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in REPORTS.value:
        report_functions[name]()


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
