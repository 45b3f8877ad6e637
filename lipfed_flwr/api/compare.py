"""`lipfed_flwr.compare`: methods by seeds, optionally by one varied setting."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.importing import name_of
from lipfed_flwr.config.options import option_fields
from lipfed_flwr.config.resolve import (
    by_setting_name,
    core_settings,
    fresh_folder,
    given_settings,
    resolve_settings,
    without_derived,
    without_options,
)
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.resuming import (
    Resume,
    continued,
    folder_to_resume,
    is_complete,
    refused_changes,
    relocated,
)
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES, Slot, SweepLayout

if TYPE_CHECKING:
    from lipfed_flwr.api.results import Sweep

MAX_RUNS = 2000
DEFAULT_METHODS, DEFAULT_SEEDS = "fedavg,lipfed", "0,1,2"
_PER_RUN = ("method", "seed", "out")


def compare(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    methods: str | Iterable[str | type] | None = None,
    seeds: str | Iterable[int] | None = None,
    vary: str | Mapping[str, Iterable[Any]] | None = None,
    resume: Resume = False,
    quiet: bool = False,
    **settings: Any,
) -> "Sweep":
    """Run every method with every seed, write tables, figures and a report, and return them.

    Called again with the same `out`, it runs only what has not completed. A failed run does not
    stop the rest, and raises nothing: see `Sweep.failures`.

    Args:
        file, quiet, **settings: As for `run`.
        methods: Names or classes. By default FedAvg and LipFed.
        seeds: By default 0, 1 and 2.
        vary: One setting and its values, for each of which all that is repeated.
        resume: A sweep folder to continue with its own methods, seeds and settings, and perhaps
            more rounds. True continues `out`, or starts there.

    Raises:
        InputError: A setting or a file cannot be used. Nothing was trained.

    Example:
        lipfed_flwr.compare(seeds=[0, 1], vary={"tolerance": [0.05, 0.1]}).differences
    """
    console = Console.for_user(quiet)
    varied_name, values = _varied(vary)
    if clashes := by_setting_name(settings).keys() & {"method", "seed", varied_name}:
        name = min(clashes)
        instead = "vary" if name == varied_name else f"{name}s"
        raise InputError(f"In a comparison, give {spelled(name)} through {instead} alone.")
    if isinstance(methods, Iterable) and not isinstance(methods, str):
        methods = [name_of(method) for method in methods]
    given = given_settings(file, settings, for_sweep=True)
    names_its_own = bool(given.keys() & {"method", "seed"})
    if resumed := folder_to_resume(resume, given, folder.SWEEP):
        given["out"] = resumed
    if (old := _stored_layout(resumed) if resumed else None) and old.varied_setting and not vary:
        varied_name, values = _varied({old.varied_setting: list(old.settings)})
    if old and resumed and any(folder.stored_task(resumed / slot.folder) for slot in old.slots()):
        old.settings = {value: relocated(table, resumed) for value, table in old.settings.items()}
    methods = (old.methods if old else DEFAULT_METHODS) if methods is None else methods
    seeds = (old.seeds if old else DEFAULT_SEEDS) if seeds is None else seeds
    names = [core_settings({"method": name}).method for name in split_list(name_of(methods))]
    others = [
        core_settings({"method": given.pop("method", None)}).method,
        *(old.methods if old else ()),
    ]
    given_at = {
        value: without_options(_given_at(value, varied_name, given, old), others, unless_in=names)
        for value in values
    }
    layout = _layout(names, split_list(seeds), varied_name, [(v, given_at[v]) for v in values])
    first = core_settings(given_at[values[0]])
    path = Path(first.out or fresh_folder(f"compare-{first.dataset}"))

    from lipfed_flwr.api.results import Sweep  # late, so that a refusal need not wait for these
    from lipfed_flwr.api.simulate import simulate
    from lipfed_flwr.api.unchanged import check_same_code, check_same_data, has_moved
    from lipfed_flwr.reporting.report import write_report

    with ExitStack() as stack:
        is_claimed = (path / folder.SWEEP).is_file()
        if is_claimed:
            stack.enter_context(folder.locked(path, "sweep"))
            _check_continues(path, layout, may_grow=bool(resumed))
        else:
            folder.check_free(path, (*folder.RUN_FILES, COMPARISON, TABLES, FIGURES))
        _check_new_folders(path, layout)
        every = [_settings_of(slot, given_at[slot.value], names, path) for slot in layout.slots()]
        runs = [run for run in every if not is_complete(run)]
        if runs or any(map(has_moved, every)):
            check_same_code(every)
            by_split = defaultdict(list)  # no one split need show every row
            for run, slot in zip(every, layout.slots(), strict=True):
                by_split[slot.value, slot.seed].append(run)
            for alike in by_split.values():
                check_same_data(alike, console)

        def claim() -> None:
            if not is_claimed:
                stack.enter_context(folder.locked(path, "sweep"))
                folder.check_free(path)
            write_atomically(path / folder.SWEEP, layout.model_dump_json(indent=1) + "\n")

        console.say(f"Sweep folder: {path}")
        if names_its_own:
            console.say(f"methods and seeds take the place of method and seed in {file}.")
        if finished := len(every) - len(runs):
            console.say(f"{finished} runs have completed already, and {len(runs)} are left.")
        try:
            simulate(runs, console, resumes=True, on_checked=claim)
        except KeyboardInterrupt as interrupt:
            if (path / folder.SWEEP).exists():
                interrupt.add_note(f"To continue: lipfed compare --resume {shlex.quote(str(path))}")
            raise

        sweep = Sweep(path)
        for notice in write_report(sweep):
            console.warn(notice)
    console.say(f"\n{sweep}")
    return sweep


def _settings_of(slot: Slot, given: dict[str, Any], methods: list[str], path: Path) -> Settings:
    own = {"method": slot.method, "seed": slot.seed, "out": path / slot.folder}
    shared = dict(resolve_settings(given | own, methods))
    kept = Settings.model_fields | option_fields([slot.method])
    return Settings.model_construct(**{name: shared[name] for name in shared if name in kept})


def _given_at(
    value: str, varied_name: str | None, given: dict[str, Any], old: SweepLayout | None
) -> dict[str, Any]:
    """Return the settings at one varied value. A new value gets the defaults that follow from it."""
    if old and value in old.settings:
        return continued(old.settings[value], given)
    if old:
        tables = [without_derived(by_setting_name(table)) for table in old.settings.values()]
        given = continued({k: v for table in tables for k, v in table.items()}, given)
    return given | ({varied_name: value} if varied_name else {})


def _varied(vary: str | Mapping[str, Iterable[Any]] | None) -> tuple[str | None, list[str]]:
    if not vary:
        return None, [""]
    if isinstance(vary, str):
        name, _, text = vary.partition("=")
        # Semicolons separate values that are lists themselves: noise-std=0,1;0,2
        vary = {name.strip(): text.split(";" if ";" in text else ",")}
    if len(vary) > 1:
        raise InputError(
            f"Only one setting can be varied, not {listing(vary)}. Run several sweeps."
        )
    [(name, raw)] = by_setting_name(vary).items()
    if name in _PER_RUN or name in ("engine", "parallel_clients", "ray_address"):
        raise InputError(
            f"{spelled(name)} cannot be varied. Use methods and seeds, or vary another."
        )
    items = split_list(raw) if isinstance(raw, str) or not isinstance(raw, Iterable) else raw
    values = [text for item in items if (text := ",".join(split_list(name_of(item))))]
    if not values:
        raise InputError("vary needs a setting and its values, as in tolerance=0.01,0.1.")
    return name, values


def _layout(
    methods: list[str],
    seeds: list[Any],
    varied_name: str | None,
    conditions: list[tuple[str, dict[str, Any]]],
) -> SweepLayout:
    values = [value for value, _ in conditions]
    if (total := len(methods) * len(seeds) * len(values)) > MAX_RUNS:
        raise InputError(f"That makes {total} runs, and a sweep has at most {MAX_RUNS}. Split it.")
    seeds = [core_settings({"seed": seed}).seed for seed in seeds]
    tables = [resolve_settings(given, methods).as_table() for _, given in conditions]
    same_methods = [sorted(method.split("+")) for method in methods]
    for what, items in (("methods", same_methods), ("seeds", seeds), ("vary", tables)):
        if not items:
            raise InputError(f"{what} is empty. Name at least one.")
        if any(item in items[:index] for index, item in enumerate(items)):
            raise InputError(f"{what} names the same thing twice. Name each once.")
    return SweepLayout(
        methods=methods,
        seeds=seeds,
        varied_setting=spelled(varied_name) if varied_name else None,
        settings={
            value: {name: table[name] for name in table if name not in _PER_RUN}
            for value, table in zip(values, tables, strict=True)
        },
    )


def _stored_layout(path: Path) -> SweepLayout | None:
    return SweepLayout.read(path) if (path / folder.SWEEP).is_file() else None


def _check_continues(path: Path, new: SweepLayout, may_grow: bool) -> None:
    """A sweep may gain methods, seeds and varied values. Any other change is refused."""
    old = _stored_layout(path) or new
    changes = [
        f"{what} no longer has {listing(lost)}"
        for what, earlier, later in (
            ("methods", old.methods, new.methods),
            ("seeds", old.seeds, new.seeds),
            ("vary", old.conditions, new.conditions),
        )
        if (lost := [item or "the plain runs" for item in earlier if item not in later])
    ]
    for value in old.settings.keys() & new.settings.keys():
        # Resolving again fills in the settings that a later release has added.
        before, now = (
            resolve_settings(layout.settings[value], layout.methods) for layout in (old, new)
        )
        changes += refused_changes(before, now, may_grow)
    if changes:
        raise InputError(
            f"{path} holds a sweep with other settings: {'; '.join(dict.fromkeys(changes))}. "
            "Repeat the earlier command, to which you may add methods, seeds or varied values, "
            "or choose another out."
        )


def _check_new_folders(path: Path, layout: SweepLayout) -> None:
    """A folder that the sweep did not make itself must be free."""
    old = _stored_layout(path)
    known = {slot.folder for slot in old.slots()} if old else set()
    for slot in layout.slots():
        if slot.folder not in known:
            folder.check_free(path / slot.folder)
