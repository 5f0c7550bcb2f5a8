"""Grids of example images, for the report and for TensorBoard."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from imagine_jax.image.conversion import convert_channels, split_alpha
from imagine_jax.io.images import resize_image

GALLERY_COLUMNS = 8
THUMBNAIL_PX = 128


class Gallery(NamedTuple):
    """Labelled rows of images, with one example in each column."""

    title: str
    rows: Mapping[str, Float[np.ndarray, "n h w c"]]


def build_gallery(title: str, columns: Sequence[Mapping[str, np.ndarray]]) -> Gallery:
    """Return a gallery named `title` from `columns`, each an example's images by row label."""
    rows = {label: [make_thumbnail(column[label]) for column in columns] for label in columns[0]}
    return Gallery(title, {label: np.stack(row) for label, row in rows.items()})


def make_thumbnail(
    image: Float[np.ndarray, "h w c"], size: int = THUMBNAIL_PX
) -> Float[np.ndarray, "size size 3"]:
    """Fit `image` into a black RGB square of `size` pixels. A checkerboard shows transparency."""
    colours, alpha = split_alpha(convert_channels(np.atleast_3d(image).astype(np.float32), 4))
    height, width = (max(round(n * size / max(image.shape[:2])), 1) for n in image.shape[:2])
    colours, alpha = split_alpha(resize_image(np.dstack([colours * alpha, alpha]), height, width))
    checkerboard = 0.75 + 0.25 * (np.sum(np.indices((height, width)) // 8, axis=0)[..., None] % 2)
    composite = np.clip(colours + (1 - alpha) * checkerboard, 0, 1).astype(np.float32)
    return np.pad(composite, ((0, size - height), (0, size - width), (0, 0)))
