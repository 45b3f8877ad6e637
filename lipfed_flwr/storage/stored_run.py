"""A run folder, read back."""

import os
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.text import METRIC_TITLES, undefused
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.intervals import wilson_interval
from lipfed_flwr.storage import run_folder as folder


class StoredRun:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        with folder.reading(self.path / folder.SUMMARY) as file:
            self.summary = folder.read_versioned(file)
            self.status: str = self.summary["status"]
        with folder.reading(self.path / folder.SETTINGS) as file:
            self.settings: dict[str, Any] = tomllib.loads(file.read_text(encoding="utf-8"))
        with folder.reading(self.path / folder.TASK) as file:
            self.task = Task.model_validate_json(file.read_bytes())

    @property
    def metrics(self) -> dict[str, float]:
        """The last round's five figures, as fractions. NaN where there is none."""
        values = {name: self.summary.get(name) for name in METRIC_TITLES}
        return {name: np.nan if value is None else value for name, value in values.items()}

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row per round."""
        with folder.reading(self.path / folder.ROUNDS) as file:
            names = dict.fromkeys(folder.MISSING_COLUMNS.values(), undefused)
            table = pd.read_csv(file, converters=names, keep_default_na=False, na_values=[""])
            return table.astype({"round": int})

    @cached_property
    def counts(self) -> SubgroupCounts:
        with folder.reading(self._result(folder.SUBGROUPS)) as file:
            table = pd.read_csv(file, usecols=["count", "correct"], dtype="int64")
            shape = (len(self.task.clients), len(self.task.groups))
            count, correct = (
                table[name].to_numpy().reshape(shape) for name in ("count", "correct")
            )
        return SubgroupCounts(count, correct, self.settings["min-subgroup-size"])

    @cached_property
    def subgroups(self) -> pd.DataFrame:
        """One row per subgroup: its counts, its TPR with a 95% interval, and if it is `judged`."""
        cells = pd.MultiIndex.from_product([self.task.clients, self.task.groups])
        table = cells.to_frame(index=False, name=["client", "group"])
        table["count"], table["correct"] = self.counts.count.ravel(), self.counts.correct.ravel()
        table["tpr"] = table["correct"] / table["count"]
        table["low"], table["high"] = wilson_interval(table["correct"], table["count"])
        table["judged"] = self.counts.judged.ravel()
        return table

    @property
    def tpr(self) -> pd.DataFrame:
        """TPR as a clients-by-groups table. NaN where a subgroup is empty or too small to judge."""
        clients = pd.Index(self.task.clients, name="client")
        return pd.DataFrame(self.counts.tpr, clients, pd.Index(self.task.groups, name="group"))

    def _result(self, name: str) -> Path:
        if self.status != "completed":
            raise InputError(f"The run in {self.path} has no {name}: its status is {self.status}.")
        return self.path / name
