"""The clean meshes from which `denoise_mesh` learns."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.benchmarks.meshes import load_splits
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.configured_sources import list_configured_files
from imagine_jax.data.dataset import DatasetSplits, build_file_dataset
from imagine_jax.data.extraction import build_records
from imagine_jax.data.previews import compute_mesh_preview
from imagine_jax.data.record_cache import Example
from imagine_jax.data.sources import SourceFile, get_file_id, scan_files, zip_paired_paths
from imagine_jax.data.splits import group_duplicates, split_files
from imagine_jax.errors import add_error_context
from imagine_jax.inference.restoration import mesh_topology
from imagine_jax.io.meshes import SUFFIXES, Mesh, read_mesh
from imagine_jax.models.mesh_denoiser import Surface


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> DatasetSplits:
    """Return the splits of the meshes that `config` names. `stored_metadata` is unused."""
    if config.benchmark:
        splits = load_splits(locate_benchmark(config, ["meshes"]), config.validate)
    else:
        entries = zip_paired_paths(list_configured_files(config, "memory.mesh", SUFFIXES))
        files = scan_files(entries, read_header=lambda _: (0, 0))
        files = group_duplicates(
            files, config, lambda x: [compute_mesh_preview(*read_welded_mesh(x))]
        )
        splits = split_files(files, config.validate, "meshes")
    return build_file_dataset(splits, partial(_build_records, config), {})


def read_welded_mesh(file: SourceFile) -> Mesh:
    """Return the mesh of `file`, validated and welded."""
    mesh, _ = read_mesh(file.path)
    with add_error_context(file.path):
        return mesh_topology.weld_mesh(mesh_topology.parse_mesh(mesh))[0]


def _build_records(config: ConfigDict, files: Sequence[SourceFile]) -> Surface:
    capacity = config.crop

    def extract_examples(file: SourceFile, patch_count: int) -> list[Example]:
        mesh, rng = read_welded_mesh(file), np.random.default_rng(get_file_id(file))
        unit = mesh_topology.compute_mean_edge_length(mesh)
        patches = mesh_topology.sample_patches(mesh, capacity, patch_count, rng)
        surfaces = (mesh_topology.build_surface(x, unit, capacity, 2 * capacity) for x in patches)
        return [{**x._asdict(), "valid": np.asarray(x.valid, np.uint8)} for x in surfaces]

    records = build_records(files, config.min_crops, ("denoise_mesh", capacity), extract_examples)
    return Surface(*(records[name] for name in Surface._fields))
