"""A run's directory: its layout, its record `run.json`, and the rules for resuming in it."""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from imagine_jax.config_validation import flatten_config, is_same_value
from imagine_jax.errors import InputError
from imagine_jax.io.atomic import remove_partial_files, write_atomically
from imagine_jax.io.paths import is_local
from imagine_jax.storage import lock
from imagine_jax.storage.archive import FileFormat
from imagine_jax.storage.integrity import DamagedFileError, translate_read_errors
from imagine_jax.storage.saved_model import get_trained_steps, read_model

RUN_FORMAT = FileFormat("run", 1)

# These keys do not affect the result of any training step, so a resumed run may change them.
_MUTABLE_KEYS = (
    "steps",
    "max_minutes",
    "resident_mib",
    "log_every",
    "save_every",
    "evaluate_every",
    "adapt.steps",
    "adapt.learning_rate",
    "texture",
)

_log = logging.getLogger(__name__)


class DatasetIdentity(NamedTuple):
    """The digest and the group IDs that distinguish one run's data from another's.

    Attributes:
        fingerprint: A digest of all training data.
        train_ids: The group IDs of the training examples.
        evaluation_ids: The group IDs of the held-out examples.
    """

    fingerprint: str
    train_ids: set[int]
    evaluation_ids: set[int]


class ResumeRules(NamedTuple):
    """The differences that a recipe allows between a stored run and a command that resumes it.

    Attributes:
        path_keys: The config keys that may change if the data's fingerprint is the same.
        mutable_keys: Further config keys, or groups of keys, that may always change.
        has_checkpoints: Whether the run resumes from a checkpoint, and not from its model.
        complete_config: Adds to a stored config the keys that the recipe has gained since.
    """

    path_keys: Collection[str]
    mutable_keys: Collection[str]
    has_checkpoints: bool
    complete_config: Callable[[Mapping[str, Any]], Mapping[str, Any]]


class RunRecord(NamedTuple):
    """The content of `run.json`. `trained_on` has the group IDs of every accepted command."""

    config: Mapping[str, Any]
    fingerprint: str
    trained_on: set[int]


