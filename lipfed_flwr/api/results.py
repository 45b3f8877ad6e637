"""`Audit`, `Run`, `Sweep` and `load`: stored results, as users get them."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from safetensors.numpy import load_file

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.checksums import changed_code, code_checksums
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.core.console import Console, print_line
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.examples import Features, aligned_tensor
from lipfed_flwr.data.layouts import positive_index
from lipfed_flwr.reporting.audit import audit_document
from lipfed_flwr.reporting.comparison import ComparedSweep
from lipfed_flwr.reporting.joining import joining_frame, site_gains
from lipfed_flwr.reporting.page import as_html
from lipfed_flwr.reporting.run import run_document
from lipfed_flwr.reporting.sweep import sweep_document
from lipfed_flwr.reporting.terminal import as_text
from lipfed_flwr.reporting.tuning import trials_frame
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.resuming import resume_command
from lipfed_flwr.storage.site_models import SiteModelFile, file_in_run
from lipfed_flwr.storage.stored_run import StoredRun, read_table, write_tables
from lipfed_flwr.training.weights import Linear, with_weights

if TYPE_CHECKING:
    from torch import nn

    from lipfed_flwr.api.predict import Predictor

_AUDIT_TABLES = ("sites", "subgroups", "categories")
_ON_STDERR = Console(lambda line: print_line(line, sys.stderr))


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The results of an audit. `lipfed_flwr.audit` and `lipfed_flwr.load` return it.

    `summary` is a dict, and `sites`, `subgroups` and `categories` are DataFrames, each as in the
    file of that name. `path` is the audit's folder, or None if it has none.
    """

    summary: dict[str, Any]
    sites: pd.DataFrame
    subgroups: pd.DataFrame
    categories: pd.DataFrame
    _page: str
    path: Path | None

    def _write(self, path: Path) -> None:
        """The summary comes last, so that a folder with one is whole."""
        with folder.locked(path):
            folder.check_free(path)
            write_tables(path, {name: getattr(self, name) for name in _AUDIT_TABLES})
            write_atomically(path / folder.REPORT, self._page)
            folder.write_summary(path, self.summary)

    @classmethod
    def _read(cls, path: Path) -> "Audit":
        names = ("client", "group", "column", "category", "label")
        tables = {name: read_table(path / f"{name}.csv", names) for name in _AUDIT_TABLES}
        with folder.reading(path / folder.REPORT) as file:
            page = file.read_text("utf-8")
        return cls(folder.read_summary(path), **tables, _page=page, path=path.absolute())

    def __repr__(self) -> str:
        findings = sum(len(v) for name, v in self.summary.items() if name.endswith("findings"))
        return f"<Audit of {self.sites['client'].nunique()} sites: {findings} findings>"

    def __str__(self) -> str:
        return as_text(audit_document(self.summary, self.subgroups), self.path)

    def _repr_html_(self) -> str:
        return self._page.partition("<body>")[2].rpartition("</body>")[0]


class _WithModels(ABC):
    settings: dict[str, Any]
    task: Task

    @abstractmethod
    def _models(self) -> dict[str, Any]:
        """Return the arguments of `Predictor` that say which models there are."""

    def _predictor(self, console: Console, site: str | None = None, **changes: Any) -> "Predictor":
        from lipfed_flwr.api.predict import Predictor  # slow to import

        settings, task = core_settings(self.settings | changes), self.task
        positive = positive_index(task.labels, settings.positive)
        return Predictor(settings, task, positive, console, _logits, site=site, **self._models())

    def _untrained(self, checksums: dict[str, str]) -> "nn.Module":
        from lipfed_flwr.training.models import build_model  # imports PyTorch

        model = build_model(core_settings(self.settings), self.task)
        if changed := changed_code(checksums, code_checksums([self.settings["model"]])):
            _ON_STDERR.for_one_run().warn(
                f"the code of {listing(changed)} has changed since this run was trained. If the "
                "model computes anything differently now, its predictions are wrong."
            )
        return model.eval()

    def predict(
        self,
        source: str | os.PathLike[str] | pd.DataFrame | Callable[[], Any],
        /,
        *,
        site: str | None = None,
        keep: str | list[str] | None = None,
        path_column: str | None = None,
        columns: str | list[str] | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        accept: str | list[str] | None = None,
    ) -> pd.DataFrame:
        """Apply the model to a DataFrame, a table file, an image or clip, or a folder of them.

        A run on a dataset function takes such a function, whose items need no labels.
        In a run with site models, each row gets that of its own site, or of `site` if that is given.
        `keep` names columns of the source, such as an ID, to pass on to the result. For a model of
        images, a table lists the files in `path_column`. The other keywords are the settings of those
        names, for a file that is saved differently from the run's own. Warnings go to standard error.
        `accept` confirms a problem that would stop it, such as a column in other units.

        Returns:
            For each input its `row` or `file`, the `prediction`, and each label's `p(LABEL)`.

        Raises:
            InputError: The source cannot be read, or lacks a column that the model needs.

        Example:
            run.predict("new_patients.csv", decimal="comma")["prediction"]
        """
        given = {"columns": columns, "decimal": decimal, "date_order": date_order}
        given |= {"encoding": encoding, "path_column": path_column}
        changes = {name: value for name, value in given.items() if value}
        console = _ON_STDERR.for_one_run()
        predictor = self._predictor(console, site, sheet=sheet, accept=accept, **changes)
        return predictor.predict(source, split_list(keep))


def _logits(model: Any, features: Features) -> Any:
    if isinstance(model, Linear):
        return model(features)
    import torch

    with torch.no_grad():
        return model(aligned_tensor(features)).double().numpy()


def _site_model(base: Any, file: Path) -> tuple[Any, SiteModel]:
    own = SiteModelFile.read(file).model
    with folder.reading(file):
        return with_weights(base, own.weights), own


