"""A sweep folder, read back."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from lipfed_flwr.api.run_result import Run
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.text import METRIC_TITLES
from lipfed_flwr.reporting.comparison import (
    Difference,
    Variant,
    differences_frame,
    differences_from_baseline,
    subgroups_frame,
    summary_frame,
)
from lipfed_flwr.reporting.terminal import sweep_html, sweep_text
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.resuming import mismatches
from lipfed_flwr.storage.sweep_layout import Slot, SweepLayout


class Sweep:
    """The results of a comparison. `lipfed_flwr.compare` and `lipfed_flwr.load` return it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        with folder.reading(self.path / folder.SWEEP) as file:
            self.layout = SweepLayout(**folder.read_versioned(file))
        self._slots = [(slot, self._open(slot)) for slot in self.layout.slots()]

    def _open(self, slot: Slot) -> Run | None:
        path = self.path / slot.folder
        return Run(path) if (path / folder.TASK).exists() else None

    def _status(self, slot: Slot, run: Run | None) -> str:
        """A run with other settings than the sweep's must not be compared with the rest."""
        if run is None:
            return "not started"
        wanted = self.layout.settings[slot.value] | {"method": slot.method, "seed": slot.seed}
        if run.status == "completed" and (others := mismatches(wanted, run.settings)):
            return f"has {'; '.join(others)}"
        return run.status

    def _counts(self, slot: Slot, run: Run) -> bool:
        return self._status(slot, run) == "completed"

    @property
    def runs(self) -> dict[str, Run]:
        """The runs that have started, by their folder, such as `lipfed/seed-0`."""
        return {slot.folder.as_posix(): run for slot, run in self._slots if run}

    @property
    def failures(self) -> dict[str, str]:
        """The runs that have not completed, by their folder, each with the reason."""
        return {
            slot.folder.as_posix(): run.summary.get("error", status) if run else status
            for slot, run in self._slots
            if (status := self._status(slot, run)) != "completed"
        }

    @property
    def comparison(self) -> pd.DataFrame:
        """One row per run, as in `comparison.csv`."""
        rows = [
            {"method": slot.method, "seed": slot.seed, **slot.varied}
            | (run.metrics if run and self._counts(slot, run) else dict.fromkeys(METRIC_TITLES))
            | {"sampling_floor": run.summary.get("sampling_floor") if run else None}
            | {"status": self._status(slot, run)}
            | (_marks(run) if run else {})
            for slot, run in self._slots
        ]
        return pd.DataFrame(rows).astype(dict.fromkeys([*METRIC_TITLES, "sampling_floor"], float))

    @property
    def summary(self) -> pd.DataFrame:
        """Each method's mean over the seeds, with the 95% interval in `*_low` and `*_high`."""
        return summary_frame(self.arms)

    @property
    def differences(self) -> pd.DataFrame:
        """Each method minus FedAvg, paired by seed, with `p_value` and `levels_down`."""
        return differences_frame(self.paired)

    @property
    def subgroups(self) -> pd.DataFrame:
        """Each method's TPR for each subgroup, with its 95% interval."""
        return subgroups_frame(self.arms)

    @cached_property
    def arms(self) -> list[Variant]:
        completed = [(slot, run) for slot, run in self._slots if run and self._counts(slot, run)]
        arms = []
        for varied in self.layout.conditions:
            for method in self.layout.methods:
                runs = {slot.seed: run for slot, run in completed if slot[:2] == (method, varied)}
                arms.append(Variant(method, varied, runs))
        return [arm for arm in arms if arm.runs]

    @cached_property
    def paired(self) -> list[Difference]:
        return differences_from_baseline(self.arms)

    def __repr__(self) -> str:
        done = len(self._slots) - len(self.failures)
        return f"<Sweep of {', '.join(self.layout.methods)}: {done} of {len(self._slots)} runs>"

    def __str__(self) -> str:
        return sweep_text(self)

    def _repr_html_(self) -> str:
        return sweep_html(self)


def _marks(run: Run) -> dict[str, Any]:
    """Return the columns that only a private run, or one that lost clients, has."""
    marks = {
        "dp_epsilon_spent": run.summary.get("dp_epsilon_spent"),
        "missing_clients": "; ".join(run.summary.get("missing_clients", ())),
    }
    return {name: value for name, value in marks.items() if value}


def load(path: str | os.PathLike[str]) -> Run | Sweep:
    """Open the folder of a run or of a sweep."""
    path = Path(path).expanduser()
    if (path / folder.SWEEP).is_file():
        return Sweep(path)
    if (path / folder.SUMMARY).is_file():
        return Run(path)
    raise InputError(
        f"{path.absolute()} holds no run or sweep: it has no {folder.SUMMARY} or {folder.SWEEP}. "
        "Name the folder that was printed at the end of the run."
    )
