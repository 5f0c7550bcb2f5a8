"""Time in-painting with texture: against PyPatchMatch, on 12 megapixels, and on mixed sizes.

    python tools/benchmark_inpaint.py --data_dir=DATA            # the untrained model
    python tools/benchmark_inpaint.py --data_dir=DATA WORKDIR    # a trained one

Our calls include every conversion and copy, and PyPatchMatch's start from 8-bit pixels. A cold
command has an empty compilation cache. Memory is the peak resident set size, on Linux only.
"""

import runpy
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from absl import app, flags
from baselines import prepare_patchmatch
from PIL import Image
from processes import ResourceUsage, measure_process, start_command
from timing import benchmark_calls
from workloads import load_target, make_photo

from imagine_jax.image.batching import subsample_evenly
from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.io.images import read_image

DATA_DIR = flags.DEFINE_string("data_dir", None, "The directory that holds inpainting/val/.")
REPORTS = flags.DEFINE_list(
    "reports", "baseline,large_photo,mixed_sizes", "The measurements to make."
)
PHOTO_COUNT = flags.DEFINE_integer("photos", 20, "The photos of `baseline` and `mixed_sizes`.", 1)
WIDTH = flags.DEFINE_integer(
    "width", 4000, "The width of the large photo, whose aspect is 4:3.", 64
)
HOLE_FRACTION = 0.05
_MIXED_SIZE_RANGE_PX = 200, 2000
_ROUND_COUNT = 3


def make_compact_hole(height: int, width: int) -> np.ndarray:
    """Return a central ellipse that covers `HOLE_FRACTION` of `height` by `width`."""
    y, x = np.ogrid[:height, :width]
    return np.pi * ((y / height - 0.5) ** 2 + (x / width - 0.5) ** 2) < HOLE_FRACTION


def make_stroke_hole(height: int, width: int) -> np.ndarray:
    """Return a sinusoidal stroke across all of `width`, which covers `HOLE_FRACTION`."""
    y, x = np.ogrid[:height, :width]
    return abs(y / height - 0.5 - 0.4 * np.sin(2 * np.pi * x / width)) < HOLE_FRACTION / 2


def write_example(directory: Path, stem: str, hole: np.ndarray) -> None:
    """Write `hole` and a JPEG photo of its size as `stem`, in `holes` and `photos`."""
    for name in ("photos", "holes"):
        (directory / name).mkdir(exist_ok=True)
    pixels = quantise_image(make_photo(*hole.shape), np.uint8)
    Image.fromarray(pixels).save(directory / "photos" / f"{stem}.jpg", quality=90)
    Image.fromarray(hole).save(directory / "holes" / f"{stem}.png")


def measure_command(target: str, directory: Path) -> ResourceUsage:
    """Run `imagine apply` with `target` on the examples in `directory`, which holds its cache."""
    arguments = directory / "photos", f"--hole={directory / 'holes'}", f"--out={directory / 'out'}"
    process = start_command(directory / "cache", "apply", target, *arguments, "--overwrite")
    return measure_process(process)


def count_compilations(directory: Path) -> int:
    """Return the number of programs that `measure_command` has compiled in `directory`."""
    return len(list((directory / "cache" / "compiled").glob("*-cache")))


def report_baseline(target: str) -> None:
    """Print the warm time of `target` and of PyPatchMatch, on 256x256 photos with random holes."""
    if not (paths := sorted(Path(DATA_DIR.value or "", "inpainting", "val").glob("*.jpg"))):
        raise app.UsageError("`baseline` needs a --data_dir that holds inpainting/val/")
    module = runpy.run_path(str(Path(__file__).parents[1] / "experiments" / "hole_masks.py"))
    model, paths = load_target(target), subsample_evenly(paths, PHOTO_COUNT.value)
    print("| Holes | PyPatchMatch (ms) | Ours (ms) | Speed-up | Minimum speed-up |")
    for kind in ("ellipses", "strokes"):
        timings = []
        for path, hole in zip(paths, module["sample_holes"](kind, len(paths)), strict=True):
            inputs = {"image": dequantise_image(read_image(path).pixels), "hole": hole}
            calls = [prepare_patchmatch(model, **inputs), partial(model, **inputs)]
            timings.append(benchmark_calls(calls, _ROUND_COUNT)[1])
        baseline_ms, jax_ms = np.median(timings, axis=0)
        print(
            f"| {kind} | {baseline_ms:.0f} | {jax_ms:.0f} | {baseline_ms / jax_ms:.1f}x"
            f" | {min(a / b for a, b in timings):.1f}x |",
            flush=True,
        )


def report_large_photo(target: str) -> None:
    """Print the time and the peak memory of `imagine apply` with `target` on one large JPEG."""
    height, width = WIDTH.value * 3 // 4, WIDTH.value
    print("| Hole | Cold command (s) | Peak memory (GB) | Warm command (s) | Peak memory (GB) |")
    for name, make_hole in {"Compact": make_compact_hole, "Stroke": make_stroke_hole}.items():
        with tempfile.TemporaryDirectory() as directory:
            write_example(Path(directory), "photo", hole := make_hole(height, width))
            cold, warm = (measure_command(target, Path(directory)) for _ in range(2))
        print(
            f"| {name}, {hole.mean():.1%} of {width}x{height} | {cold.seconds:.1f}"
            f" | {cold.peak_gb:.2f} | {warm.seconds:.1f} | {warm.peak_gb:.2f} |",
            flush=True,
        )


def report_mixed_sizes(target: str) -> None:
    """Print the compilations and the time of `target` for one photo, and for many sizes."""
    sizes = np.random.default_rng(0).integers(*_MIXED_SIZE_RANGE_PX, (PHOTO_COUNT.value, 2))
    print("| Photos | Megapixels | Compilations | Cold command (s) | Warm command (s) |")
    for selected_sizes in (sizes[:1], sizes):
        with tempfile.TemporaryDirectory() as directory:
            for index, size in enumerate(selected_sizes):
                make_hole = make_stroke_hole if index % 2 else make_compact_hole
                write_example(Path(directory), str(index), make_hole(*size))
            cold, warm = (measure_command(target, Path(directory)) for _ in range(2))
            compilation_count = count_compilations(Path(directory))
        print(
            f"| {len(selected_sizes)} | {selected_sizes.prod(axis=1).sum() / 1e6:.1f}"
            f" | {compilation_count} | {cold.seconds:.1f} | {warm.seconds:.1f} |",
            flush=True,
        )


def main(arguments: list[str]) -> None:
    report_functions = {
        "baseline": report_baseline,
        "large_photo": report_large_photo,
        "mixed_sizes": report_mixed_sizes,
    }
    if unknown := set(REPORTS.value) - report_functions.keys():
        raise app.UsageError(f"no report {min(unknown)!r}; choose from {[*report_functions]}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for target in arguments[1:] or ["inpaint"]:
        for name in REPORTS.value:
            print(f"\n{target}: {name}")
            report_functions[name](target)


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
