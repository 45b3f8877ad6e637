"""From what the user typed to checked `Settings`."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path
from pydantic import ValidationError

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import explain, refuse_misplaced_bools, spelled
from lipfed_flwr.config.options import checked_options, declarations, name_is_taken, option_fields
from lipfed_flwr.config.own_data import implied_dataset
from lipfed_flwr.config.private_training import check_can_train_privately
from lipfed_flwr.config.sections import EACH, DataSettings, SplitSettings, TableSettings
from lipfed_flwr.config.settings import AUDIT_FIELDS, FIELDS, Settings, names_in
from lipfed_flwr.config.split import check_split
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.formats import MEDIA

Checked = TypeVar("Checked", bound=Settings)
PATH_SETTINGS = ("out", "data_dir", "data", "schema_file", "start_from", "weights_file")
_FOR_ANY_DATA = {"dataset", "data_dir", "num_clients", "evaluate_on", "accept"}
_HABITS = {"lr": "learning_rate", "clients": "num_clients", "num_server_rounds": "rounds"}


def resolve_settings(given: Mapping[str, Any], methods: Sequence[str] = ()) -> Settings:
    """Check the given settings, fill in the defaults and make every path absolute.

    The result has the options of all built-in methods, of its own method, and of `methods`.
    """
    settings = core_settings(given := by_setting_name(given))
    values = {name: value for name, value in given.items() if not is_unset(value)}
    methods = [settings.method, *methods]
    audits_only = AUDIT_FIELDS.keys() - FIELDS.keys()
    if misplaced := audits_only & values.keys():
        raise InputError(f"{spelled(min(misplaced))} goes with `lipfed audit`. Leave it out here.")
    fields = option_fields(methods)
    _refuse_unknown([name for name in given if name not in audits_only], [*FIELDS, *fields])
    _check_fits_dataset(settings)
    check_split(settings)
    _check_privacy(settings)
    _check_pretrained(settings)
    _check_text_and_audio(settings)
    if taken := fields.keys() & Settings.model_fields.keys():
        raise name_is_taken(min(taken))
    settings = settings.changed(
        # Runs that it cannot affect must not differ in it.
        dirichlet_test=settings.dirichlet_test or settings.partition != "dirichlet",
        options=checked_options(methods, values | dict(settings)),
        given=sorted(values),
    )
    check_can_train_privately(settings)
    return settings


def core_settings(given: Mapping[str, Any]) -> Settings:
    """Resolve only the settings that belong to no method. That imports no code of the user's."""
    given = by_setting_name(given)
    values = {k: v for k, v in given.items() if k in FIELDS and not is_unset(v)}
    return checked(Settings, values | implied_dataset(values))


def checked(kind: type[Checked], values: Mapping[str, Any]) -> Checked:
    if isinstance(values.get("positive"), bool):  # a label may be True
        values = {**values, "positive": str(values["positive"])}
    refuse_misplaced_bools(values, kind.model_fields)
    values = _implied_defaults(dict(values)) | {"data_dir": default_data_dir()} | dict(values)
    for name in PATH_SETTINGS:
        if name in values:
            values[name] = absolute_path(name, values[name], Path.cwd())
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, kind.model_fields)) from None


def _implied_defaults(given: dict[str, Any]) -> dict[str, Any]:
    defaults = catalog.DATASETS[str(given.get("dataset"))].defaults_with(given)
    return defaults | ({"test_fraction": 0.0} if given.get("hold_out_sites") == EACH else {})


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _refuse_unknown(names: Iterable[str], known: Sequence[str]) -> None:
    if name := next((name for name in names if name not in known), None):
        nearest = get_close_matches(_HABITS.get(name, name), known, n=1)
        advice = f"Did you mean '{spelled(nearest[0])}'? " if nearest else ""
        raise InputError(
            f"Unknown setting '{spelled(name)}'. {advice}`lipfed run --help-all` lists them all, "
            "and with --method those in your own method's Options."
        )


