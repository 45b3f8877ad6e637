"""Hashed character n-grams, which need no vocabulary and suit any script.

A text has feature j if one of its runs of 1 to 5 characters hashes to j. With m such features each is
NORM / sqrt(m), so that one learning rate suits texts of any length. Stored models depend on every step.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.types import Indices, Weights

WIDTH, LONGEST_NGRAM, MAX_CHARACTERS = 2**16, 5, 10_000
NORM = 4
"""At 1 the bias would learn far faster than the weights, and so hold the rate down."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
_CHARACTERS_AT_ONCE = 2**16


def plain(text: str) -> str:
    """Return the part of a text that counts, without its case, spacing and forms of letters."""
    return " ".join(unicodedata.normalize("NFKC", text[:MAX_CHARACTERS]).casefold().split())


def hashed(texts: Sequence[str]) -> Weights:
    """Return all texts' features in turn, and where each text's start."""
    padded = np.array([f" {plain(text)} " for text in texts], object)
    parts = np.cumsum([*map(len, padded)]) // _CHARACTERS_AT_ONCE
    found = map(_hashed_together, np.split(padded, np.flatnonzero(np.diff(parts)) + 1))
    columns, sizes = map(np.concatenate, zip(*found, strict=True))
    return {"columns": columns, "starts": np.append(0, sizes.cumsum())}


def _hashed_together(texts: NDArray[Any]) -> tuple[NDArray[np.uint16], Indices]:
    characters = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4").astype(np.uint64)
    owners = np.arange(len(texts), dtype=np.uint32).repeat([*map(len, texts)])
    hashes, found = np.ones_like(characters), []
    for extra in range(LONGEST_NGRAM):
        last = characters[extra:]
        hashes = (hashes[: len(last)] + last) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        keys = owners[extra:] * WIDTH + (hashes % WIDTH).astype(np.uint32)
        found.append(keys[owners[extra:] == owners[: len(last)]])  # none spans two texts
    keys = np.sort(np.concatenate(found))
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    return keys.astype(np.uint16), np.bincount(keys // WIDTH)


def features_of(stored: Weights, rows: Indices) -> Any:
    """Return these rows of what `hashed` made, as a sparse array."""
    from scipy.sparse import csr_array  # slow to import, and other exports do without it

    starts, ends, whole = stored["starts"][rows], stored["starts"][rows + 1], stored["columns"]
    parts = [whole[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    columns, sizes = np.concatenate([whole[:0], *parts], dtype=np.int64), ends - starts
    values = (NORM / np.sqrt(sizes)).astype(np.float32).repeat(sizes)
    return csr_array((values, columns, np.append(0, sizes.cumsum())), shape=(len(rows), WIDTH))
