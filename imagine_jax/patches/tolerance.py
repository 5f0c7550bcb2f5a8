"""How far a fill may depart from the smooth estimate, judging by the hole's boundary.

A coarse patch also covers objects near the hole, and would repeat them inside it. Where the
boundary is plain, as in a clear sky or on a white page, nothing enters the hole, so a small
tolerance keeps the fill plain too.
"""

import numpy as np

from imagine_jax.image.conversion import get_array_namespace
from imagine_jax.image.interpolation import interpolate_inverse_distance
from imagine_jax.image.morphology import Mask, dilate_mask
from imagine_jax.image.resampling import resample_image
from imagine_jax.patches.features import Plane

# The boundary is sampled on a grid of at most this size.
_MAX_GRID_PX = 256
# The tolerance is this many standard deviations of the boundary's colours.
_DEVIATION_COUNT = 2.5


def compute_tolerances(colours: tuple[Plane, ...], visible: Mask, hole: Mask) -> Plane:
    """Return the largest change of each channel of `colours` that a vote may make in `hole`.

    The standard deviation is over the `visible` pixels next to `hole`, weighted by proximity.
    """
    xp, (height, width) = get_array_namespace(hole), hole.shape
    stride = -(-max(height, width) // _MAX_GRID_PX)
    grid = np.s_[::stride, ::stride]
    boundary = dilate_mask(hole[grid], 1) & visible[grid]
    values = xp.dstack([x[grid] for x in colours]).astype(np.float32) - 128
    moments = xp.dstack([values, (values**2).sum(axis=-1)])
    means = interpolate_inverse_distance(moments, boundary[..., None], resize=resample_image)
    variances = xp.maximum(means[..., -1] - (means[..., :-1] ** 2).sum(axis=-1), 0)
    tolerances = xp.minimum(_DEVIATION_COUNT * xp.sqrt(variances), 255)
    tolerances = xp.rint(tolerances).astype(np.uint8).repeat(stride, axis=1).repeat(stride, axis=0)
    return tolerances[:height, :width]
