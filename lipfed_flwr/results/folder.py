"""The files of a run folder, and writing them. `docs/run-folder.md` defines its format."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from lipfed_flwr.errors import InputError
from lipfed_flwr.files import write_atomically
from lipfed_flwr.results.text import METRIC_TITLES, csv_text, is_missing
from lipfed_flwr.settings import Settings
from lipfed_flwr.task import Task
from lipfed_flwr.version import __version__

if TYPE_CHECKING:
    from lipfed_flwr.fairness.metrics import SubgroupCounts
    from lipfed_flwr.training.weights import Weights

FORMAT_VERSION = 1
SETTINGS, TASK, SUMMARY = "settings.toml", "task.json", "summary.json"
ROUNDS, SUBGROUPS, MODEL = "rounds.csv", "subgroups.csv", "model.safetensors"
REPORT, LOG, CLIENT_STATE, SWEEP = "report.html", "engine.log", "client-state", "sweep.json"
SCHEMA = "schema.toml"
RUN_FILES = (SUMMARY, SETTINGS, TASK, SCHEMA, ROUNDS, SUBGROUPS, MODEL, REPORT, LOG, CLIENT_STATE)


def check_free(path: Path, names: tuple[str, ...] = (*RUN_FILES, SWEEP)) -> None:
    """Refuse a folder that cannot be written, or where one of `names` would be overwritten."""
    try:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, not a folder. Choose another out.")
        for name in names:
            if (path / name).exists():
                what = {SUMMARY: "a run", SWEEP: "a sweep"}.get(name, name)
                raise InputError(f"{path} already holds {what}. Choose another out, or move it.")
    except OSError as error:
        raise InputError(f"Cannot use {path}: {error.strerror}. Choose another out.") from None
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"You cannot write to {existing}. Choose another out.")


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turn whatever goes wrong while a stored file is read into one message."""
    try:
        yield path
    except InputError:
        raise
    except Exception as error:  # JSON, TOML, CSV and safetensors each have errors of their own
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(
            f"{path} is missing or damaged ({cause}). Restore it, or run again."
        ) from error


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON file that carries a `format_version`, and refuse one from a later release."""
    content: dict[str, Any] = json.loads(path.read_bytes())
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a later release. Upgrade lipfed-flwr to open it.")
    return content


def status_of(path: Path) -> str | None:
    """Return the status of the run in a folder, or None if none has started there."""
    if not (path / SUMMARY).exists():
        return None
    with reading(path / SUMMARY) as file:
        return str(read_versioned(file)["status"])


def mark_failed(path: Path, message: str) -> None:
    """Record the failure of a run whose own process could not."""
    with suppress(OSError):
        summary = json.loads((path / SUMMARY).read_bytes())
        if summary["status"] == "interrupted":
            _write_json(path / SUMMARY, summary | {"status": "failed", "error": message})


class RunFolder:
    """Until the run ends its status is `interrupted`, which stays true if it is killed."""

    def __init__(self, path: Path, settings: Settings, task: Task) -> None:
        self.path, self._task = path, task
        self._rounds: list[dict[str, Any]] = []
        self._summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "status": "interrupted",
            "evaluated_on": settings.evaluate_on,
            **dict.fromkeys(METRIC_TITLES),
            "rounds_completed": 0,
            "warnings": [],
            "device": None,
            "versions": {"lipfed-flwr": __version__, "python": platform.python_version()}
            | {name: metadata.version(name) for name in ("flwr", "torch", "numpy")},
        }
        check_free(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            # Of two runs that start together, only one can create this file.
            with (path / SETTINGS).open("xb") as file:
                tomli_w.dump(settings.as_table(), file)
        except OSError as error:
            raise InputError(f"Cannot start a run in {path}: {error.strerror}.") from None
        write_atomically(path / TASK, task.model_dump_json(indent=1) + "\n")
        if task.table:
            write_atomically(path / SCHEMA, task.table.to_toml())
        self._write_rounds()
        self._update()

    @property
    def rounds_completed(self) -> int:
        return len(self._rounds)

    def record_devices(self, devices: dict[str, str]) -> None:
        self._update(device=", ".join(sorted(set(devices.values()))), client_devices=devices)

    def record_round(
        self, number: int, seconds: float, metrics: dict[str, float], logged: Mapping[str, Any]
    ) -> None:
        row = {"round": number, "seconds": round(seconds, 3)} | dict.fromkeys(METRIC_TITLES)
        extra = {k: v for k, v in logged.items() if k not in row and isinstance(v, int | float)}
        self._rounds.append(row | metrics | extra)
        self._write_rounds()
        self._update(rounds_completed=number)

    def complete(self, model: "Weights", counts: "SubgroupCounts", warnings: list[str]) -> None:
        from safetensors.numpy import save  # checking a folder should not have to import NumPy

        write_atomically(self.path / MODEL, save(model))
        cells = [
            {"client": client, "group": group}
            | {"count": counts.count[k, g], "correct": counts.correct[k, g]}
            for k, client in enumerate(self._task.clients)
            for g, group in enumerate(self._task.groups)
        ]
        write_atomically(self.path / SUBGROUPS, csv_text(cells, list(cells[0])))
        figures = counts.metrics() | {"sampling_floor": counts.sampling_floor()}
        self._update(
            status="completed",
            subgroups_too_small=counts.too_small,
            warnings=warnings,
            **{name: None if is_missing(value) else value for name, value in figures.items()},
        )

    def fail(self, message: str, warnings: list[str]) -> None:
        for name in (MODEL, SUBGROUPS):
            (self.path / name).unlink(missing_ok=True)
        self._update(status="failed", error=message, warnings=warnings)

    def _write_rounds(self) -> None:
        columns = [
            "round",
            "seconds",
            *METRIC_TITLES,
            *(key for row in self._rounds for key in row),
        ]
        write_atomically(self.path / ROUNDS, csv_text(self._rounds, list(dict.fromkeys(columns))))

    def _update(self, **values: Any) -> None:
        self._summary |= values
        _write_json(self.path / SUMMARY, self._summary)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False) + "\n")
