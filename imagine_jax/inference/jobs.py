"""Running the jobs of `apply`: which are skipped, and which files they may replace or remove."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from imagine_jax.errors import InputError, describe_memory_error, is_memory_error
from imagine_jax.fingerprints import compute_fingerprint
from imagine_jax.io import atomic, listing
from imagine_jax.io.paths import get_canonical_path, is_local
from imagine_jax.runtime import signals
from imagine_jax.runtime.progress import create_progress_bar
from imagine_jax.storage import manifests
from imagine_jax.storage.manifests import Manifest, read_file_state, read_manifest

_LOG_SECONDS = 10

_log = logging.getLogger(__name__)

# A job passes each output's path through this just before it writes the file.
Reserve = Callable[[Path], Path]


class Job(NamedTuple):
    """The work on one input file or clip.

    Attributes:
        source: The input's path.
        source_files: The input itself, or a clip's frames.
        find_paired_files: Returns the further files that it reads, such as a hole.
        outputs: The paths that it writes. The first identifies the job among those of its recipe.
        is_generated_file: Returns whether the file at an output's path was written by this package.
        run: Writes the outputs, and returns a warning if they are unreliable.
        surplus_label: If the number of outputs can differ between commands, describes the earlier
            results that this one does not write, which are removed. For a video, `outputs` lists
            the existing files that the job may write.
        input_ids: The inode IDs of the inputs of all jobs, which are never removed as surplus.
    """

    source: Path
    source_files: Sequence[Path]
    find_paired_files: Callable[[], Sequence[Path]]
    outputs: Sequence[Path]
    is_generated_file: Callable[[Path], bool]
    run: Callable[[Reserve], str | None]
    surplus_label: str = ""
    input_ids: Container[Any] = ()


class JobContext(NamedTuple):
    """The parameters that all jobs share.

    Attributes:
        output_directory: The directory of the outputs and their manifests.
        recipe_name: Separates the manifests of recipes that share `output_directory`.
        digest: Identifies the model and the options.
        overwrite: Whether to redo and replace earlier outputs.
        report_error: Receives the message of each failed job.
    """

    output_directory: Path
    recipe_name: str
    digest: str
    overwrite: bool = False
    report_error: Callable[[str], None] = _log.error

    def get_name(self, output: Path) -> str:
        """Return the name under which a manifest lists the path `output`."""
        return output.relative_to(self.output_directory).as_posix()

    def get_manifest_path(self, job: Job) -> Path:
        """Return the path of the manifest of `job`."""
        name = compute_fingerprint(self.recipe_name, self.get_name(job.outputs[0]))
        return self.output_directory / listing.MANIFEST_DIRECTORY / f"{name}.json"


class JobSummary(NamedTuple):
    """The number of jobs with each result. An unreliable job is also written or skipped."""

    total: int
    written: int = 0
    skipped: int = 0
    failed: int = 0
    unreliable: int = 0


class _JobResult(NamedTuple):
    skipped: bool = False
    warning: str = ""
    error: str = ""


def create_overwrite_error(source: Path, output: Path) -> InputError:
    """Return the error for an `output` of `source` that must not be replaced."""
    return InputError(
        f"the result of {source} would overwrite {output}, which is an input or a file of your"
        " own; choose another --out"
    )


def _is_file(path: Path) -> bool:
    return path.exists() and not path.is_dir()


def run_jobs(jobs: Sequence[Job], context: JobContext) -> JobSummary:
    """Run `jobs` in `context` with a progress bar. An error in one job stops no other.

    Before any work, this raises `InputError` if an output would replace a file of the user's.
    """
    for job in jobs:
        unknown = [
            path for path in job.outputs if _is_file(path) and not job.is_generated_file(path)
        ]
        recorded = read_manifest(context.get_manifest_path(job)).outputs if unknown else {}
        for path in unknown:
            if context.get_name(path) not in recorded:
                raise create_overwrite_error(job.source, path)
    directories = {path.parent for job in jobs for path in job.outputs}
    for directory in {*directories, context.output_directory / listing.MANIFEST_DIRECTORY}:
        atomic.remove_abandoned_files(directory)
    counts = Counter[str]()
    with create_progress_bar("Applying", "file", len(jobs), log_seconds=_LOG_SECONDS) as bar:
        for job in jobs:
            result = _run_and_catch_errors(job, context)
            if result.error:
                context.report_error(result.error)
            if result.warning:
                _log.warning("WARNING: %s: %s", job.source, result.warning)
                counts["unreliable"] += 1
            counts["failed" if result.error else "skipped" if result.skipped else "written"] += 1
            bar.update()
    return JobSummary(len(jobs), **counts)


def _run_and_catch_errors(job: Job, context: JobContext) -> _JobResult:
    try:
        result = _run_job(job, context)
    except Exception as error:
        if is_memory_error(error):
            result = _JobResult(error=f"{job.source}: {describe_memory_error(error)}")
        elif isinstance(error, OSError):
            result = _JobResult(error=f"{error.filename or job.source}: {error.strerror or error}")
        elif isinstance(error, InputError):
            result = _JobResult(error=str(error))
        else:
            raise
    signals.raise_pending_signal()
    return result


def _identify_inputs(job: Job, context: JobContext) -> Manifest:
    """Return the manifest of `job`, without its outputs."""
    location = get_canonical_path(job.source)
    if is_local(job.source) and is_local(context.output_directory):
        location = os.path.relpath(location, get_canonical_path(context.output_directory))
    source_digest = compute_fingerprint(
        *(read_file_state(path).digest for path in job.source_files)
    )
    # A file's name can determine how it is read (`*.alpha.png`), and the name of a frame's output.
    paired = [(path.name, read_file_state(path).digest) for path in job.find_paired_files()]
    names = [path.name for path in job.source_files]
    key = compute_fingerprint(context.digest, source_digest, names, paired)
    return Manifest(compute_fingerprint(location), source_digest, key)


def _run_job(job: Job, context: JobContext) -> _JobResult:
    manifest_path = context.get_manifest_path(job)
    current, previous = _identify_inputs(job, context), read_manifest(manifest_path)
    if previous.source_id != current.source_id and previous.source_digest != current.source_digest:
        # Another input's results become this job's only with `overwrite`.
        claimed = set(map(context.get_name, job.outputs if context.overwrite else ()))
        previous = Manifest(outputs={n: x for n, x in previous.outputs.items() if n in claimed})
    states = {
        name: read_file_state(path)
        for name in previous.outputs
        if _is_file(path := context.output_directory / name)
    }
    if not context.overwrite and previous.key == current.key and states == previous.outputs:
        if previous.source_id != current.source_id:
            manifests.write_manifest(manifest_path, previous._replace(source_id=current.source_id))
        return _JobResult(skipped=True, warning=previous.warning)

    replaceable_outputs = {
        name: state
        for name, state in states.items()
        if state == previous.outputs[name] or state.is_truncation_of(previous.outputs[name])
    }
    # A signal leaves this marker, and may leave results that no manifest lists: even if the signal
    # is handled, a writer thread can finish its file afterwards.
    marker = manifest_path.with_suffix(f".{current.source_id}.running")
    was_interrupted = marker.exists()
    # Another command may have written one of the outputs since the interruption.
    recorded = manifests.list_recorded_files(marker.parent) if was_interrupted else set()
    written: list[Path] = []

    def check_output(path: Path) -> None:
        if context.get_name(path) in replaceable_outputs or not _is_file(path):
            return
        if not job.is_generated_file(path):
            raise create_overwrite_error(job.source, path)
        if context.overwrite:
            return
        if not was_interrupted or (context.get_name(path), read_file_state(path)) in recorded:
            raise InputError(
                f"{path} was edited, or is not recorded as the result of {context.recipe_name} for"
                f" {job.source}; choose another --out, or add --overwrite to replace it"
            )

    def reserve(path: Path) -> Path:
        check_output(path)
        if not (written or was_interrupted):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_bytes(b"")
        written.append(path)
        return path

    for path in job.outputs:
        check_output(path)

    def record_outputs(manifest: Manifest) -> None:
        names = sorted({*replaceable_outputs, *map(context.get_name, written)})
        paths = {name: context.output_directory / name for name in names}
        outputs = {name: read_file_state(path) for name, path in paths.items() if _is_file(path)}
        manifests.write_manifest(manifest_path, manifest._replace(outputs=outputs))

    try:
        warning = job.run(reserve) or ""
    except Exception:
        if written and not was_interrupted:
            record_outputs(current._replace(key=""))
            marker.unlink(missing_ok=True)
        raise
    if job.surplus_label:
        _remove_surplus_outputs(job, context, {*replaceable_outputs}, written)
    record_outputs(current._replace(warning=warning))
    marker.unlink(missing_ok=True)
    return _JobResult(warning=warning)


def _remove_surplus_outputs(
    job: Job, context: JobContext, previous_names: set[str], written: Sequence[Path]
) -> None:
    """Remove the earlier outputs of `job` in `previous_names` that are not in `written`."""
    paths = {context.output_directory / name for name in previous_names}.difference(written)
    directory, inputs = job.outputs[0].parent, job.input_ids
    surplus = [x for x in paths if x.parent == directory and listing.get_inode_id(x) not in inputs]
    for path in surplus:
        path.unlink()
    if surplus:
        _log.info("Removed %d earlier %s of %s", len(surplus), job.surplus_label, job.source)
