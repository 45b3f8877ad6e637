"""Continuing a run or a sweep: which settings it takes, and which may change."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.resolve import (
    PATH_SETTINGS,
    by_setting_name,
    is_unset,
    resolve_settings,
    with_run_folder,
)
from lipfed_flwr.config.sections import FaultSettings
from lipfed_flwr.config.settings import FIELDS, Settings, names_in
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.settings_file import read_settings_file

Resume = bool | str | os.PathLike[str]

_WITHOUT_EFFECT = {"out", "parallel_clients", "data_dir", "ray_address", "device", "engine"}
_WITHOUT_EFFECT |= {"tracker", "secure_aggregation", *names_in(FaultSettings)}
_WITHOUT_EFFECT |= {"encoding", "accept"}  # the data's checksum tells if they have any
_FILLED_IN = {"num_clients", "stack_clients"}
# These may move. What the files hold is checked, and not where they are.
DATA_PATHS = ("data", "schema_file")


def folder_to_resume(resume: Resume, given: Mapping[str, Any], marker: str) -> Path | None:
    """Return the folder that `resume` means. One that it names must hold the file `marker`."""
    if resume is False:
        return None
    out = None if is_unset(given.get("out")) else Path(str(given["out"])).expanduser().absolute()
    if resume is True:
        if out is None:
            raise InputError("resume needs a folder: write --resume DIR, or set out.")
        return out
    path = Path(resume).expanduser().absolute()
    if not (path / marker).is_file():
        makers = {folder.SUMMARY: "run", folder.TUNING: "tune", folder.SWEEP: "compare"}
        for name, verb in makers.items():
            if (path / name).is_file():
                raise InputError(f"{path} was made by `lipfed {verb}`. Resume it with that.")
        raise InputError(f"{path} holds nothing to resume: it has no {marker}. Check the path.")
    if out and out.resolve() != path.resolve():
        raise InputError(
            f"resume goes on in {path}, but out is {given['out']}. Leave out unset. To keep the "
            "folder as it is, copy it and resume the copy."
        )
    return path


def resume_command(verb: str, path: Path, data: Any = None) -> str:
    if is_frame(data):
        return f"lipfed_flwr.{verb}(resume={str(path)!r}, data=frame)"
    return f"lipfed {verb} --resume {shlex.quote(str(path))}"


@contextmanager
def saying_how_to_continue(verb: str, marker: Path, data: Any) -> Iterator[None]:
    """Add a note to an interrupt. Once the file `marker` is there, its folder can be resumed."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        note = f"To continue: {resume_command(verb, marker.parent, data)}"
        interrupt.add_note(note if marker.exists() else "Nothing was trained yet.")
        raise


def relocated(stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return stored settings whose files are looked for around `path`, if a project has moved."""
    values = by_setting_name(stored)
    for name in DATA_PATHS:
        if not is_unset(values.get(name)) and not (old := Path(values[name])).exists():
            tails = (Path(*old.parts[start:]) for start in range(1, len(old.parts)))
            places = (base / tail for tail in tails for base in path.parents)
            values[name] = str(next((place for place in places if os.path.exists(place)), old))
    return values


def continued(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored settings, overridden by the given ones. What the run filled in stays."""
    resettable = FIELDS.keys() - _FILLED_IN
    changed = {k: v for k, v in given.items() if k in resettable or not is_unset(v)}
    lists = (values.get("accept") for values in (stored, given))
    entries = dict.fromkeys(e for each in lists if not is_unset(each) for e in split_list(each))
    return by_setting_name(stored) | changed | {"accept": list(entries) or None}


def settings_for_run(
    given: Mapping[str, Any], resume: Resume, is_deployed: bool | None
) -> Settings:
    """Return the settings with which a run starts in a free folder, or goes on in its own."""
    if not (path := folder_to_resume(resume, given, folder.SUMMARY)):
        settings = with_run_folder(resolve_settings(given))
        folder.check_free(settings.folder)
        return settings
    if folder.status_of(path) is None:
        folder.check_free(path)
    if folder.stored_task(path) is None:
        if not given.keys() - {"out"} and folder.status_of(path):
            raise InputError(f"The run in {path} stopped as it began. Repeat its whole command.")
        return resolve_settings({**given, "out": path})
    with folder.locked(path):
        check_launcher(path, is_deployed)
    stored = relocated(read_settings_file(path / folder.SETTINGS), path)
    settings = resolve_settings(continued(stored, given) | {"out": path}, [stored["method"]])
    check_can_go_on(settings)
    return settings


def check_can_go_on(settings: Settings) -> None:
    """Refuse settings that do not continue those of the run in their folder."""
    path = settings.folder
    before = resolve_settings(read_settings_file(path / folder.SETTINGS))
    if (path / folder.EARLIER).is_dir():  # rounds that were added and not yet trained can go again
        done = folder.read_summary(path)["rounds_completed"]
        before = before.changed(rounds=done)
    if changes := refused_changes(before, settings, may_grow=True):
        raise InputError(
            f"The run in {path} cannot go on with other settings: {'; '.join(changes)}. Leave them "
            "out, or start a new run."
        )


def check_launcher(path: Path, is_deployed: bool | None) -> None:
    was_deployed = folder.read_summary(path)["deployed"]
    if is_deployed not in (None, was_deployed):
        how = "`flwr run` on its SuperLink" if was_deployed else "`lipfed run --resume`"
        kind = "deployed" if was_deployed else "simulated"
        raise InputError(f"The run in {path} was {kind}. Resume it with {how}.")


def refused_changes(before: Settings, now: Settings, may_grow: bool) -> list[str]:
    changes, stored = [], dict(before)
    for name, value in now:
        earlier = stored.get(name, value)  # a method that is new here brings new settings
        has_moved = name in DATA_PATHS and value and earlier
        if value == earlier or name in _WITHOUT_EFFECT or has_moved:
            continue
        change = f"{spelled(name)} was {_shown(earlier)} and is now {_shown(value)}"
        if name != "rounds" or value < earlier:
            changes.append(change)
        elif before.dp_total_epsilon or before.dp_model_epsilon:
            budget = "dp-total-epsilon" if before.dp_total_epsilon else "dp-model-epsilon"
            changes.append(f"{change}, but {budget} is divided among the first number")
        elif before.schedule == "cosine":
            changes.append(f"{change}, but the cosine schedule spans the first number")
        elif not may_grow:
            changes.append(f"{change}, which needs --resume")
    return changes


def mismatches(wanted: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    """Say where two stored tables of settings would give different results."""
    ignored = {spelled(name) for name in (*_WITHOUT_EFFECT, *PATH_SETTINGS, *_FILLED_IN)}
    return [
        f"{name} {found[name]}, not {value}"
        for name, value in wanted.items()
        if name not in ignored and found.get(name, value) != value
    ]


def has_moved(run: Settings) -> bool:
    """Tell whether a stored run is given its data at another path than it had."""
    stored = read_settings_file(run.folder / folder.SETTINGS)
    return any(stored[name] != (getattr(run, name) or "auto") for name in DATA_PATHS)


def is_complete(settings: Settings) -> bool:
    path = settings.folder
    if folder.status_of(path) != "completed":
        return False
    if settings.patience or is_exact(settings.method):  # it may have stopped early
        return bool(read_settings_file(path / folder.SETTINGS)["rounds"] >= settings.rounds)
    return bool(folder.read_summary(path)["rounds_completed"] >= settings.rounds)


def _shown(value: Any) -> Any:
    return "auto" if value is None else value
