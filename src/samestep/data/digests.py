"""Short digests, which tell whether data has changed."""

import hashlib

import numpy as np


def digest(*parts: object) -> str:
    """Of arrays by their bytes, and of plain values by their `repr`."""
    hasher = hashlib.blake2b(digest_size=12)
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()
