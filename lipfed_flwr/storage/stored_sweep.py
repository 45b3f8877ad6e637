"""A sweep folder, read back."""

import os
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Generic, TypeVar

import pandas as pd

from lipfed_flwr.core.text import METRIC_TITLES
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.resuming import mismatches
from lipfed_flwr.storage.stored_run import JoinedFolds, StoredRun
from lipfed_flwr.storage.sweep_layout import Slot, SweepLayout, Tuning

Run = TypeVar("Run", bound=StoredRun)
_HELD_OUT_METRICS = (*METRIC_TITLES, "worst_tenth_accuracy")
_SPREAD_METRICS = ("accuracy_spread", "worst_tenth_accuracy", "worst_group_tpr")


class StoredSweep(Generic[Run]):
    _run_class: type[Run]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.layout = SweepLayout.read(self.path)
        self.tuning = Tuning.read(self.path)
        self._slots = [(slot, self._open(slot)) for slot in self.layout.slots()]

    def _open(self, slot: Slot) -> Run | None:
        source = self.layout.source(slot)
        if not (self.path / source.folder / folder.TASK).exists():
            return None
        run = self._run_class(self.path / source.folder)
        if source != slot:  # what the method ignores reads as in the slot that the run stands for
            here, there = (self.layout.table(slot.method, each.key) for each in (slot, source))
            run.settings |= {k: here[k] for k in here if k in run.settings and here[k] != there[k]}
        return run

    def _status(self, slot: Slot, run: Run | None) -> str:
        """A run with other settings than the sweep's must not be compared with the rest."""
        if run is None:
            return "not started"
        if self.layout.joined:
            return run.status
        own = {"method": slot.method, "seed": slot.seed, "fold": slot.fold or "auto"}
        wanted = self.layout.table(slot.method, slot.key) | own
        if run.status == "completed" and (others := mismatches(wanted, run.settings)):
            return f"has {'; '.join(others)}"
        return run.status

    @cached_property
    def _results(self) -> list[tuple[Slot, StoredRun | None, str]]:
        """Each seed's run with its status. Folds count as one run, once all have completed."""
        results: list[tuple[Slot, StoredRun | None, str]] = []
        for whole, group in groupby(self._slots, lambda pair: pair[0]._replace(fold=None)):
            runs = [(slot, run, self._status(slot, run)) for slot, run in group]
            if runs[0][0].fold is None:
                results += runs
            elif unfinished := [status for _, _, status in runs if status != "completed"]:
                results.append((whole, None, unfinished[0]))
            else:
                joined = JoinedFolds([run for _, run, _ in runs if run])
                results.append((whole, joined, "completed"))
        return results

    @property
    def runs(self) -> dict[str, Run]:
        """The runs that have started, by their folder, such as `lipfed/seed-0`.

        A method's one run stands at every value of a setting that it ignores.
        """
        return {slot.folder.as_posix(): run for slot, run in self._slots if run}

    @property
    def failures(self) -> dict[str, str]:
        """The runs that have not completed, by their folder, each with the reason."""
        return {
            slot.folder.as_posix(): run.summary.get("error", status) if run else status
            for slot, run in self._slots
            if (status := self._status(slot, run)) != "completed"
            and self.layout.source(slot) == slot
        }

    @property
    def comparison(self) -> pd.DataFrame:
        """One row per run, or per set of folds, as in `comparison.csv`."""
        rows = [
            {"method": slot.method, "seed": slot.seed, **slot.varied}
            | (run.metrics if run and status == "completed" else dict.fromkeys(METRIC_TITLES))
            | {"sampling_floor": run.summary.get("sampling_floor") if run else None}
            | {"status": status}
            | (_further_columns(run) if run else {})
            | ({"same_as": s.folder.as_posix()} if (s := self.layout.source(slot)) != slot else {})
            for slot, run, status in self._results
        ]
        return pd.DataFrame(rows).astype(dict.fromkeys([*METRIC_TITLES, "sampling_floor"], float))


def _further_columns(run: StoredRun) -> dict[str, Any]:
    """Return those that not every run has, such as a private one or one that lost clients."""
    summary = run.summary
    apart = summary.get("held_out", {}) if run.task.held_out else {}
    columns = {name: summary.get(name) for name in _SPREAD_METRICS if "accuracy_spread" in summary}
    columns |= {f"held_out_{name}": apart[name] for name in _HELD_OUT_METRICS if name in apart}
    marks = {name: summary.get(name) for name in ("dp_epsilon_spent", "dp_delta")}
    marks["missing_clients"] = "; ".join(summary["missing_clients"])
    return columns | {name: value for name, value in marks.items() if value}
