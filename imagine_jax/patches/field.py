"""The nearest-neighbour field: a source patch for each target patch, and loops over the targets."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from imagine_jax.patches.pyramid import Level, Pyramid
from imagine_jax.runtime.xla import gather_clipped, is_cpu_backend, prevent_fusion

State = TypeVar("State")

# On a CPU, a small chunk stays in the cache, and lets a match spread far within one pass.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 64, 4096


class Field(NamedTuple):
    """The state of each cell of a `Pyramid`. Only the entries of targets have a meaning.

    Attributes:
        matches: Twice the index of the source patch, plus 1 if it is mirrored left to right.
        distances: The mean squared difference between the features of target and source.
        biases: The colour that is added to the source, in the units of the colour features.
        confidences: The logarithm of the patch's weight in a vote, apart from its distance.
    """

    matches: Int32[Array, " cells"]
    distances: Float[Array, " cells"]
    biases: Float[Array, "cells 3"]
    confidences: Float[Array, " cells"]


class Estimate(NamedTuple):
    """The features of a `Pyramid`, with the result of the latest vote in the hole."""

    colours: Int32[Array, " n"]
    textures: Int32[Array, " n"]


class Targets(NamedTuple):
    """A chunk of target patches.

    Attributes:
        cells: Their indices in a `Field`.
        corners: The indices of their top-left pixels.
        rows: The rows of those pixels within their level.
        columns: Their columns.
    """

    cells: Int32[Array, " n"]
    corners: Int32[Array, " n"]
    rows: Int32[Array, " n"]
    columns: Int32[Array, " n"]

    def list_pixels(self, level: Level) -> Int32[Array, "4 n"]:
        """Return the indices of the pixels of each cell, in row-major order."""
        rows, columns = np.divmod(np.arange(4)[:, None], 2)
        return self.corners + rows * level.width + columns


def create_field(cell_count: int) -> Field:
    """Return a field of `cell_count` cells without matches."""
    zeros = jnp.zeros(cell_count)
    return Field(zeros.astype(np.int32), zeros + 1, jnp.zeros((cell_count, 3)), zeros)


def encode_match(sources: Int32[Array, "*n"], is_mirrored: Any) -> Int32[Array, "*n"]:
    """Return the entries of `Field.matches` for the patches `sources`."""
    return 2 * sources + is_mirrored


def decode_match(matches: Int32[Array, "*n"]) -> tuple[Int32[Array, "*n"], Bool[Array, "*n"]]:
    """Invert `encode_match`."""
    return matches >> 1, matches & 1 > 0


def fold_targets(
    step: Callable[[State, Targets], State], state: State, pyramid: Pyramid, level: Level
) -> State:
    """Apply `state = step(state, targets)` for each chunk of the targets of `level`, in order.

    The last chunk repeats its last target. The trip count is dynamic, so the time follows the
    hole's area and not the size of the arrays.
    """
    size = _CPU_CHUNK_SIZE if is_cpu_backend() else _ACCELERATOR_CHUNK_SIZE

    def process_chunk(index: Array, state: State) -> State:
        indices = jnp.minimum(index * size + jnp.arange(size), level.target_count - 1)
        cells = gather_clipped(pyramid.targets, level.first_target + indices)
        rows, columns = jnp.divmod(cells - level.start // 4, level.width // 2)
        coordinates = jnp.stack([cells, 4 * cells - 2 * columns, 2 * rows, 2 * columns])
        return step(state, Targets(*prevent_fusion(coordinates)))

    return lax.fori_loop(0, -(-level.target_count // size), process_chunk, state)


def write_cells(array: Array, indices: Int32[Array, "..."], values: Array) -> Array:
    """Return `array` with `values` at `indices`, which are in bounds."""
    return array.at[indices].set(values, mode="promise_in_bounds", wrap_negative_indices=False)
