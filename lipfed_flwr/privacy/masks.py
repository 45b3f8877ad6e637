"""Sums that hide their terms: pairwise masks on 64-bit fixed-point numbers.

Each two sites agree on a secret with X25519. HKDF makes a key of it for one exchange, and that
key's ChaCha20 stream is the mask that one of them adds and the other subtracts, modulo 2^64.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.types import Floats, Payload, Weights
from lipfed_flwr.privacy.roster import public_key

Vector = NDArray[np.int64]
WORD = np.dtype("<i8")
UNIT = 2.0**-32
LIMIT = 2.0**30
"""On a change before it is weighted. The weights add up to 1, so no sum can overflow."""
CHECK_WORDS = 2
"""A vector ends in these zeros. They come back only if all the masks cancel."""
_BLOCK = 2**15  # words, so that the work stays in the cache
PARAMETERS, BUFFERS, REPLIES = range(3)


class Terms(BaseModel):
    """What the server tells all the sites of one sum."""

    nonce: str
    """Makes each exchange a new one, since a site masks only one vector for each."""
    members: list[NonNegativeInt]
    weights: list[list[Annotated[float, Field(ge=0, le=1)]]]
    """The members' weights, in a row each for `PARAMETERS`, `BUFFERS` and `REPLIES`."""
    instructions: list[str]
    """A digest of what each member alone is told."""
    same_history: bool
    """Whether all members start from the state of one earlier exchange."""

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        lengths = {len(set(self.members)), len(self.instructions), *map(len, self.weights)}
        if lengths != {len(self.members)} or len(self.weights) != 3:
            raise ValueError("each member comes once, and has its weights and instructions")
        if not all(map(any, self.weights)):
            raise ValueError("the weights are all 0")
        return self

    @property
    def shares(self) -> Floats:
        return np.asarray(self.weights / np.sum(self.weights, axis=1, keepdims=True))


def digest_of(entries: Mapping[str, Any]) -> str:
    """Return the SHA-256 of arrays, bytes and whatever JSON holds, by name."""

    def described(value: Any) -> list[Any]:
        if isinstance(value, bytes):
            return [hashlib.sha256(value).hexdigest()]
        content = np.ascontiguousarray(value).data
        return [value.dtype.str, value.shape, hashlib.sha256(content).hexdigest()]

    text = json.dumps(entries, sort_keys=True, default=described)
    return hashlib.sha256(text.encode()).hexdigest()


def split_off(entries: Mapping[str, Any], names: Collection[str]) -> tuple[Payload, Payload]:
    """Return the entries with these names, and the others."""
    named = {name: value for name, value in entries.items() if name in names}
    return named, {name: value for name, value in entries.items() if name not in names}


def counters_in(model: Weights) -> list[str]:
    """BatchNorm's counts of steps are not masked: the server knows them, and takes their maximum."""
    return [n for n, array in model.items() if n.endswith("num_batches_tracked") and not array.ndim]


def starts_of(model: Weights, like: Mapping[str, str]) -> Weights:
    """Return what a vector's changes start from. `like` has a reply's keys that are summed too."""
    zeros = {key: np.zeros_like(model[name]) for key, name in like.items()}
    return split_off(model, counters_in(model))[1] | zeros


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
