"""Vectorized 64-bit hashes of a table's rows, stable across processes and file formats."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped, UInt64

from ogive.core.columns import normalize_text


def hash_rows(table: Mapping[str, Shaped[np.ndarray, "rows"]]) -> UInt64[np.ndarray, "rows"]:
    """Hash each row, independently of column order. Numbers are hashed as float32."""
    hashes = np.zeros(len(next(iter(table.values()))), np.uint64)
    for name, values in table.items():
        if values.dtype == object and isinstance(values[0], str):
            known = {label: _hash_text(label) for label in set(values)}
            bits = np.fromiter(map(known.__getitem__, values), np.uint64, len(values))
        else:
            with np.errstate(over="ignore"):  # Adding 0 turns -0.0 into 0.0.
                bits = (values.astype(np.float32) + 0).view(np.uint32).astype(np.uint64)
        hashes += _mix_bits(bits + _hash_text(name))
    return _mix_bits(hashes)


def count_occurrences(keys: Shaped[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Return how many times each of `keys` has occurred before its own index."""
    order, counts = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
    counts[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return counts


def _hash_text(text: Any) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(normalize_text(text).encode()).digest()[:8]))


def _mix_bits(bits: UInt64[np.ndarray, "rows"]) -> UInt64[np.ndarray, "rows"]:
    """Apply SplitMix64's finalizer (Steele et al. 2014)."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
