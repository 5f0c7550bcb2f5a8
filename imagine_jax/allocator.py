"""Tuning of the C allocator, which accounts for a third of a large step's time on a CPU."""

import ctypes
import os
import platform

# The parameters of mallopt(3).
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
# With more cores than this, contention for a single arena could outweigh the gain.
_MAX_CORE_COUNT = 16


def keep_freed_memory() -> None:
    """Make this process reuse large freed blocks. Call it before JAX computes anything.

    XLA allocates scratch memory at every step. Above 32 MB, glibc uses a new `mmap` for each block,
    so every page faults again. Only its main arena can retain blocks of any size. Without glibc,
    or with more than 16 cores, this function does nothing.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= _MAX_CORE_COUNT:
        for parameter, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(parameter, value)
