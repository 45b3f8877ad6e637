"""The files of a run folder, and who may write there. `docs/reference.md` defines its format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.task import Task
from lipfed_flwr.storage import migrations

FORMAT_VERSION = 1
SETTINGS, TASK, SUMMARY = "settings.toml", "task.json", "summary.json"
ROUNDS, SUBGROUPS, MODEL = "rounds.csv", "subgroups.csv", "model.safetensors"
REPORT, LOG, CLIENT_STATE, SWEEP = "report.html", "engine.log", "client-state", "sweep.json"
SCHEMA, CHECKPOINTS, SITE_MODELS = "schema.toml", "checkpoints", "site-models"
SITES, CATEGORIES, COUNTS, EARLIER = "sites.csv", "categories.csv", "counts.npz", "earlier"
TUNING, TRIALS, CALLBACK, TENSORBOARD = "tuning.json", "trials", "callback.json", "tensorboard"
COEFFICIENTS = "coefficients.csv"
MISSING_COLUMNS = {stage: f"missing_from_{stage}" for stage in ("training", "scoring")}
HELD_OUT, HELD_OUT_COUNTS = "held-out", "held-out.npz"
RESULT_FILES = (SUBGROUPS, SITES, CATEGORIES, COUNTS, HELD_OUT_COUNTS, COEFFICIENTS, MODEL)
"""The files that only a completed run has."""
RUN_FILES = (SUMMARY, SETTINGS, TASK, SCHEMA, ROUNDS, *RESULT_FILES, REPORT, LOG, CALLBACK)
RUN_FOLDERS = (CHECKPOINTS, CLIENT_STATE, EARLIER, SITE_MODELS, HELD_OUT)
_SECONDS_FOR_A_KILLED_RUN_TO_GO = 2


def check_free(path: Path, names: tuple[str, ...] = (*RUN_FILES, *RUN_FOLDERS, SWEEP)) -> None:
    """Refuse a folder that cannot be written, or where one of `names` would be overwritten."""
    try:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        if not existing.is_dir():
            raise InputError(f"{existing} is a file, not a folder. Choose another out.")
        taken = next((name for name in names if (path / name).exists()), None)
    except OSError as error:
        raise InputError(f"Cannot use {path}: {error.strerror}. Choose another out.") from None
    if taken:
        what = {SUMMARY: "a run or an audit", SWEEP: "a sweep", TUNING: "a search"}.get(taken)
        instead = "resume what is unfinished" if what else "move it"
        raise InputError(f"{path} already holds {what or taken}. Choose another out, or {instead}.")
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


def read_versioned(path: Path, latest: int = FORMAT_VERSION, text: str = "") -> dict[str, Any]:
    """Read a file's JSON, or parse that `text` from it. Refuse that of a later release."""
    content: dict[str, Any] = json.loads(text or path.read_bytes())
    if content["format_version"] > latest:
        raise InputError(f"{path} was written by a later release. Upgrade lipfed-flwr to open it.")
    return content


def read_summary(path: Path) -> dict[str, Any]:
    with reading(path / SUMMARY) as file:
        return migrations.summary(read_versioned(file), path)


def status_of(path: Path) -> str | None:
    """Return the status of the run in a folder, or None if none has started there."""
    summary = read_summary(path) if (path / SUMMARY).exists() else {}
    return None if summary.get("kind") == "audit" else summary.get("status")


def mark_failed(path: Path, message: str) -> None:
    """Record the failure of a run whose own process could not."""
    with suppress(OSError):
        summary = json.loads((path / SUMMARY).read_bytes())
        if summary["status"] == "interrupted":
            write_summary(path, summary | {"status": "failed", "error": message})


def append_log(path: Path, text: str) -> None:
    if (path / SUMMARY).exists():
        with suppress(OSError):
            (path / LOG).touch(0o600)
            with (path / LOG).open("a", encoding="utf-8") as file:
                file.write(text)


def write_summary(path: Path, summary: dict[str, Any]) -> None:
    write_atomically(path / SUMMARY, json.dumps(summary, indent=1, allow_nan=False) + "\n")


def stored_task(path: Path) -> Task | None:
    """Return the task of the run in a folder, or None if no run has got that far there."""
    if not ((path / SUMMARY).exists() and (path / TASK).exists()):
        return None
    with reading(path / TASK) as file:
        return migrations.task(file.read_bytes())


@contextmanager
def locked(path: Path, what: str = "run") -> Iterator[None]:
    """Keep other writers out of a folder. The lock ends with its process, however that ends."""
    lock = FileLock(path / ".lock", timeout=_SECONDS_FOR_A_KILLED_RUN_TO_GO)
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"A {what} is running in {path}. Wait for it, or choose another out."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another out.") from None
    try:
        yield
    finally:
        lock.release()
