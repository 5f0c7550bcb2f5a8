"""Cached previews of source files, by which near-duplicates are detected."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from imagine_jax.data.duplicates import THUMBNAIL_SIZE, Preview, compute_thumbnail, map_duplicates
from imagine_jax.data.extraction import build_records
from imagine_jax.data.record_cache import Example
from imagine_jax.data.sources import SourceFile, compute_pixel_id
from imagine_jax.io import images, masks

PreviewReader = Callable[[SourceFile], Sequence[Preview]]

# In radians per RMS radius: stretching a mesh by a tenth changes its preview beyond the tolerance.
_MESH_FREQUENCY = 6.0
_FACES_PER_CHUNK = 8192
# The cached column of each field of `Preview`.
_COLUMNS = "source", "resolution", "thumbnail"


def compute_preview(pixels: np.ndarray, hole: np.ndarray | None = None) -> Preview:
    """Return the preview of decoded `pixels`, of which those in `hole` are unknown."""
    height, width, _ = pixels.shape
    return Preview(compute_pixel_id(pixels), height * width, compute_thumbnail(pixels, hole))


def compute_mesh_preview(
    vertices: Float[np.ndarray, "n 3"], faces: Int[np.ndarray, "f 3"]
) -> Preview:
    """Return a preview with random Fourier features of the surface of `vertices` and `faces`.

    They do not depend on the mesh's position, scale or vertex order.
    """
    corners = vertices[faces].astype(np.float64)
    areas = np.linalg.norm(np.cross(*(corners[:, 1:] - corners[:, :1]).swapaxes(0, 1)), axis=1)
    weights, centroids = areas / (areas.sum() or 1), corners.mean(axis=1)
    centroids -= weights @ centroids
    centroids /= np.sqrt(weights @ (centroids**2).sum(axis=1)) or 1
    frequencies = _MESH_FREQUENCY * np.random.default_rng(0).normal(size=(3, THUMBNAIL_SIZE**2))
    chunks = (np.s_[i : i + _FACES_PER_CHUNK] for i in range(0, len(faces), _FACES_PER_CHUNK))
    features = sum(weights[rows] @ np.cos(centroids[rows] @ frequencies + 1) for rows in chunks)
    thumbnail = np.reshape(features, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)).astype(np.float32)
    return Preview(compute_pixel_id(vertices), len(faces), thumbnail)


def read_preview(file: SourceFile, invert_hole: bool | None = None) -> list[Preview]:
    """Return the preview of the primary file of `file`. `invert_hole` applies to its hole mask."""
    hole_path = file.paired_paths.get("hole")
    hole = masks.read_hole(hole_path, invert_hole) if hole_path else None
    return [compute_preview(images.read_image(file.path).pixels, hole)]


def read_pair_previews(file: SourceFile) -> list[Preview]:
    """Return the previews of the primary file and the paired files of `file`."""
    paths = file.path, *file.paired_paths.values()
    return [compute_preview(images.read_image(path).pixels) for path in paths]


def attach_previews(
    files: Sequence[SourceFile],
    read_previews: PreviewReader = read_preview,
    cache_key: object = None,
) -> list[SourceFile]:
    """Return `files` with their `previews` set.

    `read_previews` runs only if they are not cached. `cache_key` identifies its options.
    """

    def extract_examples(file: SourceFile, _: int) -> list[Example]:
        return [dict(zip(_COLUMNS, map(np.asarray, x), strict=True)) for x in read_previews(file)]

    key = ("previews", cache_key)
    records = build_records(files, 1, key, extract_examples, keep_duplicates=True)
    previews: list[list[Preview]] = [[] for _ in files]
    columns = (records[name] for name in ("photo", *_COLUMNS))
    for index, source_id, resolution, thumbnail in zip(*columns, strict=True):
        previews[index].append(Preview(int(source_id), int(resolution), thumbnail))
    return [file._replace(previews=x) for file, x in zip(files, previews, strict=True)]


def map_duplicate_files(
    references: Sequence[SourceFile], queries: Sequence[SourceFile] = ()
) -> dict[int, int]:
    """Apply `map_duplicates` to the attached previews of `references` and `queries`."""
    return map_duplicates(
        [preview for file in references for preview in file.previews],
        [preview for file in queries for preview in file.previews],
    )
