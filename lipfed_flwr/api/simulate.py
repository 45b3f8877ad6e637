"""From checked settings to finished run folders with their reports. It imports PyTorch."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from lipfed_flwr.api.callback import RoundCallback
from lipfed_flwr.api.results import Run
from lipfed_flwr.api.unchanged import check_same_data
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.engines import local
from lipfed_flwr.engines.choice import uses_ray
from lipfed_flwr.engines.ray import launcher
from lipfed_flwr.server.plan import make_plans
from lipfed_flwr.storage.run_folder import stored_task


def simulate(
    runs: Sequence[Settings],
    console: Console,
    resumes: bool,
    on_checked: Callable[[], None] = lambda: None,
    callback: RoundCallback | None = None,
    reports: bool = True,
) -> list[InputError | RunError | None]:
    """Check all the runs, call `on_checked`, and train them in turn. Return each one's error."""
    plans = make_plans(runs, console.without_repeats(), resumes)
    if resumes and len(plans) == 1 and plans[0].data:  # a sweep has checked its own
        check_same_data(runs, console, plans[0].data)
    engine = launcher if plans and uses_ray(plans, console) else local
    if engine is launcher:  # its workers open the data themselves
        plans = [replace(plan, data=None) for plan in plans]
    on_checked()
    errors, callback = [], callback or RoundCallback()
    with closing(engine.simulate(plans, console)) as outcomes:
        for number, plan in enumerate(plans, start=1):
            if len(plans) > 1:
                console.say(f"\nRun {number} of {len(plans)}")
            console.round_saved = partial(_carrying_errors, callback, plan.settings.folder)
            try:
                errors.append(error := next(outcomes))
            except _CallbackError as carrier:
                raise carrier.args[0] from None
            if error and len(plans) > 1:
                console.say(f"Failed: {error}")
            if not isinstance(error, InputError):
                if reports:
                    report_on(plan.settings.folder, console)
                callback.catch_up(plan.settings.folder)
    return errors


class _CallbackError(BaseException):
    """Carries a callback's error out of the round loop, which would take it for the run's own."""


def _carrying_errors(callback: RoundCallback, path: Path) -> None:
    try:
        callback.catch_up(path)
    except Exception as error:
        raise _CallbackError(error) from None


def report_on(path: Path, console: Console) -> None:
    from lipfed_flwr.reporting.report import write_report  # slow to import

    try:
        if stored_task(path):
            write_report(Run(path))
    except Exception as error:  # the results are safe, and must not be lost to a picture
        place = shlex.quote(str(path))
        console.warn(f"The report could not be written ({error}). Try `lipfed report {place}`.")
