"""Measure the time and peak memory of `imagine apply` on a 24-megapixel photo.

    python tools/benchmark_large_photo.py WORKDIR...

For a custom model that needs its config file, pass WORKDIR=CONFIG.py.
"""

import struct
import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import pyvips
from absl import app, flags
from processes import measure_process, start_command

import imagine_jax

WIDTH = flags.DEFINE_integer("width", 6000, "The width of the photo, whose aspect ratio is 3:2.")
PHOTOS = flags.DEFINE_list("photos", ["rgb8.jpg", "rgba16.png"], "The input files to time.")
HOLES = flags.DEFINE_list("holes", ["small", "scattered", "huge"], "The hole masks to time.")
# A PNG whose header declares 200 megapixels, which `apply` must reject.
_OVERSIZED_FILE = "header200.png"


def write_inputs(directory: Path, width: int, height: int) -> None:
    """Write photos and masks of `width` by `height` into `directory`, streamed by libvips."""
    perlin = [pyvips.Image.perlin(width, height, cell_size=size) for size in (300, 410, 520)]
    noise = pyvips.Image.gaussnoise(width, height, mean=0, sigma=0.01, seed=0)
    colours = 0.5 + 0.4 * perlin[0].bandjoin(perlin[1:]) + 0.1 * (perlin[0] > 0) / 255 + noise
    (255 * colours).cast("uchar").copy(interpretation="srgb").jpegsave(directory / "rgb8.jpg", Q=90)
    rgba16 = (65535 * colours.bandjoin(2 + 8 * perlin[1])).cast("ushort")
    rgba16.copy(interpretation="rgb16").pngsave(directory / "rgba16.png", compression=1)
    rgba16[1].shrink(8, 8).copy(interpretation="grey16").pngsave(directory / "coarse.png")
    x, y = pyvips.Image.xyz(width, height).bandsplit()
    centre_distance = abs(x / width - 0.5).maxpair(abs(y / height - 0.5))
    holes = {
        "small": centre_distance < 0.02,
        "scattered": (x % 200 < 20) & (y % 200 < 20),
        "huge": centre_distance < 0.45,
    }
    for name, hole in holes.items():
        hole.copy(interpretation="b-w").pngsave(directory / f"{name}.png", compression=1)

    # Overwrite the width and the height in the IHDR chunk, and then its checksum.
    content = bytearray(pyvips.Image.black(8, 8).pngsave_buffer())
    content[16:24] = struct.pack(">II", 20000, 10000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (directory / _OVERSIZED_FILE).write_bytes(content)


def iterate_cases(input_names: Collection[str]) -> Iterator[tuple[list[str], int]]:
    """Yield the input arguments for a model with `input_names`, and each expected exit status."""
    hole_flags = [[f"--hole={name}.png", "--noinvert_hole"] for name in HOLES.value]
    hole_flags = hole_flags if "hole" in input_names else [[]]
    cases = [(photo, paired_flags) for photo in PHOTOS.value for paired_flags in hole_flags]
    for photo, paired_flags in [*cases, (_OVERSIZED_FILE, hole_flags[0])]:
        inputs = ["coarse.png", f"--guide={photo}"] if "guide" in input_names else [photo]
        yield [*inputs, *paired_flags], int(photo == _OVERSIZED_FILE)


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), WIDTH.value, WIDTH.value * 2 // 3)
        print("| Model | Input | Seconds | Peak memory (GB) |\n|---|---|---|---|")
        for argument in arguments[1:]:
            workdir, *config_paths = (Path(path).resolve() for path in argument.split("=", 1))
            model = imagine_jax.load(workdir, None, *config_paths)
            options = [*(f"--config={path}" for path in config_paths), "--out=out", "--overwrite"]
            for inputs, expected_status in iterate_cases(model.signature.inputs):
                process = start_command(
                    Path(directory, "cache"), "apply", workdir, *inputs, *options, cwd=directory
                )
                seconds, peak_gb = measure_process(process, expected_status)
                cells = workdir.name, " ".join(inputs), f"{seconds:.1f}", f"{peak_gb:.2f}"
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
