"""From what the user typed to checked `Settings`."""

import os
import secrets
import tomllib
from collections.abc import Mapping
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from pydantic import ValidationError

from lipfed_flwr.config import catalog
from lipfed_flwr.config.settings import (
    DATA,
    TABLES,
    Settings,
    choices_of,
    names_in,
    spelled,
)
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import read_small_text

PATH_SETTINGS = ("out", "data_dir", "data", "schema_file")
# Every release's run folders have all of these, and no one writes them all by hand.
_MARKS_OF_A_RUNS_FILE = {
    "rounds",
    "lipfed_preset",
    "lipfed_t_growth",
    "max_gradient_norm",
    "threads",
}
_MARKS_OF_A_RUNS_FILE |= {"min_subgroup_size", "dirichlet_alpha", "fedfv_tau", "schema_file"}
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
    values.setdefault("data_dir", default_data_dir())
    for name in PATH_SETTINGS:
        if name in values:
            values[name] = _absolute(name, values[name], Path.cwd())
    try:
        settings = Settings(**values)
    except ValidationError as error:
        raise InputError(_explain(error)) from None
    _check_fits_dataset(settings)
    _check_privacy(settings)
    if settings.lipfed_warmup_rounds is None:
        return settings.model_copy(update={"lipfed_warmup_rounds": _usual_warmup(settings.rounds)})
    return settings


def _check_fits_dataset(settings: Settings) -> None:
    """Refuse a data setting that would be ignored, and ask for one that is needed."""
    dataset = catalog.DATASETS[settings.dataset]
    unused = (names_in(DATA) | names_in(TABLES)) - dataset.takes - {"data_dir", "num_clients"}
    for name, value in settings:
        if name in unused and value != Settings.model_fields[name].default:
            fitting = [key for key, other in catalog.DATASETS.items() if name in other.takes]
            raise InputError(
                f"{spelled(name)} does not apply to the dataset {settings.dataset}. "
                f"Leave it out, or set dataset to one of: {', '.join(fitting)}."
            )
    _require(settings, [name for name in dataset.needs if name != "data"])


def require_data(settings: Settings) -> None:
    """Ask for the user's files. A deployment's server has none, so resolving does not."""
    _require(settings, [n for n in catalog.DATASETS[settings.dataset].needs if n == "data"])


def _require(settings: Settings, names: list[str]) -> None:
    for name in (name for name in names if getattr(settings, name) is None):
        meaning = Settings.model_fields[name].description
        raise InputError(f"The dataset {settings.dataset} needs the setting {name}. {meaning}")


def _check_privacy(settings: Settings) -> None:
    if settings.dp_epsilon and settings.dp_total_epsilon:
        raise InputError(
            "dp-epsilon and dp-total-epsilon conflict: each follows from the other and the number "
            "of rounds. Give one, and set the other to auto."
        )
    if settings.is_private and settings.dataset == "table" and not settings.schema_file:
        raise InputError(
            "With privacy on, a table needs schema-file: means and categories taken from the data "
            "would give it away. Without the budget, --save-schema FILE writes one to edit."
        )


def by_setting_name(given: Mapping[str, Any]) -> dict[str, Any]:
    """Key the values by their Python names, and refuse a name that is no setting."""
    values = {key.replace("-", "_"): value for key, value in given.items()}
    for name in values:
        if name not in Settings.model_fields:
            if name in ("dry_run", "save_schema"):
                raise InputError(
                    f"{spelled(name)} goes with `lipfed run` or lipfed_flwr.dry_run()."
                )
            if name == "resume":
                raise InputError("resume is no setting to store. Give it as --resume DIR.")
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
    stored = read_settings_file(file) if file is not None else {}
    if stored.keys() >= _MARKS_OF_A_RUNS_FILE:
        stored = without_derived(stored)
    return stored | by_setting_name(values)


def without_derived(saved: dict[str, Any]) -> dict[str, Any]:
    """A run's own file spells out every default. They must follow a new preset, data set or length."""
    dataset = catalog.DATASETS.get(str(saved.get("dataset")))
    derived = catalog.BARRIER_PRESETS.get(str(saved["lipfed_preset"]), {})
    derived = (dataset.defaults if dataset else {}) | derived
    if isinstance(saved["rounds"], int):
        derived.setdefault("lipfed_warmup_rounds", _usual_warmup(saved["rounds"]))
    return {name: value for name, value in saved.items() if value != derived.get(name)}


def _usual_warmup(rounds: int) -> int:
    return 2 * rounds // 3


def read_settings_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file of settings. Relative paths in it start at the file's own folder."""
    path = Path(path).expanduser()
    text = read_small_text(path, "settings", megabytes=1)
    try:
        values = by_setting_name(tomllib.loads(text))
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


def default_data_dir() -> str | Path:
    return os.environ.get("LIPFED_DATA_DIR") or cache_folder()


def cache_folder() -> Path:
    return user_cache_path("lipfed-flwr")


def with_run_folder(settings: Settings) -> Settings:
    """Give a run whose `out` is unset a fresh folder."""
    return settings.model_copy(update={"out": settings.out or str(fresh_folder(settings.dataset))})


def fresh_folder(name: str) -> Path:
    """Return a path under ./runs that no other run has, even one that starts in the same second."""
    return Path.cwd() / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(2)}"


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
        return f"{start} Choose from: {', '.join(choices)}."
    reason = str(cause or problem["msg"]).split(", unable to")[0].replace("Input", "it")
    return f"{start} {reason[0].upper()}{reason[1:]}."
