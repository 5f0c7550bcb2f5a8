"""For each recipe, the established method against which its speed is measured.

Each `prepare_*` function converts its inputs to the baseline's formats, and returns the call to
time. In `BASELINES`, its arguments are a model and that model's named inputs.
"""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import numpy_scenes
import trimesh

from imagine_jax.image.conversion import quantise_image
from imagine_jax.image.resampling import resample_image
from imagine_jax.recipes.model import Model

Call = Callable[[], Any]
# These make as many evaluations as one chain of the informed sampler's paper.
WALKER_COUNT, EMCEE_STEP_COUNT = 64, 150


class Baseline(NamedTuple):
    """The `name` of a method, and the function that prepares a call of it."""

    name: str
    prepare_call: Callable[..., Call]


def _convert_to_uint8(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(quantise_image(image, np.uint8))


def _limit_size(image: np.ndarray, max_size: int) -> np.ndarray:
    """Return `image` downsampled to `max_size`, the recipe's own working resolution.

    Slow baselines run at that size, and their time includes no upsampling of the result.
    """
    ratio = min(max_size / max(image.shape), 1)
    return resample_image(image, *(round(length * ratio) for length in image.shape[:2]))


def _prepare_telea(_: Model, image: np.ndarray, hole: np.ndarray) -> Call:
    mask = hole.astype(np.uint8)
    return partial(cv2.inpaint, _convert_to_uint8(image), mask, 3, cv2.INPAINT_TELEA)


def prepare_patchmatch(_: Model, image: np.ndarray, hole: np.ndarray) -> Call:
    """Return a call of PyPatchMatch with 7x7 patches. Its `patch_size` is a radius."""
    from patchmatch import patch_match

    return partial(patch_match.inpaint, _convert_to_uint8(image), hole, patch_size=3)


def _prepare_retinex(_: Model, image: np.ndarray) -> Call:
    module = runpy.run_path(str(Path(__file__).parents[1] / "experiments" / "retinex.py"))
    image = _limit_size(image, 768)
    return lambda: module["Retinex"](image, np.ones(image.shape[:2], bool))(1.0, 0.05)


def _prepare_grabcut(_: Model, image: np.ndarray) -> Call:
    pixels = _convert_to_uint8(_limit_size(image, 683))

    def segment_and_inpaint() -> np.ndarray:
        box = (20, 20, pixels.shape[1] - 40, len(pixels) - 40)
        labels, *_ = cv2.grabCut(pixels, None, box, None, None, 1, cv2.GC_INIT_WITH_RECT)
        return cv2.inpaint(pixels, labels & 1, 3, cv2.INPAINT_TELEA)  # Odd labels are foreground.

    return segment_and_inpaint


def _prepare_lanczos(model: Model, image: np.ndarray) -> Call:
    pixels, scale = _convert_to_uint8(image), model.signature.scale
    return partial(cv2.resize, pixels, None, None, scale, scale, cv2.INTER_LANCZOS4)


def prepare_pydensecrf(probabilities: np.ndarray, pixels: np.ndarray) -> Callable[[], np.ndarray]:
    """Return a call that refines `probabilities` with the 8-bit `pixels` of an image or a volume.

    The parameters are those of pydensecrf's README.
    """
    from pydensecrf import densecrf, utils

    *shape, label_count = probabilities.shape
    unaries = np.ascontiguousarray(utils.unary_from_softmax(np.moveaxis(probabilities, -1, 0)))
    if len(shape) == 3:
        spatial_features = utils.create_pairwise_gaussian([3] * 3, shape)
        bilateral_features = utils.create_pairwise_bilateral([80] * 3, [13], pixels, chdim=3)

    def run_inference() -> np.ndarray:
        if len(shape) == 2:
            crf = densecrf.DenseCRF2D(*shape[::-1], label_count)
            crf.addPairwiseGaussian(sxy=3, compat=3)
            crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=pixels, compat=10)
        else:
            crf = densecrf.DenseCRF(unaries.shape[1], label_count)
            crf.addPairwiseEnergy(spatial_features, compat=3)
            crf.addPairwiseEnergy(bilateral_features, compat=10)
        crf.setUnaryEnergy(unaries)
        return np.asarray(crf.inference(5))

    return run_inference


def _prepare_crf(_: Model, image: np.ndarray, probabilities: np.ndarray) -> Call:
    return prepare_pydensecrf(probabilities, _convert_to_uint8(image))