def _check_fits_dataset(settings: Settings) -> None:
    """Refuse a data setting that would be ignored, and ask for one that is needed."""
    dataset = catalog.DATASETS[settings.dataset]
    unused = names_in(DataSettings, SplitSettings, TableSettings) - dataset.takes - _FOR_ANY_DATA
    if not settings.test_fraction:  # a public set's test images then train too
        unused.discard("test_fraction")
    in_folders = settings.dataset in MEDIA and not settings.path_column
    for name, field in FIELDS.items():
        if getattr(settings, name) == field.default:
            continue
        if in_folders and name in catalog.IMAGE_LIST:
            raise InputError(
                f"{spelled(name)} does not apply to a folder of {settings.dataset}. Leave it out, or "
                "list the files in a table, give that as data, and set path-column."
            )
        if name in unused:
            fitting = [key for key, other in catalog.DATASETS.items() if name in other.takes]
            raise InputError(
                f"{spelled(name)} does not apply to the dataset {settings.dataset}. "
                f"Leave it out, or set dataset to one of: {', '.join(fitting)}."
            )
    _require(settings, [name for name in dataset.needs if name != "data"])
    if settings.path_column:
        _require(settings, ["label"])
    if is_frame(settings.data) and not (settings.dataset == "table" or settings.path_column):
        raise InputError("With a DataFrame as data, set dataset to table, or set path-column.")
    if is_frame(settings.data) and settings.ray_address:
        raise InputError(
            "A Ray cluster cannot see a DataFrame. Save it where all its machines can read it, and "
            "give that file as data."
        )


def require_data(settings: DataSettings) -> None:
    """Ask for the user's files. A deployment's server has none, so resolving does not."""
    _require(settings, [n for n in catalog.DATASETS[settings.dataset].needs if n == "data"])


def _require(settings: DataSettings, names: list[str]) -> None:
    if name := next((name for name in names if getattr(settings, name) is None), None):
        meaning = FIELDS[name].description
        raise InputError(f"The dataset {settings.dataset} needs the setting {name}. {meaning}")


def _check_pretrained(settings: Settings) -> None:
    for name in ("freeze_backbone", "weights_file"):
        if getattr(settings, name) and not catalog.is_pretrained(settings.model):
            raise InputError(
                f"{spelled(name)} goes with a pretrained model. Leave it out, or set model to one "
                "such as timm:resnet18.a1_in1k."
            )


def _check_text_and_audio(settings: Settings) -> None:
    if settings.model.startswith(catalog.HF) and not settings.text_column:
        raise InputError(f"The model {settings.model} reads text. Set text-column.")
    if settings.dataset == "audio" and settings.augment:
        raise InputError("augment changes images, and would garble a clip. Leave it out.")
    if not settings.text_column:
        return
    for name in ("noise_std", "noise_fresh", "categorical"):
        if getattr(settings, name):
            raise InputError(f"{spelled(name)} does not apply to text. Leave it out.")
    if catalog.is_exact(settings.method):
        raise InputError(f"{settings.method} cannot fit text-column. Choose another method.")
    trains_on_tokens = settings.model.startswith(catalog.HF) and not settings.freeze_backbone
    if trains_on_tokens and "levelup" in settings.method.split("+"):
        raise InputError("levelup cannot add noise to tokens. Set freeze-backbone.")


def _check_privacy(settings: Settings) -> None:
    if settings.is_private and settings.patience:
        raise InputError(
            "With privacy on, patience cannot be used: it needs exact losses on rows that the noise "
            "protects. Leave it out, and set rounds."
        )
    if settings.dp_epsilon and settings.dp_total_epsilon:
        raise InputError(
            "dp-epsilon and dp-total-epsilon conflict: each follows from the other and the number "
            "of rounds. Give one, and set the other to auto."
        )
    if settings.is_private and settings.sensitivity:
        raise InputError(
            "With privacy on, threshold cannot aim at a sensitivity: that needs the exact scores of "
            "training rows. Give it a probability, or try class-weight = balanced."
        )
    is_list = settings.path_column or settings.text_column
    if settings.is_private and is_list and not settings.schema_file:
        raise InputError(
            "With privacy on, texts or a list of files need a schema-file with the labels, and the "
            "values of any group-by column: names taken from the data would give it away."
        )
    if settings.is_private and settings.dataset == "table" and not settings.schema_file:
        raise InputError(
            "With privacy on, a table needs schema-file: means and categories taken from the data "
            "would give it away. Without the budget, --save-schema FILE writes one to edit."
        )


