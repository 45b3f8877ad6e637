"""Keeping a round's replies on disk, once they are too large for memory."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

_MAX_BYTES_IN_MEMORY = 128 * 2**20


class Spool:
    """Moves a round's models to a temporary file once they pass 128 MB, so that any number fits."""

    def __init__(self) -> None:
        self._held = 0
        self._file: IO[bytes] | None = None

    def keep(self, tensors: Sequence[bytes]) -> Sequence[bytes]:
        self._held += sum(map(len, tensors))
        if self._held <= _MAX_BYTES_IN_MEMORY:
            return tensors
        # The file has no name, and goes with the last reply that refers to it.
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        return _SpooledTensors(file, [(file.seek(0, 2), file.write(t)) for t in tensors])


@dataclass(frozen=True)
class _SpooledTensors(Sequence[bytes]):
    file: IO[bytes]
    places: list[tuple[int, int]]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start, size = self.places[index]
        self.file.seek(start)
        return self.file.read(size)
