"""Content digests. Workdirs store them, so their values must never change."""

import hashlib

import numpy as np


def compute_fingerprint(*values: object) -> str:
    """Return a digest of `values`, hashing NumPy arrays by content and all others by `repr`."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(np.ascontiguousarray(value).data)
            digest.update(repr((value.shape, value.dtype.str)).encode())
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()[:32]
