"""The evidence for the error inside a hole: its depth, and the contrast of the pixels around it."""

import math

import cv2
import numpy as np
from jaxtyping import Float, Int

from imagine_jax.image.conversion import split_alpha
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.uncertainty import CollectEvidence, Evidence, UncertaintySpec
from imagine_jax.inference.uncertainty.features import compute_log_magnitude
from imagine_jax.io.masks import HOLE, convert_mask

# A pixel's contexts are squares whose radii are these multiples of its depth plus 1. They grow with
# the hole, so a calibration on small holes applies to large ones.
_CONTEXT_FACTORS = (1.5, 3, 8)
# The contexts are read from a regular grid of at most this many pixels.
_MAX_CONTEXT_PIXELS = 1 << 20


def _bind_inputs(inputs: Arrays) -> CollectEvidence:
    hole = convert_mask(inputs["hole"], HOLE, inputs["image"])
    depth = cv2.distanceTransform(hole.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    stride = math.ceil(math.sqrt(hole.size / _MAX_CONTEXT_PIXELS))
    colours = split_alpha(np.atleast_3d(inputs["image"]))[0][::stride, ::stride]
    moments = np.dstack([np.ones_like(colours[..., 0]), (colours**2).mean(axis=-1), colours])
    moments[hole[::stride, ::stride]] = 0  # The input's values in the hole must not be used.
    integrals = cv2.integral(moments.astype(np.float32), sdepth=cv2.CV_64F)

    def collect_evidence(rows: slice, outputs: Arrays) -> dict[str, Evidence]:
        values, region = split_alpha(np.atleast_3d(outputs["image"]))[0], hole[rows]
        pixels, (y, x) = values[region], np.nonzero(region)
        depths = np.minimum(depth[rows][region], max(hole.shape))
        columns = {"depth": np.log(depths)}
        for factor in _CONTEXT_FACTORS:
            radii = np.ceil(factor * (depths + 1) / stride).astype(int)
            sums = _sum_squares(integrals, (y + rows.start) // stride, x // stride, radii)
            means = sums[:, 1:] / np.maximum(sums[:, :1], 1)
            squared_distance = means[:, 0] + np.mean(pixels * (pixels - 2 * means[:, 1:]), axis=1)
            columns[f"contrast/{factor}"] = compute_log_magnitude(np.abs(squared_distance) ** 0.5)
        features = {name: np.zeros(region.shape, np.float32) for name in columns}
        for name, column in columns.items():
            features[name][region] = column
        return {"image": Evidence(values, region=region, features=features)}

    return collect_evidence


def _sum_squares(
    integrals: Float[np.ndarray, "h w c"],
    y: Int[np.ndarray, " n"],
    x: Int[np.ndarray, " n"],
    radii: Int[np.ndarray, " n"],
) -> Float[np.ndarray, "n c"]:
    """Return the sums over the squares of `radii` around `y` and `x`, from `integrals`."""
    (top, bottom), (left, right) = (
        np.clip([centres - radii, centres + radii + 1], 0, size - 1)
        for centres, size in zip((y, x), integrals.shape[:2], strict=True)
    )
    outer = integrals[bottom, right] + integrals[top, left]
    return outer - integrals[top, right] - integrals[bottom, left]


UNCERTAINTY = UncertaintySpec(_bind_inputs)
