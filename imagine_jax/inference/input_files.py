"""Finding and decoding the input files of examples."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from imagine_jax.errors import InputError
from imagine_jax.inference.signature import Field
from imagine_jax.io import clips, listing
from imagine_jax.io.codecs import Codec, Decoded, PrimaryImage, check_same_size
from imagine_jax.io.paths import get_canonical_path

# The primary input of an example.
Source = listing.ListedFile | clips.Clip


class InputFiles(NamedTuple):
    """The input files of some examples.

    Attributes:
        fields: The inputs of a `Signature`.
        sources: The primary input of each example.
        pairings: The files of each further input that was supplied.
    """

    fields: Mapping[str, Field]
    sources: Sequence[Source]
    pairings: Mapping[str, listing.PairedFiles]


def find_input_files(
    fields: Mapping[str, Field],
    input_paths: Sequence[Path],
    paired_paths: Mapping[str, Path],
    excluded_paths: Collection[Path] = (),
) -> InputFiles:
    """Find the files of every example, and log a warning for paired files that match none.

    Args:
        fields: The inputs of a `Signature`.
        input_paths: The files and directories of the primary input.
        paired_paths: A file or directory for each further input.
        excluded_paths: Paths that are not searched, such as the output directory.
    """
    codec = next(iter(fields.values())).codec
    sources: Sequence[Source]
    if codec.is_video:
        non_frames = [x for n, x in paired_paths.items() if not fields[n].codec.is_edited_frame(x)]
        sources = _find_clips(input_paths, [*excluded_paths, *non_frames])
    else:
        sources = _find_files(codec, input_paths, paired_paths.values(), excluded_paths)
        excluded_paths = [*excluded_paths, *input_paths]
    pairings = {
        name: pair_files(sources, name, fields[name].codec, root, excluded_paths)
        for name, root in paired_paths.items()
    }
    return InputFiles(fields, sources, pairings)


def _find_files(
    codec: Codec,
    input_paths: Sequence[Path],
    paired_paths: Collection[Path],
    excluded_paths: Collection[Path],
) -> list[listing.ListedFile]:
    excluded_paths = [*excluded_paths, *paired_paths]
    listed = (listing.list_files(root, codec.suffixes, excluded_paths) for root in input_paths)
    files = list(dict.fromkeys(file for root_files in listed for file in root_files))
    # A shell glob may also have matched a paired file that all examples share.
    paired_ids = set(map(listing.get_inode_id, paired_paths))
    return [file for file in files if listing.get_inode_id(file.path) not in paired_ids] or files


def is_frame_list(input_paths: Sequence[Path]) -> bool:
    """Return whether all `input_paths` are still images, which then form a single clip."""
    return all(map(clips.is_still_image, input_paths))


def _find_clips(input_paths: Sequence[Path], excluded_paths: Collection[Path]) -> list[clips.Clip]:
    if not is_frame_list(input_paths):
        listed = (clip for root in input_paths for clip in clips.find_clips(root, excluded_paths))
        return list(dict.fromkeys(listed))
    excluded = set(map(get_canonical_path, excluded_paths))
    frames = [path for path in input_paths if get_canonical_path(path) not in excluded]
    if len(frames) < 2:
        raise InputError(f"{input_paths[0]} is one image; name a video, or a directory of frames")
    # The frames keep their order, unless it is that of a shell glob.
    is_from_glob = len({path.parent for path in frames}) == 1 and clips.is_alphabetical(frames)
    return [clips.create_clip(clips.sort_frames(frames) if is_from_glob else frames)]


def pair_files(
    sources: Sequence[Source],
    name: str,
    codec: Codec,
    root: Path,
    excluded_paths: Collection[Path] = (),
) -> listing.PairedFiles:
    """Match the files of `codec` in `root` to `sources`, and log a warning for the unused ones.

    Args:
        sources: The primary inputs. A clip is matched with the file of its first frame.
        name: The name of the paired field, with which a file's stem may end.
        codec: The codec of the paired field.
        root: A directory, or one file for all sources.
        excluded_paths: Paths in `root` that are not searched.
    """
    if source_clips := [source for source in sources if isinstance(source, clips.Clip)]:
        annotations = clips.FrameAnnotations(root, source_clips, excluded_paths)
        paths = [file.path for file in annotations.files]
        pairing = listing.PairedFiles(paths, annotations.find_first_match)
        reason = f"--{name} marks only the first frame of a clip"
    else:
        pairing = listing.find_paired_files(root, codec.suffixes, excluded_paths, name)
        reason = "no input matches"
    matched_paths = set()
    for source in sources:
        with suppress(InputError):  # It is raised again when that example is decoded.
            matched_paths.add(pairing.find_match(source))
    listing.report_unused_files(pairing.paths, matched_paths, reason)
    return pairing


def decode_example(files: InputFiles, source: Source) -> dict[str, Decoded]:
    """Decode the inputs of `source`, which is one of the sources of `files`, by field name."""
    primary_name, (codec, *_) = next(iter(files.fields.items()))
    assert codec.decode
    primary = codec.decode(source if codec.is_video else source.path)
    image = primary.template.first_frame if codec.is_video else primary.array
    inputs = {primary_name: primary}
    for name, pairing in files.pairings.items():
        path, field = pairing.find_match(source), files.fields[name]
        assert field.codec.decode
        inputs[name] = field.codec.decode(path, PrimaryImage(source.path, image))
        if field.is_aligned:
            check_same_size(source.path, image, path, inputs[name].array)
    return inputs
