"""A run folder, read back."""

import os
import tomllib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.text import METRIC_TITLES, undefused
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.stored_audit import read_table, tables_of


def read_tally(path: Path) -> Tally:
    with folder.reading(path), np.load(path) as stored:
        return Tally(**stored)


class StoredRun:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.summary = folder.read_summary(self.path)
        self.status: str = self.summary["status"]
        with folder.reading(self.path / folder.SETTINGS) as file:
            self.settings = migrations.settings(tomllib.loads(file.read_text("utf-8")))
        with folder.reading(self.path / folder.TASK) as file:
            self.task = migrations.task(file.read_bytes())

    @property
    def metrics(self) -> dict[str, float]:
        """The last round's five figures, as fractions. NaN where there is none."""
        values = {name: self.summary.get(name) for name in METRIC_TITLES}
        return {name: np.nan if value is None else value for name, value in values.items()}

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row per round."""
        with folder.reading(self.path / folder.ROUNDS) as file:
            return read_table(file, folder.MISSING_COLUMNS.values()).astype({"round": int})

    def setting(self, name: str) -> Any:
        """Return a setting, as None if unset."""
        value = self.settings[spelled(name)]
        return None if value == "auto" else value

    @cached_property
    def evidence(self) -> Evidence:
        shape = len(self.task.clients), len(self.task.groups)
        with folder.reading(self._result(folder.COUNTS)) as file:
            if file.exists() or self.setting("hide_below"):
                tally = read_tally(file)
            else:
                tally = Tally(**migrations.counts(self.path, shape))
        layout = layout_of(self.task, self.setting("positive"))
        # The figures keep the names with which they were stored.
        layout = replace(layout, is_positive_clear=self.summary.get("positive", "") is not None)
        return Evidence(layout, tally, *map(self.setting, ("min_subgroup_size", "hide_below")))

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.evidence, self.setting("min_gap"), self.summary.get("threshold"))

    @property
    def is_tested(self) -> bool:
        """Whether `evidence` has any counts. A final model on all rows has none."""
        is_validated = self.setting("evaluate_on") == "validation"
        return bool(self.setting("test_fraction") or is_validated or self.task.turns)

    @cached_property
    def held_out(self) -> Analysis | None:
        """The figures of the sites that did not train. Under `each` they are the run's own."""
        if "held_out" not in self.summary:
            return None
        if self.task.turns:
            return self.analysis
        layout = replace(self.evidence.layout, clients=self.task.held_out)
        tally = read_tally(self.path / folder.HELD_OUT_COUNTS)
        return replace(
            self.analysis, evidence=replace(self.evidence, layout=layout, received=tally)
        )

    @property
    def counts(self) -> SubgroupCounts:
        return self.evidence.counts

    @cached_property
    def subgroups(self) -> pd.DataFrame:
        """One row per subgroup: its counts, its TPR with a 95% interval, and if it is `judged`."""
        return pd.DataFrame(self.analysis.subgroup_columns())

    @property
    def sites(self) -> pd.DataFrame:
        """One row per client and metric, with its 95% interval."""
        return tables_of(self.analysis, self.held_out)["sites"]

    @property
    def categories(self) -> pd.DataFrame:
        """One row per `group-by` value and metric, with its 95% interval."""
        return tables_of(self.analysis)["categories"]

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """For `regression` and `mixed`: a row per term, with its odds ratio and that's 95% interval."""
        if "fit" not in self.summary:
            raise InputError("Only a completed run of regression or mixed has coefficients.")
        with folder.reading(self._result(folder.COEFFICIENTS)) as file:
            return pd.read_csv(file, converters=dict.fromkeys(["label", "term"], undefused))

    @property
    def tpr(self) -> pd.DataFrame:
        """TPR as a clients-by-groups table. NaN where a subgroup is empty or too small to judge."""
        clients = pd.Index(self.task.clients, name="client")
        return pd.DataFrame(self.counts.tpr, clients, pd.Index(self.task.groups, name="group"))

    def _result(self, name: str) -> Path:
        if self.status != "completed":
            raise InputError(f"The run in {self.path} has no {name}: its status is {self.status}.")
        return self.path / name
