"""Writing of posterior samples as ArviZ NetCDF files."""

import io
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from imagine_jax.io.atomic import replace_atomically, translate_write_errors
from imagine_jax.io.images import SOFTWARE


def write_trace(
    path: Path, groups: Mapping[str, Mapping[str, np.ndarray]], attributes: Mapping[str, Any]
) -> None:
    """Write `groups`, keyed by ArviZ group name and then by variable, to `path`.

    `attributes` are stored on both the root and the posterior group.
    """
    import arviz_base

    tree = arviz_base.from_dict(groups, check_conventions=False)
    for node in (tree, tree["posterior"]):
        node.attrs.update(attributes, inference_library=SOFTWARE)
    with replace_atomically(path) as partial_path, translate_write_errors(path):
        tree.to_netcdf(partial_path, engine="h5netcdf")


def is_generated_file(path: Path) -> bool:
    """Return whether `write_trace` wrote the file at `path`."""
    import h5netcdf

    with suppress(OSError, ValueError), h5netcdf.File(io.BytesIO(path.read_bytes())) as file:
        return bool(file.attrs.get("inference_library") == SOFTWARE)
    return False
