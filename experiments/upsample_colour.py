"""Upsampling held-out photos' colours by 8 with a greyscale guide, against OpenCV's filters."""

from common import run_experiment
from opencv_filters import upsample_guided, upsample_joint_bilateral
from restoration import Baseline, compare_methods

BASELINES = {
    "OpenCV guided": Baseline(upsample_guided, {"radius": (2, 4, 8, 16, 32), "eps": (0.1, 1, 10)}),
    "OpenCV joint bilateral": Baseline(
        upsample_joint_bilateral, {"px": (2, 4, 8), "levels": (3, 10, 30)}
    ),
}

if __name__ == "__main__":
    run_experiment(lambda: compare_methods("upsample_colour", BASELINES, ["psnr"]))
