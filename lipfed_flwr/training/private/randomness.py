"""The draws on which the guarantee rests. Without the key, nobody can tell one from the others."""

import math

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from lipfed_flwr.core.types import Indices


class SecretStream:
    """AES in counter mode, with a key of 32 bytes."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def seed(self) -> int:
        return int.from_bytes(self._cipher.update(bytes(8)))

    def sample(self, rows: int, rate: float) -> Indices:
        """Take each row by itself, with a chance of `rate`, which is rounded down to 32 bits."""
        return np.flatnonzero(self._integers(rows, "<u4") < int(rate * 2**32))

    def normal(self, size: int, std: float) -> Tensor:
        """By Box and Muller, in float64. Rounding a sum with it to float32 hides its low bits."""
        draws = self._integers(size + size % 2, "<i8").astype(np.float64)
        radii, angles = (values := torch.from_numpy(draws)).view(2, -1)
        radii.abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2 * std**2).sqrt_()
        cosines = angles.mul_(math.pi * 2.0**-63).cos()
        angles.sin_().mul_(radii)
        radii.mul_(cosines)
        return values[:size]

    def _integers(self, size: int, kind: str) -> NDArray[np.int64]:
        return np.frombuffer(self._cipher.update(bytes(size * np.dtype(kind).itemsize)), kind)
