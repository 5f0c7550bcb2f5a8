"""The labelled images on which a segmenter is trained."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtyping import PyTree
from ml_collections import ConfigDict

from imagine_jax.data.benchmarks.registry import load_segmentation_benchmark
from imagine_jax.data.dataset import DatasetSplits, build_file_dataset
from imagine_jax.data.extraction import compute_median_size
from imagine_jax.data.labelling.crops import build_crop_records
from imagine_jax.data.labelling.examples import read_training_classes
from imagine_jax.data.labelling.feature_crops import build_feature_records
from imagine_jax.data.labelling.images import scan_labelled_images, split_labelled_images
from imagine_jax.data.sources import SourceFile
from imagine_jax.data.splits import FileSplits, reserve_calibration_files
from imagine_jax.models.segmenter import FEATURE_STRIDE
from imagine_jax.storage.backbones import NO_BACKBONE, describe_backbone, load_model_backbone


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> DatasetSplits:
    """Return the splits of `config`. A resumed run keeps the classes in `stored_metadata`."""
    splits = load_segmentation_benchmark(config) if config.benchmark else _split_files(config)
    get_backbone = functools.partial(load_model_backbone, config, stored_metadata)

    @functools.cache
    def read_metadata() -> dict[str, Any]:
        classes = read_training_classes(splits, config.unknown, stored_metadata)
        # A backbone's patches are coarse, so it also gains from enlarging a photo.
        backbone = get_backbone()
        size = config.size if backbone else min(config.size, compute_median_size(splits.train))
        return {"classes": classes._asdict(), "size": size, **describe_backbone(backbone)}

    def decode_files(files: Sequence[SourceFile]) -> PyTree:
        metadata = read_metadata()
        crop_size = min(config.crop, metadata["size"])
        if backbone := get_backbone():
            return build_feature_records(files, backbone, metadata, crop_size, config.min_crops)
        crop_size = FEATURE_STRIDE * max(crop_size // FEATURE_STRIDE, 2)
        return build_crop_records(files, metadata, crop_size, config.min_crops)

    return build_file_dataset(splits, decode_files, lambda _: read_metadata())


def _split_files(config: ConfigDict) -> FileSplits:
    splits = split_labelled_images(*scan_labelled_images(config), config.validate, 0)
    # A backbone learns from a few photos, and then a single one is a large part of the data.
    if config.backbone != NO_BACKBONE and config.spare * len(splits.train) < 1:
        return splits
    return reserve_calibration_files(splits, config.spare)
