"""The Middlebury stereo scenes: disparity maps, each with the view that guides it."""

from pathlib import Path

from imagine_jax.data.sources import list_entries, scan_files, zip_paired_paths
from imagine_jax.data.splits import FileSplits, split_by_prefix

# Scenes with a common prefix look alike, so they stay in one split.
_TEST_PREFIXES = "Aloe", "Lampshade", "Rocks"
_VALIDATION_PREFIXES = "Flowerpots", "Wood"


def load_splits(directory: Path, validate: bool) -> FileSplits:
    """Return the splits of `directory`, with the validation scenes evaluated if `validate`."""
    entries = [entry for entry in list_entries(directory) if "disp" in entry.path.name]
    guides = [x.path.with_name(x.path.name.replace("disp", "view")) for x in entries]
    files = scan_files(zip_paired_paths(entries, guide=guides))
    return split_by_prefix(files, _TEST_PREFIXES, _VALIDATION_PREFIXES, validate)
