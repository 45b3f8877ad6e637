"""Reading a TOML file of settings: one that a user wrote, or a run's own."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lipfed_flwr.config.importing import forget_user_modules, method_name, name_of
from lipfed_flwr.config.resolve import (
    PATH_SETTINGS,
    absolute_path,
    by_setting_name,
    core_settings,
    given_part,
    is_unset,
    without_options,
)
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import read_small_text
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.migrations import is_a_runs_file


def given_settings(
    file: str | os.PathLike[str] | None, values: Mapping[str, Any], for_sweep: bool = False
) -> dict[str, Any]:
    """Return the settings that a file gives, if there is one, overridden by `values`.

    The options of the file's method go if it is replaced. A sweep sees to that itself.
    """
    values = {
        name: (method_name if name == "method" else name_of)(value)
        for name, value in by_setting_name(values).items()
    }
    forget_user_modules()
    stored = {} if file is None else _given_in(Path(file).expanduser())
    if for_sweep:
        if not is_unset(out := (stored | values).get("out")):
            stored = by_setting_name(migrations.old_defaults(Path(str(out)).expanduser())) | stored
    elif stored:
        own, used = (
            core_settings({"method": v.get("method")}).method for v in (stored, stored | values)
        )
        stored = without_options(stored, of=[own], unless_in=[used])
    return stored | values


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return every setting in a file. Relative paths in it start at the file's own folder."""
    text = read_small_text(path, "settings", megabytes=1)
    try:
        table = tomllib.loads(text)
        values = by_setting_name(migrations.settings(table) if is_a_runs_file(table) else table)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. "
            'Write one setting a line, with text in quotes: dataset = "mnist".'
        ) from None
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    for name in PATH_SETTINGS:
        if values.get(name, "auto") != "auto":
            values[name] = absolute_path(name, values[name], path.absolute().parent)
    return values


def _given_in(path: Path) -> dict[str, Any]:
    """A run's own file spells out its defaults too. The summary beside it says what was given."""
    if not is_a_runs_file(values := read_settings_file(path)):
        return values
    values = migrations.for_a_new_run(values)
    is_in_its_run = path.name == folder.SETTINGS and folder.status_of(path.parent)
    names = folder.read_summary(path.parent)["given"] if is_in_its_run else ()
    try:
        return given_part(values, names, [str(values["method"])])
    except InputError:  # its method is gone, which matters only if no flag replaces it
        return given_part(values, names, [])
