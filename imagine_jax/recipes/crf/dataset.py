"""Labelled images with frozen probabilities, from a `segment` run or from the user's files."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from imagine_jax import bilateral
from imagine_jax.data.benchmarks.registry import load_segmentation_benchmark
from imagine_jax.data.dataset import DatasetSplits, build_file_dataset
from imagine_jax.data.extraction import build_records, compute_median_size, get_record_dtype
from imagine_jax.data.labelling.examples import (
    read_labelled_image,
    read_training_classes,
    subsample_pixels,
)
from imagine_jax.data.labelling.images import scan_labelled_images, split_labelled_images
from imagine_jax.data.record_cache import Example
from imagine_jax.data.sources import SourceFile, get_file_id, map_across_hosts, match_paired_paths
from imagine_jax.data.splits import FileSplits, exclude_duplicates
from imagine_jax.errors import InputError, add_error_context
from imagine_jax.image.conversion import quantise_image
from imagine_jax.inference.labelling.fields import normalise_probabilities
from imagine_jax.io import arrays, images
from imagine_jax.io.labels.classes import Classes
from imagine_jax.io.paths import compute_file_digest, parse_path
from imagine_jax.models.restoration import compute_pixel_positions
from imagine_jax.recipes.model import Model
from imagine_jax.recipes.pretrained_segmenter import compute_weights_digest, load_segmenter

# Records store unaries in 8 bits. The largest is that of a probability of 1e-5.
MAX_UNARY = math.log(1e5)
# The positions, colours, unaries, labels from 1 and validity of a grid of an image's pixels.
COLUMNS = "places", "colours", "costs", "truth", "valid"
_DATA_KEYS = "inputs", "labels", "benchmark", "data_dir"


def load_dataset(config: ConfigDict, stored_metadata: Mapping[str, Any] | None) -> DatasetSplits:
    """Return the splits of `config`, whose classes and network must match `stored_metadata`."""
    network = load_network(config, stored_metadata or {})
    splits = _split_files(config, network)

    @functools.cache
    def read_metadata() -> dict[str, Any]:
        if network:
            classes = Classes(**network.saved.metadata["classes"])
        else:
            label_count = max(_read_probabilities(splits.train[0]).shape[-1], 2)
            classes = read_training_classes(splits, config.unknown, stored_metadata, label_count)
        size, digest = compute_median_size(splits.train), compute_weights_digest(network)
        return {"classes": classes._asdict(), "size": size, "network": digest}

    def decode_files(files: Sequence[SourceFile]) -> PyTree:
        return _build_point_records(files, network, read_metadata(), config.points)

    return build_file_dataset(splits, decode_files, lambda _: read_metadata())


def load_network(config: ConfigDict, stored_metadata: Mapping[str, Any]) -> Model | None:
    """Return any segmenter in `config`, after checking its digest against `stored_metadata`."""
    network = load_segmenter(config, "network") if config.network else None
    stored_digest = stored_metadata.get("network")
    if network and stored_digest and stored_digest != compute_weights_digest(network):
        raise InputError(
            f"{config.network} has changed since this CRF was fitted on it; fit one in a new"
            " --workdir"
        )
    return network


def load_probabilities(
    network: Model | None, file: SourceFile, image: np.ndarray, classes: Classes
) -> np.ndarray:
    """Return the probabilities of `classes` for `image`, from `network` or else from `file`."""
    if network:
        return network(image=image)["probabilities"]
    probabilities = _read_probabilities(file)
    with add_error_context(file.paired_paths["probabilities"]):
        return normalise_probabilities(probabilities, len(classes.shares))


def _read_probabilities(file: SourceFile) -> np.ndarray:
    path, size = file.paired_paths["probabilities"], images.read_image(file.path).pixels.shape[:2]
    probabilities = arrays.read_probabilities(path)
    with add_error_context(f"{path} does not fit {file.path}"):
        return subsample_pixels(arrays.move_labels_last(probabilities, size))


def _split_files(config: ConfigDict, network: Model | None) -> FileSplits:
    """Split the files that `network` was not trained on. Their digests cover the probabilities."""
    if network and not (config.inputs or config.benchmark):
        data_config = {key: config[key] or network.saved.config[key] for key in _DATA_KEYS}
        config = ConfigDict({**config, **data_config})
    if config.benchmark:
        _, evaluation, train = load_segmentation_benchmark(config)
    else:
        # The same files get the same split as for the network.
        files = scan_labelled_images(config)
        train, evaluation, _ = split_labelled_images(*files, config.validate, 0)
    if not network:
        paired = _pair_probabilities([*train, *evaluation], config.probabilities)
        return FileSplits(paired[: len(train)], paired[len(train) :])
    network_ids, digest = {*network.saved.metadata["trained_on"]}, compute_weights_digest(network)
    network_files = [file for file in (*train, *evaluation) if get_file_id(file) in network_ids]
    train, evaluation = (
        [x._replace(digest=x.digest + digest) for x in exclude_duplicates(split, network_files)]
        for split in (train, evaluation)
    )
    if len(train) < (1 if evaluation else 3):
        raise InputError(
            f"{config.network} leaves only {len(train)} of these images to fit a CRF on; add"
            " others, or train it with a larger --config.spare"
        )
    if evaluation:
        return FileSplits(train, evaluation)
    return split_labelled_images(train, [], validate=False, calibration_fraction=0)


def _pair_probabilities(files: Sequence[SourceFile], directory: str) -> list[SourceFile]:
    entries = [file.entry for file in files]
    matches = match_paired_paths(
        entries, parse_path(directory), "probabilities", [], arrays.SUFFIXES
    )
    paths = dict(zip(entries, matches, strict=True))
    digests = map_across_hosts(lambda x: compute_file_digest(paths[x]).hex(), entries, "Pairing")
    return [
        file._replace(
            digest=file.digest + digest, paired_paths={**file.paired_paths, "probabilities": path}
        )
        for file, path, digest in zip(files, matches, digests, strict=True)
    ]


def _build_point_records(
    files: Sequence[SourceFile], network: Model | None, metadata: dict[str, Any], point_count: int
) -> PyTree:
    """Return one record for each file: a grid of its pixels, padded to `point_count`."""
    classes, dtype = Classes(**metadata["classes"]), get_record_dtype(files)

    def extract_examples(file: SourceFile, _: int) -> list[Example]:
        image, labels = read_labelled_image(file, classes)
        probabilities = load_probabilities(network, file, image, classes)
        (height, width), step = labels.shape, 1
        while math.ceil(height / step) * math.ceil(width / step) > point_count:
            step += 1
        positions = compute_pixel_positions((height, width), metadata["size"] / min(height, width))
        unaries = np.asarray(bilateral.unaries_from_probabilities(probabilities))
        columns = [
            positions.reshape(height, width, 2).astype(np.float32),
            quantise_image(image, dtype),
            quantise_image(unaries / MAX_UNARY, np.uint8),
            (labels + 1).astype(np.uint8),
            np.ones((height, width), np.uint8),
        ]
        flat = (x[::step, ::step].reshape(-1, *x.shape[2:]) for x in columns)
        padded = (np.pad(x, [(0, point_count - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in flat)
        return [dict(zip(COLUMNS, padded, strict=True))]

    records = build_records(files, 1, ("crf", metadata, point_count), extract_examples)
    return {name: records[name] for name in COLUMNS}
