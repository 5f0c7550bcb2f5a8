"""Outputs that are computed in chunks along axis 0, so that a large one is never held in memory."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from imagine_jax.runtime.xla import is_traced

_CHUNK_PIXELS = 1 << 20


class Auxiliary(NamedTuple):
    """The part of a prediction that is not an output array.

    Attributes:
        result: The recipe's complete result, from which `apply` writes files such as plots.
        message: A one-line diagnosis, if the method has one.
        is_reliable: If false, `message` is reported as a warning.
        warning: Describes a fallback to a simpler method. Unlike an unreliable result, it does not
            change the exit status of `apply`.
    """

    result: Any = None
    message: str = ""
    is_reliable: bool = True
    warning: str = ""


class ChunkStream(NamedTuple):
    """Arrays that are produced lazily, in chunks of an image's rows or of a clip's frames.

    Attributes:
        length: The total length of axis 0, or None if it is not known in advance.
        parts: Yields each range of axis 0 once, in order, with its arrays.
        auxiliary: Available without consuming `parts`.
    """

    length: int | None
    parts: Iterator[tuple[slice, PyTree]]
    auxiliary: Auxiliary = Auxiliary()

    @classmethod
    def from_arrays(cls, arrays: PyTree) -> "ChunkStream":
        """Return a stream whose only chunk is `arrays`, with the length of the first of them."""
        first = next(iter(arrays.values())) if isinstance(arrays, dict) else arrays
        length = len(jax.tree.leaves(first)[0])
        return cls(length, iter([(slice(0, length), arrays)]))

    def map(self, function: Callable[[slice, PyTree], PyTree]) -> "ChunkStream":
        """Return a stream that lazily applies `function` to each range and its chunk."""
        return self._replace(parts=((rows, function(rows, chunk)) for rows, chunk in self.parts))

    def crop(self, height: int, width: int, margin: int = 0) -> "ChunkStream":
        """Return `height` by `width` pixels of a stream of one image, after `margin` pixels."""

        def crop_parts() -> Iterator[tuple[slice, PyTree]]:
            for rows, chunk in self.parts:
                top = rows.start - margin
                if top >= height:
                    return
                if (start := max(top, 0)) < (stop := min(rows.stop - margin, height)):
                    yield (
                        slice(start, stop),
                        chunk[start - top : stop - top, margin : margin + width],
                    )

        return self._replace(length=height, parts=crop_parts())

    def concatenate(self) -> PyTree:
        """Consume the stream, and return its chunks joined along axis 0."""
        if self.length is None:
            parts = list(self.parts)
            return ChunkStream(parts[-1][0].stop, iter(parts)).concatenate()
        first_rows, first = next(self.parts)
        if first_rows.stop == self.length:
            return first
        outputs = jax.tree.map(lambda x: np.empty((self.length, *x.shape[1:]), x.dtype), first)
        for rows, chunk in itertools.chain([(first_rows, first)], self.parts):
            for output, values in zip(*map(jax.tree.leaves, (outputs, chunk)), strict=True):
                output[rows] = values
        # `jax.tree.map` sorts the keys of a dict.
        return {name: outputs[name] for name in first} if isinstance(first, dict) else outputs


def split_rows(height: int, width: int) -> list[slice]:
    """Split an image of `height` by `width` evenly into row ranges of about a megapixel."""
    count = min(-(-height * width // _CHUNK_PIXELS), height)
    return [slice(height * n // count, height * (n + 1) // count) for n in range(count)]


def stream_rows(compute_chunk: Callable[[slice], PyTree], image: np.ndarray) -> ChunkStream:
    """Call `compute_chunk` lazily on each row range of `image`. A traced image is one range."""
    height, width = image.shape[:2]
    if is_traced(image):
        return ChunkStream.from_arrays(compute_chunk(slice(0, height)))
    return ChunkStream(height, ((rows, compute_chunk(rows)) for rows in split_rows(height, width)))
