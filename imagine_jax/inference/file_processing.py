"""Applying a predictor to files: decode the inputs, predict, and write the outputs."""

import itertools
import logging
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.inference.input_files import (
    InputFiles,
    Source,
    decode_example,
    find_input_files,
    is_frame_list,
)
from imagine_jax.inference.jobs import (
    Job,
    JobContext,
    JobSummary,
    Reserve,
    create_overwrite_error,
    run_jobs,
)
from imagine_jax.inference.predictor import (
    Arrays,
    Predictor,
    create_key,
    stream_prediction,
    stream_samples,
)
from imagine_jax.inference.sample_files import list_sample_codecs, write_samples
from imagine_jax.inference.signature import Signature
from imagine_jax.inference.streaming import ChunkStream, split_rows
from imagine_jax.inference.uncertainty import NAME_SUFFIX
from imagine_jax.io import listing
from imagine_jax.io.atomic import replace_atomically
from imagine_jax.io.clips import Clip
from imagine_jax.io.codecs import Codec, DecodedInputs
from imagine_jax.io.video_codecs import list_clip_outputs

_log = logging.getLogger(__name__)

# Writes an example's outputs, from its prediction and its inputs. For files, a third argument
# selects some of the outputs by name.
_WriteOutputs = Callable[..., None]
_ProcessExample = Callable[[Source, _WriteOutputs], str | None]


class PredictionOptions(NamedTuple):
    """The parameters of the prediction that all examples share.

    Attributes:
        seed: The seed of the key that every example is predicted with.
        values: The validated value inputs of the signature.
        sample_count: If positive, this many samples and their deviation replace the one result.
    """

    seed: int = 0
    values: Mapping[str, Any] = {}
    sample_count: int = 0


_DEFAULT_OPTIONS = PredictionOptions()


def apply_to_files(
    get_predictor: Callable[[], Predictor],
    signature: Signature,
    input_paths: Sequence[Path],
    paired_paths: Mapping[str, Path],
    context: JobContext,
    options: PredictionOptions = _DEFAULT_OPTIONS,
) -> JobSummary:
    """Write the outputs of a model for each example. An error in one example stops no other.

    Before any work, this raises `InputError` if an output would replace an input, another output
    or a file that this package did not write.

    Args:
        get_predictor: Returns the model's predictor. It is called for each example that is not
            skipped, so a rerun that skips all of them builds no network.
        signature: The codecs of the model's inputs and outputs.
        input_paths: The files and directories of the primary input. The subdirectories of a
            directory are recreated in the output directory.
        paired_paths: A file or directory for each further input.
        context: The output directory, and the rules for skipping and replacing earlier outputs.
        options: The seed, the value inputs and the sample count.
    """
    directory = context.output_directory
    files = find_input_files(signature.inputs, input_paths, paired_paths, [directory])
    output_codecs = {name: field.codec for name, field in signature.outputs.items()}
    process = partial(_process_example, get_predictor, signature, options, files)
    if options.sample_count:
        list_codecs = partial(list_sample_codecs, signature.outputs, options.sample_count)
        jobs = _create_file_jobs(files, list_codecs, directory, process)
        jobs = [job._replace(surplus_label="samples") for job in jobs]
    elif isinstance(files.sources[0], Clip):
        jobs = _create_clip_jobs(files, output_codecs, directory, process, input_paths)
    else:
        jobs = _create_file_jobs(files, lambda _: output_codecs, directory, process)
    return run_jobs(jobs, context)


def _process_example(
    get_predictor: Callable[[], Predictor],
    signature: Signature,
    options: PredictionOptions,
    files: InputFiles,
    source: Source,
    write_outputs: _WriteOutputs,
) -> str | None:
    """Run one example, and return a warning if its outputs are unreliable."""
    inputs = decode_example(files, source)
    predictor = get_predictor()
    arrays: Arrays = {name: x.array for name, x in inputs.items()}
    with add_error_context(source.path):
        arrays = signature.prepare_inputs(arrays, options.values)
        if options.sample_count:
            streams = stream_samples(predictor, arrays, options.sample_count, options.seed)
            stream = next(streams)
        else:
            stream = stream_prediction(predictor, arrays, create_key(options.seed))
    if options.sample_count:
        write_samples(
            signature.outputs,
            itertools.chain([stream], streams),
            source.path,
            arrays,
            lambda sample, names: write_outputs(sample, inputs, names),
        )
    else:
        write_outputs(stream, inputs)
    _, message, is_reliable, warning = stream.auxiliary
    if warning:
        _log.warning("warning: %s: %s", source.path, warning)
    if message and is_reliable:
        _log.info("%s: %s", source.path, message)
    return None if is_reliable else message


def _list_paired_files(files: InputFiles, source: Source) -> list[Path]:
    return [pairing.find_match(source) for pairing in files.pairings.values()]


def _get_input_ids(files: InputFiles) -> set[Any]:
    """Return the inode IDs of all inputs, none of which an output may replace."""
    paths = [source.path for source in files.sources]
    paths += (path for x in files.sources if isinstance(x, Clip) for path in x.files)
    paths += (path for pairing in files.pairings.values() for path in pairing.paths)
    return set(map(listing.get_inode_id, paths))


def _check_inputs_are_kept(source: Source, outputs: Sequence[Path], input_ids: set[Any]) -> None:
    for path in outputs:
        if path.exists() and listing.get_inode_id(path) in input_ids:
            raise create_overwrite_error(source.path, path)


def _claim_path(owners: dict[str, Path], source: Source, path: Path, verb: str) -> None:
    # Names that differ only in case are one file on macOS and Windows.
    if (other := owners.setdefault(str(path).casefold(), source.path)) != source.path:
        raise InputError(f"{other} and {source.path} would both {verb} {path}; rename one")


