"""The Berkeley Segmentation Data Set (BSDS500), in its published splits."""

from pathlib import Path

from imagine_jax.data.sources import list_entries, scan_files, zip_paired_paths
from imagine_jax.data.splits import FileSplits


def load_bsds_splits(directory: Path, validate: bool) -> FileSplits:
    """Return `train` and `test` of `directory`, or with `validate`, `train` and `val`."""
    paths = (directory / "images" / name for name in ("train", "val" if validate else "test"))
    return FileSplits(*(scan_files(zip_paired_paths(list_entries(path))) for path in paths))
