"""Upsampling the depth of held-out scenes by 8, against OpenCV's filters."""

from common import run_experiment
from opencv_filters import upsample_guided, upsample_joint_bilateral
from restoration import Baseline, compare_methods

BASELINES = {
    "OpenCV guided": Baseline(
        upsample_guided, {"radius": (2, 3, 4, 6, 8), "eps": (0.3, 1, 3, 10, 30, 100)}
    ),
    "OpenCV joint bilateral": Baseline(
        upsample_joint_bilateral, {"px": (2, 3, 4, 6, 8), "levels": (3, 6, 10, 15, 25, 40)}
    ),
}

if __name__ == "__main__":
    run_experiment(lambda: compare_methods("upsample_depth", BASELINES, ["rmse"]))
