"""A run folder read back, alone or joined with the other folds, and the tables of its figures."""

import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.split import shares_test
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.text import METRIC_TITLES, frame_text, undefused
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.metrics.analysis import CATEGORY_COLUMNS, Analysis
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage import run_folder as folder


def evidence_of(tally: Tally, settings: Mapping[str, Any], task: Task) -> Evidence:
    """`settings` are as in `settings.toml`."""
    layout = layout_of(task, None if settings["positive"] == "auto" else settings["positive"])
    limits = settings["min-subgroup-size"], settings["hide-below"]
    return Evidence(layout, tally, *limits, shares_test=shares_test(settings, task))


def at_held_out_sites(analysis: Analysis, tally: Tally, task: Task) -> Analysis:
    """Return the same analysis of the counts of the sites that did not train."""
    layout = replace(analysis.layout, clients=task.held_out)
    return replace(analysis, evidence=replace(analysis.evidence, layout=layout, received=tally))


def tables_of(analysis: Analysis, held_out: Analysis | None = None) -> dict[str, pd.DataFrame]:
    """Return the tables that an audit and a run both have. Held-out sites are marked in `sites`."""
    rows = analysis.site_rows() if analysis.evidence.answered.any() else []
    sites = pd.DataFrame(rows, columns=["client", "metric", "value", "low", "high"])
    if held_out:
        trained = [] if held_out is analysis or sites.empty else [sites.assign(held_out=False)]
        apart = pd.DataFrame(held_out.site_rows()).assign(held_out=True)
        sites = pd.concat([*trained, apart], ignore_index=True)
    subgroups = pd.DataFrame(analysis.subgroup_columns())
    categories = pd.DataFrame(analysis.category_rows(), columns=CATEGORY_COLUMNS)
    return {"sites": sites, "subgroups": subgroups, "categories": categories}


def write_tables(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    """Write each table as NAME.csv. Counts stay whole, also beside hidden ones."""
    for name, table in tables.items():
        counts = {column: "Int64" for column in ("count", "correct") if column in table}
        cells = table.astype(counts).astype(object)
        write_atomically(path / f"{name}.csv", frame_text(cells.where(cells.notna(), None)))


def read_table(path: Path, text_columns: Iterable[str]) -> pd.DataFrame:
    with folder.reading(path):
        converters = dict.fromkeys(text_columns, undefused)
        return pd.read_csv(path, converters=converters, keep_default_na=False, na_values=[""])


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
        evidence = evidence_of(tally, self.settings, self.task)
        # The figures keep the names with which they were stored.
        is_clear = self.summary.get("positive", "") is not None
        return replace(evidence, layout=replace(evidence.layout, is_positive_clear=is_clear))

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
        tally = read_tally(self.path / folder.HELD_OUT_COUNTS)
        return at_held_out_sites(self.analysis, tally, self.task)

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
        return read_table(self._result(folder.COEFFICIENTS), ["label", "term"])

    @property
    def tpr(self) -> pd.DataFrame:
        """TPR as a clients-by-groups table. NaN where a subgroup is empty or too small to judge."""
        clients = pd.Index(self.task.clients, name="client")
        return pd.DataFrame(self.counts.tpr, clients, pd.Index(self.task.groups, name="group"))

    def _result(self, name: str) -> Path:
        if self.status != "completed":
            raise InputError(f"The run in {self.path} has no {name}: its status is {self.status}.")
        return self.path / name


class JoinedFolds(StoredRun):
    """Every figure follows from the sum of the completed folds' counts. There is no one model."""

    def __init__(self, folds: Sequence[StoredRun]) -> None:
        self._folds, first = folds, folds[0]
        self.path, self.status, self.task = first.path.parent, first.status, first.task
        self.settings, self.summary = first.settings | {"fold": "auto"}, first.summary
        each = [fold.summary for fold in folds]
        self.summary = first.summary | self.analysis.summary()
        self.summary |= {
            "problems": [*{str(p): p for own in each for p in own["problems"]}.values()],
            "warnings": [*dict.fromkeys(text for own in each for text in own["warnings"])],
            "missing_clients": {k: v for own in each for k, v in own["missing_clients"].items()},
        }

    @cached_property
    def evidence(self) -> Evidence:
        first, *others = (fold.evidence for fold in self._folds)
        # A sum of the exact counts could tell what each fold's rounding hides.
        return replace(first, received=sum((other.tally for other in others), first.tally))

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row per fold and round."""
        return pd.concat([fold.rounds for fold in self._folds], ignore_index=True)

    def write_tables(self) -> None:
        write_tables(self.path, tables_of(self.analysis))
