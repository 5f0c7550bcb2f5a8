"""Denoising held-out meshes, against Taubin smoothing."""

from functools import partial

import jax
from common import run_experiment
from restoration import Baseline, compare_methods

from imagine_jax.inference.predictor import Arrays
from imagine_jax.io.meshes import Mesh
from imagine_jax.models.mesh_denoiser import apply_taubin_smoothing
from imagine_jax.recipes.denoise_mesh.predictor import smooth_mesh

_apply_taubin_smoothing = jax.jit(apply_taubin_smoothing)


def denoise_taubin(iterations: int, shrink_rate: float, pass_band: float, mesh: Mesh) -> Arrays:
    """Smooth `mesh` with `iterations` of Taubin's filter at `shrink_rate`.

    `pass_band` is the frequency below which the filter does not attenuate, as in Taubin's paper.
    """
    smooth_surface = partial(
        _apply_taubin_smoothing,
        iterations=iterations,
        shrink_rate=shrink_rate,
        inflate_rate=shrink_rate / (1 - pass_band * shrink_rate),
    )
    return {"mesh": smooth_mesh(smooth_surface, mesh)}


PARAMETER_GRID = {
    "rounds": (1, 2, 3, 5, 8, 12, 20, 30),
    "shrink": (0.33, 0.5, 0.63),
    "band": (-0.1, 0, 0.05, 0.1),
}
BASELINES = {"Taubin": Baseline(denoise_taubin, PARAMETER_GRID)}
SCORE_NAMES = "vertex_error", "normal_error"

if __name__ == "__main__":
    run_experiment(lambda: compare_methods("denoise_mesh", BASELINES, SCORE_NAMES))
