"""ACSIncome and ACSEmployment of 2018 (Ding et al. 2021), with one US state per client.

folktables defines the features, filters and labels. Its downloader is not used: it has no timeout,
hides errors, and trusts a half-written file.
"""

from collections import Counter
from collections.abc import Iterable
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
from lipfed_flwr.core.schema import CategoryColumn, NumberColumn, Schema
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

# Ranges and codes from the Census Bureau's PUMS data dictionary. They are public, and owe nothing to any
# state's rows, so a private run can use them.
_NUMBERS = {"AGEP": (16, 99), "SCHL": (1, 24), "WKHP": (1, 99)}

_OCCUPATIONS = """
10 20 40 51 52 60 101 102 110 120 135 136 137 140 150 160 205 220 230 300 310 335 340 350 360 410
420 425 440 500 510 520 530 540 565 600 630 640 650 700 705 710 725 726 735 750 800 810 820 830 845
850 860 900 910 930 940 960 1005 1006 1007 1010 1021 1022 1031 1032 1050 1065 1105 1106 1108 1200
1220 1240 1305 1306 1310 1320 1340 1350 1360 1400 1410 1420 1430 1440 1450 1460 1520 1530 1541 1545
1551 1555 1560 1600 1610 1640 1650 1700 1710 1720 1745 1750 1760 1800 1821 1822 1825 1840 1860 1900
1910 1920 1935 1970 1980 2001 2002 2003 2004 2005 2006 2011 2012 2013 2014 2015 2016 2025 2040 2050
2060 2100 2105 2145 2170 2180 2205 2300 2310 2320 2330 2350 2360 2400 2435 2440 2545 2555 2600 2631
2632 2633 2634 2635 2636 2640 2700 2710 2721 2722 2723 2740 2751 2752 2755 2770 2805 2810 2825 2830
2840 2850 2861 2862 2865 2905 2910 2920 3000 3010 3030 3040 3050 3090 3100 3110 3120 3140 3150 3160
3200 3210 3220 3230 3245 3250 3255 3256 3258 3261 3270 3300 3310 3321 3322 3323 3324 3330 3401 3402
3421 3422 3423 3424 3430 3500 3515 3520 3545 3550 3601 3602 3603 3605 3610 3620 3630 3640 3645 3646
3647 3648 3649 3655 3700 3710 3720 3725 3740 3750 3801 3802 3820 3840 3870 3900 3910 3930 3940 3945
3946 3960 4000 4010 4020 4030 4040 4055 4110 4120 4130 4140 4150 4160 4200 4210 4220 4230 4240 4251
4252 4255 4330 4340 4350 4400 4420 4435 4461 4465 4500 4510 4521 4522 4525 4530 4540 4600 4621 4622
4640 4655 4700 4710 4720 4740 4750 4760 4800 4810 4820 4830 4840 4850 4900 4920 4930 4940 4950 4965
5000 5010 5020 5040 5100 5110 5120 5140 5150 5160 5165 5220 5230 5240 5250 5260 5300 5310 5320 5330
5340 5350 5360 5400 5410 5420 5500 5510 5521 5522 5530 5540 5550 5560 5600 5610 5630 5710 5720 5730
5740 5810 5820 5840 5850 5860 5900 5910 5920 5940 6005 6010 6040 6050 6115 6120 6130 6200 6210 6220
6230 6240 6250 6260 6305 6330 6355 6360 6400 6410 6441 6442 6460 6515 6520 6530 6540 6600 6660 6700
6710 6720 6730 6740 6765 6800 6825 6835 6850 6950 7000 7010 7020 7030 7040 7100 7120 7130 7140 7150
7160 7200 7210 7220 7240 7260 7300 7315 7320 7330 7340 7350 7360 7410 7420 7430 7510 7540 7560 7610
7640 7700 7720 7730 7740 7750 7800 7810 7830 7840 7850 7855 7905 7925 7950 8000 8025 8030 8040 8100
8130 8140 8225 8250 8255 8256 8300 8310 8320 8335 8350 8365 8450 8465 8500 8510 8530 8540 8555 8600
8610 8620 8630 8640 8650 8710 8720 8730 8740 8750 8760 8800 8810 8830 8850 8910 8920 8930 8940 8950
8990 9005 9030 9040 9050 9110 9121 9122 9130 9141 9142 9150 9210 9240 9265 9300 9310 9350 9365 9410
9415 9430 9510 9570 9600 9610 9620 9630 9640 9645 9650 9720 9760 9800 9810 9825 9830 9920
"""
_BIRTHPLACES = """
1 2 4 5 6 8 9 10 11 12 13 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38
39 40 41 42 44 45 46 47 48 49 50 51 53 54 55 56 60 66 69 72 78 100 102 103 104 105 106 108 109 110
116 117 118 119 120 126 127 128 129 130 132 134 136 137 138 139 140 142 147 148 149 150 151 152 154
156 157 158 159 160 161 162 163 164 165 166 167 168 169 200 202 203 205 206 207 209 210 211 212 213
214 215 216 217 218 219 222 223 224 226 228 229 231 233 235 236 238 239 240 242 243 245 246 247 248
249 253 254 300 301 303 310 311 312 313 314 315 316 321 323 324 327 328 329 330 332 333 338 339 340
341 343 344 360 361 362 363 364 365 368 369 370 372 373 374 399 400 407 408 412 414 416 417 420 421
423 425 427 429 430 436 440 442 444 447 448 449 451 453 454 456 457 459 460 461 462 463 464 467 468
469 501 508 511 512 515 523 527 554
"""
# folktables writes 0 where a question does not apply.
_CODES: dict[str, Iterable[object]] = {
    "ANC": (1, 2, 3, 4, 8),
    "CIT": range(1, 6),
    "COW": range(10),
    "DREM": range(3),
    "ESP": range(9),
    "GCL": range(3),
    "MAR": range(1, 6),
    "MIG": range(4),
    "MIL": range(5),
    "OCCP": _OCCUPATIONS.split(),
    "POBP": _BIRTHPLACES.split(),
    "RAC1P": range(1, 10),
    "RELP": range(18),
} | dict.fromkeys(("DEAR", "DEYE", "DIS", "NATIVITY", "SEX"), (1, 2))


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
        categorical={key_of(name) for name in features if name not in _NUMBERS},
        not_features={"label", "race", "age"},
        value_names={"sex": _SEXES},
    )
    schema = Schema(
        labels=list(labels),
        groups={attribute.name: _values_of(attribute) for attribute in roles.attributes},
        columns={name: _public_column(name) for name in sorted(features)},
    )
    return TableRules(settings, roles, public_schema=schema)


def _public_column(name: str) -> NumberColumn | CategoryColumn:
    if name in _NUMBERS:
        return NumberColumn.model_validate({"type": "number", "range": list(_NUMBERS[name])})
    return CategoryColumn(values=_public_values(name))


def _public_values(name: str) -> list[str]:
    values = range(_NUMBERS[name][0], _NUMBERS[name][1] + 1) if name in _NUMBERS else _CODES[name]
    return [str(value) for value in values]


def _values_of(attribute: Attribute) -> list[str]:
    if attribute.cuts:
        return attribute.bands
    words = {"sex": _SEXES.values(), "race": _RACES.values()}.get(key_of(attribute.name))
    return vocabulary([Counter(words or _public_values(key_of(attribute.name).upper()))])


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
