"""`lipfed_flwr.compare`: methods by seeds, optionally by a grid of settings."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipfed_flwr.api.sweeps.layout import (
    MethodSettings,
    Vary,
    check_continues,
    find_ignored,
    make_layout,
    method_names,
    own_settings,
    run_settings,
    seed_numbers,
    varied_values,
)
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import by_setting_name, sweep_folder
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.migrations import check_rules_are_not_mixed
from lipfed_flwr.storage.resuming import Resume, folder_to_resume, is_complete, relocated
from lipfed_flwr.storage.settings_file import given_settings
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES, Slot, SweepLayout

if TYPE_CHECKING:
    from lipfed_flwr.api.callback import OnRound
    from lipfed_flwr.api.results import Sweep

DEFAULT_METHODS, DEFAULT_SEEDS = "fedavg,lipfed", "0,1,2"
_PER_RUN = ("method", "seed", "fold")
SWEEP_FILES = (*folder.RUN_FILES, COMPARISON, TABLES, FIGURES)


@takes_frames
def compare(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    methods: str | Iterable[Any] | None = None,
    seeds: str | Iterable[int] | None = None,
    vary: Vary = None,
    method_settings: MethodSettings = None,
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
    console, varied = Console.for_user(quiet), varied_values(vary)
    refuse_per_run(settings, varied)
    given = given_settings(file, settings, for_sweep=True)
    given.pop("fold", None)  # the file may be one fold's
    own_in_file = given.pop("method_settings", None)
    names_its_own = bool(given.keys() & {"method", "seed"})
    if resumed := folder_to_resume(resume, given, folder.SWEEP):
        given["out"] = resumed
    path = sweep_folder("compare", given)
    stored = _stored_layout(path)
    old = _stored_layout(path) if resumed else None
    if old and any(folder.stored_task(path / slot.folder) for slot in old.slots()):
        old.settings = {key: relocated(table, path) for key, table in old.settings.items()}
    if stored and stored.vary.keys() == varied.keys():  # their order names the folders
        varied = {name: varied[name] for name in stored.vary}
    names = method_names((old.methods if old else DEFAULT_METHODS) if methods is None else methods)
    kept = {m: own for m, own in old.method_settings.items() if m in names} if old else None
    layout = make_layout(
        names,
        seed_numbers((old.seeds if old else DEFAULT_SEEDS) if seeds is None else seeds),
        varied or (old.vary if old else {}),
        own_settings(names, kept, own_in_file, method_settings),
        given,
        old,
    )

    from lipfed_flwr.api.callback import RoundCallback  # late, so that a refusal need not wait
    from lipfed_flwr.api.results import Sweep
    from lipfed_flwr.api.simulate import simulate
    from lipfed_flwr.api.unchanged import check_same_code, check_same_data, has_moved
    from lipfed_flwr.reporting.report import write_report

    callback = RoundCallback(on_round)
    with ExitStack() as stack:
        if is_claimed := (path / folder.SWEEP).is_file():
            stack.enter_context(folder.locked(path, "sweep"))
            stored = SweepLayout.read(path)
            check_continues(path, stored, layout, may_grow=bool(resumed))
        else:
            folder.check_free(path, SWEEP_FILES)
        layout.ignored = find_ignored(layout, stored)
        _check_new_folders(path, stored, layout)
        slots = layout.trained_slots()
        every = [_settings_of(slot, layout, path) for slot in slots]
        if any(not (run.is_tested or run.hold_out_sites) for run in every):
            raise InputError(
                "With test-fraction = 0 nothing is tested, so there is nothing to compare. Leave it "
                "out, or set hold-out-sites. `lipfed run` fits a final model."
            )
        runs = [run for run in every if not is_complete(run)]
        if runs:
            check_rules_are_not_mixed(every)
            _warn_if_rates_differ(every, console)
        if runs or any(map(has_moved, every)):
            check_same_code(every)
            by_split = defaultdict(list)  # no one split need show every row
            for run, slot in zip(every, slots, strict=True):
                by_split[slot.key, slot.seed].append(run)
            for alike in by_split.values():
                check_same_data(alike, console)

        def claim() -> None:
            if not is_claimed:
                stack.enter_context(folder.locked(path, "sweep"))
                folder.check_free(path)
            write_atomically(path / folder.SWEEP, layout.model_dump_json(indent=1) + "\n")
            callback.catch_up(*(run.folder for run in every if run not in runs))

        console.say(f"Sweep folder: {path}")
        if names_its_own:
            console.say(f"methods and seeds take the place of method and seed in {file}.")
        if finished := len(every) - len(runs):
            console.say(f"{finished} runs have completed already, and {len(runs)} are left.")
        with saying_how_to_continue("compare", path / folder.SWEEP, every[0].data):
            simulate(runs, console, resumes=True, on_checked=claim, callback=callback)
        _link_repeats(path, layout)

        sweep = Sweep(path)
        for notice in write_report(sweep):
            console.warn(notice)
    console.say(f"\n{sweep}")
    return sweep


def refuse_per_run(settings: Mapping[str, Any], varied: Iterable[str] = ()) -> None:
    if clashes := set(map(spelled, by_setting_name(settings))) & {*_PER_RUN, *varied}:
        name = min(clashes)
        instead = "vary" if name in varied else f"{name}s"
        raise InputError(f"In a comparison, give {name} through {instead} alone.")


@contextmanager
def saying_how_to_continue(command: str, marker: Path, data: Any) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if is_frame(data):
            interrupt.add_note(f"To continue, call {command} again with this folder as out.")
        elif marker.exists():
            place = shlex.quote(str(marker.parent))
            interrupt.add_note(f"To continue: lipfed {command} --resume {place}")
        raise


def _settings_of(slot: Slot, layout: SweepLayout, path: Path) -> Settings:
    own = {"method": slot.method, "seed": slot.seed, "fold": slot.fold, "out": path / slot.folder}
    given = [*layout.given, *slot.varied, *layout.method_settings.get(slot.method, ())]
    return run_settings(layout.table(slot.method, slot.key), layout.methods, given, **own)


def _warn_if_rates_differ(runs: list[Settings], console: Console) -> None:
    def has_grown(run: Settings) -> bool:
        is_growing = folder.status_of(run.folder) == "completed" and not is_complete(run)
        return is_growing or (run.folder / folder.EARLIER).is_dir()

    if len({has_grown(run) for run in runs if run.schedule == "falling"}) > 1:
        console.warn(
            "Only some of these runs were given more rounds, so their learning rates fell in another "
            "way than the others'. For figures to publish, repeat the sweep with a new out."
        )


def _stored_layout(path: Path) -> SweepLayout | None:
    layout = SweepLayout.read(path) if os.path.isfile(path / folder.SWEEP) else None
    if layout and layout.joined:
        raise InputError(f"{path} holds runs that `lipfed report` joined. Choose another out.")
    return layout


def _check_new_folders(path: Path, stored: SweepLayout | None, layout: SweepLayout) -> None:
    """A folder that the sweep did not make itself must be free."""
    known = {slot.folder for slot in stored.slots()} if stored else set()
    for slot in layout.slots():
        if slot.folder not in known:
            folder.check_free(path / slot.folder)


def _link_repeats(path: Path, layout: SweepLayout) -> None:
    """Let users' scripts find a run at each of its slots. We need no links, and Windows may have none."""
    for slot in layout.slots():
        link, target = path / slot.folder, path / layout.source(slot).folder
        if link != target and target.is_dir():
            with suppress(OSError):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.relpath(target, link.parent), target_is_directory=True)
