"""The clean photos from which `denoise` learns."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imagine_jax.data.benchmarks.bsds import load_bsds_splits
from imagine_jax.data.benchmarks.registry import locate_benchmark
from imagine_jax.data.configured_sources import list_configured_files
from imagine_jax.data.crops import extract_patches
from imagine_jax.data.dataset import DatasetSplits, build_file_dataset
from imagine_jax.data.extraction import build_records, get_record_dtype
from imagine_jax.data.record_cache import Example
from imagine_jax.data.sources import SourceFile, get_file_id, scan_files, zip_paired_paths
from imagine_jax.data.splits import group_duplicates, split_files
from imagine_jax.image import conversion
from imagine_jax.io.images import read_image


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> DatasetSplits:
    """Return the splits of the photos that `config` names. `stored_metadata` is unused."""
    if config.benchmark:
        splits = load_bsds_splits(locate_benchmark(config, ["bsds"]), config.validate)
    else:
        files = scan_files(zip_paired_paths(list_configured_files(config, "memory.image")))
        splits = split_files(group_duplicates(files, config), config.validate)
    channel_count = 1 if config.grey else max(file.channels for file in splits.train)
    decode_files = partial(_build_records, config, channel_count)
    return build_file_dataset(splits, decode_files, {"channels": channel_count})


def convert_colours(image: np.ndarray, channel_count: int) -> np.ndarray:
    """Return `image` without alpha, as luma or RGB for a `channel_count` of 1 or 3."""
    colours, _ = conversion.split_alpha(image)
    if channel_count == 1:
        return conversion.compute_luma(colours)
    return conversion.convert_channels(colours, channel_count)


def read_colours(file: SourceFile, channel_count: int) -> np.ndarray:
    """Return the image of `file` in 0..1, after `convert_colours` to `channel_count`."""
    return convert_colours(conversion.dequantise_image(read_image(file.path).pixels), channel_count)


def _build_records(config: ConfigDict, channel_count: int, files: Sequence[SourceFile]) -> Any:
    dtype = get_record_dtype(files)

    def extract_examples(file: SourceFile, max_count: int) -> list[Example]:
        pixels = conversion.quantise_image(read_colours(file, channel_count), dtype)
        patches = extract_patches(pixels, config.crop, max_count, get_file_id(file))
        return [{"image": patch} for patch in patches]

    cache_key = "denoise", config.crop, channel_count
    return build_records(files, config.min_crops, cache_key, extract_examples)["image"]
