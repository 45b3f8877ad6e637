"""From what the user typed to checked `Settings`."""

import os
import tomllib
from collections.abc import Mapping
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from pydantic import ValidationError

from lipfed_flwr import catalog
from lipfed_flwr.errors import InputError, suggestion
from lipfed_flwr.settings import Settings, choices_of, spelled

PATH_SETTINGS = ("out", "data_dir")
_MAX_FILE_BYTES = 1_000_000
_HABITS = {"lr": "learning_rate", "clients": "num_clients", "num_server_rounds": "rounds"}


def resolve_settings(given: Mapping[str, Any]) -> Settings:
    """Check the given settings, fill in the defaults and make every path absolute."""
    values = {
        name: value
        for name, value in by_setting_name(given).items()
        if value is not None and not (isinstance(value, str) and value == "auto")
    }
    for name, value in values.items():
        if isinstance(value, bool) and Settings.model_fields[name].annotation is not bool:
            raise InputError(f"Bad value for {spelled(name)}: it cannot be true or false.")

    # A misspelt data set or preset is reported by the validation below.
    dataset = catalog.DATASETS.get(str(values.get("dataset")), catalog.DATASETS["sample"])
    preset = catalog.BARRIER_PRESETS.get(str(values.get("lipfed_preset")), {})
    values = catalog.BARRIER_PRESETS["tuned"] | preset | dataset.defaults | values
    values.setdefault("data_dir", os.environ.get("LIPFED_DATA_DIR") or cache_folder())
    for name in PATH_SETTINGS:
        if name in values:
            values[name] = _absolute(name, values[name], Path.cwd())
    try:
        return Settings(**values)
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def by_setting_name(given: Mapping[str, Any]) -> dict[str, Any]:
    """Key the values by their Python names, and refuse a name that is no setting."""
    values = {key.replace("-", "_"): value for key, value in given.items()}
    for name in values:
        if name not in Settings.model_fields:
            known = Settings.model_fields
            nearest = get_close_matches(_HABITS.get(name, name), known, n=1)
            advice = f"Did you mean '{spelled(nearest[0])}'? " if nearest else ""
            raise InputError(
                f"Unknown setting '{spelled(name)}'. {advice}`lipfed run --help` lists them all."
            )
    return values


def given_settings(
    file: str | os.PathLike[str] | None, values: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings of a TOML file, if there is one, overridden by `values`."""
    return (read_settings_file(file) if file is not None else {}) | by_setting_name(values)


def read_settings_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file of settings. Relative paths in it start at the file's own folder."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB, so it is not a TOML file of settings.")
    try:
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        values = by_setting_name(
            tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
        )
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. "
            'Write one setting a line, with text in quotes: dataset = "mnist".'
        ) from None
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    for name in PATH_SETTINGS:
        if values.get(name, "auto") != "auto":
            values[name] = _absolute(name, values[name], path.absolute().parent)
    return values


def cache_folder() -> Path:
    return user_cache_path("lipfed-flwr")


def with_run_folder(settings: Settings) -> Settings:
    """Give a run whose `out` is unset a fresh folder."""
    return settings.model_copy(update={"out": settings.out or str(fresh_folder(settings.dataset))})


def fresh_folder(name: str) -> Path:
    """Return a path under ./runs that does not exist yet."""
    stem = Path.cwd() / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
    return stem.with_name(f"{stem.name}-{os.getpid()}") if stem.exists() else stem


def _absolute(name: str, value: Any, base: Path) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise InputError(f"Bad value for {spelled(name)}: {value!r}. It should be a path.")
    return os.path.normpath(base / os.path.expanduser(value))


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return str(cause)
    name, value = str(problem["loc"][0]), problem["input"]
    start = f"Bad value for {spelled(name)}: {value!r}."
    if choices := choices_of(Settings.model_fields[name]):
        return f"{start} {suggestion(str(value), choices)}"
    reason = str(cause or problem["msg"]).split(", unable to")[0]
    return f"{start} {reason.replace('Input', 'it').capitalize()}."
