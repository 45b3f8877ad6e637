"""The user's function for each round. It is fed from the run's folder, whichever process trains."""

import json
from collections.abc import Callable
from pathlib import Path

from lipfed_flwr.api.results import Run
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.text import figures_in
from lipfed_flwr.storage import run_folder as folder

OnRound = Callable[[Run, int, dict[str, float]], object]


class RoundCallback:
    def __init__(self, function: OnRound | None = None) -> None:
        if not (function is None or callable(function)):
            raise InputError("on_round must be a Python function of (run, round, metrics).")
        self._function = function

    def catch_up(self, *paths: Path) -> None:
        """Pass on each settled round that no call has returned from. The folder remembers those."""
        for path in paths:
            if not (self._function and folder.stored_task(path)):
                continue
            run, last = Run(path), 0
            if (path / folder.CALLBACK).exists():
                with folder.reading(path / folder.CALLBACK) as file:
                    last = int(folder.read_versioned(file)["round"])
            rows = run.rounds.to_dict("records")
            # A round is scored during the next, so an unfinished run's last row is still to be filled.
            for row in rows[last : None if run.status == "completed" else -1]:
                self._function(run, row["round"], figures_in(row))
                mark = {"format_version": folder.FORMAT_VERSION, "round": row["round"]}
                write_atomically(path / folder.CALLBACK, json.dumps(mark) + "\n")
