"""The offsets from a vertex to its neighbours, as step counts along the lattice's d + 1 axes.

One step along every axis is the zero vector, so each offset is written with a minimum count of 0.
"""

from functools import cache

import numpy as np
from jaxtyping import Float, Int

from imagine_jax.errors import InputError

NEIGHBOURHOODS = 0, 1, 2


def build_axis_offsets(d: int) -> Int[np.ndarray, "2*(d+1) d+1"]:
    """Return one step forward along each of the `d` + 1 axes, then one step back along each."""
    forward = np.eye(d + 1, dtype=np.int32)
    return np.vstack([forward, 1 - forward])


@cache
def offsets(d: int, neighbourhood: int) -> Int[np.ndarray, "taps d+1"]:
    """Return the offset of each tap of a filter over `d` features, in lexicographic order.

    A `neighbourhood` s of 0, 1 or 2 has (s+1)^(d+1) - s^(d+1) taps. The first is the centre.
    """
    if neighbourhood not in NEIGHBOURHOODS:
        raise InputError(f"`neighbourhood` is {neighbourhood!r}; it must be 0, 1 or 2")
    steps = np.indices([neighbourhood + 1] * (d + 1), np.int32).reshape(d + 1, -1).T
    steps = steps[steps.min(axis=1) == 0]
    steps.flags.writeable = False
    return steps


def find_tap_indices(
    queries: Int[np.ndarray, "n d+1"], tap_offsets: Int[np.ndarray, "taps d+1"]
) -> Int[np.ndarray, " n"]:
    """Return the index of each offset of `queries` in `tap_offsets`, or the tap count if absent."""
    indices = {offset.tobytes(): index for index, offset in enumerate(tap_offsets)}
    canonical = (queries - queries.min(axis=1, keepdims=True)).astype(tap_offsets.dtype)
    return np.array([indices.get(offset.tobytes(), len(tap_offsets)) for offset in canonical])


def find_opposite_taps(tap_offsets: Int[np.ndarray, "taps d+1"]) -> Int[np.ndarray, " taps"]:
    """Return the index in `tap_offsets` of the negation of each offset."""
    return find_tap_indices(-tap_offsets, tap_offsets)


def gaussian_taps(d: int, neighbourhood: int) -> Float[np.ndarray, " taps"]:
    """Return the blur's impulse response within `neighbourhood` for `d` features, with centre 1."""
    return _compute_gaussian_taps(d, neighbourhood).copy()


@cache
def _compute_gaussian_taps(d: int, neighbourhood: int) -> np.ndarray:
    tap_offsets = offsets(d, neighbourhood)
    taps = np.eye(1, len(tap_offsets))[0]
    for axis in np.eye(d + 1, dtype=np.int32):
        padded_taps = np.append(taps, 0)
        forward = padded_taps[find_tap_indices(tap_offsets + axis, tap_offsets)]
        backward = padded_taps[find_tap_indices(tap_offsets - axis, tap_offsets)]
        taps += (forward + backward) / 2
    return (taps / taps[0]).astype(np.float32)
