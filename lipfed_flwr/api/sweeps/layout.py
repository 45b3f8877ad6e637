"""From a sweep's arguments to its layout, and to each run's settings."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.importing import method_name, name_of
from lipfed_flwr.config.options import option_fields, readable_options
from lipfed_flwr.config.resolve import (
    by_setting_name,
    core_settings,
    given_part,
    is_unset,
    resolve_settings,
    without_options,
)
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.config.settings import FIELDS, Settings, names_in
from lipfed_flwr.core.errors import InputError, listing, suggestion
from lipfed_flwr.storage.resuming import continued, refused_changes
from lipfed_flwr.storage.settings_file import given_settings
from lipfed_flwr.storage.sweep_layout import Slot, SweepLayout, Table, conditions_of, key_of

DEFAULT_METHODS, DEFAULT_SEEDS, MAX_RUNS = "fedavg,lipfed", "0,1,2", 2000
Vary = str | Sequence[str] | Mapping[str, Iterable[Any]] | None
MethodSettings = str | Sequence[str] | Mapping[Any, Mapping[str, Any]] | None
_PER_RUN = ("method", "seed", "fold", "out")
# Methods are paired row by row, so all that decides or counts the rows must be shared.
_MAY_BE_OWN = names_in(TrainingSettings) | {"threshold", "evaluate_every"}


def shared_settings(
    file: str | os.PathLike[str] | None, settings: Mapping[str, Any], varied: Iterable[str] = ()
) -> dict[str, Any]:
    """Return what is given for all runs of a sweep or a search."""
    for name in map(spelled, settings):
        if name in ("method", "seed", "fold", *varied):
            instead = "vary" if name in varied else f"{name}s"
            raise InputError(f"In a comparison, give {name} through {instead} alone.")
    given = given_settings(file, settings, for_sweep=True)
    given.pop("fold", None)  # the file may be one fold's
    return given


def method_names(methods: Any) -> list[str]:
    is_many = isinstance(methods, Iterable) and not isinstance(methods, str)
    names = split_list([*map(method_name, methods)] if is_many else method_name(methods))
    return [core_settings({"method": name}).method for name in names]


def seed_numbers(seeds: str | Iterable[int]) -> list[int]:
    check_size(len(texts := split_list(seeds)))
    return [core_settings({"seed": seed}).seed for seed in texts]


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That makes {runs} runs, and a sweep has at most {MAX_RUNS}. Split it.")


def _pairs(given: Vary | MethodSettings) -> list[tuple[Any, Any]]:
    """Return the items of a mapping, or of one or more texts KEY=VALUE."""
    if isinstance(given, Mapping):
        return [*given.items()]
    texts = given if isinstance(given, list | tuple) else [given] if given else []
    return [str(text).partition("=")[::2] for text in texts]


def varied_values(vary: Vary) -> dict[str, list[str]]:
    """Return each varied setting's values as text, given `SETTING=X,Y` texts or a mapping."""
    found = {}
    for key, raw in _pairs(vary):
        name = spelled(key.strip())
        if name in (*_PER_RUN, "engine", "parallel-clients", "ray-address", "tracker"):
            raise InputError(f"{name} cannot be varied. Use methods and seeds, or vary another.")
        if name in found:
            raise InputError(f"vary names {name} twice. Give all its values at once.")
        if isinstance(raw, str) and ";" in raw:  # the values are lists, as in noise-std=0,1;0,2
            raw = raw.split(";")
        items = split_list(raw) if isinstance(raw, str) or not isinstance(raw, Iterable) else raw
        found[name] = [text for item in items if (text := ",".join(split_list(name_of(item))))]
        if not found[name]:
            raise InputError("vary needs a setting and its values, as in tolerance=0.01,0.1.")
    return found


def _own_settings(methods: list[str], *sources: MethodSettings) -> dict[str, Table]:
    """Return the settings by method, given `METHOD.SETTING=X` texts or mappings. The last wins."""
    found: dict[str, Table] = {}
    for method, values in (pair for source in sources for pair in _pairs(source)):
        if isinstance(values, str) and values:
            method, _, key = method.rpartition(".")
            values = {key.strip(): values}
        if not (method and isinstance(values, Mapping)):
            raise InputError(
                "method-settings needs a method, a setting and a value, as in "
                "lipfed.learning-rate=0.1 or, in Python, {'lipfed': {'learning_rate': 0.1}}."
            )
        [name] = method_names([method])
        if name not in methods:
            raise InputError(
                f"method-settings names {name}, which is not among the methods. "
                f"{suggestion(name, methods)}"
            )
        allowed = sorted(map(spelled, _MAY_BE_OWN | readable_options(name)))
        for key, value in values.items():
            if (setting := spelled(key)) not in allowed:
                advice = suggestion(setting, allowed)
                if setting.replace("-", "_") in FIELDS:
                    advice = "Methods are compared on the same rows, so give it to all of them."
                raise InputError(f"{name} cannot have a {setting} of its own. {advice}")
            found.setdefault(name, {})[setting] = name_of(value)
    return found


