"""`lipfed_flwr.run`, one simulation, and its dry run."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipfed_flwr.console import Console
from lipfed_flwr.errors import RunError
from lipfed_flwr.federation.launcher import launch
from lipfed_flwr.resolve import given_settings, resolve_settings, with_run_folder
from lipfed_flwr.results.folder import check_free

if TYPE_CHECKING:
    from lipfed_flwr.results.run import Run


def run(
    file: str | os.PathLike[str] | None = None, /, *, quiet: bool = False, **settings: Any
) -> "Run":
    """Train one model on Flower's Ray engine, and return the results.

    `file` is a TOML file of settings. Keyword arguments override it, as in `local_epochs=2`.
    `quiet` prints nothing. Raises `InputError` before any training, and `RunError` if the run fails.
    """
    console = Console.for_user(quiet)
    resolved = with_run_folder(resolve_settings(given_settings(file, settings)))
    folder = Path(str(resolved.out))
    check_free(folder)
    [error] = launch([resolved], console)
    if error:
        raise RunError(f"{error}\nThe run failed. Its folder, with the log, is {folder}")

    from lipfed_flwr.results.run import Run  # late, so that a refusal need not wait for pandas

    result = Run(folder)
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

    from lipfed_flwr.preview import preview  # imports PyTorch

    preview(resolved, Path(save_schema).expanduser() if save_schema else None, Console())
