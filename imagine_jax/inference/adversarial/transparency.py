"""Replacing the arbitrary colours that files store under transparent pixels."""

import jax
import numpy as np
from jaxtyping import Bool, Float

from imagine_jax.image.interpolation import interpolate_holes
from imagine_jax.image.tracing import run_if
from imagine_jax.inference.adversarial.hole_filling import fill_holes

_TILE_PX = 64
_interpolate_batch = jax.jit(jax.vmap(interpolate_holes))


def _interpolate_tiles(tiles: np.ndarray, visible: np.ndarray) -> np.ndarray:
    return jax.device_get(_interpolate_batch(tiles, visible))


def interpolate_in_place(
    image: Float[np.ndarray, "h w c"], hole: Bool[np.ndarray, "h w"]
) -> Float[np.ndarray, "h w c"]:
    """Return `image` with `hole` smoothly interpolated. A NumPy array is changed in place."""
    return fill_holes(_interpolate_tiles, image, hole, _TILE_PX)


def fill_transparent_pixels(
    colours: Float[np.ndarray, "h w c"], transparent: Bool[np.ndarray, "h w"]
) -> Float[np.ndarray, "h w c"]:
    """Return `colours` with the `transparent` pixels interpolated from the others, if any."""
    return run_if(
        transparent.any() & ~transparent.all(),
        lambda: interpolate_in_place(colours.copy(), transparent),
        colours,
    )
