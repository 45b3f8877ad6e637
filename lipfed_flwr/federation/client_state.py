"""What a client remembers between rounds. It lives on disk: Flower's own state dies with a node."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from lipfed_flwr.files import write_atomically


class ClientState:
    """One client's arrays, keyed by round, so that repeating a round changes nothing."""

    def __init__(self, folder: Path, client: int) -> None:
        self._folder = folder / str(client)

    def before(self, round: int) -> dict[str, NDArray[Any]]:
        """Return what the client saved in its last turn before this round."""
        earlier = self._files_before(round)
        return load_file(earlier[-1]) if earlier else {}

    def save(self, round: int, state: dict[str, NDArray[Any]]) -> None:
        earlier = self._files_before(round)
        if state or earlier:
            self._folder.mkdir(parents=True, exist_ok=True)
            arrays = {name: np.array(value, order="C") for name, value in state.items()}
            write_atomically(self._folder / f"{round}.safetensors", save(arrays))
        for file in earlier[:-1]:
            file.unlink()

    def _files_before(self, round: int) -> list[Path]:
        files = [file for file in self._folder.glob("*.safetensors") if int(file.stem) < round]
        return sorted(files, key=lambda file: int(file.stem))
