"""Denoising held-out greyscale photos at a noise sigma of 25/255, against OpenCV's filters."""

from common import run_experiment
from opencv_filters import denoise_bilateral, denoise_non_local_means
from restoration import Baseline, compare_methods

BASELINES = {
    "OpenCV bilateral": Baseline(
        denoise_bilateral, {"px": (1, 1.5, 2, 3), "levels": (40, 55, 70, 90)}
    ),
    "OpenCV non-local means": Baseline(
        denoise_non_local_means,
        {"h": (22, 25, 28, 31, 34), "patch": (3, 5, 7), "search": (7, 11, 21)},
    ),
}

if __name__ == "__main__":
    run_experiment(lambda: compare_methods("denoise_bsds", BASELINES, ["psnr"]))
