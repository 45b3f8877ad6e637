"""What the server and each client need to go on after a round, in a file for each round."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.types import Floats, Indices, Weights
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed, write_checksummed
from lipfed_flwr.storage.run_folder import CHECKPOINTS

FIRST_MODEL, _FINGERPRINT = "first-model.safetensors", "data.txt"
_WAY_OUT = "Restore it, or start a new run."


@dataclass(frozen=True)
class Best:
    """With `patience`, the round of the lowest validation loss so far."""

    round: int
    model: Weights
    last_turns: Indices
    losses: Floats
    """Each client's, or NaN."""


@dataclass(frozen=True)
class Progress:
    """The round loop's state after a round. Random streams follow from the round, and need none."""

    round: int
    model: Weights
    strategy_states: list[Weights]
    """The `state` of each Strategy, from the outermost wrapper to the server rule."""
    group_sizes: Indices
    last_turns: Indices
    """For each client, the round of the state that it starts from."""
    best: Best | None = None


@dataclass
class _FilesByRound:
    folder: Path
    prefix: str = ""

    def keep_only(self, *rounds: int) -> None:
        for round in set(self._rounds()) - set(rounds):
            self._file(round).unlink(missing_ok=True)

    def _file(self, round: int) -> Path:
        return self.folder / f"{self.prefix}{round}.safetensors"

    def _rounds(self) -> list[int]:
        names = (file.stem.removeprefix(self.prefix) for file in self.folder.glob("*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())


class Checkpoints(_FilesByRound):
    """The server's progress in the last two rounds, each with the results so far."""

    def __init__(self, run_folder: Path) -> None:
        super().__init__(run_folder / CHECKPOINTS, "round-")
        self.first_model_file = self.folder / FIRST_MODEL
        """A copy of a loaded or partly frozen model, so that the run does not depend on its source."""

    def first_model(self) -> Weights | None:
        """Return that copy, or None if the run has not come that far."""
        if not (self.first_model_file.exists() or self._rounds()):
            return None
        return read_checksummed(self.first_model_file, _WAY_OUT)[0]

    def save_first_model(self, model: Weights, frozen: list[str]) -> None:
        write_checksummed(self.first_model_file, model, {"frozen": frozen})

    def save(self, progress: Progress, results: dict[str, Any]) -> None:
        arrays: Weights = {"group-sizes": progress.group_sizes, "last-turns": progress.last_turns}
        parts = [("model", progress.model), *enumerate(progress.strategy_states)]
        results = results | {"problems": list(map(asdict, results["problems"]))}
        facts = {"strategies": len(progress.strategy_states), "results": results}
        if best := progress.best:
            parts.append(("best", best.model))
            arrays |= {"best-turns": best.last_turns, "best-losses": best.losses}
            facts["best"] = best.round
        for prefix, part in parts:
            arrays |= {f"{prefix}/{name}": array for name, array in part.items()}
        write_checksummed(self._file(progress.round), arrays, facts)
        self.keep_only(progress.round, progress.round - 1)

    def latest(self, warn: Callable[[str], None]) -> tuple[Progress, dict[str, Any]] | None:
        """Return the last intact checkpoint, or None if the run never made one."""
        damage = ""
        for round in reversed(self._rounds()):
            try:
                found = self._read(round)
            except DamagedError as error:
                damage += f"{error} "
                continue
            if damage:
                warn(f"{damage}The run goes on from the one of round {round}.")
            return found
        if damage:
            raise InputError(f"{damage}No intact checkpoint is left. Restore one, or start anew.")
        return None

    def _read(self, round: int) -> tuple[Progress, dict[str, Any]]:
        arrays, facts = read_checksummed(self._file(round))

        def part(prefix: object) -> Weights:
            start = f"{prefix}/"
            return {n.removeprefix(start): a for n, a in arrays.items() if n.startswith(start)}

        states = [part(index) for index in range(facts["strategies"])]
        sizes, turns = arrays["group-sizes"], arrays["last-turns"]
        best = None
        if "best" in facts:
            best = Best(facts["best"], part("best"), arrays["best-turns"], arrays["best-losses"])
        results = migrations.checkpoint_results(facts["results"], self.folder.parent)
        results["problems"] = [Problem(**problem) for problem in results["problems"]]
        return Progress(round, part("model"), states, sizes, turns, best), results


class ClientState(_FilesByRound):
    """One client's arrays in one run. They live on disk, since Flower's own state dies with a node.

    The server names the turn to start from. So a round can be repeated, and a turn whose reply
    never arrived leaves no trace.
    """

    @property
    def closing(self) -> "ClientState":
        """The states after each closing step. They lie apart, so that more rounds can follow."""
        return ClientState(self.folder / "closing")

    def after(self, round: int) -> Weights:
        """Return what the client saved in this round. Round 0 is the empty start."""
        return read_checksummed(self._file(round), _WAY_OUT)[0] if round else {}

    def save(self, round: int, state: Weights, last_turn: int, best_turn: int = 0) -> None:
        write_checksummed(self._file(round), state, {})
        # The turn before the last serves the server's older checkpoint.
        accepted = [number for number in self._rounds() if number <= last_turn]
        self.keep_only(round, best_turn, *accepted[-2:], *(n for n in self._rounds() if n > round))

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
