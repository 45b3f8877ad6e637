"""Writing a run folder, round by round."""

import platform
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import tomli_w
from safetensors.numpy import save

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import replacing, write_atomically
from lipfed_flwr.core.problems import Problem, summary_of
from lipfed_flwr.core.site_model import SiteReport
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.text import METRIC_TITLES, csv_text
from lipfed_flwr.core.types import Weights
from lipfed_flwr.core.version import __version__
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.stored_run import at_held_out_sites, evidence_of, tables_of, write_tables

Privacy = Callable[[int, dict[int, float], float], dict[str, Any]]
"""The summary's entries, from the rounds done, what clients say they spent, and the stored total."""


@cache
def _versions() -> dict[str, str]:
    own = {"lipfed-flwr": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in ("flwr", "torch", "numpy")}


class Recorder:
    """Until the run ends its status is `interrupted`, which stays true if it is killed."""

    @classmethod
    @contextmanager
    def opened(
        cls, settings: Settings, task: Task, resumes: bool, is_deployed: bool, privacy: Privacy
    ) -> Iterator[Self]:
        """Lock the folder. A new run's is written at once, a resumed one's not until `begin`."""
        path = settings.folder
        with folder.locked(path):
            if not (resumes and folder.status_of(path)):
                folder.check_free(path)
            folder.check_free(path, migrations.files_of_the_user(path))
            recorder = cls(settings, task, is_deployed, privacy)
            try:
                if folder.stored_task(path) is None:
                    recorder.begin(None, {})
            except OSError as error:
                raise InputError(f"Cannot start a run in {path}: {error.strerror}.") from None
            yield recorder

    def __init__(self, settings: Settings, task: Task, is_deployed: bool, privacy: Privacy) -> None:
        self.path, self._settings, self._task = settings.folder, settings, task
        self._privacy, self._is_deployed = privacy, is_deployed
        self._earlier = folder.read_summary(self.path) if folder.status_of(self.path) else {}
        self.run_id: str = self._earlier.get("run_id") or secrets.token_hex(16)
        self.rounds: list[dict[str, Any]] = []
        self._missing: dict[str, dict[str, list[int]]] = {}
        self._summary: dict[str, Any] = {}
        self.earlier_devices: dict[str, str] = dict(self._earlier.get("client_devices", {}))

    def results(self, problems: list[Problem]) -> dict[str, Any]:
        """Return the results so far, for a checkpoint."""
        return {"rounds": self.rounds, "missing": self._missing, "problems": problems}

    def begin(
        self,
        results: dict[str, Any] | None,
        devices: dict[str, str],
        code: dict[str, str] | None = None,
    ) -> None:
        """Put the folder where a checkpoint's `results` say, or else at the start."""
        if self._earlier.get("status") == "completed":
            self._keep_finished_result()
        if results:
            self.rounds, self._missing = results["rounds"], results["missing"]
        devices = self.earlier_devices | devices
        self._summary = {
            "format_version": folder.FORMAT_VERSION,
            "status": "interrupted",
            "run_id": self.run_id,
            "deployed": self._is_deployed,
            "evaluated_on": self._settings.evaluate_on,
            **dict.fromkeys(METRIC_TITLES),
            "device": ", ".join(sorted(set(devices.values()))) or None,
            "client_devices": devices,
            "code": code or {},
            "given": self._earlier.get("given", [spelled(name) for name in self._settings.given]),
            "versions": _versions(),
        }
        # The summary comes first and the task last, so that a kill in between can be told.
        self.write(results["problems"] if results else [])
        write_atomically(self.path / folder.SETTINGS, tomli_w.dumps(self._settings.as_table()))
        if self._task.table:
            write_atomically(self.path / folder.SCHEMA, self._task.table.to_toml())
        write_atomically(self.path / folder.TASK, self._task.model_dump_json(indent=1) + "\n")
        self._remove(*folder.RESULT_FILES, folder.REPORT)
        shutil.rmtree(self.path / folder.SITE_MODELS, ignore_errors=True)
        if self._earlier:  # a killed run leaves temporary files
            patterns = [f".{name}" for name in folder.RUN_FILES]
            patterns += [f"{name}/**/.*" for name in folder.RUN_FOLDERS]
            self._remove(*(f for each in patterns for f in self.path.glob(f"{each}.[0-9]*.tmp")))

    def add_round(
        self, number: int, seconds: float, logged: Mapping[str, Any], missing: list[int]
    ) -> None:
        row = {"round": number, "seconds": round(seconds, 3)} | dict.fromkeys(METRIC_TITLES)
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in logged.items()}
        extra = {k: v for k, v in plain.items() if k not in row and isinstance(v, int | float)}
        self.rounds.append(row | extra)
        self._note_missing("training", number, missing)

    def record_scores(self, number: int, metrics: dict[str, float], missing: list[int]) -> None:
        self.rounds[number - 1] |= metrics
        self._note_missing("scoring", number, missing)

    def record_round_kept(self, number: int) -> None:
        self._summary["round_kept"] = number

    def record_fit(self, facts: dict[str, Any], coefficients: dict[str, Any]) -> None:
        self._summary["fit"] = facts
        write_tables(self.path, {"coefficients": pd.DataFrame(coefficients)})

    def record_decisions(self, threshold: float | None, sites: Mapping[int, SiteReport]) -> None:
        told = {self._task.clients[k]: s.model_dump(exclude_none=True) for k, s in sites.items()}
        for site in told.values():
            for name in site.keys() & {"gained", "missed"}:
                site[name] = dict(zip(self._task.labels, site[name], strict=True))
        self._summary |= {"threshold": threshold} | ({"site_models": told} if told else {})

    def write(self, problems: list[Problem]) -> None:
        self._update(**summary_of(problems, self._settings.hide_below))
        extra = (key for row in self.rounds for key in row)
        columns = list(dict.fromkeys(["round", "seconds", *METRIC_TITLES, *extra]))
        write_atomically(self.path / folder.ROUNDS, csv_text(self.rounds, columns))

    def complete(
        self,
        model: Weights | None,
        counts: Tally,
        held_out: Tally | None,
        spent: dict[int, float],
        problems: list[Problem],
    ) -> None:
        """Under `each` the held-out sites are the clients, and their counts are the run's own."""
        self.write(problems)
        if model is None:
            self._summary["has_global_model"] = False
        else:
            write_atomically(self.path / folder.MODEL, save(model), durable=True)
        task, settings = self._task, self._settings
        own = self._stored(folder.COUNTS, held_out if held_out and task.turns else counts)
        evidence = evidence_of(own, settings.as_table(), task)
        analysis = Analysis(evidence, settings.min_gap, self._summary.get("threshold"))
        apart = analysis if held_out else None
        if held_out and not task.turns:
            tally = self._stored(folder.HELD_OUT_COUNTS, held_out)
            apart = at_held_out_sites(analysis, tally, task)
        tables, is_scored = tables_of(analysis, apart), evidence.answered
        cells = tables["subgroups"][["client", "group", "count", "correct"]]
        if self._missing:
            cells = cells.assign(missing=np.repeat(~is_scored, len(self._task.groups)))
        if self._settings.hide_below > 1:  # a rounded rate stands for the counts that are left out
            cells = cells.assign(tpr=tables["subgroups"]["tpr"])
        write_tables(self.path, tables | {"subgroups": cells})
        self._update(spent, status="completed", **self._figures(analysis, apart))

    def _figures(self, analysis: Analysis, apart: Analysis | None) -> dict[str, Any]:
        layout, scored = analysis.layout, int(analysis.evidence.answered.sum())
        is_clear = layout.is_binary and layout.is_positive_clear
        figures: dict[str, Any] = {"positive": layout.labels[layout.positive] if is_clear else None}
        if scored:
            figures = analysis.summary() | {"clients_scored": scored}
        if apart:
            own = dict(figures) if apart is analysis else apart.summary()
            figures["held_out"] = own | {"sites": apart.layout.clients}
            figures["new_site"] = own.get("new_site", {})
        # A new site is not made up, and has no model of its own.
        if self._task.is_dealt or ("site_models" in self._summary and not apart):
            figures["new_site"] = {}
        return figures | {"tested": bool(scored or apart)}

    def _stored(self, name: str, tally: Tally) -> Tally:
        with replacing(self.path / name) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, **cast(dict[str, Any], tally.arrays()))
        return tally

    def fail(self, message: str, problems: list[Problem]) -> None:
        """A resume that fails before it has begun leaves the folder as it was."""
        if self._summary:
            with suppress(OSError):  # on a full disk the status stays `interrupted`
                self._remove(*folder.RESULT_FILES)
                self._summary |= dict.fromkeys(METRIC_TITLES)
                found = summary_of(problems, self._settings.hide_below)
                self._update(status="failed", error=message, **found)

    def _keep_finished_result(self) -> None:
        copy = self.path / folder.EARLIER / f"round-{self._earlier['rounds_completed']}"
        copy.mkdir(parents=True, exist_ok=True)
        for name in (name for name in folder.RUN_FILES if (self.path / name).exists()):
            write_atomically(copy / name, (self.path / name).read_bytes())
        if (sites := self.path / folder.SITE_MODELS).is_dir():
            shutil.copytree(sites, copy / folder.SITE_MODELS, dirs_exist_ok=True)

    def _note_missing(self, stage: str, number: int, clients: list[int]) -> None:
        names = [self._task.clients[client] for client in clients]
        if names:
            self.rounds[number - 1][folder.MISSING_COLUMNS[stage]] = "; ".join(names)
        for name in names:
            stages = self._missing.setdefault(name, {each: [] for each in folder.MISSING_COLUMNS})
            stages[stage] = sorted({*stages[stage], number})  # `patience` scores a round again

    def _update(self, spent: dict[int, float] | None = None, **values: Any) -> None:
        before = self._earlier.get("dp_epsilon_spent") or 0
        self._summary |= values | self._privacy(len(self.rounds), spent or {}, before)
        self._summary |= {"rounds_completed": len(self.rounds), "missing_clients": self._missing}
        folder.write_summary(self.path, self._summary)

    def _remove(self, *names: str | Path) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
