"""`lipfed_flwr.report`: draw a report again, or join separate runs into one comparison."""

import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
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
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES, Slot, SweepLayout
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
    slots = [slot for slot, _ in placed]
    varied = dict.fromkeys(name for slot in slots for name in slot.varied)
    layout = SweepLayout(
        methods=list(dict.fromkeys(slot.method for slot in slots)),
        seeds=sorted({slot.seed for slot in slots}),
        vary={n: [*dict.fromkeys(s.varied[n] for s in slots if n in s.varied)] for n in varied},
        settings={"": {k: v for k, v in runs[0].settings.items() if k not in {*_PER_RUN, "out"}}},
        method_settings=_own_settings(placed),
        joined=slots,
    )
    if inside := next(
        (each for each in results if path.resolve().is_relative_to(each.path.resolve())), None
    ):
        raise InputError(
            f"{path} lies in {inside.path}, which is to be joined. Choose another out."
        )
    taken = (folder.SWEEP, *folder.RUN_FILES, COMPARISON, TABLES, FIGURES)
    folder.check_free(path, (*taken, *{slot.folder.parts[0] for slot in slots}))
    with folder.locked(path, "sweep"):
        for slot, run in placed:
            unused = shutil.ignore_patterns(folder.CHECKPOINTS, ".lock")
            shutil.copytree(run.path, path / slot.folder, ignore=unused)
        layout.write(path)
    return Sweep(path)


def _completed_runs(result: Run | Sweep) -> list[Run]:
    if isinstance(result, Run):
        runs, unfinished = [result], {} if result.status == "completed" else {"": result.status}
    else:
        unfinished = result.failures
        runs = [
            Run(result.path / s.folder) for s in result.layout.trained_slots() if not unfinished
        ]
    for name, reason in unfinished.items():
        raise InputError(
            f"The run in {result.path / name} has not completed ({reason}). Resume it, or leave it out."
        )
    for run in runs:
        if not (run.is_tested or run.held_out):
            raise InputError(
                f"The run in {run.path} tested nothing (test-fraction = 0). Leave it out."
            )
    return runs


def _check_comparable(runs: Sequence[Run], conditions: Collection[str]) -> None:
    """Compare each run with the first, and with the first that should have the very same rows."""
    first, same_rows = runs[0], dict[str, Run]()
    shared = {
        name: value for name, value in first.settings.items() if name in _SHARED - {*conditions}
    }
    for run in runs:
        twin = same_rows.setdefault(
            str([run.settings[n] for n in ("seed", "fold", *conditions)]), run
        )
        if others := mismatches(shared, run.settings):
            other, why = first, f"it has {'; '.join(others)}"
        elif "data" not in conditions and not _has_same_files(run, first):
            other, why = first, "its data differs"
        elif not _has_same_rows(run, twin):
            other, why = twin, "it has other examples, or splits them in another way"
        else:
            continue
        raise InputError(
            f"{run.path} cannot be compared with {other.path}: {why}. Leave out one, or repeat it "
            "with the other's data and settings."
        )


def _has_same_files(run: Run, other: Run) -> bool:
    """The data may lie elsewhere on each machine. Without checksums, only its name can tell."""
    ours, theirs = (
        TrainedOn.read(each.path, len(each.task.clients)).files for each in (run, other)
    )
    if ours and theirs:
        return ours == theirs
    return Path(run.settings["data"]).name == Path(other.settings["data"]).name


def _has_same_rows(run: Run, other: Run) -> bool:
    if (run.task.sites, run.task.groups) != (other.task.sites, other.task.groups):
        return False
    both = run.evidence.answered & other.evidence.answered
    if (run.counts.count[both] != other.counts.count[both]).any():
        return False
    for client in range(len(run.task.clients)) if run.task == other.task else ():
        marks = {
            ClientState(r.path / folder.CLIENT_STATE / str(client)).fingerprint
            for r in (run, other)
        }
        if len(marks - {None}) > 1:
            return False
    return True


def _slots(runs: Sequence[Run], conditions: Collection[str]) -> list[tuple[Slot, Run]]:
    """Give each run its place, with the folds of a seed next to each other."""
    by_method = _grouped((run.settings["method"], run) for run in runs)
    placed: dict[Path, tuple[Slot, Run]] = {}
    for method, own in by_method.items():
        names = sorted({*conditions, *_telling_apart(own)})
        for run in own:
            varied = {name: str(run.settings.get(name, "auto")) for name in names}
            slot = Slot(method, varied, run.settings["seed"], run.setting("fold"))
            if slot.folder in placed:
                raise InputError(
                    f"{placed[slot.folder][1].path} and {run.path} are both {method} with seed "
                    f"{slot.seed} and the same settings. Leave out one."
                )
            placed[slot.folder] = slot, run
    by_seed = _grouped(
        (slot._replace(fold=None).folder, (slot, run)) for slot, run in placed.values()
    )
    for folds in by_seed.values():
        slot, run = folds[0]
        if lacking := {*range(1, (run.setting("folds") or 0) + 1)} - {
            each.fold for each, _ in folds
        }:
            raise InputError(
                f"{slot.method} with seed {slot.seed} lacks fold {listing(sorted(lacking))}. Name the "
                "runs of all its folds."
            )
    return [
        pair for folds in by_seed.values() for pair in sorted(folds, key=lambda p: p[0].fold or 0)
    ]


def _differing(runs: Sequence[Run]) -> set[str]:
    """Return the settings that could make these runs' results differ."""
    first = runs[0].settings
    names = first.keys() - _PER_RUN
    return {
        name for name in names if any(mismatches({name: first[name]}, r.settings) for r in runs)
    }


def _telling_apart(runs: Sequence[Run]) -> set[str]:
    """Those that the user gave will do, unless the defaults differ too, as between releases."""
    differing = _differing(runs)
    given = differing & {name for run in runs for name in run.summary["given"]}
    kinds = [
        len({str([r.settings.get(n) for n in each]) for r in runs}) for each in (given, differing)
    ]
    return given if kinds[0] == kinds[1] else differing


def _own_settings(placed: Sequence[tuple[Slot, Run]]) -> dict[str, dict[str, Any]]:
    """Return what a method was given and another has otherwise, unless its name says so."""
    differing, found = (
        _differing([run for _, run in placed]),
        defaultdict[str, dict[str, Any]](dict),
    )
    for slot, run in placed:
        for name in sorted(differing & {*run.summary["given"]} - slot.varied.keys()):
            found[slot.method][name] = run.settings[name]
    return dict(found)


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
