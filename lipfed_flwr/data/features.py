"""Turning inputs into features once: texts, clips, and whatever a frozen backbone sees.

The result lies beside the decoded images, for other workers, other runs and a node's next message.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.types import Weights


def encoded_once(
    settings: DataSettings, how: object, inputs: Iterable[Any], encode: Callable[[], Weights]
) -> Weights:
    """Return the arrays that `encode` makes. They must follow from `how` and the bytes of `inputs`."""
    digest = hashlib.sha256(ascii(how).encode())
    for part in inputs:
        digest.update(part)
    folder = cache_root(settings) / "features"
    file = folder / f"{digest.hexdigest()[:32]}.safetensors"
    with suppress(OSError, SafetensorError):
        return load_file(file)
    arrays = encode()
    with suppress(OSError):  # a full disk only slows
        folder.mkdir(0o700, parents=True, exist_ok=True)  # the inputs may be confidential
        write_atomically(file, save(arrays), durable=True)
    return arrays


def cache_root(settings: DataSettings) -> Path:
    root = Path(str(settings.data_dir), "decoded")
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    if os.access(existing, os.W_OK):
        return root
    # A shared, read-only data-dir. Windows has no user ids, but a temporary folder for each user.
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return Path(tempfile.gettempdir(), f"lipfed-decoded-{user}")
