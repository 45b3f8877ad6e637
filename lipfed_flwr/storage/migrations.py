"""What earlier releases stored, turned into today's form as it is opened. No file is changed.

This is the only module that knows an earlier release. It names their files itself, since those
names are fixed whatever becomes of today's.
"""

import json
import tomllib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import by_setting_name, defaults_for
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem, notice, summary_of
from lipfed_flwr.core.task import Task

Table = dict[str, Any]

_UNDETECTED = "identifier,same-person"
_OLD_DEFAULTS: dict[str, tuple[Any, Callable[[Table], bool]]] = {
    "dirichlet-test": (False, lambda table: table.get("partition") == "dirichlet"),
    "lipfed-preset": ("tuned", lambda table: True),
    "accept": (_UNDETECTED, lambda table: table.get("dataset") in ("table", "images")),
    "hide-below": (0, lambda table: True),
    "local-steps": (0, lambda table: True),
    "site-weights": ("size", lambda table: table.get("profile") != "authors"),
    "server-momentum": (0.0, lambda table: True),
    "schedule": ("constant", lambda table: True),
    "lipfed-group-slack": (0.7, lambda table: True),
}
"""A setting's value before it existed or got another default, and the settings that had it.

One line here is all that a new default needs, for runs, sweeps, searches and settings files.
"""

# Every release's settings.toml has all of these, and no one writes them all by hand.
_MARKS_OF_A_RUNS_FILE = {"rounds", "max-gradient-norm", "threads", "min-subgroup-size", "sheet"}
_MARKS_OF_A_RUNS_FILE |= {"dirichlet-alpha", "schema-file", "fraction-fit", "noise-fresh"}
_MAY_FLATTER = "The model of start-from may have trained on rows that this run scores"


def is_a_runs_file(table: Table) -> bool:
    return set(map(spelled, table)) >= _MARKS_OF_A_RUNS_FILE


def settings(table: Table) -> Table:
    """Add the settings that have come since: with their old values, or else their defaults."""
    table = {spelled(name): value for name, value in table.items()}
    table = {name: old for name, (old, had_it) in _OLD_DEFAULTS.items() if had_it(table)} | table
    defaults = defaults_for(by_setting_name(table))
    return {spelled(k): "auto" if v is None else v for k, v in defaults.items()} | table


def for_a_new_run(values: Table) -> Table:
    """An old run goes on with its own split and features. A new one from its file gets sound ones."""
    return values | {"accept": "auto"} if values.get("accept") == _UNDETECTED else values


def warning_on_resuming(run: Settings) -> str | None:
    if not _has_old_rule(run):
        return None
    return (
        f"This run began under an earlier release, whose {run.method} weighted the sites in another "
        "way. It goes on with today's, so start a new run for a result that can be repeated."
    )


def check_rules_are_not_mixed(runs: Sequence[Settings]) -> None:
    """Refuse to put a run of today's `lift` or `adapt` beside one of release 0.2.0."""
    old = [run for run in runs if _has_old_rule(run)]
    if old and any(_rule_has_changed(run) and run not in old for run in runs):
        raise InputError(
            f"The run in {old[0].folder} is of an earlier release, whose {old[0].method} weighted "
            "the sites in another way, so new runs could not be compared with it. Repeat the "
            "command with a new out."
        )


def _rule_has_changed(run: Settings) -> bool:
    parts = run.method.split("+")
    return "adapt" in parts or ("lipfed" in parts and run.lipfed_barrier == "round")


def _has_old_rule(run: Settings) -> bool:
    """A run that was given more rounds has its first settings in `earlier`."""
    files = (*run.folder.glob("settings.toml"), *run.folder.glob("earlier/*/settings.toml"))
    return _rule_has_changed(run) and any(b"server-momentum" not in f.read_bytes() for f in files)


def old_defaults(folder: Path) -> Table:
    """Return those that a sweep or a search began with. Repeating its command continues it."""
    tables: Iterable[Table] = []
    with suppress(Exception):  # a damaged file is reported when the sweep is read
        if (file := folder / "sweep.json").exists():
            tables = sweep(json.loads(file.read_bytes()))["settings"].values()
        else:
            files = folder.glob("trials/*/trial-1/*/settings.toml")
            tables = [settings(tomllib.loads(file.read_text("utf-8"))) for file in files]
    return {
        name: old
        for name, (old, had_it) in _OLD_DEFAULTS.items()
        if {table[name] for table in tables if had_it(table)} == {old}
    }


def sweep(content: Table) -> Table:
    if "vary" not in content and (name := content["varied_setting"]):
        content["vary"] = {name: list(content["settings"])}
    return content | {"settings": {k: settings(table) for k, table in content["settings"].items()}}


def tuning(content: Table, folder: Path) -> Table:
    """It stores only the settings that were given."""
    return content | {"settings": old_defaults(folder) | content["settings"]}


def task(text: str | bytes) -> Task:
    content = json.loads(text)
    if content.get("table"):
        content["table"]["format_version"] = 2
    return Task.model_validate(content)


def summary(content: Table, folder: Path) -> Table:
    """Bring a run's or an audit's summary up to date."""
    if "problems" in content:
        return content
    problems = _problems(content["warnings"], content.get("client_devices", ()))
    added: Table = summary_of(problems)
    if content.get("kind") != "audit":
        added |= {"given": [], "deployed": False, "missing_clients": {}}
        added["code"] = content.get("code") or _code_in_checkpoints(folder)
    return added | content


def checkpoint_results(results: Table, folder: Path) -> Table:
    if "problems" not in results:
        sites = task((folder / "task.json").read_bytes()).clients
        results["problems"] = list(map(asdict, _problems(results.pop("warnings"), sites)))
    return results


def ledger(content: Table) -> Table:
    """Format 1 has only the statistics, which cost no delta."""
    return content | {"format_version": 2} if content["format_version"] == 1 else content


def files_of_the_user(folder: Path) -> tuple[str, ...]:
    """Release 0.1.0 wrote none of these, so one in such a run's folder must not be overwritten."""
    file = folder / "settings.toml"
    is_old = file.exists() and b"min-gap" not in file.read_bytes()
    return ("sites.csv", "categories.csv", "counts.npz") if is_old else ()


def counts(folder: Path, shape: Sequence[int]) -> Table:
    """Stand in for `counts.npz`. Release 0.1.0 has only the counts in `subgroups.csv`."""
    import pandas as pd  # slow to import

    table = pd.read_csv(folder / "subgroups.csv", usecols=["count", "correct"], dtype="int64")
    return {str(name): table[name].to_numpy().reshape(shape) for name in table}


def _problems(warnings: Iterable[str], sites: Iterable[str]) -> list[Problem]:
    """Warnings were stored as text."""
    found, longest_first = [], sorted(sites, key=len, reverse=True)
    for text in warnings:
        site = next((name for name in longest_first if text.startswith(f"Site {name}: ")), None)
        if site is not None:
            found.append(Problem("notice", site, facts={"text": text[len(f"Site {site}: ") :]}))
        elif text.startswith(_MAY_FLATTER):
            side = "validation" if "validation rows" in text else "test"
            found.append(Problem("start-from-may-flatter", facts={"side": side}))
        else:
            found.append(notice(text))
    return found


def _code_in_checkpoints(folder: Path) -> Table:
    """Release 0.1.0 has the checksums of the user's code there alone."""
    for path in folder.glob("checkpoints/round-*.safetensors"):
        with (
            suppress(OSError, SafetensorError, KeyError, ValueError),
            safe_open(path, "numpy") as file,
        ):
            return dict(json.loads(file.metadata()["content"])["facts"]["results"]["code"])
    return {}
