"""`Audit`, `Run`, `Sweep` and `load`: stored results, as users get them."""

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.core.console import Console, print_line
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.reporting.comparison import ComparedSweep
from lipfed_flwr.reporting.terminal import audit_text, run_html, run_text, sweep_html, sweep_text
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.stored_audit import StoredAudit
from lipfed_flwr.storage.stored_run import StoredRun

if TYPE_CHECKING:
    from torch import nn


class Audit(StoredAudit):
    """The results of an audit. `lipfed_flwr.audit` and `lipfed_flwr.load` return it.

    `summary` is a dict, and `sites`, `subgroups` and `categories` are DataFrames, each as in the
    file of that name. `path` is the audit's folder, or None if it has none.
    """

    def __repr__(self) -> str:
        findings = sum(len(v) for name, v in self.summary.items() if name.endswith("findings"))
        return f"<Audit of {self.sites['client'].nunique()} sites: {findings} findings>"

    def __str__(self) -> str:
        return audit_text(self)

    def _repr_html_(self) -> str:
        return self._page.partition("<body>")[2].rpartition("</body>")[0]


class Run(StoredRun):
    """The results of one run. `lipfed_flwr.run` and `lipfed_flwr.load` return it.

    `path` is its folder, and `status`, `settings`, `summary` and `task` are what the files hold.
    `sites`, `subgroups`, `categories`, `tpr`, `model` and `predict` raise `InputError` unless the
    run has completed.
    """

    @cached_property
    def model(self) -> "nn.Module":
        """The trained global model, on the CPU and in eval mode."""
        from safetensors.torch import load_file

        from lipfed_flwr.training.models import build_model

        model = build_model(core_settings(self.settings), self.task)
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

        The keywords are the settings of those names, for a file that is saved differently from the
        run's own. Warnings about unknown categories and broken images go to standard error.

        Returns:
            For each input its `row` or `file`, the `prediction`, and each label's `p(LABEL)`.

        Raises:
            InputError: The source cannot be read, or lacks a column that the model needs.

        Example:
            run.predict("new_patients.csv", decimal="comma")["prediction"]
        """
        from lipfed_flwr.api.predict import predict

        given = {"columns": columns, "decimal": decimal, "date-order": date_order, "sheet": sheet}
        changed = {name: value for name, value in given.items() if value or name == "sheet"}
        settings = core_settings(self.settings | changed)
        console = Console(lambda line: print_line(line, sys.stderr))
        return predict(self.model, self.task, settings, source, console)

    def __repr__(self) -> str:
        return f"<Run {self.settings['method']} on {self.settings['dataset']}, {self.status}>"

    def __str__(self) -> str:
        return run_text(self)

    def _repr_html_(self) -> str:
        return run_html(self)


class Sweep(ComparedSweep[Run]):
    """The results of a comparison. `lipfed_flwr.compare` and `lipfed_flwr.load` return it."""

    _run_class = Run

    def __repr__(self) -> str:
        done = len(self._slots) - len(self.failures)
        return f"<Sweep of {', '.join(self.layout.methods)}: {done} of {len(self._slots)} runs>"

    def __str__(self) -> str:
        return sweep_text(self)

    def _repr_html_(self) -> str:
        return sweep_html(self)


def load(path: str | os.PathLike[str]) -> Audit | Run | Sweep:
    """Open the folder of an audit, a run or a sweep, from this release or an earlier one.

    Raises:
        InputError: The folder holds none of them, is damaged, or is from a later release.

    Example:
        lipfed_flwr.load("runs/two").runs["lipfed/seed-0"].metrics
    """
    path = Path(path).expanduser()
    if (path / folder.SWEEP).is_file():
        return Sweep(path)
    if (path / folder.SUMMARY).is_file():
        return Audit._read(path) if folder.holds_audit(path) else Run(path)
    raise InputError(
        f"{path.absolute()} holds no run or sweep: it has no {folder.SUMMARY} or {folder.SWEEP}. "
        "Name the folder that was printed at the end of the run."
    )


def load_run(path: str | os.PathLike[str]) -> Run:
    result = load(path)
    if isinstance(result, Sweep):
        example = result.path / next(result.layout.slots()).folder
        raise InputError(f"{result.path} is a sweep. Name one of its runs, such as {example}.")
    if isinstance(result, Audit):
        raise InputError(f"{result.path} holds an audit, which has no model. Name a run.")
    return result
