"""The draws on which the guarantee rests. Without the key, nobody can tell one from the others."""

import math

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray
from torch import Tensor

from lipfed_flwr.core.types import Indices


class SecretStream:
    """ChaCha20's stream for a key of 32 bytes."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    def seed(self) -> int:
        return int.from_bytes(self._cipher.update(bytes(8)))

    def sample(self, rows: int, rate: float) -> Indices:
        """Take each row by itself, with a chance of `rate`, which is rounded down to 32 bits."""
        return np.flatnonzero(self._integers(rows, "<u4") < int(rate * 2**32))

    def normal(self, size: int) -> Tensor:
        """Return N(0, 1) in float64. A sum with it loses 29 bits in float32, and so its gaps."""
        uniform = ((self._integers(size, "<i8") >> 11) + 0.5) / 2**52
        return torch.from_numpy(uniform).erfinv_().mul_(math.sqrt(2))

    def _integers(self, size: int, kind: str) -> NDArray[np.int64]:
        return np.frombuffer(self._cipher.update(bytes(size * np.dtype(kind).itemsize)), kind)
