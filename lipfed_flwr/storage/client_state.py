"""What a client remembers between rounds. It lives on disk: Flower's own state dies with a node."""

from pathlib import Path

import numpy as np

from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.types import Weights
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed, write_checksummed

_FINGERPRINT = "data.txt"


class ClientState:
    """One client's arrays in one run, by round.

    The server names the turn to start from. So a round can be repeated, and a turn whose reply
    never arrived leaves no trace.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def closing(self) -> "ClientState":
        """The states after each closing step. They lie apart, so that more rounds can follow."""
        return ClientState(self.folder / "closing")

    def after(self, round: int) -> Weights:
        """Return what the client saved in this round. Round 0 is the empty start."""
        try:
            return read_checksummed(self._file(round))[0] if round else {}
        except DamagedError as error:
            raise RefusalError(f"{error} Restore it, or start a new run.") from None

    def save(self, round: int, state: Weights, last_turn: int, best_turn: int = 0) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_checksummed(self._file(round), {name: np.asarray(a) for name, a in state.items()}, {})
        # The turn before the last serves the server's older checkpoint.
        accepted = [number for number in self._rounds() if number <= last_turn]
        self.keep_only(round, best_turn, *accepted[-2:], *(n for n in self._rounds() if n > round))

    def keep_only(self, *rounds: int) -> None:
        for number in set(self._rounds()) - set(rounds):
            self._file(number).unlink(missing_ok=True)

    @property
    def fingerprint(self) -> str | None:
        """The checksum of the client's examples when the run began."""
        file = self.folder / _FINGERPRINT
        return file.read_text(errors="replace") if file.exists() else None

    def check_fingerprint(self, fingerprint: str) -> None:
        if self.fingerprint is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / _FINGERPRINT, fingerprint)
        elif self.fingerprint != fingerprint:
            raise RefusalError(
                "its data has changed since the run began. Restore the data, or start a new run."
            )

    def _file(self, round: int) -> Path:
        return self.folder / f"{round}.safetensors"

    def _rounds(self) -> list[int]:
        return sorted(int(f.stem) for f in self.folder.glob("*.safetensors") if f.stem.isdecimal())
