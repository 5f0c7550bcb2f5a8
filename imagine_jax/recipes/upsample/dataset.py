"""The high-resolution depth maps or colour photos from which `upsample` learns."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data import sources
from imagine_jax.data.benchmarks import bsds, middlebury
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.configured_sources import list_configured_files
from imagine_jax.data.crops import extract_patches
from imagine_jax.data.dataset import DatasetSplits, build_file_dataset
from imagine_jax.data.duplicates import Preview
from imagine_jax.data.extraction import build_records
from imagine_jax.data.previews import compute_preview
from imagine_jax.data.record_cache import Example
from imagine_jax.data.sources import SourceFile, get_file_id
from imagine_jax.data.splits import FileSplits, group_duplicates, split_files
from imagine_jax.errors import InputError
from imagine_jax.image import conversion
from imagine_jax.inference.upsampling.masked_values import MaskedValues, parse_values
from imagine_jax.io import codecs, depth, images
from imagine_jax.io.paths import parse_path

_BENCHMARK_LOADERS = {"depth": middlebury.load_splits, "colour": bsds.load_bsds_splits}


def is_depth_config(config: ConfigDict) -> bool:
    """Return whether `config` trains on depth with guides, rather than on colour photos."""
    return config.benchmark == "depth" if config.benchmark else bool(config.memory.guide)


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> DatasetSplits:
    """Return the splits of the files that `config` names. `stored_metadata` is unused."""
    metadata = {"channels": 1 if is_depth_config(config) else 3}
    return build_file_dataset(_load_splits(config), partial(_build_records, config), metadata)


def _load_splits(config: ConfigDict) -> FileSplits:
    if config.benchmark:
        directory = locate_benchmark(config, _BENCHMARK_LOADERS)
        return _BENCHMARK_LOADERS[config.benchmark](directory, config.validate)
    is_depth, paired_paths = is_depth_config(config), {}
    suffixes = depth.SUFFIXES if is_depth else images.SUFFIXES
    entries = list_configured_files(config, "memory.sharp", suffixes, ["memory.guide"])
    if is_depth:
        sharp_root, guide_root = parse_path(config.memory.sharp), parse_path(config.memory.guide)
        paired_paths["guide"] = sources.match_paired_paths(
            entries, guide_root, "guide", [sharp_root]
        )
    files = sources.scan_files(sources.zip_paired_paths(entries, **paired_paths), depth.read_extent)
    if not is_depth and all(file.channels == 1 for file in files):
        raise InputError("these values are grey; for depth, set --config.memory.guide=PHOTOS")
    return split_files(group_duplicates(files, config, _read_preview), config.validate)


def _read_preview(file: SourceFile) -> list[Preview]:
    """Return the preview of the guide if there is one, since depth has no fixed range."""
    return [compute_preview(images.read_image(file.paired_paths.get("guide", file.path)).pixels)]


def read_values_and_guide(config: ConfigDict, file: SourceFile) -> tuple[MaskedValues, np.ndarray]:
    """Decode `file` for `config`: unscaled depth and an RGB guide, or colours and their luma."""
    if not is_depth_config(config):
        image = conversion.dequantise_image(images.read_image(file.path).pixels)
        values = parse_values(image, zero_is_unknown=False)
        colours = conversion.convert_channels(values.channels, 3)
        return values._replace(channels=colours), conversion.compute_luma(colours)
    values = parse_values(depth.read_pixels_or_values(file.path), config.zero_is_unknown)
    if values.channels.shape[-1] > 1 or not values.known.any():
        raise InputError(f"{file.path} is coloured, or all unknown; save depth as grey above 0")
    guide, _ = conversion.split_alpha(images.read_image(file.paired_paths["guide"]).pixels)
    codecs.check_same_size(file.path, values.channels, file.paired_paths["guide"], guide)
    return values, conversion.convert_channels(conversion.dequantise_image(guide), 3)


def _build_records(config: ConfigDict, files: Sequence[SourceFile]) -> Any:
    """Return 16-bit patches of `files`, whose channels are the values, the guide and the mask."""
    crop_size, is_depth = config.crop * config.factor, is_depth_config(config)

    def extract_examples(file: SourceFile, max_count: int) -> list[Example]:
        (values, known, _), guide = read_values_and_guide(config, file)
        if is_depth:
            # Each file has a different unit. Quantiles keep outliers from setting the scale.
            low, high = np.quantile(values[known], [0.01, 0.99])
            values = (0.25 + 0.5 * (values - low) / ((high - low) or 1)).clip(0, 1)
        planes = np.dstack([values, guide, known]).astype(np.float32)
        patches = extract_patches(planes, crop_size, max_count, get_file_id(file))
        return [{"planes": conversion.quantise_image(patch, np.uint16)} for patch in patches]

    cache_key = "upsample", crop_size, is_depth, config.zero_is_unknown
    return build_records(files, config.min_crops, cache_key, extract_examples)["planes"]