def by_setting_name(given: Mapping[str, Any]) -> dict[str, Any]:
    """Key the values by their Python names."""
    values = {key.replace("-", "_"): value for key, value in given.items()}
    if misplaced := values.keys() & {"dry_run", "save_schema"}:
        raise InputError(
            f"{spelled(min(misplaced))} goes with `lipfed run` or lipfed_flwr.dry_run()."
        )
    if "resume" in values:
        raise InputError("resume is not a setting that can be stored. Give it as --resume DIR.")
    return values


def without_options(
    values: Mapping[str, Any], of: Sequence[str], unless_in: Sequence[str]
) -> dict[str, Any]:
    """Leave out the settings of users' methods that a run does not have."""
    unused = values.keys() - FIELDS.keys()
    if unused:  # each step may save importing a method
        unused -= option_fields(unless_in).keys()
    if unused:
        unused &= option_fields(of).keys()
    return {name: value for name, value in values.items() if name not in unused}


def defaults_for(values: Mapping[str, Any], methods: Sequence[str] = ()) -> dict[str, Any]:
    """Return what each setting would be if it were left out beside these."""
    values = {name: value for name, value in values.items() if not is_unset(value)}
    fields = FIELDS | option_fields(methods)
    found = {name: field.default for name, field in fields.items() if not field.is_required()}
    found |= _implied_defaults(values)
    for declaration in declarations(methods):
        found |= declaration.derived({"rounds": found["rounds"]} | values)
    return found


def given_part(
    resolved: Mapping[str, Any], names: Iterable[str], methods: Sequence[str]
) -> dict[str, Any]:
    """Return the least that resolves to these settings again, and has the `names` that were given.

    What is left out is a default, which then follows another preset, data set or length.
    """
    values = {k: v for k, v in by_setting_name(resolved).items() if not is_unset(v)}
    usual, kept = defaults_for(values, methods), set(map(spelled, names))
    given = {k: v for k, v in values.items() if spelled(k) in kept or v != usual.get(k)}
    while True:  # one of those may imply another default, as lipfed-t does for lipfed-preset
        usual = defaults_for(given, methods)
        name = next((k for k, v in values.items() if k not in given and v != usual.get(k)), None)
        if name is None:
            return given
        given[name] = values[name]


def run_config_defaults(methods: Iterable[str] = ()) -> dict[str, Any]:
    """Flower needs a value for every key, so a default that depends on another setting is "auto"."""
    return {"resume": False} | {
        spelled(name): "auto" if field.is_required() or field.default is None else field.default
        for name, field in (AUDIT_FIELDS | option_fields(methods)).items()
    }


def default_data_dir() -> str | Path:
    return os.environ.get("LIPFED_DATA_DIR") or user_cache_path("lipfed-flwr")


def with_run_folder(settings: Checked) -> Checked:
    """Give a run whose `out` is unset a fresh folder."""
    return settings.changed(out=settings.out or str(fresh_folder(settings.dataset)))


def sweep_folder(verb: str, given: Mapping[str, Any]) -> Path:
    """Return `out`, or else a fresh folder that is named after the command and the data set."""
    if not is_unset(given.get("out")):
        return Path(absolute_path("out", given["out"], Path.cwd()))
    naming = {
        name: given.get(name) for name in ("dataset", "data", "label", "path_column", "text_column")
    }
    return fresh_folder(f"{verb}-{core_settings(naming).dataset}")


def fresh_folder(name: str) -> Path:
    """Return a path under ./runs that no other run has, even one that starts in the same second."""
    name = name.replace(":", "-")  # which Windows does not allow
    return Path.cwd() / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(2)}"


def absolute_path(name: str, value: Any, base: Path) -> str:
    if name == "data" and is_frame(value):
        return str(value)
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise InputError(f"Bad value for {spelled(name)}: {repr(value)[:80]}. It should be a path.")
    return os.path.normpath(base / os.path.expanduser(value))
