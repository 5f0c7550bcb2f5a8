"""MakeHuman: a body mesh and its morph targets, in one file."""

import io
import zipfile
import zlib

import numpy as np

from imagine_jax.errors import InputError, format_error
from imagine_jax.io.paths import parse_path
from imagine_jax.sampling.scenes.shapes import ShapeSpace, build_shape_space

_RELATIVE_PATH = "meshes/body/makehuman.npz"


def load_shape_space(data_dir: str) -> tuple[ShapeSpace, int]:
    """Return the shape space of the file in `data_dir`, and that file's CRC32."""
    path = parse_path(data_dir) / _RELATIVE_PATH
    if not data_dir or not path.exists():
        raise InputError(
            f"--config.data_dir is {data_dir!r}; name a directory that contains {_RELATIVE_PATH}"
        )
    content = path.read_bytes()
    try:
        return build_shape_space(np.load(io.BytesIO(content))), zlib.crc32(content)
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or lacks MakeHuman's arrays ({format_error(error)}); replace it"
        ) from error
