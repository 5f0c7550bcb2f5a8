"""Converting between a user's face image and the maps of the face model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Float

from imagine_jax.image.conversion import append_alpha, compute_luma, split_alpha, validate_image
from imagine_jax.image.resampling import resample_image, resample_masked
from imagine_jax.inference.streaming import split_rows
from imagine_jax.io.codecs import DATA_IMAGE, Codec, DecodedInputs, get_primary_input
from imagine_jax.messages.calibration import DEVIATION_SUFFIX, Marginals

FACE_MAPS = [
    name + suffix
    for suffix in ("", DEVIATION_SUFFIX)
    for name in ("reflectance", "shading", "normals")
]
# A standard deviation of the reciprocal of this is white.
_DEVIATION_GAIN = 2


def get_face_shape(height: int) -> tuple[int, int]:
    """Return the height and width of a face of `height`, with the proportions of Yale's crops."""
    return height, round(height * 7 / 8)


def preprocess_face(image: np.ndarray, shape: tuple[int, ...]) -> Float[np.ndarray, "h w 1"]:
    """Return the luma of `image` resized to `shape`, with NaN where it is mostly transparent."""
    colours, alpha = split_alpha(validate_image(image))
    if not alpha.size:
        return compute_luma(resample_image(colours, shape[0], shape[1]))
    resized, coverage = resample_masked(colours, alpha, shape[0], shape[1])
    return np.where(coverage > 0.5, compute_luma(resized), np.nan)


def resize_maps(quantities: Marginals, size: tuple[int, ...]) -> Marginals:
    """Return `quantities` with the height and width `size` for each of its maps."""
    return quantities | {
        name: resample_image(np.atleast_3d(array), size[0], size[1]).reshape(size + array.shape[2:])
        for name, array in quantities.items()
        if array.ndim > 1
    }


def render_face_map(name: str, values: np.ndarray) -> Float[np.ndarray, "h w c"]:
    """Return the `values` of the map `name` as an image, on a fixed scale.

    Normals are scaled to unit length, with -1 as black and 1 as white.
    """
    values = np.atleast_3d(values)
    if name == "normals":
        return (1 + values / np.linalg.norm(values, axis=-1, keepdims=True).clip(1e-6)) / 2
    return (values * (_DEVIATION_GAIN if name.endswith(DEVIATION_SUFFIX) else 1)).clip(0, 1)


@contextmanager
def _open_map_writer(
    name: str, path: Path, inputs: DecodedInputs
) -> Iterator[Callable[[Mapping[str, np.ndarray]], None]]:
    image = np.atleast_3d(get_primary_input(inputs).array)
    (height, width, _), alpha = image.shape, split_alpha(image)[1]

    def write_map(marginals: Mapping[str, np.ndarray]) -> None:
        rendered = render_face_map(name, marginals[name])
        for rows in split_rows(height, width):
            write(append_alpha(resample_image(rendered, height, width, rows), alpha[rows]))

    assert DATA_IMAGE.open_writer
    with DATA_IMAGE.open_writer(path, inputs) as write:
        yield write_map


def create_map_codec(name: str) -> Codec:
    """Return the codec of the face map `name`, as an image with the input's size and alpha."""
    return DATA_IMAGE._replace(
        open_writer=partial(_open_map_writer, name), writer_input="auxiliary"
    )
