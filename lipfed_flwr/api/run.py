"""`lipfed_flwr.run`, one simulation, and its dry run."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipfed_flwr.config.resolve import (
    given_settings,
    require_data,
    resolve_settings,
    with_run_folder,
)
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.engines.ray.launcher import launch
from lipfed_flwr.storage.resuming import folder_to_resume, is_complete, resumed_settings
from lipfed_flwr.storage.run_folder import REPORT, SUMMARY, TASK, check_free

if TYPE_CHECKING:
    from lipfed_flwr.api.run_result import Run


def run(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    resume: bool | str | os.PathLike[str] = False,
    quiet: bool = False,
    **settings: Any,
) -> "Run":
    """Train one model on Flower's Ray engine, and return the results.

    `file` is a TOML file of settings. Keyword arguments override it, as in `local_epochs=2`.
    `resume` names a run folder to continue. `resume=True` continues `out`, or starts there.
    `quiet` prints nothing. Raises `InputError` before any training, and `RunError` if the run fails.
    """
    console = Console.for_user(quiet)
    given = given_settings(file, settings)
    if resumed := folder_to_resume(resume, given, SUMMARY):
        resolved = resumed_settings(resumed, given, is_deployed=False)
    else:
        resolved = with_run_folder(resolve_settings(given))
        check_free(Path(str(resolved.out)))
    folder = Path(str(resolved.out))
    command = f"lipfed run --resume {shlex.quote(str(folder))}"
    try:
        [error] = (
            [None] if is_complete(resolved) else launch([resolved], console, resumes=bool(resumed))
        )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(
            f"To continue: {command}" if (folder / TASK).exists() else "Nothing was trained yet."
        )
        raise
    if error:
        raise RunError(
            f"{error}\nThe run failed. Its folder has the log. If the settings can stay: {command}"
        )

    from lipfed_flwr.api.run_result import Run  # late, so that a refusal need not wait for pandas

    result = Run(folder)
    if resumed and not (folder / REPORT).exists():  # it was stopped while that was drawn
        from lipfed_flwr.reporting.report import write_report

        write_report(result)
    console.say(f"\n{result}")
    return result


def dry_run(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    save_schema: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> None:
    """Make every check that `run` makes, and print what was understood of the data. Train nothing.

    `save_schema` names a new file for a table's preprocessing, to edit and pass as `schema_file`.
    """
    resolved = resolve_settings(given_settings(file, settings))
    if resolved.out:
        check_free(Path(resolved.out))
    require_data(resolved)

    from lipfed_flwr.api.preview import preview  # imports PyTorch

    preview(resolved, Path(save_schema).expanduser() if save_schema else None, Console())
