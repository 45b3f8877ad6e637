"""A run folder, read back."""

import os
import sys
import tomllib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console, print_line
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.text import METRIC_TITLES, undefused
from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.intervals import wilson_interval
from lipfed_flwr.reporting.terminal import run_html, run_text
from lipfed_flwr.storage import run_folder as folder

if TYPE_CHECKING:
    from torch import nn


class Run:
    """The results of one run. `lipfed_flwr.run` and `lipfed_flwr.load` return it."""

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

    @cached_property
    def model(self) -> "nn.Module":
        """The trained global model, on the CPU and in eval mode."""
        from safetensors.torch import load_file

        from lipfed_flwr.training.models import build_model

        model = build_model(resolve_settings(self.settings), self.task)
        with folder.reading(self._result(folder.MODEL)) as file:
            model.load_state_dict(load_file(file))
        return model.eval()

    def predict(
        self,
        source: str | os.PathLike[str] | pd.DataFrame,
        /,
        *,
        columns: str | list[str] | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        sheet: str | None = None,
    ) -> pd.DataFrame:
        """Apply the model to a DataFrame, a table file, an image or a folder of images.

        The keywords describe a file that is saved otherwise than the run's own were. Warnings about
        unknown categories and broken images go to standard error.
        """
        from lipfed_flwr.api.predict import predict

        given = {"columns": columns, "decimal": decimal, "date-order": date_order, "sheet": sheet}
        changed = {name: value for name, value in given.items() if value or name == "sheet"}
        settings = resolve_settings(self.settings | changed)
        console = Console(lambda line: print_line(line, sys.stderr))
        return predict(self.model, self.task, settings, source, console)

    def _result(self, name: str) -> Path:
        if self.status != "completed":
            raise InputError(f"The run in {self.path} has no {name}: its status is {self.status}.")
        return self.path / name

    def __repr__(self) -> str:
        return f"<Run {self.settings['method']} on {self.settings['dataset']}, {self.status}>"

    def __str__(self) -> str:
        return run_text(self)

    def _repr_html_(self) -> str:
        return run_html(self)