@dataclass(frozen=True)
class Workdir:
    """The paths below `root`, and the operations on its `run.json`."""

    root: Path

    @property
    def run(self) -> Path:
        return self.root / "run.json"

    @property
    def neighbours(self) -> Path:
        return self.root / "neighbours"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def model(self) -> Path:
        return self.root / "model.npz"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Create the directory, and return a context that excludes other runs from it."""
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root} is a file; --workdir needs a directory")
        self.root.mkdir(parents=True, exist_ok=True)
        return lock.lock_directory(self.root)

    def has_results(self) -> bool:
        """Return whether the directory holds a run with a model or a checkpoint."""
        with translate_read_errors(self.root):
            return self.run.exists() and (
                self.model.exists() or bool(list_checkpoint_steps(self.checkpoints))
            )

    def claim(
        self, config: Mapping[str, Any], rules: ResumeRules, identity: DatasetIdentity
    ) -> None:
        """Record the run of `config` and `identity`, or raise if by `rules` it cannot resume here.

        The caller holds the lock. A run stays the same if its data directories move, or if some
        of their files change. For a refit without checkpoints, `record_refit` writes the record.
        """
        with translate_read_errors(self.root):
            trained_on = identity.train_ids | self._check_resumable(config, rules, identity)
            is_refit = not rules.has_checkpoints and self.model.exists()
        for directory in (self.root, self.neighbours, self.tensorboard):
            remove_partial_files(directory)
        if not is_refit:
            self._write_record(RunRecord(config, identity.fingerprint, trained_on))

    def record_refit(self, config: Mapping[str, Any], identity: DatasetIdentity) -> None:
        """Record `config` and `identity`, once a run without checkpoints has saved its model."""
        trained_on = self.read_record().trained_on | identity.train_ids
        self._write_record(RunRecord(config, identity.fingerprint, trained_on))

    def read_record(self) -> RunRecord:
        """Return the content of `run.json`, or raise `DamagedFileError`."""
        with translate_read_errors(self.run):
            content = self.run.read_bytes()
        header = None
        with suppress(ValueError):
            header = json.loads(content)
        try:
            RUN_FORMAT.check_header(header, self.run)
            match header:
                case {
                    "config": {"recipe": str(), "steps": int()} as config,
                    "fingerprint": str(fingerprint),
                    "trained_on": str(group_ids),
                }:
                    with suppress(ValueError):
                        return RunRecord(config, fingerprint, set(map(int, group_ids.split())))
            raise DamagedFileError(f"{self.run} is damaged (a field is missing or invalid)")
        except DamagedFileError as error:
            raise DamagedFileError(
                f"{error}; restore it from a backup, or use a new --workdir"
            ) from error

    def _write_record(self, record: RunRecord) -> None:
        header = {**record._asdict(), "trained_on": " ".join(map(str, sorted(record.trained_on)))}
        write_atomically(self.run, json.dumps(RUN_FORMAT.stamp_header(header), indent=2).encode())

    def _get_completed_step(self, record: RunRecord, rules: ResumeRules) -> int | None:
        """Return the step up to which results are stored, or None if there are none."""
        if rules.has_checkpoints:
            return max(list_checkpoint_steps(self.checkpoints), default=None)
        if not self.model.exists():
            return None
        step: int = record.config["steps"]
        # The model has fewer steps than `run.json` if `max_minutes` or a signal ended the fit.
        with suppress(DamagedFileError):
            step = min(step, get_trained_steps(read_model(self.model)))
        return step

    def _check_resumable(
        self, config: Mapping[str, Any], rules: ResumeRules, identity: DatasetIdentity
    ) -> set[int]:
        """Return the group IDs trained on so far, or raise `InputError` for a different run."""
        if not self.run.exists():
            paths = self.neighbours, self.checkpoints, self.model, self.tensorboard, self.report
            for path in (path for path in paths if path.exists()):
                raise InputError(f"{path} belongs to something else; use a new --workdir")
            return set()
        record = self.read_record()
        if (step := self._get_completed_step(record, rules)) is None:
            if self.model.exists():
                raise InputError(
                    f"{self.root} holds a model but no checkpoint to resume; use a new --workdir"
                )
            return set()

        is_same_data = record.fingerprint == identity.fingerprint
        mutable = {*_MUTABLE_KEYS, *rules.mutable_keys, *(rules.path_keys if is_same_data else ())}
        changes = _list_config_changes(rules.complete_config(record.config), config, mutable)
        if config["steps"] < step:
            changes.append(f"it is at step {step}, past steps={config['steps']}")
        trained_on = record.trained_on
        if not changes and not trained_on & identity.train_ids:
            changes.append("it trained on other images")
        if not changes and trained_on & identity.evaluation_ids:
            changes.append("it trained on images that would now be held out")
        if changes:
            summary = "; ".join(changes[:3]) + ("; and more" if changes[3:] else "")
            raise InputError(
                f"{self.root} holds a different run ({summary}); use a new --workdir, or the same"
                f" images and the config in {self.run.name}"
            )
        if not is_same_data:
            counts = len(identity.train_ids - trained_on), len(trained_on - identity.train_ids)
            _log.info("The images have changed since this run began: %d new, %d removed", *counts)
        return trained_on


def _list_config_changes(
    old_config: Mapping[str, Any], new_config: Mapping[str, Any], mutable_keys: set[str]
) -> list[str]:
    """Return a description of each changed value whose key is not among `mutable_keys`."""
    old, new = (flatten_config(json.loads(json.dumps(x))) for x in (old_config, new_config))
    return [
        f"{key} was {old.get(key)!r}, now {new.get(key)!r}"
        for key in {**old, **new}
        if mutable_keys.isdisjoint([key, key.partition(".")[0]])
        and not is_same_value(old.get(key), new.get(key))
    ]


def list_checkpoint_steps(directory: Path) -> list[int]:
    """Return the steps of the complete checkpoints in `directory`, in ascending order.

    On a disk, Orbax renames a checkpoint when it is complete. In a bucket, it adds a marker file.
    `glob` and `is_dir` are avoided, since they report a denied request as an absent file.
    """
    with translate_read_errors(directory):
        return sorted(
            int(path.name)
            for path in (directory.iterdir() if directory.exists() else ())
            if path.name.isdecimal() and (is_local(path) or (path / "commit_success.txt").exists())
        )