class Run(StoredRun, _WithModels):
    """The results of one run. `lipfed_flwr.run` and `lipfed_flwr.load` return it.

    `path` is its folder, and `status`, `settings`, `summary` and `task` are what the files hold.
    The keys of `settings` have hyphens, and an unset value is "auto".
    `sites`, `subgroups`, `categories`, `tpr`, `model` and `predict` raise `InputError` unless the
    run has completed.
    """

    @cached_property
    def model(self) -> "nn.Module":
        """The trained global model, on the CPU and in eval mode. It imports a model of your own."""
        import safetensors.torch

        if not self.summary.get("has_global_model", True):
            raise InputError(
                f"The run in {self.path} has no global model: each site trained alone. Use predict."
            )
        model = self._untrained(self.summary["code"])
        with folder.reading(self._result(folder.MODEL)) as file:
            model.load_state_dict(safetensors.torch.load_file(file))
        return model

    def _global_model(self) -> Any:
        """That of an exact method is in NumPy."""
        with folder.reading(self._result(folder.MODEL)) as file:
            linear = Linear(load_file(file)) if "fit" in self.summary else None
        return linear or self.model

    def _models(self) -> dict[str, Any]:
        self._result(folder.MODEL)
        if self.summary.get("has_global_model", True):
            base = self._global_model()
            shared = base, SiteModel(threshold=self.summary.get("threshold"))
        else:
            base, shared = self._untrained(self.summary["code"]), None
        sites = self.summary.get("site_models", {})
        if self.summary["deployed"]:
            return {"shared": shared, "own": {}, "at_nodes": [*sites]}
        files = {name: file_in_run(self.path, k) for k, name in enumerate(self.task.clients)}
        own = {name: partial(_site_model, base, files[name]) for name in files if name in sites}
        return {"shared": shared, "own": own}

    def __repr__(self) -> str:
        return f"<Run {self.settings['method']} on {self.settings['dataset']}, {self.status}>"

    def __str__(self) -> str:
        return as_text(run_document(self), self.path)

    def _repr_html_(self) -> str:
        return as_html(run_document(self))


class SavedSiteModel(_WithModels):
    """One site's model, from a file that needs no run folder. `lipfed_flwr.load` returns it.

    `site` is the site's name and `notes` say what it took. `settings` and `task` are as for a `Run`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        file = SiteModelFile.read(self.path)
        if file.settings is None or file.task is None:
            raise InputError(
                f"{self.path} holds only the site's own part of a model. Name its run's folder, and "
                f"set site to {file.site}."
            )
        self.site, self.notes = file.site, file.model.notes
        self.settings, self.task, self._code = file.settings, file.task, file.code

    def _models(self) -> dict[str, Any]:
        base = Linear({}) if is_exact(self.settings["method"]) else self._untrained(self._code)
        own = {self.site: partial(_site_model, base, self.path)}
        return {"shared": None, "own": own, "usual_site": self.site}

    def __repr__(self) -> str:
        return f"<SavedSiteModel of {self.site}, from {self.settings['method']}>"


class Sweep(ComparedSweep[Run]):
    """The results of a comparison. `lipfed_flwr.compare` and `lipfed_flwr.load` return it."""

    _run_class = Run

    @property
    def joining(self) -> pd.DataFrame:
        """Each site under each method, minus that site alone. Empty unless `local` is a method."""
        return joining_frame(site_gains(self.variants))

    @property
    def trials(self) -> pd.DataFrame:
        """What `tune` tried and chose, with figures on validation data. Empty for other sweeps."""
        return trials_frame(self.tuning)

    def __repr__(self) -> str:
        total = len(self.layout.trained_slots())
        done = total - len(self.failures)
        return f"<Sweep of {', '.join(self.layout.methods)}: {done} of {total} runs>"

    def __str__(self) -> str:
        return as_text(sweep_document(self), self.path)

    def _repr_html_(self) -> str:
        return as_html(sweep_document(self))


def load(path: str | os.PathLike[str]) -> Audit | Run | SavedSiteModel | Sweep:
    """Open the folder of an audit, a run or a sweep, or a site's model file, from any release.

    Raises:
        InputError: The folder holds none of them, is damaged, or is from a later release.

    Example:
        lipfed_flwr.load("runs/two").runs["lipfed/seed-0"].metrics
    """
    path = Path(path).expanduser()
    if path.suffix == ".safetensors" and path.is_file():
        return SavedSiteModel(path)
    if (path / folder.SWEEP).is_file():
        return Sweep(path)
    if (path / folder.SUMMARY).is_file():
        return Run(path) if folder.status_of(path) else Audit._read(path)
    if (path / folder.TUNING).is_file():
        command = resume_command("tune", path.absolute())
        raise InputError(f"The search in {path} has not finished. Run: {command}")
    raise InputError(
        f"{path.absolute()} holds no run or sweep: it has no {folder.SUMMARY} or {folder.SWEEP}. "
        "Name the folder that was printed at the end of the run."
    )


def load_model(given: Run | SavedSiteModel | str | os.PathLike[str]) -> Run | SavedSiteModel:
    result = given if isinstance(given, Run | SavedSiteModel) else load(given)
    if isinstance(result, Sweep):
        example = result.path / next(result.layout.slots()).folder
        raise InputError(f"{result.path} is a sweep. Name one of its runs, such as {example}.")
    if isinstance(result, Audit):
        raise InputError(f"{result.path} holds an audit, which has no model. Name a run.")
    return result


def load_run(given: Run | str | os.PathLike[str]) -> Run:
    if isinstance(result := load_model(given), SavedSiteModel):
        raise InputError(f"{result.path} is one site's model. Name a run's folder.")
    return result
