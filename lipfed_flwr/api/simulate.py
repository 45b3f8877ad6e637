"""From checked settings to finished run folders with their reports, for one run or for many."""

import json
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from lipfed_flwr.api.results import Run
from lipfed_flwr.client.workspace import fingerprint
from lipfed_flwr.config.checksums import changed_code, code_checksums
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError, listing
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.text import figures_in
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.engines import local
from lipfed_flwr.engines.choice import uses_ray
from lipfed_flwr.engines.ray import launcher
from lipfed_flwr.server.plan import make_plans
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.checkpoints import ClientState
from lipfed_flwr.storage.resuming import has_moved, is_complete

OnRound = Callable[[Run, int, dict[str, float]], object]
_DECIDE_THE_SPLIT = DataSettings.model_fields.keys() - {"fold"}


def simulate(
    runs: Sequence[Settings],
    console: Console,
    resumes: bool,
    on_checked: Callable[[], None] = lambda: None,
    on_round: OnRound | None = None,
    reports: bool = True,
) -> list[InputError | RunError | None]:
    """Check all the runs, call `on_checked`, and train those left. Return each run's error."""
    if not (on_round is None or callable(on_round)):
        raise InputError("on_round must be a Python function of (run, round, metrics).")
    are_done = [resumes and is_complete(run) for run in runs]
    left = [run for run, is_done in zip(runs, are_done, strict=True) if not is_done]
    plans = make_plans(left, console.without_repeats(), resumes)
    if resumes and (left or any(map(has_moved, runs))):
        check_same_data(runs, console, plans[0].data if len(runs) == len(plans) == 1 else None)
    engine = launcher if plans and uses_ray(plans, console) else local
    if engine is launcher:  # its workers open the data themselves
        plans = [replace(plan, data=None) for plan in plans]
    on_checked()
    errors: list[InputError | RunError | None] = []
    with closing(engine.simulate(plans, console)) as outcomes:
        for run, is_done in zip(runs, are_done, strict=True):
            if len(runs) > 1 and not is_done:
                console.say(f"\nRun {len(errors) + 1} of {len(runs)}")
            console.round_saved = partial(_pass_rounds_on, on_round, run.folder)
            try:
                errors.append(error := None if is_done else next(outcomes))
                if not isinstance(error, InputError):
                    if reports and not is_done:
                        report_on(run.folder, console)
                    console.round_saved()
            except _CallbackError as carrier:
                raise carrier.args[0] from None
            if error and len(runs) > 1:
                console.say(f"Failed: {error}")
    return errors


class _CallbackError(BaseException):
    """Carries an error of `on_round` out of the round loop, which would take it for its own."""


def _pass_rounds_on(on_round: OnRound | None, path: Path) -> None:
    """Pass on each settled round that no call has returned from.

    They are read from the folder, whichever process trains, and it remembers the last of them.
    """
    if not (on_round and folder.stored_task(path)):
        return
    run, mark = Run(path), path / folder.CALLBACK
    with folder.reading(mark):
        last = int(folder.read_versioned(mark)["round"]) if mark.exists() else 0
    # A round is scored during the next, so an unfinished run's last row is still to be filled.
    for row in run.rounds.to_dict("records")[last : None if run.status == "completed" else -1]:
        try:
            on_round(run, row["round"], figures_in(row))
        except Exception as error:
            raise _CallbackError(error) from None
        content = {"format_version": folder.FORMAT_VERSION, "round": row["round"]}
        write_atomically(mark, json.dumps(content) + "\n")


def report_on(path: Path, console: Console) -> None:
    from lipfed_flwr.reporting.report import write_report  # slow to import

    try:
        if folder.stored_task(path):
            write_report(Run(path))
    except Exception as error:  # the results are safe, and must not be lost to a picture
        place = shlex.quote(str(path))
        console.warn(f"The report could not be written ({error}). Try `lipfed report {place}`.")


def check_same_data(
    runs: Sequence[Settings], console: Console, opened: FederatedData | None = None
) -> None:
    """Read the data as the stored ones among these runs did, and compare it with their checksums."""
    by_split = {}  # no one split need show every row
    for run in sorted(runs, key=lambda run: (run.folder / folder.CLIENT_STATE).exists()):
        if task := folder.stored_task(run.folder):
            by_split[run.model_dump_json(include=_DECIDE_THE_SPLIT)] = run, task
    for run, task in by_split.values():
        data = opened or open_data(run, Console.for_user(quiet=True))
        states = run.folder / folder.CLIENT_STATE
        stored = [ClientState(states / str(k)).fingerprint for k in range(len(task.clients))]
        if data.resumed_task(task) != task or any(
            checksum
            != fingerprint((data.examples(task, k, s) for s in ("train", "evaluate")), task)
            for k, checksum in enumerate(stored)
            if checksum
        ):
            raise InputError(
                f"The data has changed since the run in {run.folder} began: {run.data or run.dataset} "
                "now gives other examples. Restore the data, or start again with a new out."
            )
        if not any(stored) and (run.folder / folder.MODEL).exists():
            console.warn(f"{states} is gone, so a change in the data would go unseen.")


def check_same_code(runs: Sequence[Settings]) -> None:
    """Compare the user's methods and models with what these stored runs were trained with."""
    for run in runs:
        if ":" not in run.method + run.model or not folder.stored_task(run.folder):
            continue
        before = folder.read_summary(run.folder)["code"]
        if changed := changed_code(before, code_checksums([run.model, *run.method.split("+")])):
            raise InputError(
                f"The code of {listing(changed)} has changed since the run in {run.folder}, so new "
                "runs could not be compared with it. Restore the code, or start again with a new out."
            )
