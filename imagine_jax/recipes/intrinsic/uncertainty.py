"""The evidence for the errors of albedo and shading, which are defined only up to a gain."""

import numpy as np

from imagine_jax.image.conversion import convert_channels, split_alpha
from imagine_jax.inference.adversarial.linear_light import find_valid_pixels
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.uncertainty import CollectEvidence, Evidence, UncertaintySpec
from imagine_jax.io.masks import VALID_REGION, convert_mask


def _bind_inputs(inputs: Arrays) -> CollectEvidence:
    image = np.atleast_3d(inputs["image"])
    region = find_valid_pixels(image)[..., 0]
    if inputs.get("valid") is not None:
        region &= convert_mask(inputs["valid"], VALID_REGION, image)

    def collect_evidence(rows: slice, outputs: Arrays) -> dict[str, Evidence]:
        albedo, shading = (split_alpha(outputs[name])[0] for name in ("albedo", "shading"))
        return {
            "albedo": Evidence(albedo, {"shading": shading}, region[rows]),
            "shading": Evidence(shading, {"albedo": albedo}, region[rows]),
        }

    return collect_evidence


def _align_truth(outputs: Arrays, truth: Arrays) -> Arrays:
    """Return each layer in `truth` with the mean of that in `outputs`, on the `valid` pixels."""
    valid, aligned = truth["valid"], {}
    for name in filter(truth.__contains__, outputs):
        values = split_alpha(outputs[name])[0]
        layer = convert_channels(truth[name], values.shape[-1])
        gain = values[valid].sum() / layer[valid].sum()
        aligned[name] = np.where(valid[..., None], gain * layer, np.nan)
    return aligned


UNCERTAINTY = UncertaintySpec(_bind_inputs, _align_truth)
