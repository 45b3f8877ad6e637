"""`lipfed_flwr.compare`: methods by seeds, optionally by a grid of settings."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipfed_flwr.api.sweeps import layout as layouts
from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.resolve import sweep_folder
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.migrations import check_rules_are_not_mixed
from lipfed_flwr.storage.resuming import (
    Resume,
    folder_to_resume,
    is_complete,
    relocated,
    saying_how_to_continue,
)
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES, SweepLayout

if TYPE_CHECKING:
    from lipfed_flwr.api.results import Sweep
    from lipfed_flwr.api.simulate import OnRound

SWEEP_FILES = (*folder.RUN_FILES, COMPARISON, TABLES, FIGURES)


@takes_frames
def compare(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    methods: str | Iterable[Any] | None = None,
    seeds: str | Iterable[int] | None = None,
    vary: layouts.Vary = None,
    method_settings: layouts.MethodSettings = None,
    on_round: "OnRound | None" = None,
    resume: Resume = False,
    quiet: bool = False,
    **settings: Any,
) -> "Sweep":
    """Run every method with every seed, write tables, figures and a report, and return them.

    Called again with the same `out`, it runs only what has not completed. A failed run does not
    stop the rest, and raises nothing: see `Sweep.failures`.

    Args:
        file, on_round, quiet, **settings: As for `run`. With `folds`, each method and seed is
            cross-validated.
        methods: Each as `run` takes its `method`. By default FedAvg and LipFed.
        seeds: By default 0, 1 and 2.
        vary: Settings and their values. All that is repeated for each combination, though a
            method is not trained again for another method's setting.
        method_settings: By method, training settings and options that hold for it alone.
        resume: A sweep folder to continue with its own methods, seeds and settings, and perhaps
            more rounds. True continues `out`, or starts there.

    Raises:
        InputError: A setting or a file cannot be used. Nothing was trained.

    Example:
        lipfed_flwr.compare(seeds=[0, 1], vary={"tolerance": [0.05, 0.1]}).differences
    """
    console, varied = Console.for_user(quiet), layouts.varied_values(vary)
    given = layouts.shared_settings(file, settings, varied)
    resumed = folder_to_resume(resume, given, folder.SWEEP)
    path = resumed or sweep_folder("compare", given)
    stored = _stored_layout(path)
    if stored and stored.vary.keys() == varied.keys():  # their order names the folders
        varied = {name: varied[name] for name in stored.vary}
    old = stored if resumed else None
    if old and any(folder.stored_task(path / slot.folder) for slot in old.slots()):
        old.settings = {key: relocated(table, path) for key, table in old.settings.items()}
    layout = layouts.make_layout(methods, seeds, varied, [method_settings], given, old)

    from lipfed_flwr.api.results import Sweep  # late, so that a refusal need not wait
    from lipfed_flwr.api.simulate import check_same_code, simulate
    from lipfed_flwr.reporting.report import write_report

    with ExitStack() as stack:
        if stored:
            stack.enter_context(folder.locked(path, "sweep"))
            stored = SweepLayout.read(path)  # it may have changed before the lock
            layouts.check_continues(path, stored, layout, may_grow=bool(resumed))
        else:
            folder.check_free(path, SWEEP_FILES)
        layout.ignored = layouts.find_ignored(layout, stored)
        runs = _runs_of(layout, stored, path)
        console.say(f"Sweep folder: {path}")
        if given.keys() & {"method", "seed"}:
            console.say(f"methods and seeds take the place of method and seed in {file}.")
        if finished := sum(map(is_complete, runs)):
            console.say(f"{finished} of the {len(runs)} runs have completed already.")
        if finished < len(runs):
            check_rules_are_not_mixed(runs)
            check_same_code(runs)
            _warn_if_rates_differ(runs, console)

        def claim() -> None:
            """A new sweep makes its folder only once all its runs have passed their checks."""
            if not stored:
                stack.enter_context(folder.locked(path, "sweep"))
                folder.check_free(path)
            layout.write(path)

        with saying_how_to_continue("compare", path / folder.SWEEP, runs[0].data):
            simulate(runs, console, resumes=True, on_checked=claim, on_round=on_round)
        _link_repeats(path, layout)
        sweep = Sweep(path)
        console.warn(*write_report(sweep))
    console.say(f"\n{sweep}")
    return sweep


def _warn_if_rates_differ(runs: list[Settings], console: Console) -> None:
    def has_grown(run: Settings) -> bool:
        is_growing = folder.status_of(run.folder) == "completed" and not is_complete(run)
        return is_growing or (run.folder / folder.EARLIER).is_dir()

    falling = (run for run in runs if run.schedule == "falling" and not is_exact(run.method))
    if len(set(map(has_grown, falling))) > 1:
        console.warn(
            "Only some of these runs were given more rounds, so their schedule differs from the "
            "others'. For figures to publish, repeat the sweep with a new out."
        )


def _stored_layout(path: Path) -> SweepLayout | None:
    layout = SweepLayout.read(path) if os.path.isfile(path / folder.SWEEP) else None
    if layout and layout.joined:
        raise InputError(f"{path} holds runs that `lipfed report` joined. Choose another out.")
    return layout


def _runs_of(layout: SweepLayout, stored: SweepLayout | None, path: Path) -> list[Settings]:
    """Return the settings of the runs that train. A folder that is new to the sweep must be free."""
    known = {slot.folder for slot in stored.slots()} if stored else set()
    for slot in layout.slots():
        if slot.folder not in known:
            folder.check_free(path / slot.folder)
    runs = []
    for slot in layout.trained_slots():
        given = [*layout.given, *slot.varied, *layout.method_settings.get(slot.method, ())]
        table = layout.table(slot.method, slot.key)
        runs.append(layouts.run_settings(table, layout.methods, given, slot, path / slot.folder))
    if not all(run.is_tested or run.hold_out_sites for run in runs):
        raise InputError(
            "With test-fraction = 0 nothing is tested, so there is nothing to compare. Leave it "
            "out, or set hold-out-sites. `lipfed run` fits a final model."
        )
    return runs


def _link_repeats(path: Path, layout: SweepLayout) -> None:
    """Let users' scripts find a run at each of its slots. We need no links, and Windows may have none."""
    for slot in layout.slots():
        link, target = path / slot.folder, path / layout.source(slot).folder
        if link != target and target.is_dir():
            with suppress(OSError):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.relpath(target, link.parent), target_is_directory=True)