def make_layout(
    methods: Any,
    seeds: Any,
    vary: dict[str, list[str]],
    method_settings: list[MethodSettings],
    given: Mapping[str, Any],
    old: SweepLayout | None = None,
) -> SweepLayout:
    """Check and resolve every method in every condition. `old` supplies what is not given."""
    usual = (old.methods, old.seeds) if old else (DEFAULT_METHODS, DEFAULT_SEEDS)
    methods = method_names(usual[0] if methods is None else methods)
    seeds = seed_numbers(usual[1] if seeds is None else seeds)
    vary, given = vary or (old.vary if old else {}), dict(given)
    kept = {m: own for m, own in old.method_settings.items() if m in methods} if old else None
    own = _own_settings(methods, kept, given.pop("method_settings", None), *method_settings)
    check_size(len(methods) * len(seeds) * math.prod(map(len, vary.values())))
    for what, items in (("methods", [sorted(m.split("+")) for m in methods]), ("seeds", seeds)):
        check_distinct(what, items)
    if clashes := vary.keys() & {name for values in own.values() for name in values}:
        raise InputError(f"Give {min(clashes)} through vary or method-settings, not both.")
    others = [core_settings({"method": given.pop("method", None)}).method]
    others += old.methods if old else ()

    def resolved(varied: dict[str, str], method: str | None = None) -> Table:
        values = _given_at(varied, given, old, method) | by_setting_name(own.get(str(method), {}))
        values |= {"method": method} if is_exact(method) else {}
        table = resolve_settings(without_options(values, others, methods), methods).as_table()
        return {name: value for name, value in table.items() if name not in _PER_RUN}

    conditions = conditions_of(vary)
    tables = [resolved(varied) for varied in conditions]
    check_distinct("vary", tables)
    folds = sum(1 if table["folds"] == "auto" else table["folds"] for table in tables)
    check_size(len(methods) * len(seeds) * folds)
    shared = dict(zip(map(key_of, conditions), tables, strict=True))
    names = {spelled(name) for name, value in given.items() if not is_unset(value)}
    recorded = sorted(names.union(old.given if old else ()) & tables[0].keys())
    layout = SweepLayout(methods=methods, seeds=seeds, vary=vary, settings=shared, given=recorded)
    # An exact method has defaults of its own.
    for method, values in ({m: Table() for m in filter(is_exact, methods)} | own).items():
        for varied in conditions:
            key, table = key_of(varied), resolved(varied, method)
            differing = {k: v for k, v in table.items() if k in values or v != shared[key][k]}
            layout.overrides.setdefault(method, {})[key] = differing
            if method in own:
                layout.method_settings[method] = {name: table[name] for name in values}
    return layout


def check_distinct(what: str, items: Sequence[Any]) -> None:
    if not items:
        raise InputError(f"{what} is empty. Name at least one.")
    if any(item in items[:index] for index, item in enumerate(items)):
        raise InputError(f"{what} names the same thing twice. Name each once.")


def _given_at(
    varied: dict[str, str], given: dict[str, Any], old: SweepLayout | None, method: str | None
) -> dict[str, Any]:
    """Return the settings in one condition. What is new gets the defaults that follow from it."""
    if old and varied in old.conditions:
        table = old.table(str(method), key_of(varied))
        is_new = method is not None and method not in old.methods
        return continued(given_part(table, old.given, old.methods) if is_new else table, given)
    if old:
        tables = [given_part(table, old.given, old.methods) for table in old.settings.values()]
        given = continued({k: v for table in tables for k, v in table.items()}, given)
    return given | by_setting_name(varied)


def find_ignored(layout: SweepLayout, stored: SweepLayout | None) -> dict[str, dict[str, str]]:
    """Return `SweepLayout.ignored`. A method that the folder has already goes on as it began."""
    found = {}
    for method in layout.methods:
        if stored and method in stored.methods:
            found[method] = stored.ignored.get(method, {})
        else:
            used = set(map(spelled, [*FIELDS, *readable_options(method)]))
            found[method] = {k: values[0] for k, values in layout.vary.items() if k not in used}
    return {method: ignored for method, ignored in found.items() if ignored}


def run_settings(
    table: Table, methods: list[str], given: Iterable[str], slot: Slot, out: Path
) -> Settings:
    """Return one run's settings. It keeps no options of the user's other methods."""
    own = {"method": slot.method, "seed": slot.seed, "fold": slot.fold, "out": out}
    settings = resolve_settings(by_setting_name(table) | own, methods)
    options = {name: settings.options[name] for name in option_fields([settings.method])}
    return settings.changed(options=options, given=sorted(name.replace("-", "_") for name in given))


def check_continues(path: Path, old: SweepLayout, new: SweepLayout, may_grow: bool) -> None:
    """A sweep may gain methods, seeds and varied values. Any other change is refused."""
    changes = []
    for name, what in {"methods": "methods", "seeds": "seeds", "conditions": "vary"}.items():
        lost = [item for item in getattr(old, name) if item not in getattr(new, name)]
        if lost:
            names = "the plain runs" if lost == [{}] else listing(lost)
            changes.append(f"{what} no longer has {names}")
    with_own = [m for m in old.methods if m in new.methods and m in old.overrides | new.overrides]
    for key in (key_of(varied) for varied in old.conditions if varied in new.conditions):
        for method in ["", *with_own]:
            before, now = (resolve_settings(x.table(method, key), x.methods) for x in (old, new))
            found = refused_changes(before, now, may_grow)
            changes += [f"{c} for {method}" if method else c for c in found if c not in changes]
    if changes:
        raise InputError(
            f"{path} holds a sweep with other settings: {'; '.join(dict.fromkeys(changes))}. "
            "Repeat the earlier command, to which you may add methods, seeds or varied values, "
            "or choose another out."
        )
