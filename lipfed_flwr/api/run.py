"""`lipfed_flwr.run`: one simulation."""

import os
from typing import TYPE_CHECKING, Any

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.data.tables.frames import takes_frames
from lipfed_flwr.storage.resuming import (
    Resume,
    resume_command,
    saying_how_to_continue,
    settings_for_run,
)
from lipfed_flwr.storage.run_folder import REPORT, TASK
from lipfed_flwr.storage.settings_file import given_settings

if TYPE_CHECKING:
    from lipfed_flwr.api.results import Run
    from lipfed_flwr.api.simulate import OnRound


@takes_frames
def run(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    on_round: "OnRound | None" = None,
    resume: Resume = False,
    quiet: bool = False,
    **settings: Any,
) -> "Run":
    """Train one model in a simulated federation, and return its results.

    Args:
        file: A TOML file of settings.
        on_round: Called as `on_round(run, round, metrics)` once for each round, in this process,
            also across a resume. A round arrives once the next has trained. An error in it stops
            the run, which can be resumed.
        resume: A run folder to continue. True continues `out`, or starts there.
        quiet: Print nothing.
        **settings: Override the file. `method` and `model` also take a class or a function, and
            `data` a DataFrame. That is not stored, so pass it again to resume. `method` also takes
            a Flower Strategy or a `functools.partial` of one, and a tuple of parts to join.

    Raises:
        InputError: A setting or a file cannot be used. Nothing was trained.
        RunError: The run began and failed. Its folder has the log.

    Example:
        lipfed_flwr.run(method="fedavg", local_epochs=2).metrics["accuracy"]
    """
    console = Console.for_user(quiet)
    resolved = settings_for_run(given_settings(file, settings), resume, is_deployed=False)

    from lipfed_flwr.api.results import Run  # late, so that a refusal need not wait
    from lipfed_flwr.api.simulate import report_on, simulate

    folder = resolved.folder
    with saying_how_to_continue("run", folder / TASK, resolved.data):
        [error] = simulate([resolved], console, bool(resume), on_round=on_round)
    if isinstance(error, InputError):
        raise error
    if error:
        command = resume_command("run", folder, resolved.data)
        raise RunError(
            f"{error}\nThe run failed. Its folder has the log. If the settings can stay: {command}"
        )
    if resume and not (folder / REPORT).exists():  # it was stopped while that was drawn
        report_on(folder, console)
    console.say(f"\n{(result := Run(folder))}")
    return result
