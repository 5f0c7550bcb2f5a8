"""The time that `layers` takes for a photo, a further prompt and a large file; its compilations.

The photo is free_photos/dog.png, resampled to each size. A warm time is the median over photos
that the model has not seen, so that no cached features are reused.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from absl import flags
from common import DATA_DIR, get_output_path, print_table, run_experiment
from PIL import Image

import imagine_jax
from imagine_jax.image.conversion import dequantise_image, quantise_image
from imagine_jax.image.resampling import resample_image
from imagine_jax.io.images import read_image
from imagine_jax.recipes import layers
from imagine_jax.recipes.model import Model, untrained

WORKDIR = flags.DEFINE_string("workdir", None, "Time this model, in place of the untrained one.")
REPEAT_COUNT = flags.DEFINE_integer("repeats", 5, "The number of calls behind each median.", 1)
TIME_COMMANDS = flags.DEFINE_bool("commands", True, "Time `imagine apply` at 12 megapixels.")
# Each size is a height and a width.
PHOTO_SIZE, LARGE_SIZE = (480, 640), (3000, 4000)
MIXED_SIZES = [(480, width) for width in (360, 417, 480, 533, 600, 651, 720, 853)]
# JAX reports this for each program that it lowers, even if the persistent cache has it.
COMPILATION_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"


def load_model(has_texture: bool) -> Model:
    """Return the model of --workdir or the untrained one, with texture if `has_texture`."""
    if WORKDIR.value:
        return imagine_jax.load(WORKDIR.value, texture=has_texture)
    config = layers.defaults()
    config.texture.enabled = has_texture
    return untrained(config)


def time_calls(calls: Iterable[Callable[[], object]]) -> list[float]:
    """Return the seconds that each of `calls` takes."""
    seconds = []
    for call in calls:
        start_time = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start_time)
    return seconds


def time_warm_calls(calls: Iterable[Callable[[], object]]) -> dict[str, float]:
    """Return a table row with the median time of `calls`, except the first."""
    return {"seconds": float(np.median(time_calls(calls)[1:]))}


def time_mixed_sizes(model: Model, photo: np.ndarray) -> dict[str, float]:
    """Return a table row for `model`, cold, on `photo` at each of `MIXED_SIZES`."""
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    jax.clear_caches()
    calls = [partial(model, image=resample_image(photo, *size)) for size in MIXED_SIZES]
    return {"seconds": sum(time_calls(calls)), "compilations": events.count(COMPILATION_EVENT)}


def time_command(path: Path, has_texture: bool) -> dict[str, float]:
    """Return a table row for `imagine apply` on `path`, once its programs are in the cache."""
    command = [sys.executable, "-m", "imagine_jax", "apply", WORKDIR.value or "layers", str(path)]
    command += [f"--out={path.with_suffix('')}", "--overwrite", f"--texture={has_texture}"]
    return time_warm_calls([partial(subprocess.check_output, command)] * 2)


def main() -> None:
    original = dequantise_image(read_image(Path(DATA_DIR.value, "free_photos", "dog.png")).pixels)
    photo, indices = resample_image(original, *PHOTO_SIZE), range(REPEAT_COUNT.value + 1)
    smooth_model, table = load_model(has_texture=False), {}
    table[f"{len(MIXED_SIZES)} sizes, cold"] = time_mixed_sizes(smooth_model, original)
    for label, model, first_shift in (
        ("640x480, without texture", smooth_model, 1),
        ("640x480, with texture", load_model(has_texture=True), 1 + len(indices)),
    ):
        photos = [np.roll(photo, first_shift + index, axis=1) for index in indices]
        table[label] = time_warm_calls(partial(model, image=x) for x in photos)
    for name, prompts in {
        "points": [[(320 + 5 * index, 240)] for index in indices],
        "box": [(120 + 5 * index, 60, 600, 460) for index in indices],
    }.items():
        calls = (partial(smooth_model, image=photo, **{name: prompt}) for prompt in prompts)
        table[f"A further prompt: {name}"] = time_warm_calls(calls)
    if TIME_COMMANDS.value:
        path = get_output_path("layers_12_megapixels.jpg")
        pixels = quantise_image(resample_image(original, *LARGE_SIZE), np.uint8)
        Image.fromarray(pixels).save(path, quality=90)
        table["The command at 12 megapixels, without texture"] = time_command(path, False)
        table["The command at 12 megapixels, with texture"] = time_command(path, True)
    print_table(table, ("seconds", "compilations"))


if __name__ == "__main__":
    run_experiment(main)
