"""Access to the images of a prepared TFDS dataset as files, addressed by `tfds:NAME`."""

import bisect
import functools
import itertools
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.proto import tf_example_pb2

from imagine_jax.errors import InputError
from imagine_jax.io import images
from imagine_jax.io.paths import TFDS_PREFIX, Blob, increase_open_file_limit

# Each TFRecord is a length and its checksum, then the payload and its checksum.
_RECORD_HEADER, _RECORD_FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_parse_example = tf_example_pb2.Example.FromString


def list_image_files(address: str) -> list[Blob]:
    """Return a `Blob` for each example at `address`, `tfds:NAME[,split=SPLIT][,feature=FEATURE]`.

    Only prepared files are opened. Nothing is downloaded.
    """
    name, *pairs = address.removeprefix(TFDS_PREFIX).split(",")
    options = dict(pair.partition("=")[::2] for pair in pairs)
    if not options.keys() <= {"split", "feature"}:
        raise InputError(f"{address}: unknown option; use tfds:NAME[,split=...][,feature=...]")
    builder = _load_builder(name)
    split = _select_option(address, "split", options, list(builder.info.splits), "train")
    features = _find_image_features(builder.info.features)
    key = _select_option(address, "feature", options, list(features), "image")
    records, encode_record = _open_records(builder, split), _build_image_encoder(key, features[key])

    def read_example(index: int) -> bytes:
        try:
            return encode_record(records[index])
        except (RuntimeError, ValueError, IndexError, struct.error, DecodeError) as error:
            raise OSError(
                f"the example cannot be read ({error}); if it is damaged, prepare it again"
            ) from error

    stem = f"{builder.name}-{split}"
    return [
        Blob(f"{address}/{stem}-{index}", functools.partial(read_example, index))
        for index in range(len(records))
    ]


def _load_builder(name: str) -> Any:
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    root = os.environ.get("TFDS_DATA_DIR") or None  # TFDS reads it only once, on import.
    try:
        return read_only_builder.builder_from_files(name, data_dir=root)
    except (tfds.core.DatasetNotFoundError, ValueError, TypeError) as error:
        directories = " or ".join(map(str, tfds.core.utils.file_utils.list_data_dirs(root)))
        raise InputError(
            f"TFDS has no prepared {name!r} in {directories}; prepare it, set TFDS_DATA_DIR, or"
            " name its config, as in tfds:NAME/CONFIG"
        ) from error


def _select_option(
    address: str, option: str, options: dict[str, str], choices: list[str], default: str
) -> str:
    if not choices:
        raise InputError(
            f"{address} has no {option} with images of 8 or 16 bits; name another dataset"
        )
    value = options.get(option, choices[0] if len(choices) == 1 else default)
    if value not in choices:
        raise InputError(
            f"{address} has no {option} {value!r}; add ,{option}= and one of {choices}"
        )
    return value


def _find_image_features(features: Any, key: str = "") -> dict[str, Any]:
    if isinstance(features, tfds.features.FeaturesDict):
        groups = (_find_image_features(features[name], f"{key}/{name}") for name in features)
        return {name: feature for group in groups for name, feature in group.items()}
    is_image = isinstance(features, tfds.features.Image) or (
        type(features) is tfds.features.Tensor and features.shape[2:] in ((1,), (2,), (3,), (4,))
    )
    return {key[1:]: features} if is_image and features.np_dtype in (np.uint8, np.uint16) else {}


def _build_image_encoder(key: str, feature: Any) -> Callable[[bytes], bytes]:
    """Return a function from a serialised record to the image file of its feature `key`.

    An `Image` feature already stores an encoded file. A tensor is encoded as PNG.
    """
    if isinstance(feature, tfds.features.Image):
        return lambda record: _parse_example(record).features.feature[key].bytes_list.value[0]
    single_feature = tfds.features.FeaturesDict({key: feature})

    def encode_record(record: bytes) -> bytes:
        example = _parse_example(record)
        for name in list(example.features.feature):
            if not f"{name}/".startswith(f"{key}/"):
                del example.features.feature[name]
        pixels = single_feature.deserialize_example_np(example.SerializeToString())[key]
        return images.encode_png(images.DecodedImage(pixels.astype(feature.np_dtype)))

    return encode_record


def _open_records(builder: Any, split: str) -> Sequence[bytes]:
    formats = {file_format.value for file_format in builder.info.available_file_formats()}
    formats, split_info = formats or {"tfrecord"}, builder.info.splits[split]
    if formats & {"array_record", "parquet"}:
        increase_open_file_limit(split_info.num_shards)
        method = tfds.decode.DeserializeMethod.RAW_BYTES
        source: Sequence[bytes] = builder.as_data_source(split, deserialize_method=method)
        return source
    if "tfrecord" not in formats:
        raise InputError(f"{builder.name} is stored as {formats.pop()}; prepare it as array_record")
    return _TFRecords(split_info.filepaths, split_info.shard_lengths)


class _TFRecords(Sequence[bytes]):
    """Random access to TFRecord shards. TFDS reads them only sequentially, through TensorFlow."""

    def __init__(self, paths: Sequence[Path], shard_lengths: Sequence[int]) -> None:
        self._paths, self._starts = paths, [0, *itertools.accumulate(shard_lengths)]
        self._get_offsets = functools.cache(self._scan_offsets)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        shard = bisect.bisect_right(self._starts, index) - 1
        start, stop = self._get_offsets(shard)[index - self._starts[shard] :][:2].tolist()
        with self._paths[shard].open("rb") as file:
            file.seek(start + _RECORD_HEADER.size)
            return file.read(stop - start - _RECORD_HEADER.size - _RECORD_FOOTER.size)

    def _scan_offsets(self, shard: int) -> np.ndarray:
        offsets = [0]
        with self._paths[shard].open("rb") as file:
            for _ in range(self._starts[shard], self._starts[shard + 1]):
                file.seek(offsets[-1])
                length, _ = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
                offsets.append(offsets[-1] + _RECORD_HEADER.size + length + _RECORD_FOOTER.size)
        return np.array(offsets)
