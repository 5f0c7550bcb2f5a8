"""The triangle meshes of the mesh denoising benchmark."""

from pathlib import Path

from imagine_jax.data.sources import list_entries, scan_files, zip_paired_paths
from imagine_jax.data.splits import FileSplits, split_by_prefix
from imagine_jax.io.meshes import SUFFIXES

_TEST_PREFIXES = "bunny", "fandisk", "rocker-arm"
_VALIDATION_PREFIXES = "bumpy", "cow"


def load_splits(directory: Path, validate: bool) -> FileSplits:
    """Return the splits of `directory`, with the validation meshes evaluated if `validate`."""
    entries = zip_paired_paths(list_entries(directory, suffixes=SUFFIXES))
    files = scan_files(entries, read_header=lambda _: (0, 0))
    return split_by_prefix(files, _TEST_PREFIXES, _VALIDATION_PREFIXES, validate)
