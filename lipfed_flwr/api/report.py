"""`lipfed_flwr.report`: draw a report again, or join separate runs into one comparison."""

import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lipfed_flwr.api.results import Run, Sweep, load
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.checkpoints import ClientState
from lipfed_flwr.storage.resuming import mismatches
from lipfed_flwr.storage.sweep_layout import (
    COMPARISON,
    FIGURES,
    TABLES,
    Slot,
    SweepLayout,
    folder_name,
)
from lipfed_flwr.storage.trained_on import TrainedOn

_PER_RUN = {"method", "seed", "fold"}
# Methods are paired row by row, so all that decides or counts the rows must be shared.
_SHARED = {spelled(name) for name in DataSettings.model_fields if not name.startswith("dp_")}
_SHARED = _SHARED - _PER_RUN | {"min-subgroup-size", "min-gap", "positive"}


def report(
    *folders: str | os.PathLike[str] | Run | Sweep,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Run | Sweep:
    """Draw the report of a run or a sweep again or, with `out`, join several into one comparison.

    The runs are copied into `out`, which then has the files that `compare` writes. They are paired
    by seed. Runs of one method that differ in a setting are told apart by it.

    Args:
        folders: Runs and sweeps, or their folders.
        out: A new folder for the comparison.
        quiet: Print nothing.

    Raises:
        InputError: A run has not completed, is there twice, or has other data, another split or
            other rules for scoring than the rest. Nothing was written.

    Example:
        lipfed_flwr.report(*Path("runs").glob("job-*"), out="comparison").differences
    """
    from lipfed_flwr.reporting.report import write_report  # slow to import

    results, console = [*map(_opened, folders)], Console.for_user(quiet)
    if not results or (len(results) > 1 and out is None):
        raise InputError("Name one run or sweep. Or name several, and set out to a new folder.")
    result = results[0] if out is None else _join(results, Path(out).expanduser().absolute())
    try:
        console.warn(*write_report(result))
    except OSError as error:
        raise InputError(f"Cannot write in {result.path}: {error.strerror}.") from None
    console.say(str(result.path / folder.REPORT if out is None else result))
    return result


def _opened(given: str | os.PathLike[str] | Run | Sweep) -> Run | Sweep:
    result = load(given.path if isinstance(given, Run | Sweep) else given)
    if not isinstance(result, Run | Sweep):
        raise InputError(
            f"{given} is no run or sweep. An audit keeps no scores to draw from, so open its "
            f"{folder.REPORT}. For a site's model file, name its run's folder."
        )
    return result


def _join(results: Sequence[Run | Sweep], path: Path) -> Sweep:
    runs = [run for result in results for run in _completed_runs(result)]
    # A sweep that varied its data compares the methods at each value.
    conditions = _SHARED & {name for r in results if isinstance(r, Sweep) for name in r.layout.vary}
    _check_comparable(runs, conditions)
    placed = _slots(runs, conditions)
    differing = _differing(runs)
    layout = SweepLayout(
        methods=list(dict.fromkeys(run.settings["method"] for run in runs)),
        seeds=sorted({run.settings["seed"] for run in runs}),
        settings={"": {k: v for k, v in runs[0].settings.items() if k not in {*_PER_RUN, "out"}}},
        joined=[slot for slot, _ in placed],
    )
    for slot, run in placed:
        for name, value in slot.varied.items():
            layout.vary[name] = [*dict.fromkeys([*layout.vary.get(name, ()), value])]
        for name in sorted(differing & {*run.summary["given"]} - slot.varied.keys()):
            layout.method_settings.setdefault(slot.method, {})[name] = run.settings[name]
    for result in results:
        if path.resolve().is_relative_to(result.path.resolve()):
            raise InputError(f"{path} lies in {result.path}, which it joins. Choose another out.")
    taken = (folder.SWEEP, *folder.RUN_FILES, COMPARISON, TABLES, FIGURES)
    folder.check_free(path, (*taken, *map(folder_name, layout.methods)))
    with folder.locked(path, "sweep"):
        unused = shutil.ignore_patterns(folder.CHECKPOINTS, ".lock")
        for slot, run in placed:
            shutil.copytree(run.path, path / slot.folder, ignore=unused)
        layout.write(path)
    return Sweep(path)


def _completed_runs(result: Run | Sweep) -> list[Run]:
    if isinstance(result, Sweep) and not result.failures:
        return [Run(result.path / slot.folder) for slot in result.layout.trained_slots()]
    if isinstance(result, Sweep) or result.status != "completed":
        why = listing(result.failures) if isinstance(result, Sweep) else result.status
        raise InputError(f"{result.path} has not completed ({why}). Resume it, or leave it out.")
    if not (result.is_tested or result.held_out):
        raise InputError(f"{result.path} tested nothing (test-fraction = 0). Leave it out.")
    return [result]


def _check_comparable(runs: Sequence[Run], conditions: Collection[str]) -> None:
    """Compare each run with the first that should have its settings, its data, and its very rows."""
    shared = {name: runs[0].settings[name] for name in _SHARED.difference(conditions)}
    firsts: dict[tuple[Any, ...], Run] = {}
    for run in runs:
        condition = tuple(run.settings[name] for name in conditions)
        alike = firsts.setdefault(condition, run)
        twin = firsts.setdefault((*condition, run.settings["seed"], run.settings["fold"]), run)
        if others := mismatches(shared, run.settings):
            other, why = runs[0], f"it has {'; '.join(sorted(others))}"
        elif not _has_same_data(run, alike):
            other, why = alike, "its data or its sites differ"
        elif not _has_same_rows(run, twin):
            other, why = twin, "it has other examples, or splits them in another way"
        else:
            continue
        raise InputError(
            f"{run.path} cannot be compared with {other.path}: {why}. Leave out one, or repeat it "
            "with the other's data and settings."
        )


def _has_same_data(run: Run, other: Run) -> bool:
    """The data may lie elsewhere on each machine. Without checksums, only its name can tell."""
    if {*run.task.sites} != {*other.task.sites}:
        return False
    ours, theirs = (TrainedOn.read(r.path, len(r.task.clients)).files for r in (run, other))
    if ours and theirs:
        return ours == theirs
    return Path(run.settings["data"]).name == Path(other.settings["data"]).name


def _has_same_rows(run: Run, other: Run) -> bool:
    if (run.task.sites, run.task.groups) != (other.task.sites, other.task.groups):
        return False
    # Another model may take the same examples in another form.
    for client in range(len(run.task.clients)) if run.task == other.task else ():
        folders = (each.path / folder.CLIENT_STATE / str(client) for each in (run, other))
        if len({ClientState(each).fingerprint for each in folders} - {None}) > 1:
            return False
    both = run.evidence.answered & other.evidence.answered
    return bool((run.counts.count[both] == other.counts.count[both]).all())


def _slots(runs: Sequence[Run], conditions: Collection[str]) -> list[tuple[Slot, Run]]:
    """Give each run its place, with the folds of a seed next to each other."""
    by_method, by_seed = defaultdict(list), defaultdict[Path, dict[int, tuple[Slot, Run]]](dict)
    for run in runs:
        by_method[run.settings["method"]].append(run)
    for method, own in by_method.items():
        names = sorted({*conditions, *_telling_apart(own)})
        for run in own:
            varied = {name: str(run.settings.get(name, "auto")) for name in names}
            slot = Slot(method, varied, run.settings["seed"], run.setting("fold"))
            folds = by_seed[slot._replace(fold=None).folder]
            if taken := folds.get(slot.fold or 1):
                raise InputError(
                    f"{taken[1].path} and {run.path} are both {method} with seed {slot.seed} and "
                    "the same settings. Leave out one."
                )
            folds[slot.fold or 1] = slot, run
    for name, folds in by_seed.items():
        number = next(iter(folds.values()))[1].setting("folds") or 1
        if lacking := [fold for fold in range(1, number + 1) if fold not in folds]:
            raise InputError(f"{name} lacks fold {listing(lacking)}. Name the runs of all folds.")
    return [folds[fold] for folds in by_seed.values() for fold in sorted(folds)]


def _differing(runs: Sequence[Run]) -> set[str]:
    """Return the settings that could make these runs' results differ."""
    first = {name: value for name, value in runs[0].settings.items() if name not in _PER_RUN}
    return {n for n in first if any(mismatches({n: first[n]}, run.settings) for run in runs)}


def _telling_apart(runs: Sequence[Run]) -> set[str]:
    """Those that the user gave will do, unless the defaults differ too, as between releases."""

    def kinds(names: set[str]) -> int:
        return len({tuple(str(run.settings.get(name)) for name in names) for run in runs})

    differing = _differing(runs)
    given = differing & {name for run in runs for name in run.summary["given"]}
    return given if kinds(given) == kinds(differing) else differing
