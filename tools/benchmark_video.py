"""Measure the frame rate and peak memory of `propagate`, untrained and for each named workdir."""

import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags
from processes import measure_process, start_command
from synthetic_data import write_png, write_video
from timing import time_rounds

import imagine_jax
from imagine_jax.evaluation.labelling.propagation import warp_values
from imagine_jax.image.conversion import compute_luma, dequantise_image, quantise_image
from imagine_jax.io.images import read_image, resize_image
from imagine_jax.io.labels import maps
from imagine_jax.recipes import propagate
from imagine_jax.recipes.model import Model, untrained

DATA_DIR = flags.DEFINE_string("data_dir", None, "The directory that holds davis/.", required=True)
FRAME_COUNTS = flags.DEFINE_list("lengths", ["30", "300"], "The video lengths, in frames.")
WIDTH = flags.DEFINE_integer("width", 854, "The frame width, in pixels.")
USES = flags.DEFINE_list("uses", ["objects", "labels", "colour"], "The uses to time untrained.")
TIME_COMMANDS = flags.DEFINE_bool("commands", True, "Also time `imagine apply`.")
LABEL_COUNT = 11


def load_inputs() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the frames of DAVIS's first clip and the first frame's values, for each use.

    The scene labels are synthetic: the object, and horizontal bands around it.
    """
    clip_directory = min(Path(DATA_DIR.value, "davis", "JPEGImages", "480p").iterdir())
    size = WIDTH.value * 9 // 16, WIDTH.value
    paths = sorted(clip_directory.iterdir())
    frames = dequantise_image(np.array([resize_image(read_image(x).pixels, *size) for x in paths]))
    mask_path = Path(f"{clip_directory}/00000.png".replace("JPEGImages", "Annotations"))
    is_object = resize_image(read_image(mask_path).pixels, *size)[..., 0] > 127
    labels = np.where(is_object, 0, 1 + np.indices(size)[0] * (LABEL_COUNT - 1) // size[0])
    return {
        "objects": (frames, is_object),
        "labels": (frames, labels),
        "colour": (compute_luma(frames), frames[0]),
    }


def measure_python_calls(model: Model, frames: np.ndarray, first: np.ndarray) -> list[str]:
    """Return table cells for `model` on `frames` and `first`, called from Python.

    They are the seconds of the first call, the later frame rate, and that of flow warping.
    """
    values = np.atleast_3d(first)[..., :2]
    values = (values == np.arange(LABEL_COUNT) if first.dtype.kind == "i" else values).astype("f4")

    def run_model() -> None:
        model(frames=frames, first=first)

    (seconds,) = time_rounds([run_model, run_model, lambda: [*warp_values(frames, values)]], 1)
    return [f"{value:.1f}" for value in (seconds[0], *((len(frames) - 1) / seconds[1:]))]


def measure_commands(
    target: str, frames: np.ndarray, first: np.ndarray, directory: Path
) -> list[str]:
    """Return table cells for `imagine apply target`, on `frames` and `first` in `directory`.

    Each has the time and peak memory for one video length. The first length runs twice, since the
    first command has an empty cache.
    """
    first_path, video_path = directory / "first.png", directory / "clip.mp4"
    if first.ndim == 3:
        write_png(first_path, quantise_image(first, np.uint8))
    else:
        legend = maps.Legend(np.arange(LABEL_COUNT, dtype=np.uint8))
        with maps.open_label_writer(first_path, legend) as write_rows:
            write_rows(first.astype(int))
    pixels = quantise_image(np.broadcast_to(frames, (*frames.shape[:3], 3)), np.uint8)
    arguments = video_path, f"--first={first_path}", f"--out={directory / 'out'}", "--overwrite"
    cells = []
    for frame_count in map(int, [FRAME_COUNTS.value[0], *FRAME_COUNTS.value]):
        # The clip plays forwards and backwards, so that it has no cut.
        looped_frames = itertools.cycle([*pixels, *pixels[-2:0:-1]])
        write_video(video_path, itertools.islice(looped_frames, frame_count))
        process = start_command(
            directory / "cache", "apply", target, *arguments, stderr=subprocess.DEVNULL
        )
        cells.append("{:.1f} s, {:.2f} GB".format(*measure_process(process)))
    return cells


def main(arguments: list[str]) -> None:
    inputs_by_use = load_inputs()
    cases = [("propagate", untrained(propagate.defaults()), use) for use in USES.value]
    for workdir in arguments[1:]:
        model = imagine_jax.load(workdir)
        cases.append((workdir, model, model.saved.metadata["use"]))
    if TIME_COMMANDS.value:
        print(f"| Model | Use | Cold | {' | '.join(f'{n} frames' for n in FRAME_COUNTS.value)} |")
        for target, _, use in cases:
            with tempfile.TemporaryDirectory() as directory:
                cells = measure_commands(target, *inputs_by_use[use], Path(directory))
            print(f"| {Path(target).name} | {use} | {' | '.join(cells)} |", flush=True)
    print("\n| Model | Use | First call (s) | Frames/s | Frames/s of flow warping |")
    for target, model, use in cases:
        cells = measure_python_calls(model, *inputs_by_use[use])
        print(f"| {Path(target).name} | {use} | {' | '.join(cells)} |")


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
