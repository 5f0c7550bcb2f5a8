"""The evidence for the errors of alpha, and of the colours that are not copied from the image."""

import numpy as np

from imagine_jax.image.conversion import split_alpha
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.uncertainty import CollectEvidence, Evidence, UncertaintySpec
from imagine_jax.saliency import INPUT_PX

# A layer that covers less of a pixel than this leaves the other one nearly equal to the image.
_MIN_COVERAGE = 0.1


def _bind_inputs(inputs: Arrays) -> CollectEvidence:
    image = split_alpha(np.atleast_3d(inputs["image"]))[0]

    def collect_evidence(rows: slice, outputs: Arrays) -> dict[str, Evidence]:
        alpha = outputs["alpha"]
        foreground, background = (split_alpha(outputs[n])[0] for n in ("foreground", "background"))
        guides, is_hidden = {"image": image[rows], "alpha": alpha}, alpha[..., 0] > _MIN_COVERAGE
        return {
            "alpha": Evidence(alpha, {"image": image[rows]}),
            "foreground": Evidence(
                foreground, guides, is_hidden & (alpha[..., 0] < 1 - _MIN_COVERAGE)
            ),
            "background": Evidence(background, guides, is_hidden),
        }

    return collect_evidence


def _align_truth(outputs: Arrays, truth: Arrays) -> Arrays:
    """Return `truth` without the colours of the foreground where there is no object."""
    if "foreground" not in truth:
        return truth
    is_object = truth["alpha"] > _MIN_COVERAGE
    return {**truth, "foreground": np.where(is_object, truth["foreground"], np.nan)}


UNCERTAINTY = UncertaintySpec(_bind_inputs, _align_truth, working_size_px=INPUT_PX)
