"""All that the server needs to go on after a round, and its files."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.types import Weights
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed, write_checksummed
from lipfed_flwr.storage.run_folder import CHECKPOINTS

FIRST_MODEL = "first-model.safetensors"


@dataclass(frozen=True)
class Best:
    """With `patience`, the round of the lowest validation loss so far."""

    round: int
    model: Weights
    last_turns: NDArray[np.int64]
    losses: NDArray[np.float64]
    """Each client's, or NaN."""


@dataclass(frozen=True)
class Progress:
    """The round loop's state after a round. Random streams follow from the round, and need none."""

    round: int
    model: Weights
    strategy_states: list[Weights]
    """The `state` of each Strategy, from the outermost wrapper to the server rule."""
    group_sizes: NDArray[np.int64]
    last_turns: NDArray[np.int64]
    """For each client, the round of the state that it starts from."""
    best: Best | None = None


class Checkpoints:
    """The last two rounds' progress, each with the results so far."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / CHECKPOINTS
        self.first_model_file = self._folder / FIRST_MODEL
        """A copy of a loaded or partly frozen model, so that the run does not depend on its source."""

    def first_model(self) -> Weights | None:
        """Return that copy, or None if the run has not come that far."""
        if not (self.first_model_file.exists() or self._rounds()):
            return None
        try:
            return read_checksummed(self.first_model_file)[0]
        except DamagedError as error:
            raise InputError(f"{error} Restore it, or start a new run.") from None

    def save_first_model(self, model: Weights, frozen: list[str]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_checksummed(self.first_model_file, model, {"frozen": frozen})

    def save(self, progress: Progress, results: dict[str, Any]) -> None:
        arrays: Weights = {"group-sizes": progress.group_sizes, "last-turns": progress.last_turns}
        for prefix, part in (("model", progress.model), *enumerate(progress.strategy_states)):
            arrays |= {f"{prefix}/{name}": array for name, array in part.items()}
        results = results | {"problems": list(map(asdict, results["problems"]))}
        facts = {"strategies": len(progress.strategy_states), "results": results}
        if best := progress.best:
            arrays |= {f"best/{name}": array for name, array in best.model.items()}
            arrays |= {"best-turns": best.last_turns, "best-losses": best.losses}
            facts["best"] = best.round
        self._folder.mkdir(exist_ok=True)
        write_checksummed(self._file(progress.round), arrays, facts)
        self.keep_only(progress.round, progress.round - 1)

    def keep_only(self, *rounds: int) -> None:
        for round in set(self._rounds()) - set(rounds):
            self._file(round).unlink()

    def latest(self, warn: Callable[[str], None]) -> tuple[Progress, dict[str, Any]] | None:
        """Return the last intact checkpoint, or None if the run never made one."""
        damage = []
        for round in reversed(self._rounds()):
            try:
                found = self._read(round)
            except DamagedError as error:
                damage.append(str(error))
                continue
            if damage:
                warn(f"{' '.join(damage)} The run goes on from the one of round {round}.")
            return found
        if damage:
            raise InputError(
                f"{' '.join(damage)} No intact checkpoint is left. Restore one, or start a new run."
            )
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
        results = migrations.checkpoint_results(facts["results"], self._folder.parent)
        results["problems"] = [Problem(**problem) for problem in results["problems"]]
        return Progress(round, part("model"), states, sizes, turns, best), results

    def _file(self, round: int) -> Path:
        return self._folder / f"round-{round}.safetensors"

    def _rounds(self) -> list[int]:
        numbers = (f.stem.removeprefix("round-") for f in self._folder.glob("round-*.safetensors"))
        return sorted(int(number) for number in numbers if number.isdecimal())
