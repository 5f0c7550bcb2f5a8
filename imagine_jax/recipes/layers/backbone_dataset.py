"""The data of figure-ground separation with a backbone, from directories or a benchmark."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ml_collections import ConfigDict

from imagine_jax.data.adversarial import figure_ground
from imagine_jax.data.adversarial.figure_ground import (
    CONFIG_KEYS,
    CUTOUTS,
    PAIRS,
    FigureGroundData,
    FigureGroundDataset,
    HeldOutRecords,
    LabelledPhotos,
)
from imagine_jax.data.adversarial.memories import MemorySplits
from imagine_jax.data.adversarial.problem import identify_records
from imagine_jax.data.benchmarks import chairs, salient_objects
from imagine_jax.data.benchmarks.registry import get_benchmark_directory, locate_benchmark
from imagine_jax.data.configured_sources import scan_configured_images, scan_configured_pairs
from imagine_jax.data.dataset import DatasetSplits, TrainingData
from imagine_jax.data.sources import SourceFile
from imagine_jax.recipes.layers import PHOTO_BENCHMARKS
from imagine_jax.storage.backbones import describe_backbone, load_model_backbone


def load_backbone_dataset(
    config: ConfigDict, stored_metadata: Mapping[str, Any] | None
) -> FigureGroundDataset:
    """Return the splits of `config`, whose backbone must have any digest in `stored_metadata`."""
    files, labelled_photos = _scan_unpaired_files(config)
    if pair_files := scan_configured_pairs(config, optional_keys=["background"]):
        files[PAIRS] = pair_files

    def create_dataset(
        evaluation: LabelledPhotos | HeldOutRecords, get_splits: Callable[[], MemorySplits]
    ) -> FigureGroundDataset:
        @cache
        def load_training_data() -> TrainingData[FigureGroundData]:
            splits = get_splits()
            data = figure_ground.build_figure_ground_data(files, splits, config.detections)
            train = [x for x in (data.cutouts, data.scenes, data.photos, data.pairs) if x]
            identity = identify_records(train, splits.evaluation.values())
            # This may download, so it follows every check of the files.
            backbone = load_model_backbone(config.to_dict(), stored_metadata)
            return TrainingData(data, identity, describe_backbone(backbone))

        return DatasetSplits(files, evaluation, load_training_data)

    if labelled_photos:
        return create_dataset(
            labelled_photos, lambda: figure_ground.keep_all_cutouts(files[CUTOUTS])
        )
    splits = figure_ground.split_files(files, config.validate)
    return create_dataset(HeldOutRecords(splits.evaluation, pair_files), lambda: splits)


def _scan_unpaired_files(
    config: ConfigDict,
) -> tuple[dict[str, list[SourceFile]], LabelledPhotos | None]:
    """Return the cut-outs, scenes and photos of `config` by kind, and any benchmark's test set."""
    if not config.benchmark:
        keys = {kind: key for kind, key in CONFIG_KEYS.items() if kind != PAIRS and config[key]}
        return {kind: scan_configured_images(config, key) for kind, key in keys.items()}, None
    directory = locate_benchmark(config, ["chairs", *PHOTO_BENCHMARKS])
    if config.benchmark == "chairs":
        return chairs.scan_layers(directory), None
    if config.benchmark == "pets":
        photos = salient_objects.scan_pets_evaluation(directory, config.validate)
        return salient_objects.scan_pets_training(directory), photos
    ecssd_directory = get_benchmark_directory(config.data_dir, "ecssd")
    photos = salient_objects.scan_ecssd(ecssd_directory, config.validate)
    return salient_objects.scan_duts_training(directory), photos
