"""Arrays and JSON in one safetensors file with a checksum, so that damage never passes unnoticed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.types import Weights
from lipfed_flwr.storage.run_folder import FORMAT_VERSION, read_versioned


class DamagedError(RefusalError):
    """A checksummed file is missing, or is not as it was written."""


def write_checksummed(
    path: Path, arrays: Mapping[str, NDArray[Any]], facts: dict[str, Any], durable: bool = True
) -> None:
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # The order of the arrays is kept, since sums over them depend on it.
    text = json.dumps({"format_version": FORMAT_VERSION, "order": list(plain), "facts": facts})
    content = save(plain, metadata={"content": text, "sha256": _digest(plain, text)})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content, durable)


def read_checksummed(path: Path, way_out: str = "") -> tuple[Weights, dict[str, Any]]:
    try:
        with safe_open(path, "numpy") as file:
            text, digest = file.metadata()["content"], file.metadata()["sha256"]
            arrays = {name: file.get_tensor(name) for name in json.loads(text)["order"]}
        if digest != _digest(arrays, text):
            raise ValueError("wrong checksum")
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        state = "damaged" if path.exists() else "missing"
        raise DamagedError(f"{path} is {state}. {way_out}".strip()) from None
    return arrays, read_versioned(path, text=text)["facts"]


def _digest(arrays: Weights, text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays.values():
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
