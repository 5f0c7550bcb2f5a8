"""The hole that a mask, boxes and a dilation radius describe together."""

import cv2
import numpy as np

from imagine_jax.errors import InputError
from imagine_jax.image.conversion import validate_image_shape
from imagine_jax.image.morphology import Mask
from imagine_jax.inference.predictor import Arrays
from imagine_jax.inference.tiling import compute_bounding_box
from imagine_jax.inference.value_inputs import create_box_mask
from imagine_jax.io.masks import HOLE, convert_mask


def merge_hole_inputs(inputs: Arrays) -> Arrays:
    """Return the `image` of `inputs`, and the union of its `hole` and `box`, grown by `dilate`."""
    image = inputs["image"]
    validate_image_shape(image)
    hole = create_box_mask(inputs.get("box", ()), *image.shape[:2])
    if "hole" in inputs:
        hole |= convert_mask(inputs["hole"], HOLE, image)
    hole = dilate_by_disc(hole, inputs.get("dilate", 0))
    if hole.size > 1 and hole.all():
        raise InputError("the hole covers the whole image; use a smaller --box or --dilate")
    return {"image": image, "hole": hole}


def dilate_by_disc(mask: Mask, radius: int) -> Mask:
    """Return the pixels within a Euclidean distance of `radius` from `mask`, in linear time."""
    if not radius or not mask.any():
        return mask
    box = compute_bounding_box(mask, margin=radius)
    distance = cv2.distanceTransform(
        (~mask[box]).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
    )
    dilated = np.zeros_like(mask)
    # Squared distances are integers, so this threshold tolerates rounding on either side.
    dilated[box] = distance <= (radius**2 + 0.5) ** 0.5
    return dilated
