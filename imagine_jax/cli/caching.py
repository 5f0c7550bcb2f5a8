"""`imagine cache`, and the other commands' use of the cache."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from imagine_jax.cli.command_line import CommandLine
from imagine_jax.cli.console import print_table
from imagine_jax.errors import InputError
from imagine_jax.io.paths import is_local
from imagine_jax.storage import cache


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the user has configured it.

    It stays disabled on several hosts, where a cache hit on one may leave the others waiting.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] or jax.distributed.is_initialized():
        return
    if is_local(directory := cache.open_category("compiled")):
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # A kill or a full disk may truncate an entry, which JAX then compiles again.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


@contextmanager
def enforce_cache_limit() -> Iterator[None]:
    """Evict cache entries after a command, except the records that it has used."""
    limit_bytes = cache.get_limit_bytes()
    try:
        yield
        cache.evict_entries(limit_bytes)
    finally:
        cache.release_entries()


def _format_usage(entries: Sequence[cache.Entry]) -> str:
    size_mib = sum(entry.size_bytes for entry in entries) / 2**20
    return f"{size_mib:.1f} MiB in {len(entries)} {'entry' if len(entries) == 1 else 'entries'}"


def run_cache(command_line: CommandLine) -> int:
    """Print the cache's location, limit and usage, after any `--clear` in `command_line`."""
    command_line.parse_arguments(max_count=0)
    root = cache.get_root()
    if not is_local(root):
        raise InputError(f"the cache {root} is in a bucket; manage it with a lifecycle rule")
    if command_line.flags.clear:
        print(f"Removed {_format_usage(cache.evict_entries(0))}")
    entries = cache.list_entries()
    limit = f"{cache.get_limit_bytes() / 2**30:g} GiB (${cache.LIMIT_VARIABLE})"
    rows = {"directory": str(root), "limit": limit}
    for category in cache.CATEGORIES:
        rows[category] = _format_usage([x for x in entries if x.path.parent.name == category])
    print_table(rows | {"total": _format_usage(entries)})
    if command_line.flags.clear and entries:
        raise InputError(f"{_format_usage(entries)} remain: in use by a command, or read-only")
    return 0
