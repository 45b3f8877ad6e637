"""Sums that hide their terms: pairwise masks on 64-bit fixed-point numbers.

Each two sites agree on a secret with X25519. HKDF makes a key of it for one exchange, and that
key's ChaCha20 stream is the mask that one of them adds and the other subtracts, modulo 2^64.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.types import Weights
from lipfed_flwr.privacy.roster import public_key

Vector = NDArray[np.int64]
WORD = np.dtype("<i8")
UNIT = 2.0**-32
LIMIT = 2.0**30
"""On a change before it is weighted. The weights add up to 1, so no sum can overflow."""
CHECK_WORDS = 2
"""A vector ends in these zeros. They come back only if all the masks cancel."""
_BLOCK = 2**15  # words, so that the work stays in the cache


def length_for(arrays: Mapping[str, NDArray[Any]]) -> int:
    return sum(array.size for array in arrays.values()) + CHECK_WORDS


def encoded(arrays: Weights, starts: Weights, weights: Mapping[str, float]) -> Vector:
    """Return weight * (array - start) for each of `starts`, as one vector."""
    vector = np.zeros(length_for(starts), WORD)
    for name, words in _pieces(vector, starts):
        new, old = arrays[name].reshape(-1), starts[name].reshape(-1)
        for block in _blocks(len(words)):
            change = np.subtract(new[block], old[block], dtype=np.float64)
            if not np.abs(change).max() <= LIMIT:  # NaN fails this too
                raise RunError(
                    f"its change in {name} is not finite, or over the {LIMIT:.3g} that a secure sum "
                    "can hold. Lower learning-rate, or scale the features."
                )
            words[block] = np.rint(change * (weights[name] / UNIT))
    return vector


def decoded(total: Vector, starts: Weights) -> Weights:
    """Return the weighted mean of the sites' arrays, given the sum of all their vectors."""
    if total[-CHECK_WORDS:].any():
        raise RunError(
            "the sites' masks do not cancel, so they did not all have the same request, roster and "
            "stored state. Compare the fingerprints that `lipfed check` prints, or start a new run."
        )
    means = {}
    for name, words in _pieces(total, starts):
        start, change = starts[name], (words * UNIT).reshape(starts[name].shape)
        is_float = start.dtype.kind == "f"
        mean = start + (change if is_float else np.rint(change).astype(np.int64))
        means[name] = np.asarray(mean).astype(start.dtype)
    return means


def add_masks(
    vector: Vector, key: X25519PrivateKey, peers: Iterable[bytes], exchange: bytes
) -> None:
    """Mask in place. No second vector may ever leave with the same `exchange`."""
    own, zeros = public_key(key), memoryview(bytes(_BLOCK * WORD.itemsize))
    for peer in peers:
        secret = key.exchange(X25519PublicKey.from_public_bytes(peer))
        purpose = b"lipfed-flwr secure sum 1" + min(own, peer) + max(own, peer) + exchange
        once = HKDF(SHA256(), 32, salt=None, info=purpose).derive(secret)
        stream = Cipher(ChaCha20(once, nonce=bytes(16)), mode=None).encryptor()
        apply = np.add if own < peer else np.subtract
        for words in (vector[block] for block in _blocks(len(vector))):
            apply(words, np.frombuffer(stream.update(zeros[: words.nbytes]), WORD), out=words)


def _pieces(vector: Vector, arrays: Weights) -> Iterator[tuple[str, Vector]]:
    ends = np.cumsum([array.size for array in arrays.values()])
    return zip(arrays, np.split(vector, ends)[:-1], strict=True)


def _blocks(length: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, length, _BLOCK))
