"""Time the backbone against `transformers` on PyTorch, in float32 and in alternating calls."""

import time
from functools import partial

import numpy as np
from absl import app, flags
from timing import time_call, time_rounds
from transformers_baseline import prepare_dinov2
from workloads import make_photo

from imagine_jax.storage.backbones import DEFAULT_BACKBONE, load_backbone

BACKBONE = flags.DEFINE_string("backbone", DEFAULT_BACKBONE, "A Hub name or a directory.")
SIZES = flags.DEFINE_list("sizes", ["224", "336", "518"], "The sides of the images, in pixels.")
ROUND_COUNT = flags.DEFINE_integer("rounds", 15, "The number of timed calls of each.", 1)


def main(_: list[str]) -> None:
    backbone = load_backbone(BACKBONE.value)
    print(
        "| Input | First call (s) | Ours (ms) | `transformers` (ms) | Speed-up"
        f" | Largest difference in the class token |\n{'|---' * 6}|"
    )
    for size in map(int, SIZES.value):
        image = make_photo(size, size)
        calls = [partial(backbone, image), prepare_dinov2(BACKBONE.value, image)]
        (features, first_seconds), (expected, _seconds) = map(time_call, calls)
        # Each library's threads busy-wait after a call, which would slow the other's next call.
        pause = partial(time.sleep, 0.3)
        seconds = time_rounds([pause, calls[0], pause, calls[1]], ROUND_COUNT.value)
        ours, theirs = 1000 * np.median(seconds[:, 1::2], axis=0)
        print(
            f"| {size}x{size} | {first_seconds:.1f} | {ours:.0f} | {theirs:.0f}"
            f" | {theirs / ours:.2f}x | {np.abs(features.class_token - expected).max():.0e} |"
        )


if __name__ == "__main__":
    flags.FLAGS.verbosity = -1
    app.run(main)
