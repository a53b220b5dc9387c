"""Short content hashes, and random streams that depend on nothing but their names."""

import hashlib
import json
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """A hash of arrays, bytes and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.name}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:16]


def seed_for(*parts: int | str) -> int:
    """A seed for one use, such as (seed, "order", epoch). No use can shift the draws of another."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator_for(*parts: int | str) -> np.random.Generator:
    """A NumPy random generator that depends only on `parts`, such as a seed and the name of what it is for."""
    return np.random.default_rng(seed_for(*parts))
