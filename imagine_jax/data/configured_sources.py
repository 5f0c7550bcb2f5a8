"""The source files in the directories that a config's path keys name."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from imagine_jax.config_validation import flatten_config
from imagine_jax.data.previews import attach_previews, read_pair_previews
from imagine_jax.data.sources import (
    SourceFile,
    attach_paired_images,
    list_entries,
    scan_image_directory,
)
from imagine_jax.errors import InputError
from imagine_jax.io import images, listing
from imagine_jax.io.paths import parse_path


def get_required_path(config: ConfigDict, key: str) -> Path:
    """Return the path `config[key]`, or raise an `InputError` if it is empty."""
    if not config[key]:
        raise InputError(f"there is no training data; set --config.{key}=DIR")
    return parse_path(config[key])


def get_other_paths(config: ConfigDict, key: str) -> list[Path]:
    """Return the data paths in `config` other than `key`, any of which may be nested in it."""
    paths = flatten_config(
        {name: config.to_dict().get(name) for name in ("memory", "inputs", "holes", "pairs")}
    )
    return [parse_path(path) for other_key, path in paths.items() if path and other_key != key]


def list_configured_files(
    config: ConfigDict,
    key: str,
    suffixes: Collection[str] = images.SUFFIXES,
    excluded_keys: Sequence[str] = (),
) -> list[listing.ListedFile]:
    """List the files with `suffixes` in `config[key]`, outside the paths of `excluded_keys`."""
    excluded_paths = [parse_path(config[other]) for other in excluded_keys if config[other]]
    return list_entries(get_required_path(config, key), excluded_paths, suffixes)


def scan_configured_images(config: ConfigDict, key: str) -> list[SourceFile]:
    """Scan the images in `config[key]`, outside the config's other data paths."""
    directory = get_required_path(config, key)
    files = scan_image_directory(directory, excluded_paths=get_other_paths(config, key))
    return attach_previews(files) if config.group_duplicates else files


def scan_configured_pairs(
    config: ConfigDict, optional_keys: Collection[str] = ()
) -> list[SourceFile]:
    """Scan `config.pairs.inputs`, if it is set, with the other `config.pairs` as paired files.

    Only the `optional_keys` of `config.pairs` may then be empty.
    """
    if not any(config.pairs.values()):
        return []
    for key, path in config.pairs.items():
        if not path and key not in optional_keys:
            raise InputError(f"the pairs are incomplete; add --config.pairs.{key}=DIR")
    paired_directories = {key: parse_path(path) for key, path in config.pairs.items() if path}
    directory = paired_directories.pop("inputs")
    files = scan_image_directory(directory, excluded_paths=get_other_paths(config, "pairs.inputs"))
    files = attach_paired_images(files, paired_directories, directory)
    return attach_previews(files, read_pair_previews) if config.group_duplicates else files