def _create_file_jobs(
    files: InputFiles,
    list_codecs: Callable[[Path], Mapping[str, Codec]],
    directory: Path,
    process: _ProcessExample,
) -> list[Job]:
    """Return a job for each source, with the outputs `<stem>.<name><suffix>` in `directory`."""
    input_ids, owners = _get_input_ids(files), dict[str, Path]()

    def create_job(source: Source) -> Job:
        outputs, codecs = {}, list_codecs(source.path)
        for name, codec in codecs.items():
            # The file of a model's only output keeps its name when it gets half-widths.
            is_named = bool(codecs.keys() - {name, name + NAME_SUFFIX})
            stem = f"{source.stem}.{name}" if is_named else source.stem
            path = directory / f"{stem}{codec.get_output_suffix(source.path)}"
            _check_inputs_are_kept(source, [path], input_ids)
            _claim_path(owners, source, path, "become")
            outputs[path] = name, codec

        def run_job(reserve: Reserve) -> str | None:
            for path in outputs:
                reserve(path)
            return process(source, partial(_write_files, outputs))

        return Job(
            source=source.path,
            source_files=[source.path],
            find_paired_files=partial(_list_paired_files, files, source),
            outputs=list(outputs),
            is_generated_file=lambda path: outputs[path][1].is_generated_file(path),
            run=run_job,
            input_ids=input_ids,
        )

    return list(map(create_job, files.sources))


def _create_clip_jobs(
    files: InputFiles,
    codecs: Mapping[str, Codec],
    directory: Path,
    process: _ProcessExample,
    input_paths: Sequence[Path],
) -> list[Job]:
    """Return a job for each clip. Unless one clip was named, each has its own subdirectory."""
    input_ids, owners = _get_input_ids(files), dict[str, Path]()
    ((name, codec),) = codecs.items()
    are_frames = is_frame_list(input_paths)
    is_single = len(files.sources) == 1 and (are_frames or files.sources[0].path in input_paths)

    def create_job(clip: Any) -> Job:
        clip_directory = directory if is_single else directory / clip.stem
        _claim_path(owners, clip, clip_directory, "go to")
        if listing.get_inode_id(clip_directory) in input_ids:
            raise InputError(f"{clip_directory} holds the frames of a clip; choose another --out")
        outputs = list_clip_outputs(clip, clip_directory)
        _check_inputs_are_kept(clip, outputs, input_ids)
        return Job(
            # One directory may hold the frames of several clips.
            source=clip.files[0] if are_frames else clip.path,
            source_files=clip.files or [clip.path],
            find_paired_files=partial(_list_paired_files, files, clip),
            outputs=outputs,
            is_generated_file=codec.is_generated_file,
            run=lambda reserve: process(
                clip, partial(_write_clip, name, codec, clip_directory, reserve)
            ),
            surplus_label="" if clip.files else "results beyond the end",
            input_ids=input_ids,
        )

    return list(map(create_job, files.sources))


def _write_clip(
    name: str,
    codec: Codec,
    directory: Path,
    reserve: Reserve,
    stream: ChunkStream,
    inputs: DecodedInputs,
) -> None:
    assert codec.open_writer
    # An error in the first frame must leave no file.
    parts = itertools.chain([next(stream.parts)], stream.parts)
    with codec.open_writer(directory, inputs, reserve) as write:
        for _, chunk in parts:
            write(chunk[name])


def _write_files(
    outputs: Mapping[Path, tuple[str, Codec]],
    stream: ChunkStream,
    inputs: DecodedInputs,
    names: Collection[str] | None = None,
) -> None:
    """Write each output, or each of `names`, in its own thread while the next chunk is computed."""
    outputs = {path: x for path, x in outputs.items() if names is None or x[0] in names}
    with ExitStack() as exit_stack:
        writers = []
        for path, (name, codec) in outputs.items():
            writer = _run_writer(path, name, codec, inputs, stream.auxiliary.result)
            writers.append(exit_stack.enter_context(closing(writer)))
            next(writer)
        pool = exit_stack.enter_context(ThreadPoolExecutor())
        needs_chunks = any(codec.writer_input != "auxiliary" for _, codec in outputs.values())
        chunks = (chunk for _, chunk in stream.parts) if needs_chunks else ()
        pending: Iterator[None] = iter(())
        for chunk in itertools.chain(chunks, [None]):
            list(pending)
            pending = pool.map(lambda writer, chunk=chunk: writer.send(chunk), writers)
        list(pending)


def _run_writer(
    path: Path, name: str, codec: Codec, inputs: DecodedInputs, auxiliary_result: Any
) -> Generator[None, Mapping[str, Any] | None, None]:
    """Receive the chunks of all outputs and then None, at which the file `path` appears.

    Closing it earlier discards the file. This is a coroutine since, in nested `with` blocks, each
    output would report another's write error under its own path.
    """
    assert codec.open_writer
    with replace_atomically(path) as partial_path, codec.open_writer(partial_path, inputs) as write:
        while (chunk := (yield)) is not None:
            if codec.writer_input == "all_outputs":
                write(chunk)
            elif codec.writer_input == "output":
                _write_in_row_ranges(write, chunk[name])
        if codec.writer_input == "auxiliary":
            write(auxiliary_result)
    yield


def _write_in_row_ranges(write: Callable[[Any], None], values: Any) -> None:
    """Bound the size of the temporary arrays in `write`, if `values` is a large array."""
    if not isinstance(values, np.ndarray):
        write(values)
        return
    for rows in split_rows(*values.shape[:2]):
        write(values[rows])