def _prepare_guided_filter(_: Model, values: np.ndarray, guide: np.ndarray) -> Call:
    coarse, guide_pixels = _convert_to_uint8(values), _convert_to_uint8(guide)
    upsample = partial(cv2.resize, coarse, guide.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return lambda: cv2.ximgproc.guidedFilter(guide_pixels, upsample(), 6, 1)


def _prepare_non_local_means(_: Model, image: np.ndarray) -> Call:
    return partial(cv2.fastNlMeansDenoisingColored, _convert_to_uint8(image), None, 28, 28, 3, 11)


def _prepare_taubin(_: Model, mesh: trimesh.Trimesh) -> Call:
    return lambda: trimesh.smoothing.filter_taubin(
        trimesh.Trimesh(mesh.vertices.copy(), mesh.faces, process=False)
    )


def _prepare_flow_warping(_: Model, frames: np.ndarray, first: np.ndarray) -> Call:
    from imagine_jax.evaluation.labelling.propagation import warp_values

    return lambda: [*warp_values(frames, first[..., None].astype(np.float32))]


def _prepare_emcee(model: Model, image: np.ndarray) -> Call:
    """Return a call that samples the room's posterior. It does not converge in so few steps."""
    import emcee

    from imagine_jax.recipes.sample.serialisation import build_scene

    scene = build_scene(model.saved.config, None)
    shape = WALKER_COUNT, scene.prior.size
    positions = np.random.default_rng(0).uniform(scene.prior.low, scene.prior.high, shape)
    logdensity = numpy_scenes.build_logdensity(scene, numpy_scenes.render_rooms, image, 2)
    return lambda: emcee.EnsembleSampler(*shape, logdensity, vectorize=True).run_mcmc(
        positions, EMCEE_STEP_COUNT
    )


def _prepare_bayespy(model: Model, image: np.ndarray) -> Call:
    """Return a call that runs as many sweeps over a face as the recipe does, without forests."""
    from bayespy_face import run_vmp

    from imagine_jax.recipes import consensus
    from imagine_jax.recipes.consensus import serialisation

    _, priors = serialisation.restore_forests(model.saved.arrays)
    return partial(run_vmp, priors, image, consensus.inference_of(model).options.sigma, 2)


def search_by_brute_force(
    queries: np.ndarray, memory: np.ndarray, k: int, visible: np.ndarray
) -> np.ndarray:
    """Return the indices of the `k` rows of `memory` nearest to each of `queries`.

    The distances are in float64, over the elements of each query that are true in `visible`.
    """
    memory = memory.astype(np.float64)
    squares, indices = memory**2, []
    for rows in np.array_split(np.arange(len(queries)), max(len(queries) // 250, 1)):
        distances = visible[rows] @ squares.T - 2 * (queries[rows] * visible[rows]) @ memory.T
        indices.append(np.argsort(distances, axis=1, kind="stable")[:, :k])
    return np.concatenate(indices)


# A key is a recipe's name, followed by its variant if the baseline suits only that one.
BASELINES = {
    "inpaint": Baseline("Telea", _prepare_telea),
    "inpaint texture": Baseline("PyPatchMatch", prepare_patchmatch),
    "intrinsic": Baseline("Retinex", _prepare_retinex),
    "layers": Baseline("GrabCut and Telea", _prepare_grabcut),
    "superres": Baseline("Lanczos", _prepare_lanczos),
    "crf": Baseline("pydensecrf", _prepare_crf),
    "upsample": Baseline("Guided filter", _prepare_guided_filter),
    "denoise": Baseline("Non-local means", _prepare_non_local_means),
    "denoise_mesh": Baseline("Taubin", _prepare_taubin),
    "propagate": Baseline("Flow warping", _prepare_flow_warping),
    "sample room": Baseline("emcee", _prepare_emcee),
    "consensus face": Baseline("BayesPy", _prepare_bayespy),
}


def get_baseline(model: Model) -> Baseline | None:
    """Return the baseline for `model`, or None if it has none."""
    config = model.saved.config
    variant = config.get("scene", config.get("model"))
    if config.get("texture", {}).get("enabled"):
        variant = "texture"
    return BASELINES.get(f"{config['recipe']} {variant}", BASELINES.get(config["recipe"]))
