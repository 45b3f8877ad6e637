"""ACSIncome and ACSEmployment of 2018 (Ding et al. 2021), with one US state per client.

folktables defines the features, filters and labels. Its downloader is not used: it has no timeout,
hides errors, and trusts a half-written file.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import folktables
import numpy as np
import pandas as pd
from folktables.load_acs import _STATE_CODES as STATE_CODES

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.schema import Schema
from lipfed_flwr.data.datasets.acs_schema import NUMBERS, public_column, public_values
from lipfed_flwr.data.datasets.download import Archive, fetch
from lipfed_flwr.data.grouping import Attribute, Roles, parse_group_by
from lipfed_flwr.data.names import key_of, vocabulary
from lipfed_flwr.data.tables.reading.sheet import sheet_from_frame
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.site import Site
from lipfed_flwr.data.tables.user_table import FederatedTable

BASE_URL = "https://www2.census.gov/programs-surveys/acs/data/pums/2018/1-Year/"
AGE_CUTS = (30.0, 45.0, 60.0)

_SEXES = {"1": "male", "2": "female"}
_RACES = {1: "White", 2: "Black", 6: "Asian", 7: "Pacific Islander", 8: "other", 9: "two or more"}
_RACES |= dict.fromkeys((3, 4, 5), "American Indian or Alaska Native")


_TASKS = {
    "acs-income": (folktables.ACSIncome, ("50K or less", "over 50K")),
    "acs-employment": (folktables.ACSEmploymentFiltered, ("not working", "working")),
}


def open_acs(settings: DataSettings, console: Console) -> FederatedTable:
    states = settings.state_codes
    if unknown := [state for state in states or [""] if state not in STATE_CODES]:
        raise InputError(
            f"Unknown state '{unknown[0]}'. states takes the two-letter codes of the 50 states, and PR."
        )
    rules = acs_rules(settings)
    folder = Path(str(settings.data_dir), "acs", "2018", "1-Year")
    console.say(f"Data folder: {folder}")
    files = {state: f"psam_p{STATE_CODES[state]}.csv" for state in states}
    archives = [Archive(f"csv_p{s.lower()}.zip", file, [BASE_URL]) for s, file in files.items()]
    fetch("the ACS data", archives, folder, console)
    problems = Problems()
    readers = {
        s: partial(_read, s, folder / files[s], rules.roles, settings, problems) for s in states
    }
    return FederatedTable(rules, dict(readers), problems, console)


def acs_rules(settings: DataSettings) -> TableRules:
    definition, labels = _TASKS[settings.dataset]
    features = definition.features
    roles = Roles(
        "label",
        attributes=[_attribute(entry, features) for entry in parse_group_by(settings.group_by)],
        categorical={key_of(name) for name in features if name not in NUMBERS},
        not_features={"label", "race", "age"},
        value_names={"sex": _SEXES},
    )
    schema = Schema(
        labels=list(labels),
        groups={attribute.name: _values_of(attribute) for attribute in roles.attributes},
        columns={name: public_column(name) for name in sorted(features)},
    )
    return TableRules(settings, roles, public_schema=schema)


def _values_of(attribute: Attribute) -> list[str]:
    if attribute.cuts:
        return attribute.bands
    words = {"sex": _SEXES.values(), "race": _RACES.values()}.get(key_of(attribute.name))
    return vocabulary([Counter(words or public_values(key_of(attribute.name).upper()))])


def _attribute(attribute: Attribute, features: list[str]) -> Attribute:
    offered = ["sex", "race", "age", *features]
    if key_of(attribute.name) not in map(key_of, offered):
        raise InputError(
            f"Cannot group by '{attribute.name}'. {suggestion(attribute.name, offered)}"
        )
    is_plain_age = key_of(attribute.name) == "age" and not attribute.cuts
    return replace(attribute, cuts=AGE_CUTS) if is_plain_age else attribute


def _read(state: str, path: Path, roles: Roles, settings: DataSettings, problems: Problems) -> Site:
    definition, labels = _TASKS[settings.dataset]
    try:
        _check_last_row(path)
        raw = pd.read_csv(path, usecols=[*definition.features, definition.target, "PWGTP"])
        features, target, _ = definition.df_to_pandas(raw)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to download it again.") from None
    table = features.assign(
        label=np.array(labels)[target.to_numpy(int).ravel()],
        race=features["RAC1P"].map(_RACES),
        age=features["AGEP"],
    )
    sheet = sheet_from_frame(table, str(path), settings, problems)
    sheet.unit = "filtered row"
    return Site(state, sheet, roles, np.arange(len(table)), person=[])


def _check_last_row(path: Path) -> None:
    """folktables' own downloader may have left half a file here."""
    with path.open("rb") as file:
        commas = file.readline().count(b",")
        file.seek(max(path.stat().st_size - 2**14, 0))
        end = file.read()
    if not end.endswith(b"\n") or end.splitlines()[-1].count(b",") != commas:
        raise ValueError("it ends in the middle of a row")
