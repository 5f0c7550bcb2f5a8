"""Files of models on the Hugging Face Hub, which are downloaded once into its client's cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx
from tqdm import tqdm

from imagine_jax.errors import InputError, format_error

# The client raises `OverflowError` for a timeout of more than 24 days.
_MAX_TIMEOUT_SECONDS = 3600

_log = logging.getLogger(__name__)


class DownloadError(InputError):
    """A failure to reach the Hub or to write its cache, as opposed to a wrong name."""


def find_cached_file(name: str, file_name: str, revision: str | None) -> Path | None:
    """Return the cached `file_name` of the model `name` at `revision`, without any request.

    A `revision` of None is the main branch as it was when last downloaded.
    """
    with _translate_errors(file_name):
        path = huggingface_hub.try_to_load_from_cache(name, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def get_cache_directory(name: str) -> Path:
    """Return the directory in the cache that holds the files of the model `name`."""
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def download_file(name: str, file_name: str, revision: str | None, is_announced: bool) -> Path:
    """Download `file_name` of the model `name` at `revision` unless it is cached; return its path.

    If `is_announced`, the file's size and destination are logged, and a progress bar follows.
    """
    if path := find_cached_file(name, file_name, revision):
        return path
    with _configure_client(), _translate_errors(file_name):
        # This fails at once without a connection, whereas `hf_hub_download` retries for long.
        size_bytes = huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url(name, file_name, revision=revision),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        ).size
        if is_announced:
            size = f"{size_bytes / 1e6:.1f} MB" if size_bytes else "unknown size"
            # Python prints warnings even in a program that has not configured logging.
            _log.warning(
                "Downloading %s/%s (%s) from %s to %s; later runs use that copy",
                *(name, file_name, size, constants.ENDPOINT, get_cache_directory(name)),
            )
        progress_bar: Any = partial(tqdm, disable=not is_announced)
        return Path(
            huggingface_hub.hf_hub_download(
                name, file_name, revision=revision, tqdm_class=progress_bar
            )
        )


@contextmanager
def _configure_client() -> Iterator[None]:
    """Disable the client's telemetry and limit its timeout. It reads its variables at import."""
    previous_values = constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_ETAG_TIMEOUT = previous_values


@contextmanager
def _translate_errors(file_name: str) -> Iterator[None]:
    """Raise the client's errors for `file_name` as `InputError` or `DownloadError`."""
    try:
        yield
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise InputError(
            "it is neither a directory nor an accessible model on the Hugging Face Hub"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise DownloadError("the Hub no longer has the model's revision") from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(f"it has no {file_name} on the Hugging Face Hub") from error
    except errors.OfflineModeIsEnabled as error:
        raise DownloadError("HF_HUB_OFFLINE is set") from error
    except errors.HfHubHTTPError as error:
        raise DownloadError(f"HTTP status {error.response.status_code}") from error
    # The client's Xet transport raises `RuntimeError`.
    except (httpx.HTTPError, OSError, RuntimeError) as error:
        raise DownloadError(format_error(error)[:200] or type(error).__name__) from error
